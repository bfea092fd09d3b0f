"""Tensor parallelism: replaces attention, MLPs and experts by one rank's shards, each followed by an all-reduce.

The first matrices are column-parallel: they keep some of their outputs, in whole heads or inner features. The last is
row-parallel and keeps those inputs, so the ranks' results add up to the whole. Sharding comes before loading.
Layers keep their places, so their checkpoint names still find them.
"""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from radixlm.distributed.collectives import AllReduced, WideNorm, WideNormAttention, WideNormMamba
from radixlm.distributed.dp_attention import DataParallelMixer
from radixlm.distributed.partition import Partition, shift, spread
from radixlm.distributed.process_group import Communicator
from radixlm.distributed.sharded_layers import (
    ShardedDeltaRule,
    ShardedExperts,
    ShardedKVUpProjection,
    ShardedLinear,
    ShardedNorm,
    ShardedSinks,
)
from radixlm.errors import StartupError
from radixlm.layers import MLP, Attention, GatedMLP, GroupNorm
from radixlm.layers.compressed_attention import CompressedAttention
from radixlm.layers.gated_delta_net import GatedAttention, GatedDeltaNet
from radixlm.layers.latent_moe import LatentMoE
from radixlm.layers.mamba import Convolution, Mamba2, ShortConv
from radixlm.layers.mla import LatentAttention
from radixlm.layers.moe import MoE
from radixlm.layers.ngram_embedding import NGramEmbedding


def shard_branch(branch: object, partition: Partition, ep_size: int = 1) -> Any:
    match branch:
        case Attention():
            return _shard_attention(branch, partition)
        case GatedAttention(attention, gate):
            queries = partition.take_heads(attention.heads.num_query, attention.heads.num_kv).queries
            gate = ShardedLinear.of_outputs(gate, spread(queries, attention.heads.dim))
            return GatedAttention(_shard_attention(attention, partition), gate)
        case LatentAttention():
            return _shard_latent(branch, partition)
        case CompressedAttention():
            return _shard_compressed(branch, partition)
        case GatedDeltaNet():
            return _shard_delta(branch, partition)
        case Mamba2():
            return _shard_mamba(branch, partition)
        case ShortConv(inputs, conv, out):
            own = partition.take_features(out.num_inputs)
            inputs, out = ShardedLinear.of_outputs(inputs, own, own, own), ShardedLinear.of_inputs(out, own)
            return ShortConv(inputs, _shard_convolution(conv, own), out)
        case GatedMLP(up, down) | MLP(up, down):
            inner = partition.take_features(down.num_inputs)
            halves = [inner] * len(up.num_outputs)
            return type(branch)(ShardedLinear.of_outputs(up, *halves), ShardedLinear.of_inputs(down, inner))
        case NGramEmbedding(table, projection):
            own = partition.take(len(table.hashes.sizes), "n-gram heads")
            return NGramEmbedding(table.take_heads(own), ShardedLinear.of_inputs(projection, spread(own, table.dim)))
        case MoE():
            shard = replace(branch, experts=ShardedExperts.of(branch.experts, partition, ep_size))
            if isinstance(shard, LatentMoE):
                shard.shared = shard_branch(shard.shared, partition)
            return shard
    raise StartupError(f"this model's {type(branch).__name__} cannot be divided among ranks; remove --tp-size")


def add_all_reduce(shard: Any, ranks: Communicator, head_ranks: Communicator, is_data_parallel: bool) -> AllReduced:
    """Follow a loaded shard with an all-reduce among `ranks`. Norms that span all heads reduce among `head_ranks`."""
    if isinstance(shard, WideNorm):
        shard.communicator = head_ranks
    return (DataParallelMixer if is_data_parallel else AllReduced)(shard, ranks)


def _shard_attention(whole: Attention, partition: Partition) -> Attention:
    heads = whole.heads
    share = partition.take_heads(heads.num_query, heads.num_kv)
    q, kv = spread(share.queries, heads.dim), spread(share.kv, heads.dim)
    among = (share.queries.start, heads.num_query) if heads.alibi else None
    shard = replace(
        whole,
        heads=replace(heads, num_query=len(share.queries), num_kv=len(share.kv), among=among),
        qkv=ShardedLinear.of_outputs(whole.qkv, *(q, kv, kv)[: len(whole.qkv.num_outputs)]),
        out=ShardedLinear.of_inputs(whole.out, q),
        sinks=ShardedSinks(heads.num_query, heads=share.queries) if whole.sinks else None,
        sparsity=whole.sparsity.shard(share.kv) if whole.sparsity else None,
    )
    if isinstance(whole.query_norm, GroupNorm) and isinstance(whole.key_norm, GroupNorm):
        shard.query_norm, shard.key_norm = (
            ShardedNorm(norm.size, norm.eps, norm.num_groups, norm.centered, features=features)
            for norm, features in ((whole.query_norm, q), (whole.key_norm, kv))
        )
        if whole.query_norm.size > heads.dim:
            members = {member.name: getattr(shard, member.name) for member in fields(shard)}
            return WideNormAttention(**members, num_copies=share.num_copies)
    return shard


def _shard_latent(whole: LatentAttention, partition: Partition) -> LatentAttention:
    """Every rank computes and caches all of the latents."""
    own = partition.take(whole.heads.count, "attention heads")
    heads = replace(whole.heads, count=len(own))
    queries, width = spread(own, heads.query_dim), heads.plain_dim + heads.value_dim
    return replace(
        whole,
        heads=heads,
        down=whole.down if whole.query else ShardedLinear.of_outputs(whole.down, queries, range(heads.cached_dim)),
        query=ShardedLinear.of_outputs(whole.query, queries) if whole.query else None,
        up=ShardedKVUpProjection(heads, rows=spread(own, width), num_rows=whole.heads.count * width),
        out=ShardedLinear.of_inputs(whole.out, spread(own, heads.value_dim)),
    )


def _shard_compressed(whole: CompressedAttention, partition: Partition) -> CompressedAttention:
    """A rank takes whole groups of heads, or else some heads of one group."""
    heads, group_outs = whole.heads, list(filter(None, whole.group_outs))
    queries, groups, _ = partition.take_heads(heads.count, heads.num_groups)
    own = replace(heads, count=len(queries), num_groups=len(groups))
    columns = shift(range(own.group_width), queries.start * heads.dim % heads.group_width)
    return replace(
        whole,
        heads=own,
        query=ShardedLinear.of_outputs(whole.query, spread(queries, heads.dim)),
        sinks=ShardedSinks(heads.count, heads=queries),
        group_outs=[ShardedLinear.of_inputs(out, columns) if i in groups else None for i, out in enumerate(group_outs)],
        out=ShardedLinear.of_inputs(whole.out, spread(groups, whole.out.num_inputs // heads.num_groups)),
    )


def _shard_delta(whole: GatedDeltaNet, partition: Partition) -> GatedDeltaNet:
    heads = whole.rule.heads
    values, keys, _ = partition.take_heads(heads.num_values, heads.num_keys)
    k, v, width = spread(keys, heads.key_dim), spread(values, heads.value_dim), heads.input_sizes[0]
    own = replace(heads, num_keys=len(keys), num_values=len(values))
    channels = [*k, *shift(k, width), *shift(v, 2 * width)]
    return GatedDeltaNet(
        ShardedLinear.of_outputs(whole.inputs, k, k, v, v, values, values),
        ShardedDeltaRule(own, whole.rule.eps, whole=whole.rule, channels=channels, values=values),
        ShardedLinear.of_inputs(whole.out, v),
    )


def _shard_mamba(whole: Mamba2, partition: Partition) -> Mamba2:
    heads = whole.heads
    own, groups, _ = partition.take_heads(heads.count, heads.num_groups)
    x, b, (x_width, b_width, *_) = spread(own, heads.dim), spread(groups, heads.state_dim), heads.input_sizes
    shard = replace(
        whole,
        heads=replace(heads, count=len(own), num_groups=len(groups)),
        inputs=ShardedLinear.of_outputs(whole.inputs, x, b, b, x, own),
        conv=_shard_convolution(whole.conv, [*x, *shift(b, x_width), *shift(b, x_width + b_width)]),
        **{name: replace(getattr(whole, name), kept=own) for name in ("log_rates", "step_biases", "skips")},
        gain=replace(whole.gain, kept=x),
        outputs=ShardedLinear.of_inputs(whole.outputs, x),
    )
    return shard if heads.num_groups >= partition.count else WideNormMamba(**vars(shard), group=groups[0], whole=heads)


def _shard_convolution(whole: Convolution, channels: Sequence[int]) -> Convolution:
    return Convolution(replace(whole.taps, kept=channels), whole.bias and replace(whole.bias, kept=channels))
