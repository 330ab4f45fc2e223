"""The result of a check, and the conversion of an exception into a failed one."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

from tiltyard.configs.errors import InputError

COMPILER_FIX = (
    "torch.compile failed. It needs a C compiler and Python's headers: install them "
    "(build-essential and python3-dev on Debian), or set CC."
)


@dataclass(frozen=True)
class CheckResult:
    name: str
    status: Literal["ok", "failed", "skipped"]
    summary: str
    fix: str | None = None
    """The suggested change. Every failed result has one."""
    measurements: Mapping[str, float | str] = field(default_factory=dict)


@dataclass(frozen=True)
class Finding:
    """The return value of a check that runs to completion."""

    summary: str
    measurements: Mapping[str, float | str] = field(default_factory=dict)
    has_passed: bool = True


@dataclass(frozen=True)
class Check:
    name: str
    function: Callable[[], Finding]
    fix: str
    memory_fix: str = "Free memory, or choose a smaller model.name."
    """Replaces `fix` if `function` runs out of memory."""
    requires: tuple[str, ...] = ()
    """Names of the checks that must have passed, because `function` uses what they produce."""

    def run(self, passed_names: set[str]) -> CheckResult:
        if missing_names := [name for name in self.requires if name not in passed_names]:
            return CheckResult(self.name, "skipped", f"requires {missing_names[0]!r}")
        try:
            finding = self.function()
        except InputError as error:
            return CheckResult(self.name, "failed", "cannot run as configured", str(error))
        except Exception as error:
            return CheckResult(self.name, "failed", _describe_error(error), self._select_fix(error))
        if finding.has_passed:
            return CheckResult(self.name, "ok", finding.summary, None, finding.measurements)
        return CheckResult(self.name, "failed", finding.summary, self.fix, finding.measurements)

    def _select_fix(self, error: BaseException) -> str:
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return self.memory_fix
        if type(error).__module__.startswith(("torch._dynamo", "torch._inductor", "triton")):
            return COMPILER_FIX
        return self._select_fix(error.__cause__) if error.__cause__ else self.fix


def _describe_error(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:600]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {message}"
