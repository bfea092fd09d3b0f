"""Decoding attention for Hopper, written in Gluon. The kernels replace `attention.decode` and `mla_decode.decode`.

Both products are transposed, so that the few query heads of a KV head are the short side of the matrix instructions.
Those read the keys and values from shared memory, and leave a thread only a few scores and sums to compute.

Blocks are copied into a ring of STAGES buffers, of which all but the one in use are being filled. Page numbers are read
two blocks before their use, and the first ones before the previous kernel has ended.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from radixlm.kernels.cuda.attention import LOG2_E, LOWEST, _find_first
from radixlm.kernels.cuda.attention_hopper import BY_LINE, SWIZZLED, _address, _locate, _product_layout, async_load
from radixlm.kernels.cuda.common import prefetch, release_next, wait_for_inputs


@gluon.jit
def _find_part(item, positions, WINDOW: gl.constexpr, CHUNKED: gl.constexpr):
    """An item's row, the multiple of 16 at which its first block starts, and the range of its keys."""
    row, lowest = gl.load(item + 2).to(gl.int64), gl.load(item + 3)
    length = gl.load(positions + row) + 1
    if WINDOW is not None:
        lowest = _find_first(length - 1, WINDOW, CHUNKED)
    share = gl.cdiv(gl.cdiv(length - lowest // 16 * 16, gl.load(item)), 16) * 16
    start = lowest // 16 * 16 + gl.load(item + 1) * share
    return row, start, gl.maximum(start, lowest), gl.minimum(start + share, length)


@gluon.jit
def _prefetch(pool, table, start, end, KV_HEADS: gl.constexpr, PAGE: gl.constexpr, WIDTH: gl.constexpr):
    """Bring the first 128 positions into the L2 cache, while the previous kernel computes the queries."""
    n = start + 16 * gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    wanted = n < gl.minimum(end, start + 128)
    page = gl.load(table + n // PAGE, wanted, other=0).to(gl.int64)
    prefetch(pool + (page * (KV_HEADS * PAGE) + n % PAGE) * WIDTH, wanted, 32 * WIDTH, True)


@gluon.jit
def _request_queries(buffer, source, COUNT: gl.constexpr, STRIDE: gl.constexpr):
    head = gl.arange(0, buffer.shape[0], gl.SliceLayout(1, BY_LINE))[:, None]
    d = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, BY_LINE))[None, :]
    async_load(buffer, source + (head * STRIDE + d), head < COUNT)


@gluon.jit
def _request(ring, count, source, runs, first, begin, end, STRIDE: gl.constexpr):
    """Start to copy the block at `first` as the ring's `count`th. Rows outside [begin, end) are zero."""
    if first < end:
        at, n = _address(source, runs, ring.shape[1], ring.shape[2], STRIDE)
        async_load(ring.index(count % ring.shape[0]), at, (n >= begin - first) & (n < end - first))
    async_copy.commit_group()


@gluon.jit
def _softmax(scores, best, totals, weights, first, begin, end, SCALE: gl.constexpr):
    """Put a block's weights into the buffer `weights`. `totals` has a sum for each of its places."""
    n = first + gl.arange(0, scores.shape[0], gl.SliceLayout(1, scores.type.layout))[:, None]
    scores = gl.where((n >= begin) & (n < end), scores * (SCALE * LOG2_E), float("-inf"))
    new_best = gl.maximum(best, gl.max(scores, 0))
    powers, decay = gl.exp2(scores - new_best[None, :]), gl.exp2(best - new_best)[None, :]
    weights.store(powers.to(weights.dtype))
    fence_async_shared()
    return decay, new_best, totals * decay + powers


@gluon.jit
def _store(item, out, parts, lse, first_head, acc, best, total, HEADS: gl.constexpr, GROUP: gl.constexpr):
    """Store GROUP heads in the row at `out`, or in `parts` if the row has others to be merged with."""
    DIM: gl.constexpr = acc.shape[0]
    g, total = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout)), gl.maximum(total, 1e-30)
    num_shared_parts = gl.load(item + 5)
    index = (gl.load(item + 4) + num_shared_parts + gl.load(item + 1)).to(gl.int64) * HEADS
    gl.store(lse + index + first_head + g, best + gl.log2(total), g < GROUP)
    if num_shared_parts + gl.load(item) > 1:
        out = parts + index * DIM
    column = ((first_head + g) * DIM)[None, :] + gl.arange(0, DIM, gl.SliceLayout(1, acc.type.layout))[:, None]
    gl.store(out + column, acc * (1 / total)[None, :], (g < GROUP)[None, :])


@gluon.jit
def pipelined_decode(
    qkv, keys, values, pages, pages_stride, slots, positions, items, parts, lse, sinks, out, follows_shared,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr, SCALE: gl.constexpr,
    WINDOW: gl.constexpr, CHUNKED: gl.constexpr, ROW_HEADS: gl.constexpr, BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr, STAGES: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """DIM is 64, 128, 256 or 512, and 16 divides PAGE. Keys and values take turns in the ring, and STAGES is odd."""
    release_next(OVERLAP)
    GROUP: gl.constexpr = HEADS // KV_HEADS
    AHEAD: gl.constexpr = STAGES // 2
    PRODUCT: gl.constexpr = _product_layout(BLOCK_M)
    kv_head, item = gl.program_id(0) % KV_HEADS, items + 7 * (gl.program_id(0) // KV_HEADS)
    if gl.load(item) == 0:
        if gl.program_id(0) == 0:  # the whole list is padding
            wait_for_inputs(OVERLAP)
        return
    row, start, begin, end = _find_part(item, positions, WINDOW, CHUNKED)
    table = pages + gl.load(slots + row).to(gl.int64) * pages_stride
    keys, values = keys + kv_head * PAGE * DIM, values + kv_head * PAGE * DIM
    runs = ()
    for block in gl.static_range(AHEAD + 2):
        runs += (_locate(table, start + block * BLOCK_N, begin, end, KV_HEADS, PAGE, BLOCK_N),)
    _prefetch(keys, table, start, end, KV_HEADS, PAGE, DIM)
    _prefetch(values, table, start, end, KV_HEADS, PAGE, DIM)
    best = gl.full((BLOCK_M,), LOWEST, gl.float32, gl.SliceLayout(0, PRODUCT))
    if sinks is not None:  # they belong to the first of the row's own parts
        g = gl.arange(0, BLOCK_M, gl.SliceLayout(0, PRODUCT))
        sink = gl.load(sinks + kv_head * GROUP + g, (g < GROUP) & (gl.load(item + 1) == 0), float("-inf")) * LOG2_E
        best = gl.maximum(best, sink)
    ring = gl.allocate_shared_memory(qkv.dtype.element_ty, (STAGES, BLOCK_N, DIM), SWIZZLED)
    q = gl.allocate_shared_memory(ring.dtype, (BLOCK_M, DIM), SWIZZLED)
    weights = gl.allocate_shared_memory(ring.dtype, (BLOCK_M, BLOCK_N), SWIZZLED).permute((1, 0))
    if follows_shared == 0:  # see `attention.py`
        wait_for_inputs(OVERLAP)

    _request_queries(q, qkv + (row * ROW_HEADS + kv_head * GROUP) * DIM, GROUP, DIM)
    for block in gl.static_range(AHEAD):
        _request(ring, 2 * block, keys, runs[block], start + block * BLOCK_N, begin, end, DIM)
        _request(ring, 2 * block + 1, values, runs[block], start + block * BLOCK_N, begin, end, DIM)
    acc, totals = gl.zeros((DIM, BLOCK_M), gl.float32, PRODUCT), gl.zeros((BLOCK_N, BLOCK_M), gl.float32, PRODUCT)
    count, next_runs, later_runs = 0, runs[AHEAD], runs[AHEAD + 1]
    for first in range(start, end, BLOCK_N):
        ahead = first + AHEAD * BLOCK_N
        last_runs = _locate(table, ahead + 2 * BLOCK_N, begin, end, KV_HEADS, PAGE, BLOCK_N)
        async_copy.wait_group(STAGES - 2)
        k = ring.index(count % STAGES)
        scores = warpgroup_mma(k, q.permute((1, 0)), gl.zeros_like(totals), use_acc=False, is_async=True)
        _request(ring, count + STAGES - 1, keys, next_runs, ahead, begin, end, DIM)
        scores = warpgroup_mma_wait(0, deps=(scores,))
        decay, best, totals = _softmax(scores, best, totals, weights, first, begin, end, SCALE)
        async_copy.wait_group(STAGES - 2)
        sums = warpgroup_mma(ring.index((count + 1) % STAGES).permute((1, 0)), weights, acc * decay, is_async=True)
        _request(ring, count + STAGES, values, next_runs, ahead, begin, end, DIM)
        acc = warpgroup_mma_wait(0, deps=(sums,))
        count, next_runs, later_runs = count + 2, later_runs, last_runs
    async_copy.wait_group(0)  # a part without keys has not waited for its queries

    total = gl.sum(totals, 0)
    if sinks is not None:
        total += gl.exp2(sink - best)
    _store(item, out + row * (HEADS * DIM), parts, lse, kv_head * GROUP, acc, best, total, HEADS, GROUP)
    if follows_shared != 0 and gl.program_id(0) == 0:
        wait_for_inputs(OVERLAP)


@gluon.jit
def pipelined_mla_decode(
    mixed, queries, pool, pages, slots, positions, items, parts, lse, pages_stride,
    HEADS: gl.constexpr, RANK: gl.constexpr, PLAIN: gl.constexpr, ROTARY: gl.constexpr, QUERIES_ROW: gl.constexpr,
    PAGE: gl.constexpr, SCALE: gl.constexpr, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """For at most BLOCK_M heads. A block of latents is both keys and values, and shared memory has room for two."""
    release_next(OVERLAP)
    WIDTH: gl.constexpr = RANK + ROTARY
    PRODUCT: gl.constexpr = _product_layout(BLOCK_M)
    item = items + 7 * gl.program_id(0)
    if gl.load(item) == 0:
        if gl.program_id(0) == 0:  # the whole list is padding
            wait_for_inputs(OVERLAP)
        return
    row, _, begin, end = _find_part(item, positions, None, False)
    table = pages + gl.load(slots + row).to(gl.int64) * pages_stride
    runs = _locate(table, begin, begin, end, 1, PAGE, BLOCK_N)
    next_runs = _locate(table, begin + BLOCK_N, begin, end, 1, PAGE, BLOCK_N)
    later_runs = _locate(table, begin + 2 * BLOCK_N, begin, end, 1, PAGE, BLOCK_N)
    _prefetch(pool, table, begin, end, 1, PAGE, WIDTH)
    latents = gl.allocate_shared_memory(pool.dtype.element_ty, (2, BLOCK_N, RANK), SWIZZLED)
    keys = gl.allocate_shared_memory(latents.dtype, (2, BLOCK_N, ROTARY), SWIZZLED)
    q = gl.allocate_shared_memory(latents.dtype, (BLOCK_M, RANK), SWIZZLED)
    q_rotary = gl.allocate_shared_memory(latents.dtype, (BLOCK_M, ROTARY), SWIZZLED)
    weights = gl.allocate_shared_memory(latents.dtype, (BLOCK_M, BLOCK_N), SWIZZLED).permute((1, 0))
    mixed += row * (HEADS * RANK)
    wait_for_inputs(OVERLAP)

    _request_queries(q, mixed, HEADS, RANK)
    _request_queries(q_rotary, queries + row * QUERIES_ROW + PLAIN, HEADS, PLAIN + ROTARY)
    _request(latents, 0, pool, runs, begin, begin, end, WIDTH)
    _request(keys, 0, pool + RANK, runs, begin, begin, end, WIDTH)
    acc, totals = gl.zeros((RANK, BLOCK_M), gl.float32, PRODUCT), gl.zeros((BLOCK_N, BLOCK_M), gl.float32, PRODUCT)
    count, best = 0, gl.full((BLOCK_M,), LOWEST, gl.float32, gl.SliceLayout(0, PRODUCT))
    for first in range(begin, end, BLOCK_N):
        last_runs = _locate(table, first + 3 * BLOCK_N, begin, end, 1, PAGE, BLOCK_N)
        _request(latents, count + 1, pool, next_runs, first + BLOCK_N, begin, end, WIDTH)
        _request(keys, count + 1, pool + RANK, next_runs, first + BLOCK_N, begin, end, WIDTH)
        async_copy.wait_group(2)
        latent = latents.index(count % 2)
        scores = warpgroup_mma(latent, q.permute((1, 0)), gl.zeros_like(totals), use_acc=False)
        scores = warpgroup_mma(keys.index(count % 2), q_rotary.permute((1, 0)), scores)
        decay, best, totals = _softmax(scores, best, totals, weights, first, begin, end, SCALE)
        acc = warpgroup_mma(latent.permute((1, 0)), weights, acc * decay)
        count, next_runs, later_runs = count + 1, later_runs, last_runs
    async_copy.wait_group(0)  # a part without keys has not waited for its queries
    _store(item, mixed, parts, lse, 0, acc, best, gl.sum(totals, 0), HEADS, HEADS)
