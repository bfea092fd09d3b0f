"""Tile sizes: fixed rules, measured on an H100 with `benchmarks/tune.py`, and shrunk to fit smaller GPUs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from radixlm.kernels.cuda.common import next_power_of_2
from radixlm.kernels.cuda.launcher import Gpu
from radixlm.kernels.operands import Heads


@dataclass(frozen=True)
class Tile:
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int


@dataclass(frozen=True)
class AttentionTiling:
    extend: Tile
    shared: Tile
    decode: Tile
    num_decode_items: int  # how many items fill the GPU; each runs once for every key head
    num_shared_items: int
    min_part_tokens: int
    is_pipelined: bool  # whether `hopper.pipelined_extend` can stand in for `attention.extend`


class MatmulTile(NamedTuple):
    block_m: int  # 1 selects `matvec`
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    prefetch: int  # weights of each row to ask for before the input is ready
    fuses_norm: bool


@cache
def tile_attention(gpu: Gpu, heads: Heads, itemsize: int) -> AttentionTiling:
    row_bytes = max(next_power_of_2(heads.dim), 16) * itemsize

    def fit(tile: Tile, min_block_m: int) -> Tile:
        while (tile.block_m + 2 * tile.num_stages * tile.block_n) * row_bytes > gpu.shared_bytes * 0.9:
            if tile.num_stages > 2:
                tile = replace(tile, num_stages=tile.num_stages - 1)
            elif tile.block_m > max(tile.block_n, min_block_m):
                tile = replace(tile, block_m=tile.block_m // 2, num_warps=4)
            elif tile.block_n > 16:
                tile = replace(tile, block_n=tile.block_n // 2)
            else:
                return replace(tile, num_stages=1)
        return tile

    group = max(next_power_of_2(heads.num_query // heads.num_kv), 16)
    has_tensor_cores = itemsize == 2 and gpu.capability >= 80
    wide = Tile(128, 64, 8, 3) if has_tensor_cores else Tile(32, 32, 4, 2)
    return AttentionTiling(
        extend=fit(wide, 16),
        shared=fit(wide, 16),
        decode=fit(Tile(group, 64 if has_tensor_cores else 32, 4, 3), group),
        num_decode_items=max(4 * gpu.num_multiprocessors // heads.num_kv, 1),
        num_shared_items=max(gpu.num_multiprocessors // heads.num_kv, 1),
        min_part_tokens=64,
        is_pipelined=gpu.has_gluon
        and itemsize == 2
        and heads.dim in (64, 128)
        and not (heads.window or heads.logit_cap),
    )


@cache
def tile_matmul(gpu: Gpu, num_rows: int, num_outputs: int, num_inputs: int, is_gated: bool) -> MatmulTile | None:
    """For a 16-bit matrix, and a number of rows that is a power of two. None leaves it to cuBLAS."""
    if num_outputs % (32 if is_gated else 16) or num_inputs % 64:
        return None
    if num_rows == 1:
        return MatmulTile(1, 4, 1024, 4, 1, 0, True)
    block_k = min(num_inputs & -num_inputs, 256)
    if num_rows <= 16 and gpu.capability >= 90:
        return MatmulTile(16, 32, block_k, 4, 4, 1024, True)
    return None
