"""`MhcOps` for a CPU. The kernels are in `jit/mhc.py`."""

from typing import Any, NamedTuple

from torch import Tensor

from radixlm.kernels.cpu.arguments import LANES, Floats, KernelVariant
from radixlm.kernels.cpu.backend import Launch
from radixlm.kernels.cpu.kernel_cache import load_kernels
from radixlm.kernels.mhc import MhcOps, MhcWeights


class ProjectStreamsArgs(NamedTuple):
    products: Floats  # [row, output]
    x: Floats
    matrix: Floats
    num_outputs: int
    width: int


class ReadStreamsArgs(NamedTuple):
    out: Floats
    mixes: Floats
    x: Floats
    products: Floats
    scales: Floats
    biases: Floats
    num_outputs: int
    hidden: int
    num_streams: int
    norm_eps: float
    eps: float
    num_iterations: int


class WriteStreamsArgs(NamedTuple):
    x: Floats
    y: Floats
    mixes: Floats
    hidden: int
    num_streams: int


class CpuMhcOps(MhcOps):
    def __init__(self, kernels: Any) -> None:
        super().__init__(kernels)
        load_kernels(map(KernelVariant, (ProjectStreamsArgs, ReadStreamsArgs, WriteStreamsArgs)))

    def read(self, x: Tensor, weights: MhcWeights) -> tuple[Tensor, Tensor]:
        (num_outputs, width), count = weights.matrix.shape, weights.num_streams
        products, mixes, out = (
            self.kernels.empty(len(x), n) for n in (num_outputs, num_outputs - count, width // count)
        )
        read = ReadStreamsArgs(
            out, mixes, x, products, weights.scales, weights.biases, num_outputs, width // count, count,
            weights.norm_eps, weights.eps, weights.num_iterations,
        )  # fmt: skip
        self.kernels.launch(
            Launch(ProjectStreamsArgs(products, x, weights.matrix, num_outputs, width), products.numel()),
            Launch(read, len(x), scratch_floats=num_outputs),
        )
        return out, mixes

    def write(self, x: Tensor, y: Tensor, mixes: Tensor) -> None:
        count = x.shape[1] // y.shape[1]
        write = WriteStreamsArgs(x, y, mixes, y.shape[1], count)
        self.kernels.launch(Launch(write, len(x), scratch_floats=count * LANES))
