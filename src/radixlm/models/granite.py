"""Granite: Llama with multipliers on its embeddings, attention scores, residual branches and logits."""

from dataclasses import replace
from typing import Any

from radixlm.errors import StartupError
from radixlm.layers import Block, Decoder
from radixlm.models import llama
from radixlm.models.family import Family, attention, decoder, heads, mlp, rms, scale_branches


def granite(c: Any) -> Decoder:
    if min(c.attention_multiplier, c.logits_scaling) <= 0:
        raise StartupError("attention_multiplier and logits_scaling must be positive; fix config.json")

    def block(layer: int) -> Block:
        geometry = replace(heads(c), scale=float(c.attention_multiplier))
        mixer = attention(c, geometry)
        return Block(mixer, mlp(c, c.hidden_act, bias=c.mlp_bias), rms(c), rms(c))

    model = decoder(c, block, rms(c))
    model.embedding_scale = model.input_scale = c.embedding_multiplier
    model.logit_scale = 1 / c.logits_scaling
    return scale_branches(model, c.residual_multiplier)


FAMILIES = {"GraniteForCausalLM": Family("granite", granite, llama.NAMES)}
