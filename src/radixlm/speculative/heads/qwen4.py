"""Qwen4's multi-token prediction (MTP) head."""

from typing import Any

from torch import Tensor

from radixlm.layers import Batch, Decoder, Linear
from radixlm.layers.gated_delta_net import GatedAttention
from radixlm.layers.hyper_connections import StreamNorm
from radixlm.layers.qwen4 import Qwen4Block
from radixlm.model_loader.weight_files import WeightFiles
from radixlm.model_loader.weight_names import WeightNames
from radixlm.models.family import rms
from radixlm.models.qwen4 import name_connection, qwen4, qwen4_names
from radixlm.speculative.checkpoints import DraftCheckpoint
from radixlm.speculative.heads.streams import StreamsHead

QWEN4_TYPES = ("qwen4_text", "qwen4_moe_text", "qwen4_exp_text")
TOKEN_MATRIX = "mtp.fc_embedding"
NAMES = {
    "token_norm": ("mtp.pre_fc_norm_embedding",),
    "token_matrix": (TOKEN_MATRIX,),
    "feature_norm": ("mtp.pre_fc_norm_hidden",),
    "feature_matrix": ("mtp.fc_hidden",),
    **name_connection("streams", "mtp.hyper_connection_mixer"),
}


class Qwen4Head(StreamsHead):
    def store_keys(self, batch: Batch, features: Tensor) -> None:
        (block,) = self.blocks
        assert isinstance(block, Qwen4Block) and isinstance(block.mixer, GatedAttention)
        x, _ = block.mixer_connection.read(self._fuse(batch, features), batch.kernels)
        block.mixer.attention.store(x, batch, 0, None)


def read_qwen4_head(c: Any, model: Decoder, files: WeightFiles | None) -> DraftCheckpoint:
    """It changes the text config `c` to describe the head."""
    c.num_hidden_layers, c.layer_types, c.ple_layer_ids = 1, ["full_attention"], []
    built, hidden = qwen4(c), c.hidden_size
    assert built.streams
    feature_norm = StreamNorm(hidden, c.rms_norm_eps, c.hc_count)
    token_matrix, feature_matrix = (Linear(hidden, (hidden,)) for _ in range(2))
    head = Qwen4Head(rms(c, 1.0), token_matrix, feature_norm, feature_matrix, built.blocks, built.streams)
    head.body = Decoder(model.embedding, model.rope, head.blocks, model.norm, model.head)
    names = WeightNames({**qwen4_names(c), **NAMES}, unread=("*",))
    return DraftCheckpoint(head, names, files, ("model.layers.0.", "mtp.layers.0."))
