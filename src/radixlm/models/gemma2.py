"""Gemma 2: norms on both sides of each branch, capped logits, and a sliding window on alternate layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from radixlm.layers import Attention, Block, Decoder
from radixlm.models import llama
from radixlm.models.family import Family, decoder, heads, layer_window, mlp, rms

NAMES = llama.NAMES | {
    "blocks.{}.mixer_post_norm": ("model.layers.{}.post_attention_layernorm",),
    "blocks.{}.ffn_norm": ("model.layers.{}.pre_feedforward_layernorm",),
    "blocks.{}.ffn_post_norm": ("model.layers.{}.post_feedforward_layernorm",),
}


def gemma2(c: Any) -> Decoder:
    def block(layer: int) -> Block:
        geometry = replace(
            heads(c, layer_window(c, layer)), scale=c.query_pre_attn_scalar**-0.5, logit_cap=c.attn_logit_softcapping
        )
        mixer = Attention.of(c.hidden_size, geometry, bias=c.attention_bias, out_bias=c.attention_bias)
        return Block(mixer, mlp(c, c.hidden_activation), *(rms(c, offset=1.0) for _ in range(4)))

    model = decoder(c, block, rms(c, offset=1.0))
    return replace(model, embedding_scale=c.hidden_size**0.5, logit_cap=c.final_logit_softcapping)


FAMILIES = {"Gemma2ForCausalLM": Family("gemma2", gemma2, NAMES)}
