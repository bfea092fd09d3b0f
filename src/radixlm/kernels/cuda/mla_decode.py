"""MLA with absorbed weights, directly on the cached latents. It serves decoding and short spans.

`prepare` projects the queries into the latent space, and `finish` projects the results back. Between them, `extend`,
`shared` and `decode` do the same as in `attention.py`, from the same work lists. They replace each query in `mixed`,
which is [row, head, rank], by its average of the latents. `attention.merge` combines their partial results.

With TRANSPOSED, 16 heads are the short side of Hopper's matrix instructions, and their queries stay in shared memory.
"""

import triton
import triton.language as tl

from radixlm.kernels.cuda.attention import LOG2_E, LOWEST, _load, _store, _store_part
from radixlm.kernels.cuda.common import prefetch, release_next, wait_for_inputs
from radixlm.kernels.cuda.dequantize import from_cache, to_cache


@triton.constexpr_function
def padded(dim):
    """`dim`, rounded up to a size that `tl.dot` accepts."""
    return max(1 << (dim - 1).bit_length(), 16)


@triton.jit
def _rotate(source, target, wanted, cos, sin, HALF: tl.constexpr):
    a = tl.load(source, wanted, other=0.0).to(tl.float32)
    b = tl.load(source + HALF, wanted, other=0.0).to(tl.float32)
    tl.store(target, to_cache(a * cos - b * sin, target), wanted)
    tl.store(target + HALF, to_cache(b * cos + a * sin, target), wanted)


@triton.jit
def _project(
    x, weight, out, rows, num_rows, program, HEADS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    X_ROW: tl.constexpr, X_HEAD: tl.constexpr, WEIGHT_HEAD: tl.constexpr, BY_INPUT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A tile of out[row, head] = x[row, head] @ weight[head]. A head's matrix is [input, output] if BY_INPUT."""
    NUM_BLOCKS: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    head, n = program // NUM_BLOCKS % HEADS, program % NUM_BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    m, k = program // (NUM_BLOCKS * HEADS) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, padded(INPUTS))[:, None]
    at = k * OUTPUTS + n if BY_INPUT else n * INPUTS + k
    w = tl.load(weight + head * WEIGHT_HEAD + at, (k < INPUTS) & (n < OUTPUTS), other=0.0)
    row = tl.load(rows + m, m < num_rows, other=0).to(tl.int64)
    wait_for_inputs(OVERLAP)
    y = tl.dot(_load(x + row * X_ROW + head * X_HEAD, m < num_rows, INPUTS, padded(INPUTS)), w, input_precision="ieee")
    tl.store(out + (row[:, None] * HEADS + head) * OUTPUTS + n, y, (m < num_rows)[:, None] & (n < OUTPUTS))


@triton.jit
def prepare(
    queries, latents, gain, up, rotations, slots, positions, pages, pool, rows, mixed,
    num_rows, num_projecting, pages_stride, eps,
    HEADS: tl.constexpr, RANK: tl.constexpr, PLAIN: tl.constexpr, ROTARY: tl.constexpr, VALUE: tl.constexpr,
    QUERIES_ROW: tl.constexpr, LATENTS_ROW: tl.constexpr, PAGE: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The first programs absorb the queries of `rows`. Each other one rotates a row's queries and caches its key."""
    release_next(OVERLAP)
    HALF: tl.constexpr = ROTARY // 2
    if tl.program_id(0) < num_projecting:
        _project(
            queries, up, mixed, rows, num_rows, tl.program_id(0), HEADS, PLAIN, RANK, QUERIES_ROW, PLAIN + ROTARY,
            (PLAIN + VALUE) * RANK, True, BLOCK_M, BLOCK_N, OVERLAP,
        )  # fmt: skip
    else:
        row = (tl.program_id(0) - num_projecting).to(tl.int64)
        slot, position = tl.load(slots + row), tl.load(positions + row)
        page = tl.load(pages + slot.to(tl.int64) * pages_stride + position // PAGE, slot >= 0, other=0)
        i, d, head = tl.arange(0, padded(RANK)), tl.arange(0, padded(HALF))[None, :], tl.arange(0, padded(HEADS))
        gains = tl.load(gain + i, i < RANK, other=0.0)
        cos = tl.load(rotations + row * ROTARY + d, d < HALF, other=0.0)
        sin = tl.load(rotations + row * ROTARY + HALF + d, d < HALF, other=0.0)
        source = latents + (row + 1) * LATENTS_ROW - (RANK + ROTARY)
        target = pool + (page.to(tl.int64) * PAGE + position % PAGE) * (RANK + ROTARY)
        wait_for_inputs(OVERLAP)

        latent = tl.load(source + i, i < RANK, other=0.0).to(tl.float32)
        rotary = queries + row * QUERIES_ROW + head[:, None] * (PLAIN + ROTARY) + PLAIN + d
        _rotate(rotary, rotary, (head < HEADS)[:, None] & (d < HALF), cos, sin, HALF)
        _rotate(source + RANK + d, target + RANK + d, (d < HALF) & (slot >= 0), cos, sin, HALF)
        latent = latent * tl.rsqrt(tl.sum(latent * latent) / RANK + eps) * gains
        tl.store(target + i, to_cache(latent, pool), (i < RANK) & (slot >= 0))


@triton.jit
def finish(
    mixed, up, rows, out, num_rows, HEADS: tl.constexpr, RANK: tl.constexpr, PLAIN: tl.constexpr, VALUE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    _project(
        mixed, up + PLAIN * RANK, out, rows, num_rows, tl.program_id(0), HEADS, RANK, VALUE, HEADS * RANK, RANK,
        (PLAIN + VALUE) * RANK, False, BLOCK_M, BLOCK_N, OVERLAP,
    )  # fmt: skip


@triton.jit
def softmax_step(scores, best, total, SCALE: tl.constexpr, KEYS: tl.constexpr):
    """A step of the online softmax along axis KEYS. Returns the weights, the accumulator's decay and the new state."""
    new_best = tl.maximum(best, tl.max(scores, KEYS) * (SCALE * LOG2_E))
    weights, decay = tl.exp2(scores * (SCALE * LOG2_E) - tl.expand_dims(new_best, KEYS)), tl.exp2(best - new_best)
    return weights, tl.expand_dims(decay, KEYS), new_best, total * decay + tl.sum(weights, KEYS)


@triton.jit
def _locate(table, first, end, PAGE: tl.constexpr, BLOCK_N: tl.constexpr):
    """Where in the pool each position of a block is, counted in positions. 16 divides `first`."""
    within = tl.arange(0, BLOCK_N)
    if PAGE % 16 == 0:  # a thread then holds a page number for each run of 16, and not for each of its positions
        places = tl.zeros((BLOCK_N,), tl.int32)
        for run in tl.static_range(0, BLOCK_N, 16):
            n = first + run
            place = tl.load(table + n // PAGE, n < end, other=0) * PAGE + n % PAGE
            places = tl.where(within >= run, place, places)
        return places + within % 16
    else:
        n = first + within
        return tl.load(table + n // PAGE, n < end, other=0) * PAGE + n % PAGE


@triton.jit
def _fetch_ahead(pool, table, first, end, WIDTH: tl.constexpr, PAGE: tl.constexpr, COUNT: tl.constexpr, OVERLAP):
    """Prefetch COUNT positions into the L2 cache."""
    BYTES: tl.constexpr = WIDTH if pool.dtype.element_ty.primitive_bitwidth == 8 else 2 * WIDTH
    if BYTES % 16 == 0:
        RUN: tl.constexpr = 16 if PAGE % 16 == 0 else 1  # 16 divides `first`
        lane = tl.arange(0, 256)
        n = first + lane * RUN
        wanted = (lane * RUN < COUNT) & (n < end)
        page = tl.load(table + n.to(tl.uint32) // PAGE, wanted, other=0)
        at = pool + (page.to(tl.int64) * PAGE + n.to(tl.uint32) % PAGE) * WIDTH
        prefetch(at, wanted, RUN * BYTES, OVERLAP)


@triton.jit
def _average(
    mixed, queries, pool, table, row, head, wanted, last, begin, end,
    HEADS: tl.constexpr, RANK: tl.constexpr, PLAIN: tl.constexpr, ROTARY: tl.constexpr, QUERIES_ROW: tl.constexpr,
    PAGE: tl.constexpr, SCALE: tl.constexpr, BLOCK_N: tl.constexpr, TRANSPOSED: tl.constexpr, AHEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """The running softmax of (row, head) pairs after the positions in [begin, end), each up to its `last` if given."""
    KEYS: tl.constexpr = 0 if TRANSPOSED else 1
    places = _locate(table, begin, end, PAGE, BLOCK_N)
    wait_for_inputs(OVERLAP)

    q = _load(mixed + (row * HEADS + head) * RANK, wanted, RANK, padded(RANK))
    q_rotary = _load(queries + row * QUERIES_ROW + head * (PLAIN + ROTARY) + PLAIN, wanted, ROTARY, padded(ROTARY))
    if TRANSPOSED:
        q, q_rotary = tl.trans(q), tl.trans(q_rotary)
    acc, best, total = (
        tl.zeros(q.shape, tl.float32),
        tl.full(head.shape, LOWEST, tl.float32),
        tl.zeros(head.shape, tl.float32),
    )
    for first in range(begin, end, BLOCK_N):
        offsets = places.to(tl.int64) * (RANK + ROTARY)
        # Triton 3.6 overrates their alignment when pages hold an even number of positions.
        if (RANK + ROTARY) % (16 if pool.dtype.element_ty.primitive_bitwidth == 8 else 8):
            offsets = tl.multiple_of(offsets, 1)
        n, at = first + tl.arange(0, BLOCK_N), pool + offsets
        places = _locate(table, first + BLOCK_N, end, PAGE, BLOCK_N)  # a block ahead, to save a pipeline stage
        if AHEAD:
            _fetch_ahead(pool, table, first + AHEAD, end, RANK + ROTARY, PAGE, BLOCK_N, OVERLAP)
        latent, key = _load(at, n < end, RANK, padded(RANK)), _load(at + RANK, n < end, ROTARY, padded(ROTARY))
        latent, key = from_cache(latent, q.dtype), from_cache(key, q.dtype)
        if TRANSPOSED:
            scores = tl.dot(key, q_rotary, tl.dot(latent, q, input_precision="ieee"), input_precision="ieee")
        else:
            scores = tl.dot(q, tl.trans(latent), input_precision="ieee")
            scores = tl.dot(q_rotary, tl.trans(key), scores, input_precision="ieee")
        visible = tl.expand_dims(n < end, 1 - KEYS)
        if last is not None:
            visible = visible & (tl.expand_dims(n, 1 - KEYS) <= tl.expand_dims(last, KEYS))
        weights, decay, best, total = softmax_step(tl.where(visible, scores, float("-inf")), best, total, SCALE, KEYS)
        if TRANSPOSED:
            acc = tl.dot(tl.trans(latent), weights.to(latent.dtype), acc * decay, input_precision="ieee")
        else:
            acc = tl.dot(weights.to(latent.dtype), latent, acc * decay, input_precision="ieee")
    if TRANSPOSED:
        acc = tl.trans(acc)
    return acc, best, total


@triton.jit
def extend(
    mixed, queries, pool, pages, slots, positions, tiles, pages_stride,
    HEADS: tl.constexpr, RANK: tl.constexpr, PLAIN: tl.constexpr, ROTARY: tl.constexpr, QUERIES_ROW: tl.constexpr,
    PAGE: tl.constexpr, SCALE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TRANSPOSED: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    tile = tiles + 7 * tl.program_id(0)
    first_row, length, first_pair = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    pair, start = first_pair + tl.arange(0, BLOCK_M), tl.load(positions + first_row)
    token, head = pair // HEADS, pair % HEADS
    row, end = (first_row + token).to(tl.int64), start + tl.minimum((first_pair + BLOCK_M - 1) // HEADS + 1, length)
    table = pages + tl.load(slots + first_row).to(tl.int64) * pages_stride
    acc, _, total = _average(
        mixed, queries, pool, table, row, head, token < length, start + token, 0, end,
        HEADS, RANK, PLAIN, ROTARY, QUERIES_ROW, PAGE, SCALE, BLOCK_N, TRANSPOSED, 0, OVERLAP,
    )  # fmt: skip
    _store(mixed + (row * HEADS + head) * RANK, acc * (1 / total)[:, None], token < length, RANK)


@triton.jit
def shared(
    mixed, queries, pool, pages, slots, items, members, parts, lse, pages_stride,
    HEADS: tl.constexpr, RANK: tl.constexpr, PLAIN: tl.constexpr, ROTARY: tl.constexpr, QUERIES_ROW: tl.constexpr,
    PAGE: tl.constexpr, SCALE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TRANSPOSED: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    item = items + 6 * tl.program_id(0)
    count = tl.load(item)
    if count == 0:
        return
    members, pair = members + 2 * tl.load(item + 1), tl.load(item + 2) + tl.arange(0, BLOCK_M)
    member, head, wanted = members + 2 * (pair // HEADS), pair % HEADS, pair < count * HEADS
    row, part = tl.load(member, wanted, other=0).to(tl.int64), tl.load(member + 1, wanted, other=0) + tl.load(item + 3)
    table = pages + tl.load(slots + tl.load(members)).to(tl.int64) * pages_stride
    acc, best, total = _average(
        mixed, queries, pool, table, row, head, wanted, None, tl.load(item + 4), tl.load(item + 5),
        HEADS, RANK, PLAIN, ROTARY, QUERIES_ROW, PAGE, SCALE, BLOCK_N, TRANSPOSED, 0, OVERLAP,
    )  # fmt: skip
    _store_part(parts, lse, part * HEADS + head, acc, best, total, wanted, RANK)


@triton.jit
def decode(
    mixed, queries, pool, pages, slots, positions, items, parts, lse, pages_stride,
    HEADS: tl.constexpr, RANK: tl.constexpr, PLAIN: tl.constexpr, ROTARY: tl.constexpr, QUERIES_ROW: tl.constexpr,
    PAGE: tl.constexpr, SCALE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TRANSPOSED: tl.constexpr,
    AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """An item has a program for every BLOCK_M heads."""
    release_next(OVERLAP)
    NUM_BLOCKS: tl.constexpr = (HEADS + BLOCK_M - 1) // BLOCK_M
    item = items + 7 * (tl.program_id(0) // NUM_BLOCKS)
    num_parts = tl.load(item)
    if num_parts == 0:
        if tl.program_id(0) == 0:  # the whole list is padding
            wait_for_inputs(OVERLAP)
        return
    part, row, lowest = tl.load(item + 1), tl.load(item + 2).to(tl.int64), tl.load(item + 3)
    first_part, num_shared_parts = tl.load(item + 4), tl.load(item + 5)
    head, length = tl.program_id(0) % NUM_BLOCKS * BLOCK_M + tl.arange(0, BLOCK_M), tl.load(positions + row) + 1
    share = tl.cdiv(tl.cdiv(length - lowest, num_parts), 16) * 16
    begin, table = lowest + part * share, pages + tl.load(slots + row).to(tl.int64) * pages_stride
    end = tl.minimum(begin + share, length)
    _fetch_ahead(pool, table, begin, end, RANK + ROTARY, PAGE, max(AHEAD, 64), OVERLAP)
    acc, best, total = _average(
        mixed, queries, pool, table, row, head, head < HEADS, None, begin, end,
        HEADS, RANK, PLAIN, ROTARY, QUERIES_ROW, PAGE, SCALE, BLOCK_N, TRANSPOSED, AHEAD, OVERLAP,
    )  # fmt: skip
    if num_shared_parts + num_parts == 1:
        _store(mixed + (row * HEADS + head) * RANK, acc * (1 / total)[:, None], head < HEADS, RANK)
    else:
        index = (first_part + num_shared_parts + part) * HEADS + head
        _store_part(parts, lse, index, acc, best, total, head < HEADS, RANK)
