"""InternLM2 and 2.5: Llama, with each key head's queries, key and value side by side in one matrix."""

from typing import Any

from radixlm.checkpoint.custom_config import CustomConfig
from radixlm.layers.weights import unfuse
from radixlm.model_loader.weight_names import Names
from radixlm.models.family import Family, head_dim
from radixlm.models.llama import llama

LAYER = "model.layers.{}."


def names(c: Any) -> Names:
    q, kv = c.num_attention_heads * head_dim(c), c.num_key_value_heads * head_dim(c)
    return {
        "embedding": ("model.tok_embeddings",),
        "blocks.{}.mixer_norm": (LAYER + "attention_norm",),
        "blocks.{}.mixer.qkv": unfuse(LAYER + "attention.wqkv", q, kv, kv, num_groups=c.num_key_value_heads),
        "blocks.{}.mixer.out": (LAYER + "attention.wo",),
        "blocks.{}.ffn_norm": (LAYER + "ffn_norm",),
        "blocks.{}.ffn.gate_up": (LAYER + "feed_forward.w1", LAYER + "feed_forward.w3"),
        "blocks.{}.ffn.down": (LAYER + "feed_forward.w2",),
        "norm": ("model.norm",),
        "head": ("output",),
    }


CUSTOM_CONFIGS = [CustomConfig("internlm2", {"bias": True}, {"bias": "attention_bias"}, like="llama")]
FAMILIES = {"InternLM2ForCausalLM": Family("internlm2", llama, names)}
