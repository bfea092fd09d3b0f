"""Paged attention, with an online softmax over blocks of positions.

A task is one KV head for a tile of rows: consecutive tokens of a prompt, or sequences with a common prefix. The tile
reads its shared blocks once, and each row then continues alone. A query visits the same blocks in the same order in any
tile, and a fully masked block changes nothing, so the result is batch-invariant.

A block's keys, and then its values, are packed as a panel in the L1 cache for the matmul microkernel. Packing the keys
prefetches the values, and packing the values prefetches the next block's keys.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from radixlm.kernels.cpu.arguments import BLOCK, GROUP, LANES, PANEL, AttendArgs
from radixlm.kernels.cpu.jit.emitter import QUAD
from radixlm.kernels.cpu.jit.language import (
    Pointer,
    as_words,
    count_from,
    exp,
    fill,
    fma,
    is_given,
    jit,
    keep,
    load,
    maximum,
    peak,
    prefetch,
    soft_cap,
    splat,
    store,
    total,
    transpose,
)
from radixlm.kernels.cpu.jit.microkernel import accumulate
from radixlm.kernels.cpu.jit.rowwise import find_place
from radixlm.kernels.cpu.target import TARGET

TILE_ROWS = TARGET.tile_rows
LOWEST = -3e38  # stands for minus infinity, but leaves no NaN when it is subtracted from itself


class AttentionScratch(NamedTuple):
    """A task's scratch memory. A query is one head of one row; a part is 32 of a head's dimensions or positions."""

    head: int
    members: Pointer
    num_queries: int
    num_parts: int  # of a head
    offsets: Pointer  # [position of this block and the next]: where its key is in the pool
    keys: Pointer  # [vector of a head][16 positions][lane], on their way to the panel
    panel: Pointer
    queries: Pointer  # [part][query][32]
    scores: Pointer  # [part][query][32]
    outputs: Pointer  # [part][query][32], not yet divided by the totals
    totals: Pointer  # [query][lane]: the sum of exp(score - peak)
    maxima: Pointer  # [query]


def attend(a: AttendArgs, task: int, scratch: Pointer) -> None:
    tile, per_row = a.tiles + 3 * (task % a.num_tiles), a.num_query // a.num_kv
    num_rows, num_shared = tile[1], tile[2]
    num_queries, num_parts = num_rows * per_row, (a.dim + GROUP - 1) // GROUP
    offsets, keys = as_words(scratch), scratch + 4 * BLOCK
    panel = keys + num_parts * GROUP * LANES
    queries = panel + PANEL * max(num_parts * GROUP, BLOCK)
    scores = queries + num_queries * num_parts * GROUP
    outputs = scores + num_queries * BLOCK
    totals = outputs + num_queries * num_parts * GROUP
    maxima = totals + num_queries * LANES
    head, members = task // a.num_tiles, a.members + tile[0]
    s = AttentionScratch(
        head, members, num_queries, num_parts, offsets, keys, panel, queries, scores, outputs, totals, maxima
    )

    fill(outputs, 0.0, num_queries * (num_parts * GROUP + LANES))  # and the totals
    for query in range(num_queries):
        maxima[query] = LOWEST
        if is_given(a.sinks):
            maxima[query], totals[query * LANES] = a.sinks[head * per_row + query % per_row], 1
        x = a.qkv + (members[query // per_row] * a.row_heads + head * per_row + query % per_row) * a.dim
        for i in range(0, num_parts * GROUP, LANES):
            store(queries + _index(s, query, i), load(x + i, a.dim - i) * a.scale, LANES)

    # Turn 0 is the whole tile's; each later turn is one row's.
    for turn in range(num_rows + 1):
        first_row, end_row = (turn - 1, turn) if turn else (0, num_rows)
        first = max(_find_first(a, members[first_row]), num_shared if turn else 0)
        end = _find_end(a, members[end_row - 1])
        end = end if turn else min(end, num_shared)
        for start in range(first // BLOCK * BLOCK, end if first < end else 0, BLOCK):
            _find_blocks(a, s, a.cache.slots[members[first_row]], start, first, end)
            _score(a, s, first_row * per_row, end_row * per_row, end - start)
            _softmax(a, s, first_row, end_row, start)
            _gather(a, s, first_row * per_row, end_row * per_row, end - start)

    for query in range(num_queries):
        out = a.out + (members[query // per_row] * a.num_query + head * per_row + query % per_row) * a.dim
        mass = total(load(totals + query * LANES, LANES))
        for i in range(0, a.dim, LANES):
            store(out + i, load(outputs + _index(s, query, i), LANES) / mass * a.value_scale, a.dim - i)


@jit
def _index(s: AttentionScratch, query: int, i: int) -> int:
    """Where a query's `i`th dimension or position is, in an array of [part][query][32]."""
    return (i // GROUP * s.num_queries + query) * GROUP + i % GROUP


@jit
def _find_first(a: AttendArgs, row: int) -> int:
    """The first position that a row sees. It may be negative."""
    position = a.cache.positions[row]
    return position // a.window * a.window if a.is_chunked else position + 1 - a.window


@jit
def _find_end(a: AttendArgs, row: int) -> int:
    """The position after the last one that a row sees."""
    return a.cache.positions[row] + 1 + (a.lookahead[row] if is_given(a.lookahead) else 0)


@jit
def _key(a: AttendArgs, s: AttentionScratch, position: int) -> Pointer:
    """The position counts from the block's start. The key's value follows it."""
    return a.cache.pool + s.offsets[position]


@jit
def _find_blocks(a: AttendArgs, s: AttentionScratch, slot: int, start: int, first: int, end: int) -> None:
    """Positions outside [first, end) may hold garbage, so their nearest neighbour stands in, with a weight of 0."""
    for i in range(2 * BLOCK):
        place = find_place(a.cache, slot, min(max(start + i, first), end - 1))
        s.offsets[i] = (s.head * a.cache.num_places + place) * (a.value_offset + a.dim)
    for position in range(first, min(end, start + BLOCK) if first >= start else 0):  # no block came before this one
        for i in range(0, a.dim, LANES):
            prefetch(_key(a, s, position - start) + i)


@jit
def _score(a: AttendArgs, s: AttentionScratch, first: int, end: int, num_positions: int) -> None:
    """scores = queries . keys

    Keys are copied whole before they are transposed. Those of a batch's sequence lie a power of two apart, so that
    the cache cannot hold 16 of them at once.
    """
    width = s.num_parts * GROUP
    for position in range(0, min(num_positions, BLOCK), PANEL):
        for j in range(0, PANEL, LANES):
            for k in range(LANES):
                key = _key(a, s, position + j + k)
                for i in range(0, width, LANES):
                    prefetch(key + (a.value_offset + i))
                    store(s.keys + (i + k) * LANES, load(key + i, a.dim - i), LANES)
            for i in range(0, width, LANES):
                for k in range(0, LANES, QUAD):
                    transpose(s.panel + ((i + k) * PANEL + j), PANEL, s.keys + (i * LANES + k), LANES)
        for query in range(first, end, TILE_ROWS):
            sums, count = s.scores + _index(s, query, position), min(end - query, TILE_ROWS)
            fill(sums, 0.0, count * PANEL)
            accumulate(sums, s.queries + query * GROUP, count, s.num_queries, s.panel, 0, 1, s.num_parts, 0, 0)


@jit
def _softmax(a: AttendArgs, s: AttentionScratch, first_row: int, end_row: int, start: int) -> None:
    """Turn scores into weights relative to each query's highest so far, and rescale what it has summed."""
    per_row = a.num_query // a.num_kv
    for row in range(first_row, end_row):
        position, end = a.cache.positions[s.members[row]] - start, _find_end(a, s.members[row]) - start
        first = max(_find_first(a, s.members[row]) - start, 0)
        for query in range(row * per_row, (row + 1) * per_row):
            highest = splat(s.maxima[query])
            for i in range(0, BLOCK, LANES):
                scores = load(s.scores + _index(s, query, i), LANES)
                if a.cap:
                    scores = soft_cap(scores, a.cap)
                if is_given(a.slopes):
                    offsets = count_from(i - position)
                    scores = scores - maximum(offsets, 0 - offsets) * a.slopes[s.head * per_row + query % per_row]
                if first > 0 or end < BLOCK:
                    scores = keep(scores, first - i, end - i, -math.inf)
                store(s.scores + _index(s, query, i), scores, LANES)
                highest = maximum(scores, highest)

            new_peak, mass = peak(highest), splat(0)
            for i in range(0, BLOCK, LANES):
                weights = exp(load(s.scores + _index(s, query, i), LANES) - new_peak)
                store(s.scores + _index(s, query, i), weights, LANES)
                mass += weights

            decay = exp(splat(s.maxima[query]) - new_peak)
            store(s.totals + query * LANES, fma(load(s.totals + query * LANES, LANES), decay, mass), LANES)
            if new_peak > s.maxima[query]:
                s.maxima[query] = new_peak
                for i in range(0, s.num_parts * GROUP, LANES):
                    store(s.outputs + _index(s, query, i), load(s.outputs + _index(s, query, i), LANES) * decay, LANES)


@jit
def _gather(a: AttendArgs, s: AttentionScratch, first: int, end: int, num_positions: int) -> None:
    """outputs += weights . values"""
    num_groups = (min(num_positions, BLOCK) + GROUP - 1) // GROUP
    for i in range(0, a.value_dim, PANEL):
        for position in range(num_groups * GROUP):
            values, next_key = _key(a, s, position) + (a.value_offset + i), _key(a, s, BLOCK + position) + i
            for j in range(0, PANEL, LANES):
                prefetch(next_key + j)
                store(s.panel + (position * PANEL + j), load(values + j, a.dim - i - j), LANES)
        for query in range(first, end, TILE_ROWS):
            sums, count = s.outputs + _index(s, query, i), min(end - query, TILE_ROWS)
            accumulate(sums, s.scores + query * GROUP, count, s.num_queries, s.panel, 0, 1, num_groups, 0, 0)
