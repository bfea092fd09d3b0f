"""Nemotron-H and Nemotron 3: each block is one of Mamba-2, attention without RoPE, a plain MLP, or experts."""

import math
from dataclasses import replace
from typing import Any

from radixlm.kernels.mamba import MambaHeads
from radixlm.layers import MLP, Attention, Block, Decoder, Linear, NoRope, RMSNorm
from radixlm.layers.blocks import Absent, FeedForward, Mixer
from radixlm.layers.latent_moe import LatentMoE
from radixlm.layers.mamba import Mamba2, name_mamba
from radixlm.layers.moe import FusedExperts, read_per_expert
from radixlm.layers.weights import Part
from radixlm.model_loader.weight_names import Names, WeightNames
from radixlm.models.family import Family, decoder, find_activation, heads, require
from radixlm.models.moe_blocks import mixture

MIXER, MATRICES = "backbone.layers.{}.mixer", ("up_proj", "down_proj")
NAMES: dict[str, tuple[Part, ...]] = {
    "embedding": ("backbone.embeddings",),
    **dict.fromkeys(("blocks.{}.mixer_norm", "blocks.{}.ffn_norm"), ("backbone.layers.{}.norm",)),
    "blocks.{}.mixer.qkv": tuple(f"{MIXER}.{part}_proj" for part in "qkv"),
    "blocks.{}.mixer.out": (f"{MIXER}.o_proj",),
    "blocks.{}.ffn.up": (f"{MIXER}.up_proj",),
    "blocks.{}.ffn.down": (f"{MIXER}.down_proj",),
    "blocks.{}.ffn.router": (f"{MIXER}.gate",),
    "blocks.{}.ffn.experts": (f"{MIXER}.experts", *(f"{MIXER}.shared_experts.{name}" for name in MATRICES)),
    "blocks.{}.ffn.to_latent": (f"{MIXER}.fc1_latent_proj",),
    "blocks.{}.ffn.from_latent": (f"{MIXER}.fc2_latent_proj",),
    "blocks.{}.ffn.shared.up": (f"{MIXER}.shared_experts.up_proj",),
    "blocks.{}.ffn.shared.down": (f"{MIXER}.shared_experts.down_proj",),
    "norm": ("backbone.norm_f",),
    "head": ("lm_head",),
}


def _mamba_heads(c: Any) -> MambaHeads:
    return MambaHeads(c.mamba_num_heads, c.n_groups, c.mamba_head_dim, c.ssm_state_size)


def _mixer(c: Any, kind: str) -> Mixer:
    if kind == "linear_attention":
        biases = {"bias": c.use_bias, "conv_bias": c.use_conv_bias}
        return Mamba2.of(c.hidden_size, _mamba_heads(c), c.conv_kernel, c.layer_norm_epsilon, **biases)
    return replace(Attention.of(c.hidden_size, heads(c)), rope=None) if kind == "full_attention" else Absent()


def _ffn(c: Any, kind: str) -> FeedForward:
    activation = find_activation(c.mlp_hidden_act)
    if kind != "moe":
        return MLP.of(c.hidden_size, c.intermediate_size, activation, bias=c.mlp_bias) if kind == "mlp" else Absent()
    require(c, mlp_bias=False)
    hidden, latent, shared = c.hidden_size, c.moe_latent_size, c.moe_shared_expert_intermediate_size
    sizes = (latent or hidden, c.moe_intermediate_size, c.n_routed_experts)
    bank = FusedExperts(*sizes, activation, 0 if latent else shared, read_per_expert(MATRICES), is_gated=False)
    routing = {"scoring": "sigmoid", "scale": c.routed_scaling_factor, "num_groups": c.n_group}
    moe = mixture(bank, c.num_experts_per_tok, normalized=c.norm_topk_prob, top_groups=c.topk_group, **routing)
    if not latent:
        return moe
    return LatentMoE(
        replace(moe.router, hidden=hidden),
        bank,
        to_latent=Linear(hidden, (latent,)),
        from_latent=Linear(latent, (hidden,)),
        shared=MLP.of(hidden, shared, activation),
    )


def nemotron_h(c: Any) -> Decoder:
    c.time_step_limit = tuple(c.time_step_limit)
    require(c, mamba_hidden_act="silu", time_step_limit=(0.0, math.inf), tie_word_embeddings=False)
    norm = RMSNorm(c.hidden_size, c.layer_norm_epsilon)

    def block(layer: int) -> Block:
        return Block(_mixer(c, c.layer_types[layer]), _ffn(c, c.layer_types[layer]), replace(norm), replace(norm))

    return decoder(c, block, norm, NoRope())


def names(c: Any) -> Names:
    return WeightNames(
        NAMES | name_mamba(MIXER, _mamba_heads(c)), prefixes={"backbone.": ("model.",)}, unread=("mtp.*",)
    )


FAMILIES = {"NemotronHForCausalLM": Family("nemotron_h", nemotron_h, names)}
