"""OLMoE: a mixture of experts, with one norm over all of a row's queries and one over its keys."""

from __future__ import annotations

from typing import Any

from radixlm.layers import Attention, Block, Decoder
from radixlm.layers.moe import FusedExperts
from radixlm.models import qwen_moe
from radixlm.models.family import Family, decoder, find_activation, heads, rms, with_projection_norms
from radixlm.models.moe_blocks import mixture


def olmoe(c: Any) -> Decoder:
    def block(layer: int) -> Block:
        geometry = heads(c, clip=c.clip_qkv)
        mixer = Attention.of(c.hidden_size, geometry, bias=c.attention_bias, out_bias=c.attention_bias)
        bank = FusedExperts(c.hidden_size, c.intermediate_size, c.num_experts, find_activation(c.hidden_act))
        ffn = mixture(bank, c.num_experts_per_tok, normalized=c.norm_topk_prob)
        return Block(with_projection_norms(mixer, c.rms_norm_eps), ffn, rms(c), rms(c))

    return decoder(c, block, rms(c))


FAMILIES = {"OlmoeForCausalLM": Family("olmoe", olmoe, qwen_moe.NAMES)}
