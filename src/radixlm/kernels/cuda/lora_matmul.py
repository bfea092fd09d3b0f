"""LoRA's shrink (x @ A) and expand (@ B) kernels. A program takes a tile of up to BLOCK_M rows with one adapter.

A tile lists its LoRA slot, then its rows, padded with -1. A, B, the ranks and the tiles are written before the step, so
a program loads its first weights before its input is ready. Sums are split at the same places for any number of rows,
which makes the result batch-invariant.
"""

import triton
import triton.language as tl

from radixlm.kernels.cuda.common import activate, gated, release_next, wait_for_inputs


@triton.jit
def _open_tile(tiles, tile, BLOCK_M: tl.constexpr):
    at = tiles + tile * (BLOCK_M + 1)
    return tl.load(at).to(tl.int64), tl.load(at + 1 + tl.arange(0, BLOCK_M)).to(tl.int64)


@triton.jit
def shrink(
    x, down, ranks, tiles, partials,
    INPUTS: tl.constexpr, PARTS: tl.constexpr, RANK: tl.constexpr, SHARE: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A block of ranks of one part, over one SHARE of the inputs. `partials` is [row, part, split, rank]."""
    release_next(OVERLAP)
    NUM_BLOCKS: tl.constexpr = RANK // BLOCK_R
    index = tl.program_id(0)
    first_rank, part = index % NUM_BLOCKS * BLOCK_R, index // NUM_BLOCKS % PARTS
    split = index // (NUM_BLOCKS * PARTS) % SPLITS
    slot, rows = _open_tile(tiles, index // (NUM_BLOCKS * PARTS * SPLITS), BLOCK_M)
    is_used = first_rank < tl.load(ranks + slot * PARTS + part, slot >= 0, other=0)
    r, k = first_rank + tl.arange(0, BLOCK_R), split * SHARE + tl.arange(0, BLOCK_K)
    a_at = down + ((slot * PARTS + part) * RANK + r[None, :]) * INPUTS + k[:, None]
    a = tl.load(a_at, is_used & (k < INPUTS)[:, None], other=0.0)
    wait_for_inputs(OVERLAP)

    if is_used:
        x_at, is_row = x + rows[:, None] * INPUTS + k[None, :], (rows >= 0)[:, None]
        low = tl.dot(tl.load(x_at, is_row & (k < INPUTS)[None, :], other=0.0), a, input_precision="ieee")
        if SHARE > BLOCK_K:
            for step in range(BLOCK_K, SHARE, BLOCK_K):
                inside = k + step < INPUTS
                more = tl.load(x_at + step, is_row & inside[None, :], other=0.0)
                low = tl.dot(more, tl.load(a_at + step, inside[:, None], other=0.0), low, input_precision="ieee")
        tl.store(partials + ((rows[:, None] * PARTS + part) * SPLITS + split) * RANK + r[None, :], low, is_row)


@triton.jit
def _gather(low_at, wanted, RANK: tl.constexpr, SPLITS: tl.constexpr, BLOCK_S: tl.constexpr):
    """[row, split, rank] in one load. The compiler would put a barrier after each of several, and wait each time."""
    split = tl.arange(0, BLOCK_S)[None, :, None]
    return tl.load(low_at[:, None, :] + split * RANK, wanted[:, None, :] & (split < SPLITS), other=0.0)


@triton.jit
def _add_term(
    y, low, b, low_at, b_at, rank, is_row, is_column,
    OUTPUTS: tl.constexpr, RANK: tl.constexpr, SPLITS: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    """`low` and `b` are the first block of ranks, or zeros."""
    term = tl.dot(tl.sum(low, 1).to(b.dtype), b, input_precision="ieee")
    if RANK > BLOCK_R:
        for block in range(1, rank // BLOCK_R):
            more = tl.sum(_gather(low_at + block * BLOCK_R, is_row, RANK, SPLITS, BLOCK_S), 1).to(b.dtype)
            factor = tl.load(b_at + block * BLOCK_R * OUTPUTS, is_column, other=0.0)
            term = tl.dot(more, factor, term, input_precision="ieee")
    return y.to(tl.float32) + term


@triton.jit
def expand(
    y, out, partials, up, ranks, tiles, blocks,
    OUTPUTS: tl.constexpr, PARTS: tl.constexpr, RANK: tl.constexpr, SPLITS: tl.constexpr, NUM_BLOCKS: tl.constexpr,
    ALIGN: tl.constexpr, GATE: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One of `blocks`, whose bounds are multiples of ALIGN; with a gate, the same columns of the second half too."""
    release_next(OVERLAP)
    HALF: tl.constexpr = OUTPUTS // 2
    slot, rows = _open_tile(tiles, tl.program_id(0) // NUM_BLOCKS, BLOCK_M)
    block = blocks + tl.program_id(0) % NUM_BLOCKS * 3
    part, first, end = tl.load(block), tl.load(block + 1) // ALIGN * ALIGN, tl.load(block + 2) // ALIGN * ALIGN
    r, n = tl.arange(0, BLOCK_R), first + tl.arange(0, BLOCK_N)
    is_row, is_column = (rows >= 0)[:, None], (n < end)[None, :]
    rank = tl.load(ranks + slot * PARTS + part, slot >= 0, other=0)
    b_at = up + (slot * RANK + r[:, None]) * OUTPUTS + n[None, :]
    b = tl.load(b_at, (rank > 0) & is_column, other=0.0)
    if GATE is not None:
        rank2 = tl.load(ranks + slot * PARTS + 1, slot >= 0, other=0)
        b2 = tl.load(b_at + HALF, (rank2 > 0) & is_column, other=0.0)
    is_used = rank > 0
    if GATE is not None or ACTIVATION is not None:
        is_used = tl.max(rows) >= 0
    wait_for_inputs(OVERLAP)

    if is_used:  # every load is asked for before any arithmetic waits for one
        at, inside = rows[:, None] * OUTPUTS + n[None, :], is_row & is_column
        low_at = partials + (rows[:, None] * PARTS + part) * (SPLITS * RANK) + r[None, :]
        given = tl.load(y + at, inside, other=0.0)
        if GATE is not None:
            given2, low2_at = tl.load(y + at + HALF, inside, other=0.0), low_at + SPLITS * RANK
            low2 = _gather(low2_at, is_row & (rank2 > 0), RANK, SPLITS, BLOCK_S)
        low = _gather(low_at, is_row & (rank > 0), RANK, SPLITS, BLOCK_S)
        total = _add_term(given, low, b, low_at, b_at, rank, is_row, is_column, OUTPUTS, RANK, SPLITS, BLOCK_S, BLOCK_R)
        if GATE is not None:
            total2 = _add_term(
                given2, low2, b2, low2_at, b_at + HALF, rank2, is_row, is_column,
                OUTPUTS, RANK, SPLITS, BLOCK_S, BLOCK_R,
            )  # fmt: skip
            total, at = gated(total, total2, GATE), rows[:, None] * HALF + n[None, :]
        if ACTIVATION is not None:
            total = activate(total, ACTIVATION)
        tl.store(out + at, total, inside)
