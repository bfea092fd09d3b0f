"""GPT-2, with learned positions and LayerNorm, and GPT-BigCode (StarCoder), whose heads may share one key."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from radixlm.errors import StartupError
from radixlm.kernels.operands import Heads
from radixlm.layers import (
    MLP,
    Attention,
    Block,
    Decoder,
    LayerNorm,
    NoRope,
    View,
    Vocabulary,
)
from radixlm.layers.weights import Part
from radixlm.models.family import (
    Family,
    Names,
    decoder,
    find_activation,
    require,
    split,
)
from radixlm.models.naming import Naming


def _geometry(c: Any) -> Heads:
    if c.n_embd % c.n_head:
        raise StartupError("n_embd must be a multiple of n_head; fix config.json")
    dim = c.n_embd // c.n_head
    num_kv = 1 if c.model_type == "gpt_bigcode" and c.multi_query else c.n_head
    return Heads(c.n_head, num_kv, dim, dim**-0.5 if c.scale_attn_weights else 1.0)


def gpt2(c: Any) -> Decoder:
    require(c, add_cross_attention=False, scale_attn_by_inverse_layer_idx=False)

    def norm() -> LayerNorm:
        return LayerNorm(c.n_embd, c.layer_norm_epsilon)

    def block(layer: int) -> Block:
        ffn = MLP.of(c.n_embd, c.n_inner or 4 * c.n_embd, find_activation(c.activation_function), bias=True)
        return Block(Attention.of(c.n_embd, _geometry(c), bias=True, out_bias=True), ffn, norm(), norm())

    model = decoder(c, block, norm(), NoRope(c.n_positions))
    return replace(model, positions=Vocabulary(c.n_embd, (c.n_positions,)))


def names(c: Any) -> Names:
    h, transposed, fused = _geometry(c), c.model_type == "gpt2", "h.{}.attn.c_attn"
    qkv = split(fused, c.n_embd, h.num_kv * h.dim, h.num_kv * h.dim, transposed=transposed)
    if c.model_type == "gpt_bigcode" and not c.multi_query:  # each head's query, key and value lie together
        rows = range(3 * c.n_embd)
        qkv = tuple(View(fused, [row for row in rows if row // h.dim % 3 == part], len(rows)) for part in range(3))
    table: dict[str, tuple[Part, ...]] = {
        "embedding": ("wte",),
        "positions": ("wpe",),
        "blocks.{}.mixer_norm": ("h.{}.ln_1",),
        "blocks.{}.mixer.qkv": qkv,
        "blocks.{}.mixer.out": (View("h.{}.attn.c_proj", transposed=transposed),),
        "blocks.{}.ffn_norm": ("h.{}.ln_2",),
        "blocks.{}.ffn.up": (View("h.{}.mlp.c_fc", transposed=transposed),),
        "blocks.{}.ffn.down": (View("h.{}.mlp.c_proj", transposed=transposed),),
        "norm": ("ln_f",),
        "head": ("lm_head",),
    }
    masks = ("*.attn.bias", "*.attn.masked_bias", "transformer.bias")
    return Naming(table, prefixes={"": ("transformer.",)}, unread=masks)


FAMILIES = {"GPT2LMHeadModel": Family("gpt2", gpt2, names), "GPTBigCodeForCausalLM": Family("gpt_bigcode", gpt2, names)}
