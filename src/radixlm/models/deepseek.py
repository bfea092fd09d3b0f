"""DeepSeek V2 and V3, Kimi K2 and MiniCPM3, which have latent attention (MLA), and the first DeepSeek-MoE."""

import math
from dataclasses import replace
from typing import Any

from radixlm.checkpoint.custom_config import CustomConfig
from radixlm.errors import StartupError
from radixlm.kernels.mla import LatentHeads
from radixlm.layers import Block, Decoder, Rope, View
from radixlm.layers.mla import LatentAttention
from radixlm.layers.weights import Part
from radixlm.model_loader.weight_names import Names, WeightNames
from radixlm.models import llama
from radixlm.models.family import Family, attention, decoder, heads, mlp, require, rms, scale_branches
from radixlm.models.moe_blocks import DEEPSEEK_NAMES, deepseek_ffn

ATTENTION = "model.layers.{}.self_attn."
LATENT_EPS = 1e-6  # the published code does not give rms_norm_eps to the norms of the latents
MOE_DEFAULTS = {"n_routed_experts": 0, "n_shared_experts": 0, "first_k_dense_replace": 0, "norm_topk_prob": False}
SIZES = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


def _attention(c: Any, gain: float = 1.0) -> LatentAttention:
    sizes = [getattr(c, name) for name in SIZES]
    if not all(isinstance(size, int) and size > 0 for size in sizes) or (c.q_lora_rank or 0) < 0:
        raise StartupError(f"the model's q_lora_rank, {', '.join(SIZES)} must be positive; fix config.json")
    rank, plain, rotary, value = sizes
    heads = LatentHeads(c.num_attention_heads, rank, plain, rotary, value, gain * (plain + rotary) ** -0.5)
    return LatentAttention.of(c.hidden_size, heads, c.q_lora_rank, LATENT_EPS, bias=c.attention_bias)


def _names(c: Any, *, interleaved: bool) -> dict[str, tuple[Part, ...]]:
    def rotated(module: str, count: int, plain: int) -> Part:
        """Reorder rows so that interleaved RoPE becomes half-split RoPE. The attention scores are unchanged."""
        size = plain + c.qk_rope_head_dim
        order = [*range(plain), *range(plain, size, 2), *range(plain + 1, size, 2)]
        rows = [head * size + row for head in range(count) for row in order]
        return View(ATTENTION + module, rows) if interleaved else ATTENTION + module

    query = rotated("q_b_proj" if c.q_lora_rank else "q_proj", c.num_attention_heads, c.qk_nope_head_dim)
    latent = rotated("kv_a_proj_with_mqa", 1, c.kv_lora_rank)
    return llama.NAMES | {
        "blocks.{}.mixer.down": (latent,) if c.q_lora_rank or c.attention_bias else (query, latent),
        "blocks.{}.mixer.query_down": (ATTENTION + "q_a_proj",),
        "blocks.{}.mixer.query_norm": (ATTENTION + "q_a_layernorm",),
        "blocks.{}.mixer.query": (query,),
        "blocks.{}.mixer.latent_norm": (ATTENTION + "kv_a_layernorm",),
        "blocks.{}.mixer.up": (ATTENTION + "kv_b_proj",),
    }


def _magnitude(rope: dict[str, Any], name: str, default: float) -> float:
    """YaRN's attention scale (mscale), with the coefficient in the field `name`."""
    return 1 + 0.1 * float(rope.get(name, default) or 0) * math.log(max(rope.get("factor") or 1, 1))


def deepseek(c: Any) -> Decoder:
    require(c, mlp_bias=False)
    # As in the published code, mscale_all_dim scales all of a query and a key, and mscale takes its place for their
    # rotary parts. transformers agrees where both are given, but leaves them out of RoPE if one is missing.
    rope = dict(c.rope_parameters)
    everywhere = _magnitude(rope, "mscale_all_dim", 0) if rope["rope_type"] != "default" else 1.0
    if rope["rope_type"] == "yarn" and rope.get("factor") and rope.get("attention_factor") is None:
        rope["attention_factor"] = _magnitude(rope, "mscale", 1) / everywhere

    def block(layer: int) -> Block:
        return Block(_attention(c, everywhere**2), deepseek_ffn(c, layer), rms(c), rms(c))

    return decoder(c, block, rms(c), Rope(c, c.qk_rope_head_dim, parameters=rope))


def deepseek_names(c: Any) -> Names:
    return with_experts(c, _names(c, interleaved=getattr(c, "rope_interleave", True)))


def with_experts(c: Any, names: Names) -> Names:
    """Add the names of DeepSeek's experts. V3's multi-token head, which is stored as one more layer, is not read."""
    return WeightNames({**names, **DEEPSEEK_NAMES}, unread=(f"model.layers.{c.num_hidden_layers}.*",))


def minicpm3(c: Any) -> Decoder:
    def block(layer: int) -> Block:
        return Block(_attention(c), mlp(c, c.hidden_act, bias=c.mlp_bias), rms(c), rms(c))

    model = decoder(c, block, rms(c), Rope(c, c.qk_rope_head_dim))
    model = replace(model, embedding_scale=c.scale_emb, logit_scale=c.dim_model_base / c.hidden_size)
    return scale_branches(model, c.scale_depth / math.sqrt(c.num_hidden_layers))


def deepseek_moe(c: Any) -> Decoder:
    """The first DeepSeek-MoE, which has Llama's attention."""

    def block(layer: int) -> Block:
        return Block(attention(c, heads(c)), deepseek_ffn(c, layer), rms(c), rms(c))

    return decoder(c, block, rms(c))


CUSTOM_CONFIGS = [
    CustomConfig("deepseek", MOE_DEFAULTS, like="llama"),
    CustomConfig("kimi_k2", like="deepseek_v3", is_alias=True),
]
FAMILIES = {
    "DeepseekV2ForCausalLM": Family("deepseek_v2", deepseek, deepseek_names),
    "DeepseekV3ForCausalLM": Family("deepseek_v3", deepseek, deepseek_names),
    "MiniCPM3ForCausalLM": Family("minicpm3", minicpm3, lambda c: _names(c, interleaved=False)),
    "DeepseekForCausalLM": Family("deepseek", deepseek_moe, llama.NAMES | DEEPSEEK_NAMES),
}
