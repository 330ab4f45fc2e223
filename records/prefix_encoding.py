"""Encodes byte strings as the edges of their prefix tree, which stores each common prefix once."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Edge(NamedTuple):
    """Encodes the first `shared` bytes of the string at index `source`, followed by `rest`."""

    source: int
    shared: int
    rest: bytes


def encode_edges(strings: Iterable[bytes]) -> list[Edge]:
    """Return one edge per string. In total, `rest` has one byte per node of the prefix tree."""
    edges: list[Edge] = []
    sorted_strings: list[tuple[bytes, int]] = []
    for index, string in enumerate(strings):
        # The longest common prefix is with one of the two neighbors in sorted order.
        position = bisect_left(sorted_strings, (string, index))
        neighbors = sorted_strings[max(position - 1, 0) : position + 1]
        prefix_length, source_index = max(
            ((_count_common_bytes(string, other), other_index) for other, other_index in neighbors),
            default=(0, 0),
        )
        edges.append(Edge(source_index, prefix_length, string[prefix_length:]))
        sorted_strings.insert(position, (string, index))
    return edges


def decode_edges(edges: Iterable[Edge]) -> list[bytes]:
    strings: list[bytes] = []
    for source_index, prefix_length, suffix in edges:
        strings.append(strings[source_index][:prefix_length] + suffix if prefix_length else suffix)
    return strings


def count_common_prefix(first: NDArray[Any], second: NDArray[Any]) -> int:
    """Return the length of the longest common prefix of `first` and `second`."""
    length = min(len(first), len(second))
    mismatches = first[:length] != second[:length]
    return int(mismatches.argmax()) if mismatches.any() else length


def _count_common_bytes(first: bytes, second: bytes) -> int:
    if first.startswith(second):
        return len(second)
    return count_common_prefix(np.frombuffer(first, np.uint8), np.frombuffer(second, np.uint8))
