"""`MoeOps` for a CPU. The kernels are in `jit/moe.py`.

A pair is one of a row's picks, numbered row * picks + pick. Sorting by expert gives each pair a place, and each
expert's places start at a tile boundary. A work item is a few tiles of one expert, as (expert, first place, number of
places).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from radixlm.kernels.cpu import arguments
from radixlm.kernels.cpu.arguments import (
    GATES,
    LANES,
    PANEL,
    TILES_PER_TASK,
    Floats,
    Ints,
    KernelVariant,
    Panels,
    Stored,
)
from radixlm.kernels.cpu.backend import CpuKernels, Launch
from radixlm.kernels.cpu.kernel_cache import load_kernels
from radixlm.kernels.cpu.packing import PackedMatrix
from radixlm.kernels.cpu.target import TARGET
from radixlm.kernels.moe import ExpertWeights, HashedPicks, MoeOps, RouterWeights
from radixlm.kernels.operands import Norm


class RouteArgs(NamedTuple):
    picks: Ints
    weights: Floats
    logits: Floats
    stride: int
    logit_bias: Floats
    choice_bias: Floats
    expert_scales: Floats
    table: Ints  # this and the next are the `HashedPicks`, or null
    token_ids: Ints
    num_routed: int
    top_k: int
    num_picks: int
    num_groups: int
    top_groups: int
    is_softmax: int
    is_sigmoid: int  # if it is neither, the scoring is sqrtsoftplus
    normalized: int
    gates_shared: int
    scale: float


class SortByExpertArgs(NamedTuple):
    places: Ints
    items: Ints  # unused items are zero
    cursors: Ints  # scratch, by expert
    picks: Ints
    num_pairs: int
    first_expert: int  # pairs of other ranks' experts get the place -1
    num_experts: int
    num_items: int
    tile_rows: int


class StagePairsArgs(NamedTuple):
    staged: Stored
    x: Floats
    weights: Floats  # by pair, to multiply by; may be null
    places: Ints
    pairs_per_row: int  # of `x`; 0 if it has a row for each place
    width: int
    tile_rows: int


class GroupedMatmulArgs(NamedTuple):
    out: Floats  # [place, width]
    staged: Floats
    panels: Panels
    bias: Floats
    items: Ints
    tile_rows: int
    num_groups: int
    num_panels: int  # of one expert
    width: int
    gate: int
    activation: int
    limit: float
    slope: float
    offset: float


class CombineArgs(NamedTuple):
    out: Floats
    parts: Floats
    places: Ints
    weights: Floats  # may be null
    num_picks: int
    stride: int
    width: int
    adds: int


class CpuMoeOps(MoeOps):
    kernels: CpuKernels

    def prepare(self, experts: ExpertWeights) -> None:
        elements = {matrix.element for matrix in (experts.up, experts.down) if isinstance(matrix, PackedMatrix)}
        typed = (
            KernelVariant(kernel, element) for element in elements for kernel in (GroupedMatmulArgs, StagePairsArgs)
        )
        plain: list[type] = [RouteArgs, SortByExpertArgs, CombineArgs]
        if experts.orders is not None:
            plain.append(arguments.ReorderArgs)
        load_kernels([*typed, *map(KernelVariant, plain)])

    def apply(
        self,
        x: Tensor,
        norm: Norm | None,
        router: RouterWeights,
        experts: ExpertWeights,
        slots: Tensor | None,
        add_to: Tensor | None,
        kept_picks: Tensor | None = None,
        scored: Tensor | None = None,
        hashed: HashedPicks | None = None,
    ) -> Tensor:
        kernels, (num_rows, hidden), r = self.kernels, x.shape, router.routing
        out = kernels.empty(num_rows, hidden) if add_to is None else add_to
        if not num_rows:
            return out
        normed = kernels.normalize(x, norm) if norm else x
        if scored is None:
            scored = x if router.norm else normed
        x, logits = normed, kernels.logits(scored, router.matrix, router.norm, None)

        num_pairs, tile_rows = num_rows * r.num_picks, min(num_rows, TARGET.tile_rows)
        most_used = min(r.num_experts, num_pairs)
        num_items = most_used + (num_pairs - most_used) // (TILES_PER_TASK * tile_rows)
        num_places = (most_used + (num_pairs - most_used) // tile_rows) * tile_rows
        sizes = (num_pairs, num_pairs, 3 * num_items, r.num_experts)
        picks, places, items, cursors = (kernels.empty(size, dtype=torch.int32) for size in sizes)
        picks = picks if kept_picks is None else kept_picks[:num_pairs].view(num_pairs)
        weights = kernels.empty(num_pairs)
        route = RouteArgs._make((
            picks, weights, logits, logits.shape[1], router.logit_bias, router.choice_bias, router.expert_scales,
            *(hashed or (None, None)), r.num_routed, r.top_k, r.num_picks, r.num_groups, r.top_groups,
            r.scoring == "softmax", r.scoring == "sigmoid", r.normalized, r.gates_shared, r.scale,
        ))  # fmt: skip
        held = experts.held or range(r.num_experts)
        sort_by_expert = SortByExpertArgs(
            places, items, cursors, picks, num_pairs, held.start, len(held), num_items, tile_rows
        )
        kernels.launch(
            Launch(route, num_rows, scratch_floats=2 * r.num_routed + r.num_groups), Launch(sort_by_expert, 1)
        )

        before, after = (weights, None) if r.scales_inputs else (None, weights)
        pairs_per_row = r.num_picks
        if experts.orders is not None:
            x, pairs_per_row = kernels.reorder(x, experts.orders, picks, r.num_picks), 1
        for matrix, width in (experts.up, experts.inner), (experts.down, experts.height):
            assert isinstance(matrix, PackedMatrix)
            num_groups, num_panels = matrix.num_groups, width // (LANES if matrix.gate else PANEL)
            staged = kernels.empty(num_places * num_groups * matrix.form.staged_words)
            y = kernels.empty(num_places, width)
            stage = StagePairsArgs(staged, x, before, places, pairs_per_row, x.shape[1], tile_rows)
            matmul = GroupedMatmulArgs(
                y, staged, matrix.panels, matrix.bias, items, tile_rows, num_groups,
                num_panels, width, GATES[matrix.gate], GATES[matrix.activation], *(experts.clamped or (0, 0, 0)),
            )  # fmt: skip
            kernels.launch(
                Launch(stage, num_pairs, matrix.element),
                Launch(matmul, num_items * num_panels, matrix.element, tile_rows * PANEL),
            )
            x, before, pairs_per_row = y, None, 0
        kernels.launch(
            Launch(CombineArgs(out, x, places, after, r.num_picks, experts.height, hidden, out is add_to), num_rows)
        )
        return out
