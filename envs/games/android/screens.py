"""Compresses an accessibility tree to one labeled element per line."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

MAX_LABEL_CHARS = 60
# A control that contains more texts than this is a clickable page, not a row or a button.
MAX_MERGED_TEXTS = 3

Bounds = tuple[int, int, int, int]


@dataclass(frozen=True)
class Node:
    """A visible node. In a screen's node list, a parent precedes its children."""

    bounds: Bounds
    """Left, top, right and bottom."""
    text: str = ""
    widget: str = "TextView"
    resource_name: str = ""
    parent_index: int | None = None
    """An index into the screen's node list."""
    layer: int = 0
    is_clickable: bool = False
    is_long_clickable: bool = False
    is_editable: bool = False
    is_focused: bool = False
    is_checked: bool | None = None
    """None if the node is not checkable."""

    @property
    def is_control(self) -> bool:
        return (
            self.is_clickable
            or self.is_long_clickable
            or self.is_editable
            or self.is_checked is not None
        )


@dataclass(frozen=True)
class Element:
    label: str
    """Unique on its screen."""
    node: Node


def extract_elements(nodes: Sequence[Node]) -> list[Element]:
    """Return the controls, texts and progress bars in tree order, omitting layout nodes."""
    text_indices = _find_merged_texts(nodes)
    merged_indices = {index for indices in text_indices.values() for index in indices}
    elements, name_counts = [], Counter[str]()
    for index, node in enumerate(nodes):
        name = _sanitize_label(
            ", ".join(nodes[i].text for i in (index, *text_indices[index]) if nodes[i].text)
        )
        if index not in merged_indices and (
            name or node.is_control or node.widget == "ProgressBar"
        ):
            name = (
                name
                or _sanitize_label(node.resource_name)
                or _sanitize_label(node.widget)
                or "View"
            )
            name_counts[name] += 1
            elements.append(
                Element(name if name_counts[name] == 1 else f"{name} #{name_counts[name]}", node)
            )
    return elements


def find_element_at(elements: Sequence[Element], x: float, y: float) -> Element | None:
    """Return the smallest element that contains (`x`, `y`), in the topmost window that has one."""

    def get_sort_key(element: Element) -> tuple[int, int]:
        left, top, right, bottom = element.node.bounds
        return -element.node.layer, (right - left) * (bottom - top)

    def contains_point(element: Element) -> bool:
        left, top, right, bottom = element.node.bounds
        return left <= x < right and top <= y < bottom

    # Of two elements with equal bounds, the later one is rendered on top.
    return min(filter(contains_point, reversed(elements)), key=get_sort_key, default=None)


def format_tree(elements: Sequence[Element]) -> str:
    """Return one line per element: `label`, or `label [flag, ...]`."""
    lines = ((element.label, ", ".join(_iter_flags(element.node))) for element in elements)
    return "\n".join(f"{label} [{flags}]" if flags else label for label, flags in lines)


def parse_tree(tree: str) -> dict[str, list[str]]:
    """Return the flags of each label in `tree`, which is the output of `format_tree`."""
    lines = (line.removesuffix("]").partition(" [") for line in tree.splitlines())
    return {label: flags.split(", ") if flags else [] for label, _, flags in lines}


def _find_merged_texts(nodes: Sequence[Node]) -> dict[int, list[int]]:
    """Map each control's index to the indices of the descendant texts that form its label."""
    control_indices: list[int | None] = []
    text_indices = defaultdict(list)
    for index, node in enumerate(nodes):
        control_index = None if node.parent_index is None else control_indices[node.parent_index]
        control_indices.append(index if node.is_control else control_index)
        if (
            control_index is not None
            and node.text
            and not node.is_control
            and node.widget != "ProgressBar"
        ):
            text_indices[control_index].append(index)
    return defaultdict(list, {k: v for k, v in text_indices.items() if len(v) <= MAX_MERGED_TEXTS})


def _sanitize_label(text: str) -> str:
    """Truncate `text`, and replace the delimiters that could inject a line, flag or `#` suffix."""
    return " ".join(text.translate(str.maketrans("[]#", "() ")).split())[:MAX_LABEL_CHARS].rstrip()


def _iter_flags(node: Node) -> Iterator[str]:
    if node.widget == "ProgressBar":
        yield "progress"
    if node.is_editable:
        yield "focused field" if node.is_focused else "field"
    if node.is_checked is not None:
        yield "on" if node.is_checked else "off"
    if node.is_long_clickable:
        yield "hold"
