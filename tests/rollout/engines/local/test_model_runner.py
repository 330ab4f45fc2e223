import numpy as np

from tiltyard.rollout.engines.local.model_runner import Span, _build_block, _group_spans


def test_decoding_many_transcripts_computes_few_masked_pairs():
    shared_slots, private_slots = np.arange(450), np.arange(450, 450 + 64 * 100).reshape(64, 100)
    spans = [Span(np.concatenate([shared_slots, slots]), [0]) for slots in private_slots]
    blocks = [_build_block(group, "cpu") for group in _group_spans(spans)]
    assert sum(block.visible.sum() for block in blocks) == 64 * 550
    # A single block would compute 12 times the visible pairs, and one per span would take 64 calls.
    assert sum(block.visible.numel() for block in blocks) < 4 * 64 * 550
    assert len(blocks) <= 8
