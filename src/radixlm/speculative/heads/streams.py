"""The multi-token prediction (MTP) head of a model with hyper-connections. Its features are all residual streams."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.layers import Batch, Decoder, Linear, RMSNorm
from radixlm.layers.blocks import Layer
from radixlm.layers.hyper_connections import ResidualStreams
from radixlm.layers.norms import Normalization
from radixlm.speculative.heads.base import AutoregressiveHead


@dataclass(eq=False)
class StreamsHead(AutoregressiveHead):
    """One matrix projects each stream, the token's projection is added to them all, and one block follows."""

    token_norm: RMSNorm
    token_matrix: Linear
    feature_norm: Normalization  # of each stream, with one set of weights for all or one for each
    feature_matrix: Linear
    blocks: Sequence[Layer]
    streams: ResidualStreams
    norm: Normalization | None = None  # the final one, unless it is the model's

    @property
    def num_features(self) -> int:
        return self.streams.num_streams * self.token_norm.size

    def tap(self, model: Decoder, batch: Batch) -> tuple[Tensor, Tensor]:
        assert model.streams
        x, rows = model.run_blocks(replace(batch, output_rows=None)), batch.output_rows
        return model.streams.read(x if rows is None else batch.kernels.select(x, rows), batch.kernels)[0], x

    def __call__(self, batch: Batch, features: Tensor) -> Tensor:
        return self.blocks[0].feed_forward(self.blocks[0].mix(self._fuse(batch, features), batch, 0), batch)

    def read_out(self, kernels: Kernels, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.body.logits(kernels, self.streams.read(hidden, kernels)[0]), hidden

    def store_keys(self, batch: Batch, features: Tensor) -> None:
        self.blocks[0].mix(self._fuse(batch, features), batch, 0)

    def _fuse(self, batch: Batch, features: Tensor) -> Tensor:
        kernels, hidden = batch.kernels, self.token_norm.size
        token = kernels.linear(self._embed(batch), self.token_matrix.matrix, self.token_norm.norm)
        x, norm = self.streams.expand(token, kernels), self.feature_norm.norm
        normalized = kernels.normalize(features.view(-1, norm.weight.numel()), norm)
        kernels.linear(normalized.view(-1, hidden), self.feature_matrix.matrix, add_to=x.view(-1, hidden))
        return x
