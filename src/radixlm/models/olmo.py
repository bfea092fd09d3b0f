"""OLMo 1, whose LayerNorms have no weights, and OLMo 2, which normalises each branch's output and not its input."""

from __future__ import annotations

from typing import Any

from radixlm.layers import Attention, Block, Decoder, LayerNorm, PostNormBlock
from radixlm.models import llama, qwen
from radixlm.models.family import Family, decoder, heads, mlp, rms, with_projection_norms

NAMES = llama.NAMES | dict.fromkeys(("blocks.{}.mixer_norm", "blocks.{}.ffn_norm", "norm"), ())
POST_NORM_NAMES = qwen.NAMES | {
    "blocks.{}.mixer_post_norm": ("model.layers.{}.post_attention_layernorm",),
    "blocks.{}.ffn_post_norm": ("model.layers.{}.post_feedforward_layernorm",),
}


def olmo(c: Any) -> Decoder:
    def norm() -> LayerNorm:
        return LayerNorm(c.hidden_size, 1e-5)

    def block(layer: int) -> Block:
        geometry = heads(c, clip=c.clip_qkv)
        mixer = Attention.of(c.hidden_size, geometry, bias=c.attention_bias, out_bias=c.attention_bias)
        return Block(mixer, mlp(c, c.hidden_act), norm(), norm())

    return decoder(c, block, norm())


def olmo2(c: Any) -> Decoder:
    def block(layer: int) -> PostNormBlock:
        mixer = Attention.of(c.hidden_size, heads(c), bias=c.attention_bias, out_bias=c.attention_bias)
        return PostNormBlock(with_projection_norms(mixer, c.rms_norm_eps), mlp(c, c.hidden_act), rms(c), rms(c))

    return decoder(c, block, rms(c))


FAMILIES = {"OlmoForCausalLM": Family("olmo", olmo, NAMES), "Olmo2ForCausalLM": Family("olmo2", olmo2, POST_NORM_NAMES)}
