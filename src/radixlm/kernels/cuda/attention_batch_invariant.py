"""Batch-invariant paged attention: the result's bits depend only on a query and its keys.

Keys are split into parts at fixed positions. Each part's softmax starts from nothing and adds aligned blocks in order,
and the parts are then combined in order. So the result is the same whether one program computes all parts, or several
programs store theirs for the last one to combine.

A block or part that is fully masked for a row leaves that row's state unchanged. The only sums across a tile's columns
are the tensor cores' and one sum of integers. These kernels must be compiled without FMA contraction. They use the work
lists of `attention.py`.
"""

import triton
import triton.language as tl

from radixlm.kernels.cuda.attention import LOG2_E, LOWEST, _find_first, _load, _start, _start_at_sinks, _store
from radixlm.kernels.cuda.common import is_last, prefetch, release_next, tanh, wait_for_inputs
from radixlm.kernels.cuda.dequantize import from_cache


def count_parts(num_keys: int, part: int) -> int:
    """An upper bound on the number of parts in a context of `num_keys`."""
    return 8 * max((num_keys // part).bit_length() - 2, 2)


@triton.jit
def _find_part(n, PART: tl.constexpr):
    """The index and length of key n's part. The first 16 have PART keys; after that, 8 parts double the context."""
    unit = n // PART
    shift = tl.maximum((unit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 130, 0)  # floor(log2(unit)) - 3
    return 8 * shift + (unit >> shift), PART << shift


@triton.jit
def _round_up_to_part(n, PART: tl.constexpr):
    _, length = _find_part(n, PART)
    return (n + length - 1) & -length


@triton.jit
def _sum_weights(weights):
    """Sum each row exactly, so in any order: the bits of 1 + weight are the weight as an integer count of 2^-23."""
    units = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000
    return tl.sum(units, 1).to(tl.float32) * 1.1920928955078125e-07


@triton.jit
def _fold(whole, part):
    acc, best, total = whole
    part_acc, part_best, part_total = part
    new_best = tl.maximum(best, part_best)
    decay, weight = tl.exp2(best - new_best), tl.exp2(part_best - new_best)
    return tl.fma(part_acc, weight[:, None], acc * decay[:, None]), new_best, tl.fma(part_total, weight, total * decay)


@triton.jit
def _start_whole(q, sinks, head, wanted):
    acc, best, total = _start(q)
    if sinks is not None:
        best, total = _start_at_sinks(sinks + head, wanted)
    return acc, best, total


@triton.jit
def _store_whole(pointers, whole, wanted, DIM: tl.constexpr):
    acc, _, total = whole
    _store(pointers, acc * (1 / tl.maximum(total, 1e-30))[:, None], wanted, DIM)


@triton.jit
def _load_cache(pointers, wanted, DIM: tl.constexpr, q, OVERLAP: tl.constexpr):
    """Triton permutes the terms of an mma.sync, but not of a wgmma, if it sees that an operand was loaded as FP8."""
    x = from_cache(_load(pointers, wanted, DIM, q.shape[1]), q.dtype)
    if OVERLAP and pointers.dtype.element_ty.primitive_bitwidth == 8:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], q.dtype, False, 2)
    return x


@triton.jit
def _scan(
    whole, part, q, positions, first_seen, slope, keys, values, table, begin, end, lowest, length, stored, wanted,
    MASKED: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, SCALE: tl.constexpr,
    CAP: tl.constexpr, BLOCK_N: tl.constexpr, PART: tl.constexpr, GROUP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Add the blocks that begin in [begin, end). Only the keys in [lowest, length) may be read.

    A finished part is folded into `whole`, or else written to `stored`, where each row points into the first part.
    """
    FACTOR: tl.constexpr = (SCALE if CAP is None else CAP) * LOG2_E
    acc, best, total = part
    within = tl.arange(0, BLOCK_N)
    page = tl.load(table + (begin + within).to(tl.uint32) // PAGE, begin + within < end, other=0)
    for first in range(begin, end, BLOCK_N):
        n = first + within
        inside = (n >= lowest) & (n < length) if MASKED else None
        at = (page.to(tl.int64) * (KV_HEADS * PAGE) + n.to(tl.uint32) % PAGE) * DIM
        page = tl.load(table + (n + BLOCK_N).to(tl.uint32) // PAGE, n + BLOCK_N < end, other=0)
        scores = tl.dot(q, tl.trans(_load_cache(keys + at, inside, DIM, q, OVERLAP)))
        if CAP is not None:
            scores = tanh(scores * (SCALE / CAP))
        if slope is not None:
            scores -= (slope * (LOG2_E / FACTOR))[:, None] * (positions[:, None] - n[None, :]).to(tl.float32)
        if MASKED:
            visible = n[None, :] <= positions[:, None]
            if first_seen is not None:
                visible = visible & (n[None, :] >= first_seen[:, None])
            scores = tl.where(visible, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1) * FACTOR)
        weights = tl.exp2(tl.fma(scores, tl.full((1, 1), FACTOR, tl.float32), -new_best[:, None]))
        decay = tl.exp2(best - new_best)
        total, best = tl.fma(total, decay, _sum_weights(weights)), new_best
        v = _load_cache(values + at, inside, DIM, q, OVERLAP)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None])

        index, part_length = _find_part(first, PART)
        is_finished = ((first + BLOCK_N) & (part_length - 1) == 0) | (first + BLOCK_N >= length)
        if is_finished:
            if stored is None:
                whole = _fold(whole, (acc, best, total))
            else:
                target = stored + index * (GROUP * (q.shape[1] + 4))
                _store(target, acc, wanted, q.shape[1])
                tl.store(target + q.shape[1], best, wanted)
                tl.store(target + q.shape[1] + 1, total, wanted)
        # Multiply instead of selecting: Triton 3.6 does not wait for a wgmma that only branches and selects read.
        keep = tl.where(is_finished, 0.0, 1.0)
        acc, best, total = acc * keep, tl.where(is_finished, LOWEST, best), total * keep
    return whole, (acc, best, total)


@triton.jit
def invariant_extend(
    qkv, keys, values, pages, slots, positions, sinks, slopes, out, pages_stride, tiles,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, SCALE: tl.constexpr,
    CAP: tl.constexpr, WINDOW: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    CHUNKED: tl.constexpr, ROW_HEADS: tl.constexpr, PART: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, tile = tl.program_id(0) % KV_HEADS, tiles + 7 * (tl.program_id(0) // KV_HEADS)
    first_row, num_tokens, first_pair = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    pair = first_pair + tl.arange(0, BLOCK_M)
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    row, start = (first_row + token).to(tl.int64), tl.load(positions + first_row)
    table = pages + tl.load(slots + first_row).to(tl.int64) * pages_stride
    keys, values = keys + kv_head * PAGE * DIM, values + kv_head * PAGE * DIM
    earliest = start + first_pair // GROUP
    length = start + tl.minimum((first_pair + BLOCK_M - 1) // GROUP + 1, num_tokens)
    first_seen = None if WINDOW is None else _find_first(start + token, WINDOW, CHUNKED)
    slope = None if slopes is None else tl.load(slopes + head)
    wait_for_inputs(OVERLAP)

    q = _load(qkv + (row * ROW_HEADS + head) * DIM, token < num_tokens, DIM, BLOCK_D)
    whole, part = _start_whole(q, sinks, head, token < num_tokens), _start(q)
    # Every row sees the blocks in [open_begin, open_end). Those before and after need a mask.
    lowest, open_begin, open_end = 0, 0, earliest // BLOCK_N * BLOCK_N
    if WINDOW is not None:
        lowest = _find_first(earliest, WINDOW, CHUNKED)
        open_begin = tl.minimum(tl.cdiv(_find_first(length - 1, WINDOW, CHUNKED), BLOCK_N) * BLOCK_N, open_end)
        whole, part = _scan(
            whole, part, q, start + token, first_seen, slope, keys, values, table, lowest // BLOCK_N * BLOCK_N,
            open_begin, lowest, length, None, None,
            True, KV_HEADS, DIM, PAGE, SCALE, CAP, BLOCK_N, PART, GROUP, OVERLAP,
        )  # fmt: skip
    whole, part = _scan(
        whole, part, q, start + token, first_seen, slope, keys, values, table, open_begin, open_end,
        lowest, length, None, None, False, KV_HEADS, DIM, PAGE, SCALE, CAP, BLOCK_N, PART, GROUP, OVERLAP,
    )  # fmt: skip
    whole, part = _scan(
        whole, part, q, start + token, first_seen, slope, keys, values, table, open_end, length,
        lowest, length, None, None, True, KV_HEADS, DIM, PAGE, SCALE, CAP, BLOCK_N, PART, GROUP, OVERLAP,
    )  # fmt: skip
    _store_whole(out + (row * HEADS + head) * DIM, whole, token < num_tokens, DIM)


@triton.jit
def _fold_stored(
    stored, sinks, first_head, out, first, last, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr
):  # fmt: skip
    g = tl.arange(0, triton.next_power_of_2(GROUP))
    whole = _start_whole(tl.zeros((g.shape[0], BLOCK_D), tl.float32), sinks, first_head + g, g < GROUP)
    for done in range(first, last + 1, 4):
        for step in tl.static_range(4):  # so that several loads are in flight
            source, wanted = stored + ((done + step) * GROUP + g) * (BLOCK_D + 4), (g < GROUP) & (done + step <= last)
            acc = tl.load(source[:, None] + tl.arange(0, BLOCK_D)[None, :], wanted[:, None], 0.0, cache_modifier=".cg")
            best = tl.load(source + BLOCK_D, wanted, LOWEST, cache_modifier=".cg")
            total = tl.load(source + BLOCK_D + 1, wanted, 0.0, cache_modifier=".cg")
            whole = _fold(whole, (acc, best, total))
    _store_whole(out + g * DIM, whole, g < GROUP, DIM)


@triton.jit
def invariant_decode(
    qkv, keys, values, pages, slots, positions, sinks, slopes, out, pages_stride, items, parts, counters, max_parts,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, SCALE: tl.constexpr,
    CAP: tl.constexpr, WINDOW: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    CHUNKED: tl.constexpr, ROW_HEADS: tl.constexpr, PART: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`parts` is [row that has several programs, key head, max_parts, query head, BLOCK_D + 4]."""
    release_next(OVERLAP)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, item = tl.program_id(0) % KV_HEADS, items + 7 * (tl.program_id(0) // KV_HEADS)
    num_programs = tl.load(item)
    if num_programs == 0:
        return
    turn, row, counter = tl.load(item + 1), tl.load(item + 2).to(tl.int64), (tl.load(item + 6) - 1) * KV_HEADS + kv_head
    length, lowest = tl.load(positions + row) + 1, tl.zeros((), tl.int32)
    if WINDOW is not None:
        lowest = _find_first(length - 1, WINDOW, CHUNKED)
    share = tl.cdiv(length - lowest, num_programs)
    begin = tl.where(turn == 0, lowest // BLOCK_N * BLOCK_N, _round_up_to_part(lowest + turn * share, PART))
    end = tl.minimum(_round_up_to_part(lowest + (turn + 1) * share, PART), length)
    table = pages + tl.load(slots + row).to(tl.int64) * pages_stride
    keys, values = keys + kv_head * PAGE * DIM, values + kv_head * PAGE * DIM
    ROW_BYTES: tl.constexpr = DIM * (keys.dtype.element_ty.primitive_bitwidth // 8)
    if ROW_BYTES % 16 == 0:  # prefetch the first pages while the previous kernel computes the queries
        lane, ahead = tl.arange(0, 256), tl.maximum(begin, lowest)
        wanted = (lane < tl.minimum(tl.cdiv(PART, PAGE), 16)) & (ahead + lane * PAGE < end)
        at = tl.load(table + ahead // PAGE + lane, wanted, other=0).to(tl.int64) * (KV_HEADS * PAGE * DIM)
        prefetch(keys + at, wanted, PAGE * ROW_BYTES, OVERLAP)
        prefetch(values + at, wanted, PAGE * ROW_BYTES, OVERLAP)
    wait_for_inputs(OVERLAP)

    g, first_head = tl.arange(0, BLOCK_M), kv_head * GROUP
    q = _load(qkv + (row * ROW_HEADS + first_head + g) * DIM, g < GROUP, DIM, BLOCK_D)
    slope = None if slopes is None else tl.load(slopes + first_head + g, g < GROUP, other=0.0)
    position = tl.full((BLOCK_M,), -1, tl.int32) + length
    first_seen = None if WINDOW is None else _find_first(position, WINDOW, CHUNKED)
    out += (row * HEADS + first_head) * DIM
    if num_programs == 1:
        whole, _ = _scan(
            _start_whole(q, sinks, first_head + g, g < GROUP), _start(q), q, position, first_seen, slope, keys,
            values, table, begin, end, lowest, length, None, None,
            True, KV_HEADS, DIM, PAGE, SCALE, CAP, BLOCK_N, PART, GROUP, OVERLAP,
        )  # fmt: skip
        _store_whole(out + g * DIM, whole, g < GROUP, DIM)
        return

    stored = parts + counter.to(tl.int64) * max_parts * (GROUP * (BLOCK_D + 4))
    _scan(
        _start(q), _start(q), q, position, first_seen, slope, keys, values, table, begin, end, lowest, length,
        stored + g * (BLOCK_D + 4), g < GROUP, True, KV_HEADS, DIM, PAGE, SCALE, CAP, BLOCK_N, PART, GROUP, OVERLAP,
    )  # fmt: skip
    if is_last(counters + counter, num_programs):
        first, last = _find_part(lowest, PART)[0], _find_part(length - 1, PART)[0]
        _fold_stored(stored, sinks, first_head, out, first, last, GROUP, DIM, BLOCK_D)
