"""The thread pool that makes programs' model calls, and the signal on which readers wait for results.

A pool thread waits only for a backend, never for another state. A bounded pool therefore cannot deadlock, however many
programs and forks there are.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

MAX_CALLS = 512  # in flight, over all programs


class CallPool:
    """Unlike a `ThreadPoolExecutor`, it keeps no idle threads and does not delay the process's exit."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._lock = threading.Lock()
        self._tasks: deque[Callable[[], None]] = deque()
        self._num_threads = 0

    def submit(self, task: Callable[[], None]) -> None:
        """Run `task` soon, in order of arrival. It must not raise."""
        with self._lock:
            self._tasks.append(task)
            if self._num_threads >= self.limit:
                return
            self._num_threads += 1
        try:
            threading.Thread(target=self._work, name="radixlm-call", daemon=True).start()
        except RuntimeError:  # the system allows no more threads
            self._work()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._tasks:
                    self._num_threads -= 1
                    return
                task = self._tasks.popleft()
            task()


shared_pool = CallPool(MAX_CALLS)


class Signal:
    """Wakes the threads and the coroutines that wait for a change."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._listeners: set[Callable[[], object]] = set()

    def notify(self) -> None:
        with self._condition:
            self._condition.notify_all()
            for listener in self._listeners:
                with suppress(RuntimeError):  # its event loop has closed
                    listener()

    def wait(self, poll: Callable[[], T]) -> T:
        """Block until `poll` returns a true value, and return that."""
        with self._condition:
            return self._condition.wait_for(poll)

    async def wait_async(self, poll: Callable[[], T]) -> T:
        import asyncio  # slow to import, and a caller of this has done so

        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def listener() -> None:
            loop.call_soon_threadsafe(changed.set)

        with self._condition:
            self._listeners.add(listener)
        try:
            while not (result := poll()):
                await changed.wait()
                changed.clear()
            return result
        finally:
            with self._condition:
                self._listeners.discard(listener)
