"""Past versions as opponents: membership, results and matchmaking."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean

from tiltyard.configs.errors import RunError
from tiltyard.configs.schema import LeagueConfig
from tiltyard.records.checkpoints import LeagueState
from tiltyard.records.episodes import TRUNK, Episode
from tiltyard.records.scores import find_scored_games
from tiltyard.specs.game_spec import Sides, are_opponents

# Results decay by this factor per step, since the policy that produced them changes.
RESULT_DECAY = 0.95


@dataclass(frozen=True)
class LeagueMember:
    version: int
    win_rate: float
    """The learning side's recent mean score against this member; 0.5 before any game."""
    games: float
    """The decayed number of games behind `win_rate`."""


# Given the members, oldest first, returns a weight for each.
Matchmaker = Callable[[Sequence[LeagueMember]], Sequence[float]]

MATCHMAKERS: dict[str, Matchmaker] = {
    "latest": lambda members: [float(member is members[-1]) for member in members],
    "uniform": lambda members: [1.0] * len(members),
    "prioritised": lambda members: [(1 - member.win_rate) ** 2 for member in members],
}


def sample_opponents(
    league: LeagueState,
    policy: str,
    matchmaker: Matchmaker,
    opponent_count: int,
    rng: random.Random,
) -> list[int]:
    """Return `opponent_count` member versions, sampled with replacement by `matchmaker`."""
    members = []
    for version in league.members:
        total_score, game_count = league.results.get(policy, {}).get(version, (0.0, 0.0))
        # A prior of one drawn game keeps the weight of a member that always loses above 0.
        members.append(LeagueMember(version, (total_score + 0.5) / (game_count + 1), game_count))
    try:
        weights = [float(weight) for weight in matchmaker(members)]
    except Exception as error:
        raise RunError(f"league.draw raised {error!r}. Return a weight for each member.") from error
    if len(weights) != len(members) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
        raise RunError(
            f"league.draw returned {weights!r:.200} for {len(members)} members. Return a weight "
            "of 0 or more for each, not all 0."
        )
    return rng.choices(league.members, weights, k=opponent_count)


def update_league(
    league: LeagueState,
    config: LeagueConfig,
    step: int,
    episodes: Sequence[Episode],
    sides_by_game: Mapping[str, Sides] = {},
) -> LeagueState:
    """Return `league` after `step`, with decayed results plus the scores of `episodes`.

    A member's result is the mean score of the policies that oppose it, not of its team-mates.
    Above `config.size`, the member whose removal leaves the smallest version gap is evicted.
    """
    members = list(league.members)
    if step % config.every == 0:
        members.append(step)
    while len(members) > config.size:
        del members[
            min(
                range(1, len(members) - 1),
                key=lambda index: members[index + 1] - members[index - 1],
            )
        ]
    results = {
        policy: {
            version: (RESULT_DECAY * total_score, RESULT_DECAY * game_count)
            for version, (total_score, game_count) in results_by_version.items()
            if version in members
        }
        for policy, results_by_version in league.results.items()
    }
    scored_games = find_scored_games(episodes)
    for episode in (e for e in episodes if e.status != TRUNK and e.game in scored_games):
        sides = sides_by_game.get(episode.game, {})
        for (policy, version), score in _compute_scores_against_members(episode, sides).items():
            if version in members:
                total_score, game_count = results.setdefault(policy, {}).get(version, (0.0, 0.0))
                results[policy][version] = (total_score + score, game_count + 1)
    return LeagueState(members=tuple(members), results=results)


def _compute_scores_against_members(episode: Episode, sides: Sides) -> dict[tuple[str, int], float]:
    """Return the opposing policies' mean score, by each seated member's policy and version."""
    scores = defaultdict(list)
    # Without the penalized seats, a member would seem weaker for each loss that ended in a crash.
    seat_scores = episode.scores | dict.fromkeys(episode.penalized_seats, 0.0)
    scored_seats = [seat for seat in episode.seats if seat.seat in seat_scores]
    for member, seat in product(episode.seats, scored_seats):
        if (
            member.player.startswith("league:")
            and member.version is not None
            and seat.player.startswith("policy:")
            and are_opponents(sides, member.role, seat.role)
        ):
            key = member.player.removeprefix("league:"), member.version
            scores[key].append(seat_scores[seat.seat])
    return {key: fmean(values) for key, values in scores.items()}
