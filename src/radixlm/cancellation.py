"""Stops the work done for a caller once that caller has gone, and releases the bytes that it held.

The work runs on other threads, beneath code that knows nothing of callers (a protocol's reader, a vision tower), so
the scope travels in the thread's context. Work checks it between bounded steps.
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


class Budget:
    """The bytes that all the requests in flight may hold together."""

    def __init__(self, num_bytes: int, subject: str) -> None:
        """`subject` says, in a refusal, what the bytes are of."""
        self._problem = f"the requests in flight hold {num_bytes >> 20} MiB of {subject}; try again later"
        self._num_bytes_left = num_bytes
        self._lock = threading.Lock()

    def take(self, num_bytes: int) -> None:
        """It never waits: callers who each held a part of what they need could wait for one another."""
        with self._lock:
            if num_bytes > self._num_bytes_left:
                raise EngineError(self._problem, 503)
            self._num_bytes_left -= num_bytes

    def give_back(self, num_bytes: int) -> None:
        with self._lock:
            self._num_bytes_left += num_bytes


class CancelScope:
    def __init__(self, budget: Budget | None = None) -> None:
        self._budget = budget
        self._closed: Future[None] = Future()
        self._num_tasks = 0

    @staticmethod
    def current() -> CancelScope:
        """The one that this thread works in, or else one that nobody can close."""
        return _current.get(None) or CancelScope()

    @property
    def is_closed(self) -> bool:
        return self._closed.done()

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Call `work` within this scope. It does not start, and its result is dropped, if the scope is closed."""
        context = copy_context()
        context.run(_current.set, self)
        self.check()
        result = context.run(work, *arguments)
        self.check()
        return result

    def wait(self, future: Future[T]) -> T:
        """The future's result. Closing the scope ends the wait at once."""
        woken = threading.Event()
        future.add_done_callback(lambda _: woken.set())
        self.on_close(woken.set)
        woken.wait()
        self.check()
        try:
            return future.result()
        finally:
            del future  # or its exception would form a cycle with this frame, and keep the request's files until a GC

    def check(self) -> None:
        if self.is_closed:
            raise EngineError("the request was aborted", 503)

    def hold(self, num_bytes: int) -> None:
        """Count bytes against the budget until the scope closes."""
        if budget := self._budget:
            budget.take(num_bytes)
            self.on_close(lambda: budget.give_back(num_bytes))

    def on_close(self, action: Callable[[], None]) -> None:
        self._closed.add_done_callback(lambda _: action())

    def last_for(self, task: asyncio.Task[Any] | None) -> None:
        """The scope closes with the last of the tasks that it is given, which share an event loop."""

        def leave(_: object) -> None:
            self._num_tasks -= 1
            if not self._num_tasks:
                self.close()

        assert task is not None
        self._num_tasks += 1
        task.add_done_callback(leave)

    def close(self) -> None:
        with suppress(InvalidStateError):
            self._closed.set_result(None)


_current: ContextVar[CancelScope] = ContextVar("cancel_scope")
