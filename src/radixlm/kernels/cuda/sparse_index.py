"""The Triton kernels that cache index keys and score them.

Every grid depends only on the number of rows, and the lengths are read on the device, so they fit in a CUDA graph.
"""

import triton
import triton.language as tl

from radixlm.kernels.cuda.common import prefetch, release_next, wait_for_inputs
from radixlm.kernels.cuda.dequantize import from_cache, to_cache
from radixlm.kernels.cuda.mla_decode import padded

MAX_SCORE = tl.constexpr(1e38)  # scores are clamped to this, so that the difference of two is finite
RUN = tl.constexpr(256)  # see `place_score`


@triton.jit
def find_row(listed, index, slots, positions):
    """The row that is number `index` among the selecting ones, its slot and its length. Padding has a length of 1."""
    row = index if listed is None else tl.load(listed + index)
    slot = tl.load(slots + row, row >= 0, other=-1)
    length = tl.where(slot >= 0, tl.load(positions + row, row >= 0, other=0), 0) + 1
    return row.to(tl.int64), slot.to(tl.int64), length


@triton.jit
def find_vector(table, position, wanted, PAGE: tl.constexpr, PER_PAGE: tl.constexpr):
    """Its number in a pool whose pages hold PER_PAGE vectors for PAGE positions."""
    page = tl.load(table + position // PAGE, wanted, other=0).to(tl.int64)
    return page * PER_PAGE + (position % PAGE if PER_PAGE == PAGE else position % PAGE * PER_PAGE // PAGE)


@triton.jit
def place_score(n):
    """Where the score of block `n` is stored. Each RUN is transposed, as 8 by 8 vectors of 4 scores.

    Coalesced loads then give each thread of `select_top` 32 consecutive scores.
    """
    return n // RUN * RUN + n % 32 // 4 * 32 + n % RUN // 32 * 4 + n % 4


@triton.jit
def store_index_keys(
    keys, pool, pages, slots, positions, pages_stride, keys_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PAGE: tl.constexpr, PER_PAGE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    row, slot, length = find_row(None, tl.program_id(0), slots, positions)
    place = find_vector(pages + slot * pages_stride, length - 1, slot >= 0, PAGE, PER_PAGE)
    i = tl.arange(0, padded(WIDTH))
    wait_for_inputs(OVERLAP)
    key = tl.load(keys + row * keys_stride + i, i < WIDTH)
    tl.store(pool + place * WIDTH + i, to_cache(key, pool), (i < WIDTH) & (slot >= 0) & (length % BLOCK == 0))


@triton.jit
def store_labels(
    query_labels, qkv, channels, keys, pages, labels, label_pages, slots, positions, pages_stride, label_pages_stride,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, CHANNELS: tl.constexpr, STRIDE: tl.constexpr,
    PAGE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One KV head of one row."""
    release_next(OVERLAP)
    row, slot, length = find_row(None, tl.program_id(0), slots, positions)
    page = tl.load(pages + slot * pages_stride + (length - 1) // PAGE, slot >= 0, other=0).to(tl.int64)
    place = find_vector(label_pages + slot * label_pages_stride, length - 1, slot >= 0, PAGE, PAGE)
    head, i, g = tl.program_id(1), tl.arange(0, padded(CHANNELS)), tl.arange(0, padded(GROUP))[:, None]
    channel = tl.load(channels + head * CHANNELS + i, i < CHANNELS, other=0)
    wait_for_inputs(OVERLAP)
    q = tl.load(qkv + row * STRIDE + (head * GROUP + g) * DIM + channel[None, :], g < GROUP, other=0.0)
    key = from_cache(tl.load(keys + ((page * KV_HEADS + head) * PAGE + (length - 1) % PAGE) * DIM + channel), q.dtype)
    tl.store(query_labels + (row * KV_HEADS + head) * CHANNELS + i, tl.sum(q.to(tl.float32), 0), i < CHANNELS)
    tl.store(labels + (place * KV_HEADS + head) * CHANNELS + i, key, (i < CHANNELS) & (slot >= 0))


@triton.jit
def score_blocks(
    scores, queries, weights, pool, pages, slots, positions, listed, first, end, num_splits, pages_stride,
    scores_stride, KEYS: tl.constexpr, QUERIES: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    RELU: tl.constexpr, MAX_BLOCKS: tl.constexpr, CACHED: tl.constexpr, PAGE: tl.constexpr, PER_PAGE: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr, BLOCK_N: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """scores[row - first, key, block], for the selecting rows from `first` to `end`.

    `num_splits` programs take turns at a tile of TILE_ROWS rows and TILE_KEYS index keys. They read a context once for
    all of the tile's rows that share it. A query is zero in the columns of the other keys, so one product serves all.
    """
    release_next(OVERLAP)
    MEMBERS: tl.constexpr = TILE_ROWS * TILE_KEYS
    HEADS: tl.constexpr = padded(MEMBERS * QUERIES) // MEMBERS
    KEY_TILES: tl.constexpr = (KEYS + TILE_KEYS - 1) // TILE_KEYS
    WIDTH: tl.constexpr = padded(min(TILE_KEYS, KEYS) * DIM)
    first_index, first_key = tl.program_id(0) // KEY_TILES * TILE_ROWS, tl.program_id(0) % KEY_TILES * TILE_KEYS
    member, column, d = tl.arange(0, MEMBERS), tl.arange(0, MEMBERS * HEADS), tl.arange(0, WIDTH)[None, :]
    index, key = first_index + member // TILE_KEYS, first_key + member % TILE_KEYS
    _, slot, length = find_row(listed, tl.minimum(first + index, end - 1), slots, positions)
    counts = tl.where((first + index < end) & (key < KEYS) & (length // BLOCK > MAX_BLOCKS), length // BLOCK, 0)
    scores += (index * KEYS + key).to(tl.int64) * scores_stride
    row, _, _ = find_row(
        listed, tl.minimum(first + first_index + column // HEADS // TILE_KEYS, end - 1), slots, positions
    )
    own_key, h = column // HEADS % TILE_KEYS, column % HEADS
    is_query = (row >= 0) & (first_key + own_key < KEYS) & (h < QUERIES)
    begin, step, within = tl.program_id(1) * BLOCK_N, num_splits * BLOCK_N, tl.arange(0, BLOCK_N)
    pool += first_key * DIM
    if AHEAD and CACHED % 8 == 0 and KEY_TILES == 1 and TILE_ROWS == 1:  # while earlier kernels compute the queries
        lane = tl.arange(0, AHEAD)
        ahead = begin + lane // BLOCK_N * step + lane % BLOCK_N
        exists = ahead < tl.max(counts)
        at = find_vector(pages + tl.max(slot) * pages_stride, (ahead + 1) * BLOCK - 1, exists, PAGE, PER_PAGE) * CACHED
        prefetch(pool + at, exists, KEYS * DIM // 8 * 16, OVERLAP)
    wait_for_inputs(OVERLAP)

    starts = ((row * KEYS + first_key + own_key) * QUERIES + h - own_key) * DIM
    q = tl.load(queries + starts[:, None] + d, is_query[:, None] & (d // DIM == own_key[:, None]), other=0.0)
    if weights is not None:
        weight = tl.load(weights + row * QUERIES + h, is_query, other=0.0).to(tl.float32)
    while tl.max(counts) > begin:
        current = tl.max(tl.where(counts > begin, slot, -1))
        own_counts, counts = tl.where(slot == current, counts, 0), tl.where(slot == current, 0, counts)
        table, count = pages + current * pages_stride, tl.max(own_counts)
        # Page numbers are read a block ahead, which leaves all of the compiler's pipeline stages to the keys.
        page = tl.load(table + ((begin + within + 1) * BLOCK - 1) // PAGE, begin + within < count, other=0)
        for start in range(begin, count, step):
            n = start + within
            last = ((n + 1) * BLOCK - 1).to(tl.uint32)
            offsets = (page.to(tl.int64) * PER_PAGE + last % PAGE * PER_PAGE // PAGE) * CACHED
            if CACHED % 8 or DIM % 8:  # see `mla_decode._average`
                offsets = tl.multiple_of(offsets, 1)
            page = tl.load(table + (last + step * BLOCK) // PAGE, n + step < count, other=0)
            inside = (n < count)[:, None] & (d < tl.minimum(TILE_KEYS, KEYS - first_key) * DIM)
            products = tl.dot(
                tl.load(pool + offsets[:, None] + d, inside, other=0.0), tl.trans(q), input_precision="ieee"
            )
            if RELU:
                products = tl.maximum(products, 0.0)
            if weights is not None:
                products *= weight[None, :]
            score = tl.sum(tl.reshape(products, (BLOCK_N, MEMBERS, HEADS)), 2)
            score = tl.where(score > -MAX_SCORE, tl.minimum(score, MAX_SCORE), -MAX_SCORE)  # NaN too
            tl.store(
                scores[None, :] + place_score(n)[:, None], score, n[:, None] < own_counts[None, :],
                eviction_policy="evict_last" if TILE_ROWS == 1 else "",  # or the keys push them out of the L2 cache
            )  # fmt: skip
