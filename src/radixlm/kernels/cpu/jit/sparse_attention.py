"""The kernels that score and select positions, and that list them for `attention.attend`."""

from __future__ import annotations

import math

import numpy as np

from radixlm.kernels.cpu.arguments import GROUP, LANES, PANEL, PagedKV
from radixlm.kernels.cpu.jit.emitter import QUAD
from radixlm.kernels.cpu.jit.language import (
    Pointer,
    fill,
    fma,
    is_given,
    jit,
    keep,
    load,
    maximum,
    prefetch,
    splat,
    store,
    total,
    transpose,
    where_above,
)
from radixlm.kernels.cpu.jit.microkernel import accumulate
from radixlm.kernels.cpu.jit.rowwise import find_place
from radixlm.kernels.cpu.sparse_attention import (
    CopyRowsArgs,
    GatherLabelsArgs,
    ListPlacesArgs,
    SelectTopArgs,
    StoreIndexKeysArgs,
)
from radixlm.kernels.cpu.target import TARGET

TILE_ROWS = TARGET.tile_rows
INFINITY_BITS, SIGN_BIT = 0x7F800000, 0x80000000


def store_index_keys(a: StoreIndexKeysArgs, row: int, scratch: Pointer) -> None:
    if (a.cache.positions[row] + 1) % a.block == 0:
        place = find_vector(a.cache, a.per_page, a.cache.slots[row], a.cache.positions[row])
        copy_floats(a.cache.pool + place * a.width, a.keys + row * a.stride, a.width)


def copy_rows(a: CopyRowsArgs, index: int, scratch: Pointer) -> None:
    copy_floats(a.out + _find_row(a.out_rows, index) * a.width, a.x + _find_row(a.rows, index) * a.stride, a.width)


def gather_labels(a: GatherLabelsArgs, row: int, key: Pointer) -> None:
    place, group = find_place(a.cache, a.cache.slots[row], a.cache.positions[row]), a.num_query // a.num_kv
    for head in range(a.num_kv):
        copy_floats(key, a.cache.pool + (head * a.cache.num_places + place) * 2 * a.dim, a.dim)
        queries, first = a.qkv + (row * a.stride + head * group * a.dim), (row * a.num_kv + head) * a.num_channels
        for i in range(a.num_channels):
            channel, summed = a.channels[head * a.num_channels + i], 0.0
            for query in range(group):
                summed += queries[query * a.dim + channel]
            a.query_labels[first + i], a.key_labels[first + i] = summed, key[channel]


def select_top(a: SelectTopArgs, task: int, scratch: Pointer) -> None:
    """One index key of one row."""
    row, out = _find_row(a.listed, task // a.num_keys), a.positions + task * a.width
    length = a.cache.positions[row] + 1
    num_blocks, count, first_unscored = length // a.block, 0, 0
    if num_blocks > a.max_blocks:
        scores = _score(a, row, task % a.num_keys, num_blocks, scratch)
        bound = _find_bound(scores, num_blocks, a.top_k)
        num_ties = a.top_k - _count_above(scores, num_blocks, bound)
        for block in range(num_blocks):
            if scores[block] < bound:
                continue
            is_tie = not scores[block] > bound  # a NaN too, so that the count always comes out right
            if num_ties or not is_tie:
                num_ties -= is_tie
                for i in range(a.block):
                    out[count + i] = block * a.block + i
                count += a.block
        first_unscored = num_blocks * a.block
    for i in range(length - first_unscored):
        out[count + i] = first_unscored + i
    a.counts[task // a.num_keys] = count + length - first_unscored


def list_places(a: ListPlacesArgs, task: int, scratch: Pointer) -> None:
    """One KV head of one row."""
    at, head, page_size = task // a.places.num_heads, task % a.places.num_heads, a.places.page_size
    pages = a.pages + a.slots[_find_row(a.listed, at)] * a.pages_stride
    positions, out = a.positions + (at * a.num_keys + head % a.num_keys) * a.width, a.table + task * a.width
    for i in range(a.counts[at]):
        page, within = (positions[i], 0) if page_size == 1 else (positions[i] // page_size, positions[i] % page_size)
        out[i] = pages[page] * a.places.page_step + head * a.places.head_step + within
    a.own_slots[task], a.own_positions[task] = task, a.counts[at] - 1


@jit
def _score(a: SelectTopArgs, row: int, key: int, num_blocks: int, scratch: Pointer) -> Pointer:
    """The score of every block. The keys of 32 blocks at a time are packed as a panel for the matmul microkernel."""
    num_parts, slot = (a.dim + GROUP - 1) // GROUP, a.cache.slots[row]
    width, staged = num_parts * GROUP, scratch  # [vector of a key][16 blocks][lane]
    panel = staged + width * LANES
    queries = panel + width * PANEL  # [part][query][32]
    sums = queries + width * a.num_query  # [query][32 blocks]
    scores = sums + a.num_query * PANEL
    for query in range(a.num_query):
        x = a.queries + ((row * a.num_keys + key) * a.num_query + query) * a.dim
        for i in range(0, width, LANES):
            store(queries + ((i // GROUP * a.num_query + query) * GROUP + i % GROUP), load(x + i, a.dim - i), LANES)

    for first in range(0, num_blocks, PANEL):
        for half in range(0, PANEL, LANES):
            for lane in range(LANES):
                block = first + half + lane
                cached = _find_key(a, slot, key, min(block, num_blocks - 1))
                prefetch(_find_key(a, slot, key, min(block + PANEL, num_blocks - 1)))
                for i in range(0, width, LANES):
                    store(staged + (i + lane) * LANES, load(cached + i, a.dim - i), LANES)
            for i in range(0, width, QUAD):
                transpose(panel + (i * PANEL + half), PANEL, staged + (i // LANES * LANES * LANES + i % LANES), LANES)
        fill(sums, 0.0, a.num_query * PANEL)
        for query in range(0, a.num_query, TILE_ROWS):
            count = min(a.num_query - query, TILE_ROWS)
            accumulate(sums + query * PANEL, queries + query * GROUP, count, a.num_query, panel, num_parts)
        for half in range(0, PANEL, LANES):
            score = splat(0)
            for query in range(a.num_query):
                product = load(sums + (query * PANEL + half), LANES)
                weight = a.weights[row * a.num_query + query] if is_given(a.weights) else 1.0
                score = fma(maximum(product, 0) if a.has_relu else product, weight, score)
            store(scores + (first + half), keep(score, 0, num_blocks - first - half, -math.inf), LANES)
    return scores


@jit
def _find_key(a: SelectTopArgs, slot: int, key: int, block: int) -> Pointer:
    place = find_vector(a.cache, a.per_page, slot, (block + 1) * a.block - 1)
    return a.cache.pool + (place * a.cached_width + key * a.dim)


@jit
def find_vector(cache: PagedKV, per_page: int, slot: int, position: int) -> int:
    place = find_place(cache, slot, position)
    return place if per_page == cache.page_size else place * per_page // cache.page_size


@jit
def _find_bound(scores: Pointer, count: int, top_k: int) -> float:
    """The k-th largest score: the least float that fewer than k exceed. It is found by bisecting all floats."""
    low, high = -INFINITY_BITS, INFINITY_BITS
    while low < high:
        middle = (low + high) >> 1
        if _count_above(scores, count, _nth_float(middle)) < top_k:
            high = middle
        else:
            low = middle + 1
    return _nth_float(low)


@jit
def _nth_float(n: int) -> float:
    """The floats in order, of which zero is number 0."""
    return np.uint32(n if n >= 0 else SIGN_BIT - n).view(np.float32)  # type: ignore[return-value]


@jit
def _count_above(scores: Pointer, count: int, bound: float) -> int:
    """`scores` is padded to whole panels with minus infinity."""
    even, odd = splat(0), splat(0)
    for i in range(0, count, PANEL):
        even += where_above(load(scores + i, LANES), bound, 1)
        odd += where_above(load(scores + (i + LANES), LANES), bound, 1)
    return int(total(even + odd))


@jit
def _find_row(listed: Pointer, index: int) -> int:
    return listed[index] if is_given(listed) else index


@jit
def copy_floats(out: Pointer, x: Pointer, width: int) -> None:
    for i in range(0, width, LANES):
        store(out + i, load(x + i, width - i), width - i)
