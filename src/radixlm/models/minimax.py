"""MiniMax M2: Mixtral with DeepSeek V3's routing, norms over all queries and all keys, and partial RoPE."""

from typing import Any

from radixlm.errors import StartupError
from radixlm.layers import Attention, Block, Decoder, Rope
from radixlm.layers.moe import FusedExperts, read_per_expert
from radixlm.models import mixtral, qwen
from radixlm.models.family import Family, decoder, find_activation, head_dim, heads, require, rms, with_projection_norms
from radixlm.models.moe_blocks import mixture

MOE = "model.layers.{}.block_sparse_moe"
NAMES = qwen.NAMES | mixtral.NAMES | {"blocks.{}.ffn.router": (f"{MOE}.gate", MOE)}


def minimax_m2(c: Any) -> Decoder:
    require(c, use_qk_norm=True, qk_norm_type="per_layer", scoring_func="sigmoid", use_routing_bias=True)
    require(c, shared_intermediate_size=0, sliding_window=None)
    if 0 in (getattr(c, "attn_type_list", None) or ()):
        raise StartupError("MiniMax's lightning attention is not supported; use a model whose attn_type_list is all 1")

    def block(layer: int) -> Block:
        gate, read = find_activation(c.hidden_act), read_per_expert(("w1", "w3", "w2"))
        bank = FusedExperts(c.hidden_size, c.intermediate_size, c.num_local_experts, gate, read=read)
        mixer = with_projection_norms(Attention.of(c.hidden_size, heads(c)), c.rms_norm_eps)
        return Block(mixer, mixture(bank, c.num_experts_per_tok, normalized=True, scoring="sigmoid"), rms(c), rms(c))

    return decoder(c, block, rms(c), Rope(c, head_dim(c), partial=True))


FAMILIES = {"MiniMaxM2ForCausalLM": Family("minimax_m2", minimax_m2, NAMES)}
