"""The loop's side of pictures and video: it holds requests until their files are encoded, and caches the results.

Only the loop calls it. A request holds its files' features until it ends, since a retraction needs them again. When
the cache is full of those, later requests wait, in order.
"""

from __future__ import annotations

import itertools
import logging
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from cachetools import LRUCache
from msgspec.structs import replace

from radixlm.cancellation import CancelScope
from radixlm.engine.core.output_processor import Emitter
from radixlm.engine.core.part import Part
from radixlm.media import MediaError
from radixlm.models.vision.tower import EncodedMedia, ProcessedMedia
from radixlm.scheduler.stage import Stage
from radixlm.types import Event, Finish, Media, MediaPreprocessed, Output, Placed, PreprocessMedia, Request
from radixlm.worker.media_encoder import Encoder
from radixlm.worker.media_inputs import VisionRunner

logger = logging.getLogger(__name__)

MAX_KEYS = 1 << 16
NUM_TOKENS = 1 << 31  # that are negative
FAILED = "the file could not be processed; see the server's log"
ABORTED = Finish("abort", message="the request was aborted", status_code=503)


@dataclass(eq=False)
class _Entry:
    future: Future[EncodedMedia]
    scope: CancelScope  # of its encoding
    num_bytes: int
    holders: dict[str, None] = field(default_factory=dict)  # request ids, oldest first


class Examiner(Part):
    """Says how a file is laid out in tokens, which the caller needs in order to make its request."""

    def __init__(self, encoder: Encoder, emitter: Emitter, wake: Callable[[], None]) -> None:
        self._encoder, self._emitter, self._wake = encoder, emitter, wake
        self._answers: SimpleQueue[MediaPreprocessed] = SimpleQueue()
        self._running: dict[int, tuple[bytes, CancelScope]] = {}  # by ticket: the file's digest, and its scope

    def list_handlers(self) -> Mapping[type, Callable[[Any], None]]:
        return {PreprocessMedia: self._examine}

    def attend(self) -> None:
        for _ in range(self._answers.qsize()):
            answer = self._answers.get()
            self._running.pop(answer.ticket, None)
            self._emitter.post(answer)

    def close(self, error: BaseException | None) -> None:
        for _, scope in self._running.values():
            scope.close()

    def _examine(self, question: PreprocessMedia) -> None:
        ticket, media = question.ticket, question.media
        if question.stop:
            for digest, running in self._running.values():
                if digest == media.digest:
                    running.close()
            self._emitter.post(MediaPreprocessed(ticket, []))
            return

        def answer(future: Future[ProcessedMedia]) -> None:
            if future.cancelled():
                return
            if scope.is_closed:
                self._answers.put(MediaPreprocessed(ticket, [], ABORTED))
            elif error := future.exception():
                self._answers.put(MediaPreprocessed(ticket, [], _describe(error)))
            else:
                self._answers.put(MediaPreprocessed(ticket, future.result().pieces))
            self._wake()

        self._running[ticket] = media.digest, (scope := CancelScope())
        self._encoder.prepare(media, scope).add_done_callback(answer)


class Gallery(Stage):
    def __init__(self, encoder: Encoder, runner: VisionRunner, wake: Callable[[], None]) -> None:
        """`wake` is called, on any thread, when `take_ready` may have something new."""
        self._encoder, self._runner, self._wake = encoder, runner, wake
        self._queued: OrderedDict[str, Request] = OrderedDict()  # by request id, like the next two
        self._started: dict[str, Request] = {}
        self._held: dict[str, set[bytes]] = {}
        self._due: dict[str, None] = {}  # the started requests that may have become ready
        self._encoded: SimpleQueue[bytes] = SimpleQueue()  # digests, as their futures end
        self._entries: dict[bytes, _Entry] = {}  # by digest
        self._num_bytes = 0  # of them all
        self._idle: OrderedDict[bytes, None] = OrderedDict()  # those that nobody holds, least recently used first
        self._has_news = False
        # The prefix cache sees a file's positions as a negative token that no other file gets under the same salt.
        self._keys = LRUCache[bytes, int](MAX_KEYS)
        self._new_keys = itertools.count(1)

    @property
    def num_waiting(self) -> int:
        return len(self._queued) + len(self._started)

    def wants(self, request: Request) -> bool:
        return bool(request.media)

    def add(self, request: Request) -> None:
        self._queued[request.rid] = request
        self._has_news = True

    def take_ready(self) -> Iterator[tuple[Request, Finish | None]]:
        """Each request whose files are done, as the scheduler is to see it, or with its failure."""
        if not self._has_news:
            return
        self._has_news = False
        yield from self._start()
        due, self._due = self._due, {}
        for _ in range(self._encoded.qsize()):
            if entry := self._entries.get(self._encoded.get()):
                due |= entry.holders
        for request in filter(None, map(self._started.get, due)):
            futures = {digest: self._entries[digest].future for digest in self._held[request.rid]}
            if not all(future.done() for future in futures.values()):
                continue
            del self._started[request.rid]
            if error := next(filter(None, (future.exception() for future in futures.values())), None):
                yield request, _describe(error)
                continue
            self._runner.encoded |= {digest: future.result() for digest, future in futures.items()}
            if self._runner.fits(request):
                yield self._with_keys(request), None
            else:
                yield request, _refusal("the video lasts too long for the model's context; send a shorter one")

    def cancel(self, rid: str | None) -> list[str]:
        rids = [*self._queued, *self._started] if rid is None else [rid]
        self._has_news = True
        return [rid for rid in rids if self._queued.pop(rid, None) or self._started.pop(rid, None)]

    def release(self, events: Iterable[Event]) -> None:
        for event in events if self._held else ():
            if isinstance(event, Output) and event.finish:
                for digest in self._held.pop(event.rid, ()):
                    entry = self._entries[digest]
                    del entry.holders[event.rid]
                    future = entry.future
                    if not entry.holders:
                        self._idle[digest] = None
                        if not future.done() or future.exception():
                            self._evict(digest)
                    self._has_news = True

    def flush(self) -> None:
        for digest in list(self._idle):
            self._evict(digest)

    def close(self) -> None:
        for entry in self._entries.values():
            entry.scope.close()
        self._encoder.close()

    def _start(self) -> Iterator[tuple[Request, Finish]]:
        """Begin on the oldest requests, as long as their features fit."""
        limit = self._encoder.cache_bytes
        while request := next(iter(self._queued.values()), None):
            files = {placed.media.digest: placed for placed in request.media}
            sizes = {digest: self._count_bytes(placed) for digest, placed in files.items()}
            if sum(sizes.values()) > limit:
                del self._queued[request.rid]
                problem = f"the files' features need more than {limit >> 20} MiB; send less, or raise --media-cache-mb"
                yield request, _refusal(problem)
                continue
            if not self._make_room(sizes):
                return
            for digest, placed in files.items():
                if (entry := self._entries.get(digest)) is None:
                    entry = self._entries[digest] = self._encode(placed.media, sizes[digest])
                    self._num_bytes += entry.num_bytes
                entry.holders[request.rid] = None
                self._idle.pop(digest, None)
            self._held[request.rid], self._due[request.rid] = set(files), None
            self._started[request.rid] = self._queued.pop(request.rid)

    def _count_bytes(self, placed: Placed) -> int:
        return self._encoder.tower.count_kept_bytes(sum(end - start for start, end in placed.runs))

    def _make_room(self, sizes: dict[bytes, int]) -> bool:
        room = self._encoder.cache_bytes - sum(size for digest, size in sizes.items() if digest not in self._entries)
        while self._num_bytes > room:
            if (oldest := next((digest for digest in self._idle if digest not in sizes), None)) is None:
                return False
            self._evict(oldest)
        return True

    def _evict(self, digest: bytes) -> None:
        del self._idle[digest]
        entry = self._entries.pop(digest)
        entry.scope.close()
        self._num_bytes -= entry.num_bytes
        self._runner.encoded.pop(digest, None)

    def _encode(self, media: Media, num_bytes: int) -> _Entry:
        digest, scope = media.digest, CancelScope()

        def announce(_: object) -> None:
            self._encoded.put(digest)
            self._has_news = True
            self._wake()

        future = self._encoder.encode(media, scope)
        future.add_done_callback(announce)
        return _Entry(future, scope, num_bytes)

    def _with_keys(self, request: Request) -> Request:
        tower, prompt, salt = self._encoder.tower, request.prompt[:], request.cache_salt
        for placed in request.media:
            key = self._keys[placed.media.digest] = self._keys.get(placed.media.digest) or next(self._new_keys)
            era, key = divmod(key, NUM_TOKENS)
            salt += placed.media.digest.hex() if era or tower.shapes_earlier_text else ""
            for start, end in placed.runs:
                prompt[start:end] = array("i", [-1 - key]) * (end - start)
        media = tuple(replace(placed, media=replace(placed.media, data=b"")) for placed in request.media)
        unbroken = tuple(run for placed in media for run in placed.runs) if tower.two_way_tokens else ()
        return replace(request, prompt=prompt, media=media, cache_salt=salt, unbroken=unbroken)


def _refusal(problem: str) -> Finish:
    return Finish("abort", message=problem, status_code=400, field="media")


def _describe(error: BaseException) -> Finish:
    if isinstance(error, MediaError):
        return _refusal(str(error))
    logger.error("A picture or video could not be processed", exc_info=error)
    return Finish("abort", message=FAILED, status_code=500)
