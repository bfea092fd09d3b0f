"""Mixtral: Mistral with a mixture of experts."""

from typing import Any

from radixlm.layers import Attention, Block, Decoder
from radixlm.layers.moe import FusedExperts, read_per_expert
from radixlm.models import llama
from radixlm.models.family import Family, decoder, find_activation, heads, rms
from radixlm.models.moe_blocks import mixture

NAMES = llama.NAMES | {
    "blocks.{}.ffn.router": ("model.layers.{}.block_sparse_moe.gate",),
    "blocks.{}.ffn.experts": ("model.layers.{}.block_sparse_moe.experts",),
}


def mixtral(c: Any) -> Decoder:
    def block(layer: int) -> Block:
        gate, read = find_activation(c.hidden_act), read_per_expert(("w1", "w3", "w2"))
        bank = FusedExperts(c.hidden_size, c.intermediate_size, c.num_local_experts, gate, read=read)
        mixer = Attention.of(c.hidden_size, heads(c, c.sliding_window))
        return Block(mixer, mixture(bank, c.num_experts_per_tok, normalized=True), rms(c), rms(c))

    return decoder(c, block, rms(c))


FAMILIES = {"MixtralForCausalLM": Family("mixtral", mixtral, NAMES)}
