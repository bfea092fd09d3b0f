"""The caches of sparse attention layers, and the lightning indexer of DeepSeek V3.2."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Heads, Ints, KVView, Layout, Norm
from radixlm.kernels.sparse_attention import IndexHeads, Selection, SparseOps
from radixlm.layers.batch import Batch
from radixlm.layers.caches import KeysAndValues
from radixlm.layers.linear import Linear
from radixlm.layers.norms import LayerNorm


@dataclass(frozen=True)
class IndexKeys:
    """One vector for each position, whose first columns are the keys that `SparseOps.select` scores."""

    page_dim: ClassVar[int] = 1
    width: int

    @property
    def window(self) -> int | None:
        return None

    def count_values(self, page_size: int) -> int:
        return page_size * self.width

    def choose_dtype(self, kernels: Kernels) -> torch.dtype:
        return kernels.dtype

    def allocate(self, kernels: Kernels, num_layers: int, num_pages: int, page_size: int) -> Tensor:
        return kernels.ops(SparseOps).allocate_pool(num_layers, num_pages, page_size, self.width)

    def schedule(self, kernels: Kernels, layout: Layout) -> dict[str, Ints]:
        return {}


@dataclass(frozen=True)
class SparseKeysAndValues(KeysAndValues):
    """Keys and values that every row reads through `SparseOps.attend`."""

    index: IndexHeads

    def schedule(self, kernels: Kernels, layout: Layout) -> dict[str, Ints]:
        return kernels.ops(SparseOps).schedule(layout.count_rows(), self.heads, self.index)


@dataclass(eq=False)
class LightningIndexer:
    """Selects positions for a latent attention layer. Every tensor-parallel rank computes all of it."""

    query: Linear  # from the queries' latent
    key: Linear
    key_norm: LayerNorm
    weights: Linear  # of each query in a position's score
    interleaved: bool  # see `Heads`

    @classmethod
    def of(cls, hidden: int, query_rank: int, index: IndexHeads, eps: float, *, interleaved: bool) -> Self:
        query, key = Linear(query_rank, (index.num_query * index.dim,)), Linear(hidden, (index.dim,))
        return cls(query, key, LayerNorm(index.dim, eps), Linear(hidden, (index.num_query,)), interleaved)

    def __call__(
        self, x: Tensor, norm: Norm, latent: Tensor, latent_norm: Norm, index: IndexHeads, batch: Batch, kv: KVView
    ) -> Selection:
        """The model also scales the scores by a positive constant, which selects the same positions."""
        kernels, ops = batch.kernels, batch.kernels.ops(SparseOps)
        queries = kernels.linear(latent, self.query.matrix, latent_norm)
        keys = kernels.normalize(kernels.linear(x, self.key.matrix, norm), self.key_norm.norm)
        for vectors, count in (queries, index.num_query), (keys, 1):
            heads = Heads(count, 1, index.dim, 1.0, interleaved=self.interleaved)
            ops.rotate(vectors, heads, None, batch.rotations, batch.rows, kv)
        ops.store(keys, batch.rows, kv)
        return ops.select(queries, kernels.linear(x, self.weights.matrix, norm), index, batch.rows, kv)
