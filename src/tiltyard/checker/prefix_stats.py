"""Measures how much of a game's prompts a prefix tree shares."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from tiltyard.envs.request_types import Request, to_json

MAX_CHARACTER_COUNT = 4_000_000


@dataclass
class PromptSet:
    """The rendered prompts of the first requests, until they reach `MAX_CHARACTER_COUNT`."""

    episodes: list[list[str]] = field(default_factory=list)
    character_count: int = 0

    def add_episode(self, requests: Iterable[Request]) -> None:
        prompts = []
        for request in requests:
            if self.character_count >= MAX_CHARACTER_COUNT:
                break
            prompts.append(render_prompt(request))
            self.character_count += len(prompts[-1])
        if prompts:
            self.episodes.append(prompts)

    @property
    def prompts(self) -> list[str]:
        return [prompt for episode in self.episodes for prompt in episode]


def render_prompt(request: Request) -> str:
    """Approximate a chat template. As in most templates, the tools come first."""
    lines = [to_json(request.tools)] if request.tools else []
    for message in request.messages:
        lines += [f"<{message['role']}>", message["content"]]
        lines += [repr(call["function"]) for call in message.get("tool_calls") or ()]
    return "\n".join(lines) + "\n"


def count_tree_nodes(texts: Iterable[str]) -> int:
    """Return the number of characters in the prefix tree of `texts`."""
    # In sorted order, no earlier text shares a longer prefix with `text` than `previous` does.
    return sum(
        len(text) - _get_common_prefix_length(previous, text)
        for previous, text in pairwise(["", *sorted(texts)])
    )


def format_sharing_ratios(prompt_set: PromptSet) -> list[str]:
    """Return a line with the ratios within and across episodes, or no line without prompts."""
    if not (prompts := prompt_set.prompts):
        return []
    within_ratio = prompt_set.character_count / sum(map(count_tree_nodes, prompt_set.episodes))
    across_ratio = prompt_set.character_count / count_tree_nodes(prompts)
    return [
        f"A prefix tree holds {within_ratio:,.1f} times fewer characters than the prompts within "
        f"an episode, and {across_ratio:,.1f} times fewer across {len(prompt_set.episodes):,} "
        f"episodes ({len(prompts):,} asks)."
    ]


def _get_common_prefix_length(first: str, second: str) -> int:
    indices = range(min(len(first), len(second)))
    return bisect_left(indices, True, key=lambda index: not second.startswith(first[: index + 1]))
