"""Qwen2, with biased queries, keys and values, and Qwen3, with normalised queries and keys."""

from typing import Any

from radixlm.layers import Attention, Block, Decoder
from radixlm.models import llama
from radixlm.models.family import Family, decoder, heads, layer_window, mlp, rms

NAMES = llama.NAMES | {
    "blocks.{}.mixer.query_norm": ("model.layers.{}.self_attn.q_norm",),
    "blocks.{}.mixer.key_norm": ("model.layers.{}.self_attn.k_norm",),
}


def _qwen(c: Any, **attention: Any) -> Decoder:
    def block(layer: int) -> Block:
        mixer = Attention.of(c.hidden_size, heads(c, layer_window(c, layer)), **attention)
        return Block(mixer, mlp(c, c.hidden_act), rms(c), rms(c))

    return decoder(c, block, rms(c))


def qwen2(c: Any) -> Decoder:
    return _qwen(c, bias=True)


def qwen3(c: Any) -> Decoder:
    return _qwen(c, bias=c.attention_bias, out_bias=c.attention_bias, qk_norm_eps=c.rms_norm_eps)


FAMILIES = {"Qwen2ForCausalLM": Family("qwen2", qwen2, NAMES), "Qwen3ForCausalLM": Family("qwen3", qwen3, NAMES)}
