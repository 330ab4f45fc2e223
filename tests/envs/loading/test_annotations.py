"""On Python 3.14 a class's annotations are evaluated late, all at once, and in its final scope."""

import datetime
from textwrap import indent

import pytest

from tiltyard import Game
from tiltyard.configs.errors import InputError
from tiltyard.envs.loading.registry import create_game, load_tasks
from tiltyard.specs.user_code import UserCode

IMPORTS = """
import enum, multiprocessing, typing
from datetime import date
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal
from pydantic import AfterValidator, Field
from tiltyard import Game
if TYPE_CHECKING:
    from decimal import Decimal
limit = LIMIT = 10
Mode = Literal["module"]

class Base(Game):
    roles = ("a",)
    async def play(self, table): ...
"""


@pytest.fixture(params=["", "from __future__ import annotations"], ids=["deferred", "strings"])
def load_class(request, tmp_path):
    def load_game_class(body, preamble="", base="Base"):
        source = (
            f"{request.param}{IMPORTS}{preamble}\nclass MyGame({base}):\n{indent(body, '    ')}"
        )
        (tmp_path / "game.py").write_text(source)
        code = UserCode(tmp_path)
        return code.load_game(code.add_source("game.py:MyGame"))

    return load_game_class


@pytest.mark.parametrize(
    "attribute",
    [
        "_cache: Decimal | None = None",
        "_queue: multiprocessing.Queue[int]",
        "_client: enum.Missing",
        "rate: ClassVar[Decimal]",
        "rates: typing.ClassVar[dict[str, Decimal]] = {}",
        "rate: 'ClassVar[Decimal]'",
        "queue: ClassVar[multiprocessing.Queue[int]]",
        "teams: dict[str, Decimal] = {}",
    ],
)
def test_an_attribute_that_is_not_an_option_may_have_any_annotation(load_class, attribute):
    body = f"{attribute}\nwords: list[str] = []\ncount: Annotated[int, Field(le=limit)] = 1"
    game_class = load_class(f"{body}\ndef list(self): ...")
    assert vars(game_class(count="2", words=("a",))) == {"words": ["a"], "count": 2}
    with pytest.raises(InputError, match="less than or equal to 10"):
        game_class(count=11)


@pytest.mark.parametrize(
    ("body", "value", "expected"),
    [
        ("option: list[str]\ndef list(self): ...", ("a",), ["a"]),
        ("option: list\ndef list(self): ...", ("a",), ["a"]),
        ("option: list['int']\ndef list(self): ...", ["1"], [1]),
        ("option: set[int]\n@property\ndef set(self): ...", [1], {1}),
        ("option: date\ndate: date | None = None", "2020-01-02", datetime.date(2020, 1, 2)),
        ("option: Annotated[int, Field(le=limit)]\nlimit: int = 1", "5", 5),
        ("LIMIT = 20\noption: Annotated[int, Field(le=LIMIT)]", "15", 15),
        ("Mode = Literal['class']\noption: Mode", "class", "class"),
        ("class Mode(enum.IntEnum):\n    ONE = 1\noption: Mode", "1", 1),
        ("def double(x): return 2 * x\noption: Annotated[int, AfterValidator(double)]", 2, 4),
        ("_cache: Decimal\noption: Annotated[int, AfterValidator(lambda x: x + limit)]", 2, 12),
        ("_cache: Decimal\noption: Annotated[str, Field(pattern=f'^{limit}$')]", "10", "10"),
    ],
)
def test_names_in_the_annotation_of_an_option_resolve_in_scope(load_class, body, value, expected):
    assert load_class(body)(option=value).option == expected


def test_a_subclass_replaces_the_annotations_of_its_base(load_class):
    parent = "class Parent(Base):\n    rate: Decimal\n    size: int = 1\n    words: list[str] = []"
    game_class = load_class(
        "rate: float\nsize: ClassVar[int]\ndef list(self): ...", parent, "Parent"
    )
    assert vars(game_class(rate="2")) == {"rate": 2.0, "words": []}


def test_an_option_whose_type_is_undefined_is_named_with_the_fix(load_class):
    with pytest.raises(InputError, match=r"MyGame\.rate.*'Decimal'.*TYPE_CHECKING"):
        create_game(load_class("rate: Decimal | None = None"), {})


def test_an_option_may_use_a_name_from_an_enclosing_function():
    number_type = int

    class Local(Game):
        roles = ("a",)
        values: list[number_type]

        def list(self): ...

        async def play(self, table): ...

    assert Local(values=["1"]).values == [1]


def test_the_annotations_of_a_reward_function_are_not_evaluated(tmp_path):
    function = "def score(completions: list[Decimal], **kwargs) -> multiprocessing.Queue[int]: ..."
    (tmp_path / "rewards.py").write_text(IMPORTS + function)
    (tmp_path / "rows.csv").write_text("prompt\na\nb")
    options = {"tasks_file": "rows.csv", "reward_funcs": "rewards.py:score"}
    assert (
        len(load_tasks(create_game(UserCode(tmp_path).load_game("dataset"), options), "train")) == 1
    )
