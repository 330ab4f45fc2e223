"""Keeps a game's `resources()` context open while its episodes are played."""

import asyncio
import traceback
from typing import Any

from tiltyard.envs.failures import UnscoredError
from tiltyard.envs.game import Game

EXIT_TIMEOUT_SECONDS = 10.0


class ResourceError(UnscoredError):
    """`resources()` failed. No episode caused that, so none is dropped or scored for it."""


class ResourceManager:
    """Enters and exits `game.resources()` in one task, as task groups and cancel scopes require."""

    def __init__(self, game: Game) -> None:
        self._name = f"{type(game).__name__}.resources()"
        self._resources: asyncio.Future[Any] = asyncio.Future()
        self._exit_event = asyncio.Event()
        self._has_resource_error = False
        self._context_task = asyncio.create_task(self._run_context(game))

    async def get_resources(self, timeout_seconds: float | None = None) -> Any:
        """Return the value that the context yielded.

        Raise `ResourceError` if the context failed, or is not open within `timeout_seconds`.
        """
        futures = [self._resources, self._context_task]
        if not any(future.done() for future in futures):
            await asyncio.wait(
                futures, timeout=timeout_seconds, return_when=asyncio.FIRST_COMPLETED
            )
        if self._has_resource_error:
            raise ResourceError(self._context_task.result())
        if self._context_task.done():
            raise ResourceError(
                f"{self._name} failed. Start what it needs, or correct it: it must be an async "
                "context, such as a method under @asynccontextmanager.\n"
                f"{self._context_task.result()}"
            )
        if not self._resources.done():
            raise ResourceError(
                f"{self._name} was not ready within rollout.timeout_seconds "
                f"({timeout_seconds:g}). Start what it waits for, or raise that limit."
            )
        return self._resources.result()

    async def close(self) -> str | None:
        """Exit the context, and return an error message if that fails.

        The error is not raised, so that it cannot mask an earlier exception.
        """
        if self._context_task.done():
            return None
        self._exit_event.set()
        if not (has_entered := self._resources.done()):
            self._context_task.cancel()
        if not (await asyncio.wait([self._context_task], timeout=EXIT_TIMEOUT_SECONDS))[0]:
            self._context_task.cancel()
            return f"Exiting {self._name} took over {EXIT_TIMEOUT_SECONDS:g} s."
        error_text = self._context_task.result() if has_entered else ""
        return f"Exiting {self._name} failed:\n{error_text}" if error_text else None

    async def _run_context(self, game: Game) -> str:
        """Keep the context open until `close`. Return the error's text, or "" on success."""
        try:
            async with game.resources() as resources:
                self._resources.set_result(resources)
                await self._exit_event.wait()
        except ResourceError as error:  # The game's message already names the cause and the fix.
            self._has_resource_error = True
            return str(error)
        except BaseException:  # A game's sys.exit() is also a failure of its resources.
            return traceback.format_exc(limit=-8).rstrip()
        return ""
