"""Patterns, schemas and tools as llguidance grammars: masks for both engines and the learner."""

import json
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from llguidance.hf import from_tokenizer
from torch import Tensor

from tiltyard.envs.request_types import Request, Schema, to_json
from tiltyard.envs.restrictions import CALL_CLOSE, CALL_OPEN, get_argument_schemas
from tiltyard.models.tokenization.chat_template import ChatTemplate

# The layout of `json.dumps`. With flexible whitespace, a model can fill its reply with spaces.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_tokenizer_lock = threading.Lock()


@dataclass(frozen=True)
class Grammar:
    source: str
    """In llguidance's Lark syntax, with every option, so that no engine's defaults apply."""
    chat: ChatTemplate

    def create_matcher(self) -> LLMatcher:
        # Never a copy: copies share their limits, so one reply could change another's mask.
        return LLMatcher(_get_llguidance_tokenizer(self.chat), self.source, log_level=0)

    def iter_masks(self, answer_ids: Sequence[int]) -> Iterator[bytes]:
        """Yield a bitmask of the allowed tokens for each position in `answer_ids`."""
        matcher = self.create_matcher()
        for token in answer_ids:
            yield matcher.compute_bitmask()
            matcher.consume_token(token)

    def decode_text(self, answer_ids: Sequence[int]) -> str:
        """Return exactly the matched text. A tokenizer's own decoder may drop a leading space."""
        ids = [token for token in answer_ids if token not in self.chat.end_ids]
        return _get_llguidance_tokenizer(self.chat).decode_str(ids)

    def decode_text_and_calls(self, answer_ids: Sequence[int]) -> tuple[str, str]:
        """Return the text before the first tool call, and the text from that call on."""
        open_marker = _get_special_token_id(self.chat, CALL_OPEN)
        if open_marker is None:
            text, marker, calls = self.decode_text(answer_ids).partition(CALL_OPEN)
            return text, marker + calls
        call_start = answer_ids.index(open_marker) if open_marker in answer_ids else len(answer_ids)
        return self.decode_text(answer_ids[:call_start]), self.decode_text(answer_ids[call_start:])


def build_grammar(request: Request, chat: ChatTemplate) -> Grammar:
    """Return the grammar of `request`'s pattern, schema or tools, or raise `ValueError`."""
    if request.pattern is not None:
        restriction_name, rules = "pattern", [f"answer: /{regex_to_lark(request.pattern, 'dws')}/"]
    elif request.schema is not None:
        restriction_name, rules = "schema", [f"answer: {_build_json_rule(request.schema)}"]
    else:
        restriction_name, rules = "tools", _build_tool_rules(request, chat)
    # By default a grammar ends in the tokenizer's EOS token, which may not be the turn's end token.
    end_id = chat.end_ids[0]
    start_rule = "start: answer" + (
        "" if end_id == _get_llguidance_tokenizer(chat).eos_token else f" <[{end_id}]>"
    )
    source = "\n".join([start_rule, *rules])
    unescaped_source = source.replace("\\", "")
    if any(
        text in unescaped_source and _get_special_token_id(chat, text) is not None
        for text in chat.added_ids
    ):
        # llguidance forces the canonical tokenization of fixed text, which here would contain a
        # control token. `no_forcing` allows any ordinary tokens for that text instead.
        source = '%llguidance {"no_forcing": true}\n' + source
    grammar = Grammar(source, chat)
    if error := _get_grammar_error(grammar):
        raise ValueError(
            f"The ask's {restriction_name} cannot be enforced. Simplify it. {error:.600}"
        )
    return grammar


def pack_masks(masks: Sequence[bytes | None], vocabulary_size: int) -> Tensor:
    """Return `masks` as uint8, [masks, ceil(vocabulary_size / 8)].

    None allows every token. Token ids beyond the end of a short mask are disallowed.
    """
    packed = np.full((len(masks), (vocabulary_size + 7) // 8), 255, dtype=np.uint8)
    width = packed.shape[1]
    for row, mask in enumerate(masks):
        if mask is not None:
            packed[row] = np.frombuffer(mask[:width].ljust(width, b"\0"), dtype=np.uint8)
    return torch.from_numpy(packed)


def unpack_disallowed_mask(packed: Tensor, vocabulary_size: int) -> Tensor:
    """Return bool [masks, vocabulary_size], true where `packed` disallows the token."""
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=packed.device)
    return (packed[:, :, None] & bits).flatten(1)[:, :vocabulary_size] == 0


def _build_json_rule(schema: Schema) -> str:
    return f"%json {to_json(schema | {'x-guidance': JSON_LAYOUT})}"


def _build_tool_rules(request: Request, chat: ChatTemplate) -> list[str]:
    """Return the Lark rules for `answer`: optional text, then calls of `request.tools`."""
    open_marker, close_marker = (
        _build_marker_terminal(chat, text) for text in (CALL_OPEN, CALL_CLOSE)
    )
    if request.tool_choice == "required":
        rules = [f"answer: {open_marker} calls"]
    else:
        # In plain text, the first marker must end the free text, so the match is lazy.
        lazy_attribute = "[lazy]" if _get_special_token_id(chat, CALL_OPEN) is None else ""
        rules = [
            "answer: TEXT | lead calls",
            f"lead{lazy_attribute}: TEXT {open_marker}",
            "TEXT: /(?s:.*)/",
        ]
    rules.append(f'calls: call ("\\n" {open_marker} call)*')
    schemas = get_argument_schemas(request.tools or ())
    call_prefixes = [json.dumps(f'\n{{"name": {to_json(name)}, "arguments": ') for name in schemas]
    alternatives = " | ".join(
        f"{prefix} arguments_{index}" for index, prefix in enumerate(call_prefixes)
    )
    rules.append(f'call: ({alternatives}) "}}\\n" {close_marker}')
    # One rule each, so that a schema's references to itself keep their meaning.
    return rules + [
        f"arguments_{index}: {_build_json_rule(schema)}"
        for index, schema in enumerate(schemas.values())
    ]


def _build_marker_terminal(chat: ChatTemplate, text: str) -> str:
    """Return a Lark terminal for `text`: its special token if it has one, else a string."""
    token = _get_special_token_id(chat, text)
    return json.dumps(text) if token is None else f"<[{token}]>"


def _get_special_token_id(chat: ChatTemplate, text: str) -> int | None:
    token = chat.added_ids.get(text)
    return (
        token
        if token is not None and _get_llguidance_tokenizer(chat).is_special_token(token)
        else None
    )


@lru_cache(maxsize=256)
def _get_grammar_error(grammar: Grammar) -> str:
    """Return llguidance's error message for `grammar`, or "" if it is valid."""
    matcher = grammar.create_matcher()
    matcher.compute_bitmask()
    return matcher.get_error()


def _get_llguidance_tokenizer(chat: ChatTemplate) -> LLTokenizer:
    # Building takes about a second, and a step's first requests arrive concurrently.
    with _tokenizer_lock:
        return _build_llguidance_tokenizer(chat)


@lru_cache(maxsize=16)
def _build_llguidance_tokenizer(chat: ChatTemplate) -> LLTokenizer:
    """Build the tokenizer as vLLM does. Storing it in `chat` would prevent pickling."""
    try:
        return from_tokenizer(chat.tokenizer)
    except ValueError as error:
        raise ValueError(
            f"llguidance cannot read this model's tokenizer ({error}), so pattern, schema and "
            "tools cannot be enforced. Use choices, or another model."
        ) from None
