"""Builds the mixture-of-experts layers that several families share, Qwen's and DeepSeek's, with their weight names."""

from typing import Any

from radixlm.errors import StartupError
from radixlm.kernels.moe import Routing
from radixlm.layers.blocks import FeedForward
from radixlm.layers.moe import FusedExperts, MoE, Router
from radixlm.layers.weights import Part
from radixlm.models.family import find_activation, mlp

QWEN_NAMES: dict[str, tuple[Part, ...]] = {
    "blocks.{}.ffn.router": ("model.layers.{}.mlp.gate", "model.layers.{}.mlp.shared_expert_gate"),
    "blocks.{}.ffn.experts": ("model.layers.{}.mlp.experts", "model.layers.{}.mlp.shared_expert"),
}
DEEPSEEK_NAMES: dict[str, tuple[Part, ...]] = {
    "blocks.{}.ffn.router": ("model.layers.{}.mlp.gate",),
    "blocks.{}.ffn.experts": ("model.layers.{}.mlp.experts", "model.layers.{}.mlp.shared_experts"),
}
# The model types with DeepSeek V3's routing. Their checkpoints may have its multi-token head too.
V3_TYPES = ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa")


def mixture(bank: FusedExperts, top_k: int, *, normalized: bool, bias: bool = False, **routing: Any) -> MoE:
    rules = Routing(bank.num_routed, top_k, normalized, num_shared=bank.num_shared, **routing)
    return MoE(Router(bank.hidden, rules, bias, choice_bias=rules.scoring == "sigmoid"), bank)


def qwen_ffn(c: Any, layer: int) -> FeedForward:
    """Some layers may be dense. The shared expert, if there is one, has a gate."""
    step = getattr(c, "decoder_sparse_step", 1)
    if not c.num_experts or (layer + 1) % step or layer in (getattr(c, "mlp_only_layers", None) or ()):
        return mlp(c, c.hidden_act)
    shared = getattr(c, "shared_expert_intermediate_size", 0)
    bank = FusedExperts(c.hidden_size, c.moe_intermediate_size, c.num_experts, find_activation(c.hidden_act), shared)
    normalized = getattr(c, "norm_topk_prob", True)
    return mixture(bank, c.num_experts_per_tok, normalized=normalized, gates_shared=bool(shared))


def deepseek_ffn(c: Any, layer: int) -> FeedForward:
    """The first layers are dense. V3 scores with a sigmoid, and picks with a bias."""
    kinds = getattr(c, "mlp_layer_types", None)  # it has no entry for a multi-token head
    is_dense = kinds[layer : layer + 1] == ["dense"] if kinds else layer < c.first_k_dense_replace
    if not c.n_routed_experts or is_dense or layer % (getattr(c, "moe_layer_freq", None) or 1):
        return mlp(c, c.hidden_act)
    is_v3 = c.model_type in V3_TYPES
    method = getattr(c, "topk_method", None) or ("noaux_tc" if is_v3 else "greedy")
    scoring = getattr(c, "scoring_func", None) or ("sigmoid" if is_v3 else "softmax")
    if (method, scoring) not in (("greedy", "softmax"), ("group_limited_greedy", "softmax"), ("noaux_tc", "sigmoid")):
        raise StartupError(f"topk_method {method!r} with scoring_func {scoring!r} is not supported; fix config.json")

    inner, top_k = c.moe_intermediate_size, c.num_experts_per_tok
    shared = inner * (c.n_shared_experts or 0)
    bank = FusedExperts(c.hidden_size, inner, c.n_routed_experts, find_activation(c.hidden_act), shared)
    groups = {} if method == "greedy" else {"num_groups": c.n_group, "top_groups": c.topk_group}
    normalized = bool(c.norm_topk_prob) and top_k > 1
    # The published V2 either normalises or scales, and V3 does both.
    scale = 1.0 if normalized and not is_v3 else getattr(c, "routed_scaling_factor", 1.0)
    return mixture(bank, top_k, normalized=normalized, scoring=scoring, scale=scale, **groups)
