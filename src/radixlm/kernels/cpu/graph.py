"""The CPU's counterpart of a CUDA graph: a replayable list of kernel launches, and memory for their activations."""

import ctypes
import math
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, get_type_hints

import numpy as np
import torch
from torch import Tensor

from radixlm.kernels.cpu.arguments import LAUNCH_WORDS, Element, KernelVariant
from radixlm.kernels.cpu.kernel_cache import find_kernel


class CpuGraph:
    """It holds only addresses, so the caller must keep the tensors alive."""

    def __init__(self) -> None:
        self.launches = bytearray()
        self.kinds: list[type] = []  # the type of each launch's arguments
        self.scratch_floats = 0  # that each thread needs
        self.callbacks: list[tuple[int, Callable[[], None]]] = []  # Python to run after that many launches

    def add(self, arguments: tuple[Any, ...], num_tasks: int, stored: Element, scratch_floats: int) -> None:
        kind = type(arguments)
        launch = struct.pack(
            "qq" + _format(kind), find_kernel(KernelVariant(kind, stored)), num_tasks, *_flatten(arguments)
        )
        self.launches += launch.ljust(8 * LAUNCH_WORDS, b"\0")
        self.kinds.append(kind)
        self.scratch_floats = max(self.scratch_floats, scratch_floats)

    def add_callback(self, action: Callable[..., None], tensors: Sequence[Tensor]) -> None:
        self.callbacks.append((self.num_launches, partial(action, *map(_borrow, tensors))))

    @property
    def num_launches(self) -> int:
        return len(self.kinds)


class ActivationArena:
    """Activation memory for recorded graphs. They all share it, since they run one at a time.

    A tensor that is freed during recording gives its block to a later launch, and launches run in the recorded order.
    So a graph needs no more memory than eager execution, and its addresses stay valid.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)  # by size, a power of two

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A tensor of float32 or int32."""
        count = math.prod(shape)
        size = 1 << (count - 1).bit_length()
        free = self._free[size]
        block = free.pop() if free else torch.empty(size, dtype=torch.float32)
        # The array lives exactly as long as the tensor or any view of it does.
        array = block.numpy()[:count].view(np.float32 if dtype == torch.float32 else np.int32).reshape(shape)
        weakref.finalize(array, free.append, block).atexit = False
        return torch.from_numpy(array)


def _borrow(x: Tensor) -> Tensor:
    """A view of `x` that does not keep it alive, so that the arena can reuse its memory for later launches."""
    assert x.is_contiguous()
    if not x.numel():
        return x
    return torch.frombuffer((ctypes.c_char * x.nbytes).from_address(x.data_ptr()), dtype=x.dtype).view(x.shape)


def _flatten(arguments: tuple[Any, ...]) -> list[float]:
    words = []
    for value in arguments:
        if isinstance(value, tuple):
            words += _flatten(value)
        else:
            words.append(value.data_ptr() if isinstance(value, Tensor) else value or 0)
    return words


@cache
def _format(arguments: type) -> str:
    """The `struct` codes of a flattened tuple."""
    hints = get_type_hints(arguments).values()
    return "".join(_format(hint) if hasattr(hint, "_fields") else "d" if hint is float else "q" for hint in hints)
