"""Every key of a config. A field's docstring is its entry in the reference."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qs, urlsplit

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from tiltyard.configs.players import NAME_PATTERN, PlayerCandidates, PlayerSpec, Temperature
from tiltyard.configs.schedule import Schedule
from tiltyard.configs.section import Section
from tiltyard.configs.wandb import WandbConfig

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
MemoryFraction = Annotated[float, Field(gt=0, le=1)]
Name = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]

# The model name of `[model]`. No key of `[models]` can equal it.
BASE_MODEL = "<base>"


def get_model_section(model_name: str) -> str:
    """Return the dotted key of the config section that describes `model_name`."""
    return "model" if model_name == BASE_MODEL else f"models.{model_name}"


def _validate_gpus(gpus: float) -> float:
    if gpus > 1 and gpus % 1:
        raise ValueError("give a whole number of GPUs, or a part of one.")
    return gpus


def _reject_credentials(uri: str) -> str:
    components = urlsplit(uri)
    if components.password or "sig" in parse_qs(components.query):
        raise ValueError(
            "a key in the URI would be recorded with the run. Put it in the environment, "
            "as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for S3."
        )
    return uri


def _normalize_base_url(url: str) -> str:
    components = urlsplit(url)
    if "@" in components.netloc or components.query or components.fragment:
        raise ValueError(
            "the URL is recorded with the run, so it takes no user, password or query. Put the "
            "key in an environment variable, and name that in key_env."
        )
    if (
        components.scheme not in ("http", "https")
        or not components.hostname
        or components.port == 0
    ):
        raise ValueError("write the server's base URL, such as http://localhost:8000/v1.")
    return url.strip().rstrip("/").removesuffix("/chat/completions")


def _validate_variable_name(name: str) -> str:
    if not name.isidentifier():
        raise ValueError("write the name of an environment variable, such as OPENAI_API_KEY.")
    return name


Uri = Annotated[Text, AfterValidator(_reject_credentials)]
Gpus = Annotated[float, Field(ge=0, le=64), AfterValidator(_validate_gpus)]


class GameConfig(Section):
    name: Text
    """A built-in game, `file.py:Class` (relative to the config) or `module:Class`."""
    options: dict[str, JsonValue] = {}
    """Values for the game's annotated fields."""
    files: tuple[Text, ...] = ()
    """Globs of data files that travel with the game, relative to the config if that is above it."""
    weight: PositiveFloat = 1.0
    """In `[[games]]`, the relative frequency of this game."""
    label: Name | None = None
    """Its name in records and, in a mix, in metrics. Default: the game's or its class's name."""


class LineupConfig(Section):
    players: PlayerCandidates
    """As in `[players]`."""
    weight: PositiveFloat = 1.0
    """The relative frequency of this lineup."""


class EngineConfig(Section):
    kind: Literal["auto", "local", "vllm"] = "auto"
    """`auto` is `vllm` where it is installed and a GPU runs bfloat16, else `local`."""
    cache_tokens: PositiveInt = 32_768
    """Tokens in the local engine's prefix cache. It always holds one whole context."""
    gpus: Gpus | None = None
    """For each engine: 0, part of a GPU, or several for tensor parallelism. Default: as fit."""
    memory: MemoryFraction | None = None
    """The fraction of each GPU's memory that it may use. Default: 0.9 of its share of the GPU."""
    args: dict[str, JsonValue] = {}
    """Passed to vLLM's `AsyncEngineArgs`. Those that would change what is sampled are refused."""
    stall_seconds: PositiveFloat = 300.0
    """An engine that has requests, and computes nothing for this long, is replaced."""


class ModelConfig(Section):
    name: Text
    """A name on the Hugging Face hub, or a directory (relative to the config)."""
    revision: Text | None = None
    """A branch, tag or commit on the hub. A run pins the commit that this names when it starts."""
    quantization: Literal["none", "nf4"] = "none"
    """`nf4` holds the base in 4 bits (QLoRA), in the learner and the engine alike."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on a GPU and on a CPU with AVX512-BF16, else float32."""
    context: PositiveInt | None = None
    """The token limit of a prompt plus its reply. Default: the model's limit, at most 32,768."""
    chat_template: str | None = None
    """A Jinja chat template to use in place of the tokenizer's."""
    template_args: dict[str, JsonValue] = {}
    """Variables for the chat template, such as `enable_thinking`."""


class OtherModelConfig(ModelConfig):
    temperature: Temperature | None = None
    """Default: `rollout.temperature`."""
    workers: NonNegativeInt = 0
    """Engines in a pool of its own. 0: each rollout worker loads it, beside the base model."""
    engine: EngineConfig | None = None
    """As `[engine]`, which is the default."""
    url: Annotated[str, AfterValidator(_normalize_base_url)] | None = None
    """The base URL of an OpenAI-compatible server, which plays the model that it calls `name`."""
    key_env: Annotated[str, AfterValidator(_validate_variable_name)] | None = None
    """With `url`: the environment variable that holds the server's key, on every node."""
    max_requests: PositiveInt = 16
    """With `url`: requests that one worker has under way at once."""
    timeout_seconds: PositiveFloat = 120.0
    """With `url`: the time limit of one request."""
    retries: Annotated[int, Field(ge=0, le=100)] = 4
    """With `url`: further tries after a failure, or after a reply that the ask does not allow."""
    request_args: dict[str, JsonValue] = {}
    """With `url`: keys to add to each request or to replace in it, such as `reasoning_effort`."""

    @model_validator(mode="after")
    def _validate_remote_keys(self) -> Self:
        remote_keys = {
            "url",
            "key_env",
            "max_requests",
            "timeout_seconds",
            "retries",
            "request_args",
        }
        set_keys = self.model_dump(exclude_defaults=True).keys() - {"name", "temperature"}
        if self.url and (invalid_keys := sorted(set_keys - remote_keys)):
            raise ValueError(
                f"a model with a url is not loaded here. Leave out {', '.join(invalid_keys)}."
            )
        if not self.url and (invalid_keys := sorted(set_keys & remote_keys)):
            raise ValueError(f"give the server's url, or leave out {', '.join(invalid_keys)}.")
        if invalid_keys := sorted(self.request_args.keys() & {"messages", "stream", "api_key"}):
            raise ValueError(f"request_args cannot set {', '.join(invalid_keys)}. Leave that out.")
        return self


class PolicyConfig(Section):
    start: Text | None = None
    """The directory of a PEFT adapter to start from. It decides `rank`, `alpha` and `targets`."""
    rank: Annotated[int, Field(ge=1, le=512)] = 16
    """The LoRA rank."""
    alpha: PositiveFloat = 32.0
    """LoRA's output is scaled by `alpha / rank`."""
    targets: Annotated[tuple[Text, ...], Field(min_length=1)] | None = None
    """Names of the linear layers to adapt, such as `q_proj`. Default: all but the output head."""
    credit: Text = "return"
    """`return`, `return_to_go`, `running_baseline`, `grpo`, or your own `file.py:name`."""
    discount: Fraction = 1.0
    """For `return_to_go`: what a reward is worth one turn of that seat earlier."""
    learning_rate: Schedule | None = None
    """Default: `train.learning_rate`."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""


class RolloutConfig(Section):
    workers: PositiveInt = 1
    """Rollout workers. Each has one engine."""
    min_workers: PositiveInt | None = None
    """The run starts with this many, and the rest join as resources appear. Default: all."""
    group_size: PositiveInt = 8
    """Episodes in a group: they share a game seed, a task and a lineup."""
    temperature: Annotated[Temperature, Field(gt=0)] = 1.0
    """The sampling temperature of players that set none: 0.01 to 2."""
    max_staleness: NonNegativeInt = 1
    """How many steps old a group's weights may be. At 0, playing and learning alternate."""
    max_tokens: PositiveInt = 256
    """The longest free-text reply, where an ask sets no `max_tokens`."""
    max_asks: PositiveInt = 10_000
    """An episode that asks more often than this is dropped."""
    max_in_flight: PositiveInt = 512
    """Episodes that one worker plays at once."""
    timeout_seconds: PositiveFloat = 600.0
    """An episode is dropped after this long, not counting its waits for the engine."""
    block_seconds: PositiveFloat = 60.0
    """An episode that blocks the event loop this long is dropped, and its worker replaced."""
    max_dropped: Fraction = 0.25
    """The lost fraction that fails an evaluation, or in a lineup's last 25 groups stops a run."""


class TrainConfig(Section):
    steps: PositiveInt = 200
    """Steps in the run. Each makes one version of every policy."""
    groups_per_step: PositiveInt = 16
    """Groups that one step learns from."""
    learning_rate: Schedule = Schedule(start=1e-4)
    """AdamW's learning rate."""
    entropy: Schedule = Schedule(start=0)
    """The weight of KL(policy, uniform) at each choice point of `choices`. It damps cycling."""
    explore: Schedule = Schedule(start=0)
    """The weight of KL(uniform, policy) at each choice point. It revives abandoned choices."""
    text_entropy: Schedule = Schedule(start=0)
    """The entropy bonus for each token of free text."""
    kl: Schedule = Schedule(start=0)
    """The weight of KL(policy, reference) for each token."""
    reference_every: NonNegativeInt = 0
    """Steps after which the policy itself becomes the reference. 0: it stays version 0."""
    max_grad_norm: PositiveFloat = 1.0
    """Each policy's gradient is clipped to this norm."""
    max_ratio: Annotated[float, Field(ge=1)] = 2.0
    """The cap on a token's weight, which is the learner's probability over the sampler's."""
    epochs: PositiveInt = 1
    """Optimizer steps on each step's groups."""
    clip: PositiveFloat = 0.2
    """From the second epoch on, ratios to the first are clipped to within this of 1."""
    divide_by_length: bool = False
    """Average a seat's token terms, as textbook GRPO does. This changes what is optimized."""
    push_every: PositiveInt = 1
    """Steps between the versions that workers play."""
    checkpoint_every: PositiveInt = 50
    """Steps between checkpoints."""
    checkpoint_minutes: PositiveFloat = 10.0
    """A step also ends with a checkpoint when the last one is this old."""
    keep_checkpoints: PositiveInt = 2
    """Older checkpoints and their adapters are deleted."""


class LearnerConfig(Section):
    count: PositiveInt = 1
    """Learners. They share out each step's turns, and add up their gradients."""
    shard: bool = False
    """Split the frozen base between the learners (FSDP), where one GPU cannot hold it."""
    gpus: Fraction | None = None
    """For each learner: 0, 1 or part of a GPU. Default: as fit."""
    memory: MemoryFraction | None = None
    """The fraction of its GPU's memory that it may fill. Default: its share of the GPU."""
    micro_batch_tokens: PositiveInt | None = None
    """Tree nodes in a pass. Default: by free GPU memory; on a CPU, 2,048 or 1.5 longest turns."""
    gradient_checkpointing: bool | None = None
    """Recompute all layers in the backward pass, or none. Default: as many as memory demands."""
    compile: bool = True
    """On a GPU, compile the decoder layer. The first start takes about a minute longer."""
    gap_every: PositiveInt = 10
    """Steps between checks of the sampler's log-probs against the learner's."""
    max_gap: PositiveFloat = 0.1
    """The run stops when the mean gap is above this in three checks running."""
    stall_seconds: PositiveFloat = 900.0
    """Learners that finish no micro-batch or credit rule's call for this long count as hung."""


class LeagueConfig(Section):
    every: PositiveInt = 20
    """Steps between the snapshots that join the league. Version 0 is its first member."""
    size: Annotated[int, Field(ge=2)] = 20
    """The maximum member count. Past it, members are thinned evenly; the first and last stay."""
    draw: Text = "uniform"
    """`latest`, `uniform`, `prioritised` (by who beats us), or your own `file.py:name`."""
    opponents: PositiveInt = 4
    """Members sampled for each step, among which its groups are shared. It bounds adapters held."""
    anchor: PlayerSpec = PlayerSpec(use="base")
    """The fixed player whose rating is 0 in a tournament."""


class BranchingConfig(Section):
    kind: Literal["none", "mid_game", "nested"] = "none"
    """Whether training groups start in mid-game, or give each opening several continuations."""
    trunk: PlayerSpec | None = None
    """`mid_game`: who takes the policies' seats in a trunk. Default: the policies."""
    groups_per_trunk: PositiveInt = 4
    """`mid_game`: branch turns in one trunk. It must divide `train.groups_per_step`."""
    horizon: PositiveInt | None = None
    """`mid_game`: the maximum turn count of a policy's seat in a branch. Default: to the end."""
    opening_asks: PositiveInt = 1
    """`nested`: the asks that make up an opening. `rollout.group_size` openings are a group."""
    continuations: Annotated[int, Field(ge=2)] = 4
    """`nested`: episodes that go on from each opening."""


class SuiteConfig(Section):
    game: Text | None = None
    """The label of one of the run's games, or any game's name. Default: the run's first."""
    options: dict[str, JsonValue] = {}
    """Options that replace those of the run."""
    players: PlayerCandidates = {}
    """Players that replace those of the run."""
    episodes: PositiveInt | None = None
    """Default: `eval.episodes`."""


class EvalConfig(Section):
    every: NonNegativeInt = 50
    """Steps between evaluations; the first and last versions are evaluated too. 0: never."""
    episodes: PositiveInt = 200
    """Episodes in each suite, on held-out seeds."""
    baselines: tuple[Literal["base", "blind"], ...] = ("base", "blind")
    """Who takes the policies' seats on the same seeds. In self-play, `base` plays each side too."""
    blind_groups: PositiveInt = 32
    """Groups of random play, on training seeds, that the blind player is fitted on."""
    suites: dict[Name, SuiteConfig] = {}


class RecordConfig(Section):
    fraction: Fraction = 1.0
    """The fraction of training groups whose turns are kept. Every episode gets its row."""


class ClusterConfig(Section):
    kind: Literal["ray", "process"] = "ray"
    """`process` runs one worker and one learner in the calling process, without Ray."""
    wait_minutes: NonNegativeFloat = 15.0
    """How long a run waits for nodes that it lacks, and at its end for a mirror that is down."""
    silence_seconds: PositiveFloat = 60.0
    """An actor, or a mirror's writer, that sends no heartbeat for this long is replaced."""


class Config(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds the adapters, the training games and every sample."""
    mirror: Uri | None = None
    """A URI such as `s3://bucket/run`. It receives the run, which can resume from it elsewhere."""
    game: GameConfig | None = None
    games: tuple[GameConfig, ...] = ()
    model: ModelConfig
    models: dict[Name, OtherModelConfig] = {}
    players: PlayerCandidates = {}
    """Role or team to a player, or to a list of them. Default: the game's, else `policy:main`."""
    lineups: tuple[LineupConfig, ...] = ()
    policies: dict[str, PolicyConfig] = {}
    league: LeagueConfig = LeagueConfig()
    branching: BranchingConfig = BranchingConfig()
    engine: EngineConfig = EngineConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    learner: LearnerConfig = LearnerConfig()
    cluster: ClusterConfig = ClusterConfig()
    eval: EvalConfig = EvalConfig()
    record: RecordConfig = RecordConfig()
    wandb: WandbConfig = WandbConfig()

    @property
    def game_configs(self) -> tuple[GameConfig, ...]:
        return (self.game,) if self.game else self.games

    @property
    def groups_per_spec(self) -> int:
        return self.branching.groups_per_trunk if self.branching.kind == "mid_game" else 1

    def get_model_config(self, model_name: str) -> ModelConfig:
        return self.model if model_name == BASE_MODEL else self.models[model_name]

    def get_engine_config(self, model_name: str) -> EngineConfig:
        return (model_name != BASE_MODEL and self.models[model_name].engine) or self.engine

    def with_model_values(self, key: str, values: Mapping[str, Any]) -> Self:
        """Return a copy in which each model that `values` names has that value for `key`."""
        models = {
            name: model.model_copy(update={key: values[name]}) if name in values else model
            for name, model in ({BASE_MODEL: self.model} | self.models).items()
        }
        return self.model_copy(update={"model": models.pop(BASE_MODEL), "models": models})

    @model_validator(mode="after")
    def _validate_groups_per_trunk(self) -> Self:
        if self.train.groups_per_step % self.groups_per_spec:
            raise ValueError("make train.groups_per_step a multiple of branching.groups_per_trunk.")
        return self

    @model_validator(mode="after")
    def _validate_min_workers(self) -> Self:
        if (self.rollout.min_workers or 1) > self.rollout.workers:
            raise ValueError("lower rollout.min_workers to rollout.workers, or raise that.")
        return self

    @model_validator(mode="after")
    def _validate_exclusive_keys(self) -> Self:
        if bool(self.game) == bool(self.games):
            raise ValueError("write either [game] or [[games]].")
        if self.players and self.lineups:
            raise ValueError("write either [players] or [[lineups]].")
        return self

    @model_validator(mode="after")
    def _validate_push_every(self) -> Self:
        limit = self.rollout.max_staleness + 1
        if self.train.push_every > limit:
            raise ValueError(
                f"train.push_every is {self.train.push_every}, so a step would wait for weights "
                f"that come after it. Lower it to {limit}, or raise rollout.max_staleness."
            )
        return self
