"""Linear layers on `matmul_hopper.py`: decides which products it gets, chooses their tiles, and launches it."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from radixlm.kernels.cuda.common import ceil_div
from radixlm.kernels.cuda.driver import BOX_BYTES
from radixlm.kernels.cuda.launcher import Aligned, TensorMap
from radixlm.kernels.cuda.quant_linear import MIN_W8A8_ROWS, QuantizedMatrix
from radixlm.kernels.operands import Matrix, Norm, size_class

if TYPE_CHECKING:
    from radixlm.kernels.cuda.backend import CudaKernels

MAX_SPLITS = 8
RING_BYTES = 200 << 10  # of shared memory, for the stages
ROW_FP8_ROWS = range(17, 129)  # where it beats the other kernels for FP8 with a scale for each row


class HopperTile(NamedTuple):
    block_m: int
    block_n: int  # rows of the weights, so with a gate twice the outputs


class Activations(NamedTuple):
    values: Tensor  # quantized ones may have more rows than count, since TMA is slow to read past a matrix's end
    scales: Tensor | None = None


class ExpertTiles(NamedTuple):
    """The experts' pairs (see `moe_matmul.py`) in tiles, each of one expert."""

    pairs: Tensor  # int32 [tile, row], padded with -1
    experts: Tensor  # int32: the number of tiles in use, then each one's expert
    height: int  # rows of the weights from one expert to the next
    pairs_per_row: int  # of the inputs


class ItemPlan(NamedTuple):
    time: float  # estimated, in microseconds
    num_whole: int  # see `matmul_hopper_tiles.py`
    num_splits: int
    num_items: int


# Microseconds for a tile's step in block-FP8. These and the constants in `plan_items` were fitted to times on an H200.
STEP_TIMES = {
    HopperTile(64, 64): 0.19,
    HopperTile(64, 128): 0.27,
    HopperTile(64, 256): 0.55,
    HopperTile(128, 128): 0.38,
    HopperTile(128, 256): 0.72,
}


class HopperLinear:
    def __init__(self, kernels: CudaKernels) -> None:
        self.kernels = kernels

    def can_multiply(self, matrix: Matrix) -> bool:
        kernels, weight = self.kernels, matrix.weight
        if not kernels.gpu.has_hopper_attention or kernels.is_batch_invariant or kernels.dtype.itemsize != 2:
            return False
        has_format = matrix.rounds_inputs if isinstance(matrix, QuantizedMatrix) else type(matrix) is Matrix
        return has_format and matrix.order is None and len(weight) % 32 == 0 and _count_bytes(matrix) % BOX_BYTES == 0

    def suits(self, num_rows: int, matrix: Matrix) -> bool:
        """Whether this kernel is the fastest for a dense layer. In 16 bits, cuBLAS is as fast."""
        if not isinstance(matrix, QuantizedMatrix) or not self.can_multiply(matrix):
            return False
        if matrix.kind == "int8":
            return num_rows >= MIN_W8A8_ROWS
        return num_rows > 1 if matrix.has_groups else num_rows in ROW_FP8_ROWS

    def tile(self, num_rows: int, matrix: Matrix, min_block_n: int = 0) -> tuple[float, HopperTile]:
        """The best tile for the `size_class` of `num_rows`, after its estimated time."""
        shape = size_class(num_rows), len(matrix.weight), _count_bytes(matrix) // BOX_BYTES
        return _choose_tile(self.kernels.gpu.num_multiprocessors, *shape, min_block_n)

    def linear(self, x: Tensor, matrix: Matrix, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        _, tile = self.tile(len(x), matrix)
        return self._project(tile, len(x), self._prepare(x, matrix, norm), matrix, add_to)

    def can_fuse(self, num_rows: int, up: Matrix, down: Matrix) -> bool:
        """Whether `up` should quantize its outputs for `down`. That takes tiles that hold whole groups of them."""
        if not (isinstance(down, QuantizedMatrix) and down.has_groups):
            return False
        if not (self.suits(num_rows, up) and self.suits(num_rows, down)):
            return False
        saved = 2 + 3 * size_class(num_rows) * down.num_inputs / 4e6  # microseconds, of a launch and its bytes
        return self.tile(num_rows, up, 256)[0] < self.tile(num_rows, up)[0] + saved

    def mlp(self, x: Tensor, up: Matrix, down: Matrix, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        assert isinstance(down, QuantizedMatrix)
        inner = self.kernels.quantized.allocate_inputs(len(x), down)
        out = Activations(inner[0][: len(x)], inner[1])
        self.multiply(self.tile(len(x), up, 256)[1], self._prepare(x, up, norm), up, out)
        return self._project(self.tile(len(x), down)[1], len(x), Activations(*inner), down, add_to)

    def multiply(
        self, tile: HopperTile, x: Activations, matrix: Matrix, out: Activations, adds: bool = False,
        experts: ExpertTiles | None = None,
    ) -> None:  # fmt: skip
        """If `out` has scales, the result is quantized as the input of a block-FP8 matrix."""
        from radixlm.kernels.cuda.matmul_hopper import pipelined_matmul

        kernels, weight, (num_rows, num_outputs) = self.kernels, matrix.weight.view(x.values.dtype), out.values.shape
        room, num_steps = kernels.gpu.num_multiprocessors, _count_bytes(matrix) // BOX_BYTES
        scales: tuple[Tensor | None, ...] = (None,) * 4
        if isinstance(matrix, QuantizedMatrix):
            both = (x.scales, matrix.scales)
            scales = (*both, None, None) if matrix.has_groups else (None, None, *both)
        inputs: Tensor | TensorMap = x.values
        work: tuple[Tensor | int | None, ...]
        if experts:
            num_programs, work = room, (None, None, 0, 1, experts.pairs, experts.experts, experts.height)
        else:
            _, num_whole, num_splits, num_items = plan_items(room, tile, num_rows, len(weight), num_steps)
            partials = weight.new_empty(max(num_items - num_whole, 1), *tile, dtype=torch.float32)
            num_programs = min(num_items, room)
            work = (partials, kernels.counters, num_whole, num_splits, None, None, 0)
            inputs = TensorMap(x.values, tile.block_m)
        kernels.launch(
            pipelined_matmul, (num_programs, 1), inputs, TensorMap(weight, tile.block_n // 2), *scales, matrix.bias,
            *out, num_rows, Aligned(num_outputs), num_steps, *work,
            GATE=matrix.gate, ACTIVATION=matrix.activation, ADD=adds,
            PAIRS_PER_ROW=experts.pairs_per_row if experts else 1, BLOCK_M=tile.block_m,
            STAGES=RING_BYTES // (sum(tile) * BOX_BYTES), maxnreg=168 if tile.block_m > 64 else 160,
        )  # fmt: skip

    def _prepare(self, x: Tensor, matrix: Matrix, norm: Norm | None) -> Activations:
        if norm and (norm.centered or not isinstance(matrix, QuantizedMatrix)):
            x, norm = self.kernels.normalize(x, norm), None
        if not isinstance(matrix, QuantizedMatrix):
            return Activations(x)
        gain, eps = (norm.weight, float(norm.eps)) if norm else (None, 0.0)
        return Activations(*self.kernels.quantized.round(x, matrix, gain, eps, for_tma=True))

    def _project(
        self, tile: HopperTile, num_rows: int, x: Activations, matrix: Matrix, add_to: Tensor | None
    ) -> Tensor:
        num_outputs = len(matrix.weight) // (2 if matrix.gate else 1)
        out = self.kernels.empty(num_rows, num_outputs) if add_to is None else add_to
        self.multiply(tile, x, matrix, Activations(out), add_to is not None)
        return out


def _count_bytes(matrix: Matrix) -> int:
    """Of one row."""
    return matrix.weight.shape[1] * matrix.weight.itemsize


@cache
def _choose_tile(room: int, num_rows: int, height: int, num_steps: int, min_block_n: int) -> tuple[float, HopperTile]:
    tiles = [tile for tile in STEP_TIMES if tile.block_n >= min_block_n and tile.block_m <= max(num_rows, 64)]
    return min((plan_items(room, tile, num_rows, height, num_steps).time, tile) for tile in tiles)


@lru_cache(maxsize=4096)
def plan_items(room: int, tile: HopperTile, num_rows: int, height: int, num_steps: int) -> ItemPlan:
    """The fastest way to split the tiles that are left after whole waves on `room` multiprocessors."""
    num_row_tiles = ceil_div(num_rows, tile.block_m)
    num_waves, num_left = divmod(num_row_tiles * ceil_div(height, tile.block_n), room)

    def time_wave(num_items: int, num_splits: int) -> float:
        reading = max(num_items, 100) * tile.block_n * BOX_BYTES / num_row_tiles / 4.4e6  # fewer do not fill the bus
        steps = ceil_div(num_steps, num_splits) * max(STEP_TIMES[tile], reading)
        summing = 2.3 + num_splits * min(num_rows, tile.block_m) * tile.block_n / 17400 if num_splits > 1 else 0
        return steps + tile.block_m * tile.block_n / 6900 + summing

    choices = range(1, max(min(room // max(num_left, 1), MAX_SPLITS, num_steps // 4), 1) + 1)
    time, num_splits = min((time_wave(num_left * n, n), n) for n in choices) if num_left else (0.0, 1)
    num_whole = num_waves * room + num_left * (num_splits == 1)
    time += num_waves * time_wave(room, 1)
    return ItemPlan(time, num_whole, num_splits, num_waves * room + num_left * num_splits)
