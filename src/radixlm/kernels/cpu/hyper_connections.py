"""`HyperConnectionOps` for a CPU. The kernels are in `jit/hyper_connections.py`."""

from typing import Any, NamedTuple

from torch import Tensor

from radixlm.kernels.cpu.arguments import Floats, KernelVariant
from radixlm.kernels.cpu.backend import Launch
from radixlm.kernels.cpu.kernel_cache import load_kernels
from radixlm.kernels.hyper_connections import HyperConnectionOps


class CollapseStreamsArgs(NamedTuple):
    out: Floats
    x: Floats
    gates: Floats  # may be null
    num_streams: int
    hidden: int


class InjectStreamsArgs(NamedTuple):
    x: Floats
    y: Floats
    gates: Floats
    num_streams: int
    hidden: int


class CpuHyperConnectionOps(HyperConnectionOps):
    def __init__(self, kernels: Any) -> None:
        super().__init__(kernels)
        load_kernels(map(KernelVariant, (CollapseStreamsArgs, InjectStreamsArgs)))

    def collapse(self, x: Tensor, gates: Tensor | None, num_streams: int) -> Tensor:
        out: Tensor = self.kernels.empty(len(x), x.shape[1] // num_streams)
        self.kernels.launch(Launch(CollapseStreamsArgs(out, x, gates, num_streams, out.shape[1]), len(x)))
        return out

    def inject(self, x: Tensor, y: Tensor, gates: Tensor) -> None:
        self.kernels.launch(Launch(InjectStreamsArgs(x, y, gates, gates.shape[1], y.shape[1]), len(x)))
