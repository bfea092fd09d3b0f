"""The disk tier's threads, which look segments up and move them between pinned host pages and files.

A file's payload is one byte for each page, which says whether a draft model has written it, and then every rank's shard
of the pages. A job that fails is a miss or a lost write, and never an error of a request.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Protocol, TypeVar

import numpy as np

from radixlm.errors import first_line
from radixlm.kv_cache.page_pool import HOLE
from radixlm.kv_cache.page_store import Bytes, PageStore
from radixlm.kv_cache.radix_cache import Allocation, PageMask
from radixlm.kv_cache.segments import Segment, SegmentedPrefix

logger = logging.getLogger(__name__)
T = TypeVar("T")

NUM_THREADS = {"find": 2, "read": 4, "file": 4, "write": 1}  # a read hands its files to the "file" threads
STALL_SECONDS = 10.0  # while an operation on one file has taken longer, no request waits for the disk
CLOSE_SECONDS = 5.0  # for the last writes
WARNING_SECONDS = 60.0  # between two warnings


class ShardIO(Protocol):
    """Reads and writes all ranks' shards of some host pages, listed by group, once the ticket's copies have ended."""

    def list_sizes(self, pages: list[list[int]]) -> list[int]: ...

    def read(self, ticket: int, dp_rank: int, pages: list[list[int]]) -> Iterable[Bytes]: ...

    def write(self, ticket: int, dp_rank: int, pages: list[list[int]], pieces: Iterable[Bytes]) -> None: ...


class DiskIO:
    """The public methods are for the engine core's thread, and do not wait for the disk."""

    def __init__(self, store: PageStore, shards: ShardIO, wake: Callable[[], None]) -> None:
        self.store, self._shards, self._wake = store, shards, wake
        self._threads = {name: ThreadPoolExecutor(count, f"radixlm-disk-{name}") for name, count in NUM_THREADS.items()}
        self._jobs: set[Future[None]] = set()
        self._done: deque[Callable[[], None]] = deque()
        self._busy_since: dict[int, float] = {}  # by thread: when its operation on a file began
        self._warned_at, self._is_open = -np.inf, True

    def is_stalled(self) -> bool:
        if is_stalled := time.monotonic() - min(self._busy_since.copy().values(), default=np.inf) > STALL_SECONDS:
            self._warn(f"it has not answered for {STALL_SECONDS:g} s")
        return bool(is_stalled)

    def collect(self) -> None:
        """Call `conclude` with the result of each job that has ended, or with None if it failed."""
        while self._done:
            self._done.popleft()()

    def look_up(
        self, prefix: SegmentedPrefix, start: int, conclude: Callable[[tuple[int, list[Segment]] | None], None]
    ) -> Future[None]:
        """See `SegmentedPrefix.find_longest`."""

        @cache
        def exists(segment: Segment) -> bool:
            with self._operation():
                return prefix.compute_key(segment) in self.store

        return self._submit("find", partial(prefix.find_longest, start, exists), conclude)

    def read(
        self,
        keys: dict[Segment, bytes],
        pinned: Allocation,
        missing: PageMask,
        ticket: int,
        conclude: Callable[[dict[Segment, Bytes | None] | None], None],
    ) -> None:
        """Fill the `missing` pages. The result has each segment's draft marks, or None if its file was unusable."""
        targets = np.where(missing, pinned.pages, HOLE)

        def read_one(segment: Segment) -> Bytes | None:
            pages = _list_pages(targets, segment)
            sizes = [segment.end - segment.first, *self._shards.list_sizes(pages)]
            with self._operation():
                payload = self.store.read(keys[segment], sum(sizes))
            if payload is None:
                return None
            marks, *pieces = np.split(payload, np.cumsum(sizes[:-1]))
            self._shards.write(ticket, pinned.cache.dp_rank, pages, pieces)
            return marks.copy()

        def read_all() -> dict[Segment, Bytes | None]:
            parts = {segment: self._threads["file"].submit(read_one, segment) for segment in keys}
            wait(parts.values())  # even if one fails, since the pages are freed afterwards
            return {segment: part.result() for segment, part in parts.items()}

        self._submit("read", read_all, conclude)

    def write(
        self,
        prefix: SegmentedPrefix,
        ends: list[int],
        pinned: Allocation,
        wanted: PageMask,
        ticket: int,
        conclude: Callable[[bool | None], None],
    ) -> None:
        """Write the pinned pages that are not stored yet, and mark the whole prefix as used.

        The result says whether a block is missing that was expected to be there, and so was not pinned.
        """
        pools = zip(pinned.cache.pools, pinned.pages, strict=True)
        marks = np.array([pool.flags[pages] for pool, pages in pools], np.uint8)

        def write_all() -> bool:
            now, has_gap = time.time_ns(), False
            for segment in prefix.list_stored(pinned.pages != HOLE, wanted, ends):
                key, used = prefix.compute_key(segment), now - 100 * segment.end  # a prefix is evicted from its end
                with self._operation():
                    if self.store.touch(key, used):
                        continue
                if HOLE in pinned.pages[segment.where]:
                    has_gap = True
                    continue
                pieces = list(self._shards.read(ticket, pinned.cache.dp_rank, _list_pages(pinned.pages, segment)))
                with self._operation():
                    self.store.write(key, [marks[segment.where], *pieces], used)
            return has_gap

        self._submit("write", write_all, conclude)

    def delete(self, prefix: SegmentedPrefix) -> None:
        def delete_all() -> None:
            for segment in prefix.list_possible():
                with self._operation():
                    self.store.delete(prefix.compute_key(segment))

        self._submit("write", delete_all, lambda _: None)

    def close(self) -> None:
        wait(self._jobs.copy(), CLOSE_SECONDS)
        self._is_open = False
        for threads in self._threads.values():
            threads.shutdown(wait=False)

    def _submit(self, kind: str, work: Callable[[], T], conclude: Callable[[T | None], None]) -> Future[None]:
        def run() -> None:
            result = None
            try:
                result = work()
            except (OSError, RuntimeError) as error:  # the latter from the device or another rank
                self._warn(getattr(error, "strerror", None) or first_line(error))
            except Exception:
                logger.exception("A job of the disk tier failed")
            self._done.append(partial(conclude, result))
            self._wake()

        self._jobs.add(job := self._threads[kind].submit(run))
        job.add_done_callback(self._jobs.discard)
        return job

    @contextmanager
    def _operation(self) -> Iterator[None]:
        if not self._is_open:
            raise RuntimeError("the engine is shutting down")
        self._busy_since[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            del self._busy_since[threading.get_ident()]

    def _warn(self, problem: str) -> None:
        if self._is_open and (now := time.monotonic()) > self._warned_at + WARNING_SECONDS:
            self._warned_at = now
            logger.warning("The disk tier in %s is losing prefixes: %s", self.store.location, problem)


def _list_pages(pages: Any, segment: Segment) -> list[list[int]]:
    return [pages[segment.where].tolist() if group == segment.group else [] for group in range(len(pages))]
