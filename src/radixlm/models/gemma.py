"""Gemma 1: Llama with scaled embeddings, a GELU gate, and norms whose weights are stored less one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from radixlm.layers import Attention, Block, Decoder
from radixlm.models import llama
from radixlm.models.family import Family, decoder, heads, mlp, rms


def gemma(c: Any) -> Decoder:
    activation = "gelu_pytorch_tanh" if c.hidden_act == "gelu" else c.hidden_act  # what the published configs mean

    def block(layer: int) -> Block:
        mixer = Attention.of(c.hidden_size, heads(c), bias=c.attention_bias, out_bias=c.attention_bias)
        return Block(mixer, mlp(c, activation), rms(c, offset=1.0), rms(c, offset=1.0))

    return replace(decoder(c, block, rms(c, offset=1.0)), embedding_scale=c.hidden_size**0.5)


FAMILIES = {"GemmaForCausalLM": Family("gemma", gemma, llama.NAMES)}
