"""MoE kernels: route each row, sort the rows by expert, run a grouped matmul, and sum each row's results.

A pair is one of a row's picks, numbered row * PICKS + pick. An expert's pairs keep their order, and no sum depends on
other rows, so the result is batch-invariant.
"""

import triton
import triton.language as tl

from radixlm.kernels.cuda.common import activate, finish_product, gated, release_next, softplus, wait_for_inputs
from radixlm.kernels.cuda.dequantize import load_weights, scale_rows, split_scales
from radixlm.kernels.cuda.w8a8 import multiply_blocks

NEVER = tl.constexpr(float("-inf"))
LEAST = tl.constexpr(-(2**31))


@triton.jit
def _first_best(merits, index):
    return tl.min(tl.where(merits == tl.max(merits), index, 1 << 30))


@triton.jit
def route(
    logits, logit_bias, choice_bias, expert_scales, table, token_ids, slots, picks, weights, has_padding, scale,
    STRIDE: tl.constexpr, ROUTED: tl.constexpr, TOP_K: tl.constexpr, PICKS: tl.constexpr, GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr, SCORING: tl.constexpr, NORMALIZED: tl.constexpr, GATES_SHARED: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_P: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Route one row. `picks` is [row, BLOCK_P] expert ids, with -1 in unused columns and throughout padding rows."""
    release_next(OVERLAP)
    row, group, within = tl.program_id(0), tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_E)[None, :]
    expert = group[:, None] * (ROUTED // GROUPS) + within
    exists = (group[:, None] < GROUPS) & (within < ROUTED // GROUPS)
    is_real = tl.load(slots + row * has_padding) * has_padding >= 0
    offsets = 0.0 if logit_bias is None else tl.load(logit_bias + expert, exists, other=0.0)
    bonuses = 0.0 if choice_bias is None else tl.load(choice_bias + expert, exists, other=0.0)
    factors = 1.0 if expert_scales is None else tl.load(expert_scales + expert, exists, other=0.0)
    wait_for_inputs(OVERLAP)

    share = tl.sigmoid(tl.load(logits + row * STRIDE + ROUTED)) if GATES_SHARED else 1.0
    x = tl.load(logits + row * STRIDE + expert, exists, other=0.0)
    x = tl.where(tl.abs(x) < float("inf"), x, 0.0)  # even with NaN, the picks must be distinct experts
    x = tl.where(exists, x + offsets, NEVER)
    if SCORING == "sigmoid":
        scores = tl.sigmoid(x)
    elif SCORING == "sqrtsoftplus":
        scores = tl.sqrt(softplus(x))
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    merits = tl.where(exists, scores + bonuses, NEVER)
    if TOP_GROUPS < GROUPS:
        group_merits = tl.max(merits, 1)
        if SCORING != "softmax":
            group_merits += tl.max(tl.where(within == tl.argmax(merits, 1)[:, None], NEVER, merits), 1)
        is_open = group < 0
        for _ in range(TOP_GROUPS):
            is_open |= group == _first_best(tl.where(is_open, NEVER, group_merits), group)
        merits = tl.where(is_open[:, None], merits, NEVER)

    # As integers in the same order, since a warp finds the largest integer in one instruction.
    keys = merits.to(tl.int32, bitcast=True)
    expert = tl.where(exists, expert, ROUTED)
    keys, rank = tl.where(exists, keys ^ (keys >> 31 & ~LEAST), LEAST), tl.full(expert.shape, -1, tl.int32)
    for current in range(TOP_K):
        if table is None:
            best = _first_best(keys, expert)
        else:
            best = tl.load(table + tl.load(token_ids + row) * TOP_K + current)
        keys, rank = tl.where(expert == best, LEAST, keys), tl.where(expert == best, current, rank)
    if NORMALIZED:
        scores /= tl.sum(tl.where(rank >= 0, scores, 0.0)) + 1e-20
    tl.store(picks + row * BLOCK_P + rank, tl.where(is_real, expert, -1), rank >= 0)
    tl.store(weights + row * PICKS + rank, scores * factors * scale, rank >= 0)
    turn = TOP_K + tl.arange(0, BLOCK_P)
    tl.store(
        picks + row * BLOCK_P + turn, tl.where((turn < PICKS) & is_real, ROUTED - TOP_K + turn, -1), turn < BLOCK_P
    )
    tl.store(weights + row * PICKS + turn, share, turn < PICKS)


@triton.jit
def sort_by_expert(
    picks, members, counts, num_rows,
    FIRST: tl.constexpr, PICKS: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """List one expert's pairs at the front of its row of `members`, which is [expert - FIRST, row]."""
    release_next(OVERLAP)
    expert, turn, count = tl.program_id(0), tl.arange(0, BLOCK_P)[None, :], 0
    wait_for_inputs(OVERLAP)
    for first in range(0, num_rows, BLOCK):
        row = first + tl.arange(0, BLOCK)
        chosen = tl.load(picks + row[:, None] * BLOCK_P + turn, (row < num_rows)[:, None], other=-1)
        found = tl.max(tl.where(chosen == FIRST + expert, turn, -1), 1)
        is_member = (found >= 0).to(tl.int32)
        tl.store(members + expert * num_rows + count + tl.cumsum(is_member) - 1, row * PICKS + found, found >= 0)
        count += tl.sum(is_member)
    tl.store(counts + expert, count)


@triton.jit
def grouped_matmul(
    x, weight, bias, out, members, counts, num_rows, scales, x_scales, input_weights,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, HEIGHT: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr, GATE: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr,
    OFFSET: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr, KIND: tl.constexpr = None, GROUP: tl.constexpr = None, NATIVE: tl.constexpr = None,
):  # fmt: skip
    """A tile of one expert's pairs times a block of its matrix. The grid has room for the most tiles there can be.

    With `scales`, the matrix is quantized, and with `x_scales` so is x: see `w8a8.py`. If only the matrix is, the
    product is transposed as in `quant_matmul.py`.
    """
    release_next(OVERLAP)
    WIDTH: tl.constexpr = BLOCK_N if GATE is None else BLOCK_N // 2
    NUM_BLOCKS: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    tile, block, experts = tl.program_id(0) // NUM_BLOCKS, tl.program_id(0) % NUM_BLOCKS, tl.arange(0, BLOCK_E)
    wait_for_inputs(OVERLAP)
    sizes = tl.load(counts + experts, experts < EXPERTS, other=0)
    num_tiles = tl.cdiv(sizes, BLOCK_M)
    is_before = tl.cumsum(num_tiles) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= EXPERTS:
        return
    m = (tile - tl.sum(tl.where(is_before, num_tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_member = m < tl.sum(tl.where(experts == expert, sizes, 0))
    pair = tl.load(members + expert * num_rows + m, is_member, other=0).to(tl.int64)

    n, k = block * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    if GATE is None:
        rows = expert * HEIGHT + tl.minimum(n, OUTPUTS - 1)
    else:  # the halves are interleaved, so that each pair of outputs meets in one thread
        rows = (n % 2 * EXPERTS + expert) * HEIGHT + tl.minimum(n // 2, OUTPUTS - 1)
    w_at = weight + rows.to(tl.int64)[None, :] * INPUTS + k[:, None]
    x_at = x + (pair // PAIRS_PER_ROW)[:, None] * INPUTS + k[None, :]
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if scales is None:
        for first in range(0, INPUTS, BLOCK_K):
            if INPUTS % BLOCK_K == 0:
                v, w = tl.load(x_at + first, is_member[:, None], other=0.0), tl.load(w_at + first)
            else:
                v = tl.load(x_at + first, is_member[:, None] & (first + k < INPUTS)[None, :], other=0.0)
                w = tl.load(w_at + first, (first + k < INPUTS)[:, None], other=0.0)
            y = tl.dot(v, w, y, input_precision="ieee")
    elif x_scales is not None and GROUP < INPUTS:
        NUM_GROUPS: tl.constexpr = INPUTS // GROUP
        index = tl.arange(0, BLOCK_N)
        y = multiply_blocks(
            x_at, is_member, w_at, x_scales + pair // PAIRS_PER_ROW * NUM_GROUPS,
            scales + tl.min(rows).to(tl.int64) * NUM_GROUPS, scales + tl.max(rows).to(tl.int64) * NUM_GROUPS,
            index >= BLOCK_N // 2 if GATE is None else (index & 1) == 1, NUM_GROUPS,
        )  # fmt: skip
    elif x_scales is not None:
        sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if x.dtype.element_ty.is_int() else tl.float32)
        for first in range(0, INPUTS, BLOCK_K):
            v = tl.load(x_at + first, is_member[:, None], other=0.0)
            sums = tl.dot(v, tl.load(w_at + first), sums, out_dtype=sums.dtype)
        of_outputs = split_scales(tl.load(scales + rows), KIND)[0]
        y = sums.to(tl.float32) * tl.load(x_scales + pair // PAIRS_PER_ROW)[:, None] * of_outputs[None, :]
    else:
        sums, long_rows = tl.zeros((BLOCK_N, BLOCK_M), tl.float32), rows.to(tl.int64)
        for first in range(0, INPUTS, BLOCK_K):
            v = tl.load(x_at + first, is_member[:, None], other=0.0)
            w = load_weights(weight, scales, long_rows, first, INPUTS, KIND, GROUP, NATIVE, BLOCK_K, v.dtype, OVERLAP)
            sums = finish_product(tl.dot(w, tl.trans(v), sums, input_precision="ieee"), OVERLAP)
        y = tl.trans(scale_rows(sums, scales, long_rows, INPUTS, KIND))

    if input_weights is not None:
        y *= tl.load(input_weights + pair)[:, None]
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)[None, :]
    if ACTIVATION is not None:
        y = activate(y, ACTIVATION)
    if GATE is not None:
        a, b = tl.split(tl.reshape(y, (BLOCK_M, WIDTH, 2)))
        if LIMIT is None:
            y = gated(a, b, GATE)
        else:
            a = tl.minimum(a, LIMIT)
            y = a * tl.sigmoid(SLOPE * a) * (tl.minimum(tl.maximum(b, -LIMIT), LIMIT) + OFFSET)
    column = block * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(out + pair[:, None] * OUTPUTS + column, y, is_member[:, None] & (column < OUTPUTS))


@triton.jit
def combine(
    parts, weights, out,
    WIDTH: tl.constexpr, PICKS: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    NUM_BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // NUM_BLOCKS).to(tl.int64)
    column = tl.program_id(0) % NUM_BLOCKS * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    y = tl.load(out + row * WIDTH + column, column < WIDTH).to(tl.float32) if ADD else tl.zeros((BLOCK,), tl.float32)
    for turn in tl.static_range(PICKS):
        pair = row * PICKS + turn
        part = tl.load(parts + pair * WIDTH + column, column < WIDTH).to(tl.float32)
        y += part if weights is None else tl.load(weights + pair) * part
    tl.store(out + row * WIDTH + column, y, column < WIDTH)


@triton.jit
def list_tiles(
    members, counts, pairs, experts, num_rows,
    EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Fill one tile's entries of `linear_hopper.ExpertTiles`, from the lists of `sort_by_expert`."""
    release_next(OVERLAP)
    tile, index, m = tl.program_id(0), tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_M)
    wait_for_inputs(OVERLAP)
    sizes = tl.load(counts + index, index < EXPERTS, other=0)
    num_tiles = tl.cdiv(sizes, BLOCK_M)
    is_before = tl.cumsum(num_tiles) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    place = (tile - tl.sum(tl.where(is_before, num_tiles, 0))) * BLOCK_M + m
    is_member = place < tl.sum(tl.where(index == expert, sizes, 0))
    tl.store(pairs + tile * BLOCK_M + m, tl.load(members + expert * num_rows + place, is_member, other=-1))
    tl.store(experts + 1 + tile, expert)
    tl.store(experts, tl.sum(num_tiles), tile == 0)
