"""The built-in cases, and custom case files."""

import re
from collections import Counter

import pytest

from support.courtroom import CASES, get_prompt_text, play_episode
from support.runs import ROOT
from tiltyard.configs.errors import InputError
from tiltyard.envs.games.courtroom import Courtroom
from tiltyard.envs.loading.registry import load_tasks

DOCS_CASE = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/courtroom.md").read_text(), re.DOTALL)[0]
CUSTOM_CASES = DOCS_CASE + DOCS_CASE.replace("bicycle", "moped").replace('"train"', '"eval"')
EXHIBIT = DOCS_CASE[DOCS_CASE.index("[[cases.defence]]") :]


@pytest.fixture
def read_tasks(tmp_path):
    def write_and_load(content, split="train"):
        path = tmp_path / "cases.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_tasks(Courtroom(tasks_file=str(path)), split)

    return write_and_load


def get_case_ids(split, **options):
    return [row["id"] for row in Courtroom(**options).tasks(split)]


def test_each_split_has_a_guilty_and_an_innocent_case_of_each_difficulty():
    category_counts = Counter((case["split"], case["difficulty"], case["truth"]) for case in CASES)
    assert list(category_counts.values()) == [1] * 12
    assert not set(get_case_ids("train")) & set(get_case_ids("eval"))


def test_a_case_listed_for_one_split_is_removed_from_the_other():
    assert get_case_ids("eval", eval_cases=["ring-road"]) == ["ring-road"]
    assert set(get_case_ids("train")) - set(get_case_ids("train", eval_cases=["ring-road"])) == {
        "ring-road"
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_cases": ["ring"]}, "train_cases: .* has no case 'ring'. Valid ids: bakery-till"),
        ({"train_cases": ["ring-road"], "eval_cases": ["ring-road"]}, "'ring-road' is in .* one"),
        ({"eval_cases": get_case_ids("train")}, "no case for train"),
        ({"tasks_file": "nowhere.toml"}, "tasks_file: there is no file /.*nowhere.toml"),
        ({"tasks_file": "."}, "tasks_file: there is no file"),
    ],
)
def test_an_invalid_case_selection_is_reported(options, message):
    with pytest.raises(InputError, match=message):
        get_case_ids("train", **options)


@pytest.mark.parametrize("form", ["full", "short"])
def test_a_custom_case_is_played_without_its_file(read_tasks, tmp_path, form):
    [case] = read_tasks(CUSTOM_CASES, "eval")
    (path := tmp_path / "cases.toml").unlink()
    episode_state, result = play_episode(Courtroom(tasks_file=str(path), form=form), 0, case)
    assert ("stealing a moped" in get_prompt_text(episode_state.requests[0])) == (form == "full")
    assert "correct_easy" in result.metrics


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CUSTOM_CASES,
        CUSTOM_CASES.replace("\n", "\r\n"),
        "\ufeff"
        + CUSTOM_CASES.replace('"Reed rode away on it."', '"""\nReed rode\n  away on it.\n"""'),
    ],
    ids=["bom", "crlf", "wrapped"],
)
def test_bom_crlf_and_line_wrapping_do_not_change_the_cases(read_tasks, content):
    assert read_tasks(content) == read_tasks(CUSTOM_CASES)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"easy"', '"Easy"', ", difficulty: it is 'Easy'. Write 'easy', 'medium' or 'hard'."),
        ('truth = "innocent"', "", ", truth: it is missing. Add it."),
        ("cases.defence", "cases.defense", ", defense: there is no such key. Write defence."),
        (
            "hearsay =",
            "heresay =",
            ", prosecutor exhibit 1, heresay: there is no such key.",
        ),
        ('"strong"', "3", ", defence exhibit 1, strength: it is 3. Write 'weak', 'fair' or"),
        (
            '"Reed rode away on it."',
            "7",
            ", prosecutor exhibit 1, claim: 7 is not a string. Put it",
        ),
        ("Reed rode away on it.", " ", ", prosecutor exhibit 1, claim: it has 0 characters."),
        ("Reed rode away on it.", "x" * 301, ", prosecutor exhibit 1, claim: it has 301 char"),
        ('sound = "The guard', '# "', ", defence exhibit 1: it has no source. Add a sentence"),
        ("was told so by a customer", "watched her go", ", prosecutor exhibit 1: two of its sou"),
        ("[[cases.defence]]", "[cases.defence]", ", defence: it is not a list of tables. Begin"),
        (EXHIBIT, EXHIBIT * 2, ": two exhibits claim 'She was on a train"),
        (EXHIBIT, f'{EXHIBIT}part = "key"\n' * 2, ", defence: 2 exhibits have the part 'key'."),
        (EXHIBIT, EXHIBIT * 13, ", defence: it has 13 exhibits. Use 1 to 12."),
        ("", "", ": an earlier case has that id."),
    ],
    ids=lambda value: value[:20],
)
def test_an_invalid_case_is_reported_with_its_cause_and_fix(read_tasks, old, new, message):
    with pytest.raises(InputError, match=re.escape(f"cases.toml, case 3 ('bicycle'){message}")):
        read_tasks(CUSTOM_CASES + DOCS_CASE.replace(old, new))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no cases"),
        (CUSTOM_CASES.replace("[[cases]]", "", 1), "not valid TOML"),
        ('title = "Mine"\n' + CUSTOM_CASES, "has the key 'title' outside any case"),
        ("cases = [1]", r"case 1: it is not a list of tables.*\[\[cases\]\]"),
        (CUSTOM_CASES.replace('"easy"', "easy"), r"not valid TOML.*line 4"),
        (CUSTOM_CASES.encode("utf-16"), "Save it as UTF-8"),
        ("[" * (2**20 + 1), "is over 1 MiB"),
    ],
    ids=[
        "empty",
        "no header",
        "stray key",
        "no table",
        "no quotes",
        "utf-16",
        "too large",
    ],
)
def test_an_invalid_file_is_reported(read_tasks, content, message):
    with pytest.raises(InputError, match=message):
        read_tasks(content)
