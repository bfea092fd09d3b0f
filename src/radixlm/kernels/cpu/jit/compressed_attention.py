"""The kernels of DeepSeek V4's attention. Each task is within one row, so no result depends on the batch."""

from __future__ import annotations

import math

from radixlm.kernels.cpu.arguments import LANES
from radixlm.kernels.cpu.compressed_attention import (
    HEADS_PER_TASK,
    AttendCompressedArgs,
    CompressBlocksArgs,
    RotateEndsArgs,
)
from radixlm.kernels.cpu.jit.language import (
    Pointer,
    Vector,
    exp,
    fill,
    fma,
    inverse_rms,
    is_given,
    jit,
    keep,
    load,
    maximum,
    peak,
    splat,
    store,
    total,
)
from radixlm.kernels.cpu.jit.rowwise import find_place, turn
from radixlm.kernels.cpu.jit.sparse_attention import copy_floats, find_vector


def rotate_ends(a: RotateEndsArgs, row: int, scratch: Pointer) -> None:
    for head in range(row * a.num_heads, (row + 1) * a.num_heads):
        x = a.x + head * a.dim
        if is_given(a.norm):
            _normalize(x, a.dim, a.norm, a.eps)
        turn(x + (a.dim - a.rotary_dim), a.rotations + row * a.rotary_dim, a.rotary_dim // 2, 1)


def compress_blocks(a: CompressBlocksArgs, row: int, angles: Pointer) -> None:
    slot, end, out = a.inputs.slots[row], a.inputs.positions[row] + 1, a.out + row * a.dim
    if end % a.ratio:
        for i in range(0, a.dim, LANES):
            store(out + i, 0, a.dim - i)
        return
    first, stride = end - a.width // a.dim * a.ratio, 2 * a.width + a.rotary_dim
    for i in range(0, a.dim, LANES):
        highest, mass, sums = splat(-3e38), splat(0), splat(0)
        for position in range(max(first, 0), end):
            column = (position - first) // a.ratio * a.dim + i
            x = a.inputs.pool + (find_place(a.inputs, slot, position) * stride + column)
            score = load(x + a.width, a.dim - i) + load(a.biases + (position % a.ratio * a.width + column), a.dim - i)
            higher = maximum(score, highest)
            weight, decay, highest = exp(score - higher), exp(highest - higher), higher
            mass, sums = fma(mass, decay, weight), fma(sums, decay, weight * load(x, a.dim - i))
        store(out + i, sums / mass, a.dim - i)
    _normalize(out, a.dim, a.norm, a.eps)
    copy_floats(
        angles, a.inputs.pool + (find_place(a.inputs, slot, end - a.ratio) * stride + 2 * a.width), a.rotary_dim
    )
    turn(out + (a.dim - a.rotary_dim), angles, a.rotary_dim // 2, 1)


def attend_compressed(a: AttendCompressedArgs, task: int, tile: Pointer) -> None:
    """Some heads of one row, with an online softmax over tiles of 16 vectors: the window's, and then the entries."""
    tasks_per_row, width = (a.num_heads + HEADS_PER_TASK - 1) // HEADS_PER_TASK, (a.dim + LANES - 1) // LANES * LANES
    row, first_head = task // tasks_per_row, task % tasks_per_row * HEADS_PER_TASK
    num_heads, queries = min(a.num_heads - first_head, HEADS_PER_TASK), tile + LANES * width
    sums = queries + num_heads * width
    scores = sums + num_heads * width
    maxima, totals = scores + LANES, scores + (LANES + num_heads)
    fill(sums, 0.0, num_heads * width)
    for head in range(num_heads):
        maxima[head], totals[head] = a.sinks[first_head + head], 1
        query = a.queries + (row * a.num_heads + first_head + head) * a.dim
        for i in range(0, width, LANES):
            store(queries + (head * width + i), load(query + i, a.dim - i) / math.sqrt(a.dim), LANES)

    length = a.recent.positions[row] + 1
    num_recent, num_seen = min(length, a.window), a.counts[row] if is_given(a.counts) else length
    count = num_recent + (num_seen // a.ratio if a.entries_per_page else 0)
    for start in range(0, count, LANES):
        for lane in range(LANES):  # past the end, the last vector stands in, with a weight of 0
            vector = _find_seen(a, row, min(start + lane, count - 1) - num_recent)
            for i in range(0, width, LANES):
                store(tile + (lane * width + i), load(vector + i, a.dim - i), LANES)
        for head in range(num_heads):
            products = keep(_score(scores, queries + head * width, tile, width), 0, count - start, -math.inf)
            highest = peak(maximum(products, maxima[head]))
            weights, decay = exp(products - highest), math.exp(maxima[head] - highest)
            maxima[head], totals[head] = highest, totals[head] * decay + total(weights)
            store(scores, weights, LANES)
            for i in range(0, width, LANES):
                y = load(sums + (head * width + i), LANES) * decay
                for lane in range(LANES):
                    y = fma(load(tile + (lane * width + i), LANES), scores[lane], y)
                store(sums + (head * width + i), y, LANES)

    per_group, num_pairs, angles = a.num_heads // a.num_groups, a.rotary_dim // 2, a.rotations + row * a.rotary_dim
    for i in range(num_pairs):
        tile[i], tile[num_pairs + i] = angles[i], -angles[num_pairs + i]
    for head in range(num_heads):
        group, within = (first_head + head) // per_group, (first_head + head) % per_group
        out = a.out + ((group * a.num_rows + row) * per_group + within) * a.dim
        for i in range(0, a.dim, LANES):
            store(out + i, load(sums + (head * width + i), LANES) / totals[head], a.dim - i)
        turn(out + (a.dim - a.rotary_dim), tile, num_pairs, 1)


@jit
def _find_seen(a: AttendCompressedArgs, row: int, index: int) -> Pointer:
    """One of the row's entries, or with a negative index a position of its window: -1 is its own."""
    slot, last = a.recent.slots[row], (index + 1) * a.ratio - 1
    if index < 0:
        return a.recent.pool + find_place(a.recent, slot, a.recent.positions[row] + 1 + index) * a.dim
    if is_given(a.selected):
        last = a.selected[row * a.selected_width + last]
    return a.entries.pool + find_vector(a.entries, a.entries_per_page, slot, last) * a.dim


@jit
def _score(scores: Pointer, query: Pointer, tile: Pointer, width: int) -> Vector:
    """The query's products with the tile's vectors, four at a time so that their sums do not wait for each other."""
    for lane in range(0, LANES, 4):
        first = second = third = fourth = splat(0)
        for i in range(0, width, LANES):
            q, keys = load(query + i, LANES), tile + (lane * width + i)
            first, second = fma(q, load(keys, LANES), first), fma(q, load(keys + width, LANES), second)
            third, fourth = fma(q, load(keys + 2 * width, LANES), third), fma(q, load(keys + 3 * width, LANES), fourth)
        scores[lane], scores[lane + 1] = total(first), total(second)
        scores[lane + 2], scores[lane + 3] = total(third), total(fourth)
    return load(scores, LANES)


@jit
def _normalize(x: Pointer, dim: int, gains: Pointer, eps: float) -> None:
    factor = inverse_rms(x, dim, eps)
    for i in range(0, dim, LANES):
        store(x + i, load(x + i, dim - i) * factor * load(gains + i, dim - i), dim - i)
