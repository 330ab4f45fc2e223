import re
from typing import Any


def correct(completions: list[Any], answer: list[int], **kwargs: Any) -> list[float]:
    """Return 1 for each completion whose last number equals its `answer`, and otherwise 0."""
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [
        float(matches[-1:] == [str(expected)])
        for matches, expected in zip(numbers, answer, strict=True)
    ]


def brief(completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
    return [-len(ids) / 16 for ids in completion_ids]
