"""ChatGLM2, ChatGLM3, and GLM-4 as first published: fused matrices, and RoPE over pairs in half of each head."""

from typing import Any

from radixlm.checkpoint import read_code
from radixlm.checkpoint.custom_config import CustomConfig, Fields
from radixlm.errors import StartupError
from radixlm.layers import Attention, Block, Decoder, Rope
from radixlm.layers.weights import unfuse
from radixlm.model_loader.weight_names import Names
from radixlm.models.family import Family, decoder, heads, mlp, require, rms

LAYER = "transformer.encoder.layers.{}."
DEFAULTS = {
    "kv_channels": 128,
    "layernorm_epsilon": 1e-5,
    "seq_length": 2048,
    "rope_ratio": 1,
    "add_bias_linear": False,
    "add_qkv_bias": False,
    "multi_query_attention": False,
    "multi_query_group_num": 1,
}
RENAMES = {
    "num_layers": "num_hidden_layers",
    "ffn_hidden_size": "intermediate_size",
    "kv_channels": "head_dim",
    "layernorm_epsilon": "rms_norm_eps",
    "seq_length": "max_position_embeddings",
}
# ChatGLM3 also ends a turn with <|user|> or <|observation|>, which only its code says. ChatGLM2 has no such tokens.
CHATGLM3_VOCAB_SIZE, CHATGLM3_STOPS = 65024, [2, 64795, 64797]


def derive(fields: Fields) -> Fields:
    if "position_encoding_2d" in fields:
        raise StartupError("the first ChatGLM, with positions in two dimensions, is not supported; use a later one")
    size, stops = fields["padded_vocab_size"], fields.get("eos_token_id")
    return {
        "vocab_size": size,
        "eos_token_id": CHATGLM3_STOPS if (size, stops) == (CHATGLM3_VOCAB_SIZE, 2) else stops,
        "num_key_value_heads": fields["multi_query_group_num"] if fields["multi_query_attention"] else None,
        "tie_word_embeddings": False,
        "overflows_float16": size > CHATGLM3_VOCAB_SIZE,  # GLM-4; the earlier ones were trained in float16
    }


def chatglm(c: Any) -> Decoder:
    require(c, rmsnorm=True, post_layer_norm=True, apply_residual_connection_post_layernorm=False)
    require(c, quantization_bit=0, pre_seq_len=None, vision_config=None)
    bias, rope = c.add_bias_linear, dict(c.rope_parameters)
    # ChatGLM2-32K divides the positions by `rope_ratio`, and later models multiply the base. Only the code tells.
    if c.rope_ratio != 1 and "/ self.rope_ratio" in read_code(c, "modeling_chatglm.py"):
        rope |= {"rope_type": "linear", "factor": float(c.rope_ratio)}
    else:
        rope["rope_theta"] *= c.rope_ratio

    def block(layer: int) -> Block:
        mixer = Attention.of(c.hidden_size, heads(c, interleaved=True), bias=bias or c.add_qkv_bias, out_bias=bias)
        return Block(mixer, mlp(c, "silu", bias=bias), rms(c), rms(c))

    return decoder(c, block, rms(c), Rope(c, c.head_dim // 2, parameters=rope))


def names(c: Any) -> Names:
    q, kv = c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim
    num_groups = 1 if c.multi_query_attention else c.num_attention_heads
    return {
        "embedding": ("transformer.embedding.word_embeddings",),
        "blocks.{}.mixer_norm": (LAYER + "input_layernorm",),
        "blocks.{}.mixer.qkv": unfuse(LAYER + "self_attention.query_key_value", q, kv, kv, num_groups=num_groups),
        "blocks.{}.mixer.out": (LAYER + "self_attention.dense",),
        "blocks.{}.ffn_norm": (LAYER + "post_attention_layernorm",),
        "blocks.{}.ffn.gate_up": unfuse(LAYER + "mlp.dense_h_to_4h", c.intermediate_size, c.intermediate_size),
        "blocks.{}.ffn.down": (LAYER + "mlp.dense_4h_to_h",),
        "norm": ("transformer.encoder.final_layernorm",),
        "head": ("transformer.output_layer",),
    }


CUSTOM_CONFIGS = [CustomConfig("chatglm", DEFAULTS, RENAMES, derive, like="llama")]
FAMILIES = dict.fromkeys(("ChatGLMModel", "ChatGLMForConditionalGeneration"), Family("chatglm", chatglm, names))
