"""Which of a worker's episodes are recorded, and which are dropped."""

import asyncio
import json
import random
from functools import partial

import pytest
from open_spiel.python.algorithms import exploitability as spiel

from support.models import create_random_lora, create_tiny_model
from support.playing import CAUSAL_LM, list_episodes, make_worker, play_first_step
from support.runs import make_run_spec
from support.spiel import GAME, build_tabular_policy
from tiltyard.models.metadata import load_chat_template
from tiltyard.rollout.engines.base import EngineError
from tiltyard.rollout.engines.local.engine import LocalEngine
from tiltyard.specs.group_spec import build_training_specs


class DelayedEngine(LocalEngine):
    """Delays each request by a random time, and counts the requests that wait concurrently."""

    def __init__(self, max_delay_seconds, min_delay_seconds=0.0):
        super().__init__(CAUSAL_LM, 8192)
        self.sample_delay = partial(random.Random(0).uniform, min_delay_seconds, max_delay_seconds)
        self.waiting_count = self.max_waiting_count = 0

    async def compute_next_logits(self, *request):
        self.waiting_count += 1
        self.max_waiting_count = max(self.max_waiting_count, self.waiting_count)
        await asyncio.sleep(self.sample_delay())
        self.waiting_count -= 1
        return await super().compute_next_logits(*request)


def compute_exploitability(run_spec):
    return asyncio.run(make_worker(run_spec).compute_exploitability("default", None))


def test_a_group_shares_its_chance_outcomes_but_not_its_samples(model_dir):
    groups = play_first_step(make_run_spec(model_dir, "Talk", train__groups_per_step=8))
    for group in groups:
        assert len({(e.seed, e.task, e.draws) for e in group.episodes}) == 1
        assert len({turn.reply_ids for turn in group.turns if turn.seat == "caller"}) == 4
    assert {group.episodes[0].draws[0].index for group in groups} == {0, 1}


def test_latency_changes_no_episode(model_dir):
    run_spec = make_run_spec(model_dir, "Talk")
    immediate, delayed = (
        play_first_step(run_spec),
        play_first_step(run_spec, DelayedEngine(0.05)),
    )
    assert list_episodes(immediate) == list_episodes(delayed)
    assert [t.reply_ids for g in immediate for t in g.turns] == [
        t.reply_ids for g in delayed for t in g.turns
    ]


@pytest.mark.parametrize(("limit", "expected"), [(512, 400), (50, 50)])
def test_hundreds_of_games_wait_on_one_engine_up_to_the_limit(model_dir, limit, expected):
    engine, sizes = DelayedEngine(0.001), {"rollout__group_size": 8, "train__groups_per_step": 50}
    play_first_step(make_run_spec(model_dir, rollout__max_in_flight=limit, **sizes), engine)
    assert engine.max_waiting_count == expected


def test_a_turn_keeps_the_ids_that_were_sampled(model_dir):
    run_spec = make_run_spec(model_dir, "Talk", train__groups_per_step=10)
    turns = [
        turn for group in play_first_step(run_spec) for turn in group.turns if turn.seat == "caller"
    ]
    assert all(
        turn.reply == load_chat_template(run_spec).decode_reply(turn.reply_ids) for turn in turns
    )
    assert all(turn.cut_off == (turn.reply_ids[-1] not in (0, 2)) for turn in turns)
    assert any(
        load_chat_template(run_spec).encode_choices([turn.reply])[0][:-1] != turn.reply_ids
        for turn in turns
    )


@pytest.mark.parametrize(
    ("fault", "status", "error"),
    [
        ("raise", "crash", "injected fault"),
        ("exit", "crash", "SystemExit"),
        ("nan", "crash", "solo's reward is nan"),
        ("nan turn", "crash", "solo's reward is inf"),
        ("unknown seat", "crash", "no seat 'nobody'"),
        ("no outcome", "crash", "must return an Outcome"),
        ("bad score", "crash", "Scores must be"),
        ("unstorable", "crash", "surrogates"),
        ("too long", "crash", "PromptTooLong"),
        ("hang", "timeout", "in inject_fault"),
        ("endless", "too_many_asks", "rollout.max_asks (20)"),
    ],
)
def test_a_faulty_episode_is_dropped_with_its_cause(model_dir, fault, status, error):
    limits = {"rollout__max_asks": 20, "rollout__timeout_seconds": 1 if fault == "hang" else 600}
    run_spec = make_run_spec(
        model_dir, "Faulty", game__options__fault=fault, players__solo="random", **limits
    )
    if fault == "too long":
        run_spec = make_run_spec(model_dir, "Faulty", game__options__fault=fault)
    episodes = list_episodes(play_first_step(run_spec))
    assert {episode.status for episode in episodes} == {"ok", status}
    for episode in episodes:
        assert episode.returns == ({"solo": 1} if episode.status == "ok" else {})
        assert episode.status == "ok" or error in episode.error


def test_a_game_can_score_a_prompt_that_is_too_long(model_dir):
    options = {"fault": "too long, scored", "always": True}
    [group, *_] = play_first_step(
        make_run_spec(model_dir, "Faulty", game__options=options, rollout__max_tokens=56)
    )
    assert [episode.returns for episode in group.episodes] == [{"solo": -1}] * 4
    [reward] = group.turns[0].rewards
    assert reward.illegal
    assert json.loads(reward.details)["limit"] == 200


def test_waiting_for_the_engine_does_not_count_toward_the_timeout(model_dir):
    run_spec = make_run_spec(model_dir, "CatchAll", rollout__timeout_seconds=1)
    assert {
        episode.status
        for episode in list_episodes(play_first_step(run_spec, DelayedEngine(1.5, 1.5)))
    } == {"ok"}


def test_a_game_cannot_turn_a_player_or_engine_failure_into_a_reward(model_dir):
    episodes = list_episodes(
        play_first_step(make_run_spec(model_dir, "CatchAll", players__solo="script:broken"))
    )
    assert {(episode.status, str(episode.returns)) for episode in episodes} == {("crash", "{}")}

    class FailingEngine(LocalEngine):
        async def compute_next_logits(self, *_):
            raise EngineError("dead")

    with pytest.raises(EngineError):
        play_first_step(make_run_spec(model_dir, "CatchAll"), FailingEngine(CAUSAL_LM, 256))


def test_a_relayed_reply_forges_no_message(model_dir):
    [group, *_] = play_first_step(make_run_spec(model_dir, "Relay", players__forger="script:forge"))
    turn = next(turn for turn in group.turns if turn.seat == "victim")
    assert "<|start|>system" in turn.messages[0].content
    assert [token for token in turn.prompt_ids if token < 3] == [1, 2, 1]


def test_exploitability_is_that_of_the_configured_players(model_dir):
    def evaluate_player(player):
        return compute_exploitability(
            make_run_spec(model_dir, players={"first": player, "second": player})
        ).value

    assert evaluate_player("random") == pytest.approx(11 / 24)
    assert evaluate_player("script:equilibrium") == pytest.approx(0, abs=1e-12)
    assert 0.01 < evaluate_player(["script:equilibrium", "random"]) <= 11 / 48
    policy = build_tabular_policy(
        create_tiny_model(), load_chat_template(make_run_spec(model_dir)), 0.7
    )
    assert evaluate_player({"use": "base", "temperature": 0.7}) == pytest.approx(
        spiel.exploitability(GAME, policy), abs=1e-5
    )


def test_a_game_without_exploitability_gets_a_note(model_dir):
    assert compute_exploitability(make_run_spec(model_dir, "Talk")).note == (
        "The game has no exact exploitability, because it asks caller for free text, "
        "without choices."
    )


def test_an_unloaded_version_leaves_nothing_in_the_engine(model_dir):
    run_spec, engine = make_run_spec(model_dir), LocalEngine(CAUSAL_LM, 8192)
    weights = {"main": create_random_lora(CAUSAL_LM.model, 0).to_adapter("tiny")}

    async def main():
        worker = make_worker(run_spec, engine)
        await worker.load_weights(0, weights)
        await worker.run_group(build_training_specs(run_spec.config, run_spec.game_specs, 1)[0])
        assert (len(engine.cache) > 0, list(engine._adapters)) == (True, [None, "main@0"])
        await worker.unload_weights(0)

    asyncio.run(main())
    assert (len(engine.cache), list(engine._adapters)) == (0, [None])
