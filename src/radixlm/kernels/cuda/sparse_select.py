"""The Triton kernels that score and select positions, and that list them for the dense attention kernels.

Every grid depends only on the number of rows, and the lengths are read on the device, so they fit in a CUDA graph.
"""

import triton
import triton.language as tl

from radixlm.kernels.cuda.attention import _load
from radixlm.kernels.cuda.common import release_next, wait_for_inputs
from radixlm.kernels.cuda.dequantize import from_cache, to_cache
from radixlm.kernels.cuda.mla_decode import padded


@triton.jit
def find_row(listed, index, slots, positions):
    """The row that is number `index` among the selecting ones, its slot and its length. Padding has a length of 1."""
    row = index if listed is None else tl.load(listed + index)
    slot = tl.load(slots + row, row >= 0, other=-1)
    length = tl.load(positions + row, slot >= 0, other=0) + 1
    return row.to(tl.int64), slot.to(tl.int64), length


@triton.jit
def find_vector(table, position, wanted, PAGE: tl.constexpr, PER_PAGE: tl.constexpr):
    """Its number in a pool whose pages hold PER_PAGE vectors for PAGE positions."""
    page = tl.load(table + position // PAGE, wanted, other=0).to(tl.int64)
    return page * PER_PAGE + (position % PAGE if PER_PAGE == PAGE else position % PAGE * PER_PAGE // PAGE)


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
def gather_labels(
    query_labels, key_labels, qkv, channels, keys, pages, slots, positions, pages_stride,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, CHANNELS: tl.constexpr, STRIDE: tl.constexpr,
    PAGE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One KV head of one row."""
    release_next(OVERLAP)
    row, slot, length = find_row(None, tl.program_id(0), slots, positions)
    page = tl.load(pages + slot * pages_stride + (length - 1) // PAGE, slot >= 0, other=0).to(tl.int64)
    head, i, g = tl.program_id(1), tl.arange(0, padded(CHANNELS)), tl.arange(0, padded(GROUP))[:, None]
    channel = tl.load(channels + head * CHANNELS + i, i < CHANNELS, other=0)
    wait_for_inputs(OVERLAP)
    q = tl.load(qkv + row * STRIDE + (head * GROUP + g) * DIM + channel[None, :], g < GROUP, other=0.0)
    key = tl.load(keys + ((page * KV_HEADS + head) * PAGE + (length - 1) % PAGE) * DIM + channel)
    at = (row * KV_HEADS + head) * CHANNELS + i
    tl.store(query_labels + at, tl.sum(q.to(tl.float32), 0), i < CHANNELS)
    tl.store(key_labels + at, from_cache(key, q.dtype), i < CHANNELS)


@triton.jit
def score_blocks(
    scores, queries, weights, pool, pages, slots, positions, listed, first, num_splits, pages_stride, scores_stride,
    KEYS: tl.constexpr, QUERIES: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, RELU: tl.constexpr,
    MAX_BLOCKS: tl.constexpr, CACHED: tl.constexpr, PAGE: tl.constexpr, PER_PAGE: tl.constexpr, BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Scores for the selecting rows from `first` on. `num_splits` programs take turns at one index key of one row."""
    release_next(OVERLAP)
    task, split = tl.program_id(0), tl.program_id(1)
    row, slot, length = find_row(listed, first + task // KEYS, slots, positions)
    num_blocks, key, table = length // BLOCK, task % KEYS, pages + slot * pages_stride
    wait_for_inputs(OVERLAP)
    if num_blocks <= MAX_BLOCKS:
        return

    h = tl.arange(0, 1 if QUERIES == 1 else padded(QUERIES))
    q = _load(queries + ((row * KEYS + key) * QUERIES + h) * DIM, h < QUERIES, DIM, padded(DIM))
    if weights is not None:
        weight = tl.load(weights + row * QUERIES + h, h < QUERIES, other=0.0).to(tl.float32)
    for start in range(split * BLOCK_N, num_blocks, num_splits * BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        offsets = find_vector(table, (n + 1) * BLOCK - 1, n < num_blocks, PAGE, PER_PAGE) * CACHED + key * DIM
        if CACHED % 8 or DIM % 8:  # see `mla_decode._average`
            offsets = tl.multiple_of(offsets, 1)
        k = _load(pool + offsets, n < num_blocks, DIM, padded(DIM))
        if QUERIES == 1:
            products = tl.sum(k.to(tl.float32) * q.to(tl.float32), 1, keep_dims=True)
        else:
            products = tl.dot(k, tl.trans(q), input_precision="ieee")
        if RELU:
            products = tl.maximum(products, 0.0)
        if weights is not None:
            products *= weight[None, :]
        tl.store(scores + task.to(tl.int64) * scores_stride + n, tl.sum(products, 1), n < num_blocks)


@triton.jit
def _load_ranks(scores, n, count):
    """The scores' bits, as integers below 2 ** 32 that are ordered as the scores are."""
    bits = tl.load(scores + n, n < count, other=0.0).to(tl.int32, bitcast=True).to(tl.int64)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits) + 0x7FFFFFFF


@triton.jit
def select_top(
    out, counts, scores, slots, positions, listed, first, scores_stride,
    KEYS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, MAX_BLOCKS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Radix selection: four histograms find the k-th largest score, a byte each, and a last pass lists the winners."""
    release_next(OVERLAP)
    task = tl.program_id(0).to(tl.int64)
    _, _, length = find_row(listed, first + task // KEYS, slots, positions)
    num_blocks, lane, digits = length // BLOCK, tl.arange(0, BLOCK_N), tl.arange(0, 256)
    out, scores = out + (first.to(tl.int64) * KEYS + task) * WIDTH, scores + task * scores_stride
    wait_for_inputs(OVERLAP)

    if num_blocks > MAX_BLOCKS:
        bound, num_ties = tl.zeros((), tl.int64), tl.full((), TOP_K, tl.int32)
        for shift in tl.static_range(24, -8, -8):
            histogram = tl.zeros((256,), tl.int32)
            for start in range(0, num_blocks, BLOCK_N):
                leading = _load_ranks(scores, start + lane, num_blocks) >> shift
                is_left = (start + lane < num_blocks) & (leading >> 8 == bound)
                histogram += tl.histogram((leading & 255).to(tl.int32), 256, is_left)
            digit = tl.max(tl.where(tl.cumsum(histogram, 0, reverse=True) >= num_ties, digits, 0))
            num_ties -= tl.sum(tl.where(digits > digit, histogram, 0))
            bound = bound * 256 + digit

        num_listed = tl.zeros((), tl.int32)
        for start in range(0, num_blocks, BLOCK_N):
            n = start + lane
            ranks = _load_ranks(scores, n, num_blocks)
            is_tie = (n < num_blocks) & (ranks == bound)
            wins = (n < num_blocks) & (ranks > bound) | is_tie & (tl.cumsum(is_tie.to(tl.int32), 0) <= num_ties)
            at = num_listed + tl.cumsum(wins.to(tl.int32), 0) - 1
            for i in tl.static_range(BLOCK):
                tl.store(out + at * BLOCK + i, n * BLOCK + i, wins)
            num_listed += tl.sum(wins.to(tl.int32))
            num_ties -= tl.sum(is_tie.to(tl.int32))

    count = tl.where(num_blocks > MAX_BLOCKS, TOP_K * BLOCK, 0)
    first_unscored = tl.where(num_blocks > MAX_BLOCKS, num_blocks * BLOCK, 0)
    for start in range(first_unscored, length, BLOCK_N):
        tl.store(out + count + (start - first_unscored) + lane, start + lane, start + lane < length)
    tl.store(counts + first + task // KEYS, count + length - first_unscored, task % KEYS == 0)


@triton.jit
def list_places(
    table, own_slots, own_positions, selected, counts, listed, slots, positions, pages, pages_stride, page_step,
    head_step, HEADS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program lists BLOCK_N places of one KV head of one row."""
    release_next(OVERLAP)
    task, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    at, head = task // HEADS, task % HEADS
    _, slot, _ = find_row(listed, at, slots, positions)
    wait_for_inputs(OVERLAP)
    count = tl.load(counts + at)
    position = tl.load(selected + (at * KEYS + head % KEYS) * WIDTH + i, i < count, other=0)
    page = tl.load(pages + slot * pages_stride + position // PAGE, (i < count) & (slot >= 0), other=0)
    tl.store(table + task * WIDTH + i, page * page_step + head * head_step + position % PAGE, i < WIDTH)
    tl.store(own_slots + task, task, tl.program_id(1) == 0)
    tl.store(own_positions + task, count - 1, tl.program_id(1) == 0)


@triton.jit
def copy_rows(
    out, out_rows, x, rows, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr
):
    release_next(OVERLAP)
    index, i = tl.program_id(0), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    target = (index if out_rows is None else tl.load(out_rows + index)).to(tl.int64)
    source = (index if rows is None else tl.load(rows + index)).to(tl.int64)
    wait_for_inputs(OVERLAP)
    values = tl.load(x + source * STRIDE + i, (i < WIDTH) & (source >= 0), other=0.0)
    tl.store(out + target * WIDTH + i, values, (i < WIDTH) & (target >= 0))


@triton.jit
def fence(unused, OVERLAP: tl.constexpr):
    """Launched without overlap, so that later kernels may read what earlier ones wrote before they wait."""
    release_next(OVERLAP)
    wait_for_inputs(OVERLAP)
