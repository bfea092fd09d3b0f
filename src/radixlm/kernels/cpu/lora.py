"""`LoraOps` for a CPU: a shrink and an expand launch for each matrix. The kernels are in `jit/lora.py`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from radixlm.kernels.cpu.arguments import GATES, Floats, Ints, KernelVariant
from radixlm.kernels.cpu.backend import Launch
from radixlm.kernels.cpu.kernel_cache import load_kernels
from radixlm.kernels.lora import RANK_BLOCK, LoraOps, LoraStack


class LoraRows(NamedTuple):
    """The arguments that shrink and expand share."""

    low: Floats  # [row, part, rank]
    slots: Ints  # each row's LoRA slot
    ranks: Ints
    num_rows: int
    num_parts: int
    rank: int


class ShrinkArgs(NamedTuple):
    lora: LoraRows
    x: Floats
    down: Floats
    num_inputs: int


class ExpandArgs(NamedTuple):
    lora: LoraRows
    y: Floats
    out: Floats
    up: Floats
    blocks: Ints
    num_outputs: int
    gate: int
    activation: int


class CpuLoraOps(LoraOps):
    def __init__(self, kernels: Any) -> None:
        super().__init__(kernels)
        load_kernels([KernelVariant(ShrinkArgs), KernelVariant(ExpandArgs)])

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def add_terms(self, x: Tensor, y: Tensor, stack: LoraStack, work: Tensor) -> Tensor:
        (_, num_parts, rank, num_inputs), num_rows = stack.down.shape, len(x)
        lora = LoraRows(self.kernels.empty(num_rows, num_parts, rank), work, stack.ranks, num_rows, num_parts, rank)
        out: Tensor = self.kernels.empty(num_rows, stack.width) if stack.gate else y
        expand = ExpandArgs(
            lora, y, out, stack.up, stack.blocks, y.shape[1], GATES[stack.gate], GATES[stack.activation]
        )
        self.kernels.launch(
            Launch(ShrinkArgs(lora, x, stack.down, num_inputs), num_rows * num_parts * rank // RANK_BLOCK),
            Launch(expand, num_rows * len(stack.blocks)),
        )
        return out
