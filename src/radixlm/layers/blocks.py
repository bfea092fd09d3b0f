"""A decoder-only transformer. The residual stream `x` is [row, hidden] and is updated in place.

A branch is handed its norm and the stream to add to, so that kernels can fold both into its matrices.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Activation, Heads, Norm
from radixlm.layers.batch import Batch
from radixlm.layers.caches import KeysAndValues, Paged
from radixlm.layers.parameters import Linear, RMSNorm
from radixlm.layers.rope import Rope


class Mixer(Protocol):
    """A branch across positions."""

    @property
    def cache(self) -> Paged: ...

    def __call__(self, x: Tensor, batch: Batch, layer: int, norm: Norm, add_to: Tensor | None) -> Tensor: ...


class FeedForward(Protocol):
    """A branch within each position."""

    def __call__(self, x: Tensor, batch: Batch, norm: Norm, add_to: Tensor | None) -> Tensor: ...


@dataclass(eq=False)
class Attention:
    heads: Heads
    qkv: Linear
    out: Linear
    query_norm: RMSNorm | None = None
    key_norm: RMSNorm | None = None

    @classmethod
    def of(
        cls, hidden: int, heads: Heads, *, bias: bool = False, out_bias: bool = False, qk_norm_eps: float | None = None
    ) -> Attention:
        q, kv = heads.num_query * heads.dim, heads.num_kv * heads.dim
        norms = [RMSNorm(heads.dim, qk_norm_eps) for _ in "qk"] if qk_norm_eps is not None else []
        return cls(heads, Linear(hidden, (q, kv, kv), bias), Linear(q, (hidden,), out_bias), *norms)

    @property
    def cache(self) -> Paged:
        return KeysAndValues(self.heads)

    def __call__(self, x: Tensor, batch: Batch, layer: int, norm: Norm, add_to: Tensor | None) -> Tensor:
        kernels, kv = batch.kernels, batch.caches[layer]
        norms = (self.query_norm.norm, self.key_norm.norm) if self.query_norm and self.key_norm else None
        qkv = kernels.linear(x, self.qkv.matrix, norm)
        kernels.rotate_and_store(qkv, self.heads, norms, batch.rotations, batch.rows, kv)
        return kernels.linear(kernels.attend(qkv, self.heads, batch.rows, kv), self.out.matrix, add_to=add_to)


@dataclass(eq=False)
class GatedMLP:
    gate_up: Linear
    down: Linear

    @classmethod
    def of(cls, hidden: int, inner: int, gate: Activation, *, bias: bool = False) -> GatedMLP:
        return cls(Linear(hidden, (inner, inner), bias, gate), Linear(inner, (hidden,), bias))

    def __call__(self, x: Tensor, batch: Batch, norm: Norm, add_to: Tensor | None) -> Tensor:
        kernels = batch.kernels
        return kernels.linear(kernels.linear(x, self.gate_up.matrix, norm), self.down.matrix, add_to=add_to)


@dataclass(eq=False)
class Block:
    """Two residual branches."""

    mixer: Mixer
    ffn: FeedForward
    mixer_norm: RMSNorm
    ffn_norm: RMSNorm
    mixer_post_norm: RMSNorm | None = None
    ffn_post_norm: RMSNorm | None = None

    def mix(self, x: Tensor, batch: Batch, layer: int) -> Tensor:
        post = self.mixer_post_norm
        y = self.mixer(x, batch, layer, self.mixer_norm.norm, None if post else x)
        return batch.kernels.normalize(y, post.norm, add_to=x) if post else y

    def feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        post = self.ffn_post_norm
        y = self.ffn(x, batch, self.ffn_norm.norm, None if post else x)
        return batch.kernels.normalize(y, post.norm, add_to=x) if post else y


@dataclass(eq=False)
class Decoder:
    embedding: Linear
    rope: Rope
    blocks: list[Block]
    norm: RMSNorm
    head: Linear | None  # None: tied to the embedding
    embedding_scale: float = 1.0
    logit_cap: float | None = None

    def __call__(self, batch: Batch) -> Tensor:
        """The hidden states of the batch's output rows, before the final norm."""
        x = batch.kernels.embed(batch.rows.token_ids, self.embedding.matrix, self.embedding_scale)
        if batch.embeddings is not None:
            x.index_copy_(0, batch.embeddings.rows, batch.embeddings.values.to(x.dtype))
        for layer, block in enumerate(self.blocks):
            x = block.mix(x, batch, layer)
            if block is self.blocks[-1] and batch.output_rows is not None:
                x = batch.kernels.select(x, batch.output_rows)  # nothing reads the other rows from here on
            x = block.feed_forward(x, batch)
        return x

    def logits(self, kernels: Kernels, hidden: Tensor) -> Tensor:
        return kernels.logits(hidden, (self.head or self.embedding).matrix, self.norm.norm, self.logit_cap)
