"""Receives request bodies and uploads: each within a size and a deadline, and the bodies within one budget.

A body that is still arriving, or waits for a worker thread, stays in memory while the memory budget lasts, and goes to
a temporary file after that. So clients that stall cannot exhaust memory, and a burst of large requests is still served.
"""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing, suppress
from tempfile import SpooledTemporaryFile

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from radixlm.cancellation import Budget
from radixlm.errors import EngineError

MAX_BODY_BYTES = 32 << 20
SMALL_BODY_BYTES = 128 << 10  # no budget counts the first so many bytes of a body, so a small one is never refused
# A sender may keep the server waiting this long. Each `MIN_BYTES_PER_SECOND` that it sends earns one second back.
MAX_STALL_SECONDS = 20.0
MIN_BYTES_PER_SECOND = 8 << 10

_total_budget = Budget(2 << 30, "bodies")
_memory_budget = Budget(128 << 20, "bodies in memory")


class _Share:
    """What one body has taken from a budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._num_bytes = budget, 0

    def resize(self, body_bytes: int) -> None:
        wanted = max(body_bytes - SMALL_BODY_BYTES, 0)
        self._budget.take(wanted - self._num_bytes)
        self._num_bytes = wanted

    def close(self) -> None:
        self._budget.give_back(self._num_bytes)
        self._num_bytes = 0


class Body:
    """A body that is stored until `take` or `close`, which any thread may call once it has arrived."""

    def __init__(self) -> None:
        self.size = 0
        self._file = SpooledTemporaryFile()  # noqa: SIM115
        self._is_in_memory = True
        self._total, self._memory = _Share(_total_budget), _Share(_memory_budget)
        self._lock = threading.RLock()

    async def receive(self, request: Request, limit: int | None = None) -> None:
        async with aclosing(stream_body(request, limit or MAX_BODY_BYTES)) as chunks:
            async for chunk in chunks:
                self.size += len(chunk)
                self._total.resize(self.size)
                if self._stays_in_memory():
                    self._file.write(chunk)
                else:
                    await asyncio.to_thread(self._write_to_disk, chunk)

    def take(self) -> bytes:
        with self._lock, closing(self):
            return self.read()

    def read(self) -> bytes:
        with self._lock:
            if self._file.closed:
                raise EngineError("the request was aborted", 503)
            self._file.seek(0)
            return self._file.read()

    def close(self) -> None:
        with self._lock, suppress(OSError):  # a full disk fails again over what is still buffered
            self._total.close()
            self._memory.close()
            self._file.close()

    def _stays_in_memory(self) -> bool:
        try:
            if self._is_in_memory:
                self._memory.resize(self.size)
        except EngineError:
            self._is_in_memory = False
        return self._is_in_memory

    def _write_to_disk(self, chunk: bytes) -> None:
        with self._lock:
            try:
                self._file.rollover()
                self._memory.close()
                self._file.write(chunk)
                self._file.flush()
            except OSError as error:
                problem = f"too many large requests are in flight, and no temporary file can hold this one ({error})"
                raise EngineError(f"{problem}; try again later", 503) from None


async def read_body(request: Request) -> bytes:
    with closing(Body()) as body:
        await body.receive(request)
        return body.take()


async def stream_body(request: Request, limit: int) -> AsyncGenerator[bytes]:
    """A body that declares more than `limit` bytes is refused unread. Only time spent waiting for the sender counts."""
    too_large = HTTPException(413, f"the request body is over {limit >> 20} MiB; split it")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    size, seconds_left, chunks = 0, MAX_STALL_SECONDS, request.stream()
    while True:
        began = time.monotonic()
        try:
            async with asyncio.timeout(seconds_left):
                chunk = await anext(chunks)
        except StopAsyncIteration:
            return
        except ClientDisconnect:
            raise HTTPException(400, "the request body is incomplete") from None
        except TimeoutError:
            problem = f"the request body stalled for {MAX_STALL_SECONDS:g} s, or came at under"
            problem += f" {MIN_BYTES_PER_SECOND >> 10} KiB a second; send it again"
            raise HTTPException(408, problem, {"connection": "close"}) from None
        earned = len(chunk) / MIN_BYTES_PER_SECOND - (time.monotonic() - began)
        size, seconds_left = size + len(chunk), min(seconds_left + earned, MAX_STALL_SECONDS)
        if size > limit:
            raise too_large
        yield chunk
