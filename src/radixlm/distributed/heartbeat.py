"""Heartbeats between ranks. They find one that has died, frozen or failed, and give all the same reason to end.

Rank 0 and each other rank exchange a frame a few times a second, on a thread and a connection of their own. A frame is
empty until its sender knows why the group ends.
"""

import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from radixlm.config.ranks import describe_death, describe_silence
from radixlm.errors import EngineError, first_line

PERIOD = 0.25  # seconds
FRAME_BYTES = 1024
STARTING_PATIENCE = 6  # times the timeout: a rank that imports or compiles can hold the interpreter for long

_abandoned: deque[tuple[object, Any]] = deque()


class Heartbeat:
    def __init__(self, rank: int, timeout: float, on_end: Callable[[str], None]) -> None:
        """`on_end` is called once, with the reason, on any thread."""
        self.reason: str | None = None
        self.is_starting = True
        self._rank, self._timeout, self._on_end = rank, timeout, on_end
        self._ended, self._lock = threading.Event(), threading.Lock()
        self._threads: list[threading.Thread] = []

    def watch(self, other: int, pair: Any) -> None:
        """`pair` is a gloo group of rank 0 and one more. `other` is the one of them that this rank is not."""
        thread = threading.Thread(target=self._beat, args=(other, pair), name="radixlm-heartbeat", daemon=True)
        self._threads.append(thread)
        thread.start()

    def end(self, reason: str) -> None:
        """The first reason is the one that counts."""
        with self._lock:
            if self.reason is not None:
                return
            self.reason = reason
        self._ended.set()
        self._on_end(reason)

    def check(self) -> None:
        if self.reason is not None:
            raise EngineError(self.reason, 503)

    def wait(self) -> str:
        """Block until the process group has ended, and return the reason."""
        self._ended.wait()
        return str(self.reason)

    def explain(self, error: Exception) -> EngineError:
        """The error for a failed collective. It waits briefly, since a heartbeat usually brings the real cause."""
        self._ended.wait(8 * PERIOD)
        self.end(f"rank {self._rank} lost its connection to the others ({first_line(error)}); check the network")
        return EngineError(str(self.reason), 503)

    def flush(self) -> None:
        """Once it has ended: give the others a moment to hear why."""
        deadline = time.monotonic() + 4 * PERIOD
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def _beat(self, other: int, pair: Any) -> None:
        try:
            while True:
                if self._rank:
                    self._ended.wait(PERIOD)
                for sender in 1, 0:
                    is_sender = sender == bool(self._rank)
                    if words := self._trade(pair, sender, (self.reason or "") if is_sender else ""):
                        self.end(words)
                        return
        except TimeoutError as error:
            self.end(describe_silence(other, *error.args))
        except RuntimeError:
            self.end(describe_death(other))

    def _trade(self, pair: Any, sender: int, words: str) -> str:
        frame = bytearray(words.encode()[:FRAME_BYTES].ljust(FRAME_BYTES, b"\0"))
        work, num_waits = pair.broadcast(torch.frombuffer(frame, dtype=torch.uint8), sender), 0
        while not wait_briefly(work):  # counted, not timed, so that this rank's own pauses are not held against others
            num_waits += 1
            if num_waits * PERIOD >= (patience := self._timeout * (STARTING_PATIENCE if self.is_starting else 1)):
                abandon(pair, work)
                raise TimeoutError(patience)
        return frame.rstrip(b"\0").decode(errors="replace")


def wait_briefly(work: Any) -> bool:
    """Whether a gloo collective is done within a period. Raises if it has failed."""
    try:
        work.wait(timedelta(seconds=PERIOD))
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()
    return True


def abandon(backend: object, work: Any) -> None:
    """Leak the backend. Gloo cannot cancel a collective, and its destructor would wait for one that may never end."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))
    _abandoned.append((backend, work))


def free_abandoned() -> None:
    """Undo `abandon` where the collective has ended since. Each backend has a thread that polls its sockets."""
    with suppress(IndexError):  # another thread took the rest
        for _ in range(len(_abandoned)):
            backend, work = _abandoned.popleft()
            if work.is_completed():
                ctypes.pythonapi.Py_DecRef(ctypes.py_object(backend))
            else:
                _abandoned.append((backend, work))
