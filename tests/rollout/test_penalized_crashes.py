"""Which seats train on a failed episode, from live play to the advantages."""

import asyncio
from dataclasses import replace

import aiohttp
import pytest

from support.playing import CAUSAL_LM, list_episodes, make_worker, play_first_step, play_group_specs
from support.runs import GAMES_FILE, make_run_spec
from tiltyard import Game, Reply
from tiltyard.learner.credit import CREDIT_RULES
from tiltyard.learner.credit.estimator import AdvantageEstimator
from tiltyard.records.arrow import PackedGroup
from tiltyard.rollout.branching import BranchSpec
from tiltyard.rollout.engines.local.engine import LocalEngine
from tiltyard.rollout.episode_runner import EpisodeRunner
from tiltyard.rollout.players.model_player import SampledReply
from tiltyard.rollout.watchdog import Stall
from tiltyard.rollout.worker_context import CallContext
from tiltyard.specs.group_spec import build_training_specs

ESCAPE = f"{GAMES_FILE.with_name('escape_games.py')}:Escape"
STRICT_TEMPLATE = (
    "{% for m in messages %}{{ m.content or raise_exception('empty message') }}{% endfor %}"
)


def make_escape_spec(model_dir, cause="json", order="sequential", **overrides):
    options = {"cause": cause, "order": order}
    sizes = {"rollout__group_size": 12, "train__groups_per_step": 1}
    return make_run_spec(model_dir, ESCAPE, game__options=options, **sizes | overrides)


def estimate_samples(groups):
    """Return the samples of `groups`, after the conversions on their way to a learner."""
    groups = [PackedGroup.pack(group.strip_for_learner()).unpack() for group in groups]
    return AdvantageEstimator("main", CREDIT_RULES["return"]).estimate_advantages(groups)


def get_penalized_seats(groups):
    """Return the seats with a negative advantage in every dropped episode.

    Honest episodes are tied, so only a penalty below their return gives such an advantage.
    """
    dropped_ids = {episode.episode_id for episode in list_episodes(groups) if episode.is_dropped}
    assert 0 < len(dropped_ids) < len(list_episodes(groups))
    samples = [s for s in estimate_samples(groups) if s.turn.episode_id in dropped_ids]
    seats = {sample.turn.seat for sample in samples}
    assert {(s.turn.episode_id, s.turn.seat) for s in samples if s.advantage < 0} == {
        (episode_id, seat) for episode_id in dropped_ids for seat in seats
    }
    return seats


@pytest.mark.parametrize(
    ("cause", "overrides", "status"),
    [
        ("json", {}, "crash"),
        ("long prompt", {}, "crash"),
        ("empty message", {"model__chat_template": STRICT_TEMPLATE}, "crash"),
        ("endless", {"rollout__max_asks": 4}, "too_many_asks"),
        ("hang", {"rollout__timeout_seconds": 1}, "timeout"),
    ],
)
def test_a_failure_a_turn_later_penalizes_every_seat_that_replied(
    model_dir, cause, overrides, status
):
    groups = play_first_step(make_escape_spec(model_dir, cause, **overrides))
    assert get_penalized_seats(groups) == {"first", "second"}
    assert {(e.status, e.penalized_seats, bool(e.returns)) for e in list_episodes(groups)} == {
        ("ok", (), True),
        (status, ("first", "second"), False),
    }


@pytest.mark.parametrize(
    ("order", "expected"), [("simultaneous", {"first", "second"}), ("immediate", {"first"})]
)
def test_simultaneous_seats_are_penalized_and_later_ones_are_not(model_dir, order, expected):
    groups = play_first_step(make_escape_spec(model_dir, order=order))
    assert get_penalized_seats(groups) == expected


@pytest.mark.parametrize("player", ["base", "random", "script:fragile"])
def test_a_frozen_last_mover_does_not_take_the_penalty_of_the_policy(model_dir, player):
    groups = play_first_step(make_escape_spec(model_dir, players__second=player))
    assert get_penalized_seats(groups) == {"first"}


@pytest.mark.parametrize("cause", ["network", "disk"])
def test_a_failure_of_a_network_or_a_machine_is_unscored(model_dir, cause):
    assert get_penalized_seats(play_first_step(make_escape_spec(model_dir, cause))) == set()


def test_a_bug_in_an_engine_is_unscored(model_dir):
    class BuggyEngine(LocalEngine):
        request_count = 0

        async def sample_choice(self, request, choice_ids, seed):
            self.request_count += 1
            is_first_seat = self.request_count <= 12
            return await super().sample_choice(request if is_first_seat else None, choice_ids, seed)

    groups = play_first_step(make_escape_spec(model_dir), BuggyEngine(CAUSAL_LM, 8192))
    assert {(e.status, e.penalized_seats) for e in list_episodes(groups)} == {("crash", ())}


@pytest.mark.parametrize(("is_engine_slow", "expected"), [(True, ()), (False, ("first",))])
def test_a_crash_after_an_agents_client_timed_out_is_unscored(model_dir, is_engine_slow, expected):
    request_received = asyncio.Event()

    class Router:
        async def generate_reply(self, request, seed):
            if request.seat_turn:
                request_received.set()
                await asyncio.sleep(60 * is_engine_slow)
            return SampledReply(Reply("x"))

    class Agent(Game):
        roles = ("first", "second")

        async def play(self, table):
            await table.ask("first", "Go.")
            endpoint = table.endpoint("first")
            async with aiohttp.ClientSession() as session:
                request = session.post(
                    f"{endpoint.base_url}/chat/completions",
                    json={"model": "x", "messages": [{"role": "user", "content": "Go."}]},
                    headers={"Authorization": f"Bearer {endpoint.api_key}"},
                )
                task = asyncio.ensure_future(request)
                await request_received.wait()
                await asyncio.wait([task], timeout=0 if is_engine_slow else None)
                task.cancel()
            await asyncio.sleep(0.3 * is_engine_slow)  # Until the endpoint detects the disconnect.
            raise RuntimeError("The agent exited with 1")

    async def play_episode():
        runner = EpisodeRunner(run_spec.config.rollout, Router(), spec, 0, BranchSpec())
        return await runner.play_episode(Agent, None)

    run_spec = make_escape_spec(model_dir)
    [spec] = build_training_specs(run_spec.config, run_spec.game_specs, 1)
    spec = replace(spec, options={})
    [episode] = asyncio.run(play_episode()).episodes
    assert "The agent exited" in episode.error
    assert episode.penalized_seats == expected


def test_an_evaluation_penalizes_no_seat(model_dir):
    run_spec = make_escape_spec(model_dir)
    [spec] = build_training_specs(run_spec.config, run_spec.game_specs, 1)
    episodes = list_episodes(play_group_specs(run_spec, [replace(spec, is_training=False)]))
    assert {(e.status, e.penalized_seats) for e in episodes} == {("ok", ()), ("crash", ())}


@pytest.mark.parametrize("order", ["sequential", "immediate"])
def test_an_opening_is_penalized_for_its_own_failure_or_that_of_its_continuations(model_dir, order):
    branching = {"kind": "nested", "opening_asks": 1, "continuations": 2}
    groups = play_first_step(make_escape_spec(model_dir, order=order, branching=branching))
    samples = [sample for sample in estimate_samples(groups) if sample.turn.seat == "first"]
    assert len(samples) == 12
    blue_ids = {t.episode_id for t in groups[0].turns if (t.seat, t.reply) == ("first", "blue")}
    assert {sample.turn.episode_id for sample in samples if sample.advantage < 0} == blue_ids
    assert 0 < len(blue_ids) < 12


def test_a_trunk_that_a_reply_crashed_is_still_branched(model_dir):
    branching = {"kind": "mid_game", "groups_per_trunk": 2}
    groups = play_first_step(
        make_escape_spec(model_dir, branching=branching, train__groups_per_step=12)
    )
    crashed_groups = [group for group in groups if group.episodes[0].is_dropped]
    assert crashed_groups
    for group in crashed_groups:
        assert len(group.episodes) == 1 + 2 * 12
        first_turns = {t.episode_id: t.reply for t in group.turns if t.seat == "first"}
        samples = [sample for sample in estimate_samples([group]) if sample.turn.seat == "first"]
        assert {(first_turns[s.turn.episode_id], s.advantage < 0) for s in samples} == {
            ("red", False),
            ("blue", True),
        }
        assert len(samples) == 12


@pytest.mark.parametrize(("reply_count", "expected"), [(0, ()), (1, ("first",))])
def test_an_episode_that_blocked_a_worker_gets_its_replies_again(model_dir, reply_count, expected):
    run_spec = make_escape_spec(model_dir)
    [spec] = build_training_specs(run_spec.config, run_spec.game_specs, 1)
    episode_id = spec.get_episode_id(0)
    context = CallContext(blocklist={episode_id: Stall(episode_id, "", reply_count).describe(1)})
    group = asyncio.run(make_worker(run_spec).run_group(replace(spec, versions={}), context))
    assert (group.episodes[0].status, group.episodes[0].penalized_seats) == ("blocked", expected)
    [original] = play_first_step(run_spec)
    turns = [turn for turn in group.turns if turn.episode_id == episode_id]
    assert [t.reply_ids for t in turns] == [t.reply_ids for t in original.turns[:reply_count]]
