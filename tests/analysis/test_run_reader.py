import json
import shutil

import pytest
from pyarrow import fs

from support.dashboards import RunBuilder, make_episode, serve_in_thread
from support.s3 import S3Server
from tiltyard.analysis.run_reader import RunReader
from tiltyard.configs.errors import InputError
from tiltyard.records.episodes import Turn


def read_rewards(run):
    run.refresh()
    series = run.metrics["reward/a"]
    return dict(zip(series.steps.tolist(), series.values.tolist(), strict=True))


def count_rows(run, table, **options):
    return run.query(f"SELECT count(*) AS n FROM {table}", **options)[0]["n"]


def make_episode_and_turn(step):
    episode = make_episode(step)
    return [episode], [Turn(episode.episode_id, 0, "a", 0, "a", "policy:main", reply=f"r{step}")]


def test_a_line_is_read_only_once_it_is_complete(tmp_path):
    RunBuilder(tmp_path).log_rows({"step": 1, "reward/a": 0.5})
    run, log_path = RunReader(tmp_path), tmp_path / "metrics.jsonl"
    log_path.write_text(log_path.read_text() + '{"step": 2, "rewa')
    assert read_rewards(run) == {1: 0.5}
    log_path.write_text(log_path.read_text() + 'rd/a": 1}\n')
    assert read_rewards(run) == {1: 0.5, 2: 1}


def test_rolled_back_steps_are_replaced_even_if_the_log_has_grown_again(tmp_path):
    builder = RunBuilder(tmp_path).log_rows(*({"step": step, "reward/a": 1} for step in (1, 2, 3)))
    run, log_path = RunReader(tmp_path), tmp_path / "metrics.jsonl"
    log_path.write_text(log_path.read_text().splitlines(keepends=True)[0])
    builder.log_rows(*({"step": step, "reward/a": 7} for step in (2, 3, 4)))
    assert read_rewards(run) == {1: 1, 2: 7, 3: 7, 4: 7}


def test_refresh_detects_added_and_deleted_files(tmp_path):
    builder = RunBuilder(tmp_path)
    run = RunReader(tmp_path)
    assert count_rows(run, "turns") == 0
    builder.write_episodes(*make_episode_and_turn(1)).write_episodes(*make_episode_and_turn(2))
    run.refresh()
    assert count_rows(run, "turns") == 2
    (tmp_path / "episodes/000002.parquet").unlink()
    run.refresh()
    assert count_rows(run, "turns") == 1


def test_a_query_with_a_step_range_returns_only_those_steps(tmp_path):
    (first_episodes, first_turns), (second_episodes, second_turns) = (
        make_episode_and_turn(1),
        make_episode_and_turn(2),
    )
    RunBuilder(tmp_path).write_episodes(
        first_episodes + second_episodes, first_turns + second_turns
    ).write_episodes(*make_episode_and_turn(3))
    assert RunReader(tmp_path).query("SELECT reply FROM turns", steps=(2, 2)) == [{"reply": "r2"}]


@pytest.mark.parametrize("name", ["step=7", "it's", "[a]", "*", "é 100%"])
def test_a_directory_name_is_not_parsed_as_sql_glob_or_partition(tmp_path, name):
    RunBuilder(tmp_path / "a").write_episodes(*make_episode_and_turn(5))
    RunBuilder(tmp_path / name).write_episodes(*make_episode_and_turn(1))
    assert RunReader(tmp_path / name).query("SELECT step FROM episodes") == [{"step": 1}]


def test_duckdb_fetches_no_extensions(tmp_path):
    RunBuilder(tmp_path)
    sql = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'"
    assert RunReader(tmp_path).query(sql) == [{"value": "false"}] * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"format_version": 3}', "Upgrade Tiltyard"),
        ("run.json", '{"format_ver', "is damaged"),
        ("config.toml", "[game\n", "config.toml is damaged"),
        ("metrics.jsonl", '{"step": 1}\n\0\0\0\n', "metrics.jsonl has a damaged line"),
        ("evals.jsonl", "[]\n", "evals.jsonl has a damaged line"),
        ("episodes/000001.parquet", "PAR1", "episodes/000001.parquet is damaged"),
        ("turns/000001.parquet", "", "turns/000001.parquet"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content, message):
    RunBuilder(tmp_path).write_episodes(*make_episode_and_turn(1))
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        count_rows(RunReader(tmp_path), "turns")


def test_files_with_a_bom_and_crlf_are_read(tmp_path):
    RunBuilder(tmp_path).log_rows({"step": 1, "reward/a": 0.5}, {"step": 2, "reward/a": 1})
    for path in (tmp_path / name for name in ("run.json", "config.toml", "metrics.jsonl")):
        path.write_text(path.read_text() + "\n\n", "utf-8-sig", newline="\r\n")
    run = RunReader(tmp_path)
    assert (read_rewards(run), run.config["game"]) == ({1: 0.5, 2: 1}, {"name": "g"})


@pytest.mark.slow
def test_a_directory_of_runs_is_served_from_s3(tmp_path, monkeypatch):
    (tmp_path / "s3").mkdir()
    s3, source = S3Server(tmp_path / "s3"), tmp_path / "local"
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    RunBuilder(source / "sweep/lr 1").write_episodes(*make_episode_and_turn(1)).log_rows(
        {"step": 1, "reward/a": 0.5}
    )
    s3.start()
    try:
        fs.copy_files(str(source), s3.get_uri("all"))
        shutil.rmtree(source)
        with serve_in_thread(s3.get_uri("all")) as client:
            [run_summary] = client.get_data("runs")["runs"]
            assert (run_summary["name"], run_summary["step"]) == ("sweep/lr 1", 1)
            [episode] = client.get_data("replays", run="sweep/lr 1", text="r1")["episodes"]
            replay = client.get_data("episode", run="sweep/lr 1", step=1, id=episode["episode_id"])
            assert "r1" in json.dumps(replay["timeline"])
        with (
            pytest.raises(InputError, match="is not a directory"),
            serve_in_thread(s3.get_uri("nothing")),
        ):
            pass
    finally:
        s3.kill()
