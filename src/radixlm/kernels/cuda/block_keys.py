"""`BlockKeyOps` in Triton."""

import triton
import triton.language as tl

from radixlm.kernels.block_keys import BlockKeyOps
from radixlm.kernels.cuda.common import next_power_of_2, release_next, wait_for_inputs
from radixlm.kernels.cuda.tiling import choose_carveout
from radixlm.kernels.operands import KVView, Norm, Rows


@triton.jit
def _find_vector(pool, pages, position, is_wanted, WIDTH: tl.constexpr, PAGE: tl.constexpr):
    page = tl.load(pages + position // PAGE, is_wanted, other=0).to(tl.int64)
    return pool + (page * PAGE + position % PAGE) * WIDTH


@triton.jit
def pool_block_keys(
    pool, pages, slots, positions, gain, eps, pages_stride,
    BLOCK: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, BLOCK_D: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one row. Each feature also loads the one that RoPE pairs it with."""
    release_next(OVERLAP)
    PAIRS: tl.constexpr = (WIDTH - DIM) // 2
    slot, last, d = tl.load(slots + tl.program_id(0)), tl.load(positions + tl.program_id(0)), tl.arange(0, BLOCK_D)
    is_last, own_pages = (slot >= 0) & (last % BLOCK == BLOCK - 1), pages + slot.to(tl.int64) * pages_stride
    inside, turns, partner = is_last & (d < DIM), is_last & (d < 2 * PAIRS), tl.where(d < PAIRS, d + PAIRS, d - PAIRS)
    wait_for_inputs(OVERLAP)

    key, other = tl.zeros((BLOCK_D,), tl.float32), tl.zeros((BLOCK_D,), tl.float32)
    for back in tl.static_range(BLOCK):
        vector = _find_vector(pool, own_pages, last - back, is_last, WIDTH, PAGE)
        key += tl.load(vector + d, inside, other=0.0).to(tl.float32) / BLOCK
        other += tl.load(vector + partner, turns, other=0.0).to(tl.float32) / BLOCK
    angles = _find_vector(pool, own_pages, last - (BLOCK - 1), is_last, WIDTH, PAGE) + DIM + tl.minimum(d, partner)
    cos = tl.load(angles, turns, other=1.0).to(tl.float32)
    sin = tl.load(angles + PAIRS, turns, other=0.0).to(tl.float32) * tl.where(d < PAIRS, -1.0, 1.0)
    y = key * tl.load(gain + d, inside, other=0.0) * cos + other * tl.load(gain + partner, turns, other=0.0) * sin
    y *= tl.rsqrt(tl.sum(key * key) / DIM + eps)
    tl.debug_barrier()  # it overwrites one of the keys that it has read
    tl.store(_find_vector(pool, own_pages, last, is_last, WIDTH, PAGE) + d, y, inside)


class CudaBlockKeyOps(BlockKeyOps):
    def pool(self, block: int, norm: Norm, rows: Rows, kv: KVView) -> None:
        (num_rows,), (dim,), (_, page_size, width) = rows.slots.shape, norm.weight.shape, kv.pool.shape
        self.kernels.launch(
            pool_block_keys, (num_rows, 1), kv.pool, kv.pages, rows.slots, rows.positions, norm.weight,
            float(norm.eps), kv.pages.stride(0), BLOCK=block, DIM=dim, WIDTH=width, PAGE=page_size,
            BLOCK_D=next_power_of_2(dim), num_warps=2, carveout=choose_carveout(num_rows),
        )  # fmt: skip
