"""DBRX: LayerNorm, clipped queries, keys and values, and experts stored as three tall matrices."""

from typing import Any

from radixlm.checkpoint.custom_config import CustomConfig, Fields
from radixlm.errors import StartupError
from radixlm.layers import Attention, Block, Decoder, LayerNorm
from radixlm.layers.moe import Expert, FusedExperts
from radixlm.layers.weights import WeightSource, unfuse
from radixlm.model_loader.weight_names import Names
from radixlm.models.family import Family, decoder, find_activation, head_dim, heads
from radixlm.models.moe_blocks import mixture

RENAMES = {
    "d_model": "hidden_size",
    "n_heads": "num_attention_heads",
    "n_layers": "num_hidden_layers",
    "max_seq_len": "max_position_embeddings",
}


def flatten(fields: Fields) -> Fields:
    attention: Fields = {"kv_n_heads": 1, "clip_qkv": None, "rope_theta": 10000.0} | fields["attn_config"]
    ffn: Fields = {"moe_normalize_expert_weights": 1.0} | fields["ffn_config"]
    activation = (ffn.get("ffn_act_fn") or {}).get("name", "silu")
    return attention | ffn | {"num_key_value_heads": attention["kv_n_heads"], "hidden_act": activation}


def names(c: Any) -> Names:
    block, q, kv = "transformer.blocks.{}", c.hidden_size, c.num_key_value_heads * head_dim(c)
    return {
        "embedding": ("transformer.wte",),
        "blocks.{}.mixer_norm": (f"{block}.norm_attn_norm.norm_1",),
        "blocks.{}.mixer.qkv": unfuse(f"{block}.norm_attn_norm.attn.Wqkv", q, kv, kv),
        "blocks.{}.mixer.out": (f"{block}.norm_attn_norm.attn.out_proj",),
        "blocks.{}.ffn_norm": (f"{block}.norm_attn_norm.norm_2",),
        "blocks.{}.ffn.router": (f"{block}.ffn.router.layer",),
        "blocks.{}.ffn.experts": (f"{block}.ffn.experts.mlp",),
        "norm": ("transformer.norm_f",),
        "head": ("lm_head",),
    }


def read_experts(source: WeightSource, module: str, count: int, hidden: int, inner: int) -> list[Expert]:
    stacks = (source.read(f"{module}.{name}", (count * inner, hidden)).split(inner) for name in ("w1", "v1", "w2"))
    return [Expert(gate, up, down.T) for gate, up, down in zip(*stacks, strict=True)]


def dbrx(c: Any) -> Decoder:
    if c.moe_normalize_expert_weights not in (None, 1):
        raise StartupError("moe_normalize_expert_weights is supported only as 1 or null; use another model")

    def norm() -> LayerNorm:
        return LayerNorm(c.hidden_size, 1e-5, bias=False)

    def block(layer: int) -> Block:
        gate = find_activation(c.hidden_act)
        bank = FusedExperts(c.hidden_size, c.ffn_hidden_size, c.moe_num_experts, gate, read=read_experts)
        ffn = mixture(bank, c.moe_top_k, normalized=bool(c.moe_normalize_expert_weights))
        return Block(Attention.of(c.hidden_size, heads(c, clip=c.clip_qkv)), ffn, norm(), norm())

    return decoder(c, block, norm())


CUSTOM_CONFIGS = [
    CustomConfig("dbrx", {"attn_config": {}, "ffn_config": {}, "tie_word_embeddings": False}, RENAMES, flatten)
]
FAMILIES = {"DbrxForCausalLM": Family("dbrx", dbrx, names)}
