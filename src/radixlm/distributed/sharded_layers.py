"""One rank's shards of the layers that own weights.

A shard lets the whole layer load itself, and slices the matrices on their way to `Kernels.pack`. So every checkpoint
layout that a layer can read can be sharded. Files are mapped, and only the shard's own values are copied.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional

from radixlm.distributed.partition import Partition
from radixlm.kernels import Kernels
from radixlm.kernels.moe import ALIGNMENT, ExpertWeights
from radixlm.kernels.operands import Activation, Matrix
from radixlm.kernels.quantized import MIN_GROUP, NVFP4_GROUP, Quantized, Weight, dequantize
from radixlm.layers.attention import Sinks
from radixlm.layers.gated_delta_net import DeltaRule
from radixlm.layers.linear import Linear
from radixlm.layers.mla import KVUpProjection
from radixlm.layers.moe import Expert, FusedExperts
from radixlm.layers.norms import GroupNorm
from radixlm.layers.weights import Part, View, WeightSource

logger = logging.getLogger(__name__)
W = TypeVar("W", bound=Weight)
Cut = Callable[[Sequence[Weight], Tensor | None], tuple[list[Weight], Tensor | None]]


class ShardingKernels:
    """`Kernels` that pack what `cut` leaves of some matrices and their bias."""

    def __init__(self, kernels: Kernels, cut: Cut) -> None:
        self._kernels, self._cut = kernels, cut

    def pack(self, parts: Sequence[Weight], bias: Tensor | None = None, gate: Activation | None = None) -> Matrix:
        return self._kernels.pack(*self._cut(parts, bias), gate)

    def pack_vocabulary(self, weight: Weight) -> Matrix:
        (rows,), _ = self._cut([weight], None)
        return self._kernels.pack_vocabulary(rows)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)


@dataclass(eq=False, kw_only=True)
class ShardedLinear(Linear):
    """Some outputs of each part, or some inputs. Of the ranks that divide the inputs, the first has the bias."""

    whole: Linear
    rows: Sequence[range]  # by part
    columns: range

    @classmethod
    def of_outputs(cls, whole: Linear, *rows: range) -> Self:
        sizes, columns = tuple(map(len, rows)), range(whole.num_inputs)
        return cls(
            len(columns), sizes, whole.bias, whole.gate, whole.activation, whole=whole, rows=rows, columns=columns
        )

    @classmethod
    def of_inputs(cls, whole: Linear, columns: range) -> Self:
        rows, has_bias = list(map(range, whole.num_outputs)), whole.bias and not columns.start
        return cls(len(columns), whole.num_outputs, has_bias, whole=whole, rows=rows, columns=columns)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        whole = replace(self.whole, gate=self.gate, activation=self.activation)
        whole.load(cast(Kernels, ShardingKernels(kernels, self._cut)), source, parts)
        self.matrix = whole.matrix

    def count_weights(self) -> int:
        return self.num_inputs * sum(map(len, self.rows))

    def _cut(self, parts: Sequence[Weight], bias: Tensor | None) -> tuple[list[Weight], Tensor | None]:
        weights = [take_columns(take(part, rows), self.columns) for part, rows in zip(parts, self.rows, strict=True)]
        if bias is None or not self.bias:
            return weights, None
        biases = bias.split(list(self.whole.num_outputs))
        return weights, torch.cat([take(part, rows) for part, rows in zip(biases, self.rows, strict=True)])


@dataclass(eq=False, kw_only=True)
class ShardedVocabulary(ShardedLinear):
    """`num_outputs` stays the size of the whole vocabulary, as `VocabParallelKernels` makes it seem."""

    shares: list[range]  # by rank

    @classmethod
    def of(cls, whole: Linear, partition: Partition) -> Self:
        size, count = whole.num_outputs[0], partition.count
        shares = [Partition(place, count).take_features(size) for place in range(count)]
        rows, columns = [shares[partition.place]], range(whole.num_inputs)
        return cls(whole.num_inputs, whole.num_outputs, whole=whole, rows=rows, columns=columns, shares=shares)


@dataclass(eq=False, kw_only=True)
class ShardedExperts(FusedExperts):
    """Expert-parallel groups of ranks divide the experts, and a group's ranks divide each expert's inner features."""

    partition: Partition
    member: Partition  # within its group
    held: range  # the last group also has the shared experts

    @classmethod
    def of(cls, whole: FusedExperts, partition: Partition, ep_size: int) -> Self:
        size = partition.count // ep_size
        ep_group, member = Partition(partition.place // size, ep_size), Partition(partition.place % size, size)
        routed = ep_group.take(whole.num_routed, "experts", "--ep-size")
        held = range(routed.start, routed.stop + (whole.num_shared if routed.stop == whole.num_routed else 0))
        given = {entry.name: getattr(whole, entry.name) for entry in fields(whole) if entry.init}
        return cls(**given, partition=partition, member=member, held=held)

    def count_weights(self) -> int:
        return self.num_matrices * len(self.held) * self.hidden * len(self.member.take_features(self.inner))

    def _pack(self, kernels: Kernels, experts: list[Expert], size: int, _: object = None) -> ExpertWeights:
        is_apart = len(experts) < self.num_routed  # the shared MLP by itself, which all ranks divide
        held = range(1) if is_apart else range(len(experts))[self.held.start : self.held.stop]
        inner = (self.partition if is_apart else self.member).take_features(size + -size % ALIGNMENT)
        up, down = (cast(Kernels, ShardingKernels(kernels, partial(cut, inner))) for cut in (_cut_ups, _cut_downs))
        bank = super()._pack(up, experts[held.start : held.stop], size, down)
        if bank.orders is not None:  # they go by an expert's number among all
            bank = replace(bank, orders=bank.orders[(torch.arange(len(experts)) - held.start).clamp(0, len(held) - 1)])
        is_all = len(held) == len(experts)
        return replace(bank, inner=len(inner) + -len(inner) % ALIGNMENT, held=None if is_all else held)


def _cut_downs(inner: range, parts: Sequence[Weight], bias: Tensor | None) -> tuple[list[Weight], Tensor | None]:
    extra = -len(inner) % ALIGNMENT
    return [_pad(take_columns(part, inner), (0, extra)) for part in parts], None if inner.start else bias


def _cut_ups(inner: range, parts: Sequence[Weight], bias: Tensor | None) -> tuple[list[Weight], Tensor | None]:
    extra = -len(inner) % ALIGNMENT
    if bias is not None:
        bias = functional.pad(bias.view(len(parts), -1)[:, inner.start : inner.stop], (0, extra)).flatten()
    return [_pad(take(part, inner), (0, 0, 0, extra)) for part in parts], bias


@dataclass(eq=False)
class ShardedKVUpProjection(KVUpProjection):
    """`heads` are this rank's."""

    rows: range = field(kw_only=True)
    num_rows: int = field(kw_only=True)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        (module,) = parts
        assert isinstance(module, str)
        super().load(kernels, source, [View(module, self.rows, self.num_rows)])


@dataclass(eq=False)
class ShardedSinks(Sinks):
    heads: range = field(kw_only=True)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        super().load(kernels, source, parts)
        self.scores = take(self.scores, self.heads).clone()


@dataclass(eq=False)
class ShardedNorm(GroupNorm):
    """The weights of some features, which are whole groups or part of the only one."""

    features: range = field(kw_only=True)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        super().load(kernels, source, parts)
        weight = take(self.norm.weight.flatten(), self.features).view(-1, min(self.size, len(self.features)))
        self.norm = replace(self.norm, weight=weight.clone())


@dataclass(eq=False, kw_only=True)
class ShardedDeltaRule(DeltaRule):
    """`heads` are this rank's."""

    whole: DeltaRule
    channels: list[int]
    values: range

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        whole = replace(self.whole)
        whole.load(kernels, source, parts)
        weights = whole.weights
        rates, biases = (take(vector, self.values).clone() for vector in (weights.rates, weights.step_biases))
        taps = weights.taps[:, self.channels].contiguous()
        self.weights = replace(weights, taps=taps, rates=rates, step_biases=biases)


def take(matrix: W, rows: range) -> W:
    return cast(W, matrix[rows.start : rows.stop])


def take_columns(matrix: Weight, columns: range) -> Weight:
    """A cut through a group of quantized weights leaves smaller groups with the same scale."""
    if len(columns) == matrix.shape[1]:
        return matrix
    if isinstance(matrix, Quantized):
        size = math.gcd(matrix.group_size, columns.start, columns.stop)
        unit = NVFP4_GROUP if matrix.kind == "nvfp4" else MIN_GROUP
        if matrix.order is None and math.gcd(columns.start, columns.stop) % unit == 0:
            cuttable = matrix if matrix.scales.shape[1] == 1 else matrix.regroup(size)
            return cuttable.take_columns(columns.start, columns.stop)
        _warn_of_widening()
    return dequantize(matrix)[:, columns.start : columns.stop]


@cache
def _warn_of_widening() -> None:
    logger.warning(
        "Some matrices' groups cannot be divided among ranks, so they are held as floats; --pp-size avoids it"
    )


def _pad(matrix: Weight, amounts: tuple[int, ...]) -> Weight:
    return functional.pad(dequantize(matrix), amounts) if any(amounts) else matrix
