"""The threads that run programs: the caller's own, and helpers that sleep whenever there is nothing to do."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np
import torch

from radixlm.kernels.cpu.arguments import CONTROL_WORDS, LANES, PROGRAM, SCRATCH_FLOATS, STEP_WORDS, Variant, Work
from radixlm.kernels.cpu.library import find_kernel
from radixlm.kernels.cpu.program import Program

Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)  # a call lets go of the GIL


class Team:
    """For use by one thread at a time."""

    def __init__(self, num_threads: int) -> None:
        self.num_threads = num_threads
        self._control = control = np.zeros(CONTROL_WORDS, np.int64)
        self._scratch = torch.empty(num_threads, 0, dtype=torch.float32)
        kernel, arguments = (
            Kernel(find_kernel(Variant(Work))),
            (ctypes.c_int64 * 2)(*Work(control.ctypes.data, num_threads)),
        )

        def work(thread: int, keep_alive: object = control) -> None:
            kernel(arguments, thread, None)

        self._work = work
        alarms: list[SimpleQueue[bool]] = [SimpleQueue() for _ in range(1, num_threads)]
        self._asleep = deque(alarms)
        for thread, alarm in enumerate(alarms, start=1):
            helper = threading.Thread(target=_help, args=(work, thread, alarm, self._asleep), daemon=True)
            helper.name = f"radixlm-cpu-{thread}"
            helper.start()
            weakref.finalize(self, alarm.put, False)

    def run(self, program: Program) -> None:
        if program.scratch_floats > self._scratch.shape[1]:
            num_floats = -(-program.scratch_floats // LANES) * LANES
            self._scratch = torch.empty(self.num_threads, num_floats, dtype=torch.float32)
        first = 0
        for end, action in program.pauses:
            if end > first:
                self._run_part(program, first, end)
            first = end
            action()
        if first < program.num_steps:
            self._run_part(program, first, program.num_steps)

    def _run_part(self, program: Program, first: int, end: int) -> None:
        address = ctypes.addressof(ctypes.c_char.from_buffer(program.steps)) + 8 * STEP_WORDS * first
        if torch.autograd.profiler._is_profiler_enabled:  # a step at a time, so that the trace shows each kernel
            for index, kind in enumerate(program.kinds[first:end]):
                with torch.profiler.record_function(f"radixlm::{kind.__name__}"):
                    self._run_steps(address + 8 * STEP_WORDS * index, 1)
        else:
            self._run_steps(address, end - first)

    def _run_steps(self, address: int, num_steps: int) -> None:
        counters = (ctypes.c_int64 * ((self.num_threads + 1) * num_steps))()
        self._control[PROGRAM : SCRATCH_FLOATS + 1] = (
            address,
            num_steps,
            ctypes.addressof(counters),
            self._scratch.data_ptr(),
            self._scratch.shape[1],
        )
        while self._asleep:
            self._asleep.pop().put(True)
        self._work(0)


def _help(work: Callable[[int], None], thread: int, alarm: SimpleQueue[bool], asleep: deque[SimpleQueue[bool]]) -> None:
    while alarm.get():
        work(thread)
        asleep.append(alarm)
