"""Chooses tile sizes by fixed rules, measured on Hopper with `benchmarks/tune.py` and shrunk for smaller GPUs."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from radixlm.kernels.cuda.common import ceil_div, next_power_of_2
from radixlm.kernels.cuda.launcher import Gpu
from radixlm.kernels.operands import Heads

WIDE = 4096  # from this many inputs, reading a matrix takes longer than launching its kernel
MAX_STREAMED_ROWS = 16
MAX_ROUTER_HEIGHT = 512  # a matrix with so few outputs leaves most multiprocessors idle


@dataclass(frozen=True)
class AttentionTile:
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int


class HopperTiles(NamedTuple):
    """For the Gluon kernels, which take the same work lists as those that they replace."""

    extend: AttentionTile
    decode: AttentionTile
    lone_decode: AttentionTile  # with small heads, two programs fit in the memory that `choose_carveout` leaves


class MergeTile(NamedTuple):
    block_p: int
    block_h: int
    block_d: int
    num_warps: int


@dataclass(frozen=True)
class AttentionTiling:
    extend: AttentionTile
    shared: AttentionTile
    decode: AttentionTile
    light_decode: AttentionTile  # takes less memory: for a lone row, and for the short contexts after a shared prefix
    num_decode_items: int  # how many items fill the GPU; each runs once for every key head
    num_lone_items: int  # the same in a step of one row
    num_shared_items: int
    min_part_tokens: int
    num_multiprocessors: int
    max_split_tiles: int = 0  # the most items of `extend` that splitting their contexts may make
    hopper: HopperTiles | None = None


class MatmulTile(NamedTuple):
    block_m: int  # 1 selects `matvec`
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int  # 0 selects `preloaded_matvec`
    prefetch: int  # weights of each row to ask for before the input is ready
    num_splits: int = 1  # for split-K


@cache
def tile_attention(gpu: Gpu, heads: Heads, itemsize: int) -> AttentionTiling:
    row_bytes = max(next_power_of_2(heads.dim), 16) * itemsize

    def fit(tile: AttentionTile, min_block_m: int) -> AttentionTile:
        while (tile.block_m + 2 * tile.num_stages * tile.block_n) * row_bytes > gpu.shared_bytes * 0.9:
            if tile.num_stages > 2:
                tile = replace(tile, num_stages=tile.num_stages - 1)
            elif tile.block_m > max(tile.block_n, min_block_m):  # larger heads need all warps' registers for the sums
                tile = replace(tile, block_m=tile.block_m // 2, num_warps=4 if heads.dim <= 256 else tile.num_warps)
            elif tile.block_n > 16:
                tile = replace(tile, block_n=tile.block_n // 2)
            else:
                return replace(tile, num_stages=1)
        return tile

    group = max(next_power_of_2(heads.num_query // heads.num_kv), 16)
    has_tensor_cores = itemsize == 2 and gpu.capability >= 80
    wide = AttentionTile(128, 64, 8, 3) if has_tensor_cores else AttentionTile(32, 32, 4, 2)
    extend, num_items = fit(wide, 16), max(gpu.num_multiprocessors // heads.num_kv, 1)
    two_per_multiprocessor = max(2 * gpu.num_multiprocessors // heads.num_kv, 1)
    return AttentionTiling(
        extend=extend,
        shared=extend,
        decode=fit(AttentionTile(group, 64 if has_tensor_cores and heads.dim <= 128 else 32, 4, 4), group),
        light_decode=fit(AttentionTile(group, 32, 2 if group * row_bytes <= 4096 else 4, 4), group),
        num_decode_items=two_per_multiprocessor if heads.dim <= 256 else num_items,
        num_lone_items=two_per_multiprocessor if heads.dim <= 128 else num_items,
        num_shared_items=num_items,
        min_part_tokens=64,
        num_multiprocessors=gpu.num_multiprocessors,
        max_split_tiles=8 * num_items,
        hopper=_tile_hopper(heads, extend.block_m) if gpu.has_hopper_attention and itemsize == 2 else None,
    )


def _tile_hopper(heads: Heads, extend_rows: int) -> HopperTiles | None:
    group = max(next_power_of_2(heads.num_query // heads.num_kv), 8)
    if heads.dim not in (64, 128, 256, 512) or group * heads.dim > 8192 or heads.logit_cap or heads.alibi:
        return None
    extend = AttentionTile(extend_rows, min(16384 // heads.dim, 128), 4, 2)
    if heads.window and heads.window <= extend.block_n == 128:  # most of two such blocks would be masked
        extend = replace(extend, block_n=64, num_stages=4)
    decode = AttentionTile(group, max(8192 // heads.dim, 64), 4, 5 if heads.dim <= 128 else 3)
    return HopperTiles(extend, decode, replace(decode, num_stages=3))


def tile_merge(dim: int, is_lone: bool) -> MergeTile:
    """A lone row has many parts. Otherwise programs are large, because a list of many rows takes long to launch."""
    block_d = min(next_power_of_2(dim), 32 if is_lone else 512)
    return MergeTile(32, 1, block_d, 1) if is_lone else MergeTile(4, 1024 // block_d, block_d, 4)


def choose_carveout(num_rows: int) -> int:
    """The percentage of a multiprocessor's memory to use as shared memory.

    Kernels can overlap only if they agree on it. `matvec` needs the rest, which is L1 cache, for its loads in flight.
    """
    return 50 if num_rows == 1 else 100


@cache
def tile_matmul(gpu: Gpu, num_rows: int, height: int, width: int, is_gated: bool) -> MatmulTile | None:
    """For a 16-bit matrix, and a `size_class` of rows. None leaves it to cuBLAS."""
    if height % (32 if is_gated else 16) or width % 64:
        return None
    if num_rows == 1 and gpu.capability == 90 and not is_gated and height < WIDE and 1024 <= width <= WIDE:
        block_n, num_warps = (2, 4) if height <= MAX_ROUTER_HEIGHT else (2, 1) if height < width else (4, 4)
        return MatmulTile(1, block_n, 256 * num_warps, num_warps, 0, 0)  # the whole matrix about fits the registers
    if num_rows == 1:
        return _tile_matvec(height, width, is_gated)
    if gpu.capability != 90:  # without overlapped launches and this much shared memory, there is nothing to gain
        return None

    if tile := tile_streaming(gpu, num_rows, height, width):
        return tile
    if num_rows <= 64 and height <= MAX_ROUTER_HEIGHT and width >= 2048 and width % 128 == 0:
        return MatmulTile(16, 16, 128, 2, 4, 4096, max(n for n in range(1, 12) if width // 128 % n == 0))
    is_middling = 2048 <= min(height, width) < WIDE and width <= WIDE and height <= 32 * gpu.num_multiprocessors
    if num_rows <= 32 and is_middling and width % 128 == 0:
        return MatmulTile(64, 32, 128, 4, 6, 256)  # as in `tile_streaming`
    if num_rows == 32 and width < min(height, WIDE) and height <= 8192 and width % 128 == 0:
        return MatmulTile(16, 64, 128, 4, 5, 256)  # so short that more programs beat fewer reads
    block_m, block_n, num_programs = fill_one_wave(gpu, num_rows, height)
    # Where arithmetic is the limit, cuBLAS is the faster. Ours pays there only by saving a pass for the gate.
    if num_rows > 256 and not (is_gated and width < WIDE and num_rows >= 2048):
        return None
    is_heavy = width >= WIDE or num_programs > gpu.num_multiprocessors or block_n == 256
    if num_rows > 128 and is_heavy and not (is_gated and num_rows % block_m == 0):
        return None
    block_k = min(64 if block_m * block_n >= 128 * 128 else 128 if block_m + block_n > 64 else 256, width & -width)
    stage_bytes = 2 * (block_m + block_n) * block_k
    splits = 4 if 4 * num_programs <= gpu.num_multiprocessors and width % (4 * block_k) == 0 else 1
    prefetch = 0 if num_rows > 256 else 1024 if height <= width else 256
    num_warps = 8 if block_m * block_n >= 128 * 128 else 4
    return MatmulTile(block_m, block_n, block_k, num_warps, min((200 << 10) // stage_bytes, 5), prefetch, splits)


def tile_streaming(gpu: Gpu, num_rows: int, height: int, width: int) -> MatmulTile | None:
    """For few rows and long matrices that just fill the GPU. Though mostly empty, a tile of 64 rows reads faster."""
    fills = gpu.num_multiprocessors // 2 < ceil_div(height, 32) <= gpu.num_multiprocessors
    if gpu.capability == 90 and num_rows <= MAX_STREAMED_ROWS and fills and width >= WIDE and width % 128 == 0:
        return MatmulTile(64, 32, 128, 4, 8, 1024)
    return None


def _tile_matvec(height: int, width: int, is_gated: bool) -> MatmulTile:
    if width >= WIDE:
        shape = (4, 512, 4) if height > width else (8, 512, 8)
    else:
        shape = (8 if is_gated else 2, 512, 2) if height > width else (4, 2048, 8)
    return MatmulTile(1, *shape, 1, 1024 if is_gated and width >= WIDE else 256)


def fill_one_wave(gpu: Gpu, num_rows: int, height: int) -> tuple[int, int, int]:
    """The smallest tile whose programs fit in one wave, or else the largest tile; and the number of programs."""
    shapes = [(max(num_rows, 16), n) for n in (32, 64, 128)] if num_rows <= 64 else [(64, 32), (64, 64), (64, 128)]
    shapes += [(128, n) for n in (128, 256) if n <= num_rows]
    tilings = [(m, n, ceil_div(num_rows, m) * ceil_div(height, n)) for m, n in shapes]
    return next((tiling for tiling in tilings if tiling[2] <= gpu.num_multiprocessors), tilings[-1])
