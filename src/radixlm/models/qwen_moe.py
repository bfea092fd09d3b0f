"""Qwen2 and Qwen3 with mixtures of experts."""

from typing import Any

from radixlm.layers import Attention, Block, Decoder
from radixlm.models import qwen
from radixlm.models.family import Family, attention, decoder, heads, layer_window, rms
from radixlm.models.moe_blocks import QWEN_NAMES, qwen_ffn

NAMES = qwen.NAMES | QWEN_NAMES


def qwen2_moe(c: Any) -> Decoder:
    def block(layer: int) -> Block:
        mixer = Attention.of(c.hidden_size, heads(c, layer_window(c, layer)), bias=c.qkv_bias)
        return Block(mixer, qwen_ffn(c, layer), rms(c), rms(c))

    return decoder(c, block, rms(c))


def qwen3_moe(c: Any) -> Decoder:
    def block(layer: int) -> Block:
        mixer = attention(c, heads(c, c.sliding_window), c.rms_norm_eps)
        return Block(mixer, qwen_ffn(c, layer), rms(c), rms(c))

    return decoder(c, block, rms(c))


FAMILIES = {
    "Qwen2MoeForCausalLM": Family("qwen2_moe", qwen2_moe, NAMES),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", qwen3_moe, NAMES),
}
