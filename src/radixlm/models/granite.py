"""Granite: Llama with multipliers on its embeddings, attention scores, residual branches and logits; and Granite 4."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from radixlm.errors import StartupError
from radixlm.kernels.mamba import MambaHeads
from radixlm.layers import Attention, Block, Decoder, GatedMLP
from radixlm.layers.blocks import FeedForward, Mixer
from radixlm.layers.mamba import Mamba2, name_mamba
from radixlm.layers.moe import FusedExperts, read_stacked
from radixlm.layers.weights import unfuse
from radixlm.model_loader.weight_names import Names
from radixlm.models import llama
from radixlm.models.family import Family, attention, decoder, find_activation, heads, mlp, require, rms, scale_branches
from radixlm.models.moe_blocks import mixture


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


def _mamba_heads(c: Any) -> MambaHeads:
    return MambaHeads(c.mamba_n_heads, c.mamba_n_groups, c.mamba_d_head, c.mamba_d_state)


def _granite4_mixer(c: Any, layer: int) -> Mixer:
    if c.layer_types[layer] != "linear_attention":
        return replace(_attention(c), rope="main" if c.position_embedding_type == "rope" else None)
    require(c, hidden_act="silu", time_step_limit=(0.0, math.inf))
    biases = {"bias": c.mamba_proj_bias, "conv_bias": c.mamba_conv_bias}
    return Mamba2.of(c.hidden_size, _mamba_heads(c), c.mamba_d_conv, c.rms_norm_eps, **biases)


def _granite4_ffn(c: Any) -> FeedForward:
    gate, shared = find_activation(c.hidden_act), c.shared_intermediate_size
    if not c.num_local_experts:
        return GatedMLP.of(c.hidden_size, shared, gate)
    read = read_stacked("input_linear.weight", "output_linear.weight")
    bank = FusedExperts(c.hidden_size, c.intermediate_size, c.num_local_experts, gate, shared, read)
    return mixture(bank, c.num_experts_per_tok, normalized=True)


def granite4(c: Any) -> Decoder:
    """The H models have Mamba-2 in most layers, and the larger ones have experts."""
    return _scaled_decoder(c, lambda layer: Block(_granite4_mixer(c, layer), _granite4_ffn(c), rms(c), rms(c)))


def granite4_names(c: Any) -> Names:
    shared, experts = "model.layers.{}.shared_mlp", "model.layers.{}.block_sparse_moe"
    gate_up, down = unfuse(f"{shared}.input_linear", *[c.shared_intermediate_size] * 2), f"{shared}.output_linear"
    return (
        llama.NAMES
        | name_mamba("model.layers.{}.mamba", _mamba_heads(c))
        | {
            "blocks.{}.ffn.gate_up": gate_up,
            "blocks.{}.ffn.down": (down,),
            "blocks.{}.ffn.router": (f"{experts}.router.layer",),
            "blocks.{}.ffn.experts": (experts, *gate_up, down),
        }
    )


FAMILIES = {
    "GraniteForCausalLM": Family("granite", granite, llama.NAMES),
    "GraniteMoeHybridForCausalLM": Family("granitemoehybrid", granite4, granite4_names),
}
