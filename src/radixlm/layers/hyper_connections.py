"""Qwen4's hyper-connections, which replace the residual connection and the norm before each sublayer.

The model has several residual streams, side by side. A sublayer reads a gated mean of them, and adds its output to
each with a gate of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.hyper_connections import HyperConnectionOps
from radixlm.kernels.operands import Norm
from radixlm.layers.linear import Linear
from radixlm.layers.norms import Normalization
from radixlm.layers.weights import Part, WeightSource, read_part


class ResidualStreams(ABC):
    """What the `Decoder` needs of a hyper-connection, to begin its streams and to merge them."""

    @property
    @abstractmethod
    def num_streams(self) -> int: ...

    @abstractmethod
    def read(self, x: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """The sublayer's input, and what it takes to write the sublayer's output to the streams."""

    def expand(self, x: Tensor, kernels: Kernels) -> Tensor:
        """Streams that all equal `x`."""
        return kernels.concatenate([x] * self.num_streams)

    def average(self, x: Tensor, kernels: Kernels) -> Tensor:
        return kernels.ops(HyperConnectionOps).collapse(x, None, self.num_streams)


@dataclass(eq=False)
class StreamNorm(Normalization):
    """An RMS norm for each stream of `size` features. Its weights are (1 + the checkpoint's) * `scale`."""

    num_streams: int
    scale: float = 1.0

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        stored = read_part(source, parts[0], "weight", (self.num_streams * self.size,)).float()
        self.norm = Norm(((stored + 1) * self.scale).view(self.num_streams, -1).to(kernels.device), self.eps)
        kernels.ops(HyperConnectionOps)  # so that no request waits for its kernels


@dataclass(eq=False)
class HyperConnection(ResidualStreams):
    """Everything that reads the normalised streams divides by their number, so the norm does that once."""

    norm: StreamNorm
    down: Linear  # this and the next compute the gates for reading, one for each feature of each stream
    up: Linear
    write_gates: Linear | None  # None after the last block, where the streams are only read

    @classmethod
    def of(cls, hidden: int, num_streams: int, rank: int, eps: float, *, writes: bool = True) -> Self:
        width, norm = num_streams * hidden, StreamNorm(hidden, eps, num_streams, 1 / num_streams)
        down, up = Linear(width, (rank,), activation="silu"), Linear(rank, (width,))
        return cls(norm, down, up, Linear(width, (num_streams,)) if writes else None)

    @property
    def num_streams(self) -> int:
        return self.norm.num_streams

    def read(self, x: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """The sublayer's input, and the normalised streams for `write`."""
        normalized = kernels.normalize(x, self.norm.norm)
        gates = kernels.linear(kernels.linear(normalized, self.down.matrix), self.up.matrix)
        return kernels.ops(HyperConnectionOps).collapse(normalized, gates, self.norm.num_streams), normalized

    def write(self, x: Tensor, y: Tensor, normalized: Tensor, kernels: Kernels) -> Tensor:
        """Add the sublayer's output `y` to the streams `x`, in place."""
        assert self.write_gates
        kernels.ops(HyperConnectionOps).inject(x, y, kernels.linear(normalized, self.write_gates.matrix))
        return x
