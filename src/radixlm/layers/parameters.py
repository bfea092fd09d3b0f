"""The common layers that own weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Activation, Matrix, Norm
from radixlm.layers.weights import Part, Weighted, WeightSource, read_part


@dataclass(eq=False)
class Linear(Weighted):
    """One or more checkpoint matrices over the same input, computed as one."""

    num_inputs: int
    num_outputs: tuple[int, ...]
    bias: bool = False
    gate: Activation | None = None
    matrix: Matrix = field(init=False, repr=False)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        sized = list(zip(parts, self.num_outputs, strict=True))
        weights = [read_part(source, part, "weight", (size, self.num_inputs)) for part, size in sized]
        bias = torch.cat([read_part(source, part, "bias", (size,)) for part, size in sized]) if self.bias else None
        self.matrix = kernels.pack(weights, bias, self.gate)

    def count_weights(self) -> int:
        return self.num_inputs * sum(self.num_outputs)

    def count_bytes(self) -> int:
        return self.matrix.weight.nbytes


@dataclass(eq=False)
class Vocabulary(Linear):
    """A row for each token: the embedding, or the output head."""

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        (part,) = parts
        self.matrix = kernels.pack_vocabulary(read_part(source, part, "weight", (*self.num_outputs, self.num_inputs)))


@dataclass(eq=False)
class RMSNorm(Weighted):
    size: int
    eps: float
    offset: float = 0.0  # added to the checkpoint's weight
    norm: Norm = field(init=False, repr=False)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        (part,) = parts
        weight = read_part(source, part, "weight", (self.size,)).float() + self.offset
        self.norm = Norm(weight.to(kernels.device), self.eps)
