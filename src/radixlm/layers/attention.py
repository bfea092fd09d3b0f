"""Multi-head and grouped-query attention over the paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import torch
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.operands import CacheScales, Heads, KVView, Norm
from radixlm.layers.batch import Batch
from radixlm.layers.caches import Cache, KeysAndValues
from radixlm.layers.double_sparsity import DoubleSparsity
from radixlm.layers.linear import Linear
from radixlm.layers.norms import Normalization, RMSNorm
from radixlm.layers.weights import Part, Weighted, WeightSource


@dataclass(eq=False)
class Sinks(Weighted):
    """Attention sinks: a learned logit per query head in the softmax. It is named by its tensor, not a module."""

    num_heads: int
    scores: Tensor = field(init=False, repr=False)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        (name,) = parts
        assert isinstance(name, str)
        self.scores = source.read(name, (self.num_heads,)).to(kernels.device, torch.float32, copy=True)


@dataclass(eq=False)
class Attention:
    heads: Heads
    qkv: Linear
    out: Linear
    query_norm: Normalization | None = None  # an `RMSNorm` that the heads share, or a `GroupNorm`
    key_norm: Normalization | None = None
    rope: Literal["main", "local"] | None = "main"  # `Decoder.rope`, `Decoder.local_rope`, or no RoPE
    sinks: Sinks | None = None
    source: int | None = None  # an earlier layer whose cache it reads; `qkv` then has only the queries
    cache_scales: CacheScales | None = None  # the checkpoint's, if the cache is FP8
    sparsity: DoubleSparsity | None = None  # with --enable-double-sparsity

    @classmethod
    def of(
        cls, hidden: int, heads: Heads, *, bias: bool = False, out_bias: bool = False, qk_norm_eps: float | None = None
    ) -> Self:
        q, kv = heads.num_query * heads.dim, heads.num_kv * heads.dim
        query_norm, key_norm = (None if qk_norm_eps is None else RMSNorm(heads.dim, qk_norm_eps) for _ in "qk")
        return cls(heads, Linear(hidden, (q, kv, kv), bias), Linear(q, (hidden,), out_bias), query_norm, key_norm)

    def sharing(self, source: int) -> Self:
        """The same without keys and values of its own. The layer `source` must have the same `heads`."""
        queries = Linear(self.qkv.num_inputs, self.qkv.num_outputs[:1], self.qkv.bias)
        return replace(self, qkv=queries, key_norm=None, source=source)

    @property
    def cache(self) -> Cache | None:
        if self.sparsity:
            return self.sparsity.list_caches(self.heads)
        return KeysAndValues(self.heads) if self.source is None else None

    def __call__(self, x: Tensor, batch: Batch, layer: int, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        return batch.kernels.linear(self.attend(x, batch, layer, norm), self.out.matrix, add_to=add_to)

    def attend(self, x: Tensor, batch: Batch, layer: int, norm: Norm | None) -> Tensor:
        """Attention without the output projection."""
        qkv, kv = self.store(x, batch, layer, norm)
        if self.sparsity:
            return self.sparsity.attend(qkv, self.heads, batch, layer, kv)
        return batch.kernels.attend(qkv, self.heads, batch.rows, kv, self.sinks.scores if self.sinks else None)

    def store(self, x: Tensor, batch: Batch, layer: int, norm: Norm | None) -> tuple[Tensor, KVView]:
        """Cache the rows' keys and values. Returns their QKV, with the queries rotated, and the cache."""
        kernels, kv = batch.kernels, batch.caches[layer if self.source is None else self.source]
        kv = replace(kv, scales=self.cache_scales) if self.cache_scales else kv
        qkv, norms = self._project(x, kernels, norm)
        rotations = batch.rotations if self.rope == "main" else batch.local_rotations if self.rope else None
        kernels.rotate_and_store(qkv, self.heads, norms, rotations, batch.rows, kv)
        return qkv, kv

    def _project(self, x: Tensor, kernels: Kernels, norm: Norm | None) -> tuple[Tensor, tuple[Norm, Norm] | None]:
        """The fused QKV projection, and the QK norms that `rotate_and_store` is to apply."""
        norms = (self.query_norm.norm, (self.key_norm or self.query_norm).norm) if self.query_norm else None
        return kernels.linear(x, self.qkv.matrix, norm), norms
