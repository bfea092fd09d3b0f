"""DeepSeek V4's manifold-constrained hyper-connections (mHC), and the block that has one around each sublayer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.mhc import MhcOps, MhcWeights
from radixlm.layers.batch import Batch
from radixlm.layers.blocks import Block
from radixlm.layers.hyper_connections import ResidualStreams
from radixlm.layers.weights import Part, Weighted, WeightSource


@dataclass(eq=False)
class MhcConnection(ResidualStreams, Weighted):
    """Its parts are three tensors: the matrix, the biases, and a scale for each kind of output. They stay float32."""

    hidden: int
    count: int  # of the streams
    norm_eps: float
    eps: float
    num_iterations: int
    writes: bool = True  # False after the last block, where the streams are only read
    weights: MhcWeights = field(init=False, repr=False)

    @property
    def num_streams(self) -> int:
        return self.count

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        sizes = [self.count, self.count, self.count**2] if self.writes else [self.count]
        shapes = (sum(sizes), self.count * self.hidden), (sum(sizes),), (len(sizes),)
        matrix, biases, scales = (
            source.read(str(name), shape).to(kernels.device, torch.float32, copy=True)
            for name, shape in zip(parts, shapes, strict=True)
        )
        scales = torch.cat([scale.expand(size) for scale, size in zip(scales, sizes, strict=True)])
        self.weights = MhcWeights(matrix, scales, biases, self.count, self.norm_eps, self.eps, self.num_iterations)
        kernels.ops(MhcOps)  # so that no request waits for its kernels

    def count_bytes(self) -> int:
        return self.weights.matrix.nbytes

    def read(self, x: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        return kernels.ops(MhcOps).read(x, self.weights)


@dataclass(eq=False, kw_only=True)
class MhcBlock(Block):
    """Its input and output are the residual streams."""

    mixer_connection: MhcConnection
    ffn_connection: MhcConnection

    def mix(self, x: Tensor, batch: Batch, layer: int) -> Tensor:
        y, mixes = self.mixer_connection.read(x, batch.kernels)
        batch.kernels.ops(MhcOps).write(x, self.mixer(y, batch, layer, self.mixer_norm.norm, None), mixes)
        return x

    def feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        y, mixes = self.ffn_connection.read(x, batch.kernels)
        batch.kernels.ops(MhcOps).write(x, self.ffn(y, batch, self.ffn_norm.norm, None), mixes)
        return x
