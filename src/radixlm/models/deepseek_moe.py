"""DeepSeek-MoE: Llama's attention, with many small experts and some shared ones."""

from __future__ import annotations

from typing import Any

from radixlm.checkpoint.custom_config import CustomConfig
from radixlm.layers import Attention, Block, Decoder
from radixlm.models import llama
from radixlm.models.family import Family, decoder, heads, rms
from radixlm.models.moe_blocks import DEEPSEEK_NAMES, deepseek_ffn

DEFAULTS = {"n_routed_experts": 0, "n_shared_experts": 0, "first_k_dense_replace": 0, "norm_topk_prob": False}


def deepseek(c: Any) -> Decoder:
    def block(layer: int) -> Block:
        mixer = Attention.of(c.hidden_size, heads(c), bias=c.attention_bias, out_bias=c.attention_bias)
        return Block(mixer, deepseek_ffn(c, layer), rms(c), rms(c))

    return decoder(c, block, rms(c))


CUSTOM_CONFIGS = [CustomConfig("deepseek", DEFAULTS, like="llama")]
FAMILIES = {"DeepseekForCausalLM": Family("deepseek", deepseek, llama.NAMES | DEEPSEEK_NAMES)}
