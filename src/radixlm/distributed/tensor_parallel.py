"""The pass that leaves a rank its share of each branch, before anything is loaded.

A branch's first matrices keep some of their outputs, whole heads or inner features, and its last matrix keeps those
inputs. The ranks' results then add up to the branch's. Layers keep their places, so their names still find them.
"""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

from radixlm.distributed.collectives import WideNormAttention
from radixlm.distributed.partition import Seat, shift, spread
from radixlm.distributed.sharded_layers import BankPiece, ExpansionPiece, LinearPiece, NormPiece, RulePiece, SinksPiece
from radixlm.errors import StartupError
from radixlm.layers import MLP, Attention, GatedMLP, GroupNorm
from radixlm.layers.gated_delta_net import GatedAttention, GatedDeltaNet
from radixlm.layers.mla import LatentAttention
from radixlm.layers.moe import MoE


def cut_branch(branch: object, seat: Seat, ep_size: int = 1) -> Any:
    match branch:
        case Attention():
            return _cut_attention(branch, seat)
        case GatedAttention(attention, gate):
            queries = seat.take_heads(attention.heads.num_query, attention.heads.num_kv).queries
            gate = LinearPiece.of_outputs(gate, spread(queries, attention.heads.dim))
            return GatedAttention(_cut_attention(attention, seat), gate)
        case LatentAttention():
            return _cut_latent(branch, seat)
        case GatedDeltaNet():
            return _cut_delta(branch, seat)
        case GatedMLP(up, down) | MLP(up, down):
            inner = seat.take_features(down.num_inputs)
            halves = [inner] * len(up.num_outputs)
            return type(branch)(LinearPiece.of_outputs(up, *halves), LinearPiece.of_inputs(down, inner))
        case MoE(router, experts):
            return MoE(router, BankPiece.of(experts, seat, ep_size))
    raise StartupError(f"this model's {type(branch).__name__} cannot be divided among ranks; remove --tp-size")


def _cut_attention(whole: Attention, seat: Seat) -> Attention:
    heads = whole.heads
    share = seat.take_heads(heads.num_query, heads.num_kv)
    q, kv = spread(share.queries, heads.dim), spread(share.kv, heads.dim)
    among = (share.queries.start, heads.num_query) if heads.alibi else None
    piece = replace(
        whole,
        heads=replace(heads, num_query=len(share.queries), num_kv=len(share.kv), among=among),
        qkv=LinearPiece.of_outputs(whole.qkv, q, kv, kv),
        out=LinearPiece.of_inputs(whole.out, q),
        sinks=SinksPiece(heads.num_query, heads=share.queries) if whole.sinks else None,
    )
    if isinstance(whole.query_norm, GroupNorm) and isinstance(whole.key_norm, GroupNorm):
        piece.query_norm, piece.key_norm = (
            NormPiece(norm.size, norm.eps, norm.num_groups, norm.centered, features=features)
            for norm, features in ((whole.query_norm, q), (whole.key_norm, kv))
        )
        if whole.query_norm.size > heads.dim:
            members = {member.name: getattr(piece, member.name) for member in fields(piece)}
            return WideNormAttention(**members, num_copies=share.num_copies)
    return piece


def _cut_latent(whole: LatentAttention, seat: Seat) -> LatentAttention:
    """Every rank computes and caches all of the latents."""
    own = seat.take(whole.heads.count, "attention heads")
    heads = replace(whole.heads, count=len(own))
    queries, width = spread(own, heads.query_dim), heads.plain_dim + heads.value_dim
    return replace(
        whole,
        heads=heads,
        down=whole.down if whole.query else LinearPiece.of_outputs(whole.down, queries, range(heads.cached_dim)),
        query=LinearPiece.of_outputs(whole.query, queries) if whole.query else None,
        up=ExpansionPiece(heads, rows=spread(own, width), num_rows=whole.heads.count * width),
        out=LinearPiece.of_inputs(whole.out, spread(own, heads.value_dim)),
    )


def _cut_delta(whole: GatedDeltaNet, seat: Seat) -> GatedDeltaNet:
    heads = whole.rule.heads
    values, keys, _ = seat.take_heads(heads.num_values, heads.num_keys)
    k, v, width = spread(keys, heads.key_dim), spread(values, heads.value_dim), heads.input_sizes[0]
    own = replace(heads, num_keys=len(keys), num_values=len(values))
    channels = [*k, *shift(k, width), *shift(v, 2 * width)]
    return GatedDeltaNet(
        LinearPiece.of_outputs(whole.inputs, k, k, v, v, values, values),
        RulePiece(own, whole.rule.eps, whole=whole.rule, channels=channels, values=values),
        LinearPiece.of_inputs(whole.out, v),
    )
