"""What the disk tier needs of a store, and the format of an entry: MAGIC, its key, a checksum, and its payload."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

MAGIC = b"radixlm KV pages, version 1\n".ljust(32, b"\0")
HEADER_BYTES = len(MAGIC) + 32 + 16


class PageStore(Protocol):
    """Bytes by key, which may be evicted at any time. Any thread may call it, but only one writes.

    Every method may raise `OSError`. `used_ns` orders eviction, unless the store keeps its own order.
    """

    location: str  # for messages
    num_bytes: int  # that it held a moment ago
    max_bytes: int

    def __contains__(self, key: bytes) -> bool: ...

    def read(self, key: bytes, num_bytes: int) -> Bytes | None:
        """The payload, if it is intact and has that size. An entry that is not is deleted."""

    def write(self, key: bytes, pieces: Sequence[Bytes], used_ns: int) -> None:
        """Store the pieces, joined: all of them or nothing."""

    def touch(self, key: bytes, used_ns: int) -> bool:
        """Record a use, and say whether the key is there."""

    def delete(self, key: bytes) -> None: ...


def make_header(key: bytes, pieces: Sequence[Bytes]) -> bytes:
    checksum = xxhash.xxh3_128()
    for piece in pieces:
        checksum.update(piece.data)
    return MAGIC + key + checksum.digest()


def find_payload(key: bytes, entry: Bytes) -> Bytes | None:
    """None if the entry is damaged, is of another version, or belongs to another key."""
    header, payload = np.split(entry, [HEADER_BYTES])
    return payload if header.tobytes() == make_header(key, [payload]) else None
