"""Metric keys that both their writers and their readers need."""

from collections.abc import Iterable

POLICY_FAMILIES = ("policy_reward", "policy_win_rate")
# The results of a side that a policy plays while the base plays all other sides.
SIDE_FAMILIES = ("side_reward", "side_win_rate")
OPPONENT_SEPARATOR = "/vs="
# In `evals.jsonl`, each is stored beside a mean, under `<key>/<field>`.
ESTIMATE_FIELDS = ("low", "high", "episodes", "tasks")


def select_policy_keys(keys: Iterable[str]) -> list[str]:
    """Return the keys of `POLICY_FAMILIES` that are worth showing, in their given order.

    A policy's result against itself is constant in a zero-sum game, so it is omitted, with the
    total that includes it. So is a total that only repeats the result against one opponent.
    """
    opponents_by_total: dict[str, list[str]] = {}
    for key in keys:
        total_key, _, opponent = key.partition(OPPONENT_SEPARATOR)
        if key.partition("/")[0] in POLICY_FAMILIES:
            opponents_by_total.setdefault(total_key, []).extend([opponent] if opponent else [])
    selected_keys = []
    for total_key, opponents in opponents_by_total.items():
        own_player = f"policy:{total_key.rpartition('/')[2]}"
        if len(opponents) != 1 and own_player not in opponents:
            selected_keys.append(total_key)
        selected_keys += [
            total_key + OPPONENT_SEPARATOR + opponent
            for opponent in opponents
            if opponent != own_player
        ]
    return selected_keys
