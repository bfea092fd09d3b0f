"""The two attention layers of Qwen's hybrid models: Gated DeltaNet (linear attention), and gated full attention."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.gated_delta import DeltaHeads, DeltaWeights, GatedDeltaOps
from radixlm.kernels.operands import Norm
from radixlm.layers.attention import Attention
from radixlm.layers.batch import Batch
from radixlm.layers.caches import Cache, Recurrent
from radixlm.layers.linear import Linear
from radixlm.layers.weights import Part, Weighted, WeightSource


@dataclass(eq=False)
class DeltaRule(Weighted):
    """The convolution, decay and norm weights between a Gated DeltaNet's two projections, all from one module."""

    heads: DeltaHeads
    eps: float
    weights: DeltaWeights = field(init=False, repr=False)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        def read(member: str, *shape: int) -> Tensor:
            return source.read(f"{parts[0]}.{member}", shape).to(kernels.device, torch.float32, copy=True)

        heads = self.heads
        self.weights = DeltaWeights(
            taps=read("conv1d.weight", heads.num_channels, 1, heads.num_taps)[:, 0].T.contiguous(),
            rates=read("A_log", heads.num_values).exp(),
            step_biases=read("dt_bias", heads.num_values),
            norm=Norm(read("norm.weight", heads.value_dim), self.eps),
        )
        kernels.ops(GatedDeltaOps)  # so that no request waits for its kernels


@dataclass(eq=False)
class GatedDeltaNet:
    inputs: Linear  # queries, keys, values, and the checkpoint's z (gate), b (beta) and a (decay)
    rule: DeltaRule
    out: Linear

    @classmethod
    def of(cls, hidden: int, heads: DeltaHeads, eps: float) -> Self:
        return cls(Linear(hidden, heads.input_sizes), DeltaRule(heads, eps), Linear(heads.num_outputs, (hidden,)))

    @property
    def cache(self) -> Recurrent:
        return Recurrent(lambda kernels: kernels.ops(GatedDeltaOps).count_state_floats(self.rule.heads))

    def __call__(self, x: Tensor, batch: Batch, layer: int, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        kernels = batch.kernels
        inputs = kernels.linear_pieces(x, self.inputs.matrix, norm)
        mixed = kernels.ops(GatedDeltaOps).mix_pieces(inputs, self.rule.heads, self.rule.weights, batch.caches[layer])
        return kernels.linear(mixed, self.out.matrix, add_to=add_to)


@dataclass(eq=False)
class GatedAttention:
    attention: Attention
    gate: Linear

    @property
    def cache(self) -> Cache | None:
        return self.attention.cache

    def __call__(self, x: Tensor, batch: Batch, layer: int, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        kernels = batch.kernels
        mixed = self.attention.attend(x, batch, layer, norm)
        kernels.ops(GatedDeltaOps).gate(mixed, kernels.linear(x, self.gate.matrix, norm))
        return kernels.linear(mixed, self.attention.out.matrix, add_to=add_to)
