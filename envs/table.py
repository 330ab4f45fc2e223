"""`Table`, the interface through which a game acts during an episode."""

import asyncio
import copy
import inspect
import json
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from tiltyard.envs.episode_state import EpisodeState, RewardEntry, require_finite
from tiltyard.envs.request_types import (
    Endpoint,
    Prompt,
    Reply,
    Request,
    ToolChoice,
    parse_choices,
    parse_prompt,
    to_json,
)
from tiltyard.envs.restrictions import parse_pattern, parse_schema, parse_tools

T = TypeVar("T")


class Host(Protocol):
    """Supplies a table's replies and randomness, from live players or a replayed trajectory."""

    def get_reply(self, request: Request) -> Awaitable[Reply]: ...

    def sample_index(self, key: str, call_index: int, weights: Sequence[float]) -> int:
        """Return an index into `weights`, for call `call_index` of `Table.chance` under `key`."""

    def create_rng(self, key: str) -> random.Random: ...


class Table:
    def __init__(
        self,
        host: Host,
        state: EpisodeState,
        task: Mapping[str, Any] | None = None,
        resources: Any = None,
    ) -> None:
        self.task: Any = copy.deepcopy(task)
        """This group's row of `Game.tasks` or of the curriculum, or None."""
        self.resources: Any = resources
        """The value that `Game.resources` yielded. The worker's other episodes share it."""
        self._host = host
        self._state = state
        # `state` is empty unless this episode is a branch that starts from a snapshot.
        self._request_counts = Counter(request.seat for request in state.requests)
        self._latest_turns = dict(sorted(state.replies))
        self._chance_counts = Counter(key for key, _, _ in state.chance_outcomes)
        self._call_counts = Counter(key for _, key, _, _ in state.calls)
        self._rngs: dict[str, random.Random] = {}
        self._endpoints: dict[tuple[str, int | None], Endpoint] = {}
        self._pending_request_count = 0
        self.restored: Any = None
        """The snapshot that this episode starts from, or None."""
        for snapshot in state.snapshots[-1:]:
            self.restored = json.loads(snapshot.game_state_json)
            for key, rng_state in snapshot.rng_states.items():
                self.rng(key).setstate(rng_state)

    def ask(
        self,
        seat: str,
        prompt: Prompt,
        *,
        choices: Iterable[str] | None = None,
        pattern: str | None = None,
        schema: Mapping[str, Any] | None = None,
        tools: Iterable[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice = "auto",
        think: int | None = None,
        max_tokens: int | None = None,
        view: Any = None,
    ) -> Coroutine[Any, Any, Reply]:
        """Request a reply from `seat`. Await several calls together for simultaneous moves.

        `prompt` is a string or chat messages, and is the seat's entire observation. The reply is
        one of `choices`, matches the regex `pattern`, or is JSON that is valid under `schema`. It
        may call `tools`, and must if `tool_choice` is "required". Otherwise it is free text.
        `max_tokens` limits every reply but a choice. Up to `think` tokens of free reasoning come
        first. `view` is the same observation as structured data, for scripts.
        Raises `PromptTooLong`.
        """
        if max_tokens is not None and (not isinstance(max_tokens, int) or max_tokens < 1):
            raise ValueError(f"max_tokens must be an integer above 0, not {max_tokens!r}.")
        if think is not None and (type(think) is not int or think < 0):
            raise ValueError(f"think must be an integer token count, 0 or more, not {think!r}.")
        restrictions = {"choices": choices, "pattern": pattern, "schema": schema, "tools": tools}
        if len(names := [name for name, value in restrictions.items() if value is not None]) > 1:
            raise ValueError(f"ask() takes one restriction, but has {' and '.join(names)}.")
        if tool_choice not in ("auto", "required"):
            raise ValueError(f"tool_choice must be 'auto' or 'required', not {tool_choice!r}.")
        if tool_choice == "required" and tools is None:
            raise ValueError("tool_choice is 'required', but the request has no tools. Pass tools.")
        # Indexed and copied now, not when awaited, so that scheduling cannot change a request.
        request = Request(
            seat=seat,
            role=self._state.get_role(seat),
            seat_turn=self._request_counts[seat],
            messages=parse_prompt(prompt),
            choices=None if choices is None else parse_choices(choices),
            max_tokens=max_tokens,
            view=copy.deepcopy(view),
            pattern=None if pattern is None else parse_pattern(pattern),
            schema=None if schema is None else parse_schema(schema),
            tools=None if tools is None else parse_tools(tools),
            tool_choice=tool_choice,
            think=think,
        )
        self._request_counts[seat] += 1
        if not self._pending_request_count:
            self._state.round_start_indices.append(len(self._state.requests))
        self._pending_request_count += 1
        self._state.requests.append(request)
        return self._await_reply(request)

    async def _await_reply(self, request: Request) -> Reply:
        try:
            reply = await self._host.get_reply(request)
        finally:
            self._pending_request_count -= 1
        seat, seat_turn = request.seat, request.seat_turn
        self._state.replies[seat, seat_turn] = reply
        self._latest_turns[seat] = max(seat_turn, self._latest_turns.get(seat, 0))
        return reply

    def endpoint(self, seat: str, *, think: int | None = None) -> Endpoint:
        """Return a URL and an API key at which an OpenAI client plays `seat` in this episode.

        Each HTTP request calls `ask` with `think`. Run a synchronous client in `asyncio.to_thread`.
        """
        # Imported lazily, so that games without an endpoint do not import a web server.
        from tiltyard.envs.endpoint.server import serve_endpoint

        self._state.get_role(seat)
        if (seat, think) not in self._endpoints:
            context = serve_endpoint(partial(self.ask, seat, think=think), self._state.faults)
            self._endpoints[seat, think] = self._state.exit_stack.enter_context(context)
        return self._endpoints[seat, think]

    def seat(self, name: str, *, role: str) -> None:
        """Add the seat `name`, for a `role` that has several seats or is assigned at random."""
        if role not in self._state.roles:
            raise ValueError(f"There is no role {role!r}. The roles are {list(self._state.roles)}.")
        if name in self._state.seats:
            raise ValueError(f"The seat {name!r} exists already. Give each seat a unique name.")
        self._state.seats[_require_string(name)] = role
        self._state.assigned_roles.add(role)

    def reward(
        self,
        seat: str,
        value: float,
        reason: str = "",
        *,
        illegal: bool = False,
        details: Any = None,
    ) -> None:
        """Add `value` to the latest turn of `seat`, or to its outcome if it has had no turn.

        `details` must be JSON-serializable.
        """
        self._state.get_role(seat)
        to_json(details)
        value, seat_turn = require_finite(value, f"{seat}'s reward"), self._latest_turns.get(seat)
        entry = RewardEntry(
            seat, seat_turn, value, _require_string(reason), bool(illegal), copy.deepcopy(details)
        )
        self._state.reward_entries.append(entry)

    def chance(self, key: str, options: Iterable[T], weights: Iterable[float] | None = None) -> T:
        """Sample one of `options`. The episodes of a group get the same samples under `key`."""
        if isinstance(options, set | frozenset):
            raise TypeError("The order of a set differs between processes. Pass sorted(options).")
        option_list = list(options)
        weight_list = (
            [1.0] * len(option_list)
            if weights is None
            else [require_finite(weight, "A weight") for weight in weights]
        )
        if len(weight_list) != len(option_list) or sum(weight_list) <= 0 or min(weight_list) < 0:
            raise ValueError(
                f"chance({key!r}) needs options, each with a weight of 0 or more, not all 0."
            )
        index = self._host.sample_index(_require_string(key), self._chance_counts[key], weight_list)
        self._chance_counts[key] += 1
        self._state.chance_outcomes.append((key, index, repr(option_list[index])[:200]))
        return option_list[index]

    def rng(self, key: str) -> random.Random:
        """Return the generator that is seeded by the game seed and `key`.

        A game that calls this cannot be enumerated.
        """
        if key not in self._rngs:
            self._rngs[key] = self._host.create_rng(_require_string(key))
        return self._rngs[key]

    def log(self, text: str, to: str | Iterable[str] | None = None) -> None:
        """Record `text` for the replay, publicly or for the seats `to`. It enters no prompt."""
        seats = None if to is None else self._parse_seats(to)
        self._state.events.append((len(self._state.requests), _require_string(text), seats))

    def secret(self, text: str, known_to: str | Iterable[str] = ()) -> None:
        """Declare that `tiltyard check` must find `text` only in the prompts of `known_to`.

        Declare `text` again with more seats when they may learn it.
        """
        if not _require_string(text):
            raise ValueError("A secret cannot be empty. Pass the text that must not leak.")
        self._state.secrets.append((len(self._state.requests), text, self._parse_seats(known_to)))

    async def once(self, key: str, fn: Callable[..., Any], *args: Any) -> Any:
        """Return the JSON result of `fn(*args)`, and cache it under `key` for later branches."""
        call_id, request_count = (
            (_require_string(key), self._call_counts[key]),
            len(self._state.requests),
        )
        self._call_counts[key] += 1
        if (result_json := self._state.cached_calls.get(call_id)) is None:
            self._state.pending_call_count += 1
            try:
                is_async = inspect.iscoroutinefunction(fn)
                value = fn(*args) if is_async else await asyncio.to_thread(fn, *args)
                result_json = to_json(await value if inspect.isawaitable(value) else value)
            finally:
                self._state.pending_call_count -= 1
        self._state.calls.append((request_count, *call_id, result_json))
        return json.loads(result_json)

    def mark(self, snapshot: Any) -> None:
        """Let a branch start here, with `snapshot` (JSON) as `restored`, instead of replaying."""
        if self._pending_request_count or self._state.pending_call_count:
            raise ValueError(
                "mark() was called while an ask() or a once() was pending. Await those first."
            )
        rng_states = {key: rng.getstate() for key, rng in self._rngs.items()}
        self._state.add_snapshot(to_json(snapshot), rng_states)

    def _parse_seats(self, names: str | Iterable[str]) -> tuple[str, ...]:
        """Return `names` as a tuple. Raise `ValueError` if one is not a seat."""
        seats = (names,) if isinstance(names, str) else tuple(names)
        for seat in seats:
            self._state.get_role(seat)
        return seats


def _require_string(value: str) -> str:
    """Return `value`. Raise unless it is a string that the records can store."""
    if not isinstance(value, str):
        raise TypeError(f"Expected a string, not {value!r:.80}. Convert it with str().")
    to_json(value)
    return value
