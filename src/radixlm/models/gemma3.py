"""Gemma 3's language model: Gemma 2 with normalised queries and keys, and a RoPE of their own for windowed layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from radixlm.errors import StartupError
from radixlm.layers import Attention, Block, Decoder, RMSNorm, Rope
from radixlm.models import gemma2, qwen
from radixlm.models.family import Family, decoder, head_dim, heads, layer_window, mlp, require, rms

NAMES = qwen.NAMES | gemma2.NAMES


def gemma3(c: Any) -> Decoder:
    require(c, attn_logit_softcapping=None)

    def block(layer: int) -> Block:
        geometry = replace(heads(c, layer_window(c, layer)), scale=c.query_pre_attn_scalar**-0.5)
        mixer = Attention.of(c.hidden_size, geometry, bias=c.attention_bias, out_bias=c.attention_bias)
        mixer.query_norm, mixer.key_norm = (RMSNorm(geometry.dim, c.rms_norm_eps, offset=1.0) for _ in "qk")
        mixer.rope = "local" if geometry.window else "main"
        return Block(mixer, mlp(c, c.hidden_activation), *(rms(c, offset=1.0) for _ in range(4)))

    main, local = (Rope(c, head_dim(c), parameters=c.rope_parameters[f"{k}_attention"]) for k in ("full", "sliding"))
    if local.scaling in ("dynamic", "longrope"):
        raise StartupError(f"the RoPE scaling {local.scaling!r} is not supported on windowed layers; use another")
    model = decoder(c, block, rms(c, offset=1.0), main)
    return replace(model, local_rope=local, embedding_scale=c.hidden_size**0.5, logit_cap=c.final_logit_softcapping)


FAMILIES = {"Gemma3ForCausalLM": Family("gemma3_text", gemma3, NAMES)}
