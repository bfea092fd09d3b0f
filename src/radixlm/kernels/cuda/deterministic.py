"""The CUDA backend for `--enable-deterministic-inference`: a row's bits do not depend on the other rows of its step.

Every product goes through `matmul.matmul` unsplit, where the tensor cores add 16 inputs at a time from first to last,
whatever the tile. Attention is in `ordered.py`. All other kernels give a program one row, and have one specialisation.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from radixlm.errors import StartupError
from radixlm.kernels.adapters import Adapters
from radixlm.kernels.cuda import matmul, ordered
from radixlm.kernels.cuda.backend import CudaKernels, _aligned
from radixlm.kernels.cuda.common import ceil_div, next_power_of_2
from radixlm.kernels.cuda.driver import Function
from radixlm.kernels.cuda.experts import CudaExperts, GroupTile
from radixlm.kernels.cuda.launcher import Aligned, Gpu, Launcher, Specialization
from radixlm.kernels.cuda.schedule import schedule
from radixlm.kernels.cuda.tiling import AttentionTiling, MatmulTile, Tile, fill_one_wave, tile_attention, tile_streaming
from radixlm.kernels.experts import Experts, Scorer
from radixlm.kernels.operands import Activation, Heads, Ints, KVView, Layout, Matrix, Norm, Rows, size_class
from radixlm.kernels.quantized import Weight
from radixlm.kernels.reference import K, alibi_slopes, soft_cap
from radixlm.kernels.stored import Stored

FLAG = "--enable-deterministic-inference"
# On Hopper, tiles of fewer than 64 rows use mma.sync and the others wgmma. The two round alike, as a test checks.
MIN_BLOCK_M = 16
PART = 256  # keys in each of attention's first parts; a power of two
INEXACT_KITS = {"latent": "latent attention", "delta": "recurrent layers"}


class DeterministicLauncher(Launcher):
    contracts = False  # the compiler would choose anew for each tile which products to fuse with sums

    def _load(self, key: Specialization, compiled: Any, carveout: int | None = None) -> Function:
        return super()._load(key, compiled, 100)  # there is no `matvec` to leave room for


class DeterministicKernels(CudaKernels):
    def __init__(self, device: torch.device, dtype: torch.dtype, launcher: Launcher | None = None) -> None:
        super().__init__(device, dtype, launcher or DeterministicLauncher(Gpu.of(device), device))
        if dtype.itemsize != 2:
            raise StartupError(f"{FLAG} on a GPU needs --dtype bfloat16 or float16")
        if not 80 <= self.gpu.capability <= 90:
            raise StartupError(f"{FLAG} needs an Ampere, Ada or Hopper GPU, not sm_{self.gpu.capability}; leave it out")
        self._experts = DeterministicExperts(self)

    def kit(self, kind: type[K]) -> K:
        if kind is Experts:
            return cast(K, self._experts)
        if kind is Adapters or kind is Stored:  # the first's sums never depend on the step, and the second has none
            return super().kit(kind)
        name = kind.__module__.rpartition(".")[2]
        raise StartupError(
            f"{FLAG} on a GPU does not cover {INEXACT_KITS.get(name, name)}, whose kernels add in an order that "
            "depends on the step; leave it out, or use --device cpu"
        )

    def pack(self, parts: Sequence[Weight], bias: Tensor | None = None, gate: Activation | None = None) -> Matrix:
        if (width := parts[0].shape[1]) % 16:
            raise StartupError(
                f"{FLAG} on a GPU needs widths that 16 divides, and this model has {width}; leave it out"
            )
        return super().pack(parts, bias, gate)

    def schedule(self, layout: Layout, heads: Heads) -> dict[str, Ints]:
        assert layout.lookahead is None and not heads.two_way, "start-up refuses these models"
        return schedule(replace(layout, shared_prefixes=[]), heads, self.tile_attention(heads))

    def tile_attention(self, heads: Heads) -> AttentionTiling:
        return tile_ordered(self.gpu, heads)

    def tile_matmul(self, num_rows: int, matrix: Matrix) -> MatmulTile:
        return tile_unsplit(self.gpu, size_class(num_rows), *matrix.weight.shape)

    def linear(self, x: Tensor, matrix: Matrix, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        return self._multiply(x, matrix, norm, add_to, self.dtype)

    def logits(self, x: Tensor, matrix: Matrix, norm: Norm | None, cap: float | None) -> Tensor:
        return soft_cap(self._multiply(_aligned(x), matrix, norm, None, torch.float32), cap)

    def attend(self, qkv: Tensor, heads: Heads, rows: Rows, kv: KVView, sinks: Tensor | None = None) -> Tensor:
        tiling, (keys, values), block_d = self.tile_attention(heads), kv.pool.unbind(), _pad_head(heads)
        out = qkv.new_empty(qkv.shape[0], heads.num_query * heads.dim)
        slopes = alibi_slopes(heads, self.device) if heads.alibi else None

        def launch(kernel: Any, tile: Tile, items: Tensor, *args: Tensor | int) -> None:
            self.launch(
                kernel, (items.shape[0] * heads.num_kv, 1), qkv, keys, values, kv.pages, rows.slots, rows.positions,
                sinks, slopes, out, kv.pages.stride(0), items, *args,
                HEADS=heads.num_query, KV_HEADS=heads.num_kv, DIM=heads.dim, PAGE=keys.shape[2], SCALE=heads.scale,
                CAP=heads.logit_cap, WINDOW=heads.window, BLOCK_M=tile.block_m, BLOCK_N=tile.block_n, BLOCK_D=block_d,
                PART=PART, num_warps=tile.num_warps, num_stages=tile.num_stages,
            )  # fmt: skip

        if (tiles := kv.work.get("tiles")) is not None:
            launch(ordered.ordered_extend, tiling.extend, tiles)
        if (items := kv.work.get("decode")) is not None:
            num_divided = min(qkv.shape[0], ceil_div(tiling.num_decode_items, 2))  # each has two shares or more
            max_parts = ordered.count_parts(kv.pages.shape[1] * keys.shape[2], PART)
            parts = qkv.new_empty(num_divided, max_parts, heads.num_query, block_d + 4, dtype=torch.float32)
            launch(ordered.ordered_decode, tiling.decode, items, parts, self.counters, max_parts)
        return out

    def _multiply(
        self, x: Tensor, matrix: Matrix, norm: Norm | None, add_to: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        x = self.normalize(x, norm) if norm else x
        num_rows, (height, num_inputs) = x.shape[0], matrix.weight.shape
        tile, num_outputs = self.tile_matmul(num_rows, matrix), height // 2 if matrix.gate else height
        out = x.new_empty(num_rows, num_outputs, dtype=dtype) if add_to is None else add_to
        self.launch(
            matmul.matmul, (ceil_div(num_rows, tile.block_m) * ceil_div(height, tile.block_n), 1),
            x, matrix.weight, matrix.bias, out, num_rows, num_outputs if num_outputs % 16 else Aligned(num_outputs),
            Aligned(num_inputs), tile.prefetch, None, None,
            GATE=matrix.gate, ADD=add_to is not None, BLOCK_M=tile.block_m, BLOCK_N=tile.block_n, BLOCK_K=tile.block_k,
            SPLITS=1, ACTIVATION=matrix.activation, num_warps=tile.num_warps, num_stages=tile.num_stages,
        )  # fmt: skip
        return out


class DeterministicExperts(CudaExperts):
    """`grouped.py` never splits a sum, so it only has to keep to the same instructions."""

    def tile(self, num_rows: int, scorer: Scorer, matrix: Matrix) -> GroupTile:
        tile = super().tile(num_rows, scorer, matrix)
        return tile._replace(block_m=max(tile.block_m, _min_block_m(self.kernels.gpu)))


def _min_block_m(gpu: Gpu) -> int:
    return MIN_BLOCK_M if gpu.capability == 90 else 16


def _pad_head(heads: Heads) -> int:
    return max(next_power_of_2(heads.dim), 16)


@cache
def tile_unsplit(gpu: Gpu, num_rows: int, height: int, width: int) -> MatmulTile:
    """For a `size_class` of rows. The choice changes the speed only."""
    if tile := tile_streaming(gpu, num_rows, height, width):
        return tile
    block_m, block_n, _ = fill_one_wave(gpu, max(num_rows, _min_block_m(gpu)), height)
    if gpu.capability != 90:
        block_n = min(block_n, 128)
    is_large = block_m * block_n >= 128 * 128
    block_k = min(64 if is_large else 128 if block_m + block_n > 64 else 256, width & -width)
    num_stages = min(int(0.89 * gpu.shared_bytes) // (2 * (block_m + block_n) * block_k), 5)
    prefetch = 0 if num_rows > 256 else 1024 if height <= width else 256
    return MatmulTile(block_m, block_n, block_k, 8 if is_large else 4, num_stages, prefetch)


@cache
def tile_ordered(gpu: Gpu, heads: Heads) -> AttentionTiling:
    """Both kernels must take the same blocks of keys. The rest changes the speed only."""
    usual = tile_attention(gpu, heads, 2)
    extend, decode = usual.extend, usual.decode
    block_n = min(extend.block_n, decode.block_n)
    if _pad_head(heads) > 128:  # two sums of values for each of 128 rows would not fit in the registers
        extend, block_n = replace(extend, block_m=min(extend.block_m, 64), num_warps=8), min(block_n, 32)
    return replace(
        usual,
        extend=replace(extend, block_n=block_n),
        decode=replace(decode, block_m=max(decode.block_m, _min_block_m(gpu)), block_n=block_n),
        min_part_tokens=PART // 2,
    )
