import csv
import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiltyard.configs.errors import InputError
from tiltyard.envs.loading import task_files
from tiltyard.envs.loading.task_files import read_task_file

ROWS = [
    {"prompt": 'Say "café", then\nstop', "answer": 5, "fraction": 0.5, "hard": True, "code": "007"},
    {"prompt": "Add\u2028 2", "answer": None, "fraction": 2.0, "hard": False, "code": "x"},
]
CSV = (
    'prompt,answer,fraction,hard,code\n"Say ""café"", then\nstop",5,0.5,TRUE,007\n'
    "Add\u2028 2,,2,false,x\n"
)
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def replace_separator(separator):
    return CSV.replace(",", separator).replace(f'"{separator} then', '", then')


@pytest.fixture
def read_rows(tmp_path):
    def write_and_read(name, content):
        path = tmp_path / name
        if isinstance(content, pa.Table):
            pq.write_table(content, path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [row.values for row in read_task_file(path, "prompt")]

    return write_and_read


VALID_FILES = {
    "clean.csv": CSV,
    "WINDOWS.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + replace_separator(";"),
    "tabs.tsv": replace_separator("\t"),
    "spaces.csv": replace_separator(", "),
    "titled.csv": "My prompts,,,,\n\n" + CSV + ",,,,\n\n",
    "trailing.csv": CSV.replace("code\n", "code,\n").replace("007", "007,").rstrip(),
    "indexed.csv": "," + CSV.replace('\n"Say', '\n0,"Say').replace("\nAdd", "\n1,Add"),
    "exponent.csv": CSV.replace("0.5", "5E-01"),
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "sparse.jsonl": JSONL.replace('"answer": null, ', "").rstrip(),
    "nan.jsonl": JSONL.replace("null", "NaN"),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "clean.parquet": pa.Table.from_pylist(ROWS),
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_common_format_variants_give_the_same_rows(read_rows, name):
    assert json.dumps(read_rows(name, VALID_FILES[name])) == json.dumps(ROWS)


@given(st.lists(st.text('ab ,;"\n\t|é', min_size=1).filter(str.strip), min_size=1, max_size=5))
def test_any_prompt_written_by_the_csv_module_round_trips(tmp_path_factory, prompts):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["prompt"], *([prompt] for prompt in prompts)])
    assert [row.values["prompt"] for row in read_task_file(path, "prompt")] == prompts


def test_a_long_cell_is_not_truncated(read_rows):
    assert read_rows("long.csv", "prompt\n" + "a" * 200_000) == [{"prompt": "a" * 200_000}]


@pytest.mark.parametrize("cell", ["0,5", "1.200", "1 200", "n/a", "007"])
def test_an_ambiguous_number_keeps_its_column_as_text_with_a_warning(read_rows, caplog, cell):
    rows = read_rows("a.csv", f"prompt;n\na;1\nb;2\nc;{cell}\n")
    assert [row["n"] for row in rows] == ["1", "2", cell]
    assert f"row 3 (line 4): '{cell}' is not a valid number" in caplog.text


def test_dates_and_decimals_in_parquet_become_text(read_rows):
    row = {"prompt": "a", "day": datetime.date(2024, 2, 1), "sum": decimal.Decimal("1.10")}
    [actual] = read_rows("a.parquet", pa.Table.from_pylist([row]))
    assert actual == {"prompt": "a", "day": "2024-02-01", "sum": "1.10"}


INVALID_FILES = {
    "comma.csv": (CSV + "\nOne, two,1,1,true,x\n", r"row 3 \(line 6\): it has 6 cells"),
    "short.csv": (CSV + "One\n", r"row 3 \(line 5\): it has 1 cells, and the header 5"),
    "quote.csv": (CSV + '"One,1,1,true,x\nTwo,1,1,true,x\n', r"row 3 \(line 5\): unexpected end"),
    "twice.csv": ("prompt,a,a\n1,2,3\n", "'a' occurs 2 times"),
    "other.csv": ("question,answer\na,b\n", "no column 'prompt'.*question"),
    "header.csv": ("prompt\n", "has no rows"),
    "empty.csv": ("", "has no rows"),
    "excel.csv": ("prompt\na\ncafé\n".encode("cp1252"), "line 3: it is not UTF-8"),
    "cut.jsonl": (JSONL + '\n{"prompt": "a', r"row 3 \(line 4\): it is not valid JSON"),
    "list.jsonl": (JSONL + "[1]", r"row 3 \(line 3\): it is \[1\]"),
    "twice.jsonl": ('{"prompt": "a", "prompt": "b"}', "row 1 .*'prompt' occurs 2 times"),
    "infinite.jsonl": (JSONL + '{"prompt": "a", "n": 1e999}', "row 3 .*column 'n'.*infinite"),
    "half.jsonl": (JSONL + '{"prompt": "\\ud83d"}', "row 3 .*unpaired surrogate"),
    "deep.jsonl": ('{"prompt": ' + "[" * 99 + "]" * 99 + "}", "row 1 .*64 levels"),
    "deeper.jsonl": (JSONL + "[" * 100_000, "row 3 .*64 levels"),
    "comma.json": ('[{"prompt": "a"},\n{"prompt" "b"}]', "not valid JSON.*line 2"),
    "other.jsonl": ('{"question": "a"}', "no column 'prompt'.*question"),
    "image.parquet": (
        pa.table({"prompt": ["a", "b"], "image": [None, b"\x89"]}),
        "row 2, column 'image': it has bytes",
    ),
    "text.parquet": (CSV, "not valid Parquet"),
    "book.xlsx": ("", "unknown format.*csv"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_an_invalid_file_or_row_is_named(read_rows, name):
    content, message = INVALID_FILES[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_rows(name, content)


def test_a_small_file_that_decompresses_past_the_limit_is_rejected(
    read_rows, tmp_path, monkeypatch
):
    monkeypatch.setattr(task_files, "MAX_BYTES", 500_000)
    with pytest.raises(InputError, match="Keep fewer rows"):
        read_rows("a.parquet", pa.table({"prompt": ["a" * 1_000_000]}))
    assert (tmp_path / "a.parquet").stat().st_size < 500_000
