"""MiniCPM 1, 2 and 4: Llama with multipliers on the embedding, the branches and the logits."""

from dataclasses import replace
from typing import Any

from radixlm.checkpoint.custom_config import CustomConfig
from radixlm.layers import Decoder
from radixlm.models import llama
from radixlm.models.family import Family, require, scale_branches

DEFAULTS = {"scale_emb": 1, "scale_depth": 1, "dim_model_base": 1, "tie_word_embeddings": True}


def minicpm(c: Any) -> Decoder:
    require(c, num_experts=0, sparse_config=None)
    model = replace(llama.llama(c), embedding_scale=c.scale_emb, logit_scale=c.dim_model_base / c.hidden_size)
    return scale_branches(model, c.scale_depth / c.num_hidden_layers**0.5)


CUSTOM_CONFIGS = [CustomConfig("minicpm", DEFAULTS, like="llama")]
FAMILIES = {"MiniCPMForCausalLM": Family("minicpm", minicpm, llama.NAMES)}
