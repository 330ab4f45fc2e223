"""The blind player: the best fixed ranking of `choices`, which ignores the prompt."""

import random
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean

from tiltyard.envs.game import Script
from tiltyard.envs.request_types import Request
from tiltyard.records.episodes import Group
from tiltyard.specs.group_spec import Rankings


def fit_rankings(groups: Iterable[Group]) -> Rankings:
    """Return, by role and choice, the mean of a seat's return minus its group mean.

    `groups` must come from a blind player without rankings, which chooses at random. The result
    is empty if any episode was dropped.
    """
    advantages: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for group in groups:
        if any(episode.is_dropped for episode in group.episodes):
            return {}  # The episodes that the blind player can finish are a biased sample.
        returns_by_episode = {episode.episode_id: episode.returns for episode in group.episodes}
        for turn in group.turns:
            if turn.player == "blind" and turn.choices:
                mean_return = fmean(
                    seat_returns[turn.seat]
                    for seat_returns in returns_by_episode.values()
                    if turn.seat in seat_returns
                )
                advantages[turn.role][turn.reply].append(
                    returns_by_episode[turn.episode_id][turn.seat] - mean_return
                )
    # A pseudo-observation of 0 shrinks the estimate for a rarely sampled choice.
    return {
        role: {
            choice: sum(values) / (len(values) + 1) for choice, values in values_by_choice.items()
        }
        for role, values_by_choice in advantages.items()
    }


def create_blind_script(ranking: Mapping[str, float], fallback_script: Script) -> Script:
    """Return a script that picks uniformly among the top-ranked choices.

    Requests without `choices` go to `fallback_script`.
    """

    def choose_reply(request: Request, rng: random.Random) -> str | Mapping[str, float]:
        if request.choices is None:
            return fallback_script(request, rng)
        max_advantage = max(ranking.get(choice, 0.0) for choice in request.choices)
        best_choices = [
            choice for choice in request.choices if ranking.get(choice, 0.0) == max_advantage
        ]
        return dict.fromkeys(best_choices, 1 / len(best_choices))

    return choose_reply
