"""Qwen3-Next and the text model of Qwen3.5: Gated DeltaNet in most layers, and gated attention in the others."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from radixlm.errors import StartupError
from radixlm.kernels.gated_delta import PANEL, DeltaHeads
from radixlm.layers import Block, Decoder, Linear, RMSNorm, Rope, VocabEmbedding
from radixlm.layers.blocks import FeedForward, Mixer
from radixlm.layers.gated_delta_net import GatedAttention, GatedDeltaNet
from radixlm.layers.weights import Part, unfuse
from radixlm.model_loader.weight_names import Names, WeightNames
from radixlm.models import llama
from radixlm.models.family import Family, attention, decoder, head_dim, heads, mlp, require, rms
from radixlm.models.moe_blocks import QWEN_NAMES, qwen_ffn

ATTENTION, DELTA = "model.layers.{}.self_attn", "model.layers.{}.linear_attn"


def delta_heads(c: Any) -> DeltaHeads:
    counts = c.linear_num_key_heads, c.linear_num_value_heads
    dims = c.linear_key_head_dim, c.linear_value_head_dim
    if counts[1] % counts[0]:
        raise StartupError("linear_num_value_heads must be a multiple of linear_num_key_heads; fix config.json")
    if any(dim % PANEL for dim in dims):
        raise StartupError(f"linear attention's head sizes must be multiples of {PANEL}; use another model")
    return DeltaHeads(*counts, *dims, c.linear_conv_kernel_dim)


def _mixer(c: Any, layer: int) -> Mixer:
    if c.layer_types[layer] == "linear_attention":
        return GatedDeltaNet.of(c.hidden_size, delta_heads(c), c.rms_norm_eps)
    return gated_attention(c)


def gated_attention(c: Any) -> GatedAttention:
    full = attention(c, heads(c))
    full.query_norm, full.key_norm = (RMSNorm(head_dim(c), c.rms_norm_eps, 1.0) for _ in "qk")
    return GatedAttention(full, Linear(c.hidden_size, (full.out.num_inputs,), c.attention_bias))


def _hybrid(whole: Any, ffn: Callable[[Any, int], FeedForward]) -> Decoder:
    c = whole.get_text_config()
    require(c, hidden_act="silu", attn_output_gate=True)

    def block(layer: int) -> Block:
        return Block(_mixer(c, layer), ffn(c, layer), rms(c, 1.0), rms(c, 1.0))

    head = None if whole.tie_word_embeddings else VocabEmbedding(c.hidden_size, (c.vocab_size,))
    return replace(decoder(c, block, rms(c, 1.0), Rope(c, head_dim(c), partial=True)), head=head)


def _names(c: Any, delta_inputs: Sequence[Part]) -> WeightNames:
    width = c.num_attention_heads * head_dim(c)
    queries, gates = unfuse(f"{ATTENTION}.q_proj", width, width, num_groups=c.num_attention_heads)
    names = (
        llama.NAMES
        | QWEN_NAMES
        | {
            "blocks.{}.mixer.attention.qkv": (queries, f"{ATTENTION}.k_proj", f"{ATTENTION}.v_proj"),
            "blocks.{}.mixer.attention.query_norm": (f"{ATTENTION}.q_norm",),
            "blocks.{}.mixer.attention.key_norm": (f"{ATTENTION}.k_norm",),
            "blocks.{}.mixer.attention.out": (f"{ATTENTION}.o_proj",),
            "blocks.{}.mixer.gate": (gates,),
            "blocks.{}.mixer.inputs": tuple(delta_inputs),
            "blocks.{}.mixer.rule": (DELTA,),
            "blocks.{}.mixer.out": (f"{DELTA}.out_proj",),
        }
    )
    return WeightNames(names, prefixes={"model.": ("model.language_model.",)}, unread=("mtp.*", "model.visual.*"))


def qwen3_5_names(c: Any) -> Names:
    text = c.get_text_config()
    qkv = unfuse(f"{DELTA}.in_proj_qkv", *delta_heads(text).input_sizes[:3])
    return _names(text, [*qkv, *(f"{DELTA}.in_proj_{part}" for part in "zba")])


def qwen3_next_names(c: Any) -> Names:
    """Its inputs are fused by key head."""
    sizes, count = delta_heads(c).input_sizes, c.linear_num_key_heads
    qkvz = unfuse(f"{DELTA}.in_proj_qkvz", *sizes[:4], num_groups=count)
    return _names(c, [*qkvz, *unfuse(f"{DELTA}.in_proj_ba", *sizes[4:], num_groups=count)])


def dense(c: Any) -> Decoder:
    return _hybrid(c, lambda text, layer: mlp(text, text.hidden_act))


def sparse(c: Any) -> Decoder:
    return _hybrid(c, qwen_ffn)


FAMILIES = {
    "Qwen3NextForCausalLM": Family("qwen3_next", sparse, qwen3_next_names),
    "Qwen3_5ForCausalLM": Family("qwen3_5_text", dense, qwen3_5_names),
    "Qwen3_5MoeForCausalLM": Family("qwen3_5_moe_text", sparse, qwen3_5_names),
}
