"""Qwen4's multi-token prediction (MTP) head, whose features are all of the model's residual streams."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.layers import Batch, Decoder, Linear, RMSNorm
from radixlm.layers.gated_delta_net import GatedAttention
from radixlm.layers.hyper_connections import HyperConnection, StreamNorm
from radixlm.layers.qwen4 import Qwen4Block
from radixlm.model_loader.weight_files import WeightFiles
from radixlm.model_loader.weight_names import WeightNames
from radixlm.models.family import rms
from radixlm.models.qwen4 import name_connection, qwen4, qwen4_names
from radixlm.speculative.checkpoints import DraftCheckpoint
from radixlm.speculative.heads.base import AutoregressiveHead

QWEN4_TYPES = ("qwen4_text", "qwen4_moe_text", "qwen4_exp_text")
TOKEN_MATRIX = "mtp.fc_embedding"
NAMES = {
    "token_norm": ("mtp.pre_fc_norm_embedding",),
    "token_matrix": (TOKEN_MATRIX,),
    "feature_norm": ("mtp.pre_fc_norm_hidden",),
    "feature_matrix": ("mtp.fc_hidden",),
    **name_connection("streams", "mtp.hyper_connection_mixer"),
}


@dataclass(eq=False)
class Qwen4Head(AutoregressiveHead):
    """One matrix projects each stream, the token's projection is added to them all, and one block follows."""

    token_norm: RMSNorm
    token_matrix: Linear
    feature_norm: StreamNorm
    feature_matrix: Linear
    blocks: tuple[Qwen4Block]
    streams: HyperConnection

    @property
    def num_features(self) -> int:
        return self.streams.down.num_inputs

    def tap(self, model: Decoder, batch: Batch) -> tuple[Tensor, Tensor]:
        assert model.streams
        x, rows = model.run_blocks(replace(batch, output_rows=None)), batch.output_rows
        return model.streams.read(x if rows is None else batch.kernels.select(x, rows), batch.kernels)[0], x

    def __call__(self, batch: Batch, features: Tensor) -> Tensor:
        return self.blocks[0].feed_forward(self.blocks[0].mix(self._fuse(batch, features), batch, 0), batch)

    def read_out(self, kernels: Kernels, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.body.logits(kernels, self.streams.read(hidden, kernels)[0]), hidden

    def store_keys(self, batch: Batch, features: Tensor) -> None:
        (block,) = self.blocks
        assert isinstance(block.mixer, GatedAttention)
        x, _ = block.mixer_connection.read(self._fuse(batch, features), batch.kernels)
        block.mixer.attention.store(x, batch, 0, None)

    def _fuse(self, batch: Batch, features: Tensor) -> Tensor:
        kernels, hidden = batch.kernels, self.token_norm.size
        token = kernels.linear(self._embed(batch), self.token_matrix.matrix, self.token_norm.norm)
        x, normalized = self.streams.expand(token, kernels), kernels.normalize(features, self.feature_norm.norm)
        kernels.linear(normalized.view(-1, hidden), self.feature_matrix.matrix, add_to=x.view(-1, hidden))
        return x


def read_qwen4_head(c: Any, model: Decoder, files: WeightFiles | None) -> DraftCheckpoint:
    """It changes the text config `c` to describe the head."""
    c.num_hidden_layers, c.layer_types, c.ple_layer_ids = 1, ["full_attention"], []
    built, hidden = qwen4(c), c.hidden_size
    (block,) = built.blocks
    assert isinstance(block, Qwen4Block) and isinstance(built.streams, HyperConnection)
    feature_norm = StreamNorm(hidden, c.rms_norm_eps, c.hc_count)
    token_matrix, feature_matrix = (Linear(hidden, (hidden,)) for _ in range(2))
    head = Qwen4Head(rms(c, 1.0), token_matrix, feature_norm, feature_matrix, (block,), built.streams)
    head.body = Decoder(model.embedding, model.rope, head.blocks, model.norm, model.head)
    names = WeightNames({**qwen4_names(c), **NAMES}, unread=("*",))
    return DraftCheckpoint(head, names, files, ("model.layers.0.", "mtp.layers.0."))
