"""TFRecord's framing and `tf.train.Example`, without TensorFlow."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from io import BufferedIOBase
from typing import Any

from tiltyard.envs.games.android.protos import Example

# A published record is an episode with its screenshots: a few megabytes.
MAX_RECORD_BYTES = 2**30


def frame_record(record: bytes) -> bytes:
    length = struct.pack("<Q", len(record))
    return length + _compute_checksum(length) + record + _compute_checksum(record)


def read_records(file: BufferedIOBase) -> Iterator[bytes]:
    """Yield each record, verifying only its length's CRC: gzip checks the data much faster."""
    while header := file.read(12):
        if header[8:] != _compute_checksum(header[:8]):
            raise ValueError("it has no TFRecord header")
        [length] = struct.unpack("<Q", header[:8])
        if length > MAX_RECORD_BYTES:
            raise ValueError("it is over 1 GiB")
        record = file.read(length)
        if len(file.read(4)) < 4:
            raise ValueError("it is truncated")
        yield record


def serialize_example(features: Mapping[str, Sequence[bytes] | Sequence[int]]) -> bytes:
    example = Example()
    for name, values in features.items():
        feature = example.features.feature.add(key=name).value
        is_bytes = all(isinstance(value, bytes) for value in values)
        (feature.bytes_list if is_bytes else feature.int64_list).value.extend(values)
    return bytes(example.SerializeToString())


def parse_example(record: bytes) -> dict[str, Sequence[Any]]:
    """Return the bytes or integers of each feature, by name. The data set has no floats."""
    entries = Example.FromString(record).features.feature
    return {
        entry.key: entry.value.bytes_list.value or entry.value.int64_list.value for entry in entries
    }


def _compute_checksum(data: bytes) -> bytes:
    """Return the masked CRC-32C of `data`."""
    crc, crc_table = 0xFFFFFFFF, _build_crc_table()
    for byte in data:
        crc = crc_table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@cache
def _build_crc_table() -> list[int]:
    crc_table = list(range(256))
    for _ in range(8):
        crc_table = [(crc >> 1) ^ (0x82F63B78 * (crc & 1)) for crc in crc_table]
    return crc_table
