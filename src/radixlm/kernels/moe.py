"""Mixture of experts (MoE) in plain PyTorch: a router picks MLPs for each row, and their results are summed.

Shared experts are stored after the routed ones, and every row picks them.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from radixlm.kernels.operands import Matrix, Norm
from radixlm.kernels.reference import ACTIVATIONS, Ops

ALIGNMENT = 32  # each expert's matrices are padded with zeros to a multiple of so many outputs
Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True)
class Routing:
    num_routed: int
    top_k: int
    normalized: bool  # the picked weights add up to 1, before `scale`
    scoring: Scoring = "softmax"
    scale: float = 1.0
    # Picks come from the best groups only. A group is as good as its best expert; with sigmoid scores, its best two.
    num_groups: int = 1
    top_groups: int = 1
    num_shared: int = 0
    gates_shared: bool = False  # their weight is not 1, but the sigmoid of one more logit
    scales_inputs: bool = False  # a pick's weight multiplies the expert's input instead of its output, as in Llama 4

    @property
    def num_experts(self) -> int:
        return self.num_routed + self.num_shared

    @property
    def num_picks(self) -> int:
        return self.top_k + self.num_shared


@dataclass(frozen=True)
class RouterWeights:
    routing: Routing
    matrix: Matrix  # may be padded with extra outputs
    logit_bias: Tensor | None  # float32, like the next
    choice_bias: Tensor | None  # added when choosing experts, but not to their weights
    norm: Norm | None = None  # if given, the router reads its input through this norm instead of the experts'
    expert_scales: Tensor | None = None  # float32: they multiply the weights, after those are normalized


class HashedPicks(NamedTuple):
    """Hash routing: a row's token decides its experts, and the router only weighs them. Both are int32."""

    table: Tensor  # [token, `Routing.top_k`]: distinct experts
    token_ids: Tensor


class ClampedGate(NamedTuple):
    """a * sigmoid(slope * a) * (b + offset), where a is at most `limit` and b is within it on both sides."""

    limit: float
    slope: float = 1.0
    offset: float = 0.0


@dataclass(frozen=True)
class ExpertWeights:
    up: Matrix  # with a gate, the first halves of all experts, then their second halves; or else with an activation
    down: Matrix
    inner: int  # an expert's outputs in `up`, after the gate
    height: int  # and in `down`
    clamped: ClampedGate | None = None  # in place of `up.gate`
    orders: Tensor | None = None  # int32 [expert, column of `up`]: see `Matrix.order`
    held: range | None = None  # under expert parallelism, this rank's experts; picks of others add nothing


class MoeOps(Ops):
    def prepare(self, experts: ExpertWeights) -> None:
        """Compile the kernels for these weights now, so that no request waits for them."""

    def count_columns(self, routing: Routing) -> int:
        return routing.num_picks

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
        """The mixture of norm(x), added in place to `add_to` if that is given. Rows of slot -1 may be skipped.

        `kept_picks` is a flat int32 buffer. It gets `count_columns` values for each row, which begin with its experts.
        `scored` is the router's input, if that is not the experts'.
        """
        normed = self.kernels.normalize(x, norm) if norm else x
        if scored is None:
            scored = self.kernels.normalize(x, router.norm) if router.norm else normed
        x, logits = normed, functional.linear(scored.float(), router.matrix.weight.float())
        picks, weights = route(logits, router, hashed)
        if kept_picks is not None:
            kept_picks[: picks.numel()] = picks.flatten()
        y = torch.zeros_like(x, dtype=torch.float32)
        for expert in picks.unique().tolist():  # waits for the device
            if experts.held and expert not in experts.held:
                continue
            rows, turns = (picks == expert).nonzero(as_tuple=True)
            weight = weights[rows, turns, None]
            before, after = (weight, 1) if router.routing.scales_inputs else (1, weight)
            y.index_add_(0, rows, _apply_one((x[rows] * before).to(x.dtype), experts, expert).float() * after)
        return y.to(x.dtype) if add_to is None else add_to.add_(y)


def route(logits: Tensor, router: RouterWeights, hashed: HashedPicks | None = None) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, both [row, pick]."""
    r = router.routing
    routed = logits[:, : r.num_routed] + (0 if router.logit_bias is None else router.logit_bias)
    if r.scoring == "softmax":
        scores = routed.softmax(dim=1)
    else:
        scores = routed.sigmoid() if r.scoring == "sigmoid" else functional.softplus(routed).sqrt()
    merits = (scores + (0 if router.choice_bias is None else router.choice_bias)).unflatten(1, (r.num_groups, -1))
    if r.top_groups < r.num_groups:
        group_merits = merits.topk(1 if r.scoring == "softmax" else 2).values.sum(dim=2)
        worst = group_merits.topk(r.num_groups - r.top_groups, largest=False).indices
        merits = merits.scatter(1, worst[:, :, None].expand(-1, -1, merits.shape[2]), -torch.inf)
    picks = hashed.table[hashed.token_ids].long() if hashed else merits.flatten(1).topk(r.top_k).indices
    weights = scores.gather(1, picks)
    weights *= r.scale / (weights.sum(dim=1, keepdim=True) + 1e-20) if r.normalized else r.scale
    weights *= 1 if router.expert_scales is None else router.expert_scales[picks]

    shared = torch.arange(r.num_routed, r.num_experts, device=logits.device).expand(len(logits), -1)
    share = logits[:, r.num_routed, None].sigmoid() if r.gates_shared else logits.new_ones(1)
    return torch.cat([picks, shared], dim=1), torch.cat([weights, share.expand(shared.shape)], dim=1)


def _apply_one(x: Tensor, experts: ExpertWeights, expert: int) -> Tensor:
    def multiply(x: Tensor, matrix: Matrix, first: int, count: int) -> Tensor:
        rows = slice(first, first + count)
        return functional.linear(x, matrix.weight[rows], None if matrix.bias is None else matrix.bias[rows])

    x, width = x if experts.orders is None else x[:, experts.orders[expert]], x.shape[1]
    expert -= experts.held.start if experts.held else 0
    a = multiply(x, experts.up, expert * experts.inner, experts.inner).float()
    if experts.up.activation:
        return multiply(ACTIVATIONS[experts.up.activation](a).to(x.dtype), experts.down, expert * experts.height, width)
    assert experts.up.gate
    b = multiply(x, experts.up, len(experts.up.weight) // 2 + expert * experts.inner, experts.inner).float()
    if experts.clamped:
        limit, slope, offset = experts.clamped
        a = a.clamp(max=limit)
        inner = a * (slope * a).sigmoid() * (b.clamp(-limit, limit) + offset)
    else:
        inner = ACTIVATIONS[experts.up.gate](a) * b
    return multiply(inner.to(x.dtype), experts.down, expert * experts.height, width)
