"""Gemma 4: dense, with experts, and the E sizes, which have per-layer embeddings and layers that share a KV cache."""

from dataclasses import replace
from typing import Any

from radixlm.errors import StartupError
from radixlm.kernels.moe import Routing
from radixlm.layers import Attention, Decoder, GatedMLP, RMSNorm
from radixlm.layers.gemma4 import Gemma4Block, Gemma4Router
from radixlm.layers.layer_inputs import LayerInputGate, LayerInputs
from radixlm.layers.moe import FusedExperts, MoE
from radixlm.model_loader.weight_names import Names, WeightNames
from radixlm.models import gemma
from radixlm.models.family import Family, attention, find_activation, heads, layer_window, require, rms

MODULES = {
    "scale": "layer_scalar",
    "moe.router": "router",
    "moe.experts": "experts",
    "moe_norms.0": "post_feedforward_layernorm_1",
    "moe_norms.1": "pre_feedforward_layernorm_2",
    "moe_norms.2": "post_feedforward_layernorm_2",
    "layer_input.gate": "per_layer_input_gate",
    "layer_input.down": "per_layer_projection",
    "layer_input.post_norm": "post_per_layer_input_norm",
}
NAMES = gemma.NAMES | {
    **{f"blocks.{{}}.{path}": (f"model.layers.{{}}.{module}",) for path, module in MODULES.items()},
    "layer_inputs.table": ("model.embed_tokens_per_layer",),
    "layer_inputs.projection": ("model.per_layer_model_projection",),
    "layer_inputs.norm": ("model.per_layer_projection_norm",),
}


def _find_source(c: Any, layer: int) -> int | None:
    """The last `num_kv_shared_layers` read the cache of the last earlier layer of their type."""
    first = c.num_hidden_layers - c.num_kv_shared_layers
    earlier = [index for index in range(first) if c.layer_types[index] == c.layer_types[layer]]
    if not earlier:
        raise StartupError("no layer has keys for the shared layers; lower num_kv_shared_layers in config.json")
    return earlier[-1] if layer >= first else None


def _attention(c: Any, layer: int) -> Attention:
    window, eps = layer_window(c, layer), c.rms_norm_eps
    geometry = replace(heads(c.per_layer_config[layer], window, value_eps=eps, always_causal=not window), scale=1.0)
    mixer = replace(attention(c, geometry, eps), rope="local" if window else "main")
    return mixer if (source := _find_source(c, layer)) is None else mixer.sharing(source)


def gemma4(c: Any) -> Decoder:
    require(c, use_bidirectional_attention="vision")
    if varying := set(c.per_layer_attributes or ()) - {"head_dim", "num_key_value_heads"}:
        raise StartupError(f"Gemma 4 needs one {min(varying)} for all layers; remove it from per_layer_config")
    hidden, eps, width = c.hidden_size, c.rms_norm_eps, getattr(c, "hidden_size_per_layer_input", 0)
    gate = find_activation(c.hidden_activation)

    def block(layer: int) -> Gemma4Block:
        mixer = _attention(c, layer)
        inner = c.intermediate_size * (2 if c.use_double_wide_mlp and mixer.source is not None else 1)
        block = Gemma4Block(mixer, GatedMLP.of(hidden, inner, gate), *(rms(c) for _ in range(4)))
        if getattr(c, "enable_moe_block", False):
            router = Gemma4Router(hidden, Routing(c.num_experts, c.top_k_experts, normalized=True), eps=eps)
            block.moe = MoE(router, FusedExperts(hidden, c.moe_intermediate_size, c.num_experts, gate))
            block.moe_norms = [RMSNorm(hidden, eps) for _ in range(3)]
        block.layer_input = LayerInputGate.of(layer, hidden, width, gate, eps) if width else None
        return block

    dims = {kind: c.per_layer_config[layer].head_dim for layer, kind in enumerate(c.layer_types)}
    model = gemma.with_two_ropes(c, block, rms(c), dims["full_attention"], dims.get("sliding_attention"))
    if width:
        require(c, vocab_size_per_layer_input=c.vocab_size)
        model.layer_inputs = LayerInputs.of(c.vocab_size, hidden, c.num_hidden_layers, width, eps)
    return model


def names(c: Any) -> Names:
    """A layer that shares a cache has only queries. With `attention_k_eq_v`, a global layer's values are its keys."""
    own, unread = {}, []
    for layer in range(c.num_hidden_layers):
        is_shared, stem = _find_source(c, layer) is not None, f"layers.{layer}.self_attn"
        parts = "q" if is_shared else "qkk" if c.attention_k_eq_v and not layer_window(c, layer) else "qkv"
        own[f"blocks.{layer}.mixer.qkv"] = tuple(f"model.{stem}.{part}_proj" for part in parts)
        unread += [f"*.{stem}.[kv]_*"] * is_shared  # which the published checkpoints have all the same
    return WeightNames(NAMES | own, unread=unread)


FAMILIES = {
    "Gemma4ForCausalLM": Family("gemma4_text", gemma4, names, varies_by_layer=True),
    "Gemma4UnifiedForCausalLM": Family("gemma4_unified_text", gemma4, names, varies_by_layer=True),
}
