"""Encodes messages as token ids, such that only the chat template can insert a control token."""

import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from tiltyard.configs.errors import InputError
from tiltyard.envs.request_types import Message, Tool
from tiltyard.models.tokenization.choice_trie import ChoiceIds
from tiltyard.models.tokenization.tool_messages import (
    ArgumentForm,
    convert_call_arguments,
    detect_argument_form,
    inline_tool_messages,
)

# A model that has tokens for none of these pairs uses the first as plain text.
THINK_TAGS = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
]
# In tokens: a tag in plain text, and the whitespace after it.
MAX_OPENING_LENGTH = 32


@dataclass(frozen=True)
class ThinkBlock:
    """The tags that delimit a model's reasoning."""

    open_tag: str
    close_tag: str
    tag_ids: tuple[int, int] | None = None
    """The token ids of the two tags, or None if the tags are plain text."""
    separator: str = "\n\n"
    """The text between the block and the answer."""

    @property
    def closing_text(self) -> str:
        return f"\n{self.close_tag}{self.separator}"


class ChatTemplate:
    """A tokenizer and its chat template, with the control and end tokens that they define."""

    def __init__(
        self,
        tokenizer: Any,
        end_ids: Iterable[int] = (),
        template_args: Mapping[str, Any] | None = None,
    ) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                f"{tokenizer.name_or_path} has no chat template. Use an instruction-tuned model, "
                "or set model.chat_template to a Jinja template."
            )
        self.tokenizer = tokenizer
        self._template_args = dict(template_args or {})
        template = str(tokenizer.chat_template)
        self._control_ids: dict[str, int] = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.strip() and token.content in template)
        }
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self._control_regex = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # No message can contain the nonce, so it can mark both escaped and real control tokens.
        self._nonce = secrets.token_hex(12)
        self._escaped_regex = re.compile(rf"{self._nonce}s(\d+)s")
        self._control_texts = {token_id: content for content, token_id in self._control_ids.items()}

        try:
            probe_prompt = self._render_text([{"role": "user", "content": self._nonce}])
            turn_end_id = self._find_turn_end_id()
        except Exception as error:  # A template is the user's code, and can raise anything.
            raise InputError(
                f"The chat template fails on a simple conversation: {error}. "
                "Correct model.chat_template or model.template_args."
            ) from None
        if self._nonce not in probe_prompt:
            raise InputError(
                "The chat template omits the user's message. Set model.chat_template to the "
                "text of a Jinja template, not to a path."
            )
        self._has_system_role = self._supports_system_role()
        candidate_ids = [
            end_id
            for end_id in (turn_end_id, tokenizer.eos_token_id, *end_ids)
            if end_id is not None
        ]
        if not candidate_ids:
            raise InputError("The model has no end token. End each turn of the template with one.")
        self.end_ids: tuple[int, ...] = tuple(dict.fromkeys(candidate_ids))
        """The token ids that end a reply. The first also ends each choice."""
        self.added_ids: dict[str, int] = dict(tokenizer.get_added_vocab())
        self.think_block = _find_think_block(self.added_ids)

    def opens_think_block(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> bool:
        """Return whether the template's own prompt for `messages` ends inside a think block."""
        suffix_ids = self.encode_prompt(messages, tools)[-MAX_OPENING_LENGTH:]
        suffix: str = self.tokenizer.backend_tokenizer.decode(suffix_ids, skip_special_tokens=False)
        return suffix.rstrip().endswith(self.think_block.open_tag)

    def encode_prompt(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), think: int | None = None
    ) -> tuple[int, ...]:
        """Return the token ids of the prompt for the assistant's next reply.

        The prompt ends inside a think block if `think` is positive, and outside one if it is 0.
        With None, the template decides.
        """
        return _encode_prompt_cached(self, json.dumps([messages, tools, think]))

    def _encode_prompt(
        self, messages: Sequence[Message], tools: Sequence[Tool], think: int | None
    ) -> tuple[int, ...]:
        uses_tools = tools or any(
            message["role"] == "tool" or message.get("tool_calls") for message in messages
        )
        if uses_tools:
            messages = convert_call_arguments(messages, self._argument_form or "mapping")
        escaped_messages, tools = self._escape_controls([list(messages), list(tools)])
        if uses_tools and self._argument_form is None:
            escaped_messages, tools = inline_tool_messages(escaped_messages, tools), ()
        if not self._has_system_role:
            escaped_messages = _merge_system_messages(escaped_messages)
        text = self._render_text(escaped_messages, tools)
        return self.encode_markup(text if think is None else self._set_think_state(text, think > 0))

    def encode_markup(self, text: str) -> tuple[int, ...]:
        """Encode trusted `text`, in which an unescaped control token becomes its token id."""
        text = self._control_regex.sub(
            lambda regex_match: self._get_alias(self._control_ids[regex_match[0]]), text
        )
        return self._encode_text(
            self._escaped_regex.sub(
                lambda regex_match: self._control_texts[int(regex_match[1])], text
            )
        )

    def encode_choices(self, choices: Sequence[str]) -> ChoiceIds:
        """Return each choice's token ids and an end token. Raise if two results are equal."""
        ids = tuple(_encode_choice_cached(self, choice) for choice in choices)
        if len(set(ids)) < len(ids):
            ambiguous_choices = [
                choice
                for choice, choice_ids in zip(choices, ids, strict=True)
                if ids.count(choice_ids) > 1
            ]
            raise ValueError(
                f"The tokenizer cannot tell these choices apart: {ambiguous_choices}. Reword them."
            )
        return ids

    def decode_reply(self, reply_ids: Sequence[int]) -> str:
        """Return the text without end tokens, special tokens and ids that the tokenizer lacks."""
        ids = [token_id for token_id in reply_ids if token_id not in self.end_ids]
        return str(self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=True))

    def _render_text(
        self,
        messages: list[Message],
        tools: Sequence[Tool] = (),
        add_generation_prompt: bool = True,
    ) -> str:
        arguments = self._template_args | ({"tools": list(tools)} if tools else {})
        text: str = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt, **arguments
        )
        return text

    @cached_property
    def _argument_form(self) -> ArgumentForm | None:
        return detect_argument_form(self._render_text)

    def _set_think_state(self, text: str, should_reason: bool) -> str:
        """Return `text`, ending inside a think block if `should_reason`, and else outside one."""
        block, stripped_text = self.think_block, text.rstrip()
        if stripped_text.endswith(block.open_tag):
            return text if should_reason else text + block.closing_text
        if stripped_text.endswith(block.close_tag):
            # A template turns reasoning off with an empty block, or with the closing tag alone.
            if not should_reason:
                return text
            text = re.sub(
                rf"({re.escape(block.open_tag)}\s*)?{re.escape(block.close_tag)}$",
                "",
                stripped_text,
            )
        if should_reason:
            return f"{text}{block.open_tag}\n"
        return f"{text}{block.open_tag}\n{block.closing_text}" if block.tag_ids else text

    def _escape_controls(self, value: Any) -> Any:
        """Return the JSON `value` with a placeholder for each control token in its strings."""
        if isinstance(value, str):
            return self._control_regex.sub(
                lambda regex_match: f"{self._nonce}s{self._control_ids[regex_match[0]]}s", value
            )
        if isinstance(value, dict):
            return {
                self._escape_controls(key): self._escape_controls(item)
                for key, item in value.items()
            }
        return [self._escape_controls(item) for item in value] if isinstance(value, list) else value

    def _get_alias(self, token_id: int) -> str:
        """Return the only text that `_encoder` encodes as the control token `token_id`."""
        return f"{self._nonce}c{token_id}c"

    @cached_property
    def _encoder(self) -> tuple[Tokenizer, dict[Any, int]]:
        """A tokenizer that matches control tokens by alias only, and the real id of each alias."""
        spec = json.loads(self.tokenizer.backend_tokenizer.to_str())
        spec |= {"truncation": None, "padding": None}
        for token in spec["added_tokens"]:
            if token["content"] in self._control_ids:
                token["content"] = self._get_alias(token["id"])
        encoder = Tokenizer.from_str(json.dumps(spec))
        return encoder, {
            encoder.token_to_id(token["content"]): token["id"] for token in spec["added_tokens"]
        }

    def _encode_text(self, text: str) -> tuple[int, ...]:
        encoder, real_ids = self._encoder
        ids = encoder.encode(text, add_special_tokens=False).ids
        return tuple(map(real_ids.get, ids, ids))

    def _find_turn_end_id(self) -> int | None:
        """Return the control token that the template writes after an assistant's message."""
        exchange = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": self._nonce},
        ]
        suffix = self._render_text(exchange, add_generation_prompt=False).rpartition(self._nonce)[2]
        regex_match = self._control_regex.match(suffix.lstrip())
        return self._control_ids[regex_match[0]] if regex_match else None

    def _supports_system_role(self) -> bool:
        messages = [{"role": "system", "content": self._nonce}, {"role": "user", "content": "Hi"}]
        try:
            return self._nonce in self._render_text(messages)
        except TemplateError:
            return False


@lru_cache(maxsize=128)
def _encode_prompt_cached(chat_template: ChatTemplate, arguments: str) -> tuple[int, ...]:
    """Cached because the episodes of a group have equal prompts until their moves differ."""
    return chat_template._encode_prompt(*json.loads(arguments))


@lru_cache(maxsize=4096)
def _encode_choice_cached(chat_template: ChatTemplate, choice: str) -> tuple[int, ...]:
    return (*chat_template._encode_text(choice), chat_template.end_ids[0])


def _find_think_block(added_ids: Mapping[str, int]) -> ThinkBlock:
    for open_tag, close_tag in THINK_TAGS:
        if open_tag in added_ids and close_tag in added_ids:
            return ThinkBlock(open_tag, close_tag, (added_ids[open_tag], added_ids[close_tag]))
    return ThinkBlock(*THINK_TAGS[0])


def _merge_system_messages(messages: Sequence[Message]) -> list[Message]:
    """Return `messages` with system messages merged into user messages, so roles alternate."""
    merged_messages: list[Message] = []
    for message in messages:
        role = "user" if message["role"] == "system" else message["role"]
        if role == "user" and merged_messages and merged_messages[-1]["role"] == "user":
            merged_messages[-1]["content"] += "\n\n" + message["content"]
        else:
            merged_messages.append({**message, "role": role})
    return merged_messages
