"""DeepSeek V4: compressed attention, manifold-constrained hyper-connections, and hash routing in the first layers."""

from dataclasses import replace
from typing import Any, get_args

from radixlm.errors import StartupError
from radixlm.kernels.compressed_attention import CompressedHeads
from radixlm.kernels.moe import ClampedGate, Routing, Scoring
from radixlm.kernels.sparse_attention import IndexHeads
from radixlm.layers import Decoder, Linear, Rope, View
from radixlm.layers.compressed_attention import CachedVectors, CompressedAttention, CompressedIndexer, Compressor
from radixlm.layers.mhc import MhcBlock, MhcConnection
from radixlm.layers.moe import FusedExperts, HashTable, MoE, Router, read_per_expert
from radixlm.layers.weights import Part
from radixlm.model_loader.weight_names import Names, WeightNames
from radixlm.models import llama
from radixlm.models.family import Family, decoder, require, rms
from radixlm.models.moe_blocks import DEEPSEEK_NAMES

SPARSE = "compressed_sparse_attention"
SIZES = ["q_lora_rank", "o_lora_rank", "o_groups", "sliding_window", "index_n_heads", "index_head_dim", "index_topk"]
SIZES += ["hc_mult", "hc_sinkhorn_iters", "moe_intermediate_size", "swiglu_limit"]
LAYER, ATTENTION = "model.layers.{}.", "model.layers.{}.self_attn."
# From parts of transformers' names, which adapters and trainers use, to those in the checkpoints.
STORED_NAMES = {
    "model.": "",
    "model.embed_tokens.": "embed.",
    "lm_head.": "head.",
    "model.hc_head.hc_": "hc_head_",
    ".self_attn.": ".attn.",
    ".input_layernorm.": ".attn_norm.",
    ".attn_hc.": ".hc_attn_",
    ".mlp.": ".ffn.",
    ".post_attention_layernorm.": ".ffn_norm.",
    ".ffn_hc.": ".hc_ffn_",
    ".compressor.indexer.scorer.": ".indexer.",
    ".compressor.indexer.q_b_proj": ".indexer.wq_b",
    ".compressor.indexer.": ".indexer.compressor.",
    ".position_bias": ".ape",
    ".sinks": ".attn_sink",
    ".q_a_proj": ".wq_a",
    ".q_a_norm": ".q_norm",
    ".q_b_proj": ".wq_b",
    ".o_a_proj": ".wo_a",
    ".o_b_proj": ".wo_b",
    ".kv_proj": ".wkv",
    ".gate_proj": ".wgate",
    ".kv_norm": ".norm",
    ".e_score_correction_bias": ".bias",
    **{f".shared_experts.{name}_proj": f".shared_experts.w{n}" for n, name in enumerate(("gate", "down", "up"), 1)},
}


def deepseek_v4(c: Any) -> Decoder:
    require(c, hidden_act="silu", num_key_value_heads=1, n_shared_experts=1, norm_topk_prob=True)
    require(c, attention_bias=False, mlp_bias=False, tie_word_embeddings=False)
    if min(*(getattr(c, name) for name in SIZES), *c.compress_rates.values()) <= 0:
        raise StartupError(f"the model's compress_rates, {', '.join(SIZES)} must be positive; fix config.json")
    if c.num_attention_heads % c.o_groups:
        raise StartupError("num_attention_heads must be a multiple of o_groups; fix config.json")
    if c.scoring_func not in get_args(Scoring):
        raise StartupError(f"scoring_func must be one of {', '.join(get_args(Scoring))}; fix config.json")
    main, rope = (Rope(c, c.head_dim, partial=True, parameters=c.rope_parameters[k]) for k in ("main", "compress"))
    if {main.scaling, rope.scaling} & {"dynamic", "longrope"}:
        raise StartupError("this model's RoPE cannot change with the length of a sequence; use yarn")
    if c.index_head_dim < rope.dim or c.index_head_dim % 2 or c.head_dim % 2:
        raise StartupError("head_dim and index_head_dim must be even, and at least qk_rope_head_dim; fix config.json")
    connection = MhcConnection(c.hidden_size, c.hc_mult, c.rms_norm_eps, c.hc_eps, c.hc_sinkhorn_iters)

    def block(layer: int) -> MhcBlock:
        sublayers = _attention(c, c.layer_types[layer], rope.dim), _experts(c, c.mlp_layer_types[layer] == "hash_moe")
        return MhcBlock(
            *sublayers, rms(c), rms(c), mixer_connection=replace(connection), ffn_connection=replace(connection)
        )

    model, streams = decoder(c, block, rms(c), rope), replace(connection, writes=False)
    return replace(model, local_rope=main, streams=streams, has_hash_routing="hash_moe" in c.mlp_layer_types)


def _attention(c: Any, kind: str, rotary_dim: int) -> CompressedAttention:
    ratio = c.compress_rates.get(kind, 1)
    heads = CompressedHeads(c.num_attention_heads, c.o_groups, c.head_dim, c.sliding_window, ratio)
    mixer = CompressedAttention.of(c.hidden_size, heads, c.q_lora_rank, c.o_lora_rank, c.rms_norm_eps)

    def compressor(dim: int, *, is_attended: bool) -> Compressor:
        entries = CachedVectors(dim, None, ratio, is_attended)
        return Compressor.of(c.hidden_size, entries, rotary_dim, c.rms_norm_eps, overlaps=kind == SPARSE)

    if kind != "sliding_attention":
        mixer.compressor = compressor(c.head_dim, is_attended=True)
    if kind == SPARSE:
        index = IndexHeads(c.index_n_heads, c.index_head_dim, c.index_topk, ratio)
        query = Linear(c.q_lora_rank, (index.num_query * index.dim,))
        weights = Linear(c.hidden_size, (index.num_query,))
        mixer.indexer = CompressedIndexer(index, query, weights, compressor(index.dim, is_attended=False))
    return mixer


def _experts(c: Any, is_hashed: bool) -> MoE:
    inner, count, read = c.moe_intermediate_size, c.n_routed_experts, read_per_expert(("w1", "w3", "w2"))
    bank = FusedExperts(c.hidden_size, inner, count, "silu", inner, read, ClampedGate(float(c.swiglu_limit)))
    routing = Routing(count, c.num_experts_per_tok, True, c.scoring_func, c.routed_scaling_factor, num_shared=1)
    router = Router(c.hidden_size, routing, choice_bias=not is_hashed)
    return MoE(router, bank, HashTable(c.vocab_size, routing) if is_hashed else None)


def _name_compressor(path: str, module: str) -> dict[str, tuple[Part, ...]]:
    members = {"projection": ("kv_proj", "gate_proj"), "biases": ("position_bias",), "norm": ("kv_norm",)}
    return {f"{path}.{ours}": tuple(f"{module}.{name}" for name in theirs) for ours, theirs in members.items()}


def deepseek_v4_names(c: Any) -> Names:
    rank, indexer, tensors = c.o_lora_rank, f"{ATTENTION}compressor.indexer", ("fn", "base", "scale")
    modules = {"query_down": "q_a_proj", "latent_norm": "q_a_norm", "query": "q_b_proj", "out": "o_b_proj"}
    modules |= {"key": "kv_proj", "key_norm": "kv_norm", "sinks": "sinks"}
    members: dict[str, tuple[Part, ...]] = {
        **{f"mixer.{ours}": (ATTENTION + theirs,) for ours, theirs in modules.items()},
        **{
            f"mixer.group_outs.{i}": (View(f"{ATTENTION}o_a_proj", range(i * rank, (i + 1) * rank), c.o_groups * rank),)
            for i in range(c.o_groups)
        },
        "mixer.query_norm": (),
        **_name_compressor("mixer.compressor", f"{ATTENTION}compressor"),
        **_name_compressor("mixer.indexer.compressor", indexer),
        "mixer.indexer.query": (f"{indexer}.q_b_proj",),
        "mixer.indexer.weights": (f"{indexer}.scorer.weights_proj",),
        "mixer_connection": tuple(f"{LAYER}attn_hc.{name}" for name in tensors),
        "ffn_connection": tuple(f"{LAYER}ffn_hc.{name}" for name in tensors),
        "ffn.hash_table": (f"{LAYER}mlp.gate.tid2eid",),
    }
    names = llama.NAMES | DEEPSEEK_NAMES | {f"blocks.{{}}.{path}": parts for path, parts in members.items()}
    names["streams"] = tuple(f"model.hc_head.hc_{name}" for name in tensors)
    prefixes = {ours: (theirs,) for ours, theirs in STORED_NAMES.items()}
    return WeightNames(names, prefixes=prefixes, unread=("mtp.*", "model.mtp.*"))


FAMILIES = {"DeepseekV4ForCausalLM": Family("deepseek_v4", deepseek_v4, deepseek_v4_names)}
