"""Installed outside the checkout, Tiltyard trains a user's game beside the user's own `envs/`."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from support.runs import ROOT, read_log


def run_command(*arguments, cwd):
    return subprocess.check_output(list(map(str, arguments)), cwd=cwd, text=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a new repository."""
    directory = tmp_path_factory.mktemp("repository")
    for name in run_command("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name, follow_symlinks=False)
    run_command("git", "init", "-q", cwd=directory)
    run_command("git", "add", ".", cwd=directory)
    run_command(
        "git", "-c", "user.name=t", "-c", "user.email=t@t.test", "commit", "-qm", "t", cwd=directory
    )
    return directory


def build_wheel(repository, tmp_path):
    # `build` makes the wheel from the sdist, so this shows that the sdist is complete too.
    run_command(
        sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path / "dist", cwd=repository
    )
    [path] = (tmp_path / "dist").glob("*.whl")
    names = {name.partition("/")[0] for name in zipfile.ZipFile(path).namelist()}
    assert {name for name in names if not name.endswith(".dist-info")} == {"tiltyard"}
    return path


def make_git_url(repository, tmp_path):
    return f"git+file://{repository}"


@pytest.mark.parametrize(
    ("make_package", "cluster_kind"),
    [
        # Ray's actors must also find the installed package and the user's `envs`.
        pytest.param(build_wheel, "ray", marks=pytest.mark.ray),
        pytest.param(make_git_url, "process", marks=pytest.mark.slow),
    ],
)
def test_an_install_trains_a_users_game(
    make_package, cluster_kind, repository, model_dir, tmp_path, monkeypatch
):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It may lead to the checkout.
    environment, user_directory = tmp_path / "environment", tmp_path / "user"
    venv.create(environment)
    python = environment / "bin/python"
    # Tests have no network, so dependencies come from this environment. The .pth files in a path
    # that a .pth file adds are not processed, which excludes the checkout's editable install.
    site_packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = ("--quiet", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-index")
    run_command(
        python, "-m", "pip", "install", *options, make_package(repository, tmp_path), cwd=tmp_path
    )

    shutil.copytree(ROOT / "examples/pennies", user_directory / "envs")
    (user_directory / "envs/pennies.toml").rename(user_directory / "pennies.toml")
    (user_directory / "envs/__init__.py").write_text("IS_USER_PACKAGE = True")
    with (user_directory / "envs/pennies.py").open("a") as game_file:
        game_file.write("\nfrom envs import IS_USER_PACKAGE\n")
    module_path = run_command(
        python, "-c", "import tiltyard.envs as e; print(e.__file__)", cwd=user_directory
    )
    assert module_path.startswith(str(environment))

    command = environment / "bin/tiltyard"
    assert "kuhn_poker" in run_command(command, "list", cwd=user_directory).partition("preset")[2]
    overrides = ("game.name=envs/pennies.py:Pennies", f"model.name={model_dir}", "train.steps=3")
    assert "Exploitability:" in run_command(
        command,
        "train",
        "pennies.toml",
        *overrides,
        f"cluster.kind={cluster_kind}",
        cwd=user_directory,
    )
    assert [row["updates/main"] for row in read_log(user_directory / "runs/pennies")] == [1, 1, 1]
