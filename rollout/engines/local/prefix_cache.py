"""Maps token prefixes to slots of the local engine's KV cache."""

from collections.abc import MutableSequence, Sequence

import numpy as np

NO_ROOT = 0


class PrefixCache:
    """A trie for each adapter, with a negative root id, over a fixed number of slots.

    A path is a list of slots from a root. `extend` pins slots and `release` unpins them. Pinned
    slots are never evicted.
    """

    def __init__(self, capacity: int) -> None:
        self._children: dict[tuple[int, int], int] = {}
        self._edges: dict[int, tuple[int, int]] = {}
        self._roots = np.full(capacity, NO_ROOT)
        self._depths = np.zeros(capacity, dtype=np.int64)
        self._pin_counts = np.zeros(capacity, dtype=np.int64)
        self._release_times = np.zeros(capacity, dtype=np.int64)
        self._clock = 0
        # Low slots are used first, so that a small workload never touches most of the memory.
        self._free_slots = list(reversed(range(capacity)))
        self.unpinned_count = capacity

    def __len__(self) -> int:
        return len(self._edges)

    @property
    def pinned_fraction(self) -> float:
        return 1 - self.unpinned_count / len(self._roots)

    def count_required_slots(self, root: int, tokens: Sequence[int]) -> int:
        """Return by how much pinning `tokens` would reduce `unpinned_count`."""
        path = self._match_prefix(root, tokens)
        return len(tokens) - int(np.count_nonzero(self._pin_counts[path]))

    def extend(self, root: int, path: MutableSequence[int], tokens: Sequence[int]) -> int:
        """Append and pin slots for `tokens`. Return how many at the end of `path` are new."""
        cached_slots = self._match_prefix(path[-1] if path else root, tokens)
        self.unpinned_count -= len(cached_slots) - int(
            np.count_nonzero(self._pin_counts[cached_slots])
        )
        self._pin_counts[cached_slots] += 1
        path.extend(cached_slots)
        for token in tokens[len(cached_slots) :]:
            if not self._free_slots:
                self._evict_oldest()
            slot, edge = self._free_slots.pop(), (path[-1] if path else root, token)
            self._children[edge], self._edges[slot] = slot, edge
            self._roots[slot], self._depths[slot], self._pin_counts[slot] = root, len(path), 1
            self.unpinned_count -= 1
            path.append(slot)
        return len(tokens) - len(cached_slots)

    def release(self, path: Sequence[int]) -> None:
        self._clock += 1
        self._pin_counts[path] -= 1
        self._release_times[path] = self._clock
        self.unpinned_count += len(path) - int(np.count_nonzero(self._pin_counts[path]))

    def evict_root(self, root: int) -> None:
        """Free all unpinned slots in the trie of `root`."""
        self._remove_slots(np.flatnonzero((self._roots == root) & (self._pin_counts == 0)).tolist())

    def _match_prefix(self, slot: int, tokens: Sequence[int]) -> list[int]:
        """Return the slots of the longest cached prefix of `tokens` after `slot`."""
        path = []
        for token in tokens:
            if (slot, token) not in self._children:
                break
            slot = self._children[slot, token]
            path.append(slot)
        return path

    def _evict_oldest(self) -> None:
        # A parent is released no earlier than its children, so it is evicted after them.
        unpinned_slots = np.flatnonzero(self._pin_counts == 0)
        oldest_first = unpinned_slots[
            np.lexsort((-self._depths[unpinned_slots], self._release_times[unpinned_slots]))
        ]
        self._remove_slots(oldest_first[: 1 + len(self._roots) // 16].tolist())

    def _remove_slots(self, slots: list[int]) -> None:
        for slot in slots:
            del self._children[self._edges.pop(slot)]
        self._roots[slots] = NO_ROOT
        self._free_slots += reversed(slots)
