"""StableLM: LayerNorm and RoPE over a part of each head. The 12B has parallel branches and a norm for each head."""

from typing import Any

from radixlm.layers import Attention, Block, Decoder, LayerNorm, ParallelBlock, Rope
from radixlm.layers.weights import Part
from radixlm.model_loader.weight_names import Names
from radixlm.models import llama
from radixlm.models.family import Family, decoder, head_dim, heads, mlp, with_head_norms


def stablelm(c: Any) -> Decoder:
    def norm() -> LayerNorm:
        return LayerNorm(c.hidden_size, c.layer_norm_eps)

    def block(layer: int) -> Block | ParallelBlock:
        mixer, ffn = Attention.of(c.hidden_size, heads(c), bias=c.use_qkv_bias), mlp(c, c.hidden_act)
        if c.qk_layernorm:
            mixer = with_head_norms(mixer, c.layer_norm_eps)
        return ParallelBlock(mixer, ffn, norm()) if c.use_parallel_residual else Block(mixer, ffn, norm(), norm())

    return decoder(c, block, norm(), Rope(c, head_dim(c), partial=True))


def names(c: Any) -> Names:
    def norms(kind: str, count: int) -> tuple[Part, ...]:
        return tuple(f"model.layers.{{}}.self_attn.{kind}_layernorm.norms.{head}" for head in range(count))

    return llama.NAMES | {
        "blocks.{}.mixer.query_norm": norms("q", c.num_attention_heads),
        "blocks.{}.mixer.key_norm": norms("k", c.num_key_value_heads),
    }


FAMILIES = {"StableLmForCausalLM": Family("stablelm", stablelm, names)}
