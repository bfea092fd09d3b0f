"""LoRA in plain PyTorch: each row's adapter adds a low-rank term to a matrix's outputs, before any gate.

The device has a fixed number of LoRA slots. Each holds one adapter's A and B for every adapted matrix. In the LoRA
kernels, "slot" always means a LoRA slot.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from radixlm.kernels.operands import Activation, Ints, Matrix, Norm
from radixlm.kernels.reference import ACTIVATIONS, Ops

NO_LORA = -1  # of a row without an adapter
RANK_BLOCK = 16  # ranks are padded with zeros to a multiple of this
COLUMN_BLOCK = 256


@dataclass(frozen=True)
class LoraStack:
    """All slots' A and B for one matrix. Each part of a fused matrix, such as q, k and v, has its own."""

    sizes: tuple[int, ...]  # of the parts; a gated matrix has two equal ones
    gate: Activation | None  # applied after the LoRA term, like `activation`, so the base matrix has neither
    activation: Activation | None
    down: Tensor  # A: [slot, part, rank, input]
    up: Tensor  # B: [slot, rank, output], already scaled
    ranks: Tensor  # int32 [slot, part], padded; 0 for a part that is not adapted. Higher ranks are never read
    blocks: Tensor  # int32 [block, 3]: the part, first column and end of each run of columns, after the gate

    @property
    def width(self) -> int:
        return self.sizes[0] if self.gate else sum(self.sizes)


class LoraOps(Ops):
    @property
    def dtype(self) -> torch.dtype:
        """The dtype of A and B."""
        dtype: torch.dtype = self.kernels.dtype
        return dtype

    def allocate(
        self, num_slots: int, rank: int, num_inputs: int, sizes: tuple[int, ...],
        gate: Activation | None, activation: Activation | None,
    ) -> LoraStack:  # fmt: skip
        assert not gate or sizes == sizes[:1] * 2
        device, rank = self.kernels.device, pad_rank(rank)
        parts = sizes[:1] if gate else sizes
        blocks = [
            (part, first, min(first + COLUMN_BLOCK, end))
            for part, (size, end) in enumerate(zip(parts, accumulate(parts), strict=True))
            for first in range(end - size, end, COLUMN_BLOCK)
        ]
        return LoraStack(
            sizes, gate, activation,
            down=torch.empty(num_slots, len(sizes), rank, num_inputs, dtype=self.dtype, device=device),
            up=torch.empty(num_slots, rank, sum(sizes), dtype=self.dtype, device=device),
            ranks=torch.zeros(num_slots, len(sizes), dtype=torch.int32, device=device),
            blocks=torch.tensor(blocks, dtype=torch.int32, device=device),
        )  # fmt: skip

    def schedule(self, slots: Ints, num_slots: int) -> Ints:
        """The work list, given each row's LoRA slot. Its shape depends only on the numbers of rows and slots."""
        return slots

    def linear(
        self, x: Tensor, matrix: Matrix, stack: LoraStack, work: Tensor, norm: Norm | None, add_to: Tensor | None
    ) -> Tensor:
        """`Kernels.linear` plus each row's LoRA term. `matrix` may be quantized."""
        assert add_to is None or not (stack.gate or stack.activation)
        if norm:
            x = self.kernels.normalize(x, norm)
        return self.add_terms(x, self.kernels.linear(x, matrix, add_to=add_to), stack, work)

    def add_terms(self, x: Tensor, y: Tensor, stack: LoraStack, work: Tensor) -> Tensor:
        """y + up(down(x)), then the gate or activation. Without a gate the result is `y`, changed in place."""
        total = y.float()
        for slot in set(work.tolist()) - {NO_LORA}:  # waits for the device
            rows = (work == slot).nonzero()[:, 0]
            ups, outputs = stack.up[slot].split(list(stack.sizes), dim=1), total.split(list(stack.sizes), dim=1)
            for rank, down, up, out in zip(stack.ranks[slot].tolist(), stack.down[slot], ups, outputs, strict=True):
                out[rows] += x[rows].float() @ down[:rank].float().T @ up[:rank].float()
        if stack.gate:
            a, b = total.chunk(2, dim=1)
            return (ACTIVATIONS[stack.gate](a) * b).to(y.dtype)
        return y.copy_(ACTIVATIONS[stack.activation](total) if stack.activation else total)


def pad_rank(rank: int) -> int:
    return rank + -rank % RANK_BLOCK
