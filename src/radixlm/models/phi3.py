"""Phi-3 and Phi-4: Llama with fused matrices, and RoPE that may rotate only part of each head."""

from typing import Any

from radixlm.layers import Attention, Block, Decoder, Rope
from radixlm.layers.weights import unfuse
from radixlm.model_loader.weight_names import Names
from radixlm.models import llama
from radixlm.models.family import Family, decoder, head_dim, heads, mlp, rms


def phi3(c: Any) -> Decoder:
    # Several checkpoints name a window that is longer than their context.
    window = c.sliding_window if (c.sliding_window or 0) <= c.max_position_embeddings else None

    def block(layer: int) -> Block:
        return Block(Attention.of(c.hidden_size, heads(c, window)), mlp(c, c.hidden_act), rms(c), rms(c))

    return decoder(c, block, rms(c), Rope(c, head_dim(c), partial=True, restarts=True))


def names(c: Any) -> Names:
    q, kv = c.num_attention_heads * head_dim(c), c.num_key_value_heads * head_dim(c)
    return llama.NAMES | {
        "blocks.{}.mixer.qkv": unfuse("model.layers.{}.self_attn.qkv_proj", q, kv, kv),
        "blocks.{}.ffn.gate_up": unfuse("model.layers.{}.mlp.gate_up_proj", c.intermediate_size, c.intermediate_size),
    }


FAMILIES = {"Phi3ForCausalLM": Family("phi3", phi3, names)}
