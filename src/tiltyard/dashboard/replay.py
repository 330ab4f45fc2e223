"""Loads an episode, in full or as one seat observed it, and the episodes related to it."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence

from tiltyard.analysis.log_reader import Row
from tiltyard.analysis.run_reader import RecordFile, RunReader
from tiltyard.configs.errors import InputError
from tiltyard.dashboard.file_index import index_files
from tiltyard.dashboard.tokens import decode_prompt, decode_reply_tokens
from tiltyard.records.episodes import TRUNK

# The allowlist of turn columns in a seat's view. Other columns never leave the server.
SEAT_VIEW_COLUMNS = (
    "seat",
    "seat_turn",
    "asked",
    "reply",
    "reasoning",
    "tool_calls",
    "cut_off",
    "odds",
)
MAX_QUESTION_LENGTH = 240
MAX_PREVIEW_LENGTH = 280
EVALUATION_ID_PATTERN = re.compile(r"^eval-\d+-")

QUESTION_COLUMN = f"right(messages[-1].content, {MAX_QUESTION_LENGTH + 1}) AS asked"
FULL_TURN_COLUMNS = f"""
    seat_turn, player, version, reply, reasoning, tool_calls, cut_off, rewards, advantage,
    {QUESTION_COLUMN},
    CASE WHEN choices IS NOT NULL THEN exp(list_sum(logprobs[answer_start + 1:])) END AS odds
"""
PREVIEW_COLUMNS = f"""
    left(concat_ws(' ', nullif(reply, ''), tool_calls), {MAX_PREVIEW_LENGTH}) AS reply,
    advantage, list_sum(list_transform(rewards, lambda r: r.value)) AS reward, {QUESTION_COLUMN}
"""
PROMPT_COLUMNS = """
    seat_turn, player, messages, choices, pattern, schema, tools, temperature, prompt_ids,
    reply_ids, logprobs, reasoning_end, answer_start
"""
RELATED_EPISODE_COLUMNS = """
    episode_id, seats, returns, scores, status, truncated, parent_episode_id, branch_turn, group_id
"""


def load_episode(run: RunReader, step: int, episode_id: str, seat: str | None) -> Row:
    """Return the episode with its timeline. With `seat`, return only what that seat observed."""
    record, record_file = _find_episode(run, step, episode_id, seat)
    turns = [
        row | {"tool_calls": _format_tool_calls(row["tool_calls"])}
        for row in _load_turns_with_inherited(run, record_file, record, FULL_TURN_COLUMNS)
    ]
    common_fields = {
        "episode_id": episode_id,
        "step": step,
        "game": record["game"],
        # The order in which a game seats its players could give their roles away.
        "names": sorted(seat_record["seat"] for seat_record in record["seats"]),
        "has_turns": bool(turns),
    }
    if seat is not None:
        return common_fields | {
            "timeline": filter_visible_items(seat, build_timeline(record["events"], turns))
        }
    record_fields = {key: value for key, value in record.items() if key != "events"}
    # As text, since a browser rounds integers past 2**53.
    text_fields = {
        "seed": str(record["seed"]),
        "task": record["task"] and _format_json(json.loads(record["task"]), indent=2),
        "calls": [
            call | {"result": _format_json(json.loads(call["result"]), indent=2)}
            for call in record["calls"]
        ],
    }
    return (
        record_fields
        | common_fields
        | text_fields
        | {"timeline": build_timeline(record["events"], turns)}
    )


def build_timeline(events: Sequence[Row], turns: Sequence[Row]) -> list[Row]:
    """Merge `events` and `turns` in order. An event's `turn` is the index of the next request."""
    items = [{"kind": "event", **event} for event in events]
    items += [{"kind": "turn", **turn} for turn in turns]
    return sorted(items, key=lambda item: (item["turn"], item["kind"] == "turn"))


def filter_visible_items(seat: str, items: Sequence[Row]) -> list[Row]:
    """Return the `items` that `seat` observed.

    Turn indexes would reveal the other seats' requests, and audiences their names, so both are
    removed.
    """
    visible_items = []
    for item in items:
        if item["kind"] == "turn" and item["seat"] == seat:
            visible_items.append({key: item[key] for key in ("kind", *SEAT_VIEW_COLUMNS)})
        elif item["kind"] == "event" and (item["to"] is None or seat in item["to"]):
            audience = None if item["to"] is None else [seat]
            visible_items.append({"kind": "event", "text": item["text"], "to": audience})
    return visible_items


def load_turn(run: RunReader, step: int, episode_id: str, seat: str, seat_turn: int) -> Row:
    """Return one turn's prompt and reply tokens, which hold nothing that `seat` did not observe."""
    record, record_file = _find_episode(run, step, episode_id, seat)
    for row in _load_turns_with_inherited(
        run, record_file, record, PROMPT_COLUMNS, seat, seat_turn
    ):
        visible_columns = ("messages", "choices", "pattern", "schema", "tools", "temperature")
        return {key: row[key] for key in visible_columns} | {
            "prompt_tokens": len(row["prompt_ids"]),
            "prompt": decode_prompt(run, row),
            "tokens": decode_reply_tokens(run, row),
        }
    raise InputError(f"{seat} has no recorded turn {seat_turn} in {episode_id}.")


def load_group(run: RunReader, step: int, episode_id: str) -> Row:
    """Return the episodes whose returns were compared with that of `episode_id`."""
    record, record_file = _find_episode(run, step, episode_id)
    sql = f"""
        SELECT {RELATED_EPISODE_COLUMNS} FROM episodes
        WHERE group_id = $group AND parent_episode_id IS NOT DISTINCT FROM $parent
    """
    parameters = {"group": record["group_id"], "parent": record["parent_episode_id"]}
    return _attach_turns(run, record_file, run.query(sql, parameters, record_files=[record_file]))


def load_branch_tree(run: RunReader, step: int, episode_id: str) -> Row:
    """Return the trunks that share a group spec with `episode_id`, and their branches."""
    record, record_file = _find_episode(run, step, episode_id)
    if not record["parent_episode_id"] and record["status"] != TRUNK:
        raise InputError(f"{episode_id} was played without branching, so it has no branches.")
    sql = f"""
        WITH trunks AS (
            SELECT episode_id FROM episodes
            WHERE parent_episode_id IS NULL
                AND group_id = (SELECT any_value(group_id) FROM episodes WHERE episode_id = $trunk)
        )
        SELECT {RELATED_EPISODE_COLUMNS} FROM episodes
        WHERE coalesce(parent_episode_id, episode_id) IN (FROM trunks)
    """
    trunk_id = record["parent_episode_id"] or episode_id
    return _attach_turns(
        run, record_file, run.query(sql, {"trunk": trunk_id}, record_files=[record_file])
    )


def list_evaluation_repeats(run: RunReader, episode_id: str) -> list[Row]:
    """Return the step and id of the episode with the seed of `episode_id` in each evaluation."""
    if not EVALUATION_ID_PATTERN.match(episode_id):
        raise InputError("Only evaluations play a seed again. Pick an episode of the eval split.")
    steps = sorted(
        set().union(*(file_index.evaluated_steps for file_index in index_files(run).values()))
    )
    return [
        {"step": step, "id": EVALUATION_ID_PATTERN.sub(f"eval-{step:06d}-", episode_id)}
        for step in steps
    ]


def _find_episode(
    run: RunReader, step: int, episode_id: str, seat: str | None = None
) -> tuple[Row, RecordFile]:
    record_files = run.get_record_files(step, step)
    sql = "FROM episodes WHERE step = ? AND episode_id = ?"
    for record in run.query(sql, [step, episode_id], record_files=record_files):
        if seat is not None and seat not in (
            seat_record["seat"] for seat_record in record["seats"]
        ):
            raise InputError(f"{episode_id} has no seat {seat!r}.")
        del record["file_row_number"]
        return record, record_files[record.pop("file_index")]
    raise InputError(
        f"Step {step} has no episode {episode_id!r}. A live run writes its episodes once a minute, "
        "and a resume deletes those after its checkpoint."
    )


def _load_turns_with_inherited(
    run: RunReader,
    record_file: RecordFile,
    record: Row,
    columns: str,
    seat: str | None = None,
    seat_turn: int | None = None,
) -> list[Row]:
    """Return the turns of `record`. Those before a branch turn are stored with the trunk."""
    episode_id, trunk_id = record["episode_id"], record["parent_episode_id"]
    rows = _query_turns(
        run, record_file, [episode_id, trunk_id or episode_id], columns, seat, seat_turn
    )
    return [
        row | {"inherited": row["episode_id"] != episode_id}
        for row in rows
        if row["episode_id"] == episode_id or row["turn"] < record["branch_turn"]
    ]


def _attach_turns(run: RunReader, record_file: RecordFile, episodes: list[Row]) -> Row:
    turns_by_episode = defaultdict(list)
    for row in _query_turns(
        run, record_file, [episode["episode_id"] for episode in episodes], PREVIEW_COLUMNS
    ):
        turns_by_episode[row.pop("episode_id")].append(row)
    episodes = sorted(episodes, key=lambda episode: episode["episode_id"])
    return {
        "episodes": [
            episode | {"turns": turns_by_episode[episode["episode_id"]]} for episode in episodes
        ]
    }


def _query_turns(
    run: RunReader,
    record_file: RecordFile,
    episode_ids: Sequence[str],
    columns: str,
    seat: str | None = None,
    seat_turn: int | None = None,
) -> list[Row]:
    # The range lets Parquet's statistics rule out most of the file.
    sql = f"""
        SELECT episode_id, turn, seat, role, {columns} FROM turns
        WHERE episode_id BETWEEN ? AND ? AND list_contains(?, episode_id)
        {"" if seat is None else "AND seat = ? AND seat_turn = ?"} ORDER BY turn
    """
    parameters = [
        min(episode_ids),
        max(episode_ids),
        episode_ids,
        *(() if seat is None else (seat, seat_turn)),
    ]
    rows = run.query(sql, parameters, record_files=[record_file])
    return [row | {"asked": _extract_question(row.get("asked") or "")} for row in rows]


def _format_tool_calls(tool_calls: str | None) -> list[str]:
    calls = json.loads(tool_calls or "[]")
    return [
        _escape_surrogates(f"{call['name']}({_format_json(call['arguments'])})") for call in calls
    ]


def _format_json(value: object, indent: int | None = None) -> str:
    return _escape_surrogates(json.dumps(value, ensure_ascii=False, indent=indent))


def _escape_surrogates(text: str) -> str:
    """Escape lone surrogates, which JSON can represent and a UTF-8 response cannot."""
    return text.encode(errors="backslashreplace").decode()


def _extract_question(prompt_tail: str) -> str:
    """Return the last paragraph of `prompt_tail`, which is where games put the question."""
    earlier_text, _, paragraph = prompt_tail.rstrip().rpartition("\n\n")
    if not earlier_text and len(prompt_tail) > MAX_QUESTION_LENGTH:
        return "… " + (paragraph.partition("\n")[2] or paragraph)
    return "… " * bool(earlier_text) + paragraph
