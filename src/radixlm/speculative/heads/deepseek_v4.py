"""DeepSeek V4's multi-token prediction (MTP) head. Its block attends only to the window, and has a learned router."""

from dataclasses import replace
from typing import Any

from radixlm.layers import Decoder, Linear
from radixlm.model_loader.weight_files import WeightFiles
from radixlm.model_loader.weight_names import WeightNames
from radixlm.models.deepseek_v4 import deepseek_v4, deepseek_v4_names
from radixlm.models.family import rms
from radixlm.speculative.checkpoints import DraftCheckpoint
from radixlm.speculative.heads.streams import StreamsHead

TOKEN_MATRIX = "mtp.0.e_proj"
NAMES = {
    "token_norm": ("mtp.0.enorm",),
    "token_matrix": (TOKEN_MATRIX,),
    "feature_norm": ("mtp.0.hnorm",),
    "feature_matrix": ("mtp.0.h_proj",),
    "streams": tuple(f"mtp.0.hc_head_{name}" for name in ("fn", "base", "scale")),
    "norm": ("mtp.0.norm",),
}


def read_deepseek_v4_head(c: Any, model: Decoder, files: WeightFiles | None) -> DraftCheckpoint:
    """It changes the config `c` to describe the head."""
    c.num_hidden_layers, c.layer_types, c.mlp_layer_types = 1, ["sliding_attention"], ["moe"]
    built = deepseek_v4(c)
    assert built.streams
    token_matrix, feature_matrix = (Linear(c.hidden_size, (c.hidden_size,)) for _ in range(2))
    head = StreamsHead(rms(c), token_matrix, rms(c), feature_matrix, built.blocks, built.streams, built.norm)
    head.body = replace(built, embedding=model.embedding, head=model.head, streams=None)
    names = WeightNames(deepseek_v4_names(c), unread=("*",))
    names.update(NAMES)
    return DraftCheckpoint(head, names, files, ("model.layers.0.", "mtp.0."))
