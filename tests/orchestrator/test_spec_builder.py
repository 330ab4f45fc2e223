"""Curricula and matchmakers in `GroupSpecBuilder`."""

from dataclasses import replace

import pytest

from support.playing import play_group_specs
from support.runs import GAMES_FILE, make_config, make_run_spec
from tiltyard import InputError, RunError
from tiltyard.configs.loading import load_config
from tiltyard.orchestrator.spec_builder import GroupSpecBuilder
from tiltyard.records.checkpoints import LeagueState, TrainingProgress
from tiltyard.records.episodes import Episode, Group
from tiltyard.records.results import GroupSummary
from tiltyard.specs.run_spec import resolve_run_spec

OBSERVING_GAME = """
from dataclasses import asdict
from support.games import Echo

class Recorder:
    def __init__(self):
        self.observed = []

    def next(self, rng):
        return {"id": rng.getrandbits(32)}

    def observe(self, group):
        self.observed.append([asdict(episode) for episode in group])

class Observing(Echo):
    def tasks(self, split):
        return [{"id": split}]

    def curriculum(self):
        return Recorder()
"""


def make_builder(run_spec, progress=None):
    builder = GroupSpecBuilder(run_spec)
    builder.restore_state(progress or TrainingProgress())
    return builder


def write_game(tmp_path, code=OBSERVING_GAME):
    (tmp_path / "observing.py").write_text(code)
    return f"{tmp_path}/observing.py:Observing"


def make_summaries(group_specs):
    """Return one summary per spec, with a return that the spec's seed decides."""
    episodes = [
        Episode(
            "e",
            spec.group_id,
            spec.step,
            "train",
            spec.label,
            0,
            returns={"guesser": spec.seed // 2 % 2},
        )
        for spec in group_specs
    ]
    return [GroupSummary.from_group(Group((episode,), ())) for episode in episodes]


def simulate_steps(builder, steps):
    """Build and observe each of `steps`, and return all group specs."""
    all_specs = []
    for step in steps:
        all_specs += (group_specs := builder.build_group_specs(step))
        builder.observe_step(group_specs, make_summaries(group_specs))
    return all_specs


@pytest.mark.parametrize(("staleness", "push_every"), [(0, 1), (2, 1), (2, 2), (2, 3)])
def test_a_step_sees_the_version_that_it_plays_wherever_the_run_resumed(
    model_dir, staleness, push_every
):
    run_spec = make_run_spec(
        model_dir, "Ladder", rollout__max_staleness=staleness, train__push_every=push_every
    )
    expected = simulate_steps(make_builder(run_spec), range(1, 11))
    assert [group_spec.task["groups"] for group_spec in expected] == [
        3 * spec.versions["caller"] for spec in expected
    ]
    assert len({group_spec.task["id"] for group_spec in expected}) == 30
    for stop_step in range(10):
        earlier_specs = simulate_steps(builder := make_builder(run_spec), range(1, stop_step + 1))
        assert len(builder.curricula) <= staleness + 1
        saved = TrainingProgress(step=stop_step, curricula=builder.curricula).model_dump_json()
        resumed = make_builder(run_spec, TrainingProgress.model_validate_json(saved))
        assert earlier_specs + simulate_steps(resumed, range(stop_step + 1, 11)) == expected


def test_each_game_of_a_mix_has_its_own_curriculum_or_none(model_dir):
    ladder = {"name": f"{GAMES_FILE}:Ladder"}
    games = [
        ladder | {"label": "a"},
        ladder | {"label": "b", "weight": 2},
        {"name": f"{GAMES_FILE}:Talk"},
    ]
    config = make_config(model_dir, games=games, train__groups_per_step=4)
    del config["game"]
    group_specs = simulate_steps(
        builder := make_builder(resolve_run_spec(load_config(config))), range(1, 6)
    )
    row = builder.get_metrics(5)
    assert (row["curriculum/a/groups"], row["curriculum/b/groups"], len(row)) == (5, 10, 4)
    assert sorted(spec.task["id"] for spec in group_specs if spec.label == "Talk") == [
        f"train-{index}" for index in range(5)
    ]


def test_a_curriculum_that_is_added_to_a_run_starts_in_its_initial_state(model_dir):
    builder = make_builder(make_run_spec(model_dir, "Ladder"), TrainingProgress(step=7))
    assert [group_spec.task["groups"] for group_spec in simulate_steps(builder, range(8, 11))] == [
        0
    ] * 6 + [3] * 3


def test_a_curriculum_observes_finished_episodes_by_group_and_in_order(model_dir, tmp_path):
    branching = {"kind": "mid_game", "groups_per_trunk": 2}
    run_spec = make_run_spec(
        model_dir, write_game(tmp_path), branching=branching, train__groups_per_step=4
    )
    group_specs = (builder := make_builder(run_spec)).build_group_specs(1)
    first_group, second_group = play_group_specs(run_spec, group_specs)
    trunk, dropped, *branches = first_group.episodes
    first_group = replace(
        first_group, episodes=(trunk, replace(dropped, status="crash"), *branches)
    )
    builder.observe_step(
        group_specs, [GroupSummary.from_group(first_group), GroupSummary.from_group(second_group)]
    )
    observed = builder.curricula[1]["Observing"]["observed"]
    assert [len(group) for group in observed] == [3, 4, 4, 4]
    assert [group[0]["task"] for group in observed] == [group_specs[0].task] * 2 + [
        group_specs[1].task
    ] * 2
    assert [(episode["returns"], episode["tags"]) for group in observed for episode in group] == [
        (episode.returns, episode.tags) for episode in (*branches, *second_group.episodes[1:])
    ]
    assert observed[0][0]["players"] == {"solo": "policy:main"}


def test_invalid_curriculum_state_is_an_input_error_at_the_start_and_a_run_error_later(
    model_dir, tmp_path
):
    with pytest.raises(InputError, match=r"has observed = \(\)"):
        make_run_spec(
            model_dir,
            write_game(tmp_path, OBSERVING_GAME.replace("observed = []", "observed = ()")),
        )
    game = write_game(tmp_path, OBSERVING_GAME.replace("asdict(episode)", "episode"))
    with pytest.raises(RunError, match=r"has observed = \[\[EpisodeResult"):
        simulate_steps(make_builder(make_run_spec(model_dir, game)), [1])


def test_a_matchmaker_from_a_file_chooses_the_opponents(model_dir, tmp_path):
    (rules := tmp_path / "rules.py").write_text("def five(ms): return [m.version == 5 for m in ms]")
    run_spec = make_run_spec(
        model_dir, players={"second": "league:main"}, league__draw=f"{rules}:five"
    )
    leagues = dict.fromkeys((9, 10), LeagueState(members=(0, 5, 9)))
    group_specs = make_builder(
        run_spec, TrainingProgress(step=10, leagues=leagues)
    ).build_group_specs(11)
    assert [group_spec.versions for group_spec in group_specs] == [{"first": 9, "second": 5}] * 3
