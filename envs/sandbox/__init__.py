"""Runs untrusted Python code in bubblewrap."""

from tiltyard.envs.sandbox.isolation import SandboxError
from tiltyard.envs.sandbox.runner import ExecutionResult, Sandbox, require_sandbox

__all__ = ["ExecutionResult", "Sandbox", "SandboxError", "require_sandbox"]
