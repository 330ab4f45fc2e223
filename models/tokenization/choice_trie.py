"""`choices` as a trie of token ids, from which both sampler and learner derive their masks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

# The token ids of each choice, including its end token.
ChoiceIds = tuple[tuple[int, ...], ...]


@dataclass
class TrieNode:
    choice_indices: list[int] = field(default_factory=list)
    """The indices of the choices whose token ids pass through this node."""
    children: dict[int, "TrieNode"] = field(default_factory=dict)

    @property
    def uniform_probabilities(self) -> list[float]:
        """The probability of each child's token, if all choices are equally likely."""
        return [
            len(child.choice_indices) / len(self.choice_indices) for child in self.children.values()
        ]

    def iter_choice_points(self, reply_ids: Sequence[int]) -> Iterator[tuple[int, "TrieNode"]]:
        """Yield each position in `reply_ids` that allows several tokens, with its node."""
        node = self
        for position, token in enumerate(reply_ids):
            if len(node.children) > 1:
                yield position, node
            node = node.children[token]


@lru_cache(maxsize=256)
def build_choice_trie(choice_ids: ChoiceIds) -> TrieNode:
    """Return the root. Each choice ends with the end token, so none is a prefix of another."""
    root = TrieNode(list(range(len(choice_ids))))
    for index, ids in enumerate(choice_ids):
        node = root
        for token in ids:
            node = node.children.setdefault(token, TrieNode())
            node.choice_indices.append(index)
    return root
