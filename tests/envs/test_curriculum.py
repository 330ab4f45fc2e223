import random
from collections import Counter, deque
from itertools import cycle

import pytest

from tiltyard import Game
from tiltyard.envs.curriculum import CurriculumError, load_curriculum


class ConstantCurriculum:
    def next(self, rng):
        return {"id": 1}

    def observe(self, group): ...


def load_without_tasks(curriculum, **attributes):
    attributes = {"roles": ("a",), "play": None, "curriculum": lambda _: curriculum} | attributes
    return load_curriculum(type("MyGame", (Game,), attributes)())


def load_with_tasks(curriculum):
    return load_without_tasks(curriculum, tasks=lambda *_: [{"id": 1}])


def make_curriculum(attributes=(), **methods):
    curriculum = type("Changed", (ConstantCurriculum,), methods)()
    vars(curriculum).update(attributes)
    return curriculum


def test_observing_does_not_mutate_an_earlier_state():
    class WindowCurriculum:
        level, recent, LEVELS = 0, [], [("easy", 1)]

        def __init__(self):
            self._rows = (1, 2)

        def next(self, rng):
            return {"id": self._rows[self.level], "recent": self.recent}

        def observe(self, group):
            self.level += 1
            self.recent += group

    curriculum, rng = load_with_tasks(WindowCurriculum()), random.Random(0)
    next_state = curriculum.observe_groups(curriculum.initial_state, [["won"]])
    assert next_state == {"level": 1, "recent": ["won"]}
    assert curriculum.sample_task(next_state, rng) == {"id": 2, "recent": ["won"]}
    assert curriculum.sample_task(curriculum.initial_state, rng) == {"id": 1, "recent": []}


def test_a_private_closure_reads_the_loaded_state():
    user_curriculum = make_curriculum({"level": 1}, next=lambda self, _: self._make())
    user_curriculum._make = lambda: {"id": user_curriculum.level}
    assert load_with_tasks(user_curriculum).sample_task({"level": 5}, random.Random(0)) == {"id": 5}


def test_an_attribute_that_a_checkpoint_lacks_gets_its_initial_value():
    curriculum = load_with_tasks(make_curriculum({"old": 0, "new": []}))
    assert curriculum.observe_groups({"old": 5}, []) == {"old": 5, "new": []}


@pytest.mark.parametrize("value", [(1,), {1: 2}, deque(), Counter(), [{1}], float("nan")], ids=repr)
def test_non_json_state_is_rejected_on_load_and_after_observe(value):
    with pytest.raises(CurriculumError, match=r"MyGame's curriculum has wins = .*name it _wins"):
        load_with_tasks(make_curriculum({"wins": value}))
    curriculum = load_with_tasks(
        make_curriculum(observe=lambda self, _: setattr(self, "wins", value))
    )
    with pytest.raises(CurriculumError, match="has wins = "):
        curriculum.observe_groups(curriculum.initial_state, [[]])


@pytest.mark.parametrize(
    ("curriculum", "message"),
    [
        ([1], r"returned \[1\]. Return an object with the methods"),
        (
            make_curriculum(next=lambda *_: 1 / 0),
            r"next\(\) .* at .*test_curriculum.py, line \d+: ZeroDiv",
        ),
        (
            make_curriculum(observe=lambda *_: {}["x"]),
            r"observe\(\) of MyGame's curriculum failed.*KeyError",
        ),
        (make_curriculum(recent=deque()), "has recent = deque"),
        (make_curriculum(next=lambda *_: {"level": 1}), "Return a row with an 'id'"),
        (make_curriculum(next=lambda *_: {"id": {1}}), "as JSON failed"),
        (
            make_curriculum({"rows": [{"id": 1}]}, next=lambda self, _: self.rows.pop()),
            r"in observe\(\) only",
        ),
        (
            make_curriculum({"_i": 0}, next=lambda self, _: setattr(self, "_i", 1)),
            r"in observe\(\) only",
        ),
        (make_curriculum({"_rows": cycle("ab")}), "_rows = .* internal state is not saved"),
        (make_curriculum({"_rng": random.Random(0)}), "_rng = .* internal state is not saved"),
        (
            make_curriculum({"_won": deque()}, observe=lambda self, group: self._won.append(group)),
            "changed _won.*it won",
        ),
    ],
)
def test_an_invalid_curriculum_raises_with_the_cause(curriculum, message):
    with pytest.raises(CurriculumError, match=message):
        load_with_tasks(curriculum).observe_groups({}, [[]])


def test_a_curriculum_needs_tasks_to_be_evaluated_on():
    with pytest.raises(CurriculumError, match=r"Add tasks\(split\)"):
        load_without_tasks(ConstantCurriculum())
