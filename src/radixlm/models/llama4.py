"""Llama 4. Most layers have RoPE and attend within a chunk; the rest see everything, at a rising temperature."""

from typing import Any

from radixlm.errors import StartupError
from radixlm.kernels.moe import Routing
from radixlm.kernels.operands import Temperature
from radixlm.layers import Block, Decoder, GatedMLP, Rope
from radixlm.layers.blocks import FeedForward
from radixlm.layers.moe import FusedExperts, MoE, Router
from radixlm.models import llama
from radixlm.models.family import Family, attention, decoder, find_activation, head_dim, heads, rms

FFN = "model.layers.{}.feed_forward."
NAMES = llama.NAMES | {
    "blocks.{}.mixer.query_norm": (),
    "blocks.{}.mixer.key_norm": (),
    "blocks.{}.ffn.gate_up": (FFN + "gate_proj", FFN + "up_proj"),
    "blocks.{}.ffn.down": (FFN + "down_proj",),
    "blocks.{}.ffn.router": (FFN + "router",),
    "blocks.{}.ffn.experts": (FFN + "experts", FFN + "shared_expert"),
}


def _feed_forward(c: Any, layer: int) -> FeedForward:
    gate, count = find_activation(c.hidden_act), c.num_local_experts
    if layer not in c.moe_layers:
        return GatedMLP.of(c.hidden_size, c.intermediate_size_mlp, gate)
    routing = Routing(count, c.num_experts_per_tok, False, "sigmoid", num_shared=1, scales_inputs=True)
    bank = FusedExperts(c.hidden_size, c.intermediate_size, count, gate, shared_inner=c.intermediate_size)
    return MoE(Router(c.hidden_size, routing), bank)


def llama4(c: Any) -> Decoder:
    def block(layer: int) -> Block:
        has_rope = bool(c.no_rope_layers[layer])  # despite its name
        chunk = c.attention_chunk_size if c.layer_types[layer] == "chunked_attention" else None
        tuning = Temperature(c.attn_scale, c.floor_scale, 1) if c.attn_temperature_tuning and not has_rope else None
        geometry = heads(c, chunk, chunked=bool(chunk), interleaved=True, temperature=tuning)
        # The model normalises after RoPE, and the kernels before. That is the same if RoPE keeps a vector's length.
        mixer = attention(c, geometry, c.rms_norm_eps if c.use_qk_norm and has_rope else None)
        mixer.rope = "main" if has_rope else None
        return Block(mixer, _feed_forward(c, layer), rms(c), rms(c))

    rope = Rope(c, head_dim(c))
    if c.use_qk_norm and rope.scaling in ("yarn", "longrope"):
        raise StartupError(f"the RoPE scaling {rope.scaling!r} is not supported with use_qk_norm; use another")
    return decoder(c, block, rms(c), rope)


FAMILIES = {"Llama4ForCausalLM": Family("llama4_text", llama4, NAMES)}
