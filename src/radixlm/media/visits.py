"""A caller's stay. Reading its files stops when it leaves, and their bytes count against the server's until then.

Files are read on a worker thread, beneath whichever protocol named them, so the visit travels in that thread's context.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from radixlm.errors import EngineError

T = TypeVar("T")


class Allowance:
    """The bytes of files that all visits may hold together."""

    def __init__(self, num_bytes: int) -> None:
        self._limit = self._num_bytes_left = num_bytes
        self._lock = threading.Lock()

    def take(self, num_bytes: int) -> None:
        """It never waits: callers who each held a part of their files could wait for one another."""
        with self._lock:
            if num_bytes > self._num_bytes_left:
                raise EngineError(f"the requests in flight hold {self._limit >> 20} MiB of files; try again later", 503)
            self._num_bytes_left -= num_bytes

    def give_back(self, num_bytes: int) -> None:
        with self._lock:
            self._num_bytes_left += num_bytes


class Visit:
    def __init__(self, allowance: Allowance | None = None) -> None:
        self._allowance = allowance
        self._over: Future[None] = Future()
        self._num_tasks = 0

    @staticmethod
    def current() -> Visit:
        """The one that this thread works for, or else one that never ends."""
        return _current.get(None) or Visit()

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """`work` as a part of this visit. Nothing comes of it if the caller has left."""
        context = copy_context()
        context.run(_current.set, self)
        self.check()
        result = context.run(work, *arguments)
        self.check()
        return result

    def check(self) -> None:
        if self._over.done():
            raise EngineError("the request was aborted", 503)

    def hold(self, num_bytes: int) -> None:
        if allowance := self._allowance:
            allowance.take(num_bytes)
            self.when_over(lambda: allowance.give_back(num_bytes))

    def when_over(self, action: Callable[[], None]) -> None:
        self._over.add_done_callback(lambda _: action())

    def last_for(self, task: asyncio.Task[Any] | None) -> None:
        """The visit ends with the last of the tasks that it is given, which share an event loop."""

        def leave(_: object) -> None:
            self._num_tasks -= 1
            if not self._num_tasks:
                self.close()

        assert task is not None
        self._num_tasks += 1
        task.add_done_callback(leave)

    def close(self) -> None:
        with suppress(InvalidStateError):
            self._over.set_result(None)


_current: ContextVar[Visit] = ContextVar("visit")
