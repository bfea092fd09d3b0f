"""The gated delta rule on a CPU. `jit/delta.py` has the kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from radixlm.kernels.cpu.arguments import Floats, Ints, Variant
from radixlm.kernels.cpu.backend import Step
from radixlm.kernels.cpu.library import load_kernels
from radixlm.kernels.delta import Delta, DeltaHeads, DeltaWeights
from radixlm.kernels.operands import KVView


class Recurrence(NamedTuple):
    """A part of the next two."""

    x: Floats
    mixed: Floats  # [row, channel], after the convolution
    pool: Floats
    spans: Ints
    width: int  # of `x`
    state_floats: int
    num_channels: int
    num_keys: int
    num_values: int
    key_dim: int
    value_dim: int
    num_taps: int


class Convolve(NamedTuple):
    layer: Recurrence
    taps: Floats
    owners: Ints


class Recur(NamedTuple):
    layer: Recurrence
    out: Floats
    stops: Ints
    rates: Floats
    step_biases: Floats
    norm: Floats
    eps: float


class GateOutputs(NamedTuple):
    x: Floats
    gates: Floats
    width: int


class CpuDelta(Delta):
    def __init__(self, kernels: Any) -> None:
        super().__init__(kernels)
        load_kernels(Variant(kernel) for kernel in (Recur, Convolve, GateOutputs))

    def mix(self, x: Tensor, heads: DeltaHeads, weights: DeltaWeights, states: KVView) -> Tensor:
        spans, norm = states.work["spans"], weights.norm
        mixed: Tensor = self.kernels.empty(len(x), heads.num_channels)
        out: Tensor = self.kernels.empty(len(x), heads.num_outputs)
        sizes = (x.shape[1], heads.num_state_floats, heads.num_channels)
        shape = (heads.num_keys, heads.num_values, heads.key_dim, heads.value_dim, heads.num_taps)
        layer = Recurrence(x, mixed, states.pool, spans, *sizes, *shape)
        recur = Recur(layer, out, states.work["stops"], weights.rates, weights.step_biases, norm.weight, norm.eps)
        self.kernels.launch(
            Step(Convolve(layer, weights.taps, states.work["owners"]), len(x)),
            Step(recur, len(spans) * heads.num_values),
        )
        return out

    def gate(self, x: Tensor, gates: Tensor) -> None:
        self.kernels.launch(Step(GateOutputs(x, gates, x.shape[1]), len(x)))
