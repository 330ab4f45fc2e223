"""The penalty of a failed episode, the cost of skipped steps, and outliers."""

import json
import random

import pytest

from tiltyard.learner.credit import CREDIT_RULES
from tiltyard.learner.credit.estimator import AdvantageEstimator
from tiltyard.records.episodes import Episode, Group, Reward, Seat, Turn

ILLEGAL = Reward("x", -1, "illegal action", True, json.dumps({"skipped_steps": 1}))
RULES = CREDIT_RULES | {
    "total": lambda siblings: [[e.total] * len(e.turns) for e in siblings.episodes],
    "sum of turns": lambda siblings: [[sum(e.turns)] * len(e.turns) for e in siblings.episodes],
}


def make_episode(name, turn_rewards, outcome=0, is_crash=False, player="policy:main", **fields):
    """Return a group of one episode, whose id is `name` and whose group id is `name[0]`."""
    rewards = [r if isinstance(r, Reward) else Reward("x", r, "step") for r in turn_rewards]
    turns = tuple(Turn(name, n, "x", n, "x", player, rewards=(r,)) for n, r in enumerate(rewards))
    if is_crash:
        fields |= {"status": "crash", "penalized_seats": ("x",)}
    else:
        total = sum(reward.value for reward in rewards) + outcome
        fields |= {"returns": {"x": total}, "rewards": (Reward("x", outcome, "outcome"),)}
    seats = (Seat("x", "x", player),)
    return Group((Episode(name, name[0], 1, "train", "g", 0, seats=seats, **fields),), turns)


def make_crash(name, turn_rewards=(0,), **fields):
    return make_episode(name, turn_rewards, is_crash=True, **fields)


def make_episodes(returns):
    return [make_episode(f"a{index}", [value]) for index, value in enumerate(returns)]


def make_estimator(rule, **options):
    return AdvantageEstimator("main", RULES[rule], **options)


def estimate_by_episode(estimator, groups):
    advantages = {}
    for sample in estimator.estimate_advantages(groups):
        advantages.setdefault(sample.turn.episode_id, []).append(sample.advantage)
    return advantages


@pytest.mark.parametrize("rule", RULES)
def test_a_crash_is_worse_than_the_loss_that_it_replaces_under_every_rule(rule):
    def estimate_last_episodes(*episodes):
        estimator = make_estimator(rule)
        estimator.estimate_advantages(make_episodes([1, -1]))
        return estimate_by_episode(estimator, [*make_episodes([1] * 6), *episodes])

    losses = estimate_last_episodes(make_episode("a6", [-1]), make_episode("a7", [-1]))
    crashes = estimate_last_episodes(make_crash("a6"), make_crash("a7"))
    mixed = estimate_last_episodes(make_episode("a6", [-1]), make_crash("a7"))
    # GRPO divides the size of the penalty out, unless a loss stands beside it.
    assert crashes["a7"][0] <= losses["a7"][0] + 1e-3 < 0
    assert mixed["a7"] < mixed["a6"]


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_the_penalty_is_below_the_lowest_return_of_the_run_and_does_not_compound(scale):
    estimator = make_estimator("total")
    estimator.estimate_advantages(make_episodes([-5 * scale, scale]))
    for _ in range(300):
        estimator.estimate_advantages([*make_episodes([scale]), make_crash("a1")])
    resumed_estimator = make_estimator("total")
    resumed_estimator.restore_state(estimator.get_state())
    advantages = estimate_by_episode(resumed_estimator, [make_crash("a1")])
    assert advantages == {"a1": [pytest.approx(-6 * scale)]}
    assert resumed_estimator.metrics == {"penalized": 1}


def test_the_lowest_return_includes_this_step_and_other_players_in_the_role():
    groups = [make_crash("a1"), make_episode("b1", [-7], player="league:main")]
    assert estimate_by_episode(make_estimator("total"), groups) == {"a1": [-8]}


def test_learners_that_receive_the_groups_in_different_orders_agree():
    rng = random.Random(0)
    groups = [*make_episodes([rng.gauss() for _ in range(300)]), make_crash("ab"), make_crash("b1")]
    estimators = [make_estimator("running_baseline") for _ in range(2)]
    for _ in range(2):
        first, second = (e.estimate_advantages(rng.sample(groups, len(groups))) for e in estimators)
        assert first == second
    assert estimators[0].get_state() == estimators[1].get_state()


def test_a_crash_does_not_erase_the_costs_before_it():
    groups = [make_episode("a1", [-1]), make_crash("a2", [-4, -4, 0])]
    assert estimate_by_episode(make_estimator("total"), groups)["a2"] == [-9] * 3


def test_neither_stalling_nor_an_earlier_gain_softens_a_crash_under_return_to_go():
    groups = [make_episode("a1", [5, -5]), make_crash("a2", [5, *[0] * 30])]
    advantages = estimate_by_episode(make_estimator("return_to_go", discount=0.5), groups)
    assert max(advantages["a2"]) < 0 < min(advantages["a1"])


def test_a_penalized_opening_has_the_weight_of_its_continuations():
    groups = [make_episode(name, [0], status="trunk") for name in ("a1", "a2")]
    groups += [make_episode(name, [1], parent_episode_id=name[:2]) for name in ("a1-1", "a1-2")]
    groups += [make_episode("a2-1", [1], parent_episode_id="a2")]
    groups += [make_crash("a2-2", parent_episode_id="a2"), make_crash("a3")]
    samples = make_estimator("total", continuation_count=2).estimate_advantages(groups)
    assert {s.turn.episode_id: (s.advantage, s.weight) for s in samples} == {
        **{"a1": (1, 2), "a2": (0, 2), "a3": (-1, 2)},
        **{"a1-1": (1, 1), "a1-2": (1, 1), "a2-1": (1, 1), "a2-2": (-1, 1)},
    }


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("step_rewards", "outcome"), [([-5, -5, -5], 0), ([-1, -1, -1], 0), ([0, 0, 0], -50)]
)
def test_illegal_replies_do_not_pay_where_steps_or_a_loss_cost_more(rule, step_rewards, outcome):
    groups = [
        make_episode("a1", step_rewards, outcome),
        make_episode("a2", [ILLEGAL, *step_rewards[1:]]),
        make_episode("a3", [ILLEGAL] * 3),
    ]
    advantages = estimate_by_episode(make_estimator(rule), groups)
    assert advantages["a1"][0] > advantages["a2"][0] > advantages["a3"][0]


def test_an_illegal_reward_below_every_step_or_without_skipped_steps_is_unchanged():
    substituted_move = Reward("x", -0.1, "illegal action", True, '"a default move was played"')
    groups = [
        make_episode("a1", [-0.5]),
        make_episode("a2", [ILLEGAL]),
        make_episode("a3", [substituted_move]),
    ]
    advantages = estimate_by_episode(make_estimator("total"), groups)
    assert advantages == {"a1": [-0.5], "a2": [-1], "a3": [-0.1]}


@pytest.mark.parametrize("outlier", [1e6, -1e6])
@pytest.mark.parametrize("other_returns", [[], [0, 0, 0], [0, 1, 1]])
def test_the_running_baseline_recovers_from_an_outlier_and_names_it_once(outlier, other_returns):
    estimator, named_outliers = make_estimator("running_baseline"), []
    for returns in ([outlier, *other_returns], [0, 1], [0, 1]):
        advantages = estimate_by_episode(estimator, make_episodes(returns))
        named_outliers += estimator.metrics.values()
    assert [*advantages["a0"], *advantages["a1"]] == pytest.approx([-0.5, 0.5], abs=0.2)
    assert named_outliers == [outlier]


@pytest.mark.parametrize("other_returns", [[], [0, 1] * 15])
def test_an_outlier_sets_the_cost_of_a_skipped_step_only_temporarily(other_returns):
    estimator = make_estimator("running_baseline")
    estimator.estimate_advantages(make_episodes([-1e6, *other_returns]))
    illegal_episodes = [make_episode(f"b{index}", [ILLEGAL]) for index in range(4)]
    estimator.estimate_advantages([*make_episodes([-3, *[0, 1] * 14]), *illegal_episodes])
    advantages = estimate_by_episode(estimator, [*make_episodes([0, 1] * 14), *illegal_episodes])
    assert advantages["a0"] == [pytest.approx(0, abs=0.5)]
    assert advantages["b0"][0] - advantages["a0"][0] == pytest.approx(-1 - 3)


def test_an_illegal_reply_is_worse_than_an_outlier_of_the_same_step():
    groups = [*make_episodes([-1e6, *[1] * 30]), make_episode("ab", [ILLEGAL])]
    advantages = estimate_by_episode(make_estimator("total"), groups)
    assert advantages["ab"] < advantages["a0"]


def test_a_crash_in_a_continuation_does_not_erase_the_costs_of_its_opening():
    groups = [make_episode("a1", [0], status="trunk"), make_episode("a2", [-8], status="trunk")]
    groups += [make_episode("a1-1", [-1], parent_episode_id="a1")]
    groups += [make_crash("a2-1", parent_episode_id="a2")]
    advantages = estimate_by_episode(make_estimator("total"), groups)
    assert advantages == {"a1": [-1], "a1-1": [-1], "a2": [-9], "a2-1": [-2]}


def test_a_sparse_reward_is_no_outlier():
    estimator = make_estimator("running_baseline")
    for returns in ([0] * 500, [0] * 499 + [1000]):
        estimator.estimate_advantages(make_episodes(returns))
        assert estimator.metrics == {}
    assert estimate_by_episode(estimator, make_episodes([0])) == {"a0": [pytest.approx(-0.2)]}


def test_a_format_1_mean_that_absorbed_an_outlier_recovers():
    estimator = make_estimator("running_baseline")
    estimator.restore_state({"role_means": {("g", "x"): 3e4}})
    assert estimate_by_episode(estimator, make_episodes([0, 1])) == {"a0": [0], "a1": [1]}
