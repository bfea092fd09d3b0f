"""RMSNorm, LayerNorm, and the norms of queries and keys. Each holds the weights that a kernel applies."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import torch

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Norm
from radixlm.layers.weights import Part, Weighted, WeightSource, read_part


@dataclass(eq=False)
class Normalization(Weighted):
    size: int
    eps: float
    norm: Norm = field(init=False, repr=False)


class IdentityNorm(Normalization):
    """The final norm of a model that has none, or applies its own. Its `norm` is None."""

    def __init__(self, size: int) -> None:
        super().__init__(size, 0.0)
        self.norm = cast(Norm, None)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        pass


@dataclass(eq=False)
class RMSNorm(Normalization):
    """A family whose weight names list no module for it gets an RMSNorm without weights."""

    offset: float = 0.0  # added to the checkpoint's weight

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        weight = (
            read_part(source, parts[0], "weight", (self.size,)).float() + self.offset
            if parts
            else torch.ones(self.size)
        )
        self.norm = Norm(weight.to(kernels.device), self.eps)


@dataclass(eq=False)
class LayerNorm(Normalization):
    """A family whose weight names list no module for it gets a LayerNorm without weights."""

    bias: bool = True

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        def read(member: str) -> torch.Tensor:
            return read_part(source, parts[0], member, (self.size,)).to(kernels.device, torch.float32, copy=True)

        weight = read("weight") if parts else torch.ones(self.size, device=kernels.device)
        self.norm = Norm(weight, self.eps, read("bias") if parts and self.bias else None, centered=True)


@dataclass(eq=False)
class GroupNorm(Normalization):
    """Normalises a token's queries or keys in groups of `size`: all as one group, or each head with its own weights.

    The checkpoint may have a module for each group, or one module for all.
    """

    num_groups: int = 1
    centered: bool = False

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        shape = (self.size,) if len(parts) == self.num_groups else (self.num_groups, self.size)
        weight = torch.cat([read_part(source, part, "weight", shape) for part in parts]).view(-1, self.size)
        self.norm = Norm(weight.to(kernels.device, torch.float32), self.eps, centered=self.centered)
