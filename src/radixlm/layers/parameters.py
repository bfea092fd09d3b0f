"""The common layers that own weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Activation, Matrix, Norm
from radixlm.layers.weights import Part, Weighted, WeightSource, prepare_parts, read_matrix, read_part


@dataclass(eq=False)
class Linear(Weighted):
    """One or more checkpoint matrices over the same input, computed as one."""

    num_inputs: int
    num_outputs: tuple[int, ...]
    bias: bool = False
    gate: Activation | None = None
    activation: Activation | None = None
    matrix: Matrix = field(init=False, repr=False)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        sized = list(zip(parts, self.num_outputs, strict=True))
        weights = prepare_parts(kernels, [read_matrix(source, part, size, self.num_inputs) for part, size in sized])
        bias = torch.cat([read_part(source, part, "bias", (size,)) for part, size in sized]) if self.bias else None
        self.matrix = replace(kernels.pack(weights, bias, self.gate), activation=self.activation)

    def count_weights(self) -> int:
        return self.num_inputs * sum(self.num_outputs)

    def count_bytes(self) -> int:
        return self.matrix.nbytes


@dataclass(eq=False)
class Vocabulary(Linear):
    """A row for each token or position: an embedding, or the output head."""

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        (part,) = parts
        self.matrix = kernels.pack_vocabulary(read_part(source, part, "weight", (*self.num_outputs, self.num_inputs)))


@dataclass(eq=False)
class Sinks(Weighted):
    """A score for each query head, which takes a share of its attention. Its name is a tensor's, not a module's."""

    num_heads: int
    scores: torch.Tensor = field(init=False, repr=False)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        (name,) = parts
        assert isinstance(name, str)
        self.scores = source.read(name, (self.num_heads,)).to(kernels.device, torch.float32, copy=True)


@dataclass(eq=False)
class Normalization(Weighted):
    size: int
    eps: float
    norm: Norm = field(init=False, repr=False)


@dataclass(eq=False)
class RMSNorm(Normalization):
    offset: float = 0.0  # added to the checkpoint's weight

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        (part,) = parts
        weight = read_part(source, part, "weight", (self.size,)).float() + self.offset
        self.norm = Norm(weight.to(kernels.device), self.eps)


@dataclass(eq=False)
class LayerNorm(Normalization):
    """It has no weights if its family's names give it no module."""

    bias: bool = True

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        def read(member: str) -> torch.Tensor:
            return read_part(source, parts[0], member, (self.size,)).to(kernels.device, torch.float32, copy=True)

        weight = read("weight") if parts else torch.ones(self.size, device=kernels.device)
        self.norm = Norm(weight, self.eps, read("bias") if parts and self.bias else None, centered=True)


@dataclass(eq=False)
class GroupNorm(Normalization):
    """For all of a row's queries or keys, in groups of `size` with weights of their own: one group, or one a head.

    The checkpoint has a module for each group, or one for all.
    """

    num_groups: int = 1
    centered: bool = False

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        shape = (self.size,) if len(parts) == self.num_groups else (self.num_groups, self.size)
        weight = torch.cat([read_part(source, part, "weight", shape) for part in parts]).view(-1, self.size)
        self.norm = Norm(weight.to(kernels.device, torch.float32), self.eps, centered=self.centered)
