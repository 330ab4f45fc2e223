"""The records of played episodes. Field names are the columns of the run's Parquet files."""

from dataclasses import dataclass, field, replace

OK = "ok"
# The status of an episode that was played only for other episodes to branch from.
TRUNK = "trunk"


@dataclass(frozen=True)
class Seat:
    seat: str
    role: str
    player: str
    version: int | None = None
    """The version of a policy or a league member; None for other players."""


@dataclass(frozen=True)
class Reward:
    seat: str
    value: float
    reason: str
    illegal: bool = False
    details: str | None = None
    """JSON."""


@dataclass(frozen=True)
class Event:
    turn: int
    """The number of requests made before this event."""
    text: str
    to: tuple[str, ...] | None
    """The seats that can observe the event; None for all."""


@dataclass(frozen=True)
class ChanceOutcome:
    key: str
    index: int
    value: str


@dataclass(frozen=True)
class CachedCall:
    key: str
    result: str
    """JSON."""


@dataclass(frozen=True)
class ChatMessage:
    role: str
    content: str
    extra: str | None = None
    """The message's other keys, as JSON."""


@dataclass(frozen=True)
class Turn:
    episode_id: str
    turn: int
    seat: str
    seat_turn: int
    role: str
    player: str
    version: int | None = None
    messages: tuple[ChatMessage, ...] = ()
    choices: tuple[str, ...] | None = None
    pattern: str | None = None
    schema: str | None = None
    """JSON."""
    tools: str | None = None
    """JSON."""
    think: int | None = None
    reply: str = ""
    reasoning: str | None = None
    tool_calls: str | None = None
    """JSON: a list of `{id, name, arguments}`."""
    cut_off: bool = False
    temperature: float | None = None
    prompt_ids: tuple[int, ...] = ()
    choice_ids: tuple[tuple[int, ...], ...] | None = None
    """Each choice's tokens and the end token, which define the answer's sampling mask."""
    grammar: str | None = None
    """The mask of a pattern, a schema or tools, in llguidance's Lark syntax."""
    reply_ids: tuple[int, ...] = ()
    reasoning_end: int = 0
    answer_start: int = 0
    """`reply_ids` are sampled up to `reasoning_end`, forced up to this index, then the answer."""
    reasoning_stop_id: int | None = None
    """An end token sampled at `reasoning_end`: replaced in `reply_ids`, but not in `logprobs`."""
    reasoning_overrun: bool = False
    """Whether the model was still reasoning after `think` tokens. Format 1 lacks this column."""
    logprobs: tuple[float, ...] = ()
    rewards: tuple[Reward, ...] = ()
    advantage: float | None = None


@dataclass(frozen=True)
class Episode:
    episode_id: str
    group_id: str
    step: int
    split: str
    game: str
    seed: int
    task: str | None = None
    """JSON."""
    seats: tuple[Seat, ...] = ()
    returns: dict[str, float] = field(default_factory=dict)
    rewards: tuple[Reward, ...] = ()
    """The rewards that belong to no turn."""
    scores: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    truncated: bool = False
    events: tuple[Event, ...] = ()
    draws: tuple[ChanceOutcome, ...] = ()
    calls: tuple[CachedCall, ...] = ()
    parent_episode_id: str | None = None
    branch_turn: int | None = None
    status: str = OK
    """`ok`, `trunk`, or why it was dropped: `crash`, `timeout`, `blocked` or `too_many_asks`."""
    error: str | None = None
    penalized_seats: tuple[str, ...] = ()
    """The seats that train on this dropped episode as a loss, as a reply can have caused it."""

    @property
    def is_dropped(self) -> bool:
        return self.status not in (OK, TRUNK)


@dataclass(frozen=True)
class Group:
    episodes: tuple[Episode, ...]
    turns: tuple[Turn, ...]

    def strip_for_learner(self) -> "Group":
        """Return a copy with only the outcomes, and the policies' turns without their text."""
        episodes = (
            replace(episode, task=None, events=(), draws=(), calls=()) for episode in self.episodes
        )
        turns = (
            replace(turn, messages=(), reply="", reasoning=None)
            for turn in self.turns
            if turn.player.startswith("policy:")
        )
        return Group(tuple(episodes), tuple(turns))
