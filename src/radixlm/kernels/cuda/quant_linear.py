"""Quantized linear layers on CUDA: packs the weights, and chooses among the kernels of `quant_matmul.py`.

With few rows, where reading the weights is the limit, they are dequantized in registers. With more, the matrix is
dequantized into scratch memory for cuBLAS. A scheme that quantizes the inputs too goes to the FP8 or int8 tensor cores
(`w8a8.py`), where the GPU has them and the number of rows makes that pay.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from radixlm.kernels.cuda import matmul, quant_matmul, w8a8
from radixlm.kernels.cuda.common import ceil_div, next_power_of_2
from radixlm.kernels.cuda.launcher import Aligned, Gpu
from radixlm.kernels.cuda.tiling import MatmulTile, choose_carveout
from radixlm.kernels.operands import Activation, Matrix, Norm, size_class
from radixlm.kernels.quantized import BLOCK_COLUMNS, BLOCK_ROWS, CODE_BITS, MIN_GROUP, Kind, Quantized

if TYPE_CHECKING:
    from radixlm.kernels.cuda.backend import CudaKernels

HELD_AS_INT8 = ("q5_0", "q6_k", "iq4_nl", "iq4_xs")
WITH_MINS = ("q4_k", "q5_k")
MAX_ROUNDED_INPUTS = 1 << 16  # a row that is rounded is held in one program's registers
# The numbers of rows for which block-FP8 and int8 round their inputs in `linear_hopper.py`'s absence. They are
# estimates. With fewer, reading the weights is the limit. With more, cuBLAS in 16 bits may beat block-FP8 in Triton.
MIN_W8A8_ROWS, MAX_BLOCK_FP8_ROWS = 33, 1024
MIN_WIDE_GROUP = 128  # from this size on, 32 bits for each group cost under 3% more memory than 16 do


@dataclass(frozen=True)
class QuantizedMatrix(Matrix):
    scales: Tensor
    kind: Kind
    num_inputs: int
    group_size: int  # as the kernels count it
    rounds_inputs: bool  # whether it may, on this GPU. Its int8 codes are then signed

    @property
    def has_groups(self) -> bool:
        return self.group_size < self.num_inputs


class QuantizedLinear:
    def __init__(self, kernels: CudaKernels) -> None:
        self.kernels = kernels
        self.multiplies_fp8 = self.converts_fp8 = kernels.gpu.has_fp8
        self._one = torch.ones((), device=kernels.device)

    def pack(self, parts: Sequence[Quantized], bias: Tensor | None, gate: Activation | None) -> QuantizedMatrix:
        """The parts have one format and group size, and a width that is a multiple of 32."""
        device, sizes = self.kernels.device, [len(part) for part in parts]
        parts = [part.to(device).to_int8() if part.kind in HELD_AS_INT8 else part for part in parts]
        first = parts[0]
        group_size = MIN_GROUP if first.kind == "nvfp4" else first.group_size
        weight = torch.empty(sum(sizes), first.codes.shape[1], dtype=torch.uint8, device=device)
        for target, part in zip(weight.split(sizes), parts, strict=True):
            target.copy_(part.codes if CODE_BITS[part.kind] == 8 else _shuffle(part.codes.to(device)))
        scales = torch.cat([_encode_scales(part, device) for part in parts])
        rounds_inputs = all(self._can_round(part, 2 if gate and len(parts) == 1 else 1) for part in parts)
        if rounds_inputs and first.kind == "int8":
            weight ^= 128
        return QuantizedMatrix(
            weight.view(torch.int32),
            None if bias is None else bias.to(device, self.kernels.dtype),
            gate, scales, first.kind, first.shape[1], first.block_size if first.kind in WITH_MINS else group_size,
            rounds_inputs, order=None if first.order is None else first.order.to(device),
        )  # fmt: skip

    def _can_round(self, matrix: Quantized, num_halves: int) -> bool:
        if not matrix.rounds_inputs or self.kernels.dtype.itemsize != 2 or matrix.shape[1] > MAX_ROUNDED_INPUTS:
            return False
        is_by_row, is_ampere_to_hopper = matrix.scales.shape[1] == 1, 80 <= self.kernels.gpu.capability <= 90
        if matrix.kind == "int8":
            return is_by_row and matrix.zeros is None and is_ampere_to_hopper
        has_whole_blocks = matrix.has_blocks and len(matrix) % (num_halves * BLOCK_ROWS) == 0
        is_by_block = has_whole_blocks and matrix.group_size == BLOCK_COLUMNS
        return matrix.kind == "fp8" and self.multiplies_fp8 and (is_by_row or (is_by_block and is_ampere_to_hopper))

    def describe(self, matrix: QuantizedMatrix) -> dict[str, Any]:
        """The compile-time constants of a kernel that reads `matrix`."""
        kind = "sint8" if matrix.kind == "int8" and matrix.rounds_inputs else matrix.kind
        return {"KIND": kind, "GROUP": matrix.group_size, "NATIVE": self.converts_fp8}

    def rounds(self, num_rows: int, matrix: QuantizedMatrix) -> bool:
        """Whether to quantize the inputs too, for the 8-bit tensor cores."""
        if not matrix.rounds_inputs:
            return False
        if matrix.has_groups:
            return MIN_W8A8_ROWS <= num_rows <= MAX_BLOCK_FP8_ROWS
        return num_rows >= (2 if matrix.kind == "fp8" else MIN_W8A8_ROWS)

    def tile(self, num_rows: int, matrix: QuantizedMatrix) -> MatmulTile | None:
        gpu, shape = self.kernels.gpu, (size_class(num_rows), len(matrix.weight), matrix.num_inputs)
        if not self.rounds(num_rows, matrix):
            is_large = matrix.weight.nbytes > 48 << 20 and len(matrix.weight) > 32 * gpu.num_multiprocessors
            if num_rows == 1 and matrix.kind == "fp8" and matrix.has_groups and is_large:
                num_warps = 2 if len(matrix.weight) > matrix.num_inputs else 4  # measured on an H200
                return MatmulTile(1, math.gcd(len(matrix.weight), 4), 512 * num_warps, num_warps, 1, 0)
            return tile_quantized(gpu, *shape, matrix.kind, self.kernels.dtype.itemsize)
        if matrix.kind == "fp8" and not matrix.has_groups:
            return tile_quantized(gpu, *shape, matrix.kind, 1)
        return tile_w8a8(gpu, *shape, matrix.has_groups)

    def embed(self, token_ids: Tensor, matrix: QuantizedMatrix, scale: float, add_to: Tensor | None) -> Tensor:
        num_rows, width = len(token_ids), matrix.num_inputs
        out = matrix.weight.new_empty(num_rows, width, dtype=self.kernels.dtype) if add_to is None else add_to
        block_k = min(width & -width, 256)
        self.kernels.launch(
            quant_matmul.quant_embed, (ceil_div(num_rows, 16), width // block_k),
            token_ids, matrix.weight, matrix.scales, out, num_rows, float(scale),
            INPUTS=width, **self.describe(matrix), ADD=add_to is not None, BLOCK_N=16, BLOCK_K=block_k, overlap=False,
        )  # fmt: skip
        return out

    def linear(self, x: Tensor, matrix: QuantizedMatrix, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        return self._multiply(x, matrix, norm, add_to, self.tile(x.shape[0], matrix), x.dtype)

    def logits(self, x: Tensor, matrix: QuantizedMatrix, norm: Norm | None) -> Tensor:
        """In float32. A head is too large to dequantize into scratch memory, so many rows get the tile of fewer."""
        if (tile := self.tile(x.shape[0], matrix)) is None:
            tile = self.tile(256, matrix) or self.tile(32, matrix)
            assert tile
            tile = tile._replace(num_splits=1)
        return self._multiply(x, matrix, norm, None, tile, torch.float32)

    def _multiply(
        self, x: Tensor, matrix: QuantizedMatrix, norm: Norm | None, add_to: Tensor | None, tile: MatmulTile | None,
        dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        kernels, num_rows, height = self.kernels, x.shape[0], len(matrix.weight)
        is_vector = tile is not None and tile.block_m == 1
        rounds = self.rounds(num_rows, matrix)
        if norm and (norm.centered or matrix.order is not None or not (is_vector or rounds)):
            x, norm = kernels.normalize(x, norm), None
        if matrix.order is not None:
            x = self.reorder(x, matrix.order)
        if tile is None and not rounds:
            return kernels.linear(x, self._expand(matrix), None, add_to)

        gain = (norm.weight, float(norm.eps)) if norm else (None, 0.0)
        num_outputs = height // 2 if matrix.gate else height
        out = x.new_empty(num_rows, num_outputs, dtype=dtype) if add_to is None else add_to
        launch = partial(
            kernels.launch, GATE=matrix.gate, ADD=add_to is not None, ACTIVATION=matrix.activation,
            carveout=choose_carveout(num_rows),
        )  # fmt: skip
        weight, x_scales = matrix.weight, None
        if rounds:
            x, x_scales = self.round(x, matrix, *gain)
            weight = weight.view(x.dtype)
        if tile is None:  # bfloat16 has the range for sums that are not yet scaled
            sums = torch._scaled_mm(x, weight.T, self._one, self._one, out_dtype=torch.bfloat16, use_fast_accum=True)
            launch(
                quant_matmul.rescale, (ceil_div(num_rows, 4) * ceil_div(num_outputs, 1024), 1),
                sums, x_scales, matrix.scales, matrix.bias, out, num_rows, OUTPUTS=num_outputs, BLOCK_M=4, BLOCK=1024,
            )  # fmt: skip
            return out

        num_programs = ceil_div(num_rows, tile.block_m) * ceil_div(height, tile.block_n) * tile.num_splits
        width = num_outputs if num_outputs % 16 else Aligned(num_outputs)
        shared: tuple[Tensor | None, ...] = (None, None)
        if tile.num_splits > 1:
            shared = (out.new_empty(num_programs, tile.block_n * tile.block_m, dtype=torch.float32), kernels.counters)
        launch = partial(
            launch, BLOCK_N=tile.block_n, BLOCK_K=tile.block_k, num_warps=tile.num_warps, num_stages=tile.num_stages
        )
        if rounds and matrix.has_groups:
            launch(
                matmul.matmul, (num_programs, 1), x, weight, matrix.bias, out, num_rows, width,
                Aligned(matrix.num_inputs), tile.prefetch, *shared, matrix.scales, x_scales,
                BLOCK_M=tile.block_m, SPLITS=tile.num_splits,
            )  # fmt: skip
            return out
        launch = partial(
            launch, quant_matmul.quant_matvec if is_vector else quant_matmul.quant_matmul, (num_programs, 1),
            x, weight, matrix.scales, matrix.bias, out, tile.prefetch,
            INPUTS=matrix.num_inputs, **self.describe(matrix),
        )  # fmt: skip
        if is_vector:
            launch(*gain, OUTPUTS=num_outputs, maxnreg=128)
        else:
            launch(width, num_rows, x_scales, *shared, BLOCK_M=tile.block_m, SPLITS=tile.num_splits)
        return out

    def reorder(self, x: Tensor, orders: Tensor, picks: Tensor | None = None, num_picks: int = 1) -> Tensor:
        out = x.new_empty(x.shape[0] * num_picks, x.shape[1])
        self.kernels.launch(
            quant_matmul.reorder, (out.shape[0], ceil_div(x.shape[1], 1024)), x, orders, picks, out,
            WIDTH=x.shape[1], PICKS=num_picks, PICKS_STRIDE=0 if picks is None else picks.shape[1], BLOCK=1024,
            carveout=choose_carveout(x.shape[0]),
        )  # fmt: skip
        return out

    def allocate_inputs(self, num_rows: int, matrix: QuantizedMatrix) -> tuple[Tensor, Tensor]:
        """Room for the codes of `matrix`'s inputs, in whole tiles of rows, and for their scales."""
        dtype = torch.float8_e4m3fn if matrix.kind == "fp8" else torch.int8
        codes = matrix.weight.new_empty(num_rows + -num_rows % 128, matrix.num_inputs, dtype=dtype)
        return codes, codes.new_empty(num_rows, matrix.scales.shape[1], dtype=torch.float32)

    def round(
        self, x: Tensor, matrix: QuantizedMatrix, gain: Tensor | None = None, eps: float = 0.0, for_tma: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The codes and scales of x as an input of `matrix`, after an RMS norm if there is a `gain`.

        With `for_tma`, the codes keep their spare rows, and the scales are stored as [group, row].
        """
        (num_rows, width), (codes, scales) = x.shape, self.allocate_inputs(x.shape[0], matrix)
        block = min(next_power_of_2(width), 2048) if matrix.has_groups and gain is None else next_power_of_2(width)
        self.kernels.launch(
            w8a8.quantize_rows, (num_rows, ceil_div(width, block)), x, gain, codes.view(torch.uint8), scales, eps,
            WIDTH=width, **self.describe(matrix), BLOCK=block, BY_GROUP=for_tma,
            num_warps=min(max(block // 512, 2), 16),
        )  # fmt: skip
        return codes if for_tma else codes[:num_rows], scales

    def _expand(self, matrix: QuantizedMatrix) -> Matrix:
        height, width = len(matrix.weight), matrix.num_inputs
        out, block_k = matrix.weight.new_empty(height, width, dtype=self.kernels.dtype), min(width & -width, 256)
        self.kernels.launch(
            quant_matmul.expand, (ceil_div(height, 16) * (width // block_k), 1),
            matrix.weight, matrix.scales, out, height,
            INPUTS=width, **self.describe(matrix), BLOCK_N=16, BLOCK_K=block_k,
        )  # fmt: skip
        return Matrix(out, matrix.bias, matrix.gate, activation=matrix.activation)


@cache
def tile_quantized(gpu: Gpu, num_rows: int, height: int, width: int, kind: Kind, itemsize: int) -> MatmulTile | None:
    """For a `size_class` of rows whose inputs have `itemsize` bytes. None leaves it to cuBLAS."""
    if num_rows == 1 and kind not in ("fp4", "nvfp4", *WITH_MINS):
        return _tile_matvec(height, width, kind)
    if num_rows == 256 and itemsize == 1 and gpu.capability == 90 and height >= 16384 and width % 128 == 0:
        return MatmulTile(256, 128, 128, 8, 4, 0)  # such a tall matrix is gated, and our kernel fuses the gate
    if num_rows > (256 if itemsize > 1 else 128) and (itemsize > 1 or height % 16 == 0):
        return None
    if itemsize == 4 or gpu.capability < 80:
        return MatmulTile(16, 64, 32, 4, 2, 0) if num_rows <= 32 else None
    block_m = min(max(num_rows, 16), 128 if num_rows != 192 else 64)
    # Dequantizing costs arithmetic, so it needs several programs on each multiprocessor: one dequantizes while another
    # multiplies. With many rows, only narrow tiles leave room for that.
    is_heavy = itemsize == 2 and block_m == 128
    block_n = 128 if num_rows > 32 and height >= 128 * gpu.num_multiprocessors and not is_heavy else 64
    num_tiles = ceil_div(num_rows, block_m) * ceil_div(height, block_n)
    block_k = 64 if is_heavy and num_tiles > 4 * gpu.num_multiprocessors else 128
    block_k = min(256 if itemsize == 1 and block_m <= 32 else block_k, width & -width)
    room = gpu.num_multiprocessors * (4 if itemsize == 2 and block_m <= 32 else 2 if block_m <= 64 or is_heavy else 1)
    splits = next((n for n in (8, 4, 2) if n * num_tiles <= room and width % (2 * n * block_k) == 0), 1)
    stage_bytes = block_k * (block_m * itemsize + block_n * CODE_BITS[kind] // 8)
    num_stages = min(max(min(gpu.shared_bytes * 3 // 4, (120 if is_heavy else 100) << 10) // stage_bytes, 2), 4)
    return MatmulTile(block_m, block_n, block_k, 8 if block_n == 128 else 4, num_stages, 1024, splits)


@cache
def tile_w8a8(gpu: Gpu, num_rows: int, height: int, width: int, has_groups: bool) -> MatmulTile:
    """For 8-bit inputs without cuBLAS. Not measured: it follows the measured tiles of per-row FP8."""
    block_k, num_multiprocessors = min(width & -width, 128), gpu.num_multiprocessors
    is_hopper, block_m = gpu.capability == 90, 64 if num_rows <= 64 or num_rows == 192 else 128
    if is_hopper and not has_groups and num_rows // 256 * (height // 128) >= num_multiprocessors:
        return MatmulTile(256, 128, block_k, 8, 4, 0)  # block-FP8 has no registers for it: an output has two sums
    block_n = 128 if ceil_div(num_rows, block_m) * (height // 128) >= num_multiprocessors * 3 // 4 else 64
    num_tiles, room = ceil_div(num_rows, block_m) * ceil_div(height, block_n), num_multiprocessors * (128 // block_n)
    splits = next((n for n in (8, 4, 2) if n * num_tiles <= room and width % (2 * n * block_k) == 0), 1)
    prefetch = 0 if num_rows > 256 else 1024
    return MatmulTile(
        block_m, block_n, block_k, 8 if block_m == block_n == 128 else 4, 4 if is_hopper else 3, prefetch, splits
    )


def _tile_matvec(height: int, width: int, kind: Kind) -> MatmulTile:
    per_warp = 32 * 128 // CODE_BITS[kind]  # columns, at 16 bytes a thread
    if kind == "int4" and height >= 16384:  # warps that share their inputs also share the work of preparing them
        block_n, num_across, num_warps = 32, 1, 4
    else:
        block_n, num_across = 8, min(next_power_of_2(ceil_div(width, per_warp)), 4)
        num_warps = num_across
    prefetch = 0 if kind == "int4" and width > height else 4096
    return MatmulTile(1, min(block_n, height & -height), num_across * per_warp, num_warps, 1, prefetch)


def _shuffle(codes: Tensor) -> Tensor:
    """Reorder 4-bit codes from column order to the layout in `dequantize.py`."""
    pairs = codes.unflatten(1, (-1, 2, 2, 4))  # [run, p // 2, p % 2, w], with h in the nibble
    even, odd = pairs.unbind(3)
    return torch.stack([even & 15 | odd << 4, even >> 4 | odd & 240], dim=2).permute(0, 1, 4, 2, 3).flatten(1)


def _encode_scales(part: Quantized, device: torch.device) -> Tensor:
    if part.kind == "fp4":
        return part.scale_bytes.to(device)
    if part.kind in WITH_MINS:
        assert part.mins is not None and part.block_scales is not None and part.block_mins is not None
        groups = torch.stack([part.scales, part.mins], dim=2).flatten(1).view(torch.float16)
        return torch.cat([part.block_scales, part.block_mins, groups], dim=1).to(device)
    if part.kind == "nvfp4":
        assert part.block_scales is not None
        octets = functional.pad(part.scale_bytes, (0, -part.scales.shape[1] % 4))
        return torch.cat([octets, part.block_scales.flatten().contiguous().view(torch.uint8).view(-1, 4)], dim=1).to(
            device
        )
    if part.zeros is None and part.scales.itemsize == 2 and part.group_size < min(MIN_WIDE_GROUP, part.shape[1]):
        return part.scales.to(device)
    scales, zeros = part.scales.to(device, torch.float32).contiguous(), part.fill_zeros().zeros
    return scales if zeros is None else scales.view(torch.int32) + 128 & -256 | zeros.to(device)
