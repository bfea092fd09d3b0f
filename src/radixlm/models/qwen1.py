"""The first Qwen: Qwen2 with fused queries, keys and values, under other names."""

from typing import Any

from radixlm.checkpoint.custom_config import CustomConfig, Fields
from radixlm.layers import Attention, Block, Decoder, GatedMLP, Rope
from radixlm.layers.weights import unfuse
from radixlm.model_loader.weight_names import Names
from radixlm.models.family import Family, decoder, head_dim, heads, require, rms

LAYER = "transformer.h.{}."
DEFAULTS = {
    "layer_norm_epsilon": 1e-6,
    "rotary_emb_base": 10000,
    "rotary_pct": 1.0,
    "no_bias": True,
    "max_position_embeddings": 8192,
    "use_dynamic_ntk": True,
    "use_logn_attn": True,
}
RENAMES = {"layer_norm_epsilon": "rms_norm_eps", "rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"}


def derive(fields: Fields) -> Fields:
    # Past `seq_length` the model stretches RoPE and sharpens attention in ways of its own, so the context ends there.
    is_stretched = fields["use_dynamic_ntk"] or fields["use_logn_attn"]
    return {
        "longest_context": fields["seq_length"] if is_stretched else None,
        "eos_token_id": fields.get("eos_token_id"),
    }


def qwen1(c: Any) -> Decoder:
    require(c, no_bias=True, visual=None, audio=None)

    def block(layer: int) -> Block:
        ffn = GatedMLP.of(c.hidden_size, c.intermediate_size // 2, "silu")  # the config counts gate and up together
        return Block(Attention.of(c.hidden_size, heads(c), bias=True), ffn, rms(c), rms(c))

    return decoder(c, block, rms(c), Rope(c, head_dim(c), partial=True))


def names(c: Any) -> Names:
    return {
        "embedding": ("transformer.wte",),
        "blocks.{}.mixer_norm": (LAYER + "ln_1",),
        "blocks.{}.mixer.qkv": unfuse(LAYER + "attn.c_attn", *[c.hidden_size] * 3),
        "blocks.{}.mixer.out": (LAYER + "attn.c_proj",),
        "blocks.{}.ffn_norm": (LAYER + "ln_2",),
        "blocks.{}.ffn.gate_up": (LAYER + "mlp.w2", LAYER + "mlp.w1"),
        "blocks.{}.ffn.down": (LAYER + "mlp.c_proj",),
        "norm": ("transformer.ln_f",),
        "head": ("lm_head",),
    }


CUSTOM_CONFIGS = [CustomConfig("qwen", DEFAULTS, RENAMES, derive, like="llama")]
FAMILIES = {"QWenLMHeadModel": Family("qwen", qwen1, names)}
