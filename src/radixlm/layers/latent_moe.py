"""Nemotron 3's LatentMoE, whose routed experts work in a narrower space than the residual stream."""

from dataclasses import dataclass

from torch import Tensor

from radixlm.kernels.moe import MoeOps
from radixlm.kernels.operands import Norm
from radixlm.layers.batch import Batch
from radixlm.layers.blocks import MLP
from radixlm.layers.linear import Linear
from radixlm.layers.moe import MoE, find_slots


@dataclass(eq=False, kw_only=True)
class LatentMoE(MoE):
    """The router and the shared expert read the full width."""

    to_latent: Linear
    from_latent: Linear  # without a bias, so each rank may apply it to its share of the sum
    shared: MLP

    def __call__(self, x: Tensor, batch: Batch, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        kernels, bank = batch.kernels, self.experts.bank
        x = kernels.normalize(x, norm) if norm else x
        latent = kernels.linear(x, self.to_latent.matrix)
        mixed = kernels.ops(MoeOps).apply(latent, None, self.scorer, bank, find_slots(batch), None, self.picks, x)
        return kernels.linear(mixed, self.from_latent.matrix, add_to=self.shared(x, batch, None, add_to))
