"""Decodes recorded token ids with the run's tokenizer."""

import functools
import math

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from tiltyard.analysis.log_reader import Row
from tiltyard.analysis.run_reader import RunReader


def decode_prompt(run: RunReader, turn: Row) -> str | None:
    """Return the prompt of `turn` with its control tokens, or None without a tokenizer."""
    tokenizer = _get_tokenizer(run, turn)
    return str(tokenizer.decode(turn["prompt_ids"], False)) if tokenizer else None


def decode_reply_tokens(run: RunReader, turn: Row) -> list[Row]:
    """Return the id, text and probability of each reply token of `turn`.

    A token that ends inside a character has empty text. The token that completes the character has
    all of it.
    """
    tokenizer = _get_tokenizer(run, turn)
    stream = DecodeStream(skip_special_tokens=False)
    tokens = []
    for index, (token_id, logprob) in enumerate(
        zip(turn["reply_ids"], turn["logprobs"], strict=False)
    ):
        is_forced = turn["reasoning_end"] <= index < turn["answer_start"]
        tokens.append(
            {
                "id": token_id,
                "text": (stream.step(tokenizer, token_id) or "") if tokenizer else None,
                "probability": None if is_forced else math.exp(logprob),
                "reasoning": index < turn["answer_start"],
            }
        )
    return tokens


def _get_tokenizer(run: RunReader, turn: Row) -> Tokenizer | None:
    """Return None for a script, which has no tokens, and for another model than the run's."""
    model_name = turn["player"].removeprefix("model:")
    model_config = (
        run.config.get("models", {}).get(model_name) if model_name != turn["player"] else None
    )
    if not turn["prompt_ids"] or (
        model_config and model_config["name"] != run.config["model"]["name"]
    ):
        return None
    return _load_tokenizer(run, run.info.get("id"))


@functools.lru_cache(maxsize=2)
def _load_tokenizer(run: RunReader, run_id: str | None) -> Tokenizer | None:
    """Load the tokenizer of `run`. `run_id` invalidates the cache if the run is replaced."""
    data = run.read_tokenizer_json()
    return Tokenizer.from_buffer(data) if data else None
