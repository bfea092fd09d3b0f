"""Paged attention, with an online softmax over blocks of positions.

A task is one KV head for a tile of rows: consecutive tokens of a prompt, or sequences with a common prefix. The tile
reads its shared blocks once, and each row then continues alone. A query visits the same blocks in the same order in any
tile, and a fully masked block changes nothing, so the result is batch-invariant.

The softmax starts anew at each segment, and the segments' states are merged in order. With few rows, a row's segments
are split over several tasks and a second launch merges them (flash decoding), which gives the same bits.

A block's keys, and then its values, are packed as a panel in the L1 cache for the matmul microkernel. Packing the keys
prefetches the values, and packing the values prefetches the next block's keys.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from radixlm.kernels.cpu.arguments import BLOCK, GROUP, LANES, PANEL, SEGMENT, AttendArgs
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
    offsets: Pointer  # [position of this block or the next, modulo 128]: where its key is in the pool
    keys: Pointer  # [vector of a head][16 positions][lane], on their way to the panel
    panel: Pointer
    queries: Pointer  # [part][query][32]
    scores: Pointer  # [part][query][32]
    # These three follow each other, and are the softmax state of the present segment.
    outputs: Pointer  # [part][query][32], not yet divided by the totals
    totals: Pointer  # [query][lane]: the sum of exp(score - peak)
    maxima: Pointer  # [query]


def attend(a: AttendArgs, task: int, scratch: Pointer) -> None:
    task, split = divmod(task, max(a.num_splits, 1))
    tile, per_row = a.tiles + 3 * (task % a.num_tiles), a.num_query // a.num_kv
    num_rows, head, members = tile[1], task // a.num_tiles, a.members + tile[0]
    num_queries, num_parts = num_rows * per_row, (a.dim + GROUP - 1) // GROUP
    state_floats = num_queries * (num_parts * GROUP + LANES + 1)
    offsets, keys = as_words(scratch), scratch + 4 * BLOCK
    panel = keys + num_parts * GROUP * LANES
    queries = panel + PANEL * max(num_parts * GROUP, BLOCK)
    scores = queries + num_queries * num_parts * GROUP
    outputs = scores + num_queries * BLOCK
    totals = outputs + num_queries * num_parts * GROUP
    maxima, merged = totals + num_queries * LANES, outputs + (state_floats + -state_floats % LANES)
    s = AttentionScratch(
        head, members, num_queries, num_parts, offsets, keys, panel, queries, scores, outputs, totals, maxima
    )

    _clear(s, outputs, 0, num_queries)
    _clear(s, merged, 0, num_queries)
    merged_totals, merged_maxima = _find_sums(s, merged)
    for query in range(num_queries):
        if is_given(a.sinks):
            merged_maxima[query], merged_totals[query * LANES] = a.sinks[head * per_row + query % per_row], 1
        x = a.qkv + (members[query // per_row] * a.row_heads + head * per_row + query % per_row) * a.dim
        for i in range(0, num_parts * GROUP, LANES):
            store(queries + _index(s, query, i), load(x + i, a.dim - i) * a.scale, LANES)

    # Turn 0 is the whole tile's; each later turn is one row's.
    is_split, partials = is_given(a.partials), a.partials + task * a.num_segments * state_floats
    first_segment, end_segment = max(_find_first(a, members[0]), 0) // SEGMENT, -(-_find_end(a, members[0]) // SEGMENT)
    for turn in range(min(a.num_splits, 1) if is_split else num_rows + 1):
        first_row, end_row = (turn - 1, turn) if turn else (0, num_rows)
        first, end = max(_find_first(a, members[first_row]), tile[2] if turn else 0), _find_end(a, members[end_row - 1])
        if is_split:
            count = end_segment - first_segment
            first = max(first, (first_segment + count * split // a.num_splits) * SEGMENT)
            end = min(end, (first_segment + count * (split + 1) // a.num_splits) * SEGMENT)
        elif not turn:
            end = min(end, tile[2])
        for start in range(first // BLOCK * BLOCK, end if first < end else 0, BLOCK):
            _find_blocks(a, s, a.cache.slots[members[first_row]], start, first, end)
            _score(a, s, start, first_row * per_row, end_row * per_row, end - start)
            _softmax(a, s, first_row, end_row, start)
            _gather(a, s, start, first_row * per_row, end_row * per_row, end - start)
            if (start + BLOCK) % SEGMENT == 0 or (is_split and start + BLOCK >= end):
                target = partials + start // SEGMENT * state_floats if is_split else merged
                _clear(s, target, 0, num_queries if is_split else 0)
                _merge(s, target, outputs, first_row * per_row, end_row * per_row)
                _clear(s, outputs, first_row * per_row, end_row * per_row)
    if is_split and a.num_splits:
        return

    for segment in range(first_segment, end_segment if is_split else first_segment + 1):
        _merge(s, merged, partials + segment * state_floats if is_split else outputs, 0, num_queries)
    for query in range(num_queries):
        out = a.out + (members[query // per_row] * a.num_query + head * per_row + query % per_row) * a.dim
        mass = total(load(merged_totals + query * LANES, LANES))
        for i in range(0, a.dim, LANES):
            store(out + i, load(merged + _index(s, query, i), LANES) / mass * a.value_scale, a.dim - i)


@jit
def _find_sums(s: AttentionScratch, state: Pointer) -> tuple[Pointer, Pointer]:
    """The totals and the maxima of a softmax state."""
    totals = state + s.num_queries * s.num_parts * GROUP
    return totals, totals + s.num_queries * LANES


@jit
def _clear(s: AttentionScratch, state: Pointer, first: int, end: int) -> None:
    totals, maxima = _find_sums(s, state)
    for query in range(first, end):
        maxima[query] = LOWEST
        store(totals + query * LANES, 0, LANES)
        for i in range(0, s.num_parts * GROUP, LANES):
            store(state + _index(s, query, i), 0, LANES)


@jit
def _merge(s: AttentionScratch, target: Pointer, source: Pointer, first: int, end: int) -> None:
    """Add one softmax state to another. If either is clear, the result is exactly the other."""
    (totals, maxima), (new_totals, new_maxima) = _find_sums(s, target), _find_sums(s, source)
    for query in range(first, end):
        highest = max(maxima[query], new_maxima[query])
        old, new = exp(splat(maxima[query]) - highest), exp(splat(new_maxima[query]) - highest)
        maxima[query], i = highest, query * LANES
        store(totals + i, fma(load(new_totals + i, LANES), new, load(totals + i, LANES) * old), LANES)
        for dimension in range(0, s.num_parts * GROUP, LANES):
            i = _index(s, query, dimension)
            store(target + i, fma(load(source + i, LANES), new, load(target + i, LANES) * old), LANES)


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
    """For a position of this block or the next. The key's value follows it."""
    return a.cache.pool + s.offsets[position & (2 * BLOCK - 1)]


@jit
def _find_blocks(a: AttendArgs, s: AttentionScratch, slot: int, start: int, first: int, end: int) -> None:
    """Positions outside [first, end) may hold garbage, so their nearest neighbour stands in, with a weight of 0."""
    is_first = first >= start  # otherwise the block before this one has found and prefetched its keys
    for position in range(start if is_first else start + BLOCK, start + 2 * BLOCK):
        place = find_place(a.cache, slot, min(max(position, first), end - 1))
        s.offsets[position & (2 * BLOCK - 1)] = (s.head * a.cache.num_places + place) * (a.value_offset + a.dim)
    for position in range(first, min(end, start + BLOCK) if is_first else 0):
        for i in range(0, a.dim, LANES):
            prefetch(_key(a, s, position) + i)


@jit
def _score(a: AttendArgs, s: AttentionScratch, start: int, first: int, end: int, num_positions: int) -> None:
    """scores = queries . keys

    Keys are copied whole before they are transposed. Those of a batch's sequence lie a power of two apart, so that
    the cache cannot hold 16 of them at once.
    """
    width = s.num_parts * GROUP
    for position in range(0, min(num_positions, BLOCK), PANEL):
        for j in range(0, PANEL, LANES):
            for k in range(LANES):
                key = _key(a, s, start + position + j + k)
                for i in range(0, width, LANES):
                    prefetch(key + (a.value_offset + i))
                    store(s.keys + (i + k) * LANES, load(key + i, a.dim - i), LANES)
            for i in range(0, width, LANES):
                for k in range(0, LANES, QUAD):
                    transpose(s.panel + ((i + k) * PANEL + j), PANEL, s.keys + (i * LANES + k), LANES)
        for query in range(first, end, TILE_ROWS):
            sums, count = s.scores + _index(s, query, position), min(end - query, TILE_ROWS)
            fill(sums, 0.0, count * PANEL)
            accumulate(sums, s.queries + query * GROUP, count, s.num_queries, s.panel, s.num_parts)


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
def _gather(a: AttendArgs, s: AttentionScratch, start: int, first: int, end: int, num_positions: int) -> None:
    """outputs += weights . values"""
    num_groups = (min(num_positions, BLOCK) + GROUP - 1) // GROUP
    for i in range(0, a.value_dim, PANEL):
        for position in range(num_groups * GROUP):
            values = _key(a, s, start + position) + (a.value_offset + i)
            next_key = _key(a, s, start + BLOCK + position) + i
            for j in range(0, PANEL, LANES):
                prefetch(next_key + j)
                store(s.panel + (position * PANEL + j), load(values + j, a.dim - i - j), LANES)
        for query in range(first, end, TILE_ROWS):
            sums, count = s.outputs + _index(s, query, i), min(end - query, TILE_ROWS)
            accumulate(sums, s.scores + query * GROUP, count, s.num_queries, s.panel, num_groups)
