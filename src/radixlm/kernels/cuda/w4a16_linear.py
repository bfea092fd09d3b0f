"""Launches Hopper's kernels for 4-bit weights (`w4a16_hopper.py` and `w4a16_matvec.py`), and chooses their tiles."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from radixlm.kernels.cuda import moe_matmul
from radixlm.kernels.cuda.common import ceil_div, next_power_of_2
from radixlm.kernels.cuda.launcher import Gpu
from radixlm.kernels.cuda.tiling import choose_carveout
from radixlm.kernels.cuda.w4a16_layout import CHUNK, StripMatrix
from radixlm.kernels.moe import ClampedGate, ExpertWeights
from radixlm.kernels.operands import Matrix, Norm, size_class

if TYPE_CHECKING:
    from radixlm.kernels.cuda.backend import CudaKernels

MAX_FUSED_ROWS = 2048  # with more, it pays to dequantize the matrix into scratch memory for cuBLAS


class StripTile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_stages: int
    num_splits: int = 1
    halves: bool = False  # whether a tile that is at most half full is computed as one of half the rows


class VectorTile(NamedTuple):
    num_strips: int
    num_warps: int
    unroll: int = 2  # chunks that a warp loads at once, for each strip


class ExpertRows(NamedTuple):
    """Which pairs each expert gets: see `moe_matmul.py`. One row's picks are not sorted, and have no `counts`."""

    members: Tensor
    counts: Tensor | None
    pairs_per_row: int
    input_weights: Tensor | None
    clamp: ClampedGate | None


class StripLinear:
    def __init__(self, kernels: CudaKernels) -> None:
        self.kernels = kernels

    def tile(self, num_rows: int, matrix: StripMatrix) -> StripTile | None:
        if self.kernels.is_batch_invariant:
            return tile_strips(self.kernels.gpu, size_class(num_rows), *matrix.shape, False)
        if num_rows > MAX_FUSED_ROWS:
            return None
        can_split = not (matrix.gate or matrix.activation)
        return tile_strips(self.kernels.gpu, size_class(num_rows), *matrix.shape, can_split)

    def tile_experts(self, load: float, matrix: StripMatrix) -> StripTile:
        return tile_strip_experts(load, matrix.shape[1])

    def tile_vector(self, num_strips: int, num_picks: int, matrix: StripMatrix) -> VectorTile:
        return tile_vector(self.kernels.gpu, num_strips, num_picks, matrix.shape[1])

    def takes_picks(self, experts: ExpertWeights) -> bool:
        """Whether one row's picks can go to `multiply_experts` unsorted."""
        are_strips = isinstance(experts.up, StripMatrix) and isinstance(experts.down, StripMatrix)
        return are_strips and not experts.held and not self.kernels.is_batch_invariant

    def linear(self, x: Tensor, matrix: StripMatrix, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        kernels, num_rows, adds = self.kernels, x.shape[0], add_to is not None
        is_vector = num_rows == 1 and not kernels.is_batch_invariant
        if norm and (norm.centered or matrix.order is not None or not is_vector):
            x, norm = kernels.normalize(x, norm), None
        if matrix.order is not None:
            x = kernels.quantized.reorder(x, matrix.order)
        if (tile := self.tile(num_rows, matrix)) is None:
            return kernels.linear(x, self._expand(matrix), None, add_to)
        out = x.new_empty(num_rows, matrix.num_outputs) if add_to is None else add_to
        if is_vector:
            self._multiply_row(x, matrix, out, adds, norm)
        elif tile.num_splits == 1:
            self._multiply(x, matrix, out, adds, tile, ceil_div(num_rows, tile.block_m))
        else:
            parts = x.new_empty(num_rows * tile.num_splits, matrix.num_outputs)
            self._multiply(x, matrix, parts, False, tile, ceil_div(num_rows, tile.block_m))
            kernels.launch(
                moe_matmul.combine, (num_rows * ceil_div(matrix.num_outputs, 512), 1), parts, None, out,
                WIDTH=matrix.num_outputs, PICKS=tile.num_splits, ADD=adds, BLOCK=512, num_warps=4,
            )  # fmt: skip
        return out

    def multiply_experts(
        self, x: Tensor, matrix: StripMatrix, out: Tensor, rows: ExpertRows, num_experts: int, load: float
    ) -> None:
        """As `moe_matmul.grouped_matmul`, for experts that get `load` rows each on average."""
        if rows.counts is None:
            self._multiply_row(x, matrix, out, False, None, rows, num_experts)
        else:
            tile, most_used = self.tile_experts(load, matrix), min(num_experts, len(out))
            self._multiply(x, matrix, out, False, tile, most_used + (len(out) - most_used) // tile.block_m, rows)

    def _multiply(
        self, x: Tensor, matrix: StripMatrix, out: Tensor, adds: bool, tile: StripTile, num_tiles: int,
        rows: ExpertRows | None = None,
    ) -> None:  # fmt: skip
        from radixlm.kernels.cuda.w4a16_hopper import strip_matmul

        members, counts, pairs_per_row, input_weights, clamp = rows or (None, None, 1, None, None)
        num_experts, num_rows = (1, len(x)) if members is None else members.shape
        num_programs = num_tiles * ceil_div(matrix.shape[0] // num_experts, tile.block_n) * tile.num_splits
        self.kernels.launch(
            strip_matmul, (num_programs, 1), x, matrix.weight, matrix.scales, matrix.factors, matrix.bias, out,
            num_rows, members, counts, input_weights, **_describe(matrix, out, adds, num_experts, clamp),
            PAIRS_PER_ROW=pairs_per_row, BLOCK_E=max(next_power_of_2(num_experts), 32), BLOCK_M=tile.block_m,
            BLOCK_N=tile.block_n, BLOCK_K=tile.block_k, STAGES=tile.num_stages, SPLITS=tile.num_splits,
            HALVES=tile.halves,
        )  # fmt: skip

    def _multiply_row(
        self, x: Tensor, matrix: StripMatrix, out: Tensor, adds: bool, norm: Norm | None,
        rows: ExpertRows | None = None, num_experts: int = 1,
    ) -> None:  # fmt: skip
        from radixlm.kernels.cuda.w4a16_matvec import strip_matvec

        picks, _, pairs_per_row, _, clamp = rows or (None, None, 1, None, None)
        num_strips, is_first_layer = len(matrix.weight) // num_experts, bool(matrix.gate or matrix.activation)
        tile = self.tile_vector(num_strips, len(out), matrix)
        self.kernels.launch(
            strip_matvec, (num_strips // tile.num_strips, len(out)),
            x, matrix.weight, matrix.scales, matrix.factors, matrix.bias, out,
            *((norm.weight, float(norm.eps)) if norm else (None, 0.0)), picks, matrix.shape[1] // CHUNK,
            **_describe(matrix, out, adds, num_experts, clamp), PAIRS_PER_ROW=pairs_per_row,
            WAITS_FIRST=rows is not None and is_first_layer, STRIPS=tile.num_strips, UNROLL=tile.unroll,
            num_warps=tile.num_warps, maxnreg=64 if tile.num_warps == 16 else None, carveout=choose_carveout(1),
        )  # fmt: skip

    def _expand(self, matrix: StripMatrix) -> Matrix:
        from radixlm.kernels.cuda.w4a16_hopper import expand_strips

        out = self.kernels.empty(*matrix.shape)
        self.kernels.launch(
            expand_strips, (matrix.shape[1] // CHUNK, ceil_div(len(matrix.weight), 8)),
            matrix.weight, matrix.scales, matrix.factors, out,
            INPUTS=matrix.shape[1], HEIGHT=matrix.num_outputs, KIND=matrix.kind, GATE=matrix.gate, STRIPS=8,
        )  # fmt: skip
        return Matrix(out, matrix.bias, matrix.gate, activation=matrix.activation)


def _describe(
    matrix: StripMatrix, out: Tensor, adds: bool, num_experts: int, clamp: ClampedGate | None
) -> dict[str, Any]:
    """The compile-time constants that both products take."""
    return {
        "EXPERTS": num_experts, "INPUTS": matrix.shape[1], "OUTPUTS": out.shape[1], "KIND": matrix.kind, "ADD": adds,
        "HEIGHT": matrix.num_outputs // num_experts, "GATE": matrix.gate, "ACTIVATION": matrix.activation,
        "CLAMP": tuple(map(float, clamp)) if clamp and matrix.gate else None,
    }  # fmt: skip


@cache
def tile_strips(gpu: Gpu, num_rows: int, height: int, width: int, can_split: bool) -> StripTile:
    """For a `size_class` of rows. Measured on an H200.

    A program that starts early goes wherever there is room, so a multiprocessor with room for more than its share gets
    more. The stages are therefore sized to leave no such room.
    """
    block_m = min(max(num_rows, 8), 128)
    num_row_tiles, count = ceil_div(num_rows, block_m), gpu.num_multiprocessors
    is_tall = num_row_tiles * ceil_div(height, 128) > count
    is_long = can_split and width > 2 * height
    block_n = 128 if block_m >= 64 and (is_tall or is_long) else 64
    if block_m == 128 and num_row_tiles == 1 and not is_tall:
        block_m, num_row_tiles = 64, 2
    num_tiles = num_row_tiles * ceil_div(height, block_n)
    room = count * (4 if block_m <= 16 and is_long else 3 if block_m <= 32 else 1 if block_m > block_n else 2)
    splits = next((n for n in (8, 4, 2) if can_split and n * num_tiles <= room and width % (256 * n) == 0), 1)
    if (block_m, block_n) == (64, 128):
        return StripTile(64, 128, min(width, 128), 3, splits)
    sharing = min(ceil_div(num_tiles * splits, count), 4 if block_m * block_n <= 64 * 64 else 2)
    columns = ((gpu.shared_bytes - 2048) // sharing - 1024) // (2 * block_m + block_n * 9 // 16)  # of all stages
    block_k = next((n for n in (256, 128) if n <= min(width // splits, columns // 4)), CHUNK)
    num_stages = min(columns // block_k, 6 if block_k == CHUNK else 4 if sharing == 1 else 5)
    return StripTile(block_m, block_n, block_k, num_stages, splits, 128 < num_rows <= 512)


@cache
def tile_strip_experts(load: float, width: int) -> StripTile:
    """For experts that get `load` rows each on average. Measured on an H200."""
    if load <= 4:
        return StripTile(16, 128, min(width, 128), 4)
    block_m = 32 if load <= 16 else 64 if load <= 64 else 128
    return StripTile(block_m, 128, CHUNK, 4 if block_m == 128 else 5, halves=True)


@cache
def tile_vector(gpu: Gpu, num_strips: int, num_picks: int, width: int) -> VectorTile:
    """Measured on an H200. A matrix whose loads all fit in the registers is read before its input is ready."""
    if num_strips * num_picks <= 2 * gpu.num_multiprocessors and width == 64 * CHUNK:
        return VectorTile(1, 8, 8)
    most = min(48 * gpu.num_multiprocessors // (num_strips * num_picks), width // (5 * CHUNK))
    num_warps = next((n for n in (16, 8, 4) if n <= most), 2)
    return VectorTile(2 if num_warps == 2 and num_strips % 2 == 0 else 1, num_warps)
