"""`Adapters` for a CPU: two steps for each matrix, with tasks that take one row. `jit/adapters.py` has the kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from radixlm.kernels.adapters import RANK_BLOCK, Adapters, Stack
from radixlm.kernels.cpu.arguments import GATES, Floats, Ints, Variant
from radixlm.kernels.cpu.backend import Step
from radixlm.kernels.cpu.library import load_kernels


class Seated(NamedTuple):
    """A part of the next two."""

    low: Floats  # [row, part, rank]
    seats: Ints  # by row
    ranks: Ints
    num_rows: int
    num_parts: int
    rank: int


class Shrink(NamedTuple):
    seated: Seated
    x: Floats
    down: Floats
    num_inputs: int


class Expand(NamedTuple):
    seated: Seated
    y: Floats
    out: Floats
    up: Floats
    blocks: Ints
    num_outputs: int
    gate: int
    activation: int


class CpuAdapters(Adapters):
    def __init__(self, kernels: Any) -> None:
        super().__init__(kernels)
        load_kernels([Variant(Shrink), Variant(Expand)])

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def add_terms(self, x: Tensor, y: Tensor, stack: Stack, work: Tensor) -> Tensor:
        (_, num_parts, rank, num_inputs), num_rows = stack.down.shape, len(x)
        seated = Seated(self.kernels.empty(num_rows, num_parts, rank), work, stack.ranks, num_rows, num_parts, rank)
        out: Tensor = self.kernels.empty(num_rows, stack.width) if stack.gate else y
        expand = Expand(seated, y, out, stack.up, stack.blocks, y.shape[1], GATES[stack.gate], GATES[stack.activation])
        self.kernels.launch(
            Step(Shrink(seated, x, stack.down, num_inputs), num_rows * num_parts * rank // RANK_BLOCK),
            Step(expand, num_rows * len(stack.blocks)),
        )
        return out
