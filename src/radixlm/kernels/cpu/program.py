"""A list of kernel launches that can be run again, and the memory for the activations that pass between them."""

from __future__ import annotations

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

from radixlm.kernels.cpu.arguments import STEP_WORDS, Element, Variant
from radixlm.kernels.cpu.library import find_kernel


class Program:
    """It holds addresses. Whoever runs it keeps the tensors behind them alive."""

    def __init__(self) -> None:
        self.steps = bytearray()
        self.kinds: list[type] = []  # of each step's arguments
        self.scratch_floats = 0  # that each thread needs
        self.pauses: list[tuple[int, Callable[[], None]]] = []  # Python to run after that many steps

    def add(self, arguments: tuple[Any, ...], num_tasks: int, stored: Element, scratch_floats: int) -> None:
        kind = type(arguments)
        step = struct.pack("qq" + _format(kind), find_kernel(Variant(kind, stored)), num_tasks, *_flatten(arguments))
        self.steps += step.ljust(8 * STEP_WORDS, b"\0")
        self.kinds.append(kind)
        self.scratch_floats = max(self.scratch_floats, scratch_floats)

    def pause(self, action: Callable[..., None], tensors: Sequence[Tensor]) -> None:
        self.pauses.append((self.num_steps, partial(action, *map(_borrow, tensors))))

    @property
    def num_steps(self) -> int:
        return len(self.kinds)


class Arena:
    """Memory for recorded programs, which all share it, since they run one at a time.

    A tensor that dies during recording gives its block to a later step, and steps run in the order of recording. So
    a program needs as much memory as the same code would if it ran at once, and its addresses stay valid.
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
    """The same memory by its address, so that the arena can give it to later steps."""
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
