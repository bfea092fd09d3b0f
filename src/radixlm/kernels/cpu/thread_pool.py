"""The threads that run a `CpuGraph`: the calling thread, and workers that sleep when there is nothing to do."""

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np
import torch

from radixlm.kernels.cpu.arguments import (
    CONTROL_WORDS,
    COUNTER_GAP,
    GRAPH,
    LANES,
    LAUNCH_WORDS,
    NUM_ENDED,
    SCRATCH_FLOATS,
    KernelVariant,
    WorkArgs,
)
from radixlm.kernels.cpu.graph import CpuGraph
from radixlm.kernels.cpu.kernel_cache import find_kernel

Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)  # a call lets go of the GIL


class CpuThreadPool:
    """For use by one thread at a time."""

    def __init__(self, num_threads: int) -> None:
        self.num_threads = num_threads
        self._control = control = np.zeros(CONTROL_WORDS, np.int64)
        self._scratch = torch.empty(num_threads, 0, dtype=torch.float32)
        kernel = Kernel(find_kernel(KernelVariant(WorkArgs)))
        arguments = (ctypes.c_int64 * 2)(*WorkArgs(control.ctypes.data, num_threads))

        def work(thread: int, keep_alive: object = control) -> None:
            kernel(arguments, thread, None)

        self._work = work
        wakeups: list[SimpleQueue[bool]] = [SimpleQueue() for _ in range(1, num_threads)]
        self._asleep = deque(wakeups)
        for thread, wakeup in enumerate(wakeups, start=1):
            helper = threading.Thread(target=_help, args=(work, thread, wakeup, self._asleep), daemon=True)
            helper.name = f"radixlm-cpu-{thread}"
            helper.start()
            weakref.finalize(self, wakeup.put, False)

    def run(self, graph: CpuGraph) -> None:
        if graph.scratch_floats > self._scratch.shape[1]:
            num_floats = -(-graph.scratch_floats // LANES) * LANES
            self._scratch = torch.empty(self.num_threads, num_floats, dtype=torch.float32)
        first = 0
        for end, action in graph.callbacks:
            if end > first:
                self._run_part(graph, first, end)
            first = end
            action()
        if first < graph.num_launches:
            self._run_part(graph, first, graph.num_launches)

    def _run_part(self, graph: CpuGraph, first: int, end: int) -> None:
        address = ctypes.addressof(ctypes.c_char.from_buffer(graph.launches)) + 8 * LAUNCH_WORDS * first
        if torch.autograd.profiler._is_profiler_enabled:  # one launch at a time, so that the trace shows each kernel
            for index, kind in enumerate(graph.kinds[first:end]):
                with torch.profiler.record_function(f"radixlm::{kind.__name__.removesuffix('Args')}"):
                    self._run_launches(address + 8 * LAUNCH_WORDS * index, 1)
        else:
            self._run_launches(address, end - first)

    def _run_launches(self, address: int, num_launches: int) -> None:
        counters = (ctypes.c_int64 * ((self.num_threads + 1) * (num_launches + COUNTER_GAP)))()
        self._control[NUM_ENDED] = 0
        self._control[GRAPH : SCRATCH_FLOATS + 1] = (
            address,
            num_launches,
            ctypes.addressof(counters),
            self._scratch.data_ptr(),
            self._scratch.shape[1],
        )
        while self._asleep:
            self._asleep.pop().put(True)
        self._work(0)


def _help(
    work: Callable[[int], None], thread: int, wakeup: SimpleQueue[bool], asleep: deque[SimpleQueue[bool]]
) -> None:
    while wakeup.get():
        work(thread)
        asleep.append(wakeup)
