"""Recognizes API keys and passwords in a config or in a file, so that a run records none.

A value counts by its name, by its format, or because the environment holds it as a credential.
Names that games also use, such as `secret` and `answer_key`, count only with a random value.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

REDACTED = "<redacted>"
# A shorter value is not taken for a random one, nor searched for by its environment variable.
MIN_RANDOM_LENGTH = 16

# These two match the end of a name in snake case.
CREDENTIAL_NAME_PATTERN = re.compile(
    r"(^|_)((api|access|auth|secret_access|subscription|license|account)_?keys?|authorization"
    r"|(api|access|auth|bearer|refresh|hf|hub|github)_?tokens?|(api|app|client)_?secret|bearer"
    r"|(db|database|redis|proxy|server|smtp|sql)_?password|passwd|(openai|anthropic|wandb)_key"
    r"|(security|private)_token|(amz|goog)_signature)$"
)
AMBIGUOUS_NAME_PATTERN = re.compile(
    r"(^|_)(key|token|secret|password|passphrase|pass|pwd|auth|credential|cookie|sig|signature)s?$"
)
FREE_TABLE_NAMES = frozenset({"options", "request_args", "template_args", "args"})
# In these tables, or beside one of these keys, a token or a password is for a server.
REQUEST_TABLE_PATTERN = re.compile(r"(^|_)(request_args|headers)$")
CONNECTION_NAME_PATTERN = re.compile(r"(^|_)(url|uri|host|endpoint|user|username)$")
LOGIN_NAMES = ("token", "password", "auth")

KEY_FORMAT_PATTERN = re.compile(
    r"(?<![\w-])(sk-(?=[\w-]*[0-9A-Z])[\w-]{20}|(hf|gh[opsu]|gsk|sk_live)_[A-Za-z0-9]{30}"
    r"|(github_pat_|glpat-|xox[abps]-|AIza)[\w-]{20}|A[KS]IA[A-Z0-9]{16}\b"
    r"|eyJ[\w-]{10,200}\.eyJ|Bearer (?=[\w.~+/-]*[0-9])[\w.~+/-]{12})"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY|hooks\.slack\.com/services/\w|/api/webhooks/\d+/\w"
    # A password in a URL, unless it is a template's field.
    r"|://[^\s/:@]*:[^\s/@{$<%][^\s/@]*@"
    # A token in place of a URL's user name.
    r"|https?://(?=[\w.~-]*[0-9])[\w.~-]{16,}:?@"
)
QUERY_PARAMETER_PATTERN = re.compile(r"[?&#]([\w-]{1,40})=([^\s&#\"']+)")
URL_PATTERN = re.compile(r"://[^\s\"']+")
# `name = "value"` in code, JSON or TOML.
QUOTED_ASSIGNMENT_PATTERN = re.compile(
    r"(?<![\w-])([\w-]{1,60})[\"']?\]?(?:: ?str)? *[=:] *[\"']([^\s\"']{8,})[\"']"
)
# `name=value` or `name: value` in a command line, a header, YAML or a shell script.
UNQUOTED_ASSIGNMENT_PATTERN = re.compile(r"(?<![\w-])([\w-]{1,60}) *[=:] *([\w.~+/=-]{8,})")
PLACEHOLDER_PATTERN = re.compile(
    r"(?i)|empty|none|unused|dummy|not-needed|anything|placeholder|lm-studio|ollama|your[_-].*"
    r"|[{$<%].*"
)
# A generated key is not a sequence of words, such as `no-key-required`.
WORDS_PATTERN = re.compile(r"[A-Za-z][a-z]{0,13}([_-][A-Za-z][a-z]{0,13})*")
# A game's password is a word, a number or a phrase.
GAME_PASSWORD_PATTERN = re.compile(r"[^\W\d_]+|\d+|[^ ]* .*", re.DOTALL)
VARIABLE_NAME_PATTERN = re.compile(r"[A-Z][A-Z0-9]{0,14}(_[A-Z0-9]{1,15})+")
UUID_PATTERN = re.compile(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
CHANGE_PATTERN = re.compile(r"(\S+) was (.*) and is now (.*)", re.DOTALL)


def find_credentials(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the credentials in the config `data`, by dotted key."""
    return dict(_iter_differences(data, redact_credentials(data), ()))


def redact_credentials(data: Any, keys: tuple[str | int, ...] = ()) -> Any:
    """Return a copy of `data`, which `keys` locates in a config, with `REDACTED` credentials."""
    if isinstance(data, Mapping):
        is_connection = "options" in keys and any(
            CONNECTION_NAME_PATTERN.search(_normalize_name(key)) for key in data
        )
        return {
            key: REDACTED
            if is_connection and _normalize_name(key) in LOGIN_NAMES and _is_literal(item)
            else redact_credentials(item, (*keys, key))
            for key, item in data.items()
        }
    if isinstance(data, list | tuple):
        return [
            REDACTED
            if index and _is_credential_flag(data[index - 1]) and _is_literal(item)
            else redact_credentials(item, (*keys, index))
            for index, item in enumerate(data)
        ]
    names = [_normalize_name(key) for key in keys if isinstance(key, str)]
    return REDACTED if _is_credential(names, data) else data


def contains_credential(text: str, is_source_code: bool = False) -> bool:
    """Return whether `text` has a credential. In source code, an unquoted value is a variable."""
    if KEY_FORMAT_PATTERN.search(text) or any(value in text for value in _list_environment_keys()):
        return True
    for url in URL_PATTERN.findall(text):
        for name, value in QUERY_PARAMETER_PATTERN.findall(url):
            if _is_named_credential(name, value, is_in_request=True):
                return True
    assignments = QUOTED_ASSIGNMENT_PATTERN.findall(text)
    if not is_source_code:
        # In prose, as in "Authorization: required", a value of only letters is a word.
        unquoted_assignments = UNQUOTED_ASSIGNMENT_PATTERN.findall(text)
        assignments += [
            (name, value) for name, value in unquoted_assignments if not value.strip(".").isalpha()
        ]
    return any(_is_assigned_credential(name, value, is_source_code) for name, value in assignments)


def redact_change(description: str) -> str:
    """Return `description`, as in `KEY was OLD and is now NEW`, with `REDACTED` credentials."""
    if match := CHANGE_PATTERN.fullmatch(description):
        key, *texts = match.groups()
        for index, text in enumerate(texts):
            with suppress(ValueError):  # `unset` is not JSON.
                value = json.loads(text)
                if (redacted_value := redact_credentials(value, tuple(key.split(".")))) != value:
                    texts[index] = json.dumps(redacted_value)
        return f"{key} was {texts[0]} and is now {texts[1]}"
    return REDACTED if contains_credential(description) else description


def _is_assigned_credential(name: str, value: str, is_source_code: bool) -> bool:
    """Return whether `name = value`, found in a text, assigns a credential."""
    if VARIABLE_NAME_PATTERN.fullmatch(value):
        return False
    is_words = bool(WORDS_PATTERN.fullmatch(value))
    if _normalize_name(name).endswith(("password", "passwd")):
        is_game_password = is_words or GAME_PASSWORD_PATTERN.fullmatch(value)
        return _is_named_credential(name, value) or (_is_literal(value) and not is_game_password)
    return _is_named_credential(name, value) and not (is_source_code and is_words)


def _is_credential(names: list[str], value: Any) -> bool:
    """Return whether the scalar `value` is a credential. `names` are its key and its tables'."""
    if not isinstance(value, str):
        return False
    if contains_credential(value):
        return True
    # Outside the tables with free keys, the last name may be a role's, such as `bearer`.
    if not (FREE_TABLE_NAMES.intersection(names[:-1]) and _is_literal(value)):
        return False
    name = names[-1]
    is_in_request = any(map(REQUEST_TABLE_PATTERN.search, names[:-1]))
    return _is_named_credential(name, value, is_in_request) or (
        name.endswith("password") and not GAME_PASSWORD_PATTERN.fullmatch(value)
    )


def _is_named_credential(name: str, value: str, is_in_request: bool = False) -> bool:
    name = _normalize_name(name)
    return _is_literal(value) and bool(
        CREDENTIAL_NAME_PATTERN.search(name)
        or (is_in_request and AMBIGUOUS_NAME_PATTERN.fullmatch(name))
        or (AMBIGUOUS_NAME_PATTERN.search(name) and _is_random(value))
    )


def _is_credential_flag(item: Any) -> bool:
    """Return whether the list item `item` announces a credential, as `--api-key` does."""
    return (
        isinstance(item, str)
        and bool(re.fullmatch(r"--[\w-]+|X-[\w-]+|Authorization", item))
        and bool(CREDENTIAL_NAME_PATTERN.search(_normalize_name(item)))
    )


def _is_literal(value: Any) -> bool:
    return isinstance(value, str) and not PLACEHOLDER_PATTERN.fullmatch(value)


def _is_random(value: str) -> bool:
    """Return whether `value` has the form of a generated key, unlike a word or an identifier."""
    if len(value) < MIN_RANDOM_LENGTH or not re.fullmatch(r"[\w.~+/=-]+", value, re.ASCII):
        return False
    # The short segments of a name such as `Qwen3-30B-A3B` also alternate letters and digits.
    long_segments = " ".join(re.findall(r"[A-Za-z0-9]{8,}", value))
    boundary_count = len(re.findall(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])", long_segments))
    return value.startswith("sk-") or boundary_count >= 3 or bool(UUID_PATTERN.fullmatch(value))


def _list_environment_keys() -> list[str]:
    """Return the credentials in the environment, which a shell may have expanded into a config."""
    return [
        value
        for name, value in os.environ.items()
        if len(value) >= MIN_RANDOM_LENGTH
        and name.upper().endswith(("KEY", "TOKEN", "SECRET", "PASSWORD"))
        and not value.startswith(("/", "~"))
    ]


def _normalize_name(name: Any) -> str:
    """Return `name` in snake case, as `x_api_key` for `X-Api-Key` or `xApiKey`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", str(name)).strip("_").lower()


def _iter_differences(
    data: Any, redacted_data: Any, keys: tuple[str | int, ...]
) -> Iterator[tuple[str, Any]]:
    if isinstance(data, Mapping | list | tuple):
        for key, item in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from _iter_differences(item, redacted_data[key], (*keys, key))
    elif data is not redacted_data:
        yield ".".join(map(str, keys)), data
