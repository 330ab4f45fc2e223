"""Packs sequences into prefix trees, so that each distinct token is computed once."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tiltyard.records.prefix_encoding import count_common_prefix

IntArray = NDArray[np.int64]
# A sequence's index, its token ids, and the length of its common prefix with the previous entry.
_Entry = tuple[int, IntArray, int]


@dataclass(frozen=True)
class PrefixTree:
    """A forest in depth-first order. Node `i` attends to node `j` if `j <= i < subtree_ends[j]`."""

    token_ids: IntArray  # [nodes]
    depths: IntArray  # [nodes]
    subtree_ends: IntArray  # [nodes]
    paths: dict[int, IntArray]
    """Maps the index of each sequence in this tree to the nodes of its tokens."""

    def __len__(self) -> int:
        return len(self.token_ids)

    def pad(self, node_count: int) -> "PrefixTree":
        """Return the tree with `node_count` more roots, each of which attends only to itself."""
        token_ids, depths = (np.pad(x, (0, node_count)) for x in (self.token_ids, self.depths))
        subtree_ends = np.concatenate([self.subtree_ends, len(self) + 1 + np.arange(node_count)])
        return PrefixTree(token_ids, depths, subtree_ends, self.paths)


def pack_sequences(sequences: Sequence[tuple[int, ...]], max_node_count: int) -> list[PrefixTree]:
    """Return trees of at most `max_node_count` nodes, with each of `sequences` in exactly one.

    A sequence that is longer than `max_node_count` shares its tree only with its own prefixes.
    """
    return [
        _build_tree(entries, node_count)
        for entries, node_count in _split_entries(_sort_sequences(sequences), max_node_count)
    ]


def count_nodes(
    sequences: Sequence[tuple[int, ...]], max_node_counts: Sequence[int]
) -> list[list[int]]:
    """Return, for each of `max_node_counts`, the sizes of the trees of `pack_sequences`."""
    entries = list(_sort_sequences(sequences))
    return [[size for _, size in _split_entries(entries, limit)] for limit in max_node_counts]


def partition_sequences(
    sequences: Sequence[tuple[int, ...]], max_node_count: int, partition_count: int
) -> list[list[int]]:
    """Return `partition_count` lists of indices that minimize the largest partition's node count.

    Partitions are contiguous in sorted order, so a boundary duplicates only one path's ancestors.
    """
    trees = _split_entries(_sort_sequences(sequences), max_node_count)
    sizes = [(index, len(ids), shared) for entries, _ in trees for index, ids, shared in entries]

    def fill_partitions(capacity: int) -> list[list[int]]:
        partitions: list[list[int]] = [[]]
        node_count = 0
        for index, length, shared_length in sizes:
            node_count += length - shared_length
            if node_count > capacity:
                partitions.append([])
                node_count = length
            partitions[-1].append(index)
        return partitions

    lengths = [length for _, length, _ in sizes]
    capacities = range(max(lengths, default=0), sum(lengths) + 1)
    partitions = fill_partitions(
        capacities[
            bisect_left(capacities, True, key=lambda n: len(fill_partitions(n)) <= partition_count)
        ]
    )
    return partitions + [[] for _ in range(partition_count - len(partitions))]


def _sort_sequences(sequences: Sequence[tuple[int, ...]]) -> Iterator[_Entry]:
    # In sorted order, the previous sequence has the longest common prefix of all earlier ones.
    previous_ids = None
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        ids = np.array(sequences[index], dtype=np.int64)
        yield index, ids, 0 if previous_ids is None else count_common_prefix(previous_ids, ids)
        previous_ids = ids


def _split_entries(
    sorted_entries: Iterable[_Entry], max_node_count: int
) -> Iterator[tuple[list[_Entry], int]]:
    """Yield the entries and the node count of each tree."""
    entries: list[_Entry] = []
    node_count = 0
    for index, token_ids, shared_length in sorted_entries:
        new_count = len(token_ids) - shared_length
        # Extending a single path may exceed `max_node_count`: the longer sequence must run anyway.
        if (
            entries
            and new_count
            and node_count + new_count > max_node_count
            and shared_length < node_count
        ):
            yield entries, node_count
            entries, node_count, shared_length = [], 0, 0
        entries.append((index, token_ids, shared_length))
        node_count += len(token_ids) - shared_length
    if entries:
        yield entries, node_count


def _build_tree(entries: list[_Entry], node_count: int) -> PrefixTree:
    token_ids, depths, subtree_ends = (np.empty(node_count, dtype=np.int64) for _ in range(3))
    paths: dict[int, IntArray] = {}
    path, next_node = np.arange(0), 0
    for index, sequence, shared_length in entries:
        new_nodes = np.arange(next_node, next_node + len(sequence) - shared_length)
        token_ids[new_nodes], depths[new_nodes] = (
            sequence[shared_length:],
            np.arange(shared_length, len(sequence)),
        )
        next_node += len(new_nodes)
        paths[index] = path = np.concatenate([path[:shared_length], new_nodes])
        subtree_ends[path] = next_node
    return PrefixTree(token_ids, depths, subtree_ends, paths)
