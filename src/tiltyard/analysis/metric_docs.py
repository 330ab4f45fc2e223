"""The description of each metric, parsed from the reference page that ships in the wheel."""

import functools
import re
from pathlib import Path

REFERENCE_PATH = Path(__file__).with_name("assets") / "metrics.md"
TABLE_ROW_PATTERN = re.compile(r"^\| (`.*?) \| (.*) \|$", re.MULTILINE)
LINK_PATTERN = re.compile(r"\[(.*?)\]\(.*?\)")


@functools.lru_cache(maxsize=1024)
def explain_metric(key: str) -> str:
    """Return the plain-text description of a `key` of either log, or "" if it has none."""
    return next(
        (description for pattern, description in _load_descriptions() if pattern.fullmatch(key)), ""
    )


@functools.cache
def _load_descriptions() -> list[tuple[re.Pattern[str], str]]:
    return [
        (
            re.compile(re.sub(r"<\w+>", ".+", name)),
            LINK_PATTERN.sub(r"\1", description).replace("`", ""),
        )
        for names, description in TABLE_ROW_PATTERN.findall(REFERENCE_PATH.read_text("utf-8"))
        for name in re.findall(r"`(.+?)`", names)
    ]
