import math
import tomllib
from typing import get_args

import pytest

from tiltyard import InputError
from tiltyard.configs.changes import diff_configs
from tiltyard.configs.loading import (
    PathKind,
    apply_overrides,
    dump_config,
    list_presets,
    load_config,
    parse_overrides,
    resolve_config_paths,
    validate_config,
)
from tiltyard.configs.schedule import Schedule

VALID_TOML = """# é
[game]
name = "pennies.py:Pennies"
options = { stake = 2.0 }
[model]
name = "some/model"
chat_template = '''
one
two'''
[players]
odd = [{ use = "policy:main", weight = 3 }, { use = "base", temperature = 0.1 }]
"""


def load_toml(tmp_path, data, *overrides):
    path = tmp_path / "config.toml"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return load_config(path, parse_overrides(overrides)).config


@pytest.mark.parametrize("name", list_presets())
def test_every_preset_loads_and_round_trips(name):
    config = load_config(name).config
    assert validate_config(tomllib.loads(dump_config(config))) == config


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VALID_TOML,
        VALID_TOML.replace("\n", "\r\n"),
        "\ufeff" + VALID_TOML.replace("\n", "\r\n").strip(),
    ],
    ids=["byte-order mark", "windows line ends", "notepad"],
)
def test_a_byte_order_mark_and_crlf_are_ignored(tmp_path, text):
    config = load_toml(tmp_path, text)
    assert config == load_toml(tmp_path, VALID_TOML)
    assert config.model.chat_template == "one\ntwo"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            VALID_TOML + "[train]\nlearning_rat = 1",
            "train: unknown key 'learning_rat'.*'learning_rate'",
        ),
        (VALID_TOML + "[trian]\nsteps = 1", "unknown key 'trian'. Did you mean 'train'"),
        (VALID_TOML + "[policies.main]\nrnak = 1", "policies.main: .*Did you mean 'rank'"),
        (VALID_TOML + "[train]\nentropy = { start = 1, edn = 0 }", "Did you mean 'end'"),
        (VALID_TOML + "[train]\nsteps = 0", "train.steps: .*greater than 0"),
        (VALID_TOML + "[train]\nkl = nan", "train.kl.*finite"),
        (VALID_TOML + "[train]\npush_every = 3", "Lower it to 2, or raise rollout.max_staleness"),
        (VALID_TOML + 'even = "polcy:main"', "players.even.0.use: there is no player 'polcy:main'"),
        (VALID_TOML + 'even = "policy:../up"', "no player"),
        (VALID_TOML + "[rollout]\ntemperature = 3", "rollout.temperature: .*0.01 to 2"),
        (VALID_TOML + "even = []", "players.even"),
        ('[game]\nname = "kuhn_poker"', "model.name is required"),
        ('game = "kuhn_poker"', r"game must be a table: write \[game\]"),
        ("[game\n", "not valid TOML.*line 1"),
        (VALID_TOML.encode("utf-16"), "Save it as UTF-8"),
        pytest.param("a = " + "[" * 40 + "]" * 40, "deeper than 32", id="deep"),
        pytest.param("a = " + "[" * 9000 + "]" * 9000, "deeper than 32", id="very deep"),
        pytest.param("#" * 2_000_000, "over 1 MiB", id="huge"),
    ],
)
def test_an_invalid_config_is_reported_with_its_fix(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        load_toml(tmp_path, data)


def test_overrides_are_toml_or_else_text(tmp_path):
    overrides = ["seed=3", "players.even=script:a=b", "train.kl={start=1,end=0}", "train.clip=.5"]
    config = load_toml(tmp_path, VALID_TOML, *overrides)
    assert (config.seed, config.train.clip) == (3, 0.5)
    assert config.players["even"][0].name == "a=b"
    assert config.train.kl == Schedule(start=1, end=0)


@pytest.mark.parametrize(
    ("override", "message"), [("steps", "key=value"), ("game.name.x=1", "game.name is not a table")]
)
def test_a_malformed_override_is_refused(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        load_toml(tmp_path, VALID_TOML, override)


def test_paths_are_relative_to_the_file_or_for_overrides_to_the_cwd(tmp_path, monkeypatch):
    (tmp_path / "some/model").mkdir(parents=True)
    (tmp_path / "shell/other").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "shell")
    assert load_toml(tmp_path, VALID_TOML).model.name == str(tmp_path / "some/model")
    assert load_toml(tmp_path, VALID_TOML, "model.name=other").model.name == str(
        tmp_path / "shell/other"
    )


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("model.name", "x", "name_or_directory(x)"),
        ("models.judge", {"name": "x"}, {"name": "name_or_directory(x)"}),
        ("models.judge", {"name": "x", "url": "y"}, {"name": "x", "url": "y"}),
        ("policies.main.start", "x", "adapter(x)"),
        ("players.odd", [{"use": "adapter:x"}], [{"use": "adapter:adapter(x)"}]),
        ("game.options.players", "adapter:x", "other(adapter:x)"),
        ("game.options.name", "x", "other(x)"),
        ("game.options.reward_funcs", "x", ["function(x)"]),
        ("games", [{"name": "x", "weight": 2}], [{"name": "code(x)", "weight": 2}]),
        ("eval.suites.hard.game", "x", "code(x)"),
        ("eval.suites.hard.options.tasks_file", "x", "data_file(x)"),
        ("policies.main.credit", "x", "code(x)"),
        ("league.draw", "x", "code(x)"),
        ("game.files", ["x"], ["data_pattern(x)"]),
    ],
)
def test_each_path_is_passed_to_the_resolver_of_its_kind(key, value, expected):
    resolvers = {kind: f"{kind}({{}})".format for kind in get_args(PathKind)}
    actual = resolve_config_paths(apply_overrides({}, {key: value}), resolvers)
    assert actual == apply_overrides({}, {key: expected})


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"start": 2}, [2, 2, 2, 2]),
        ({"start": 1, "end": 0}, [1, 0.75, 0.5, 0.25]),
        ({"start": 1, "end": 0.2, "steps": 2}, [1, 0.6, 0.2, 0.2]),
        ({"start": 1, "end": 0, "warmup": 2}, [0.5, 1, 1, 0.5]),
        ({"start": 1, "end": 0, "shape": "cosine"}, [1, 0.5 + 0.125**0.5, 0.5, 0.5 - 0.125**0.5]),
    ],
)
def test_a_schedule_has_the_expected_value_at_each_step(schedule, expected):
    actual = [Schedule(**schedule).get_value(step, 4) for step in (1, 2, 3, 4)]
    assert all(map(math.isclose, actual, expected))


def test_changes_are_classified_as_fixed_guarded_or_free(tmp_path):
    old = load_toml(tmp_path, VALID_TOML)
    new = load_toml(tmp_path, VALID_TOML, "seed=1", "game.options.stake=3", "train.steps=9")
    assert [
        (str(change), change.is_fixed, change.is_guarded) for change in diff_configs(old, new)
    ] == [
        ("seed was 0 and is now 1", True, False),
        ("game.options.stake was 2.0 and is now 3", False, True),
        ("train.steps was 200 and is now 9", False, False),
    ]
