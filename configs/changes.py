"""Compares a config with the one that a run was started with."""

import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from tiltyard.configs.credentials import redact_credentials
from tiltyard.configs.schema import Config

# These determine what the saved weights mean, which task comes next and which versions are kept.
FIXED_KEYS = (
    "seed",
    "branching.kind",
    "branching.groups_per_trunk",
    "game.name",
    "model.name",
    "model.quantization",
    "model.revision",
    "policies.*.start",
    "policies.*.rank",
    "policies.*.alpha",
    "policies.*.targets",
    "rollout.max_staleness",
    "train.groups_per_step",
    "train.push_every",
)
# These change the training task, which is easy to do by mistake, so they need --accept-changes.
GUARDED_KEYS = (
    "game.*",
    "games",
    "lineups",
    "model.chat_template",
    "model.template_args.*",
    "models.*",
    "players.*",
)
# A run may resume on a cluster of another size, and connect to a remote model with other settings.
PLACEMENT_KEYS = (
    *("models.*.workers", "models.*.engine", "models.*.engine.*"),
    *("models.*.key_env", "models.*.max_requests", "models.*.timeout_seconds", "models.*.retries"),
)
# These are known to leave the objective as it is. Any other key, including one that is added later,
# needs --accept-changes unless the command names the run.
HARMLESS_KEYS = (
    *PLACEMENT_KEYS,
    *("cluster.*", "engine.*", "learner.*", "model.dtype"),
    *("rollout.workers", "rollout.min_workers", "rollout.max_in_flight"),
    *("rollout.timeout_seconds", "rollout.block_seconds", "rollout.max_dropped"),
    *("train.steps", "train.checkpoint_every", "train.checkpoint_minutes"),
    *("eval.*", "league.anchor.*", "record.*", "mirror", "wandb.*"),
)
# These affect only future group specs, so a fork may change them.
GROUP_SPEC_KEYS = ("seed", "branching.*", "train.groups_per_step")
# These take effect without a new step: they end a run at its current step, mirror it or log it.
IMMEDIATE_KEYS = ("train.steps", "mirror", "wandb.*")


@dataclass(frozen=True)
class ConfigChange:
    key: str
    old_value: Any
    new_value: Any

    @property
    def is_fixed(self) -> bool:
        return self._matches_any(FIXED_KEYS)

    @property
    def is_guarded(self) -> bool:
        return self._matches_any(GUARDED_KEYS) and not self._matches_any(PLACEMENT_KEYS)

    @property
    def is_harmless(self) -> bool:
        if self.key == "train.keep_checkpoints":  # A lower value deletes checkpoints.
            return bool(self.new_value > self.old_value)
        return self._matches_any(HARMLESS_KEYS)

    @property
    def is_allowed_in_fork(self) -> bool:
        return self._matches_any(GROUP_SPEC_KEYS)

    @property
    def is_immediate(self) -> bool:
        return self._matches_any(IMMEDIATE_KEYS)

    def _matches_any(self, patterns: tuple[str, ...]) -> bool:
        return any(fnmatchcase(self.key, pattern) for pattern in patterns)

    def __str__(self) -> str:
        keys = tuple(self.key.split("."))
        old_text, new_text = (
            "unset" if value is None else json.dumps(redact_credentials(value, keys))
            for value in (self.old_value, self.new_value)
        )
        return f"{self.key} was {old_text} and is now {new_text}"


def diff_configs(old_config: Config, new_config: Config) -> list[ConfigChange]:
    old_values, new_values = (
        _flatten_section(config.model_dump(mode="json")) for config in (old_config, new_config)
    )
    return [
        ConfigChange(key, old_values.get(key), new_values.get(key))
        for key in old_values | new_values
        if old_values.get(key) != new_values.get(key)
    ]


def _flatten_section(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaf values of `section` by dotted key. A list is a leaf."""
    values: dict[str, Any] = {}
    for key, value in section.items():
        is_section = isinstance(value, dict)
        values |= (
            _flatten_section(value, f"{prefix}{key}.") if is_section else {prefix + key: value}
        )
    return values
