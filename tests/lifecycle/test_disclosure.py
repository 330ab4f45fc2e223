"""A run records no key, and copies private files only if they are named one by one."""

import shutil
import subprocess

import pytest

import tiltyard
from support.runs import find_files_containing, make_config, write_config
from tiltyard.analysis.run_reader import RunReader
from tiltyard.records.atomic_files import read_files, write_files

KEY = "made-up-key-1"
GAME_SOURCE = b"""
from tiltyard import Game, Outcome
import settings
class Guess(Game):
    roles = ("a",)
    api_key: str = ""
    async def play(self, table):
        reply = await table.ask("a", "Pick.", choices=["x", "y"])
        return Outcome({"a": float(reply.text == "x")})
"""
requires_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


@pytest.fixture
def project(tmp_path, model_dir, monkeypatch):
    directory = tmp_path / "project"
    write_files(directory, {"game.py": GAME_SOURCE, "settings.py": b"LEVEL = 1"})
    write_config(directory / "a.toml", make_config(model_dir, "game.py:Guess", train__steps=1))
    monkeypatch.chdir(tmp_path)
    return directory


@pytest.fixture
def train(command, project):
    return lambda *overrides: command("train", project / "a.toml", *overrides)


def ignore_in_git(directory, pattern):
    subprocess.run(["git", "init", "--quiet", directory], check=True)
    (directory / ".gitignore").write_text(pattern)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"game.options.api_key={KEY}", 'read os.environ["MY_API_KEY"] in the game'),
        (f"eval.suites.hard.options.api_key={KEY}", "eval.suites.hard.options.api_key holds a key"),
        (
            f"models.far={{name='m', url='http://127.0.0.1:9', request_args.token='{KEY}'}}",
            'set models.far.key_env = "MY_API_KEY"',
        ),
    ],
)
def test_a_key_in_the_config_is_refused_and_not_printed(train, tmp_path, override, message):
    result = train(override)
    assert result.exit_code == 2
    assert message in result.stderr
    assert KEY not in result.output
    assert not (tmp_path / "runs").exists()


def test_a_wildcard_that_matches_private_files_is_refused_and_the_copies_are_listed(
    train, project, tmp_path, monkeypatch
):
    private_files = {
        "credentials.json": KEY,
        "deploy/server.pem": KEY,
        "judge.yaml": f"api_key: {KEY}",
        "judge.py": f'API_KEY = "{KEY}"',
    }
    files = private_files | {"secrets.json": '{"secret": "banana"}'}
    write_files(project, {name: text.encode() for name, text in files.items()})
    write_files(tmp_path, {"outside/notes.txt": KEY.encode(), "project/.env": KEY.encode()})
    links = {"notes.txt": "../outside/notes.txt", "data": "../outside", "environment.txt": ".env"}
    for name, target in (links | {"words.json": "secrets.json"}).items():
        (project / name).symlink_to(target)

    monkeypatch.chdir(project)
    result = train("game.files=['**']", "--run-dir", tmp_path / "runs/a")
    assert (result.exit_code, (tmp_path / "runs").exists()) == (2, False)
    for name in [*private_files, "notes.txt", "data/notes.txt", "environment.txt"]:
        assert f"{name} would be copied into the run, but" in result.stderr

    result = train("game.files=['[sw]*.json']", "--run-dir", tmp_path / "runs/a")
    expected_names = ["game.py", "secrets.json", "settings.py", "words.json"]
    assert sorted(read_files(tmp_path / "runs/a/code")) == expected_names
    assert find_files_containing(KEY, tmp_path / "runs/a") == []
    assert f"Files in the run's code/: {', '.join(expected_names)}\n" in result.output


def test_a_shard_that_looks_private_is_refused_until_it_is_named(project, monkeypatch):
    shards = {"data/a.jsonl": b"{}", "data/b.jsonl": b'{"q": "postgresql://user:password@db/a"}'}
    write_files(project, shards)
    monkeypatch.chdir(project)
    with pytest.raises(tiltyard.InputError, match=r'add "data/b.jsonl" to game.files'):
        tiltyard.dry_run("a.toml", {"game.files": ["data/*.jsonl"]})
    description = tiltyard.dry_run("a.toml", {"game.files": ["data/*.jsonl", "data/b.jsonl"]})
    assert "code/: data/a.jsonl, data/b.jsonl, game.py" in description


@requires_git
def test_private_files_that_are_named_are_copied(train, project, tmp_path):
    ignore_in_git(project, "settings.py")
    write_files(tmp_path, {"notes.txt": b"a", "project/credentials.json": b"b"})
    (project / "notes.txt").symlink_to("../notes.txt")
    names = ["credentials.json", "notes.txt", "settings.py"]
    assert train(f"game.files={[f'project/{name}' for name in names]}").exit_code == 0
    assert set(read_files(tmp_path / "runs/a/code")) == {*names, "game.py"}


@pytest.mark.parametrize(
    "reason", [pytest.param("git ignores it", marks=requires_git), "it links to", "it holds a key"]
)
def test_a_private_module_that_the_game_imports_is_refused(train, project, tmp_path, reason):
    if reason == "git ignores it":
        ignore_in_git(tmp_path, "settings.py")
    elif reason == "it links to":
        (project / "settings.py").rename(tmp_path / "outside.py")
        (project / "settings.py").symlink_to(tmp_path / "outside.py")
    else:
        (project / "settings.py").write_text(f'API_KEY = "{KEY}"')
    result = train("game.files=['project/*.py']")
    assert result.exit_code == 2
    assert f"settings.py would be copied into the run, but {reason}" in result.stderr
    assert not (tmp_path / "runs").exists()


@requires_git
@pytest.mark.parametrize("pattern", ["project/", "*"])
def test_a_project_that_git_ignores_entirely_is_not_private(train, tmp_path, pattern):
    ignore_in_git(tmp_path, pattern)
    assert train().exit_code == 0


@pytest.mark.slow
def test_a_run_that_recorded_keys_opens_and_resumes_but_passes_none_on(
    project, tmp_path, monkeypatch
):
    (project / "settings.py").write_text(f'API_KEY = "{KEY}"')
    with monkeypatch.context() as patch:  # Release 0.1.0 had no such check.
        patch.setattr(tiltyard.api, "reject_private_inputs", lambda *_: None)
        run = tiltyard.train(project / "a.toml", {"game.options.api_key": KEY}, quiet=True).run_dir

    assert tiltyard.evaluate(run)["step"] == 1
    assert tiltyard.export(run, tmp_path / "adapter").is_dir()
    assert RunReader(run).config["game"]["options"] == {"api_key": "<redacted>"}
    assert tiltyard.train(run, {"train.steps": 2}, quiet=True).step == 2
    message = r"(?s)game\.options\.api_key holds a key.*settings\.py would be copied"
    with pytest.raises(tiltyard.InputError, match=message):
        tiltyard.train(None, {"train.steps": 3}, fork_from=f"{run}@2")

    (project / "settings.py").write_text("")
    overrides = {"train.steps": 3, "mirror": str(tmp_path / "mirror")}
    with pytest.raises(tiltyard.InputError, match=r"game\.options\.api_key, code/settings\.py"):
        tiltyard.train(project / "a.toml", overrides, accept_changes=True)
    assert find_files_containing(KEY, tmp_path / "mirror") == []
    tiltyard.train(project / "a.toml", {"train.steps": 3}, accept_changes=True, quiet=True)
    assert find_files_containing(KEY, run) == []
