"""The block of an encoder-decoder model's decoder."""

from dataclasses import dataclass, field

from torch import Tensor

from radixlm.layers.batch import Batch
from radixlm.layers.blocks import Block
from radixlm.layers.linear import Linear
from radixlm.layers.norms import Normalization


@dataclass(eq=False)
class CrossAttentionBlock(Block):
    """Self-attention, attention to the encoder's output, then a feed-forward network.

    The keys and values of the second are in the encoder cache, so the batch brings the function that attends to them.
    """

    cross_norm: Normalization = field(kw_only=True)
    cross_query: Linear = field(kw_only=True)
    cross_out: Linear = field(kw_only=True)

    def mix(self, x: Tensor, batch: Batch, layer: int) -> Tensor:
        x, attend = super().mix(x, batch, layer), batch.embeddings and batch.embeddings.cross_attend
        queries = batch.kernels.linear(x, self.cross_query.matrix, self.cross_norm.norm)
        attended = attend(layer, queries) if attend else queries  # only the dummy steps of start-up have no input
        return batch.kernels.linear(attended, self.cross_out.matrix, add_to=x)
