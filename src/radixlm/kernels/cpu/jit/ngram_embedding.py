"""Hashed n-gram embeddings: the look-up, the gate and the dilated convolution."""

from __future__ import annotations

import math

from radixlm.kernels.cpu.arguments import LANES
from radixlm.kernels.cpu.jit.language import (
    Pointer,
    Vector,
    fma,
    inverse_rms,
    is_given,
    jit,
    load,
    sigmoid,
    splat,
    store,
    total,
)
from radixlm.kernels.cpu.ngram_embedding import (
    DilatedConvArgs,
    DilatedHistory,
    GateNgramsArgs,
    LookUpNgramsArgs,
    SaveHistoryArgs,
)
from radixlm.kernels.ngram_embedding import MIN_SCORE


def look_up_ngrams(a: LookUpNgramsArgs, task: int, scratch: Pointer) -> None:
    """One head of one row."""
    row, head = task // a.num_heads, a.hashes + (a.max_length + task % a.num_heads * 3)
    tokens, position = a.tokens + a.slots[row] * a.tokens_stride, a.positions[row]
    mixed, has_ended = tokens[position] * a.hashes[0], False
    for back in range(1, head[0]):
        has_ended = has_ended or back > position or tokens[position - back] == a.separator
        mixed ^= (a.separator if has_ended else tokens[position - back]) * a.hashes[back]
    picked = mixed % head[1] + head[2]
    found, out = a.table + picked * a.dim, a.out + task * a.dim
    for i in range(0, a.dim, LANES):
        y = load(found + i, a.dim - i)
        store(out + i, y * a.scales[picked] if is_given(a.scales) else y, a.dim - i)


def gate_ngrams(a: GateNgramsArgs, task: int, scratch: Pointer) -> None:
    """One stream of one row."""
    first, x, out = task % a.num_streams * a.hidden, a.x + task * a.hidden, a.out + task * a.hidden
    keys = a.keys_and_value + task // a.num_streams * (a.num_streams + 1) * a.hidden
    key, value, products = keys + first, keys + a.num_streams * a.hidden, splat(0)
    for i in range(0, a.hidden, LANES):
        count = a.hidden - i
        weighted = load(key + i, count) * load(a.key_norm + (first + i), count)
        products = fma(weighted, load(x + i, count) * load(a.query_norm + (first + i), count), products)
    score = total(products) * inverse_rms(key, a.hidden, a.eps) * inverse_rms(x, a.hidden, a.eps) / math.sqrt(a.hidden)
    share = sigmoid(splat(math.copysign(math.sqrt(max(abs(score), MIN_SCORE)), score) if score else 0.0))
    for i in range(0, a.hidden, LANES):
        count = a.hidden - i
        added = load(value + i, count) * share
        store(out + i, added, count)
        store(x + i, load(x + i, count) + added, count)
    factor = inverse_rms(out, a.hidden, a.eps)
    for i in range(0, a.hidden, LANES):
        count = a.hidden - i
        store(out + i, load(out + i, count) * factor * load(a.output_norm + (first + i), count), count)


def dilated_conv(a: DilatedConvArgs, row: int, scratch: Pointer) -> None:
    history = a.history
    span, out = history.spans + 4 * a.owners[row], a.out + row * history.num_channels
    for channel in range(0, history.num_channels, LANES):
        y = splat(0)
        for tap in range(history.num_past // a.dilation + 1):
            given = recall_input(history, span, row - history.num_past + tap * a.dilation, channel)
            y = fma(given, load(a.taps + (tap * history.num_channels + channel), LANES), y)
        store(out + channel, fma(y, sigmoid(y), load(out + channel, LANES) if a.adds else splat(0)), LANES)


def save_history(a: SaveHistoryArgs, task: int, scratch: Pointer) -> None:
    """The states of one span."""
    history = a.history
    span = history.spans + 4 * task
    for stop in range(span[2], span[3]):
        first, target = a.stops[2 * stop] - history.num_past, a.stops[2 * stop + 1]
        for index in range(history.num_past):  # oldest first, since the target may be the source
            for channel in range(0, history.num_channels, LANES):
                given = recall_input(history, span, first + index, channel)
                store(find_past(history, target, index, channel), given, LANES)


@jit
def recall_input(history: DilatedHistory, span: Pointer, row: int, channel: int) -> Vector:
    """The input at `row`, which is in the span's first state if it lies before the span."""
    if row >= span[0]:
        return load(history.x + (row * history.num_channels + channel), LANES)
    if span[1] < 0:
        return splat(0)
    return load(find_past(history, span[1], row - span[0] + history.num_past, channel), LANES)


@jit
def find_past(history: DilatedHistory, state: int, index: int, channel: int) -> Pointer:
    at, size = index * history.num_channels + channel, history.part_floats
    return history.pool + ((at // size * history.num_states + state) * size + at % size)
