"""A run that release 805d91d wrote still works. That release computed the expected values.

None of them depends on what an engine samples after the resume.
"""

import io
import shutil
import subprocess
from statistics import fmean

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import tiltyard
from support.dashboards import serve_in_thread
from support.runs import ROOT, TILTYARD_COMMAND, read_log, read_rows, read_run_info
from tiltyard.analysis.run_reader import RunReader
from tiltyard.records.atomic_files import read_files
from tiltyard.records.checkpoints import read_latest_manifest, read_optimizer_state
from tiltyard.records.run_directory import RunDirectory

FIXTURE = ROOT / "tests/fixtures/release_805d91d"
# By version. Those of 4, 5 and 6 are not in the run: their evaluations are pending.
EXPLOITABILITY = [0.231277, 0.193024, 0.217554, 0.252183, 0.266410, 0.256974, 0.259452]
LEAGUE_RESULTS = {0: (16.3138046875, 27.3652975), 2: (6.365, 11.02), 4: (0.0, 4.0)}
ROLE_MEANS = {"even": -0.21, "odd": 0.309525}
IN_PROCESS = {"cluster.kind": "process"}


def copy_run(directory):
    run_directory = shutil.copytree(FIXTURE / "run", directory / "run")
    config = run_directory / "config.toml"
    config.write_text(config.read_text().replace("/tmp/tiltyard-fixture", str(FIXTURE)))
    return run_directory


def load_learner_state(run_directory):
    run = RunDirectory(run_directory)
    return torch.load(io.BytesIO(read_optimizer_state(run, read_latest_manifest(run))))["main"]


def load_matrices(run_directory, version):
    [matrices] = RunDirectory(run_directory).load_weights(["main"], version)["main"].layers.values()
    return [torch.tensor(matrix) for matrix in matrices]


@pytest.fixture
def stopped_run(tmp_path):
    return copy_run(tmp_path)


@pytest.fixture(scope="module")
def resumed_run(tmp_path_factory):
    run_directory = copy_run(tmp_path_factory.mktemp("resumed"))
    return tiltyard.train(run_directory, IN_PROCESS, trust=True, quiet=True).run_dir


@pytest.fixture(scope="module")
def resumed_progress(resumed_run):
    return read_latest_manifest(RunDirectory(resumed_run)).progress


def test_it_resumes_from_its_checkpoint_and_keeps_its_records(resumed_run, resumed_progress):
    attempt = read_run_info(resumed_run)["attempts"][-1]
    assert attempt["from_step"] == 6
    assert attempt["changes"] == ['cluster.kind was "ray" and is now "process"']
    assert (resumed_progress.step, resumed_progress.updates) == (7, 7)
    assert read_log(resumed_run)[:-1] == read_log(FIXTURE / "run")
    for record_directory, row_count in (("episodes", 48), ("turns", 96)):
        before, after = (
            read_rows(FIXTURE / "run", record_directory),
            read_rows(resumed_run, record_directory),
        )
        assert (len(before), len(after)) == (row_count, row_count * 7 // 6)
        assert after[:row_count] == before


def test_a_resume_migrates_it_to_format_2(resumed_run):
    before, after = read_run_info(FIXTURE / "run"), read_run_info(resumed_run)
    assert (after["format_version"], after["migrated_from"]) == (2, 1)
    assert (after["id"], after["attempts"][:1]) == (before["id"], before["attempts"])


def test_a_fork_has_format_2_and_reading_modifies_nothing(stopped_run, tmp_path):
    before = read_files(stopped_run)
    fork = tiltyard.train(
        None,
        IN_PROCESS,
        fork_from=f"{stopped_run}@6",
        run_dir=tmp_path / "fork",
        trust=True,
        quiet=True,
    )
    assert (fork.step, read_run_info(fork.run_dir)["format_version"]) == (7, 2)
    tiltyard.evaluate(stopped_run, IN_PROCESS)
    tiltyard.export(stopped_run, tmp_path / "adapter")
    assert read_files(stopped_run) == before


def test_the_dashboard_reads_its_old_and_new_record_files_together(resumed_run):
    with serve_in_thread(resumed_run) as client:
        for step in (6, 7):
            episode_id = f"train-{step:06d}-0000-000"
            turn = client.get_data("turn", run="run", step=step, id=episode_id, seat="even")
            assert turn["prompt"] == "<|start|>user\nMatch.<|end|>\n<|start|>assistant\n"
    reader = RunReader(resumed_run)
    assert len(reader.query("FROM turns WHERE starts_with(episode_id, 'train')")) == 112
    assert reader.find_damage() == {}


def test_the_league_keeps_its_members_and_results(resumed_progress):
    league = resumed_progress.leagues[6]
    assert league.members == resumed_progress.leagues[7].members == (0, 2, 4, 6)
    assert league.results == {
        "main": {version: pytest.approx(result) for version, result in LEAGUE_RESULTS.items()}
    }


def test_the_curriculum_continues_from_its_state(resumed_run, resumed_progress):
    assert resumed_progress.curricula == {
        6: {"Pennies": {"stake": 4, "group_count": 12}},
        7: {"Pennies": {"stake": 4, "group_count": 14}},
    }
    # Step 7 takes its tasks from the state as of version 5.
    episodes = [episode for episode in read_rows(resumed_run, "episodes") if episode["step"] == 7]
    assert {abs(episode["returns"]["even"]) for episode in episodes} == {3}


def test_the_pending_evaluations_are_completed(resumed_run, resumed_progress):
    evaluations = RunDirectory(resumed_run).read_evaluations()
    assert [row["step"] for row in evaluations] == list(range(8))
    actual = [row["exploitability"] for row in evaluations[:7]]
    assert actual == pytest.approx(EXPLOITABILITY, abs=1e-5)
    assert resumed_progress.pending_evaluations == []


def test_the_next_update_continues_from_the_saved_weights_and_moments(resumed_run):
    before = torch.load(FIXTURE / "run/checkpoints/6/optimizer.pt")["main"]["optimizer"]["state"]
    after = load_learner_state(resumed_run)["optimizer"]["state"]
    matrices = zip(load_matrices(FIXTURE / "run", 6), load_matrices(resumed_run, 7), strict=True)
    for index, (old_matrix, new_matrix) in enumerate(matrices):
        old, new = before[index], after[index]
        assert (old["step"], new["step"]) == (6, 7)
        # AdamW's first moment gives the gradient, which must explain the second and the update.
        gradient = (new["exp_avg"] - 0.9 * old["exp_avg"]) / 0.1
        second_moment = 0.999 * old["exp_avg_sq"] + 0.001 * gradient**2
        torch.testing.assert_close(new["exp_avg_sq"], second_moment, rtol=1e-3, atol=0)
        update = new["exp_avg"] / (1 - 0.9**7) / ((second_moment / (1 - 0.999**7)).sqrt() + 1e-8)
        torch.testing.assert_close(new_matrix, old_matrix - 0.03 * update)


def test_the_running_baselines_and_the_kl_reference_are_restored(resumed_run):
    state = load_learner_state(resumed_run)
    [reference] = state["reference"].values()
    torch.testing.assert_close(list(reference), load_matrices(FIXTURE / "run", 4))
    episodes = [episode for episode in read_rows(resumed_run, "episodes") if episode["step"] == 7]
    for role, mean in ROLE_MEANS.items():
        returns = [
            episode["returns"][role]
            for episode in episodes
            for seat in episode["seats"]
            if (seat["role"], seat["player"]) == (role, "policy:main")
        ]
        expected = 0.9 * mean + 0.1 * fmean(returns) if returns else mean
        assert state["role_means"]["Pennies", role] == pytest.approx(expected)


def test_it_evaluates_its_last_checkpoint(stopped_run):
    report = tiltyard.evaluate(stopped_run, IN_PROCESS, trust=True)
    assert report["step"] == 6
    assert report["exploitability"] == pytest.approx(EXPLOITABILITY[6], abs=1e-5)


@pytest.mark.slow
def test_it_exports_an_adapter_and_a_merged_model(stopped_run, tmp_path):
    adapter, merged = tiltyard.export(stopped_run, tmp_path / "adapter"), tmp_path / "merged"
    arguments = [*TILTYARD_COMMAND, "export", stopped_run, merged, "--merge"]
    output = subprocess.check_output(arguments, stderr=subprocess.STDOUT, text=True)
    assert output.splitlines()[-1] == f"Wrote {merged}"

    base = AutoModelForCausalLM.from_pretrained(FIXTURE / "model")
    a, b = load_matrices(FIXTURE / "run", 6)
    expected = base.model.layers[0].self_attn.v_proj.weight + 4 / 2 * b @ a  # alpha / rank
    for model in (
        PeftModel.from_pretrained(base, adapter).merge_and_unload(),
        AutoModelForCausalLM.from_pretrained(merged),
    ):
        torch.testing.assert_close(model.model.layers[0].self_attn.v_proj.weight, expected)


def test_the_dashboard_shows_it(stopped_run):
    with serve_in_thread(stopped_run) as client:
        status, overview, league, replays = (
            client.get_data(route, run="run")
            for route in ("status", "overview", "league", "replays")
        )
        turn = client.get_data("turn", run="run", step=6, id="train-000006-0000-000", seat="even")
    assert (status["state"], status["step"], status["steps"]) == ("stopped", 6, 7)
    charts = [*overview["evaluation"]["charts"], *overview["game"]]
    values = {chart["title"]: chart["lines"][0]["values"] for chart in charts}
    assert values["Exploitability"] == pytest.approx(EXPLOITABILITY[:4], abs=1e-5)
    assert values["Curriculum: stake"] == [1, 2, 2, 3, 3, 4]
    assert [opponent["span"] for opponent in league["opponents"]] == [[0, 0], [2, 2], [4, 4]]
    assert sum(cell["games"] for row in league["cells"] for cell in row if cell) == 48
    assert replays["episodes"][0]["returns"] == {"even": -3, "odd": 3}
    assert turn["prompt"] == "<|start|>user\nMatch.<|end|>\n<|start|>assistant\n"
    assert [token["text"] for token in turn["tokens"]] == ["tai", "ls", "<|end|>"]
