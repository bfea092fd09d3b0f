"""OLMo 1, whose LayerNorms have no weights; OLMo 2, which normalises after each branch; and OLMoE."""

from typing import Any

from radixlm.layers import Block, Decoder, LayerNorm, PostNormBlock
from radixlm.layers.moe import FusedExperts
from radixlm.models import llama, qwen, qwen_moe
from radixlm.models.family import Family, attention, decoder, find_activation, heads, mlp, rms, with_projection_norms
from radixlm.models.moe_blocks import mixture

NAMES = llama.NAMES | dict.fromkeys(("blocks.{}.mixer_norm", "blocks.{}.ffn_norm", "norm"), ())
POST_NORM_NAMES = qwen.NAMES | {
    "blocks.{}.mixer_post_norm": ("model.layers.{}.post_attention_layernorm",),
    "blocks.{}.ffn_post_norm": ("model.layers.{}.post_feedforward_layernorm",),
}


def olmo(c: Any) -> Decoder:
    def norm() -> LayerNorm:
        return LayerNorm(c.hidden_size, 1e-5)

    def block(layer: int) -> Block:
        return Block(attention(c, heads(c, clip=c.clip_qkv)), mlp(c, c.hidden_act), norm(), norm())

    return decoder(c, block, norm())


def olmo2(c: Any) -> Decoder:
    def block(layer: int) -> PostNormBlock:
        mixer = attention(c, heads(c))
        return PostNormBlock(with_projection_norms(mixer, c.rms_norm_eps), mlp(c, c.hidden_act), rms(c), rms(c))

    return decoder(c, block, rms(c))


def olmoe(c: Any) -> Decoder:
    """A mixture of experts, with one norm over all of a token's queries and one over its keys."""

    def block(layer: int) -> Block:
        mixer = attention(c, heads(c, clip=c.clip_qkv))
        bank = FusedExperts(c.hidden_size, c.intermediate_size, c.num_experts, find_activation(c.hidden_act))
        ffn = mixture(bank, c.num_experts_per_tok, normalized=c.norm_topk_prob)
        return Block(with_projection_norms(mixer, c.rms_norm_eps), ffn, rms(c), rms(c))

    return decoder(c, block, rms(c))


FAMILIES = {
    "OlmoForCausalLM": Family("olmo", olmo, NAMES),
    "Olmo2ForCausalLM": Family("olmo2", olmo2, POST_NORM_NAMES),
    "OlmoeForCausalLM": Family("olmoe", olmoe, qwen_moe.NAMES),
}
