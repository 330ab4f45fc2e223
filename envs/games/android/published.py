"""AndroidControl's published format: one `tf.train.Example` per demonstration."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf.message import DecodeError
from pydantic import TypeAdapter, ValidationError

from tiltyard.envs.games.android.protos import AccessibilityForest
from tiltyard.envs.games.android.screens import Node
from tiltyard.envs.games.android.steps import Demonstration
from tiltyard.envs.games.android.tfrecord import parse_example, serialize_example

APPLICATION_WINDOW = 1
ACTION_ADAPTER = TypeAdapter(dict[str, Any])


def decode_demonstration(record: bytes) -> Demonstration:
    """Parse `record`. Raise `ValueError`, with the reason, if it is malformed."""
    try:
        features = parse_example(record)
        [episode_id], [goal] = (
            _get_singleton_feature(features, "episode_id", int),
            _get_singleton_feature(features, "goal", bytes),
        )
        screens = [parse_forest(tree) for tree in features.get("accessibility_trees", ())]
        actions = [ACTION_ADAPTER.validate_json(action) for action in features.get("actions", ())]
    except (DecodeError, TypeError):
        raise ValueError("it is not a tf.train.Example with accessibility trees") from None
    except ValidationError:
        raise ValueError("one of its actions is not a JSON object") from None
    if len(screens) != len(actions) + 1:
        raise ValueError(
            f"it has {len(screens)} trees for {len(actions)} actions, but needs one more tree than "
            "actions"
        )
    return Demonstration(episode_id, goal.decode(), screens, actions)


def encode_demonstration(
    demonstration: Demonstration, screenshot: bytes, screen_size: tuple[int, int]
) -> bytes:
    """Serialize `demonstration` to a record, with `screenshot` as the image of every screen."""
    actions, screen_count = demonstration.actions, len(demonstration.screens)
    return serialize_example(
        {
            "episode_id": [demonstration.episode_id],
            "goal": [demonstration.goal.encode()],
            "screenshots": [screenshot] * screen_count,
            "accessibility_trees": [_serialize_forest(nodes) for nodes in demonstration.screens],
            "screenshot_widths": [screen_size[0]] * screen_count,
            "screenshot_heights": [screen_size[1]] * screen_count,
            "actions": [json.dumps(action).encode() for action in actions],
            "step_instructions": [action["action_type"].encode() for action in actions],
        }
    )


def parse_forest(data: bytes) -> list[Node]:
    """Return the visible nodes of the serialized accessibility forest `data`.

    Application windows come first, so truncating the tree removes the keyboard and system bars.
    """
    nodes: list[Node] = []
    windows = AccessibilityForest.FromString(data).windows
    for window in sorted(windows, key=lambda window: window.window_type != APPLICATION_WINDOW):
        # An invisible node's id maps to the index of its nearest visible ancestor.
        index_by_id: dict[int | None, int | None] = {None: None}
        for proto_node, parent_id in _walk_depth_first(window.tree.nodes):
            bounds, parent_index = proto_node.bounds_in_screen, index_by_id[parent_id]
            is_visible = (
                proto_node.is_visible_to_user
                and bounds.left < bounds.right
                and bounds.top < bounds.bottom
            )
            index_by_id[proto_node.unique_id] = len(nodes) if is_visible else parent_index
            if is_visible:
                nodes.append(_convert_node(proto_node, parent_index, window.layer))
    return nodes


def _get_singleton_feature(
    features: dict[str, Sequence[Any]], name: str, value_type: type
) -> Sequence[Any]:
    values = features.get(name, ())
    if len(values) != 1 or not isinstance(values[0], value_type):
        raise ValueError(f"it must have exactly one {name} of type {value_type.__name__}")
    return values


def _walk_depth_first(proto_nodes: Sequence[Any]) -> Iterator[tuple[Any, int | None]]:
    """Yield each node once, with its parent's id, even if the tree is very deep or has cycles."""
    unvisited = {proto_node.unique_id: proto_node for proto_node in proto_nodes}
    child_ids = {child_id for proto_node in proto_nodes for child_id in proto_node.child_ids}
    stack: list[tuple[int, int | None]] = [
        (root_id, None) for root_id in reversed(unvisited) if root_id not in child_ids
    ]
    while stack:
        node_id, parent_id = stack.pop()
        if (proto_node := unvisited.pop(node_id, None)) is not None:
            yield proto_node, parent_id
            stack += [(child_id, node_id) for child_id in reversed(proto_node.child_ids)]


def _convert_node(proto_node: Any, parent_index: int | None, layer: int) -> Node:
    bounds = proto_node.bounds_in_screen
    return Node(
        bounds=(bounds.left, bounds.top, bounds.right, bounds.bottom),
        text=proto_node.text.strip()
        or proto_node.content_description.strip()
        or proto_node.hint_text.strip(),
        widget=proto_node.class_name.rpartition(".")[2],
        resource_name=proto_node.view_id_resource_name.rpartition("/")[2],
        parent_index=parent_index,
        layer=layer,
        is_clickable=proto_node.is_clickable,
        is_long_clickable=proto_node.is_long_clickable,
        is_editable=proto_node.is_editable,
        is_focused=proto_node.is_focused,
        is_checked=proto_node.is_checked if proto_node.is_checkable else None,
    )


def _serialize_forest(nodes: Sequence[Node]) -> bytes:
    """Serialize `nodes` as a forest of one window, which suffices for a synthetic screen."""
    forest = AccessibilityForest()
    proto_nodes = forest.windows.add(window_type=APPLICATION_WINDOW, is_active=True).tree.nodes
    for index, node in enumerate(nodes):
        proto_nodes.add(
            unique_id=index,
            bounds_in_screen=dict(
                zip(("left", "top", "right", "bottom"), node.bounds, strict=True)
            ),
            class_name=f"android.widget.{node.widget}",
            text=node.text,
            is_visible_to_user=True,
            is_enabled=True,
            is_clickable=node.is_clickable,
            is_long_clickable=node.is_long_clickable,
            is_editable=node.is_editable,
            is_focused=node.is_focused,
        )
        if node.parent_index is not None:
            proto_nodes[node.parent_index].child_ids.append(index)
    return bytes(forest.SerializeToString())
