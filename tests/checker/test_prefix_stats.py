import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiltyard.checker import prefix_stats
from tiltyard.checker.prefix_stats import (
    PromptSet,
    count_tree_nodes,
    format_sharing_ratios,
    render_prompt,
)
from tiltyard.envs.request_types import Request, parse_prompt
from tiltyard.learner.prefix_tree import pack_sequences


def make_request(prompt, **fields):
    return Request("a", "a", 0, parse_prompt(prompt), **fields)


def make_prompt_set(*episodes):
    """Each of `episodes` is a list of prompts."""
    prompt_set = PromptSet()
    for prompts in episodes:
        prompt_set.add_episode(make_request(prompt) for prompt in prompts)
    return prompt_set


@pytest.mark.parametrize(
    ("texts", "node_count"),
    [
        ([], 0),
        (["abc", "abc"], 3),
        (["abcd", "ab", ""], 4),
        (["abc", "xbc", "abd"], 7),
        (["é好", "è好", "é妈"], 5),
    ],
)
def test_a_tree_stores_each_distinct_prefix_once(texts, node_count):
    assert count_tree_nodes(texts) == node_count


@given(st.lists(st.text("ab好\n", max_size=8), max_size=12))
def test_the_node_count_equals_that_of_the_learners_tree(prompts):
    texts = make_prompt_set(prompts).prompts
    trees = pack_sequences([tuple(map(ord, text)) for text in texts], max_node_count=10**6)
    assert count_tree_nodes(texts) == sum(map(len, trees))


def test_tools_roles_and_calls_are_rendered():
    call = {"function": {"name": "f", "arguments": "{}"}}
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}]
    assert render_prompt(make_request(messages, tools=({"name": "f"},))) == (
        """[{"name": "f"}]\n<user>\nGo\n<assistant>\n\n{'name': 'f', 'arguments': '{}'}\n"""
    )


def test_the_ratios_divide_the_flat_prompts_by_their_trees():
    # Four prompts of 10 characters. Each episode's tree has 10 + 2, and their union 7 + 5 + 5.
    assert format_sharing_ratios(make_prompt_set(["ax", "ay"], ["bx", "by"])) == [
        "A prefix tree holds 1.7 times fewer characters than the prompts within an episode, and "
        "2.4 times fewer across 2 episodes (4 asks)."
    ]


def test_a_game_without_requests_has_no_ratios():
    assert format_sharing_ratios(make_prompt_set([], [])) == []


def test_the_prompt_set_stops_at_its_limit_even_inside_an_episode(monkeypatch):
    monkeypatch.setattr(prefix_stats, "MAX_CHARACTER_COUNT", 25)
    prompt_set = make_prompt_set(["aa", "bb"], ["cc", "dd"], ["ee"])
    assert ([len(episode) for episode in prompt_set.episodes], prompt_set.character_count) == (
        [2, 1],
        30,
    )
