"""Asynchronous copies between host and device, and the events and streams that order them."""

import math
import mmap
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixlm.kernels.operands import Ints

MIN_PARALLEL_VALUES = 1 << 15  # from this size PyTorch wakes all its threads to copy, which is slower
PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister
NUM_TOUCHING_THREADS = 8
_PADDING = np.zeros(3, np.int32)


def stage(values: NDArray[Any], device: torch.device) -> Tensor:
    """Copy `values` to pinned memory, if `device` is a GPU. PyTorch keeps it alive until the device has read it."""
    tensor = torch.from_numpy(values)
    if device.type != "cuda":
        return tensor
    if values.size < MIN_PARALLEL_VALUES:
        return tensor.pin_memory()
    pinned = torch.empty(values.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[:] = values
    return pinned


def allocate_mapped(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory that kernels on `device` can read in place. PyTorch's own would be rounded up to a power of two."""
    mapping = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    memory = np.frombuffer(mapping, np.uint8)
    if device.type == "cuda":  # the driver pins huge pages that are already there six times as fast as untouched ones
        with suppress(OSError):  # a kernel without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
        with ThreadPoolExecutor(NUM_TOUCHING_THREADS) as threads:
            for part in np.array_split(memory[:: mmap.PAGESIZE], NUM_TOUCHING_THREADS):
                threads.submit(part.fill, 0)
        runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        with torch.cuda.device(device):
            torch.cuda.check_error(runtime.cudaHostRegister(memory.ctypes.data, memory.nbytes, PORTABLE_AND_MAPPED))
        weakref.finalize(memory, runtime.cudaHostUnregister, memory.ctypes.data).atexit = False
    return torch.from_numpy(memory).view(dtype).view(shape)


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return stage(values, device).to(device, non_blocking=device.type == "cuda")


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. Read it only after waiting for a `Fence` that was created later."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


def join(arrays: Sequence[Ints]) -> Ints:
    """Many arrays as one, so that they travel in one copy. Each begins on a 16-byte boundary."""
    return np.concatenate([part for a in arrays for part in (a.ravel(), _PADDING[: -a.size % 4])], dtype=np.int32)


def split(joined: Tensor, arrays: Sequence[Ints]) -> list[Tensor]:
    """Undo `join` on the device."""
    parts = joined.split([a.size + -a.size % 4 for a in arrays])
    return [part[: a.size].view(a.shape) for part, a in zip(parts, arrays, strict=True)]


class Fence:
    """A CUDA event after the work queued so far. On other devices it has always passed."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def is_passed(self) -> bool:
        return self._event is None or bool(self._event.query())

    def hold_back(self, device: torch.device) -> None:
        """Make the current stream wait for this event. The host does not wait."""
        if self._event is not None:
            torch.cuda.current_stream(device).wait_event(self._event)


class SideStream:
    """A second CUDA stream, for copies that overlap with compute. On other devices it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def follow(self) -> AbstractContextManager[object]:
        """A context that queues work on this stream, after everything queued on the current stream so far."""
        if self._stream is None:
            return nullcontext()
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        context: AbstractContextManager[object] = torch.cuda.stream(self._stream)
        return context
