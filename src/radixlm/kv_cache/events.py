"""KV events: tell a cache-aware router which blocks of tokens enter and leave the prefix cache.

A block is a page of tokens. Its hash is SGLang's, because some routers compute it for themselves: the SHA-256 of the
previous block's SHA-256 and its own tokens, cut to a signed 64-bit integer. That covers nothing but tokens, so only
the prefixes that tokens alone determine are reported.
"""

from __future__ import annotations

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np
from msgspec import Struct, msgpack

from radixlm.kv_cache.connector import KVConnector
from radixlm.kv_cache.radix_cache import KVCache
from radixlm.kv_cache.radix_tree import TOKEN_BYTES, RadixNode

DIGEST_BYTES = 32
MEDIA = ("GPU", "CPU_PINNED")  # routers' names for the device and the host tier


class BlockStored(Struct, array_like=True, tag=True):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None
    medium: str


class BlockRemoved(Struct, array_like=True, tag=True):
    block_hashes: list[int]
    medium: str


class AllBlocksCleared(Struct, array_like=True, tag=True):
    pass


KVEvent = BlockStored | BlockRemoved | AllBlocksCleared


class EventSink(Protocol):
    rank: int

    def send(self, batch: bytes) -> None: ...

    def close(self) -> None: ...


class BlockTracker:
    """Listens to one radix tree, and appends to `events`."""

    def __init__(self, page_size: int, medium: str, is_plain: Callable[[Any], bool], events: list[KVEvent]) -> None:
        self._page_size, self._medium, self._is_plain, self._events = page_size, medium, is_plain, events
        self._digests: dict[RadixNode, bytearray] = {}  # of a node's pages, as far as they are reported
        self.counts = Counter[int]()  # by hash. Namespaces that differ only in RoPE's frequencies share hashes

    def attached(self, leaf: RadixNode, namespace: Hashable) -> None:
        parent, page_bytes = leaf.parent, self._page_size * TOKEN_BYTES
        assert parent is not None
        before = self._digests.get(parent, bytearray())
        if len(before) < parent.pages.shape[1] * DIGEST_BYTES or not self._is_plain(namespace):
            return
        tokens = np.frombuffer(bytes(leaf.key), np.int32)
        num_pages = int(np.append(tokens < 0, True).argmax()) // self._page_size  # up to the first picture
        digests = self._digests[leaf] = bytearray()
        digest = previous = bytes(before[-DIGEST_BYTES:])
        for first in range(0, num_pages * page_bytes, page_bytes):
            digest = hashlib.sha256(digest + leaf.key[first : first + page_bytes]).digest()
            digests += digest

        hashes = _shorten(digests)
        num_known = sum(block in self.counts for block in hashes)
        self.counts.update(hashes)
        if num_known < num_pages:
            parent_hash = [None, *_shorten(previous), *hashes[:num_known]][-1]
            new_tokens = tokens[num_known * self._page_size : num_pages * self._page_size].tolist()
            stored = BlockStored(hashes[num_known:], parent_hash, new_tokens, self._page_size, None, self._medium)
            self._events.append(stored)

    def split(self, upper: RadixNode, lower: RadixNode) -> None:
        if (digests := self._digests.get(lower)) is not None:
            cut = upper.pages.shape[1] * DIGEST_BYTES
            self._digests[upper], self._digests[lower] = digests[:cut], digests[cut:]

    def trimmed(self, leaf: RadixNode) -> None:
        digests, cut = self._digests.get(leaf, bytearray()), leaf.pages.shape[1] * DIGEST_BYTES
        hashes = _shorten(digests[cut:])[::-1]  # children before their parents
        del digests[cut:]
        if not cut:
            self._digests.pop(leaf, None)
        self.counts.subtract(hashes)
        if gone := [block for block in hashes if not self.counts[block]]:
            self._events.append(BlockRemoved(gone, self._medium))
        for block in gone:
            del self.counts[block]


class EventsConnector(KVConnector):
    """For one data-parallel rank. It sends a batch before each step in which there is news."""

    def __init__(self, tiers: list[KVCache], sink: EventSink, is_plain: Callable[[Any], bool]) -> None:
        """`tiers` are the device's cache, and the host's if there is one."""
        self._sink = sink
        self._events: list[KVEvent] = [AllBlocksCleared()]  # a router may remember this server's last life
        self._trackers = []
        for cache, medium in zip(tiers, MEDIA, strict=False):
            tracker = cache.tree.listener = BlockTracker(cache.page_size, medium, is_plain, self._events)
            self._trackers.append(tracker)

    def poll(self) -> None:
        if self._events:
            self._sink.send(msgpack.encode((time.time(), self._events, self._sink.rank)))
            self._events.clear()

    def flush(self) -> None:
        if not any(tracker.counts for tracker in self._trackers):
            self._events[:] = [AllBlocksCleared()]

    def close(self) -> None:
        self._events[:] = [AllBlocksCleared()]
        self.poll()
        self._sink.close()


def _shorten(digests: bytes | bytearray) -> list[int]:
    hashes: list[int] = np.frombuffer(bytes(digests), ">i8")[:: DIGEST_BYTES // 8].tolist()
    return hashes
