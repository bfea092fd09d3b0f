"""XVERSE, which is Llama, and XVERSE-MoE, which has experts in place of every MLP."""

from typing import Any

from radixlm.checkpoint.custom_config import CustomConfig
from radixlm.layers import Attention, Block, Decoder
from radixlm.layers.moe import FusedExperts
from radixlm.models import llama
from radixlm.models.family import Family, decoder, find_activation, heads, require, rms
from radixlm.models.moe_blocks import DEEPSEEK_NAMES, mixture

DEFAULTS = {"max_position_embeddings": 8192, "num_experts": 0, "num_shared_experts": 0, "norm_topk_prob": True}
NAMES = llama.NAMES | DEEPSEEK_NAMES | {"blocks.{}.ffn.router": ("model.layers.{}.mlp.router",)}


def xverse(c: Any) -> Decoder:
    require(c, quantization_bit=0)

    def block(layer: int) -> Block:
        inner, gate = c.intermediate_size, find_activation(c.hidden_act)
        bank = FusedExperts(c.hidden_size, inner, c.num_experts, gate, inner * c.num_shared_experts)
        ffn = mixture(bank, c.moe_top_k, normalized=c.norm_topk_prob)
        return Block(Attention.of(c.hidden_size, heads(c)), ffn, rms(c), rms(c))

    return decoder(c, block, rms(c)) if c.num_experts else llama.llama(c)


CUSTOM_CONFIGS = [CustomConfig("xverse", DEFAULTS, like="llama")]
FAMILIES = dict.fromkeys(("XverseForCausalLM", "XverseMoeForCausalLM"), Family("xverse", xverse, NAMES))
