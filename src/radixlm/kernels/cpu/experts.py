"""`Experts` for a CPU, and the arguments of its kernels in `jit/experts.py`.

A pair is row * picks + turn. Each gets a place: an expert's places follow each other, from the start of a tile. An
item is a few tiles of one expert, as (expert, first place, number of places).
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from radixlm.kernels.cpu import arguments
from radixlm.kernels.cpu.arguments import GATES, LANES, PANEL, TILES_PER_TASK, Floats, Ints, Stored, Variant
from radixlm.kernels.cpu.backend import CpuKernels, Step
from radixlm.kernels.cpu.library import load_kernels
from radixlm.kernels.cpu.packing import Panels
from radixlm.kernels.cpu.target import TARGET
from radixlm.kernels.experts import Bank, Experts, Scorer
from radixlm.kernels.operands import Norm


class Route(NamedTuple):
    picks: Ints
    weights: Floats
    logits: Floats
    stride: int
    logit_bias: Floats
    choice_bias: Floats
    num_routed: int
    top_k: int
    num_picks: int
    num_groups: int
    top_groups: int
    is_sigmoid: int
    normalized: int
    gates_shared: int
    scale: float


class Enlist(NamedTuple):
    places: Ints
    items: Ints  # the rest have no places
    cursors: Ints  # scratch, by expert
    picks: Ints
    num_pairs: int
    first_expert: int  # the pairs of experts that the bank lacks get the place -1
    num_experts: int
    num_items: int
    tile_rows: int


class StagePairs(NamedTuple):
    staged: Stored
    x: Floats
    places: Ints
    pairs_per_row: int  # of `x`; 0 if it has a row for each place
    width: int
    tile_rows: int


class MultiplyGroups(NamedTuple):
    out: Floats  # [place, width]
    staged: Floats
    panels: Stored
    plane_bytes: int
    bias: Floats
    items: Ints
    tile_rows: int
    num_groups: int
    num_panels: int  # of one expert
    width: int
    gate: int
    limit: float
    slope: float


class Combine(NamedTuple):
    out: Floats
    parts: Floats
    places: Ints
    weights: Floats
    num_picks: int
    stride: int
    width: int
    adds: int


class CpuExperts(Experts):
    kernels: CpuKernels

    def prepare(self, bank: Bank) -> None:
        elements = {matrix.element for matrix in (bank.up, bank.down) if isinstance(matrix, Panels)}
        typed = (Variant(kernel, element) for element in elements for kernel in (MultiplyGroups, StagePairs))
        plain = (Route, Enlist, Combine) if bank.orders is None else (Route, Enlist, Combine, arguments.Reorder)
        load_kernels([*typed, *map(Variant, plain)])

    def apply(
        self, x: Tensor, norm: Norm | None, scorer: Scorer, bank: Bank, slots: Tensor | None, add_to: Tensor | None
    ) -> Tensor:
        kernels, (num_rows, hidden), r = self.kernels, x.shape, scorer.routing
        out = kernels.empty(num_rows, hidden) if add_to is None else add_to
        if not num_rows:
            return out
        x = kernels.normalize(x, norm) if norm else x
        logits = kernels.logits(x, scorer.matrix, None, None)

        num_pairs, tile_rows = num_rows * r.num_picks, min(num_rows, TARGET.tile_rows)
        most_used = min(r.num_experts, num_pairs)
        num_items = most_used + (num_pairs - most_used) // (TILES_PER_TASK * tile_rows)
        num_places = (most_used + (num_pairs - most_used) // tile_rows) * tile_rows
        sizes = (num_pairs, num_pairs, 3 * num_items, r.num_experts)
        picks, places, items, cursors = (kernels.empty(size, dtype=torch.int32) for size in sizes)
        weights = kernels.empty(num_pairs)
        route = Route(
            picks, weights, logits, logits.shape[1], scorer.logit_bias, scorer.choice_bias, r.num_routed, r.top_k,
            r.num_picks, r.num_groups, r.top_groups, r.scoring == "sigmoid", r.normalized, r.gates_shared, r.scale,
        )  # fmt: skip
        held = bank.held or range(r.num_experts)
        enlist = Enlist(places, items, cursors, picks, num_pairs, held.start, len(held), num_items, tile_rows)
        kernels.launch(Step(route, num_rows, scratch_floats=2 * r.num_routed + r.num_groups), Step(enlist, 1))

        pairs_per_row = r.num_picks
        if bank.orders is not None:
            x, pairs_per_row = kernels.reorder(x, bank.orders, picks, r.num_picks), 1
        for matrix, width in (bank.up, bank.inner), (bank.down, bank.height):
            assert isinstance(matrix, Panels)
            num_groups, num_panels = matrix.weight.shape[2], width // (LANES if matrix.gate else PANEL)
            staged = kernels.empty(num_places * num_groups * arguments.count_staged_words(matrix.element))
            y = kernels.empty(num_places, width)
            stage = StagePairs(staged, x, places, pairs_per_row if matrix.gate else 0, x.shape[1], tile_rows)
            multiply = MultiplyGroups(
                y, staged, matrix.weight, matrix.weight.stride(0), matrix.bias, items, tile_rows, num_groups,
                num_panels, width, GATES[matrix.gate], *(bank.clamped or (0, 0)),
            )  # fmt: skip
            kernels.launch(
                Step(stage, num_pairs, matrix.element),
                Step(multiply, num_items * num_panels, matrix.element, tile_rows * PANEL),
            )
            x = y
        kernels.launch(
            Step(Combine(out, x, places, weights, r.num_picks, bank.height, hidden, out is add_to), num_rows)
        )
        return out
