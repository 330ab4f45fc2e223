"""The loop and the hooks that `http` and `openenv` share: one seat, stepping a remote episode."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Protocol
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    FiniteFloat,
    PositiveInt,
    ValidationError,
)

from tiltyard.configs.errors import InputError
from tiltyard.envs.bridges.random_player import sample_random_reply
from tiltyard.envs.bridges.server_client import ServerClient, run_in_background
from tiltyard.envs.failures import SKIPPED_STEPS_KEY
from tiltyard.envs.game import Game, Outcome, ThinkTokens
from tiltyard.envs.http_client import read_api_key
from tiltyard.envs.loading.task_files import read_task_file
from tiltyard.envs.request_types import (
    Message,
    Prompt,
    PromptTooLong,
    Reply,
    parse_choices,
    to_json,
)
from tiltyard.envs.table import Table

SEAT = "player"
# Every common seeding function accepts this many bits.
SEED_BITS = 31


def _validate_url(url: str) -> str:
    """Return `url` without a trailing slash. Refuse credentials, a query and a fragment."""
    components = urlsplit(url)
    if "@" in components.netloc or components.query or components.fragment:
        raise ValueError(
            "the URL is recorded with the run, so it takes no user, password or query. Put a key "
            "in an environment variable, and name that in key_env"
        )
    if (
        components.scheme not in ("http", "https")
        or not components.hostname
        or components.port == 0
    ):
        raise ValueError("write the server's address, such as http://127.0.0.1:8000")
    return url.rstrip("/")


Seconds = Annotated[FiniteFloat, Field(gt=0)]


class ResetResponse(BaseModel, frozen=True, strict=True):
    observation: Any
    done: bool = False


class StepResponse(ResetResponse, frozen=True):
    done: bool
    reward: FiniteFloat | bool | None = None


def validate_response(
    client: ServerClient, operation: str, response_type: type[ResetResponse], response: Any
) -> Any:
    """Return `response` as an instance of `response_type`, or raise `ServerError`."""
    try:
        return response_type.model_validate(response)
    except ValidationError as error:
        detail = error.errors()[0]
        field = detail["loc"][0] if detail["loc"] else "the response"
        cause = f"{field}: {detail['msg']}. The response was {client.quote_value(response)}"
        raise client.build_error(operation, cause) from None


class RemoteEpisode(Protocol):
    """One episode on a server. Each method raises `ServerError` if the server has lost it."""

    @property
    def reset_response(self) -> ResetResponse: ...

    async def step(self, action: Any) -> StepResponse: ...

    async def fetch_state(self) -> Any:
        """Return the server's JSON description of the episode's state."""

    async def take_snapshot(self) -> Any:
        """Return JSON that restores the current state, or None if snapshots are unsupported."""


@dataclass(frozen=True)
class EpisodeHistory:
    """The state from which a branch continues. It is passed to `Table.mark` by field name."""

    seed: int
    observations: list[Any]
    replies: list[Message]
    snapshot: Any = None


class ServerGame(Game):
    roles = (SEAT,)
    replayable = False
    scripts = {"random": sample_random_reply}

    url: Annotated[str, AfterValidator(_validate_url)]
    key_env: str | None = None
    connections: PositiveInt = 8
    timeout_seconds: Seconds = 60.0
    wait_seconds: Seconds = 300.0
    max_turns: PositiveInt = 20
    think_tokens: ThinkTokens = 0
    illegal_reward: Annotated[FiniteFloat, Field(le=0)] = -1.0
    system_prompt: str | None = None
    choices: Annotated[tuple[str, ...], AfterValidator(parse_choices)] | None = None
    tasks_file: Path | None = None
    eval_file: Path | None = None

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.task: Any = None
        self._api_key = read_api_key(self.key_env, "game.options.key_env", InputError)

    def tasks(self, split: str) -> Iterable[Mapping[str, Any]] | None:
        if not (self.tasks_file or self.eval_file):
            return None
        if not (self.tasks_file and self.eval_file):
            raise InputError("game.options: set both tasks_file and eval_file, or neither.")
        path = self.tasks_file if split == "train" else self.eval_file
        return [row.values for row in read_task_file(path, "id")]

    def prompt(self, observations: Sequence[Any], replies: Sequence[Message]) -> Prompt:
        """Return the player's complete prompt. `replies[n]` is the reply to `observations[n]`."""
        messages = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        for turn, observation in enumerate(observations):
            text = observation if isinstance(observation, str) else to_json(observation)
            messages += [{"role": "user", "content": text}, *replies[turn : turn + 1]]
        return messages

    def restriction(self, observation: Any) -> Mapping[str, Any]:
        """Return keyword arguments for `table.ask`, such as `choices`, `schema` or `max_tokens`."""
        return {"choices": self.choices}

    def action(self, reply: Reply, observation: Any) -> Any:
        """Return the JSON action for the server. Raise `ValueError` if `reply` is illegal."""
        return reply.text

    def outcome(self, state: Any) -> Outcome:
        """Return the outcome of the server's final `state`, in addition to the steps' rewards."""
        return Outcome()

    async def play(self, table: Table) -> Outcome:
        self.task = table.task
        seed = table.rng("seed").getrandbits(SEED_BITS)
        history = (
            EpisodeHistory(**table.restored) if table.restored else EpisodeHistory(seed, [], [])
        )
        async with self._open_episode(table.resources, history) as episode:
            if not history.observations:
                history.observations.append(episode.reset_response.observation)
            is_done = episode.reset_response.done or await self._play_turns(table, episode, history)
            outcome = self.outcome(await episode.fetch_state())
        return outcome if is_done else replace(outcome, truncated=True)

    async def _play_turns(
        self, table: Table, episode: RemoteEpisode, history: EpisodeHistory
    ) -> bool:
        """Play up to `max_turns`, extending `history`. Return whether the server sent `done`."""
        while len(history.replies) < self.max_turns:
            if (snapshot := await episode.take_snapshot()) is not None:
                table.mark(vars(replace(history, snapshot=snapshot)))
            observation = history.observations[-1]
            prompt = self.prompt(history.observations, history.replies)
            restriction = {"think": self.think_tokens, **self.restriction(observation)}
            try:
                reply = await table.ask(SEAT, prompt, view=observation, **restriction)
            except PromptTooLong:
                if not history.replies:  # No reply caused the overflow.
                    raise
                # Penalize every remaining turn, or long replies would avoid the cost of steps.
                self._skip_steps(table, self.max_turns - len(history.replies), "prompt too long")
                return False
            history.replies.append(reply.message)
            try:
                action = self._validate_action(self.action(reply, observation))
            except ValueError as error:
                self._skip_steps(table, 1, "illegal action", error=repr(error)[:200])
                history.observations.append(observation)
                continue
            step = await episode.step(action)
            if step.reward is not None:
                table.reward(SEAT, step.reward, "step")
            history.observations.append(step.observation)
            if step.done:
                return True
        return False

    def _skip_steps(self, table: Table, step_count: int, reason: str, **details: Any) -> None:
        """Give `illegal_reward` for each step. The learner, which knows their cost, may add it."""
        details[SKIPPED_STEPS_KEY] = step_count
        table.reward(SEAT, self.illegal_reward * step_count, reason, illegal=True, details=details)

    def _validate_action(self, action: Any) -> Any:
        """Return `action`, or raise `ValueError` if it cannot be sent."""
        to_json(action)
        return action

    @asynccontextmanager
    async def _open_client(self, semaphore: asyncio.Semaphore) -> AsyncIterator[ServerClient]:
        client = ServerClient(
            self.url, self._api_key, self.timeout_seconds, self.wait_seconds, semaphore
        )
        async with client.connector, run_in_background(client.watch_for_outage()):
            yield client

    @abstractmethod
    def _open_episode(
        self, resources: Any, history: EpisodeHistory
    ) -> AbstractAsyncContextManager[RemoteEpisode]:
        """Wait for a free slot and start an episode, at `history.snapshot` if there is one."""
