"""Llama; Mistral, which is Llama behind a sliding window; and Ministral 3, which adds an attention temperature."""

from typing import Any

from radixlm.kernels.operands import Temperature
from radixlm.layers import Attention, Block, Decoder
from radixlm.layers.weights import Part
from radixlm.models.family import Family, attention, decoder, heads, mlp, rms

NAMES: dict[str, tuple[Part, ...]] = {
    "embedding": ("model.embed_tokens",),
    "blocks.{}.mixer_norm": ("model.layers.{}.input_layernorm",),
    "blocks.{}.mixer.qkv": tuple(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
    "blocks.{}.mixer.out": ("model.layers.{}.self_attn.o_proj",),
    "blocks.{}.ffn_norm": ("model.layers.{}.post_attention_layernorm",),
    "blocks.{}.ffn.gate_up": ("model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"),
    "blocks.{}.ffn.down": ("model.layers.{}.mlp.down_proj",),
    "norm": ("model.norm",),
    "head": ("lm_head",),
}


def llama(c: Any) -> Decoder:
    def block(layer: int) -> Block:
        return Block(attention(c, heads(c)), mlp(c, c.hidden_act, bias=c.mlp_bias), rms(c), rms(c))

    return decoder(c, block, rms(c))


def mistral(c: Any, temperature: Temperature | None = None) -> Decoder:
    kinds = getattr(c, "layer_types", None)  # Ministral has the window on some layers only

    def block(layer: int) -> Block:
        window = None if kinds and kinds[layer] == "full_attention" else c.sliding_window
        mixer = Attention.of(c.hidden_size, heads(c, window, temperature=temperature))
        return Block(mixer, mlp(c, c.hidden_act), rms(c), rms(c))

    return decoder(c, block, rms(c))


def ministral3(c: Any) -> Decoder:
    gain = c.rope_parameters.get("llama_4_scaling_beta")
    period = c.rope_parameters.get("original_max_position_embeddings", c.max_position_embeddings)
    return mistral(c, Temperature(gain, period) if gain else None)


FAMILIES = {
    "LlamaForCausalLM": Family("llama", llama, NAMES),
    "MistralForCausalLM": Family("mistral", mistral, NAMES),
    "Ministral3ForCausalLM": Family("ministral3", ministral3, NAMES),
}
