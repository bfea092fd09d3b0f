"""Gemma 4's block and router."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Norm
from radixlm.layers.batch import Batch
from radixlm.layers.blocks import Block, FeedForward
from radixlm.layers.layer_inputs import LayerInputGate
from radixlm.layers.moe import Router
from radixlm.layers.norms import RMSNorm
from radixlm.layers.weights import Part, Weighted, WeightSource


@dataclass(eq=False)
class Scalar(Weighted):
    """One learned number. It is named by its tensor, not a module."""

    value: Tensor = field(init=False, repr=False)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        self.value = source.read(str(parts[0]), (1,)).to(kernels.device, torch.float32, copy=True)


@dataclass(eq=False)
class Gemma4Router(Router):
    """It has a norm of its own, and a learned scale for each expert's weight."""

    eps: float = field(kw_only=True)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        def read(member: str, size: int) -> Tensor:
            return source.read(f"{parts[0]}.{member}", (size,)).to(kernels.device, torch.float32, copy=True)

        super().load(kernels, source, [f"{parts[0]}.proj"])
        norm = Norm(read("scale", self.hidden) * self.hidden**-0.5, self.eps)
        self.scorer = replace(self.scorer, norm=norm, expert_scales=read("per_expert_scale", self.routing.num_routed))


@dataclass(eq=False, kw_only=True)
class Gemma4Block(Block):
    """Gemma 3's block, whose output is scaled. It may have experts beside its MLP, or a per-layer input after it."""

    scale: Scalar = field(default_factory=Scalar)
    moe: FeedForward | None = None
    moe_norms: Sequence[RMSNorm] = ()  # after the MLP, before the experts, and after them
    layer_input: LayerInputGate | None = None

    def feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, post, scale = batch.kernels, self.ffn_post_norm, None if self.layer_input else self.scale.value
        assert self.ffn and post
        y = self.ffn(x, batch, self.ffn_norm.norm, None)
        if self.moe:
            after_mlp, before, after = (layer.norm for layer in self.moe_norms)
            x = kernels.normalize_sum((y, self.moe(x, batch, before, None)), (after_mlp, after), post.norm, x, scale)
        else:
            x = kernels.normalize(y, post.norm, x, scale)
        if gate := self.layer_input:
            x = kernels.normalize(gate(x, batch), gate.post_norm.norm, x, self.scale.value)
        return x
