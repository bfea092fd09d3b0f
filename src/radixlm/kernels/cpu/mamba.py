"""`MambaOps` for a CPU. The kernels are in `jit/mamba.py`."""

from typing import Any, NamedTuple

from torch import Tensor

from radixlm.kernels.cpu.arguments import LANES, Floats, Ints, KernelVariant
from radixlm.kernels.cpu.backend import Launch
from radixlm.kernels.cpu.kernel_cache import load_kernels
from radixlm.kernels.mamba import MambaHeads, MambaOps, MambaWeights
from radixlm.kernels.operands import KVView


class RecurrentStep(NamedTuple):
    """The arguments that the convolution and the scan share."""

    x: Floats
    out: Floats
    pool: Floats
    spans: Ints
    stops: Ints
    width: int  # of `x`
    state_floats: int
    num_channels: int


class CausalConvArgs(NamedTuple):
    step: RecurrentStep
    taps: Floats
    bias: Floats
    owners: Ints
    num_taps: int
    is_gated: int


class SelectiveScanArgs(NamedTuple):
    step: RecurrentStep
    convolved: Floats
    log_rates: Floats
    step_biases: Floats
    skips: Floats
    num_heads: int
    num_groups: int
    dim: int
    state_dim: int


class CpuMambaOps(MambaOps):
    def __init__(self, kernels: Any) -> None:
        super().__init__(kernels)
        load_kernels(map(KernelVariant, (CausalConvArgs, SelectiveScanArgs)))

    def _convolve(self, x: Tensor, taps: Tensor, bias: Tensor | None, states: KVView, *, is_gated: bool) -> Tensor:
        num_taps, num_channels = taps.shape
        out: Tensor = self.kernels.empty(len(x), num_channels)
        step = _describe(x, out, num_channels, states)
        self.kernels.launch(Launch(CausalConvArgs(step, taps, bias, states.work["owners"], num_taps, is_gated), len(x)))
        return out

    def _scan(self, x: Tensor, convolved: Tensor, heads: MambaHeads, weights: MambaWeights, states: KVView) -> Tensor:
        out: Tensor = self.kernels.empty(len(x), heads.num_outputs)
        step = _describe(x, out, heads.num_channels, states)
        sizes = (heads.count, heads.num_groups, heads.dim, heads.state_dim)
        scan = SelectiveScanArgs(step, convolved, weights.log_rates, weights.step_biases, weights.skips, *sizes)
        self.kernels.launch(Launch(scan, len(step.spans) * heads.num_outputs // LANES))
        return out


def _describe(x: Tensor, out: Tensor, num_channels: int, states: KVView) -> RecurrentStep:
    pool, work = states.pool, states.work
    return RecurrentStep(x, out, pool, work["spans"], work["stops"], x.shape[1], pool.shape[1], num_channels)
