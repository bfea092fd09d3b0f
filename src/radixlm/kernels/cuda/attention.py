"""Paged attention: three kernels around one inner loop, and one that merges their partial results.

`extend` handles spans of several tokens, as in prefill, and `decode` single tokens. Both may split a long context into
parts (flash-decoding). `shared` is cascade attention: it reads a prefix once for all rows that share it, and leaves
more parts. `merge` runs last.

`decode` runs beside `shared`, whose results it does not need. So `shared` releases it only when their common inputs are
complete, and `decode` waits for `shared` at its end, on behalf of `merge`.

A program handles one KV head. The rows of its tile are (token, query head) pairs, so a page is read once for all query
heads of that KV head. Scores are in base 2. `attention_schedule.py` builds the work lists.

`sinks`, ALiBi's `slopes` and `lookahead` are None for most models, and are then compiled out. A row of `qkv` has
ROW_HEADS heads, of which the queries come first.
"""

import triton
import triton.language as tl

from radixlm.kernels.cuda.common import prefetch, release_next, tanh, wait_for_inputs
from radixlm.kernels.cuda.dequantize import from_cache

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # the best score before any key; finite, so that a fully masked block gives no NaN


@triton.jit
def _load(pointers, wanted, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """[row, BLOCK_D] from each row's pointer; zero outside the head and in rows that are not wanted."""
    d = tl.arange(0, BLOCK_D)[None, :]
    if wanted is None:
        if DIM == BLOCK_D:
            return tl.load(pointers[:, None] + d)
        else:
            return tl.load(pointers[:, None] + d, d < DIM, other=0.0)
    else:
        return tl.load(pointers[:, None] + d, wanted[:, None] & (d < DIM), other=0.0)


@triton.jit
def _store(pointers, x, wanted, DIM: tl.constexpr):
    d = tl.arange(0, x.shape[1])[None, :]
    tl.store(pointers[:, None] + d, x, wanted[:, None] & (d < DIM))


@triton.jit
def _start(q):
    """The initial state of the online softmax: weighted sum of values, maximum score, and sum of weights."""
    return (
        tl.zeros(q.shape, tl.float32),
        tl.full((q.shape[0],), LOWEST, tl.float32),
        tl.zeros((q.shape[0],), tl.float32),
    )


@triton.jit
def _start_at_sinks(sinks, wanted):
    """The initial maximum score and sum of weights, counting the attention sink of each wanted row."""
    return tl.where(wanted, tl.load(sinks, wanted, other=0.0) * LOG2_E, LOWEST), tl.where(wanted, 1.0, 0.0)


@triton.jit
def _find_first(position, WINDOW: tl.constexpr, CHUNKED: tl.constexpr):
    """The first key in the window of the query at `position`."""
    return position // WINDOW * WINDOW if CHUNKED else tl.maximum(position - WINDOW + 1, 0)


@triton.jit
def _accumulate(
    acc, best, total, q, positions, first_seen, last_seen, slope, keys, values, table, begin, end,
    MASKED: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, SCALE: tl.constexpr,
    CAP: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Add the keys in [begin, end), which are whole blocks unless MASKED. A row sees `first_seen` to `last_seen`."""
    FACTOR: tl.constexpr = (SCALE if CAP is None else CAP) * LOG2_E
    if keys.dtype.element_ty.primitive_bitwidth == 8 and q.dtype == tl.bfloat16:
        q = q.to(tl.float16)  # which FP8 becomes in one instruction
    # Page numbers are read a block ahead, which leaves all of the compiler's pipeline stages to the keys and values.
    within = tl.arange(0, BLOCK_N)
    page = tl.load(table + (begin + within).to(tl.uint32) // PAGE, begin + within < end, other=0)
    for first in range(begin, end, BLOCK_N):
        n = first + within
        inside = n < end if MASKED else None
        at = (page.to(tl.int64) * (KV_HEADS * PAGE) + n.to(tl.uint32) % PAGE) * DIM
        page = tl.load(table + (n + BLOCK_N).to(tl.uint32) // PAGE, n + BLOCK_N < end, other=0)
        k = from_cache(_load(keys + at, inside, DIM, q.shape[1]), q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if CAP is not None:
            scores = tanh(scores * (SCALE / CAP))
        if slope is not None:
            scores -= (slope * (LOG2_E / FACTOR))[:, None] * tl.abs(n[None, :] - positions[:, None]).to(tl.float32)
        if MASKED:
            visible = (n < end)[None, :]
            if last_seen is not None:
                visible = visible & (n[None, :] <= last_seen[:, None])
            if first_seen is not None:
                visible = visible & (n[None, :] >= first_seen[:, None])
            scores = tl.where(visible, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1) * FACTOR)
        weights = tl.exp2(scores * FACTOR - new_best[:, None])
        decay = tl.exp2(best - new_best)
        total, best = total * decay + tl.sum(weights, 1), new_best
        v = from_cache(_load(values + at, inside, DIM, q.shape[1]), q.dtype)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
    return acc, best, total


@triton.jit
def _store_part(parts, lse, index, acc, best, total, wanted, DIM: tl.constexpr):
    """Store the attention output over some of the keys, with the log-sum-exp of their scores."""
    total = tl.maximum(total, 1e-30)
    _store(parts + index.to(tl.int64) * DIM, acc / total[:, None], wanted, DIM)
    tl.store(lse + index, best + tl.log2(total), wanted)


@triton.jit
def extend(
    qkv, keys, values, pages, pages_stride, slots, positions, tiles, parts, lse, lookahead, sinks, slopes, out,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, SCALE: tl.constexpr,
    CAP: tl.constexpr, WINDOW: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    CHUNKED: tl.constexpr, ROW_HEADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, tile = tl.program_id(0) % KV_HEADS, tiles + 7 * (tl.program_id(0) // KV_HEADS)
    first_row, length, first_pair = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    begin, limit, first_part, num_parts = tl.load(tile + 3), tl.load(tile + 4), tl.load(tile + 5), tl.load(tile + 6)
    pair = first_pair + tl.arange(0, BLOCK_M)
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    row, start = (first_row + token).to(tl.int64), tl.load(positions + first_row)
    table = pages + tl.load(slots + first_row).to(tl.int64) * pages_stride
    keys, values = keys + kv_head * PAGE * DIM, values + kv_head * PAGE * DIM
    earliest, end = start + first_pair // GROUP, start + tl.minimum((first_pair + BLOCK_M - 1) // GROUP + 1, length)
    position = start + token
    last_seen, open_limit = position, earliest
    if lookahead is not None:
        last_seen = position + tl.load(lookahead + row, token < length, other=0)
        end += tl.load(lookahead + first_row + (end - start - 1))
        if WINDOW is None:
            open_limit += tl.load(lookahead + first_row + first_pair // GROUP)
    end, open_limit = tl.minimum(end, limit), tl.minimum(open_limit, limit)
    first_seen = None if WINDOW is None else _find_first(position, WINDOW, CHUNKED)
    slope = None if slopes is None else tl.load(slopes + head)
    wait_for_inputs(OVERLAP)

    q = _load(qkv + (row * ROW_HEADS + head) * DIM, token < length, DIM, BLOCK_D)
    acc, best, total = _start(q)
    if sinks is not None:  # they belong to the first part
        best, total = _start_at_sinks(sinks + head, (token < length) & (begin == 0))
    # Every row sees the keys in [open_begin, open_end). Those before and after need a mask.
    open_begin = begin
    if WINDOW is not None:
        open_begin = tl.minimum(_find_first(end - 1, WINDOW, CHUNKED), earliest)
        acc, best, total = _accumulate(
            acc, best, total, q, position, first_seen, last_seen, slope, keys, values, table,
            _find_first(earliest, WINDOW, CHUNKED), open_begin, True, KV_HEADS, DIM, PAGE, SCALE, CAP, BLOCK_N,
        )  # fmt: skip
    open_end = open_begin + (open_limit - open_begin) // BLOCK_N * BLOCK_N
    acc, best, total = _accumulate(
        acc, best, total, q, position, None, None, slope, keys, values, table, open_begin, open_end,
        False, KV_HEADS, DIM, PAGE, SCALE, CAP, BLOCK_N,
    )  # fmt: skip
    acc, best, total = _accumulate(
        acc, best, total, q, position, first_seen, last_seen, slope, keys, values, table, open_end, end,
        True, KV_HEADS, DIM, PAGE, SCALE, CAP, BLOCK_N,
    )  # fmt: skip
    if num_parts == 1:
        _store(out + (row * HEADS + head) * DIM, acc * (1 / tl.maximum(total, 1e-30))[:, None], token < length, DIM)
    else:
        _store_part(parts, lse, (first_part + token * num_parts) * HEADS + head, acc, best, total, token < length, DIM)


@triton.jit
def shared(
    qkv, keys, values, pages, pages_stride, slots, positions, items, parts, lse, members,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, SCALE: tl.constexpr,
    CAP: tl.constexpr, WINDOW: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    CHUNKED: tl.constexpr, ROW_HEADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, item = tl.program_id(0) % KV_HEADS, items + 6 * (tl.program_id(0) // KV_HEADS)
    count = tl.load(item)
    if count == 0:
        return
    members += 2 * tl.load(item + 1)
    pair, part, begin, end = (
        tl.load(item + 2) + tl.arange(0, BLOCK_M),
        tl.load(item + 3),
        tl.load(item + 4),
        tl.load(item + 5),
    )
    member, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    row = tl.load(members + 2 * member, member < count, other=0).to(tl.int64)
    index = (tl.load(members + 2 * member + 1, member < count, other=0) + part) * HEADS + head
    table = pages + tl.load(slots + tl.load(members)).to(tl.int64) * pages_stride
    wait_for_inputs(OVERLAP)
    release_next(OVERLAP)

    q = _load(qkv + (row * ROW_HEADS + head) * DIM, member < count, DIM, BLOCK_D)
    acc, best, total = _start(q)
    acc, best, total = _accumulate(
        acc, best, total, q, None, None, None, None, keys + kv_head * PAGE * DIM, values + kv_head * PAGE * DIM,
        table, begin, end, False, KV_HEADS, DIM, PAGE, SCALE, CAP, BLOCK_N,
    )  # fmt: skip
    _store_part(parts, lse, index, acc, best, total, member < count, DIM)


@triton.jit
def decode(
    qkv, keys, values, pages, pages_stride, slots, positions, items, parts, lse, sinks, slopes, out, follows_shared,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, SCALE: tl.constexpr,
    CAP: tl.constexpr, WINDOW: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    CHUNKED: tl.constexpr, ROW_HEADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, item = tl.program_id(0) % KV_HEADS, items + 7 * (tl.program_id(0) // KV_HEADS)
    num_parts = tl.load(item)
    if num_parts == 0:
        if tl.program_id(0) == 0:  # the whole list is padding
            wait_for_inputs(OVERLAP)
        return
    part, row, lowest = tl.load(item + 1), tl.load(item + 2).to(tl.int64), tl.load(item + 3)
    first_part, num_shared_parts = tl.load(item + 4), tl.load(item + 5)
    length = tl.load(positions + row) + 1
    if WINDOW is not None:
        lowest = _find_first(length - 1, WINDOW, CHUNKED)
    share = tl.cdiv(tl.cdiv(length - lowest, num_parts), BLOCK_N) * BLOCK_N
    begin = lowest + part * share
    end = tl.minimum(begin + share, length)
    table = pages + tl.load(slots + row).to(tl.int64) * pages_stride
    keys, values = keys + kv_head * PAGE * DIM, values + kv_head * PAGE * DIM
    ROW_BYTES: tl.constexpr = DIM * min(keys.dtype.element_ty.primitive_bitwidth // 8, 2)
    if ROW_BYTES % 16 == 0:  # prefetch the first pages while the previous kernel computes the queries
        lane = tl.arange(0, 256)
        wanted = (lane < tl.minimum(tl.cdiv(128, PAGE), 16)) & (begin + lane * PAGE < end)
        at = tl.load(table + begin // PAGE + lane, wanted, other=0).to(tl.int64) * (KV_HEADS * PAGE * DIM)
        prefetch(keys + at, wanted, PAGE * ROW_BYTES, OVERLAP)
        prefetch(values + at, wanted, PAGE * ROW_BYTES, OVERLAP)
    if follows_shared == 0:
        wait_for_inputs(OVERLAP)

    g, first_head = tl.arange(0, BLOCK_M), kv_head * GROUP
    q = _load(qkv + (row * ROW_HEADS + first_head + g) * DIM, g < GROUP, DIM, BLOCK_D)
    acc, best, total = _start(q)
    if sinks is not None:  # they belong to the first of the row's own parts
        best, total = _start_at_sinks(sinks + first_head + g, (g < GROUP) & (part == 0))
    slope = None if slopes is None else tl.load(slopes + first_head + g, g < GROUP, other=0.0)
    acc, best, total = _accumulate(
        acc, best, total, q, tl.full((BLOCK_M,), -1, tl.int32) + length, None, None, slope, keys, values, table,
        begin, end, True, KV_HEADS, DIM, PAGE, SCALE, CAP, BLOCK_N,
    )  # fmt: skip
    if num_shared_parts + num_parts == 1:
        _store(out + (row * HEADS + first_head + g) * DIM, acc / total[:, None], g < GROUP, DIM)
    else:
        index = (first_part + num_shared_parts + part) * HEADS + first_head + g
        _store_part(parts, lse, index, acc, best, total, g < GROUP, DIM)
    if follows_shared != 0 and tl.program_id(0) == 0:
        wait_for_inputs(OVERLAP)


@triton.jit
def merge(
    out, parts, lse, items, HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program combines BLOCK_D dimensions of BLOCK_H heads of one row, BLOCK_P parts at a time."""
    release_next(OVERLAP)
    NUM_BLOCKS: tl.constexpr = (DIM + BLOCK_D - 1) // BLOCK_D
    item = items + 3 * tl.program_id(1)
    count, row, first_part = tl.load(item), tl.load(item + 1).to(tl.int64), tl.load(item + 2).to(tl.int64)
    if count == 0 and tl.program_id(0) + tl.program_id(1) > 0:
        return
    head = tl.program_id(0) // NUM_BLOCKS * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    d = tl.program_id(0) % NUM_BLOCKS * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    parts, lse = parts + first_part * (HEADS * DIM), lse + first_part * HEADS
    wait_for_inputs(OVERLAP)

    acc = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
    best, total = tl.full((BLOCK_H,), LOWEST, tl.float32), tl.zeros((BLOCK_H,), tl.float32)
    for done in range(0, count, BLOCK_P):
        p = done + tl.arange(0, BLOCK_P)[None, :]
        index, inside = p * HEADS + head, (p < count) & (head < HEADS)
        part = tl.load(parts + index[:, :, None] * DIM + d[:, None, :], inside[:, :, None] & (d < DIM)[:, None, :], 0.0)
        mass = tl.load(lse + index, inside, other=float("-inf"))
        new_best = tl.maximum(best, tl.max(mass, 1))
        weights, decay = tl.exp2(mass - new_best[:, None]), tl.exp2(best - new_best)
        acc = acc * decay[:, None] + tl.sum(part * weights[:, :, None], 1)
        total, best = total * decay + tl.sum(weights, 1), new_best
    y = acc * (1 / tl.maximum(total, 1e-30))[:, None]
    tl.store(out + (row * HEADS + head) * DIM + d, y, (head < HEADS) & (d < DIM) & (count > 0))
