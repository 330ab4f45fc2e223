"""The OpenSpiel and TextArena bridges and their examples, through the training loop."""

import math
import runpy
import tomllib

import pyspiel
import pytest
import textarena
from open_spiel.python.algorithms.exploitability import exploitability
from open_spiel.python.policy import TabularPolicy
from peft import PeftModel

import tiltyard
from support import playing
from support.flat import compute_reference_logprobs
from support.libraries import get_prompt, play_episode
from support.models import create_tiny_model
from support.runs import ROOT, load_run_spec, make_config, make_run_spec, read_log, read_rows
from tiltyard.models.metadata import load_chat_template

pytestmark = pytest.mark.slow

KUHN = ROOT / "examples/openspiel/kuhn.py"
STEPS = 12


def compute_kuhn_exploitability(model, chat_template):
    """Return OpenSpiel's exploitability of the policy that `model` has on the example's prompts."""
    game, bridge = pyspiel.load_game("kuhn_poker"), runpy.run_path(KUHN)["Kuhn"]()
    policy, mask = TabularPolicy(game), chat_template.encode_choices(("Pass", "Bet"))
    opening = play_episode(bridge)[0].requests[0]
    for state, probabilities in zip(policy.states, policy.action_probability_array, strict=True):
        player = state.current_player()
        text = get_prompt(opening).replace(opening.view["state"], bridge.describe(state, player))
        text = text.replace("player 0", f"player {player}")
        ids = chat_template.encode_prompt([{"role": "user", "content": text}])
        probabilities[:] = [
            math.exp(sum(compute_reference_logprobs(model, ids, reply, 1.0, mask)))
            for reply in mask
        ]
    return exploitability(game, policy)


def test_a_run_trains_on_both_libraries(model_dir, tmp_path):
    board = tomllib.loads((ROOT / "examples/textarena/tic_tac_toe.toml").read_text())["game"]
    dilemma = {"name": "openspiel", "options": {"id": "matrix_pd"}, "weight": 2}
    config = make_config(
        model_dir,
        games=[{"name": f"{KUHN}:Kuhn", "label": "kuhn"}, dilemma, board],
        model__context=520,
        train={"steps": STEPS, "groups_per_step": 4, "learning_rate": 0.003},
        eval={"every": STEPS, "episodes": 4, "baselines": []},
    )
    del config["game"]
    result = tiltyard.train(config, run_dir=tmp_path, quiet=True)
    episodes, turns = read_rows(tmp_path, "episodes"), read_rows(tmp_path, "turns")
    assert {episode["status"] for episode in episodes} == {"ok"}
    game_by_episode = {episode["episode_id"]: episode["game"] for episode in episodes}
    trained_games = {game_by_episode[turn["episode_id"]] for turn in turns if turn["advantage"]}
    assert trained_games == {"kuhn", "openspiel", "textarena"}
    assert read_log(tmp_path)[0]["updates/main"] == 1

    defects = [
        t["reply"] == "Defect" for t in turns if game_by_episode[t["episode_id"]] == "openspiel"
    ]
    assert sum(defects[-32:]) >= 30 > sum(defects[:32])

    chat_template = load_chat_template(make_run_spec(model_dir))
    actual = {e["step"]: e["exploitability"] for e in result.evaluations if e["suite"] == "kuhn"}
    trained = PeftModel.from_pretrained(create_tiny_model(), tmp_path / f"adapters/main/{STEPS}")
    models = {0: create_tiny_model(), STEPS: trained}
    expected = {
        step: compute_kuhn_exploitability(model, chat_template) for step, model in models.items()
    }
    assert actual == pytest.approx(expected, abs=1e-4)
    assert abs(actual[0] - actual[STEPS]) > 1e-3

    boards = [episode for episode in episodes if episode["game"] == "textarena"]
    assert any(episode["metrics"]["trimmed"] for episode in boards)
    for episode in boards:
        env = textarena.make(board["options"]["id"])
        env.reset(num_players=2)
        for turn in (turn for turn in turns if turn["episode_id"] == episode["episode_id"]):
            assert turn["seat"] == f"player_{env.get_observation()[0]}"
            env.step(turn["reply"])
        assert episode["returns"] == {f"player_{p}": r for p, r in env.close()[0].items()}


@pytest.mark.parametrize("example", ["openspiel/kuhn.toml", "textarena/tic_tac_toe.toml"])
def test_the_examples_configs_play(model_dir, example):
    overrides = {"model.name": str(model_dir), "engine.kind": "local", "model.context": 1024}
    overrides |= {"train.groups_per_step": 1, "rollout.group_size": 2}
    groups = playing.play_first_step(load_run_spec(ROOT / "examples" / example, overrides))
    assert [sum(episode.returns.values()) for episode in playing.list_episodes(groups)] == [0, 0]
