"""LFM2 and LFM2-MoE: a gated short convolution in most layers, and attention in the others."""

from collections.abc import Callable
from typing import Any

from radixlm.layers import Attention, Block, Decoder, GatedMLP, RMSNorm
from radixlm.layers.blocks import FeedForward, Mixer
from radixlm.layers.mamba import ShortConv
from radixlm.layers.moe import FusedExperts, read_per_expert
from radixlm.layers.weights import Part, unfuse
from radixlm.model_loader.weight_names import Names, WeightNames
from radixlm.models import llama
from radixlm.models.family import Family, decoder, heads
from radixlm.models.moe_blocks import mixture

MODULES = {  # of a block
    "mixer_norm": ["operator_norm"],
    "mixer.query_norm": ["self_attn.q_layernorm"],
    "mixer.key_norm": ["self_attn.k_layernorm"],
    "mixer.out": ["self_attn.out_proj"],
    "mixer.conv.taps": ["conv.conv.weight"],
    "mixer.conv.bias": ["conv.conv.bias"],
    "mixer.outputs": ["conv.out_proj"],
    "ffn_norm": ["ffn_norm"],
    "ffn.gate_up": ["feed_forward.w1", "feed_forward.w3"],
    "ffn.down": ["feed_forward.w2"],
    "ffn.router": ["feed_forward.gate"],
    "ffn.experts": ["feed_forward.experts"],
}


def _decoder(c: Any, ffn: Callable[[int], FeedForward]) -> Decoder:
    def mixer(layer: int) -> Mixer:
        if c.layer_types[layer] == "conv":
            return ShortConv.of(c.hidden_size, c.conv_L_cache, bias=c.conv_bias)
        return Attention.of(c.hidden_size, heads(c), qk_norm_eps=c.norm_eps)

    def norm() -> RMSNorm:
        return RMSNorm(c.hidden_size, c.norm_eps)

    return decoder(c, lambda layer: Block(mixer(layer), ffn(layer), norm(), norm()), norm())


def lfm2(c: Any) -> Decoder:
    inner = int(2 * c.intermediate_size / 3) if c.block_auto_adjust_ff_dim else c.intermediate_size
    if c.block_auto_adjust_ff_dim and c.block_ffn_dim_multiplier is not None:
        inner = int(c.block_ffn_dim_multiplier * inner)
        inner += -inner % c.block_multiple_of
    return _decoder(c, lambda layer: GatedMLP.of(c.hidden_size, inner, "silu"))


def lfm2_moe(c: Any) -> Decoder:
    def ffn(layer: int) -> FeedForward:
        if layer < c.num_dense_layers:
            return GatedMLP.of(c.hidden_size, c.intermediate_size, "silu")
        read, routing = read_per_expert(("w1", "w3", "w2")), {"scoring": "sigmoid", "scale": c.routed_scaling_factor}
        bank = FusedExperts(c.hidden_size, c.moe_intermediate_size, c.num_experts, "silu", read=read)
        moe = mixture(bank, c.num_experts_per_tok, normalized=c.norm_topk_prob, **routing)
        moe.router.choice_bias = c.use_expert_bias
        return moe

    return _decoder(c, ffn)


def names(c: Any) -> Names:
    own: dict[str, tuple[Part, ...]] = {
        **{
            f"blocks.{{}}.{path}": tuple(f"model.layers.{{}}.{m}" for m in modules) for path, modules in MODULES.items()
        },
        "blocks.{}.mixer.inputs": unfuse("model.layers.{}.conv.in_proj", *[c.hidden_size] * 3),
        "norm": ("model.embedding_norm",),
    }
    ffns = [f"model.layers.{layer}.feed_forward" for layer in range(c.num_hidden_layers)]
    return WeightNames(
        llama.NAMES | own, prefixes={f"{m}.gate.e_score_correction_bias": (f"{m}.expert_bias",) for m in ffns}
    )


FAMILIES = {"Lfm2ForCausalLM": Family("lfm2", lfm2, names), "Lfm2MoeForCausalLM": Family("lfm2_moe", lfm2_moe, names)}
