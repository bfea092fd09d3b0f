"""Granite: Llama with multipliers on its embeddings, attention scores, residual branches and logits; and Granite 4."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from radixlm.errors import StartupError
from radixlm.layers import Attention, Block, Decoder, GatedMLP
from radixlm.layers.weights import unfuse
from radixlm.model_loader.weight_names import Names
from radixlm.models import llama
from radixlm.models.family import Family, attention, decoder, find_activation, heads, mlp, require, rms, scale_branches


def _attention(c: Any) -> Attention:
    return attention(c, replace(heads(c), scale=float(c.attention_multiplier)))


def _scaled_decoder(c: Any, block: Callable[[int], Block]) -> Decoder:
    if min(c.attention_multiplier, c.logits_scaling) <= 0:
        raise StartupError("attention_multiplier and logits_scaling must be positive; fix config.json")
    model = decoder(c, block, rms(c))
    model.embedding_scale = model.input_scale = c.embedding_multiplier
    model.logit_scale = 1 / c.logits_scaling
    return scale_branches(model, c.residual_multiplier)


def granite(c: Any) -> Decoder:
    return _scaled_decoder(c, lambda layer: Block(_attention(c), mlp(c, c.hidden_act, bias=c.mlp_bias), rms(c), rms(c)))


def granite4(c: Any) -> Decoder:
    require(c, num_local_experts=0, layer_types=["full_attention"] * c.num_hidden_layers)

    def block(layer: int) -> Block:
        mixer = replace(_attention(c), rope="main" if c.position_embedding_type == "rope" else None)
        ffn = GatedMLP.of(c.hidden_size, c.shared_intermediate_size, find_activation(c.hidden_act))
        return Block(mixer, ffn, rms(c), rms(c))

    return _scaled_decoder(c, block)


def granite4_names(c: Any) -> Names:
    shared = "model.layers.{}.shared_mlp"
    return llama.NAMES | {
        "blocks.{}.ffn.gate_up": unfuse(f"{shared}.input_linear", *[c.shared_intermediate_size] * 2),
        "blocks.{}.ffn.down": (f"{shared}.output_linear",),
    }


FAMILIES = {
    "GraniteForCausalLM": Family("granite", granite, llama.NAMES),
    "GraniteMoeHybridForCausalLM": Family("granitemoehybrid", granite4, granite4_names),
}
