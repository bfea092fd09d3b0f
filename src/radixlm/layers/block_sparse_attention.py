"""Qwen4's sparse attention (QSA): an indexer scores blocks of a few positions, and a token attends to the best."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.block_keys import BlockKeyOps
from radixlm.kernels.operands import Heads, KVView, Norm
from radixlm.kernels.sparse_attention import IndexHeads, Selection, SparseOps
from radixlm.layers.attention import Attention
from radixlm.layers.batch import Batch
from radixlm.layers.caches import CacheSet
from radixlm.layers.linear import Linear
from radixlm.layers.norms import RMSNorm
from radixlm.layers.sparse_attention import IndexKeys, SparseKeysAndValues


@dataclass(frozen=True)
class BlockKeys(IndexKeys):
    """Each position's key, and then its rotations, since those of a picture do not follow from the position."""

    def allocate(self, kernels: Kernels, num_layers: int, num_pages: int, page_size: int) -> Tensor:
        kernels.ops(BlockKeyOps)  # so that no request waits for its kernel
        return super().allocate(kernels, num_layers, num_pages, page_size)


@dataclass(eq=False)
class BlockIndexer:
    heads: IndexHeads
    cache: BlockKeys
    query: Linear
    key: Linear
    query_norm: RMSNorm
    key_norm: RMSNorm

    @classmethod
    def of(cls, hidden: int, heads: IndexHeads, rotary_dim: int, eps: float) -> Self:
        query, key = Linear(hidden, (heads.num_query * heads.dim,)), Linear(hidden, (heads.dim,))
        return cls(heads, BlockKeys(heads.dim + rotary_dim), query, key, *(RMSNorm(heads.dim, eps, 1.0) for _ in "qk"))

    def store(self, x: Tensor, batch: Batch, kv: KVView, norm: Norm | None) -> None:
        kernels = batch.kernels
        vectors = kernels.concatenate([kernels.linear(x, self.key.matrix, norm), batch.rotations])
        kernels.ops(SparseOps).store(vectors, batch.rows, kv)
        kernels.ops(BlockKeyOps).pool(self.heads.block, self.key_norm.norm, batch.rows, kv)

    def select(self, x: Tensor, batch: Batch, kv: KVView, norm: Norm | None) -> Selection:
        ops, queries = batch.kernels.ops(SparseOps), batch.kernels.linear(x, self.query.matrix, norm)
        rotated = Heads(self.heads.num_query, 1, self.heads.dim, 1.0)
        ops.rotate(queries, rotated, self.query_norm.norm, batch.rotations, batch.rows, kv)
        return ops.select(queries, None, self.heads, batch.rows, kv)


@dataclass(eq=False, kw_only=True)
class BlockSparseAttention(Attention):
    indexer: BlockIndexer  # every rank has all of it

    @property
    def cache(self) -> CacheSet:
        return CacheSet((SparseKeysAndValues(self.heads, self.indexer.heads), self.indexer.cache))

    def store(self, x: Tensor, batch: Batch, layer: int, norm: Norm | None) -> tuple[Tensor, KVView]:
        self.indexer.store(x, batch, batch.caches[layer, 1], norm)
        return super().store(x, batch, layer, norm)

    def attend(self, x: Tensor, batch: Batch, layer: int, norm: Norm | None) -> Tensor:
        qkv, kv = self.store(x, batch, layer, norm)
        selection = self.indexer.select(x, batch, batch.caches[layer, 1], norm)
        return batch.kernels.ops(SparseOps).attend(qkv, self.heads, selection, batch.rows, kv)
