"""Every kind of player on Ray, with either engine. `make test-vllm` runs it on vLLM."""

import re
from collections import defaultdict

import psutil
import pytest
from peft import PeftModel

import tiltyard
from support.agents import make_chat_response, run_remote_server
from support.flat import compute_reference_logprobs, load_peft_model
from support.models import create_byte_tokenizer, create_random_lora, create_tiny_model, save_model
from support.runs import GAMES_FILE, make_config, read_log, read_rows, read_run_info, wait_for_exit

pytestmark = pytest.mark.ray

STEPS = 5
FIXED_LORA = create_random_lora(create_tiny_model(), seed=7, rank=32)
OTHER_MODELS = {
    "hosted": create_tiny_model(num_hidden_layers=1),
    "pooled": create_tiny_model(num_hidden_layers=1, intermediate_size=96),
}


async def choose_tails(index, body):
    return make_chat_response('{"choice": "tails"}')


@pytest.fixture(scope="module")
def run_dir(model_dir, engine_kind, tmp_path_factory):
    """The worker has a second engine for model:hosted, and model:pooled has an actor."""
    FIXED_LORA.to_adapter("tiny").save(adapter_directory := tmp_path_factory.mktemp("adapter"))
    models = {}
    for name, model in OTHER_MODELS.items():
        directory = save_model(tmp_path_factory.mktemp(name), model, create_byte_tokenizer())
        models[name] = {"name": str(directory), "dtype": "float32"}
    models["pooled"] |= {"workers": 1, "engine": {"kind": engine_kind}}
    policy_or_pool = [{"use": "policy:main", "weight": 4}, "model:pooled"]
    guessers = ["policy:main", {"use": "league:main", "weight": 3}, f"adapter:{adapter_directory}"]
    guessers += ["base", "random", "script:heads", "model:hosted", "model:pooled", "model:remote"]
    with run_remote_server(choose_tails) as (url, _):
        config = make_config(
            model_dir,
            games=[{"name": f"{GAMES_FILE}:Talk", "weight": 4}, {"name": f"{GAMES_FILE}:Orders"}],
            players={"caller": policy_or_pool, "guesser": guessers, "chief": policy_or_pool},
            models=models | {"remote": {"name": "remote", "url": url}},
            league={"every": 1, "opponents": 2},
            model__context=1024,
            cluster__kind="ray",
            engine__kind=engine_kind,
            rollout={"group_size": 3, "max_tokens": 8, "temperature": 0.7},
            train={"steps": STEPS, "groups_per_step": 10, "learning_rate": 0.003, "kl": 0.01},
            train__checkpoint_every=1,
            train__keep_checkpoints=STEPS + 1,
            learner__gap_every=1,
            eval__every=2,
        )
        del config["game"]
        run_dir = train_and_assert_cleanup(config, tmp_path_factory.mktemp("run"))
    hardware = read_run_info(run_dir)["hardware"]
    engines = [actor["engine"] for actor in hardware["workers"] + hardware["pooled engines"]]
    assert engines == [engine_kind] * 2
    return run_dir


def train_and_assert_cleanup(config, run_dir):
    existing_pids = set(psutil.pids())
    tiltyard.train(config, run_dir=run_dir)
    new_processes = [
        process for process in psutil.process_iter() if process.pid not in existing_pids
    ]
    assert not wait_for_exit(list(filter(is_ray_or_vllm_process, new_processes)))
    return run_dir


def is_ray_or_vllm_process(process):
    try:
        return "RAY_RAYLET_PID" in process.environ() or "VLLM" in process.name()
    except psutil.Error:
        return False


def test_every_turn_has_pefts_log_probs_for_its_version_and_no_other(run_dir):
    turns = read_rows(run_dir, "turns") + read_rows(run_dir, "turns", "eval")
    versioned_players = ("policy:main", "league:main")
    turns = [t for t in turns if t["role"] != "chief" and t["player"] in versioned_players]
    assert {turn["version"] for turn in turns} == set(range(STEPS + 1))
    for version in range(STEPS + 1):
        peft = PeftModel.from_pretrained(create_tiny_model(), run_dir / f"adapters/main/{version}")
        max_mismatch = dict.fromkeys(range(STEPS + 1), 0.0)
        for turn in turns:
            mask = turn["choice_ids"] and tuple(map(tuple, turn["choice_ids"]))
            expected = compute_reference_logprobs(
                peft, turn["prompt_ids"], turn["reply_ids"], 0.7, mask
            )
            mismatches = [abs(a - b) for a, b in zip(turn["logprobs"], expected, strict=True)]
            max_mismatch[turn["version"]] = max(max_mismatch[turn["version"]], *mismatches)
        assert max_mismatch.pop(version) < 1e-3
        assert min(max_mismatch.values()) > 0.1


def test_league_members_play_older_versions_and_are_not_trained_on(run_dir):
    turns = [turn for turn in read_rows(run_dir, "turns") if turn["player"] == "league:main"]
    assert len({turn["version"] for turn in turns}) > 1
    assert {turn["advantage"] for turn in turns} == {None}
    seats = [
        episode["seats"] for episode in read_rows(run_dir, "episodes") if len(episode["seats"]) > 1
    ]
    assert any(
        guesser["version"] < caller["version"]
        for caller, guesser in seats
        if (caller["player"], guesser["player"]) == ("policy:main", "league:main")
    )


def test_every_kind_of_player_plays_and_only_the_policy_is_trained_on(run_dir):
    assert {episode["status"] for episode in read_rows(run_dir, "episodes")} == {"ok"}
    replies_by_player = defaultdict(set)
    for turn in read_rows(run_dir, "turns"):
        assert (turn["advantage"] is not None) == (turn["player"] == "policy:main")
        if turn["role"] == "guesser":
            replies_by_player[turn["player"]].add(turn["reply"])
    assert len(replies_by_player) == 9
    assert replies_by_player["script:heads"] == {"heads"}
    assert replies_by_player["model:remote"] == {"tails"}
    assert replies_by_player["random"] == {"heads", "tails"}


@pytest.mark.parametrize(
    ("player", "roles"),
    [
        ("base", {"guesser"}),
        ("adapter:", {"guesser"}),
        ("model:hosted", {"guesser"}),
        ("model:pooled", {"caller", "guesser", "chief"}),
    ],
)
def test_a_fixed_player_samples_from_its_own_weights(run_dir, player, roles):
    reference = OTHER_MODELS.get(player.removeprefix("model:")) or create_tiny_model()
    if player == "adapter:":
        reference = load_peft_model(reference, FIXED_LORA)
    turns = [turn for turn in read_rows(run_dir, "turns") if turn["player"].startswith(player)]
    assert {turn["role"] for turn in turns} == roles
    for turn in (turn for turn in turns if turn["role"] != "chief"):
        mask = turn["choice_ids"] and tuple(map(tuple, turn["choice_ids"]))
        expected = compute_reference_logprobs(
            reference, turn["prompt_ids"], turn["reply_ids"], 0.7, mask
        )
        assert turn["logprobs"] == pytest.approx(expected, abs=1e-3)


def test_a_pool_obeys_a_grammar(run_dir):
    turns = [turn for turn in read_rows(run_dir, "turns") if turn["player"] == "model:pooled"]
    turns = [turn for turn in turns if turn["pattern"]]
    assert turns
    assert all(re.fullmatch(turn["pattern"], turn["reply"]) for turn in turns)


def test_the_learner_finds_no_logprob_mismatch(run_dir):
    structured = [turn for turn in read_rows(run_dir, "turns") if turn["role"] == "chief"]
    for kind in ("schema", "pattern", "tools", "think"):
        assert any(turn[kind] and turn["advantage"] for turn in structured)
    metrics = read_log(run_dir)
    assert [row["updates/main"] for row in metrics] == [1] * STEPS
    assert max(row["gap_max/main"] for row in metrics) < 1e-3


def test_each_step_and_evaluation_plays_its_own_version(run_dir):
    def get_step_versions(split):
        return {
            (episode["step"], seat["version"])
            for episode in read_rows(run_dir, "episodes", split)
            for seat in episode["seats"]
            if seat["player"] == "policy:main"
        }

    assert get_step_versions("train") == {(1, 0), (2, 0), (3, 1), (4, 2), (5, 3)}
    assert get_step_versions("eval") == {(0, 0), (2, 2), (4, 4), (5, 5)}


def test_the_engines_report_their_use(run_dir):
    metrics = read_log(run_dir)
    assert all(row["tokens_per_second"] > 0 and 0 <= row["kv_use"] <= 1 for row in metrics)
    assert 0 < max(row.get("cache_hits", 0) for row in metrics) <= 1


def test_an_engine_that_hangs_is_replaced(model_dir, engine_kind, tmp_path, caplog):
    options = {"fault": "freeze the engine", "marker": str(tmp_path / "once")}
    engine = {"kind": engine_kind, "stall_seconds": 20 if engine_kind == "vllm" else 8}
    config = make_config(
        model_dir,
        "Faulty",
        game__options=options,
        engine=engine,
        train__entropy=1,
        cluster__kind="ray",
    )
    run_dir = train_and_assert_cleanup(config, tmp_path / "run")
    assert [episode["status"] for episode in read_rows(run_dir, "episodes")] == ["ok"] * 48
    assert read_log(run_dir)[-1]["restarts"] == 1
    assert "computed nothing for engine.stall_seconds" in caplog.text
