import math
import random
import subprocess
import sys

import numpy as np
import pytest

from tiltyard import InputError
from tiltyard.configs.schema import Config
from tiltyard.learner.credit import CREDIT_RULES, load_credit_rules
from tiltyard.learner.credit.estimator import AdvantageEstimator
from tiltyard.records.episodes import Episode, Group, Reward, Seat, Turn
from tiltyard.specs.user_code import UserCode


def make_group(name, returns, turn_rewards=(0,), players=(), **fields):
    """Return a group of one episode, whose id is `name` and whose group id is `name[0]`."""
    seats = tuple(Seat(seat, seat, dict(players).get(seat, "policy:main")) for seat in returns)
    turns = tuple(
        Turn(name, n, seat.seat, n, seat.role, seat.player, rewards=(Reward(seat.seat, r, ""),))
        for seat in seats
        for n, r in enumerate(turn_rewards)
    )
    episode = Episode(name, name[0], 1, "train", "game", 0, seats=seats, returns=returns, **fields)
    return Group((episode,), turns)


def estimate_by_seat(groups, estimator):
    """Return each turn's advantage, by episode id and seat."""
    advantages = {}
    for sample in estimator.estimate_advantages(groups):
        key = (sample.turn.episode_id, sample.turn.seat)
        advantages.setdefault(key, []).append(sample.advantage)
    return advantages


def test_a_seat_is_compared_with_itself_in_its_own_group_in_any_order():
    groups = [
        make_group("a1", {"x": 2, "y": -2}),
        make_group("a2", {"x": 1, "y": -1}),
        make_group("a3", {"x": 6, "y": -6}),
        make_group("a4", {"x": 0, "y": 0}, status="crash"),
        make_group("b1", {"x": 100, "z": 5}),
        make_group("b2", {"x": 101}, turn_rewards=()),
        make_group("c1", {"x": 1}, players={"x": "league:main"}),
    ]
    random.Random(0).shuffle(groups)
    assert estimate_by_seat(groups, AdvantageEstimator("main", CREDIT_RULES["return"])) == {
        **{("a1", "x"): [-1.5], ("a2", "x"): [-3], ("a3", "x"): [4.5]},
        **{("a1", "y"): [1.5], ("a2", "y"): [3], ("a3", "y"): [-4.5]},
        **{("b1", "x"): [-1], ("b1", "z"): [0]},
    }


@pytest.mark.parametrize("rule", ["return", "return_to_go", "grpo"])
@pytest.mark.parametrize(
    ("exact", "rounded"),
    [(0.1, math.nextafter(0.1, 1)), (0.1, float(np.float32(0.1))), (0, 0.1 + 0.2 - 0.3)],
)
def test_returns_that_differ_by_rounding_give_zero_advantages(rule, exact, rounded):
    groups = [make_group(f"a{n}", {"x": rounded if n % 3 else exact}) for n in range(8)]
    estimator = AdvantageEstimator("main", CREDIT_RULES[rule])
    assert list(estimate_by_seat(groups, estimator).values()) == [[0]] * 8


def test_return_to_go_discounts_and_excludes_earlier_rewards():
    # The returns-to-go are 1 + 2 / 2 + 12 / 4 = 5, 8 and 12 in a1, and 7 and 2 in a2.
    groups = [make_group("a1", {"x": 15}, (1, 2, 4)), make_group("a2", {"x": 8}, (6, 2))]
    estimator = AdvantageEstimator("main", CREDIT_RULES["return_to_go"], discount=0.5)
    assert estimate_by_seat(groups, estimator) == {("a1", "x"): [-2, 6, 10], ("a2", "x"): [2, -6]}


def test_the_running_baseline_is_per_role_and_from_earlier_steps_only():
    estimator = AdvantageEstimator("main", CREDIT_RULES["running_baseline"])
    steps = [{"x": 10, "y": -1}, {"x": 20, "y": -1}, {"x": 20, "y": 0}]
    advantages = [estimate_by_seat([make_group("a1", returns)], estimator) for returns in steps]
    assert [step["a1", "x"][0] for step in advantages] == pytest.approx([10, 10, 9])
    assert [step["a1", "y"][0] for step in advantages] == pytest.approx([-1, 0, 1])


def test_a_trunk_is_credited_once_on_the_mean_of_its_continuations():
    def make_continuation(name, value, **fields):
        rewards = (Reward("x", value, "outcome"),)
        return make_group(name, {"x": value}, rewards=rewards, parent_episode_id=name[:2], **fields)

    groups = [make_group(name, {"x": 0}, status="trunk") for name in ("a1", "a2", "a3")]
    groups += [make_continuation(*case) for case in [("a1-1", 1), ("a1-2", 5), ("a2-1", 10)]]
    groups += [make_continuation(name, 0, status="crash") for name in ("a2-2", "a3-1")]
    samples = AdvantageEstimator("main", CREDIT_RULES["return"]).estimate_advantages(groups)
    assert {s.turn.episode_id: (s.advantage, s.weight) for s in samples} == {
        **{"a1": (-7, 2), "a2": (7, 1)},
        **{"a1-1": (-4, 1), "a1-2": (4, 1), "a2-1": (0, 1)},
    }


def test_a_rule_that_returns_the_wrong_shape_is_rejected():
    estimator = AdvantageEstimator("main", lambda siblings: [[1, 2]])
    with pytest.raises(ValueError, match=r"one advantage per turn.*lengths \[1\], got \[2\]"):
        estimator.estimate_advantages([make_group("a1", {"x": 1})])


@pytest.mark.parametrize("rule", CREDIT_RULES)
def test_group_size_1_is_rejected_exactly_if_it_gives_no_advantage(rule, tmp_path):
    config = Config.model_validate(
        {
            "game": {"name": "kuhn_poker"},
            "model": {"name": "tiny"},
            "policies": {"other": {"credit": "running_baseline"}, "main": {"credit": rule}},
            "rollout": {"group_size": 1},
        }
    )
    estimator = AdvantageEstimator("main", CREDIT_RULES[rule])
    [sample] = estimator.estimate_advantages([make_group("a1", {"x": 1})])
    if sample.advantage:
        assert load_credit_rules(config, UserCode(tmp_path))[rule] is CREDIT_RULES[rule]
    else:
        with pytest.raises(InputError, match=r"Set rollout\.group_size to 2 or more"):
            load_credit_rules(config, UserCode(tmp_path))


def test_the_rules_import_without_torch():
    program = "import sys; sys.modules['torch'] = None; import tiltyard.learner.credit.estimator"
    subprocess.run([sys.executable, "-c", program], check=True)
