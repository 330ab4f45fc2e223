import itertools
import random
import re
import subprocess
import sys
import tomllib

import pytest

from support.runs import ROOT
from tiltyard import EpisodeResult, LeagueMember, SeatRewards, Siblings
from tiltyard.configs.loading import load_config, validate_config
from tiltyard.envs.curriculum import load_curriculum

PAGE_PATHS = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_config_reference_is_current():
    expected = subprocess.check_output(
        [sys.executable, ROOT / "scripts/config-reference"], text=True
    )
    assert (ROOT / "docs/config.md").read_text() == expected


@pytest.mark.slow
@pytest.mark.parametrize(("block_index", "name"), [(0, "Pennies"), (1, "Liar")])
def test_the_games_in_the_guide_are_short_examples_that_pass_the_check(command, block_index, name):
    path = ROOT / f"examples/{name.lower()}/{name.lower()}.py"
    assert read_code_blocks("docs/games.md", "python")[block_index] == path.read_text()
    assert len(path.read_text().splitlines()) < 40
    assert command("check", f"{path}:{name}").exit_code == 0


def test_the_documented_curriculum_raises_and_lowers_its_level():
    namespace = {}
    exec(read_code_blocks("docs/games.md", "python")[2], namespace)
    curriculum = load_curriculum(namespace["Sums"]())
    state, levels = curriculum.initial_state, []
    for score in (1, 1, 0, 0, 0):
        task = curriculum.sample_task(state, random.Random(0))
        episode = EpisodeResult(task, {}, {}, {}, {"solver": score}, {}, {}, False)
        state = curriculum.observe_groups(state, [[episode] * 8] * 8)
        levels.append(state["digits"])
    assert levels == [2, 3, 2, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("block_index", "name"), [(2, "Sums"), (3, "Query")])
def test_the_games_with_a_curriculum_and_resources_pass_the_check(
    command, tmp_path, block_index, name
):
    (tmp_path / "game.py").write_text(read_code_blocks("docs/games.md", "python")[block_index])
    result = command("check", f"{tmp_path}/game.py:{name}", "--episodes", 10)
    assert result.exit_code == 0, result.output


def test_the_documented_configs_load():
    pages = ("docs/config.md", "docs/multi-agent.md", "docs/cluster.md")
    for block in (block for page in pages for block in read_code_blocks(page, "toml")):
        data = tomllib.loads(block)
        game = {} if "games" in data else {"game": {"name": "kuhn_poker"}}
        assert validate_config({"model": {"name": "m"}, **game, **data}).game_configs
    assert all(load_config(path).config for path in ROOT.glob("examples/*/*.toml"))


def test_the_documented_rules_run():
    namespace = {}
    for block in read_code_blocks("docs/multi-agent.md", "python")[:2]:
        exec(block, namespace)
    assert namespace["newer"]([LeagueMember(0, 0.5, 0), LeagueMember(20, 0.5, 0)]) == [1, 21]
    siblings = Siblings((SeatRewards((0, 0), 1), SeatRewards((0,), 3)), "role", 0, 1)
    assert namespace["best_of_group"](siblings) == [[0, 0], [1]]


def remove_code_blocks(markdown):
    return re.sub(r"^ *```.*?^ *```", "", markdown, flags=re.DOTALL | re.MULTILINE)


def list_anchors(markdown):
    """Return the anchors that GitHub generates for the headings of `markdown`."""
    anchors = []
    for heading in re.findall(r"^#{1,6} +(.*?)[ #]*$", remove_code_blocks(markdown), re.MULTILINE):
        text = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", heading)
        slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
        candidates = (f"{slug}-{index}" if index else slug for index in itertools.count())
        anchors.append(next(anchor for anchor in candidates if anchor not in anchors))
    return anchors


def find_broken_links(page):
    """Return the relative links in the file `page` whose file or heading does not exist."""
    broken_links = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", remove_code_blocks(page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target.read_text())):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", PAGE_PATHS, ids=lambda page: page.name)
def test_each_link_has_an_existing_file_and_heading(page):
    assert find_broken_links(page) == []


def test_anchors_follow_githubs_rules():
    markdown = (
        "# Weights & Biases\n## `[eval.suites.<name>]`\n## A [link](a.md), and `cut_off`\n"
        "```sh\n# a comment\n```\n## Mid-game\n## Mid-game"
    )
    assert list_anchors(markdown) == [
        *("weights--biases", "evalsuitesname", "a-link-and-cut_off", "mid-game", "mid-game-1")
    ]


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# Title\n[a](#title) [b](a.md#title) [c](#other) [d](a.md#other) [e](b.md)")
    assert find_broken_links(page) == ["#other", "a.md#other", "b.md"]
