"""Reads the wandb client's files: protobuf records, framed as in LevelDB's log."""

import json
import struct
from dataclasses import dataclass

from wandb.proto.wandb_internal_pb2 import Record

BLOCK_BYTES, HEADER_BYTES = 32768, 7
FULL, LAST = 1, 4


@dataclass
class Session:
    """The records that one `wandb.init` wrote."""

    directory: object
    records: list

    def get_records(self, kind):
        return [getattr(record, kind) for record in self.records if record.HasField(kind)]

    @property
    def run(self):
        return self.get_records("run")[0]

    @property
    def rows(self):
        return [_parse_values(history.item) for history in self.get_records("history")]

    @property
    def config(self):
        return _parse_values(self.run.config.update)

    def read_tables(self):
        paths = (
            self.directory / "files" / row["samples.path"]
            for row in self.rows
            if "samples.path" in row
        )
        tables = (json.loads(path.read_bytes()) for path in paths)
        return [
            [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
            for table in tables
        ]


def read_sessions(run_dir):
    sessions = [
        Session(path.parent, list(_read_records(path)))
        for path in run_dir.glob("wandb/*run-*/*.wandb")
    ]
    return sorted(sessions, key=lambda session: session.run.start_time.ToNanoseconds())


def _parse_values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _read_records(path):
    data, offset, payload = path.read_bytes(), HEADER_BYTES, b""
    while offset + HEADER_BYTES <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        payload += data[offset + HEADER_BYTES : offset + HEADER_BYTES + length]
        offset += HEADER_BYTES + length
        offset += -offset % BLOCK_BYTES if -offset % BLOCK_BYTES < HEADER_BYTES else 0
        if kind in (FULL, LAST):
            yield Record.FromString(payload)
            payload = b""
