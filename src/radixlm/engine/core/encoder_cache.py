"""Caches the vision encoder's outputs, and encodes the pictures and video that a request needs before it is scheduled.

A request holds its files' features until it ends, since a retraction needs them again. When the cache is full of held
features, later requests wait in order. Only the engine core's thread calls it.
"""

import itertools
import logging
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue

from cachetools import LRUCache
from msgspec.structs import replace

from radixlm.cancellation import CancelScope
from radixlm.media import MediaError
from radixlm.models.vision.tower import EncodedMedia
from radixlm.types import Finish, Media, PlacedMedia, Request
from radixlm.worker.media_encoder import MediaEncoder
from radixlm.worker.media_features import MediaFeatures

logger = logging.getLogger(__name__)

MAX_KEYS = 1 << 16
NUM_TOKENS = 1 << 31  # the negative token ids that can serve as keys
FAILED = "the file could not be processed; see the server's log"


@dataclass(eq=False)
class EncoderCacheEntry:
    future: Future[EncodedMedia]
    scope: CancelScope  # of its encoding
    num_bytes: int
    holders: dict[str, None] = field(default_factory=dict)  # request ids, oldest first


class EncoderCache:
    def __init__(self, encoder: MediaEncoder, inputs: MediaFeatures, wake: Callable[[], None]) -> None:
        """`wake` is called, on any thread, when `poll` has something to do."""
        self._encoder, self._inputs, self._wake = encoder, inputs, wake
        self._results: dict[str, Future[Request | Finish]] = {}  # by request id, like the next three
        self._queued: OrderedDict[str, Request] = OrderedDict()
        self._started: dict[str, Request] = {}
        self._held: dict[str, set[bytes]] = {}
        self._due: dict[str, None] = {}  # the started requests that may have become ready
        self._encoded: SimpleQueue[bytes] = SimpleQueue()  # digests, as their futures end
        self._entries: dict[bytes, EncoderCacheEntry] = {}  # by digest
        self._num_bytes = 0  # of them all
        self._idle: OrderedDict[bytes, None] = OrderedDict()  # those that nobody holds, least recently used first
        self._has_news = False
        # The prefix cache sees a file's positions as a negative token that no other file gets under the same salt.
        self._keys = LRUCache[bytes, int](MAX_KEYS)
        self._new_keys = itertools.count(1)

    def acquire(self, request: Request) -> Future[Request | Finish]:
        """The future is completed within `poll`, with the request as the scheduler is to see it."""
        self._queued[request.rid], self._has_news = request, True
        return self._results.setdefault(request.rid, Future())

    def poll(self) -> None:
        if self._has_news:
            self._has_news = False
            for request, outcome in itertools.chain(self._start(), self._take_encoded()):
                self._results.pop(request.rid).set_result(outcome)

    def release(self, rid: str) -> None:
        """A request has ended, perhaps while it was waiting here."""
        for requests in self._results, self._queued, self._started:
            self._has_news |= requests.pop(rid, None) is not None
        for digest in self._held.pop(rid, ()):
            entry, self._has_news = self._entries[digest], True
            del entry.holders[rid]
            if not entry.holders:
                self._idle[digest] = None
                if not entry.future.done() or entry.future.exception():
                    self._evict(digest)

    def flush(self) -> None:
        for digest in list(self._idle):
            self._evict(digest)

    def close(self) -> None:
        for entry in self._entries.values():
            entry.scope.close()
        self._encoder.close()

    def _take_encoded(self) -> Iterator[tuple[Request, Request | Finish]]:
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
                yield request, describe_failure(error)
                continue
            self._inputs.encoded |= {digest: future.result() for digest, future in futures.items()}
            if self._inputs.fits(request):
                yield request, self._with_keys(request)
            else:
                yield request, _refusal("the video lasts too long for the model's context; send a shorter one")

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

    def _count_bytes(self, placed: PlacedMedia) -> int:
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
        self._inputs.encoded.pop(digest, None)

    def _encode(self, media: Media, num_bytes: int) -> EncoderCacheEntry:
        digest, scope = media.digest, CancelScope()

        def announce(_: object) -> None:
            self._encoded.put(digest)
            self._has_news = True
            self._wake()

        future = self._encoder.encode(media, scope)
        future.add_done_callback(announce)
        return EncoderCacheEntry(future, scope, num_bytes)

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


def describe_failure(error: BaseException) -> Finish:
    if isinstance(error, MediaError):
        return _refusal(str(error))
    logger.error("A picture or video could not be processed", exc_info=error)
    return Finish("abort", message=FAILED, status_code=500)
