"""`choices` as a grammar of token ids, so that one request samples at every choice point."""

from dataclasses import dataclass
from functools import lru_cache

from tiltyard.models.tokenization.choice_trie import ChoiceIds, TrieNode, build_choice_trie

# With fewer, one request per choice point is cheap, and the episodes of a group can share it.
MIN_CHOICE_POINT_COUNT = 3
# Far below llguidance's limits on a grammar's size.
MAX_CHOICE_COUNT = 256


@dataclass(frozen=True)
class ChoiceGrammar:
    prefix_ids: tuple[int, ...]
    """The common prefix of all choices, which is appended to the prompt."""
    source: str
    token_count: int
    """The number of tokens after `prefix_ids` that determine the choice."""


@lru_cache(maxsize=256)
def build_choice_grammar(choice_ids: ChoiceIds) -> ChoiceGrammar | None:
    """Return the grammar, or None if one request per choice point is cheaper.

    That is the case if there are few choice points, or many forced tokens between them.
    """
    trie = build_choice_trie(choice_ids)
    positions_by_choice = [
        [position for position, _ in trie.iter_choice_points(ids)] for ids in choice_ids
    ]
    choice_point_count = max(map(len, positions_by_choice))
    if choice_point_count < MIN_CHOICE_POINT_COUNT or len(choice_ids) > MAX_CHOICE_COUNT:
        return None
    start = positions_by_choice[0][0]
    token_count = max(positions[-1] for positions in positions_by_choice) + 1 - start
    if token_count > 2 * choice_point_count:
        return None
    rules: list[str] = []

    def add_rule(node: TrieNode, remaining_count: int) -> str:
        """Add the rules for `remaining_count` tokens from `node`, and return a reference."""
        if not (remaining_count and node.children):
            return ""
        alternatives = (
            f"<[{token}]>{add_rule(child, remaining_count - 1)}"
            for token, child in node.children.items()
        )
        body, name = " | ".join(alternatives), f"fork{len(rules)}"
        rules.append(f"{name}: {body}")
        return f" {name}"

    _, first_node = next(trie.iter_choice_points(choice_ids[0]))
    source = "\n".join([f"start:{add_rule(first_node, token_count)}", *rules])
    return ChoiceGrammar(choice_ids[0][:start], source, token_count)
