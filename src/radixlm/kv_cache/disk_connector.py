"""The disk tier of the prefix cache (`--hicache-storage-backend`): a connector between the host tier and a store.

A sequence's host pages are written when its prompt has been computed, and again when it stops running. A request that
is about to start is looked up on disk, and what is found is read into the host tier, where it is an ordinary hit.

This module pins the host pages and changes the host tier's tree, on the engine core's thread. `DiskIO` does the rest.
"""

from __future__ import annotations

import time
from array import array
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from radixlm.kv_cache.connector import KVConnector
from radixlm.kv_cache.disk_io import DiskIO
from radixlm.kv_cache.host_connector import HostConnector
from radixlm.kv_cache.page_pool import HOLE
from radixlm.kv_cache.page_store import Bytes
from radixlm.kv_cache.radix_cache import Allocation, KVCache, PageMask
from radixlm.kv_cache.segments import Segment, SegmentedPrefix, count_block_pages
from radixlm.plan import PageWrite
from radixlm.types import Output, Request

LOOK_UP_SECONDS = 0.002  # the core waits this long in a step for look-ups, so that a miss does not cost a whole step
MAX_LOOK_UPS = 3  # of one request. It is looked up again if a file was damaged, or its pages were evicted too soon
MAX_QUEUED_WRITES = 1024  # beyond that, the oldest is dropped


@dataclass(eq=False)
class DiskPrefix:
    request: Request
    tier: KVCache  # of the host
    namespace: Hashable
    context: str  # the namespace, described in a way that outlives the process
    tokens: array[int]

    def divide(self) -> SegmentedPrefix:
        groups = [pool.group for pool in self.tier.pools]
        return SegmentedPrefix(groups, self.tier.page_size, self.context, self.tokens, self.request.media)


@dataclass(eq=False)
class DiskWrite(DiskPrefix):
    num_written: int  # so many tokens should be on disk already, so their pages need not be pinned
    ends: set[int] = field(default_factory=set)  # the numbers of pages after which later requests may resume


@dataclass(eq=False)
class DiskRead(DiskPrefix):
    num_expected: int  # the hit that it should give, in tokens
    num_look_ups: int
    num_cached: int = 0  # its hit in memory, when it was last offered
    is_busy: bool = False  # until the look-up has found nothing, or the read has ended
    keys: dict[Segment, bytes] = field(default_factory=dict)  # of the segments that were found


class DiskConnector(KVConnector):
    def __init__(self, host: HostConnector, io: DiskIO, describe: Callable[[Hashable], str | None]) -> None:
        """`describe` gives a namespace's `context`, or None if its pages must not be stored."""
        self._host, self._io, self._describe = host, io, describe
        self._page_size = page_size = host.tiers[0].page_size
        self._block_tokens = count_block_pages(page_size) * page_size
        self._reads: dict[str, DiskRead] = {}  # by request id, until it has started
        self._writes: dict[str, DiskWrite] = {}  # by request id, until it has ended
        self._found: deque[DiskRead] = deque()  # that wait for room in the host tier
        self._reading: set[bytes] = set()  # the keys of the reads under way
        self._unwritten: dict[DiskWrite, None] = {}  # oldest first; they pin no pages yet
        self._num_pinned = 0  # reads and writes under way
        self._writing = np.zeros((len(host.tiers), len(host.tiers[0].pools)), np.int64)  # pages, by tier and group
        self._deferred: list[Callable[[], None]] = []  # these start jobs, once a plan has taken the earlier copies
        self._patience = LOOK_UP_SECONDS

    def fetch(self, cache: KVCache, request: Request, namespace: Hashable, tokens: array[int], limit: int) -> bool:
        self._collect()
        if self._io.is_stalled() or (context := self._describe(namespace)) is None:
            return False
        tier, read = self._host.tiers[cache.dp_rank], self._reads.get(request.rid)
        if read and read.is_busy:
            return True
        if not (read and read.tier is tier and read.context == context):
            capacity = max(pool.num_pages for pool in tier.paged_pools) * self._page_size
            prefix, num_look_ups = tokens[: min(limit, capacity)], read.num_look_ups if read else 0
            read = DiskRead(request, tier, namespace, context, prefix, len(prefix), num_look_ups)
        on_host, self._reads[request.rid] = tier.match(namespace, tokens, limit).num_tokens, read
        tier.free(tier.pin(namespace, tokens, tier.find_needed(on_host)))  # so that it is not evicted while it waits
        read.num_cached = max(on_host, cache.match(namespace, tokens, limit).num_tokens)
        if read.num_expected - read.num_cached < self._block_tokens or read.num_look_ups == MAX_LOOK_UPS:
            return False

        read.is_busy = True
        read.num_look_ups += 1
        divided, began = read.divide(), time.monotonic()
        conclude = partial(self._end_look_up, read, divided)
        wait([self._io.look_up(divided, on_host // self._page_size, conclude)], max(self._patience, 0))
        self._patience -= time.monotonic() - began
        self._collect()
        return read.is_busy

    def store(self, request: Request, alloc: Allocation, tokens: array[int], num_computed: int) -> None:
        read = self._reads.pop(request.rid, None)
        if num_computed < self._block_tokens or (context := self._describe(alloc.namespace)) is None:
            return
        tier, write = self._host.tiers[alloc.cache.dp_rank], self._writes.get(request.rid)
        if not (write and write.tier is tier and write.context == context):
            write = DiskWrite(request, tier, alloc.namespace, context, tokens, read.num_cached if read else 0)
            self._writes[request.rid] = write
        write.tokens, num_prompt_tokens = tokens[:num_computed], len(request.prompt)
        if tier.snapshot_pool:
            write.ends.update((np.flatnonzero(alloc.pages[-1] != HOLE) + 1).tolist())
        elif num_computed >= num_prompt_tokens:  # if the prompt comes again, its last token is computed
            write.ends.add((num_computed - (num_computed == num_prompt_tokens)) // self._page_size)
        if num_computed >= num_prompt_tokens:
            self._queue_write(write)

    def take_copies(self, writes: list[list[PageWrite]]) -> None:
        deferred, self._deferred = self._deferred, []
        for start in deferred:
            start()

    def release(self, output: Output) -> None:
        self._reads.pop(output.rid, None)
        write = self._writes.pop(output.rid, None)
        if write and len(write.tokens) < len(write.request.prompt):  # it was aborted, and may be sent again
            self._queue_write(write)

    def poll(self) -> None:
        self._patience = LOOK_UP_SECONDS
        self._collect()
        while self._unwritten and not self._found:
            write = next(iter(self._unwritten))
            if (2 * self._writing[write.tier.dp_rank] > [pool.num_pages for pool in write.tier.pools]).any():
                break  # a slow disk must leave room in the host tier
            del self._unwritten[write]
            self._start_write(write)

    def read_usage(self) -> dict[str, Any]:
        return {"disk_bytes": (self._io.store.num_bytes, self._io.store.max_bytes)}

    def evict_prefix(self, request: Request, namespace: Hashable, tokens: array[int]) -> None:
        if write := self._writes.pop(request.rid, None):
            self._unwritten.pop(write, None)
        if (context := self._describe(namespace)) is not None:
            prefix = DiskPrefix(request, self._host.tiers[0], namespace, context, tokens)
            self._start(partial(self._io.delete, prefix.divide()))

    def close(self) -> None:
        self._io.close()

    def _collect(self) -> None:
        self._io.collect()
        while self._found and self._start_read(self._found[0]):
            self._found.popleft()

    def _start(self, job: Callable[[], None]) -> None:
        if self._host.has_copies:
            self._deferred.append(job)
        else:
            job()

    def _end_look_up(self, read: DiskRead, divided: SegmentedPrefix, found: tuple[int, list[Segment]] | None) -> None:
        num_pages, segments = found or (0, [])
        read.num_expected = max(num_pages * self._page_size, read.num_cached)
        read.is_busy = read.num_expected > read.num_cached
        if read.is_busy:
            read.keys = {segment: divided.compute_key(segment) for segment in segments}
            self._found.append(read)

    def _start_read(self, read: DiskRead) -> bool:
        """Returns False if it has to wait for other jobs: for their host pages, or because they read the same files."""
        tier = read.tier
        if self._reads.get(read.request.rid) is not read:
            return True
        if not self._reading.isdisjoint(read.keys.values()):
            return False
        wanted = tier.find_needed(read.num_expected)
        on_disk = np.zeros_like(wanted)
        for segment in read.keys:
            on_disk[segment.where] = True
        pinned = tier.pin(read.namespace, read.tokens, wanted)
        missing = wanted & on_disk & (pinned.pages == HOLE)
        if not (missing.any() and tier.allocate_missing(pinned, missing)):
            tier.free(pinned)
            read.is_busy = bool(missing.any() and self._num_pinned)
            return not read.is_busy

        keys = {segment: key for segment, key in read.keys.items() if missing[segment.where].any()}
        self._reading.update(keys.values())
        self._num_pinned += 1
        conclude = partial(self._end_read, read, keys, pinned, missing)
        self._start(partial(self._io.read, keys, pinned, missing, self._host.last_ticket, conclude))
        return True

    def _end_read(
        self,
        read: DiskRead,
        keys: dict[Segment, bytes],
        pinned: Allocation,
        missing: PageMask,
        marks: dict[Segment, Bytes | None] | None,
    ) -> None:
        for segment in keys:
            pool, pages, is_new = read.tier.pools[segment.group], pinned.pages[segment.where], missing[segment.where]
            if marks and (own := marks[segment]) is not None:
                pool.flags[pages[is_new]] = own[is_new]
            else:
                pool.drop(pages[is_new])
                pages[is_new] = HOLE
        read.tier.insert_pinned(pinned, read.tokens, read.num_expected)
        read.is_busy = False
        self._reading.difference_update(keys.values())
        self._unpin(pinned)

    def _queue_write(self, write: DiskWrite) -> None:
        self._unwritten[write] = None
        if len(self._unwritten) > MAX_QUEUED_WRITES:
            del self._unwritten[next(iter(self._unwritten))]

    def _start_write(self, write: DiskWrite) -> None:
        tier, num_pages, divided = write.tier, len(write.tokens) // self._page_size, write.divide()
        start = min(write.num_written, len(write.tokens)) // self._page_size
        ends = [end for end in write.ends if start <= end <= num_pages]
        wanted = divided.find_unwritten(start, ends)
        pinned, write.num_written = tier.pin(write.namespace, write.tokens, wanted), len(write.tokens)
        self._writing[tier.dp_rank] += (pinned.pages != HOLE).sum(axis=1)
        self._num_pinned += 1
        conclude = partial(self._end_write, write, pinned)
        self._start(partial(self._io.write, divided, ends, pinned, wanted, self._host.last_ticket, conclude))

    def _end_write(self, write: DiskWrite, pinned: Allocation, has_gap: bool | None) -> None:
        self._writing[write.tier.dp_rank] -= (pinned.pages != HOLE).sum(axis=1)
        self._unpin(pinned)
        if has_gap:
            write.num_written = 0
            self._queue_write(write)

    def _unpin(self, pinned: Allocation) -> None:
        pinned.cache.free(pinned)
        self._num_pinned -= 1
