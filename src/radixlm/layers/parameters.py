"""The layers that own weights. They are declared by shape, and filled from a checkpoint later."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Protocol

import torch
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Activation, Matrix, Norm


class WeightSource(Protocol):
    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...


@dataclass(eq=False)
class Linear:
    """One or more checkpoint matrices over the same input, computed as one."""

    num_inputs: int
    num_outputs: tuple[int, ...]
    bias: bool = False
    gate: Activation | None = None
    matrix: Matrix = field(init=False, repr=False)

    def load(self, kernels: Kernels, source: WeightSource, names: Sequence[str]) -> None:
        parts = list(zip(names, self.num_outputs, strict=True))
        weights = [source.read(f"{name}.weight", (size, self.num_inputs)) for name, size in parts]
        bias = torch.cat([source.read(f"{name}.bias", (size,)) for name, size in parts]) if self.bias else None
        self.matrix = kernels.pack(weights, bias, self.gate)


@dataclass(eq=False)
class Vocabulary(Linear):
    """A row for each token: the embedding, or the output head."""

    def load(self, kernels: Kernels, source: WeightSource, names: Sequence[str]) -> None:
        (name,) = names
        self.matrix = kernels.pack_vocabulary(source.read(f"{name}.weight", (*self.num_outputs, self.num_inputs)))


@dataclass(eq=False)
class RMSNorm:
    size: int
    eps: float
    offset: float = 0.0  # added to the checkpoint's weight
    norm: Norm = field(init=False, repr=False)

    def load(self, kernels: Kernels, source: WeightSource, names: Sequence[str]) -> None:
        (name,) = names
        weight = source.read(f"{name}.weight", (self.size,)).float() + self.offset
        self.norm = Norm(weight.to(kernels.device), self.eps)


def parameters(
    layer: object, path: tuple[str | int, ...] = ()
) -> Iterator[tuple[tuple[str | int, ...], Linear | RMSNorm]]:
    """Every weight-owning layer below `layer`, with the field names and list indices that lead to it."""
    if isinstance(layer, Linear | RMSNorm):
        yield path, layer
    elif isinstance(layer, list | tuple):
        for index, item in enumerate(layer):
            yield from parameters(item, (*path, index))
    elif is_dataclass(layer):
        for member in fields(layer):
            yield from parameters(getattr(layer, member.name), (*path, member.name))
