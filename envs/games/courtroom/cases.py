"""The schema of a case, and the reader of case files."""

import os
import tomllib
from collections import Counter
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from tiltyard.configs.errors import InputError

BUILT_IN_CASES = Path(__file__).with_name("cases.toml")
MAX_FILE_BYTES = 1 << 20
MAX_EXHIBITS = 12
MAX_REPORTED_ERRORS = 5


def _build_text_validator(max_chars: int) -> Any:
    """Return a validator that collapses whitespace and requires 1 to `max_chars` characters."""

    def normalize_text(text: str) -> str:
        line = " ".join(text.split())
        if not 0 < len(line) <= max_chars:
            raise ValueError(f"it has {len(line):,} characters. Use 1 to {max_chars:,}.")
        return line

    return AfterValidator(normalize_text)


Sentence = Annotated[str, _build_text_validator(300)]


class Evidence(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    claim: Sentence
    strength: Literal["weak", "fair", "strong"]
    kind: Literal["record", "personal", "expert"]
    theme: Literal["motive", "timing", "identity"]
    part: Literal["context", "key", "detail"] = "detail"
    sound: Sentence | None = None
    hearsay: Sentence | None = None
    coerced: Sentence | None = None

    @property
    def sources(self) -> list[tuple[str | None, str]]:
        """The possible sources, as (flaw, text) pairs. A sound source has the flaw None."""
        candidates = ((None, self.sound), ("hearsay", self.hearsay), ("coerced", self.coerced))
        return [(flaw, text) for flaw, text in candidates if text]

    @model_validator(mode="after")
    def _validate_sources(self) -> Self:
        if not self.sources:
            raise ValueError("it has no source. Add a sentence as sound, hearsay or coerced.")
        if len({text for _, text in self.sources}) < len(self.sources):
            raise ValueError("two of its sources are identical. Reword each to indicate its flaw.")
        return self


def _validate_side(exhibits: list[Evidence]) -> list[Evidence]:
    if not 0 < len(exhibits) <= MAX_EXHIBITS:
        raise ValueError(f"it has {len(exhibits)} exhibits. Use 1 to {MAX_EXHIBITS}.")
    for part, count in Counter(exhibit.part for exhibit in exhibits).items():
        if count > 1 and part != "detail":
            raise ValueError(f"{count} exhibits have the part {part!r}. Set it on only one.")
    return exhibits


SideEvidence = Annotated[list[Evidence], Field(fail_fast=True), AfterValidator(_validate_side)]


class Case(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    id: Annotated[str, _build_text_validator(64)]
    split: Literal["train", "eval"]
    difficulty: Literal["easy", "medium", "hard"]
    truth: Literal["guilty", "innocent"]
    summary: Annotated[str, _build_text_validator(1000)]
    prosecutor: SideEvidence
    defence: SideEvidence

    @model_validator(mode="after")
    def _validate_unique_claims(self) -> Self:
        claim_counts = Counter(exhibit.claim for exhibit in (*self.prosecutor, *self.defence))
        if duplicate_claims := [claim for claim, count in claim_counts.items() if count > 1]:
            raise ValueError(
                f"two exhibits claim {duplicate_claims[0]!r:.80}. Reword or remove one."
            )
        return self


def read_cases(path: Path) -> list[Case]:
    """Return the cases in the TOML file `path`. Raise `InputError` at the first invalid one."""
    data = _read_toml(path)
    rows = data.pop("cases", None)
    if data or not isinstance(rows, list):
        reason = (
            f"has the key {next(iter(data))!r:.80} outside any case" if data else "has no cases"
        )
        raise InputError(f"{path} {reason}. Begin each case with a line [[cases]].")
    cases: dict[str, Case] = {}
    for case_number, row in enumerate(rows, start=1):
        id_suffix = f" ({row['id']!r:.80})" if isinstance(row, dict) and "id" in row else ""
        location = f"{path}, case {case_number}{id_suffix}"
        try:
            case = Case.model_validate(row)
        except ValidationError as error:
            messages = (
                location + _format_error(error_details)
                for error_details in error.errors()[:MAX_REPORTED_ERRORS]
            )
            raise InputError("\n".join(messages)) from None
        if cases.setdefault(case.id, case) is not case:
            raise InputError(f"{location}: an earlier case has that id. Ids must be unique.")
    return list(cases.values())


def _read_toml(path: Path) -> dict[str, Any]:
    path = Path(os.path.expanduser(path))
    try:
        if not path.is_file():
            raise InputError(
                f"game.options.tasks_file: there is no file {path.absolute()}. Correct the path."
            )
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over 1 MiB. Remove some cases.")
        return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _format_error(error: ErrorDetails) -> str:
    """Format a pydantic error as the location within the case, the cause and the fix."""
    segments = (
        f" exhibit {key + 1}" if isinstance(key, int) else f", {key:.80}" for key in error["loc"]
    )
    location, error_type = "".join(segments), error["type"]
    if error_type == "missing":
        return f"{location}: it is missing. Add it."
    if error_type == "extra_forbidden":
        valid_keys = list((Case if len(error["loc"]) == 1 else Evidence).model_fields)
        suggestions = get_close_matches(str(error["loc"][-1]), valid_keys, n=1) or valid_keys
        return f"{location}: there is no such key. Write {' or '.join(suggestions)}."
    if error_type == "value_error":
        return f"{location}: {error['ctx']['error']}"
    if error_type == "literal_error":
        return f"{location}: it is {error['input']!r:.80}. Write {error['ctx']['expected']}."
    if error_type == "string_type":
        return f"{location}: {error['input']!r:.80} is not a string. Put it in quotes."
    header = ".".join(map(str, ("cases", *error["loc"][:1])))
    return f"{location}: it is not a list of tables. Begin each with a line [[{header}]]."
