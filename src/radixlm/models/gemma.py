"""Gemma 1, 2 and 3: Llama with scaled embeddings, a GELU gate, and norms that multiply by 1 + weight."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from radixlm.errors import StartupError
from radixlm.layers import Block, Decoder, RMSNorm, Rope
from radixlm.models import llama, qwen
from radixlm.models.family import Family, attention, decoder, head_dim, heads, layer_window, mlp, require, rms

NAMES = qwen.NAMES | {
    "blocks.{}.mixer_post_norm": ("model.layers.{}.post_attention_layernorm",),
    "blocks.{}.ffn_norm": ("model.layers.{}.pre_feedforward_layernorm",),
    "blocks.{}.ffn_post_norm": ("model.layers.{}.post_feedforward_layernorm",),
}


def gemma(c: Any) -> Decoder:
    activation = "gelu_pytorch_tanh" if c.hidden_act == "gelu" else c.hidden_act  # what the published configs mean

    def block(layer: int) -> Block:
        return Block(attention(c, heads(c)), mlp(c, activation), rms(c, offset=1.0), rms(c, offset=1.0))

    return replace(decoder(c, block, rms(c, offset=1.0)), embedding_scale=c.hidden_size**0.5)


def gemma2(c: Any) -> Decoder:
    """Norms on both sides of each branch, capped logits, and a sliding window on alternate layers."""

    def block(layer: int) -> Block:
        geometry = replace(
            heads(c, layer_window(c, layer)), scale=c.query_pre_attn_scalar**-0.5, logit_cap=c.attn_logit_softcapping
        )
        mixer = attention(c, geometry)
        return Block(mixer, mlp(c, c.hidden_activation), *(rms(c, offset=1.0) for _ in range(4)))

    model = decoder(c, block, rms(c, offset=1.0))
    return replace(model, embedding_scale=c.hidden_size**0.5, logit_cap=c.final_logit_softcapping)


def gemma3(c: Any) -> Decoder:
    """Gemma 2 with normalised queries and keys, and a separate RoPE for the windowed layers."""
    require(c, attn_logit_softcapping=None)

    def block(layer: int) -> Block:
        geometry = replace(heads(c, layer_window(c, layer)), scale=c.query_pre_attn_scalar**-0.5)
        mixer = attention(c, geometry)
        mixer.query_norm, mixer.key_norm = (RMSNorm(geometry.dim, c.rms_norm_eps, offset=1.0) for _ in "qk")
        mixer.rope = "local" if geometry.window else "main"
        return Block(mixer, mlp(c, c.hidden_activation), *(rms(c, offset=1.0) for _ in range(4)))

    return with_two_ropes(c, block, rms(c, offset=1.0), head_dim(c), head_dim(c))


def with_two_ropes(c: Any, block: Callable[[int], Block], norm: RMSNorm, dim: int, local_dim: int | None) -> Decoder:
    """The decoder of Gemma 3 and 4. The sizes are those of a head in the global layers and in the windowed ones."""
    main = Rope(c, dim, parameters=c.rope_parameters["full_attention"])
    local = Rope(c, local_dim, parameters=c.rope_parameters["sliding_attention"]) if local_dim else None
    if local and local.scaling in ("dynamic", "longrope"):
        raise StartupError(f"the RoPE scaling {local.scaling!r} is not supported on windowed layers; use another")
    model = decoder(c, block, norm, main)
    return replace(model, local_rope=local, embedding_scale=c.hidden_size**0.5, logit_cap=c.final_logit_softcapping)


FAMILIES = {
    "GemmaForCausalLM": Family("gemma", gemma, llama.NAMES),
    "Gemma2ForCausalLM": Family("gemma2", gemma2, NAMES),
    "Gemma3ForCausalLM": Family("gemma3_text", gemma3, NAMES),
}
