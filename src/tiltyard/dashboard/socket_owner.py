"""Finds the account that owns a TCP socket on this machine, in Linux's socket tables."""

import contextlib
import socket
import struct
from pathlib import Path

# The kernel may skip a row if other sockets open or close while a table is read.
READ_ATTEMPT_COUNT = 2

SocketAddress = tuple[str, int] | tuple[str, int, int, int]


def find_socket_owner(local_address: SocketAddress, remote_address: SocketAddress) -> int | None:
    """Return the user id of the open socket with these addresses, or None if none is listed."""
    for table_name in ("tcp", "tcp6") * READ_ATTEMPT_COUNT:
        # The table may be missing, and `tcp` has no encoding for an IPv6 address.
        with contextlib.suppress(OSError), Path("/proc/net", table_name).open() as rows:
            addresses = [_encode_address(a, table_name) for a in (local_address, remote_address)]
            for columns in map(str.split, rows):
                # A socket that its process has closed has inode 0, and may be listed as root's.
                if columns[1:3] == addresses and int(columns[9]):
                    return int(columns[7])
    return None


def _encode_address(address: SocketAddress, table_name: str) -> str:
    """Return `address` as a table lists it: hexadecimal 32-bit words in native byte order."""
    host, port = address[:2]
    if table_name == "tcp":
        packed_host = socket.inet_pton(socket.AF_INET, host)
    else:
        packed_host = socket.inet_pton(socket.AF_INET6, host if ":" in host else f"::ffff:{host}")
    words = "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", packed_host))
    return f"{words}:{port:04X}"
