"""Tiltyard trains language models by letting them play. What this module exports is the API."""

from typing import TYPE_CHECKING, Any

from tiltyard.api import TrainResult, dry_run, evaluate, export, report, tournament, train
from tiltyard.configs.errors import InputError, RunError
from tiltyard.envs.failures import UnscoredError
from tiltyard.envs.game import EpisodeResult, Game, Outcome
from tiltyard.envs.loading import registry as _loading
from tiltyard.envs.request_types import Endpoint, PromptTooLong, Reply, Request, ToolCall
from tiltyard.envs.restrictions import call_text
from tiltyard.envs.table import Table
from tiltyard.records.rewards import SeatRewards, Siblings
from tiltyard.specs.league import LeagueMember

if TYPE_CHECKING:
    from tiltyard.envs.bridges.dataset import DatasetGame
    from tiltyard.envs.bridges.http import HttpGame
    from tiltyard.envs.bridges.openenv import OpenEnvGame
    from tiltyard.envs.bridges.openspiel import OpenSpielGame
    from tiltyard.envs.bridges.textarena import TextArenaGame

__all__ = [
    "DatasetGame",
    "Endpoint",
    "EpisodeResult",
    "Game",
    "HttpGame",
    "InputError",
    "LeagueMember",
    "OpenEnvGame",
    "OpenSpielGame",
    "Outcome",
    "PromptTooLong",
    "Reply",
    "Request",
    "RunError",
    "SeatRewards",
    "Siblings",
    "Table",
    "TextArenaGame",
    "ToolCall",
    "TrainResult",
    "UnscoredError",
    "call_text",
    "dry_run",
    "evaluate",
    "export",
    "report",
    "tournament",
    "train",
]


def __getattr__(name: str) -> Any:
    """A bridge is imported when it is first used."""
    for bridge, path in _loading.BRIDGES.items():
        if path.rpartition(":")[2] == name:
            return _loading.load_built_in_game(bridge)
    raise AttributeError(f"module 'tiltyard' has no attribute {name!r}")
