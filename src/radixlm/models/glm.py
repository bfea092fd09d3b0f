"""GLM-4: interleaved RoPE over half of each head. The later `glm4` also has a norm after each branch."""

from typing import Any

from radixlm.layers import Attention, Block, Decoder, Rope
from radixlm.layers.weights import unfuse
from radixlm.model_loader.weight_names import Names
from radixlm.models import llama
from radixlm.models.family import Family, decoder, head_dim, heads, mlp, rms


def glm(c: Any) -> Decoder:
    def block(layer: int) -> Block:
        mixer = Attention.of(c.hidden_size, heads(c, interleaved=True), bias=c.attention_bias)
        return Block(mixer, mlp(c, c.hidden_act), *(rms(c) for _ in range(4 if c.model_type == "glm4" else 2)))

    return decoder(c, block, rms(c), Rope(c, head_dim(c), partial=True))


def names(c: Any) -> Names:
    return llama.NAMES | {
        "blocks.{}.ffn.gate_up": unfuse("model.layers.{}.mlp.gate_up_proj", c.intermediate_size, c.intermediate_size),
        "blocks.{}.mixer_post_norm": ("model.layers.{}.post_self_attn_layernorm",),
        "blocks.{}.ffn_post_norm": ("model.layers.{}.post_mlp_layernorm",),
    }


FAMILIES = {"GlmForCausalLM": Family("glm", glm, names), "Glm4ForCausalLM": Family("glm4", glm, names)}
