"""Seeded demonstrations on synthetic apps. Held-out splits share no app or item with `train`."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tiltyard.envs.games.android.screens import Node
from tiltyard.envs.games.android.steps import Demonstration
from tiltyard.envs.seeds import create_rng

DEFAULT_SHARD_COUNT, MAX_SHARD_COUNT, EPISODES_PER_SHARD = 8, 1000, 100
SCREEN_WIDTH, SCREEN_HEIGHT, ROW_HEIGHT = 1080, 2400, 200

# Maps app names to the items that those apps list. Every third app and item is held out.
CATALOGS = {
    "Notes Memo Journal Docs Drive Files": "Budget Agenda Invoice Essay Receipt Resume Lease Diary "
    "Report Letter Syllabus Ticket Contract Poem Minutes Timetable Thesis Warranty",
    "Recipes Kitchen Cookbook Meals Chef Pantry": "Pizza Curry Salad Soup Pasta Tacos Waffles "
    "Sushi Burger Stew Noodles Pancakes Risotto Pie Omelette Bread Chili Dumplings",
    "Maps Trips Flights Hotels Weather Atlas": "Paris Tokyo Lima Cairo Rome Sydney Berlin Delhi "
    "Oslo Madrid Boston Nairobi Seoul Dublin Vienna Lisbon Toronto Athens",
    "Contacts Mail Chat Phone Messages Inbox": "Alice Omar Maria Chen David Priya Emma Lucas Sara "
    "Ivan Grace Hassan Nina Peter Yuki Carlos Laura Tom",
    "Shop Market Store Deals Orders Basket": "Lamp Boots Kettle Sofa Watch Helmet Jacket Camera "
    "Pillow Desk Gloves Mirror Tent Blender Scarf Bicycle Rug Umbrella",
}
# Maps a button to the verbs that refer to it in a goal.
BUTTON_VERBS = {
    "Share": ("share", "send"),
    "Delete": ("delete", "remove"),
    "Save": ("save", "keep"),
    "Print": ("print",),
    "Copy": ("copy", "duplicate"),
    "Archive": ("archive",),
    "Rename": (),
}
# Maps a list's scroll direction to the footer that indicates it.
FOOTERS = {"down": (), "up": ("End of list",), "right": ("First page",), "left": ("Last page",)}
SPINNER_TEXTS = ("Loading", "Please wait", "Syncing", "One moment", "")
AD_TITLES = ("Sponsored", "Special offer", "Advertisement", "Try Premium")


@dataclass(frozen=True)
class _Row:
    text: str
    widget: str = "Button"
    is_long_clickable: bool = False


def get_split(episode_id: int) -> str:
    return {7: "validation", 8: "test", 9: "test"}.get(episode_id % 10, "train")


def get_episode_ids(shard: int) -> range:
    return range(shard * EPISODES_PER_SHARD, (shard + 1) * EPISODES_PER_SHARD)


def generate_demonstration(seed: int, episode_id: int) -> Demonstration:
    builder = _DemonstrationBuilder(
        create_rng("android", seed, episode_id), get_split(episode_id) != "train"
    )
    task_methods = (
        builder.add_button_task,
        builder.add_search_task,
        builder.add_rename_task,
        builder.add_select_task,
    )
    builder.launch_app()
    goal = builder.rng.choices(task_methods, (5, 2, 2, 1))[0]()
    screens = [*builder.screens, _build_screen([_Row("Done", "TextView")])]
    return Demonstration(episode_id, goal[0].upper() + goal[1:], screens, builder.actions)


class _DemonstrationBuilder:
    """Generates screens and actions on demand. Each `add_*_task` method returns its goal text."""

    def __init__(self, rng: random.Random, is_held_out: bool) -> None:
        def filter_by_split(words: str) -> list[str]:
            return [
                word for index, word in enumerate(words.split()) if (index % 3 == 2) == is_held_out
            ]

        apps, items = rng.choice(list(CATALOGS.items()))
        self.rng = rng
        self.app = rng.choice(filter_by_split(apps))
        self.other_apps = [
            app for apps in CATALOGS for app in filter_by_split(apps) if app != self.app
        ]
        self.item, self.new_name, *self.other_items = rng.sample(
            filter_by_split(items), len(filter_by_split(items))
        )
        self.screens: list[list[Node]] = []
        self.actions: list[dict[str, Any]] = []

    def launch_app(self) -> None:
        start_state = self.rng.choices(("icon", "no icon", "elsewhere", "inside"), (3, 3, 1, 3))[0]
        if start_state == "elsewhere":
            self._record_action(
                [_Row(self.rng.choice(self.other_apps), "TextView")], "navigate_home"
            )
        title = _Row("Home screen", "TextView")
        if start_state == "no icon":
            self._record_action(
                [title, *self._sample_rows(self.other_apps)], "open_app", app_name=self.app
            )
        elif start_state != "inside":
            self._touch_row([title, *self._sample_rows(self.other_apps, self.app)], self.app)
        self._maybe_add_wait(self.app)

    def add_button_task(self) -> str:
        self._find_item()
        goal_verb = self._press_button()
        return self.rng.choice(
            (f"{goal_verb} {self.item} in {self.app}.", f"In {self.app}, {goal_verb} {self.item}.")
        )

    def add_search_task(self) -> str:
        self._touch_row(self._build_list_page(self._sample_rows(self.other_items)), "Search")
        self._type_text("Search", self.item)
        self._maybe_add_wait("Results")
        similar_items = [f"{word} {self.item}" for word in ("Old", "New", "My", "Best")]
        self._touch_row(
            [_Row("Results", "TextView"), *self._sample_rows(similar_items, self.item)], self.item
        )
        return f"Search {self.app} for {self.item} and {self._press_button()} it."

    def add_rename_task(self) -> str:
        self._find_item()
        self._press_button("Rename")
        self._type_text("Name", self.new_name)
        self._touch_row(self._build_dialog("Rename"), "OK")
        return f"In {self.app}, rename {self.item} to {self.new_name}."

    def add_select_task(self) -> str:
        self._find_item("long_press")
        return f"Select {self.item} in {self.app}."

    def _find_item(self, action_type: str = "click") -> None:
        direction = self.rng.choices(list(FOOTERS), (5, 2, 2, 1))[0]
        is_long_clickable = action_type == "long_press" or self.rng.random() < 0.1
        for _ in range(self.rng.choice((0, 1, 1, 1, 2, 2))):
            rows = self._build_list_page(
                self._sample_rows(self.other_items), is_long_clickable, direction
            )
            self._record_action(rows, "scroll", direction=direction)
        rows = self._build_list_page(
            self._sample_rows(self.other_items, self.item), is_long_clickable, direction
        )
        self._touch_row(rows, self.item, action_type)

    def _press_button(self, button: str = "") -> str:
        """Press `button` (default: a random one) on the item's page, and return a verb for it."""
        button = button or self.rng.choice([name for name in BUTTON_VERBS if BUTTON_VERBS[name]])
        if self.rng.random() < 0.2:
            ad_title = _Row(self.rng.choice(AD_TITLES), "TextView")
            self._record_action(
                [ad_title, *self._sample_rows(("Install", "Buy", "Learn more"))], "navigate_back"
            )
        self._maybe_add_wait(self.item)
        distractors = [name for name in BUTTON_VERBS if name != button]
        self._touch_row(
            [_Row(self.item, "TextView"), *self._sample_rows(distractors, button)], button
        )
        if button == "Delete":
            self._touch_row(self._build_dialog("Are you sure?"), "OK")
        return self.rng.choice(BUTTON_VERBS[button] or ("",))

    def _maybe_add_wait(self, title: str) -> None:
        if self.rng.random() < 0.35:
            spinner = _Row(self.rng.choice(SPINNER_TEXTS), "ProgressBar")
            button_texts = self.rng.sample(("Cancel", "Search", "Menu"), self.rng.randrange(3))
            self._record_action(
                [_Row(title, "TextView"), spinner, *map(_Row, button_texts)], "wait"
            )

    def _type_text(self, field_label: str, text: str) -> None:
        self._record_action(
            [_Row(field_label, "EditText"), _Row("Clear"), _Row("Cancel")], "input_text", text=text
        )

    def _build_list_page(
        self, rows: list[_Row], is_long_clickable: bool = False, direction: str = "down"
    ) -> list[_Row]:
        rows = [replace(row, is_long_clickable=is_long_clickable) for row in rows]
        footer = (_Row(text, "TextView") for text in FOOTERS[direction])
        return [_Row(self.app, "TextView"), _Row("Search"), *rows, *footer]

    def _build_dialog(self, title: str) -> list[_Row]:
        return [_Row(title, "TextView"), *map(_Row, self.rng.sample(("OK", "Cancel"), 2))]

    def _sample_rows(self, distractors: Sequence[str], *targets: str) -> list[_Row]:
        """Return shuffled rows for `targets` and a sample of `distractors`.

        The row count does not depend on `targets`, so it does not reveal whether one is present.
        """
        row_count = min(self.rng.randint(3, 4), len(distractors))
        texts = [*targets, *self.rng.sample(distractors, row_count - len(targets))]
        return [_Row(text) for text in self.rng.sample(texts, row_count)]

    def _touch_row(self, rows: list[_Row], text: str, action_type: str = "click") -> None:
        top = ROW_HEIGHT * [row.text for row in rows].index(text)
        self._record_action(
            rows,
            action_type,
            x=self.rng.randrange(SCREEN_WIDTH),
            y=top + self.rng.randrange(ROW_HEIGHT),
        )

    def _record_action(self, rows: list[_Row], action_type: str, **arguments: Any) -> None:
        self.screens.append(_build_screen(rows))
        self.actions.append({"action_type": action_type, **arguments})


def _build_screen(rows: Iterable[_Row]) -> list[Node]:
    nodes = [Node((0, 0, SCREEN_WIDTH, SCREEN_HEIGHT), widget="FrameLayout")]
    for row_index, row in enumerate(rows):
        nodes += _iter_row_nodes(row, ROW_HEIGHT * row_index, len(nodes))
    return nodes


def _iter_row_nodes(row: _Row, top: int, node_index: int) -> Iterator[Node]:
    node = Node((0, top, SCREEN_WIDTH, top + ROW_HEIGHT), row.text, row.widget, parent_index=0)
    if row.widget == "Button":
        # As in real apps, the layout is clickable and its child has the text.
        yield replace(
            node,
            text="",
            widget="LinearLayout",
            is_clickable=True,
            is_long_clickable=row.is_long_clickable,
        )
        yield Node((40, top + 60, SCREEN_WIDTH // 2, top + 140), row.text, parent_index=node_index)
    else:
        yield replace(
            node, is_editable=row.widget == "EditText", is_focused=row.widget == "EditText"
        )
