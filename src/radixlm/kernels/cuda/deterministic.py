"""The CUDA backend for `--enable-deterministic-inference`: a row's bits do not depend on the rest of its batch.

Every matrix product uses `matmul.matmul` without split-K. There the tensor cores add 16 inputs at a time, first to
last, whatever the tile. On Hopper, tiles of fewer than 64 rows use mma.sync and the others wgmma; a test checks that
the two round alike. A quantized matrix has one kernel and one `block_k` for any number of rows, and its inputs are
either always quantized or never. Attention is in `attention_batch_invariant.py`. Every other kernel gives each row its
own program, and has one specialisation: the `Ops` choose those when they see `is_batch_invariant`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from radixlm.errors import StartupError
from radixlm.kernels.cuda import attention_batch_invariant
from radixlm.kernels.cuda.attention_schedule import schedule
from radixlm.kernels.cuda.backend import CudaKernels
from radixlm.kernels.cuda.common import next_power_of_2
from radixlm.kernels.cuda.driver import CudaFunction
from radixlm.kernels.cuda.launcher import Gpu, Launcher, Specialization
from radixlm.kernels.cuda.quant_linear import QuantizedLinear, QuantizedMatrix, tile_w8a8
from radixlm.kernels.cuda.tiling import (
    AttentionTile,
    AttentionTiling,
    MatmulTile,
    fill_one_wave,
    tile_attention,
    tile_streaming,
)
from radixlm.kernels.gated_delta import GatedDeltaOps
from radixlm.kernels.lora import LoraOps
from radixlm.kernels.mamba import MambaOps
from radixlm.kernels.mla import MlaOps
from radixlm.kernels.moe import MoeOps
from radixlm.kernels.operands import Activation, Heads, Ints, KVView, Layout, Matrix, Rows, size_class
from radixlm.kernels.quantized import Weight
from radixlm.kernels.reference import K, alibi_slopes

FLAG = "--enable-deterministic-inference"
PART = 256  # keys in each of attention's first parts; a power of two
UNSUPPORTED_OPS = {"sparse_attention": "sparse attention", "mhc": "hyper-connections"}


class DeterministicLauncher(Launcher):
    enable_fp_fusion = False  # the compiler would form different FMAs for different tiles

    def _load(self, key: Specialization, compiled: Any, carveout: int | None = None) -> CudaFunction:
        return super()._load(key, compiled, 100)  # there is no `matvec` to leave room for


class DeterministicQuantizedLinear(QuantizedLinear):
    def rounds(self, num_rows: int, matrix: QuantizedMatrix) -> bool:
        return matrix.rounds_inputs

    def tile(self, num_rows: int, matrix: QuantizedMatrix) -> MatmulTile:
        gpu, shape = self.kernels.gpu, (size_class(num_rows), len(matrix.weight), matrix.num_inputs)
        tile = tile_w8a8(gpu, *shape, matrix.has_groups) if matrix.rounds_inputs else tile_dequantized(gpu, *shape)
        return tile._replace(num_splits=1)


class DeterministicKernels(CudaKernels):
    is_batch_invariant = True

    def __init__(self, device: torch.device, dtype: torch.dtype, launcher: Launcher | None = None) -> None:
        super().__init__(device, dtype, launcher or DeterministicLauncher(Gpu.of(device), device))
        if dtype.itemsize != 2:
            raise StartupError(f"{FLAG} on a GPU needs --dtype bfloat16 or float16")
        if not 80 <= self.gpu.capability <= 90:
            raise StartupError(f"{FLAG} needs an Ampere, Ada or Hopper GPU, not sm_{self.gpu.capability}; leave it out")
        self.quantized = DeterministicQuantizedLinear(self)

    def ops(self, kind: type[K]) -> K:
        if kind in (GatedDeltaOps, LoraOps, MambaOps, MlaOps, MoeOps):
            return super().ops(kind)
        name = kind.__module__.rpartition(".")[2]
        raise StartupError(
            f"{FLAG} on a GPU does not cover {UNSUPPORTED_OPS.get(name, name)}, whose kernels add in an order that "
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
        return tile_batch_invariant(self.gpu, heads)

    def tile_matmul(self, num_rows: int, matrix: Matrix) -> MatmulTile:
        return tile_unsplit(self.gpu, size_class(num_rows), *matrix.weight.shape)

    def attend(self, qkv: Tensor, heads: Heads, rows: Rows, kv: KVView, sinks: Tensor | None = None) -> Tensor:
        tiling, (keys, values), block_d = self.tile_attention(heads), self.view_pool(kv.pool).unbind(), _pad_head(heads)
        out = qkv.new_empty(qkv.shape[0], heads.num_query * heads.dim)
        slopes = alibi_slopes(heads, self.device) if heads.alibi else None

        def launch(kernel: Any, tile: AttentionTile, items: Tensor, *args: Tensor | int) -> None:
            self.launch(
                kernel, (items.shape[0] * heads.num_kv, 1), qkv, keys, values, kv.pages, rows.slots, rows.positions,
                sinks, slopes, out, kv.pages.stride(0), items, *args,
                HEADS=heads.num_query, KV_HEADS=heads.num_kv, DIM=heads.dim, PAGE=keys.shape[2], SCALE=heads.scale,
                CAP=heads.logit_cap, WINDOW=heads.window, BLOCK_M=tile.block_m, BLOCK_N=tile.block_n, BLOCK_D=block_d,
                CHUNKED=heads.chunked, ROW_HEADS=qkv.shape[1] // heads.dim, PART=PART,
                num_warps=tile.num_warps, num_stages=tile.num_stages,
            )  # fmt: skip

        if (tiles := kv.work.get("tiles")) is not None:
            launch(attention_batch_invariant.invariant_extend, tiling.extend, tiles)
        if (items := kv.work.get("decode")) is not None:
            num_divided = min(qkv.shape[0], tiling.num_decode_items)  # each has two shares or more, in two waves
            max_parts = attention_batch_invariant.count_parts(kv.pages.shape[1] * keys.shape[2], PART)
            parts = qkv.new_empty(num_divided, max_parts, heads.num_query, block_d + 4, dtype=torch.float32)
            launch(attention_batch_invariant.invariant_decode, tiling.decode, items, parts, self.counters, max_parts)
        return out.mul_(kv.scales.value) if kv.scales else out


def _pad_head(heads: Heads) -> int:
    return max(next_power_of_2(heads.dim), 16)


@cache
def tile_unsplit(gpu: Gpu, num_rows: int, height: int, width: int) -> MatmulTile:
    """A tile without split-K, for a `size_class` of rows. The choice affects only the speed."""
    if tile := tile_streaming(gpu, num_rows, height, width):
        return tile
    block_m, block_n, _ = fill_one_wave(gpu, max(num_rows, 16), height)
    if gpu.capability != 90:
        block_n = min(block_n, 128)
    is_large = block_m * block_n >= 128 * 128
    block_k = min(64 if is_large else 128 if block_m + block_n > 64 else 256, width & -width)
    num_stages = min(int(0.89 * gpu.shared_bytes) // (2 * (block_m + block_n) * block_k), 5)
    prefetch = 0 if num_rows > 256 else 1024 if height <= width else 256
    return MatmulTile(block_m, block_n, block_k, 8 if is_large else 4, num_stages, prefetch)


@cache
def tile_dequantized(gpu: Gpu, num_rows: int, height: int, width: int) -> MatmulTile:
    """Not measured. The product is transposed, so with 64 outputs or more Hopper always uses wgmma."""
    block_m = min(max(num_rows, 16), 128 if num_rows != 192 and gpu.shared_bytes > 128 << 10 else 64)
    block_n = 128 if num_rows > 256 and height >= 1024 else 64
    prefetch = 0 if num_rows > 256 else 1024
    return MatmulTile(block_m, block_n, min(width & -width, 128), block_n // 16, 3, prefetch)


@cache
def tile_batch_invariant(gpu: Gpu, heads: Heads) -> AttentionTiling:
    """Prefill and decode must use the same `block_n`. The other choices affect only the speed."""
    usual = tile_attention(gpu, heads, 2)
    extend, decode = usual.extend, usual.decode
    block_n = min(extend.block_n, decode.block_n)
    if _pad_head(heads) > 128:  # two sums of values for each of 128 rows would not fit in the registers
        extend, block_n = replace(extend, block_m=min(extend.block_m, 64), num_warps=8), min(block_n, 32)
    return replace(
        usual,
        extend=replace(extend, block_n=block_n),
        decode=replace(decode, block_n=block_n),
        min_part_tokens=PART // 2,
        max_split_tiles=0,
    )
