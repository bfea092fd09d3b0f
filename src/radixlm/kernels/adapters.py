"""Low-rank adapters: the term that a row's adapter adds to a matrix's outputs, before any gate.

The device has a fixed number of seats, and each holds one adapter's factors for every adapted matrix.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from radixlm.kernels.operands import Activation, Ints, Matrix, Norm
from radixlm.kernels.reference import ACTIVATIONS, Kit

NO_SEAT = -1  # of a row without an adapter
RANK_BLOCK = 16  # ranks are padded with zeros to a multiple of this
COLUMN_BLOCK = 256


@dataclass(frozen=True)
class Stack:
    """Every seat's factors for one matrix, whose outputs are several parts with factors of their own."""

    sizes: tuple[int, ...]  # of the parts; a gated matrix has two equal ones
    gate: Activation | None  # it and the activation come after the term, so the matrix itself has neither
    activation: Activation | None
    down: Tensor  # [seat, part, rank, input]
    up: Tensor  # [seat, rank, output], already scaled
    ranks: Tensor  # int32 [seat, part], padded; 0 where the adapter leaves a part alone. The rest is never read
    blocks: Tensor  # int32 [block, 3]: the part, first column and end of each run of columns, after the gate

    @property
    def width(self) -> int:
        return self.sizes[0] if self.gate else sum(self.sizes)


class Adapters(Kit):
    @property
    def dtype(self) -> torch.dtype:
        """Of the factors."""
        dtype: torch.dtype = self.kernels.dtype
        return dtype

    def allocate(
        self, num_seats: int, rank: int, num_inputs: int, sizes: tuple[int, ...],
        gate: Activation | None, activation: Activation | None,
    ) -> Stack:  # fmt: skip
        assert not gate or sizes == sizes[:1] * 2
        device, rank = self.kernels.device, pad_rank(rank)
        parts = sizes[:1] if gate else sizes
        blocks = [
            (part, first, min(first + COLUMN_BLOCK, end))
            for part, (size, end) in enumerate(zip(parts, accumulate(parts), strict=True))
            for first in range(end - size, end, COLUMN_BLOCK)
        ]
        return Stack(
            sizes, gate, activation,
            down=torch.empty(num_seats, len(sizes), rank, num_inputs, dtype=self.dtype, device=device),
            up=torch.empty(num_seats, rank, sum(sizes), dtype=self.dtype, device=device),
            ranks=torch.zeros(num_seats, len(sizes), dtype=torch.int32, device=device),
            blocks=torch.tensor(blocks, dtype=torch.int32, device=device),
        )  # fmt: skip

    def schedule(self, seats: Ints, num_seats: int) -> Ints:
        """The work list for rows with these seats. Its shape depends only on how many rows and seats there are."""
        return seats

    def linear(
        self, x: Tensor, matrix: Matrix, stack: Stack, work: Tensor, norm: Norm | None, add_to: Tensor | None
    ) -> Tensor:
        """`Kernels.linear` with each row's term. `matrix` may be of any kind."""
        assert add_to is None or not (stack.gate or stack.activation)
        if norm:
            x = self.kernels.normalize(x, norm)
        return self.add_terms(x, self.kernels.linear(x, matrix, add_to=add_to), stack, work)

    def add_terms(self, x: Tensor, y: Tensor, stack: Stack, work: Tensor) -> Tensor:
        """y + up(down(x)), then the gate or activation. Without a gate the result is `y`, changed in place."""
        total = y.float()
        for seat in set(work.tolist()) - {NO_SEAT}:  # waits for the device
            rows = (work == seat).nonzero()[:, 0]
            ups, outputs = stack.up[seat].split(list(stack.sizes), dim=1), total.split(list(stack.sizes), dim=1)
            for rank, down, up, out in zip(stack.ranks[seat].tolist(), stack.down[seat], ups, outputs, strict=True):
                out[rows] += x[rows].float() @ down[:rank].float().T @ up[:rank].float()
        if stack.gate:
            a, b = total.chunk(2, dim=1)
            return (ACTIVATIONS[stack.gate](a) * b).to(y.dtype)
        return y.copy_(ACTIVATIONS[stack.activation](total) if stack.activation else total)


def pad_rank(rank: int) -> int:
    return rank + -rank % RANK_BLOCK
