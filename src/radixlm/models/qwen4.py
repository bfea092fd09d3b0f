"""The text model of Qwen4: Qwen3.5 with hyper-connections, sparse attention and hashed n-gram embeddings."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from typing import Any

from radixlm.errors import StartupError
from radixlm.kernels.ngram_embedding import CHANNEL_MULTIPLE, NGramHashes
from radixlm.kernels.sparse_attention import IndexHeads
from radixlm.layers import Decoder, Linear, Rope
from radixlm.layers.block_sparse_attention import BlockIndexer, BlockSparseAttention
from radixlm.layers.gated_delta_net import GatedAttention, GatedDeltaNet
from radixlm.layers.hyper_connections import HyperConnection, StreamNorm
from radixlm.layers.ngram_embedding import DilatedConvolution, NGramEmbedding, NGramGate, NGramTable
from radixlm.layers.norms import IdentityNorm
from radixlm.layers.qwen4 import Qwen4Block
from radixlm.layers.weights import Part, unfuse
from radixlm.model_loader.weight_names import Names, WeightNames
from radixlm.models import qwen3_next
from radixlm.models.family import Family, decoder, head_dim, mlp, require
from radixlm.models.moe_blocks import qwen_ffn

LAYER = "model.layers.{}"
GOLDEN_GAMMA = 0x9E3779B97F4A7C15  # SplitMix64's increment
SEED_STEP = 10007  # from one layer with n-grams to the next


def qwen4(c: Any) -> Decoder:
    require(c, hidden_act="silu", attn_output_gate=True)
    rope, hashes = Rope(c, head_dim(c), partial=True), _choose_hashes(c)

    def connection(*, writes: bool = True) -> HyperConnection:
        return HyperConnection.of(c.hidden_size, c.hc_count, c.hc_lowrank, c.rms_norm_eps, writes=writes)

    def block(layer: int) -> Qwen4Block:
        ffn = qwen_ffn(c, layer) if hasattr(c, "num_experts") else mlp(c, c.hidden_act)
        ngrams = _ngram_layers(c, hashes[layer]) if layer in hashes else (None, None)
        return Qwen4Block(_mixer(c, layer, rope), ffn, connection(), connection(), *ngrams)

    model = decoder(c, block, IdentityNorm(c.hidden_size), rope)
    return replace(model, streams=connection(writes=False), has_ngrams=bool(hashes))


def _mixer(c: Any, layer: int, rope: Rope) -> GatedAttention | GatedDeltaNet:
    if c.layer_types[layer] == "linear_attention":
        heads = replace(qwen3_next.delta_heads(c), gate=c.output_gate_type or "silu")
        return GatedDeltaNet.of(c.hidden_size, heads, c.rms_norm_eps)
    dense, indexer = qwen3_next.gated_attention(c), BlockIndexer.of(c.hidden_size, _index(c), rope.dim, c.rms_norm_eps)
    return replace(dense, attention=BlockSparseAttention(**vars(dense.attention), indexer=indexer))


def _index(c: Any) -> IndexHeads:
    if c.indexer_n_heads is None:
        raise StartupError("the model's config lacks indexer_n_heads; fix config.json or its overrides")
    block = c.indexer_compress_ratio
    return IndexHeads(c.indexer_n_heads, c.indexer_head_dim, c.indexer_budget // block, block)


def _ngram_layers(c: Any, hashes: NGramHashes) -> tuple[NGramEmbedding, NGramGate]:
    width, unit = c.hc_count * c.hidden_size, c.make_ngram_vocab_size_divisible_by
    if width % CHANNEL_MULTIPLE:
        raise StartupError(f"hc_count * hidden_size must be a multiple of {CHANNEL_MULTIPLE}; use another model")
    num_rows = math.ceil(sum(hashes.sizes) / unit) * unit
    table = NGramTable(hashes, c.ple_embed_dim // len(hashes.sizes), num_rows, c.split_ngram_parts)
    key, query, output = (StreamNorm(c.hidden_size, c.rms_norm_eps, c.hc_count) for _ in range(3))
    gate = NGramGate(key, query, output, DilatedConvolution(width, c.ple_conv_kernel_size, c.ngram_size))
    return NGramEmbedding(table, Linear(c.ple_embed_dim, (width, c.hidden_size))), gate


def _choose_hashes(c: Any) -> dict[int, NGramHashes]:
    """By the layers that have n-gram embeddings. The heads of all of them take the primes in turn as their sizes."""
    if not (numbers := getattr(c, "ple_layer_ids", None)):
        return {}
    for name in ("ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "split_ngram_parts"):
        if getattr(c, name) < 1:
            raise StartupError(f"the model's {name} must be positive; fix config.json or its overrides")
    candidates = count(max(c.ngram_vocab_size_base, 2))
    primes = (n for n in candidates if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
    lengths = tuple(length for length in range(2, c.ngram_size + 1) for _ in range(c.heads_per_ngram))
    separator = c.eos_token_id[0] if isinstance(c.eos_token_id, list) else c.eos_token_id
    if not 0 <= separator < c.vocab_size:
        raise StartupError("n-gram embeddings need an eos_token_id in the vocabulary; fix config.json or its overrides")
    bound = (2**63 - 1) // c.vocab_size // 2  # so that a multiplier times a token fits in 63 bits
    hashes = {}
    for index, number in enumerate(numbers):
        odd = tuple(bits % bound * 2 + 1 for bits in islice(_split_mix(c.seed + index * SEED_STEP), c.ngram_size))
        hashes[number - 1] = NGramHashes(odd, lengths, tuple(islice(primes, len(lengths))), separator)
    return hashes


def _split_mix(seed: int) -> Iterator[int]:
    """The outputs of the generator SplitMix64, from its second on."""
    for state in count(seed + 2 * GOLDEN_GAMMA, GOLDEN_GAMMA):
        bits = state % 2**64
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            bits = (bits ^ bits >> shift) * factor % 2**64
        yield bits


def name_connection(path: str, module: str) -> dict[str, tuple[Part, ...]]:
    members = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
    members |= {"write_gates": "block_inject_weight"}
    return {f"{path}.{ours}": (f"{module}.{theirs}",) for ours, theirs in members.items()}


def qwen4_names(c: Any) -> Names:
    index, indexer, ple = _index(c), f"{LAYER}.self_attn.indexer", f"{LAYER}.ple"
    query, key = unfuse(f"{indexer}.index_qk_proj", index.num_query * index.dim, index.dim)
    members: dict[str, tuple[Part, ...]] = {
        "mixer.attention.indexer.query": (query,),
        "mixer.attention.indexer.key": (key,),
        "mixer.attention.indexer.query_norm": (f"{indexer}.q_layernorm",),
        "mixer.attention.indexer.key_norm": (f"{indexer}.k_layernorm",),
        "ngram_embedding.table": (f"{ple}.ple_embedding.ngram_embedding",),
        "ngram_embedding.projection": (f"{ple}.key_proj", f"{ple}.value_proj"),
        **{f"ngram_gate.{part}_norm": (f"{ple}.norm_{part}",) for part in ("key", "query", "conv")},
        "ngram_gate.conv": (f"{ple}.conv1d",),
        **name_connection("mixer_connection", f"{LAYER}.attn_hyper_connection"),
        **name_connection("ffn_connection", f"{LAYER}.mlp_hyper_connection"),
    }
    derived = {}
    for layer, hashes in _choose_hashes(c).items():
        module = f"*layers.{layer}.ple.ple_embedding"
        derived[f"{module}.layer_multipliers"] = hashes.multipliers
        derived[f"{module}.ngram_heads_vocab_sizes"] = hashes.sizes
        derived[f"{module}.ngram_heads_offsets"] = hashes.first_rows[:-1]
    names = WeightNames(qwen3_next.qwen3_5_names(c), derived=derived)
    names |= {f"blocks.{{}}.{path}": parts for path, parts in members.items()}
    names |= name_connection("streams", "model.hyper_connection_mixer") | {"norm": ()}
    return names


FAMILIES = {
    "Qwen4ForCausalLM": Family("qwen4_text", qwen4, qwen4_names),
    "Qwen4MoeForCausalLM": Family("qwen4_moe_text", qwen4, qwen4_names),
    "Qwen4ExpForCausalLM": Family("qwen4_exp_text", qwen4, qwen4_names),
}
