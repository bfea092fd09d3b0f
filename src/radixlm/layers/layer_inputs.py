"""Per-layer embeddings (PLE), as in Gemma 4's E sizes: each token has a small extra input for every block."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from radixlm.kernels.operands import Activation
from radixlm.layers.batch import Batch
from radixlm.layers.linear import Linear, VocabEmbedding
from radixlm.layers.norms import RMSNorm


@dataclass(eq=False)
class LayerInputs:
    """Computes `Batch.layer_inputs`: a second embedding of each token, plus a normalised projection of the first."""

    table: Linear
    projection: Linear
    norm: RMSNorm

    @classmethod
    def of(cls, vocab_size: int, hidden: int, num_layers: int, width: int, eps: float) -> Self:
        norm = RMSNorm(width, eps * hidden)  # the same as dividing the projection by sqrt(hidden) first
        return cls(VocabEmbedding(num_layers * width, (vocab_size,)), Linear(hidden, (num_layers * width,)), norm)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, width = batch.kernels, self.norm.size
        inputs = kernels.embed(batch.rows.token_ids, self.table.matrix, width**0.5)
        projected = kernels.linear(x, self.projection.matrix)
        kernels.normalize(projected.view(-1, width), self.norm.norm, add_to=inputs.view(-1, width))
        return inputs


@dataclass(eq=False)
class LayerInputGate:
    """A block's third sublayer: a gated MLP whose second half is that block's part of `Batch.layer_inputs`."""

    first_column: int
    gate: Linear
    down: Linear
    post_norm: RMSNorm

    @classmethod
    def of(cls, layer: int, hidden: int, width: int, activation: Activation, eps: float) -> Self:
        norm = RMSNorm(hidden, 2 * eps)  # the same as dividing the layer's inputs by sqrt(2) first
        return cls(layer * width, Linear(hidden, (width,), activation=activation), Linear(width, (hidden,)), norm)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Its output before `post_norm`."""
        assert batch.layer_inputs is not None
        gated = batch.kernels.linear(x, self.gate.matrix)
        batch.kernels.multiply(gated, batch.layer_inputs, self.first_column)
        return batch.kernels.linear(gated, self.down.matrix)
