"""Identifies the errors of episodes that are the same fault with different values."""

import re
from dataclasses import dataclass

FRAME_PATTERN = re.compile(r'^  File "(?:.*/)?([^/\n]*)", line (\d+)', re.MULTILINE)
EXCEPTION_PATTERN = re.compile(r"^([\w.<>]+)(?:: (.*))?$", re.MULTILINE)
VALUE_PATTERN = re.compile(r"""(?<!\w)'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|\w*\d\w*""")
MAX_MESSAGE_LENGTH = 300


@dataclass(frozen=True)
class ErrorLocation:
    status: str
    exception_type: str | None
    frames: tuple[str, ...]
    """`file:line` of each distinct frame, with no directory, which differs between nodes."""

    def __str__(self) -> str:
        return (
            self.status
            + (f": {self.exception_type}" if self.exception_type else "")
            + (f" at {self.frames[-1]}" if self.frames else "")
        )


@dataclass(frozen=True)
class ErrorSignature:
    location: ErrorLocation
    message: str | None
    """The first line of the message, without numbers and quoted strings. None stands for any."""

    @classmethod
    def from_error(cls, status: str, error: str) -> "ErrorSignature":
        """`error` is an episode's: a traceback, a message, or a message and then a stack."""
        frames = list(FRAME_PATTERN.finditer(error))
        exception = EXCEPTION_PATTERN.search(error, frames[-1].end()) if frames else None
        message = (exception[2] or "") if exception else error.partition("\n")[0]
        location = ErrorLocation(
            status,
            exception[1] if exception else None,
            tuple(dict.fromkeys(f"{frame[1]}:{frame[2]}" for frame in frames)),
        )
        return cls(location, VALUE_PATTERN.sub("_", message[:MAX_MESSAGE_LENGTH]))
