"""Multi-head latent attention (MLA), as in DeepSeek V2: the layer, and the compressed KV cache that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

import torch
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.mla import LatentHeads, MlaOps
from radixlm.kernels.operands import Ints, Layout, Matrix, Norm
from radixlm.kernels.sparse_attention import IndexHeads, SparseOps, lay_out_selections
from radixlm.layers.batch import Batch
from radixlm.layers.caches import Cache, CacheSet
from radixlm.layers.linear import Linear
from radixlm.layers.norms import RMSNorm
from radixlm.layers.sparse_attention import IndexKeys, LightningIndexer
from radixlm.layers.weights import Part, Weighted, WeightSource, read_part


@dataclass(frozen=True)
class Latents:
    """A latent and a rotary key for each position, whatever the number of heads."""

    page_dim: ClassVar[int] = 1
    heads: LatentHeads
    index: IndexHeads | None = None  # if each row attends only to a selection

    @property
    def window(self) -> int | None:
        return None

    def count_values(self, page_size: int) -> int:
        return page_size * self.heads.cached_dim

    def choose_dtype(self, kernels: Kernels) -> torch.dtype:
        return kernels.cache_dtype

    def allocate(self, kernels: Kernels, num_layers: int, num_pages: int, page_size: int) -> Tensor:
        return kernels.ops(MlaOps).allocate_pool(num_layers, num_pages, page_size, self.heads)

    def schedule(self, kernels: Kernels, layout: Layout) -> dict[str, Ints]:
        layout = lay_out_selections(layout.count_rows(), self.index) if self.index else layout
        return kernels.ops(MlaOps).schedule(layout, self.heads)


@dataclass(eq=False)
class KVUpProjection(Weighted):
    """DeepSeek's `kv_b_proj`, which expands a cached latent into each head's key and value."""

    heads: LatentHeads
    matrices: tuple[Matrix, ...] = field(init=False, repr=False)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        (part,) = parts
        weight = read_part(source, part, "weight", (self.count_weights() // self.heads.rank, self.heads.rank))
        self.matrices = kernels.ops(MlaOps).pack(weight, self.heads)

    def count_weights(self) -> int:
        return self.heads.count * (self.heads.plain_dim + self.heads.value_dim) * self.heads.rank

    def count_bytes(self) -> int:
        return sum(matrix.weight.nbytes for matrix in self.matrices)


@dataclass(eq=False)
class LatentAttention:
    heads: LatentHeads
    down: Linear  # to the KV latent and the rotary key; if `query` is None, the queries come first
    query_down: Linear | None  # to the queries' own latent, if the model has q_lora_rank
    query_norm: RMSNorm | None
    query: Linear | None
    latent_norm: RMSNorm
    up: KVUpProjection
    out: Linear
    index: IndexHeads | None = None  # for DeepSeek Sparse Attention (DSA)
    indexer: LightningIndexer | None = None  # a sparse layer without one reuses the latest selection

    @classmethod
    def of(cls, hidden: int, heads: LatentHeads, query_rank: int | None, eps: float, *, bias: bool) -> Self:
        """`bias` never applies to the projection that produces the queries."""
        num_queries = heads.count * heads.query_dim
        is_apart = bool(query_rank or bias)
        return cls(
            heads,
            down=Linear(hidden, (heads.cached_dim,) if is_apart else (num_queries, heads.cached_dim), bias),
            query_down=Linear(hidden, (query_rank,), bias) if query_rank else None,
            query_norm=RMSNorm(query_rank, eps) if query_rank else None,
            query=Linear(query_rank or hidden, (num_queries,)) if is_apart else None,
            latent_norm=RMSNorm(heads.rank, eps),
            up=KVUpProjection(heads),
            out=Linear(heads.count * heads.value_dim, (hidden,), bias),
        )

    @property
    def cache(self) -> Cache:
        latents = Latents(self.heads, self.index)
        return CacheSet((latents, IndexKeys(self.index.dim))) if self.index and self.indexer else latents

    @property
    def reuses_selection(self) -> bool:
        return bool(self.index and not self.indexer)

    def __call__(self, x: Tensor, batch: Batch, layer: int, norm: Norm, add_to: Tensor | None) -> Tensor:
        kernels = batch.kernels
        latents = kernels.linear(x, self.down.matrix, norm)
        inputs = x, norm  # of the queries
        if self.query_down and self.query_norm:
            inputs = kernels.linear(x, self.query_down.matrix, norm), self.query_norm.norm
        queries = kernels.linear(inputs[0], self.query.matrix, inputs[1]) if self.query else latents
        if self.index and self.indexer:
            batch.selections[:] = [self.indexer(x, norm, *inputs, self.index, batch, batch.caches[layer, 1])]
        rows, kv = batch.rows, batch.caches[layer]
        selected = kernels.ops(SparseOps).view_latents(batch.selections[0], rows, kv) if self.index else None
        y = kernels.ops(MlaOps).attend(
            queries, latents, self.heads, self.latent_norm.norm, self.up.matrices, batch.rotations, rows, kv, selected
        )
        return kernels.linear(y, self.out.matrix, add_to=add_to)
