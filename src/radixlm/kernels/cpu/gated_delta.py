"""`GatedDeltaOps` for a CPU. The kernels are in `jit/gated_delta.py`."""

from typing import Any, NamedTuple

from torch import Tensor

from radixlm.kernels.cpu.arguments import Floats, Ints, KernelVariant
from radixlm.kernels.cpu.backend import Launch
from radixlm.kernels.cpu.kernel_cache import load_kernels
from radixlm.kernels.gated_delta import DeltaHeads, DeltaWeights, GatedDeltaOps
from radixlm.kernels.operands import KVView


class DeltaLayer(NamedTuple):
    """The arguments that the convolution and the recurrence share."""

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


class ConvolveArgs(NamedTuple):
    layer: DeltaLayer
    taps: Floats
    owners: Ints


class RecurArgs(NamedTuple):
    layer: DeltaLayer
    out: Floats
    stops: Ints
    rates: Floats
    step_biases: Floats
    norm: Floats
    eps: float
    is_silu: int  # else the output gate is a sigmoid


class GateOutputsArgs(NamedTuple):
    x: Floats
    gates: Floats
    width: int


class CpuGatedDeltaOps(GatedDeltaOps):
    def __init__(self, kernels: Any) -> None:
        super().__init__(kernels)
        load_kernels(KernelVariant(kernel) for kernel in (RecurArgs, ConvolveArgs, GateOutputsArgs))

    def mix(self, x: Tensor, heads: DeltaHeads, weights: DeltaWeights, states: KVView) -> Tensor:
        spans, norm = states.work["spans"], weights.norm
        mixed: Tensor = self.kernels.empty(len(x), heads.num_channels)
        out: Tensor = self.kernels.empty(len(x), heads.num_outputs)
        sizes = (x.shape[1], heads.num_state_floats, heads.num_channels)
        shape = (heads.num_keys, heads.num_values, heads.key_dim, heads.value_dim, heads.num_taps)
        layer = DeltaLayer(x, mixed, states.pool, spans, *sizes, *shape)
        output = (norm.weight, norm.eps, heads.gate == "silu")
        recur = RecurArgs(layer, out, states.work["stops"], weights.rates, weights.step_biases, *output)
        self.kernels.launch(
            Launch(ConvolveArgs(layer, weights.taps, states.work["owners"]), len(x)),
            Launch(recur, len(spans) * heads.num_values),
        )
        return out

    def gate(self, x: Tensor, gates: Tensor) -> None:
        self.kernels.launch(Launch(GateOutputsArgs(x, gates, x.shape[1]), len(x)))
