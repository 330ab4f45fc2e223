"""Tests the published format against TensorFlow's bytes, Ray's reader and android-env's protos."""

import io
from dataclasses import replace
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, message_factory
from ray.data._internal.datasource.tfrecords_datasource import _read_records

from tiltyard.envs.games.android.protos import AccessibilityForest
from tiltyard.envs.games.android.published import parse_forest
from tiltyard.envs.games.android.steps import Demonstration, extract_steps, find_unscoreable_reason
from tiltyard.envs.games.android.tfrecord import (
    frame_record,
    parse_example,
    read_records,
    serialize_example,
)

# The first record of an event file, and the Example of TensorFlow's TFRecord tutorial.
EVENT = bytes.fromhex("090000c025dd75d541") + b"\x1a\rbrain.Event:1"
FRAMED_EVENT = bytes.fromhex("1800000000000000 a37f4b22") + EVENT + bytes.fromhex("ecf3328d")
ENTRIES = (
    b"\n\x11\n\x08feature0\x12\x05\x1a\x03\n\x01\x00\n\x11\n\x08feature1\x12\x05\x1a\x03\n\x01\x04"
    b"\n\x14\n\x08feature2\x12\x08\n\x06\n\x04goat"
)
FLOAT_ENTRY = b"\n\x14\n\x08feature3\x12\x08\x12\x06\n\x04[\xd3|?"
FEATURES = {"feature0": [0], "feature1": [4], "feature2": [b"goat"]}

# The FileDescriptorSet of android_accessibility_forest.proto and its imports, from android-env
# 1.3.0 (DeepMind, Apache License 2.0). It requires pygame, which has no build for Python 3.14.
ANDROID_ENV_PROTOS = descriptor_pb2.FileDescriptorSet.FromString(
    Path(__file__).with_name("android_env_protos.binpb").read_bytes()
)
AndroidAccessibilityForest = message_factory.GetMessages(ANDROID_ENV_PROTOS.file)[
    "android_env.AndroidAccessibilityForest"
]


def test_record_framing_matches_tensorflow():
    assert frame_record(EVENT) == FRAMED_EVENT
    assert list(read_records(io.BytesIO(FRAMED_EVENT * 2))) == [EVENT, EVENT]


def test_rays_reader_parses_framed_records():
    records = [b"", b"a", bytes(range(256)) * 300]
    file = io.BytesIO(b"".join(map(frame_record, records)))
    assert [bytes(record) for record in _read_records(file, "memory")] == records


def test_example_serialization_matches_tensorflow():
    features = parse_example(b"\nR" + ENTRIES + FLOAT_ENTRY)
    assert {name: list(values) for name, values in features.items()} == FEATURES | {"feature3": []}
    assert serialize_example(FEATURES) == b"\n" + bytes([len(ENTRIES)]) + ENTRIES


def list_wire_fields(descriptor, prefix=""):
    """Return the path, number, type and repetition of each field, nested ones included."""
    fields = set()
    for field in descriptor.fields:
        # An enum is encoded as an int32.
        wire_type = field.TYPE_INT32 if field.type == field.TYPE_ENUM else field.type
        fields.add((prefix + field.name, field.number, wire_type, field.is_repeated))
        if field.message_type:
            fields |= list_wire_fields(field.message_type, f"{prefix}{field.name}.")
    return fields


def test_each_field_of_the_forest_is_declared_as_in_android_env():
    actual = list_wire_fields(AccessibilityForest.DESCRIPTOR)
    assert "windows.tree.nodes.bounds_in_screen.left" in {path for path, *_ in actual}
    assert actual - list_wire_fields(AndroidAccessibilityForest.DESCRIPTOR) == set()


def make_node(unique_id, bounds, *child_ids, **fields):
    rectangle = dict(zip(("left", "top", "right", "bottom"), bounds, strict=True))
    defaults = {"is_visible_to_user": True, "class_name": "android.view.View"}
    return (
        defaults
        | fields
        | {"unique_id": unique_id, "bounds_in_screen": rectangle, "child_ids": child_ids}
    )


def make_screen(*windows):
    window_dicts = [
        {"window_type": window_type, "layer": layer, "tree": {"nodes": nodes}}
        for window_type, layer, nodes in windows
    ]
    return parse_forest(AndroidAccessibilityForest(windows=window_dicts).SerializeToString())


KEYBOARD = [make_node(0, (0, 900, 500, 1000), content_description="Enter", is_clickable=True)]
# Breadth first, so that list order differs from the depth-first output order.
SETTINGS = [
    make_node(0, (0, 0, 1000, 1000), 1, 2, 3, 4, 5, 6, 7, 8, 9, 10),
    make_node(1, (0, 0, 800, 100), hint_text="Search", is_editable=True, is_focused=True),
    make_node(2, (800, 0, 900, 100), view_id_resource_name="com.app:id/more", is_clickable=True),
    make_node(3, (0, 100, 1000, 200), 11, 13, is_clickable=True, is_long_clickable=True),
    make_node(4, (0, 200, 1000, 300), text="Add", is_clickable=True),
    make_node(5, (0, 300, 1000, 400), text="Add", is_clickable=True),
    make_node(6, (0, 400, 1000, 500), text="Hidden", is_visible_to_user=False),
    make_node(7, (0, 500, 0, 500), text="Collapsed"),
    make_node(8, (0, 500, 100, 600), class_name="android.widget.ProgressBar"),
    make_node(9, (0, 600, 1000, 700), text="Two\nlines " + "x" * 99),
    make_node(10, (0, 940, 100, 960), text="Footer"),
    make_node(11, (0, 100, 800, 200), 12, 14, is_visible_to_user=False),
    make_node(12, (0, 100, 300, 150), text="Wi-Fi"),
    make_node(13, (900, 100, 1000, 200), class_name="android.widget.Switch", is_checkable=True),
    make_node(14, (0, 150, 300, 200), text="Not connected"),
]


def make_step(action):
    screen = make_screen(("TYPE_INPUT_METHOD", 1, KEYBOARD), ("TYPE_APPLICATION", 0, SETTINGS))
    [step] = extract_steps(Demonstration(1, "Go.", [screen, []], [action]), "train", 0)
    return step


def test_a_forest_converts_to_one_line_per_visible_text_or_control():
    assert make_step({"action_type": "wait"}).tree.splitlines() == [
        "Search [focused field]",
        "more",
        "Wi-Fi, Not connected [hold]",
        "Switch [off]",
        "Add",
        "Add #2",
        "ProgressBar [progress]",
        "Two lines " + "x" * 50,
        "Footer",
        "Enter",
    ]


@pytest.mark.parametrize(
    ("action_type", "fields", "code", "text"),
    [
        ("click", {"x": 10, "y": 160}, "tap Wi-Fi, Not connected", ""),
        ("long_press", {"x": 600.5, "y": 110}, "hold Wi-Fi, Not connected", ""),
        ("click", {"x": 950, "y": 150}, "tap Switch", ""),
        ("click", {"x": 0, "y": 300}, "tap Add #2", ""),
        ("click", {"x": 50, "y": 950}, "tap Enter", ""),
        ("scroll", {"direction": "left"}, "scroll left", ""),
        ("input_text", {"text": "café\nau lait "}, "type", "café au lait"),
        ("open_app", {"app_name": "Google Maps"}, "open", "Google Maps"),
        ("navigate_back", {}, "back", ""),
        ("navigate_home", {}, "home", ""),
        ("wait", {}, "wait", ""),
    ],
)
def test_each_published_action_has_its_code(action_type, fields, code, text):
    step = make_step({"action_type": action_type, **fields})
    assert (step.code, step.text, find_unscoreable_reason(step)) == (code, text, None)


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        ({"action_type": "click", "x": 500, "y": 450}, "touches no element"),
        ({"action_type": "long_press", "x": 5, "y": 250}, "is not allowed on its screen"),
        ({"action_type": "click", "x": "5", "y": None}, "is of no known form"),
        ({"action_type": "scroll", "direction": "in"}, "is of no known form"),
        ({"action_type": "input_text", "text": " "}, "has no text"),
        ({}, "is of no known form"),
    ],
)
def test_an_action_that_no_reply_could_match_is_unscoreable(action, reason):
    assert find_unscoreable_reason(make_step(action)) == reason


def test_an_action_with_unexpected_text_is_unscoreable():
    step = replace(make_step({"action_type": "wait"}), text="x")
    assert find_unscoreable_reason(step) == "has a text, and takes none"


def test_the_texts_of_a_clickable_page_are_not_merged():
    texts = [make_node(n, (0, n, 9, n + 1), text=f"Line {n}") for n in range(1, 5)]
    screen = make_screen(
        ("TYPE_APPLICATION", 0, [make_node(0, (0, 0, 9, 9), 1, 2, 3, 4, is_clickable=True), *texts])
    )
    [step] = extract_steps(Demonstration(1, "", [screen, []], [{}]), "train", 0)
    assert step.tree == "View\nLine 1\nLine 2\nLine 3\nLine 4"


def test_a_deep_tree_with_a_cycle_and_a_missing_child_is_read_once():
    chain = [make_node(n, (0, 0, 9, 9), n + 1, max(n, 1)) for n in range(3000)]
    assert [
        parsed_node.parent_index for parsed_node in make_screen(("TYPE_APPLICATION", 0, chain))
    ] == [None, *range(2999)]
