"""Records as Arrow tables, for the object store and for Parquet. Schemas follow the dataclasses."""

import json
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from itertools import pairwise
from types import UnionType
from typing import Any, get_args, get_origin

import numpy as np
import pyarrow as pa

from tiltyard.records.episodes import Episode, Group, Turn
from tiltyard.records.prefix_encoding import Edge, decode_edges, encode_edges

Converter = Callable[[Any], Any]

SCALAR_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
TOKEN_IDS_TYPE = pa.list_(pa.int32())
EDGE_TYPE = pa.struct({"source": pa.int32(), "shared": pa.int32(), "rest": pa.binary()})
# The lowest level with a 2 MB window, which spans several of the longest prompts.
ZSTD_LEVEL = 3


@dataclass(frozen=True)
class _Codec:
    """Converts a value to and from Arrow. A converter is None if no conversion is needed.

    That saves a function call per token.
    """

    arrow_type: pa.DataType
    encode: Converter | None = None
    decode: Converter | None = None


def _build_codec(annotation: Any) -> _Codec:
    type_arguments = get_args(annotation)
    if isinstance(annotation, UnionType):
        return _build_codec(type_arguments[0])
    if annotation == tuple[int, ...]:
        return _Codec(TOKEN_IDS_TYPE, decode=tuple)
    if get_origin(annotation) is dict:
        return _Codec(pa.map_(pa.string(), SCALAR_TYPES[type_arguments[1]]), decode=dict)
    if get_origin(annotation) is tuple:
        item_codec = _build_codec(type_arguments[0])
        encode, decode = item_codec.encode, item_codec.decode
        return _Codec(
            pa.list_(item_codec.arrow_type),
            encode and (lambda values: [encode(value) for value in values]),
            (lambda values: tuple(map(decode, values))) if decode else tuple,
        )
    if isinstance(annotation, type) and is_dataclass(annotation):
        codecs = {field.name: _build_codec(field.type) for field in fields(annotation)}
        return _Codec(
            pa.struct({name: codec.arrow_type for name, codec in codecs.items()}),
            lambda record: {
                name: _convert_value(codec.encode, getattr(record, name))
                for name, codec in codecs.items()
            },
            lambda row: annotation(
                **{
                    name: _convert_value(codec.decode, row[name])
                    for name, codec in codecs.items()
                    if name in row
                }
            ),
        )
    return _Codec(SCALAR_TYPES[annotation])


def _convert_value(converter: Converter | None, value: Any) -> Any:
    return value if converter is None or value is None else converter(value)


CODECS = {Episode: _build_codec(Episode), Turn: _build_codec(Turn)}
SCHEMAS = {record_type: pa.schema(codec.arrow_type) for record_type, codec in CODECS.items()}
PACKED_TURN_SCHEMA = pa.schema(
    field.with_type(EDGE_TYPE) if field.name in ("messages", "prompt_ids") else field
    for field in SCHEMAS[Turn]
)


@dataclass(frozen=True)
class PackedGroup:
    """A group as compressed Arrow streams, which store each common prefix of the prompts once.

    Turns are sorted by seat, so zstd also finds text that a seat's prompts repeat after diverging.
    """

    episodes: bytes
    turns: bytes

    @classmethod
    def pack(cls, group: Group) -> "PackedGroup":
        turns = sorted(group.turns, key=lambda turn: (turn.episode_id, turn.seat, turn.seat_turn))
        episode_rows, turn_rows = _encode_rows(Episode, group.episodes), _encode_rows(Turn, turns)
        message_edges = encode_edges(
            json.dumps(row["messages"], ensure_ascii=False).encode() for row in turn_rows
        )
        token_edges = encode_edges(array("i", row["prompt_ids"]).tobytes() for row in turn_rows)
        for row, messages, prompt_ids in zip(turn_rows, message_edges, token_edges, strict=True):
            row.update(messages=messages, prompt_ids=prompt_ids)
        return cls(
            _compress_rows(episode_rows, SCHEMAS[Episode]),
            _compress_rows(turn_rows, PACKED_TURN_SCHEMA),
        )

    def to_episode_table(self) -> pa.Table:
        return _decompress_table(self.episodes)

    def to_turn_table(self) -> pa.Table:
        """Return the turns with `messages` and `prompt_ids` decoded to their full length."""
        packed = _decompress_table(self.turns)
        columns = dict(zip(packed.column_names, packed.columns, strict=True))
        columns["messages"] = [json.loads(data) for data in _decode_edge_column(packed["messages"])]
        columns["prompt_ids"] = [
            np.frombuffer(data, np.int32) for data in _decode_edge_column(packed["prompt_ids"])
        ]
        return pa.table(columns, SCHEMAS[Turn])

    def unpack(self) -> Group:
        episodes, turns = self.to_episode_table(), self.to_turn_table()
        return Group(_decode_records(Episode, episodes), _decode_records(Turn, turns))


def _encode_rows[Record: (Episode, Turn)](
    record_type: type[Record], records: Iterable[Record]
) -> list[dict[str, Any]]:
    return [_convert_value(CODECS[record_type].encode, record) for record in records]


def _decode_records[Record: (Episode, Turn)](
    record_type: type[Record], arrow_table: pa.Table
) -> tuple[Record, ...]:
    columns = [
        _decode_token_ids(column) if column.type == TOKEN_IDS_TYPE else column.to_pylist()
        for column in arrow_table.columns
    ]
    names = arrow_table.column_names
    rows = (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))
    return tuple(_convert_value(CODECS[record_type].decode, row) for row in rows)


def _decode_token_ids(column: pa.ChunkedArray) -> Iterator[tuple[int, ...]]:
    """Yield each row's token ids. Equal ids share one object, so a token takes 8 bytes, not 40."""
    for chunk in column.chunks:
        encoded = chunk.values.dictionary_encode()
        token_ids, indices = (
            encoded.dictionary.to_numpy().astype(object),
            encoded.indices.to_numpy(),
        )
        for start, end in pairwise(chunk.offsets.to_pylist()):
            yield tuple(token_ids[indices[start:end]].tolist())


def _decode_edge_column(column: pa.ChunkedArray) -> list[bytes]:
    return decode_edges(Edge(**edge) for edge in column.to_pylist())


def _compress_rows(rows: list[dict[str, Any]], schema: pa.Schema) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, schema) as writer:
        writer.write_table(pa.Table.from_struct_array(pa.array(rows, pa.struct(schema))))
    data: bytes = pa.Codec("zstd", ZSTD_LEVEL).compress(sink.getvalue(), asbytes=True)
    return data


def _decompress_table(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(pa.CompressedInputStream(pa.BufferReader(data), "zstd")).read_all()
