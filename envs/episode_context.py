"""Context variables of the running episode: its timeout's timer, and the trainer's progress."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol


class PausableTimer(Protocol):
    def pause(self) -> None: ...

    def resume(self) -> None: ...


# A host that enforces a timeout sets this, in the task that plays the episode.
episode_timer: ContextVar[PausableTimer | None] = ContextVar("episode_timer", default=None)


@contextmanager
def pause_episode_timeout() -> Iterator[None]:
    """Exclude the block, such as a wait for a shared resource, from the episode's timeout.

    The block therefore needs a separate timeout.
    """
    if timer := episode_timer.get():
        timer.pause()
    try:
        yield
    finally:
        if timer:
            timer.resume()


@dataclass(frozen=True)
class TrainerState:
    global_step: int = 0
    """The number of completed steps before the step that this episode belongs to."""
    max_steps: int = 1


# A worker sets this, in the task that plays the episode.
trainer_state: ContextVar[TrainerState] = ContextVar("trainer_state", default=TrainerState())  # noqa: B039
