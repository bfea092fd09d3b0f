"""DeepSeek V4's attention layer, and its caches. `kernels/compressed_attention.py` has the mathematics.

A block's entry depends on positions that earlier steps computed. Their inputs to the compressor are cached like a
sliding window, so a sequence can resume or roll back at any position, as in any other paged cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.compressed_attention import CompressedAttentionOps, CompressedHeads
from radixlm.kernels.operands import Ints, KVView, Layout, Norm
from radixlm.kernels.sparse_attention import IndexHeads, Selection, SparseOps
from radixlm.layers.attention import Sinks
from radixlm.layers.batch import Batch
from radixlm.layers.caches import CacheSet
from radixlm.layers.linear import Linear
from radixlm.layers.norms import RMSNorm
from radixlm.layers.weights import Part, Weighted, WeightSource


@dataclass(frozen=True)
class CachedVectors:
    """A vector for each block of `ratio` positions. A page has room for the most blocks that can end in it."""

    page_dim: ClassVar[int] = 1
    width: int
    window: int | None = None
    ratio: int = 1
    is_attended: bool = False  # --kv-cache-dtype applies only to those

    def count_values(self, page_size: int) -> int:
        return -(-page_size // self.ratio) * self.width

    def choose_dtype(self, kernels: Kernels) -> torch.dtype:
        return kernels.cache_dtype if self.is_attended else kernels.dtype

    def allocate(self, kernels: Kernels, num_layers: int, num_pages: int, page_size: int) -> Tensor:
        for kind in CompressedAttentionOps, SparseOps:  # so that no request waits for their kernels
            kernels.ops(kind)
        shape = (num_layers, num_pages, -(-page_size // self.ratio), self.width)
        return torch.empty(shape, dtype=self.choose_dtype(kernels), device=kernels.device)

    def schedule(self, kernels: Kernels, layout: Layout) -> dict[str, Ints]:
        return {}


@dataclass(eq=False)
class PositionBiases(Weighted):
    """For a compressor's scores. It is named by its tensor, not a module."""

    shape: tuple[int, int]
    values: Tensor = field(init=False, repr=False)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        self.values = source.read(str(parts[0]), self.shape).to(kernels.device, torch.float32, copy=True)


@dataclass(eq=False)
class Compressor:
    """Pools each block of positions into one entry."""

    inputs: CachedVectors
    entries: CachedVectors
    projection: Linear  # to the values and their scores
    biases: PositionBiases
    norm: RMSNorm

    @classmethod
    def of(cls, hidden: int, entries: CachedVectors, rotary_dim: int, eps: float, *, overlaps: bool) -> Self:
        width, window = entries.width * (1 + overlaps), entries.ratio * (1 + overlaps)
        inputs, biases = CachedVectors(2 * width + rotary_dim, window), PositionBiases((entries.ratio, width))
        return cls(inputs, entries, Linear(hidden, (width, width)), biases, RMSNorm(entries.width, eps))

    def __call__(self, x: Tensor, batch: Batch, layer: int, member: int) -> KVView:
        """Cache the entries of the blocks that the rows complete. Its caches are those from `member` of the layer's."""
        kernels, rows, inputs = batch.kernels, batch.rows, batch.caches[layer, member]
        entries = replace(batch.caches[layer, member + 1], page_size=inputs.pool.shape[1])
        store = kernels.ops(SparseOps).store
        store(kernels.concatenate([kernels.linear(x, self.projection.matrix), batch.rotations]), rows, inputs)
        pooled = kernels.ops(CompressedAttentionOps).compress(self.biases.values, self.norm.norm, rows, inputs)
        store(pooled, rows, entries, self.entries.ratio)
        return entries


@dataclass(eq=False)
class CompressedIndexer:
    """A lightning indexer whose keys are compressed too."""

    heads: IndexHeads
    query: Linear  # from the queries' latent
    weights: Linear  # of each query in a block's score
    compressor: Compressor

    def __call__(self, x: Tensor, latent: Tensor, batch: Batch, layer: int, member: int) -> Selection:
        kernels, keys = batch.kernels, self.compressor(x, batch, layer, member)
        queries, weights = kernels.linear(latent, self.query.matrix), kernels.linear(x, self.weights.matrix)
        kernels.ops(CompressedAttentionOps).rotate(queries, self.heads.dim, None, batch.rotations)
        return kernels.ops(SparseOps).select(queries, weights, self.heads, batch.rows, keys)


@dataclass(eq=False)
class CompressedAttention:
    """With a compressor it is heavily compressed attention (HCA), and with an indexer too, compressed sparse (CSA).

    Without either it has only the window, and uses `Decoder.local_rope`. Tensor-parallel ranks divide the query heads,
    and each computes and caches all the rest.
    """

    heads: CompressedHeads
    query_down: Linear
    latent_norm: RMSNorm
    query: Linear
    query_norm: RMSNorm
    key: Linear
    key_norm: RMSNorm
    sinks: Sinks
    group_outs: Sequence[Linear | None]  # None for the groups of other ranks
    out: Linear
    compressor: Compressor | None = None
    indexer: CompressedIndexer | None = None

    @classmethod
    def of(cls, hidden: int, heads: CompressedHeads, query_rank: int, out_rank: int, eps: float) -> Self:
        return cls(
            heads,
            query_down=Linear(hidden, (query_rank,)),
            latent_norm=RMSNorm(query_rank, eps),
            query=Linear(query_rank, (heads.count * heads.dim,)),
            query_norm=RMSNorm(heads.dim, eps),
            key=Linear(hidden, (heads.dim,)),
            key_norm=RMSNorm(heads.dim, eps),
            sinks=Sinks(heads.count),
            group_outs=[Linear(heads.group_width, (out_rank,)) for _ in range(heads.num_groups)],
            out=Linear(heads.num_groups * out_rank, (hidden,)),
        )

    @property
    def cache(self) -> CacheSet:
        compressors = filter(None, (self.compressor, self.indexer.compressor if self.indexer else None))
        recent = CachedVectors(self.heads.dim, self.heads.window, is_attended=True)
        return CacheSet((recent, *(cache for each in compressors for cache in (each.inputs, each.entries))))

    def __call__(self, x: Tensor, batch: Batch, layer: int, norm: Norm, add_to: Tensor | None) -> Tensor:
        kernels, ops, recent = batch.kernels, batch.kernels.ops(CompressedAttentionOps), batch.caches[layer]
        x, rotations = kernels.normalize(x, norm), batch.rotations if self.compressor else batch.local_rotations
        assert rotations is not None
        latent = kernels.normalize(kernels.linear(x, self.query_down.matrix), self.latent_norm.norm)
        queries, keys = kernels.linear(latent, self.query.matrix), kernels.linear(x, self.key.matrix)
        ops.rotate(queries, self.heads.dim, self.query_norm.norm, rotations)
        ops.rotate(keys, self.heads.dim, self.key_norm.norm, rotations)
        kernels.ops(SparseOps).store(keys, batch.rows, recent)
        entries = self.compressor(x, batch, layer, 1) if self.compressor else None
        selection = self.indexer(x, latent, batch, layer, 3) if self.indexer else None
        groups = ops.attend(queries, self.heads, self.sinks.scores, rotations, batch.rows, recent, entries, selection)
        parts = [kernels.linear(y, own.matrix) for y, own in zip(groups, filter(None, self.group_outs), strict=True)]
        return kernels.linear(kernels.concatenate(parts), self.out.matrix, add_to=add_to)
