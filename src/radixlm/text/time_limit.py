"""Interrupts Python code that runs for too long, on any thread. Jinja's sandbox has no such limit of its own.

Another thread raises the exception, so the code runs at full speed. A single call into C is not interrupted.
"""

import ctypes
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

TICK_SECONDS = 0.25  # ticks are counted, so that a pause of the whole process is not held against the code


class Overtime(BaseException):
    """Not an `Exception`, which the interrupted code might catch."""


class TimeLimits:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seconds_left: dict[int, float] = {}  # by thread
        self._is_ticking = False

    def run(self, seconds: float, work: Callable[[], T]) -> T:
        """Raises `Overtime` if `work` takes longer."""
        thread = threading.get_ident()
        with self._lock:
            if not self._is_ticking:
                threading.Thread(target=self._tick, name="radixlm-time-limit", daemon=True).start()
            self._seconds_left[thread], self._is_ticking = seconds, True
        try:
            return work()
        finally:
            with self._lock:
                self._seconds_left.pop(thread, None)

    def _tick(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            with self._lock:
                self._seconds_left = {thread: left - TICK_SECONDS for thread, left in self._seconds_left.items()}
                for thread in [thread for thread, left in self._seconds_left.items() if left < 0]:
                    del self._seconds_left[thread]
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Overtime))
                if not self._seconds_left:
                    self._is_ticking = False
                    return
