"""`LoraOps` for CUDA: a shrink and an expand launch for each matrix, with grids that fit a CUDA graph."""

from functools import partial
from math import gcd

import numpy as np
import torch
from torch import Tensor

from radixlm.kernels.cuda import lora_matmul
from radixlm.kernels.cuda.backend import CudaKernels
from radixlm.kernels.cuda.common import ceil_div, next_power_of_2
from radixlm.kernels.cuda.tiling import choose_carveout
from radixlm.kernels.lora import COLUMN_BLOCK, NO_LORA, RANK_BLOCK, LoraOps, LoraStack
from radixlm.kernels.operands import Ints

TILE_ROWS = 16
SHARE = 512  # the inputs that one program sums
REGISTERS = 128  # left to itself, the assembler saves some by making loads wait for each other


class CudaLoraOps(LoraOps):
    kernels: CudaKernels

    def schedule(self, slots: Ints, num_slots: int) -> Ints:
        """Group rows into tiles by LoRA slot, padded to the worst case. Rows without LoRA need tiles for the gate."""
        num_groups = min(num_slots + 1, len(slots))
        tiles = np.full((num_groups + (len(slots) - num_groups) // TILE_ROWS, 1 + TILE_ROWS), NO_LORA, np.int32)
        rows = slots.argsort(kind="stable")
        ordered = slots[rows]
        places = (np.arange(len(rows)) - ordered.searchsorted(ordered)) % TILE_ROWS
        owners = (places == 0).cumsum() - 1
        tiles[owners, 0], tiles[owners, 1 + places] = ordered, rows
        return tiles

    def add_terms(self, x: Tensor, y: Tensor, stack: LoraStack, work: Tensor) -> Tensor:
        (_, num_parts, rank, num_inputs), num_rows, num_tiles = stack.down.shape, x.shape[0], work.shape[0]
        share = min(SHARE, max(next_power_of_2(num_inputs), 16))
        num_splits, num_blocks = ceil_div(num_inputs, share), stack.blocks.shape[0]
        has_tensor_cores = x.dtype.itemsize == 2 and self.kernels.gpu.capability >= 80
        partials = x.new_empty(num_rows, num_parts, num_splits, rank, dtype=torch.float32)
        out = y.new_empty(num_rows, stack.width) if stack.gate else y
        launch = partial(self.kernels.launch, maxnreg=REGISTERS, carveout=choose_carveout(num_rows))
        launch(
            lora_matmul.shrink, (num_tiles * num_splits * num_parts * (rank // RANK_BLOCK), 1),
            x, stack.down, stack.ranks, work, partials,
            INPUTS=num_inputs, PARTS=num_parts, RANK=rank, SHARE=share, SPLITS=num_splits, BLOCK_M=TILE_ROWS,
            BLOCK_R=RANK_BLOCK, BLOCK_K=share if has_tensor_cores else min(share, 64),
        )  # fmt: skip
        launch(
            lora_matmul.expand, (num_tiles * num_blocks, 1),
            y, out, partials, stack.up, stack.ranks, work, stack.blocks,
            OUTPUTS=y.shape[1], PARTS=num_parts, RANK=rank, SPLITS=num_splits, NUM_BLOCKS=num_blocks,
            ALIGN=gcd(16, *stack.sizes), GATE=stack.gate, ACTIVATION=stack.activation,
            BLOCK_M=TILE_ROWS, BLOCK_S=next_power_of_2(num_splits), BLOCK_R=RANK_BLOCK, BLOCK_N=COLUMN_BLOCK,
            num_warps=4 if num_splits <= 32 else 8, num_stages=1,
        )  # fmt: skip
        return out
