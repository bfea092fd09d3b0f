"""MoE kernels: route each row, sort the picks by expert, run a grouped matmul, and sum each row's results."""

from __future__ import annotations

import math

from radixlm.kernels.cpu.arguments import GROUP, LANES, PANEL, TILES_PER_TASK
from radixlm.kernels.cpu.jit.language import Pointer, fma, is_given, jit, load, maximum, sigmoid, splat, store
from radixlm.kernels.cpu.jit.matmul import activate
from radixlm.kernels.cpu.jit.microkernel import multiply_tile, stage_group, staged_words
from radixlm.kernels.cpu.moe import CombineArgs, GroupedMatmulArgs, RouteArgs, SortByExpertArgs, StagePairsArgs


def route(a: RouteArgs, row: int, scores: Pointer) -> None:
    logits, merits, count = a.logits + row * a.stride, scores + a.num_routed, a.num_routed
    for i in range(count):
        scores[i] = logits[i] + a.logit_bias[i] if is_given(a.logit_bias) else logits[i]
    highest, mass = scores[_find_best(scores, count)], 0.0
    for i in range(count):
        if a.is_softmax:
            scores[i] = math.exp(scores[i] - highest)
        elif a.is_sigmoid:
            scores[i] = 1 / (1 + math.exp(-scores[i]))
        else:
            scores[i] = math.sqrt(max(scores[i], 0.0) + math.log1p(math.exp(-abs(scores[i]))))
        mass += scores[i]
    for i in range(count):
        scores[i] = scores[i] / mass if a.is_softmax else scores[i]
        merits[i] = scores[i] + a.choice_bias[i] if is_given(a.choice_bias) else scores[i]
        if math.isnan(merits[i]):  # even with NaN, the picks must be distinct experts
            merits[i] = 0
    if a.top_groups < a.num_groups:
        _close_groups(a, merits, merits + count)

    picks, weights, mass = a.picks + row * a.num_picks, a.weights + row * a.num_picks, 1e-20
    for turn in range(a.top_k):
        best = a.table[a.token_ids[row] * a.top_k + turn] if is_given(a.table) else _find_best(merits, count)
        picks[turn], weights[turn], merits[best] = best, scores[best], -math.inf
        mass += scores[best]
    for turn in range(a.top_k):
        weights[turn] = weights[turn] * (a.scale / mass if a.normalized else a.scale)
        if is_given(a.expert_scales):
            weights[turn] = weights[turn] * a.expert_scales[picks[turn]]
    for turn in range(a.top_k, a.num_picks):
        picks[turn] = count + turn - a.top_k
        weights[turn] = 1 / (1 + math.exp(-logits[count])) if a.gates_shared else 1.0


@jit
def _find_best(x: Pointer, count: int) -> int:
    best = 0
    for i in range(count):
        if x[i] > x[best]:
            best = i
    return best


@jit
def _close_groups(a: RouteArgs, merits: Pointer, group_merits: Pointer) -> None:
    size = a.num_routed // a.num_groups
    for group in range(a.num_groups):
        first = second = -math.inf
        for i in range(group * size, (group + 1) * size):
            first, second = max(first, merits[i]), max(second, min(first, merits[i]))
        group_merits[group] = first if a.is_softmax else first + second
    for _ in range(a.top_groups):
        group_merits[_find_best(group_merits, a.num_groups)] = -math.inf
    for i in range(a.num_routed):
        if group_merits[i // size] > -math.inf:
            merits[i] = -math.inf


def sort_by_expert(a: SortByExpertArgs, task: int, scratch: Pointer) -> None:
    for expert in range(a.num_experts):
        a.cursors[expert] = 0
    for pair in range(a.num_pairs):
        expert = a.picks[pair] - a.first_expert
        if 0 <= expert < a.num_experts:
            a.cursors[expert] = a.cursors[expert] + 1
    item, place, most = 0, 0, TILES_PER_TASK * a.tile_rows
    for expert in range(a.num_experts):
        count, a.cursors[expert] = a.cursors[expert], place
        for index in range(-(-count // most)):
            done = index * most
            a.items[item], a.items[item + 1], a.items[item + 2] = expert, place + done, min(count - done, most)
            item += 3
        place += count + -count % a.tile_rows
    for rest in range(item, 3 * a.num_items):
        a.items[rest] = 0
    for pair in range(a.num_pairs):
        expert, a.places[pair] = a.picks[pair] - a.first_expert, -1
        if 0 <= expert < a.num_experts:
            a.places[pair] = a.cursors[expert]
            a.cursors[expert] = a.places[pair] + 1


def stage_pairs(a: StagePairsArgs, pair: int, scratch: Pointer) -> None:
    place, num_groups = a.places[pair], (a.width + GROUP - 1) // GROUP
    if place < 0:
        return
    x = a.x + (pair // a.pairs_per_row if a.pairs_per_row else place) * a.width
    first = place // a.tile_rows * num_groups * a.tile_rows + place % a.tile_rows
    for i in range(0, a.width, GROUP):
        low, high = load(x + i, a.width - i), load(x + i + LANES, a.width - i - LANES)
        if is_given(a.weights):
            low, high = low * a.weights[pair], high * a.weights[pair]
        stage_group(a.staged, (first + i // GROUP * a.tile_rows) * staged_words(a.staged), low, high)


def grouped_matmul(a: GroupedMatmulArgs, task: int, sums: Pointer) -> None:
    """One panel of an item's expert, times its tiles."""
    item, within = a.items + task // a.num_panels * 3, task % a.num_panels
    index, first, count = item[0] * a.num_panels + within, item[1], item[2]
    if not count:
        return
    num_tiles = -(-count // a.tile_rows)
    for tile in range(num_tiles):
        done = tile * a.tile_rows
        x = a.staged + (first + done) * a.num_groups * staged_words(a.panels.start)
        num_rows = min(count - done, a.tile_rows)
        multiply_tile(sums, x, num_rows, a.tile_rows, a.panels, index, a.num_groups, tile, num_tiles)
        for i in range(num_rows):
            low, high = load(sums + i * PANEL, LANES), load(sums + i * PANEL + LANES, LANES)
            if is_given(a.bias):
                low, high = (
                    low + load(a.bias + index * PANEL, LANES),
                    high + load(a.bias + index * PANEL + LANES, LANES),
                )
            out = a.out + (first + done + i) * a.width
            if a.activation:
                low, high = activate(low, a.activation), activate(high, a.activation)
            if not a.gate:
                store(out + within * PANEL, low, LANES)
                store(out + within * PANEL + LANES, high, LANES)
            elif a.limit:
                low, high = 0 - maximum(0 - low, -a.limit), maximum(0 - maximum(0 - high, -a.limit), -a.limit)
                store(out + within * LANES, low * sigmoid(low * a.slope) * (high + a.offset), LANES)
            else:
                store(out + within * LANES, activate(low, a.gate) * high, LANES)


def combine(a: CombineArgs, row: int, scratch: Pointer) -> None:
    out = a.out + row * a.width
    for i in range(0, a.width, LANES):
        y = splat(0)
        for pair in range(row * a.num_picks, (row + 1) * a.num_picks):
            if a.places[pair] >= 0:
                part = load(a.parts + a.places[pair] * a.stride + i, LANES)
                y = fma(part, a.weights[pair], y) if is_given(a.weights) else y + part
        store(out + i, load(out + i, a.width - i) + y if a.adds else y, a.width - i)
