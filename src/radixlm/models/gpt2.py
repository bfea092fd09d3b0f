"""GPT-2, with learned positions and LayerNorm, and GPT-BigCode (StarCoder), whose heads may share one key."""

from dataclasses import replace
from typing import Any

from radixlm.errors import StartupError
from radixlm.kernels.operands import Heads
from radixlm.layers import MLP, Attention, Block, Decoder, LayerNorm, NoRope, View, VocabEmbedding
from radixlm.layers.weights import Part, unfuse
from radixlm.model_loader.weight_names import Names, WeightNames
from radixlm.models.family import Family, decoder, find_activation, require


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
    return replace(model, positions=VocabEmbedding(c.n_embd, (c.n_positions,)))


def names(c: Any) -> Names:
    h, transposed = _geometry(c), c.model_type == "gpt2"
    num_groups = 1 if transposed else h.num_kv  # GPT-BigCode keeps each key and value behind their queries
    qkv = unfuse("h.{}.attn.c_attn", c.n_embd, h.num_kv * h.dim, h.num_kv * h.dim, num_groups=num_groups)
    table: dict[str, tuple[Part, ...]] = {
        "embedding": ("wte",),
        "positions": ("wpe",),
        "blocks.{}.mixer_norm": ("h.{}.ln_1",),
        "blocks.{}.mixer.qkv": tuple(replace(view, transposed=transposed) for view in qkv),
        "blocks.{}.mixer.out": (View("h.{}.attn.c_proj", transposed=transposed),),
        "blocks.{}.ffn_norm": ("h.{}.ln_2",),
        "blocks.{}.ffn.up": (View("h.{}.mlp.c_fc", transposed=transposed),),
        "blocks.{}.ffn.down": (View("h.{}.mlp.c_proj", transposed=transposed),),
        "norm": ("ln_f",),
        "head": ("lm_head",),
    }
    return WeightNames(table, prefixes={"": ("transformer.",)}, unread=("transformer.bias",))  # a causal mask


FAMILIES = {"GPT2LMHeadModel": Family("gpt2", gpt2, names), "GPTBigCodeForCausalLM": Family("gpt_bigcode", gpt2, names)}
