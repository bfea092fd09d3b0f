"""GLM-4.5 to 4.7, which have DeepSeek V3's experts, and GLM-4.7-Flash, which has its latent attention too."""

from typing import Any

from radixlm.layers import Attention, Block, Decoder, Rope
from radixlm.model_loader.weight_names import Names
from radixlm.models import deepseek, qwen
from radixlm.models.family import Family, decoder, head_dim, heads, rms
from radixlm.models.moe_blocks import deepseek_ffn


def glm4_moe(c: Any) -> Decoder:
    def block(layer: int) -> Block:
        eps = c.rms_norm_eps if c.use_qk_norm else None
        mixer = Attention.of(c.hidden_size, heads(c), bias=c.attention_bias, qk_norm_eps=eps)
        return Block(mixer, deepseek_ffn(c, layer), rms(c), rms(c))

    return decoder(c, block, rms(c), Rope(c, head_dim(c), partial=True))


def names(c: Any) -> Names:
    return deepseek.with_experts(c, qwen.NAMES)


FAMILIES = {
    "Glm4MoeForCausalLM": Family("glm4_moe", glm4_moe, names),
    "Glm4MoeLiteForCausalLM": Family("glm4_moe_lite", deepseek.deepseek, deepseek.deepseek_names),
}
