"""Copies between host and device that never make the host wait."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixlm.kernels.operands import Ints

MIN_PARALLEL_VALUES = 1 << 15  # from which PyTorch copies on all its threads, whose waking costs more than the copy
_PADDING = np.zeros(3, np.int32)


def stage(values: NDArray[Any], device: torch.device) -> Tensor:
    """`values` in host memory that `device` can read on its own. PyTorch keeps it alive until it has."""
    tensor = torch.from_numpy(values)
    if device.type != "cuda":
        return tensor
    if values.size < MIN_PARALLEL_VALUES:
        return tensor.pin_memory()
    pinned = torch.empty(values.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[:] = values
    return pinned


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return stage(values, device).to(device, non_blocking=device.type == "cuda")


def download(tensor: Tensor) -> Tensor:
    """A host copy, to be read only after a later `Fence` has been waited for."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


def join(arrays: Sequence[Ints]) -> Ints:
    """Many arrays as one, so that they travel in one copy. Each begins on a 16-byte boundary."""
    return np.concatenate([part for a in arrays for part in (a.ravel(), _PADDING[: -a.size % 4])], dtype=np.int32)


def split(joined: Tensor, arrays: Sequence[Ints]) -> list[Tensor]:
    """Undo `join` on the device."""
    parts = joined.split([a.size + -a.size % 4 for a in arrays])
    return [part[: a.size].view(a.shape) for part, a in zip(parts, arrays, strict=True)]


class Fence:
    """Marks the work that has been given to the device so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def is_passed(self) -> bool:
        return self._event is None or bool(self._event.query())

    def hold_back(self, device: torch.device) -> None:
        """Make the work that the device is given next wait for it. The host does not wait."""
        if self._event is not None:
            torch.cuda.current_stream(device).wait_event(self._event)


class Lane:
    """A second queue of work, which a GPU runs beside the first. Other devices have only the one."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def follow(self) -> AbstractContextManager[object]:
        """Work that is given in this context goes to the lane, after all that the device has been given so far."""
        if self._stream is None:
            return nullcontext()
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        context: AbstractContextManager[object] = torch.cuda.stream(self._stream)
        return context
