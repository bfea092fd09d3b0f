"""The all-reduces, all-gathers and broadcasts within a forward pass. They all go through `Kernels.host_callback`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from radixlm.distributed.process_group import Communicator
from radixlm.distributed.sharded_layers import ShardedVocabulary
from radixlm.kernels import Kernels
from radixlm.kernels.mamba import MambaHeads
from radixlm.kernels.operands import Matrix, Norm, Tables
from radixlm.layers import Attention, Batch
from radixlm.layers.blocks import Layer, Mixer
from radixlm.layers.caches import Cache, Elsewhere
from radixlm.layers.mamba import Mamba2


@dataclass(eq=False)
class AllReduced:
    """A rank's shard of a mixer or a feed-forward network, followed by an all-reduce."""

    shard: Any
    communicator: Communicator

    @property
    def cache(self) -> Cache | None:
        cache: Cache | None = self.shard.cache
        return cache

    def __call__(self, x: Tensor, batch: Batch, *rest: Any) -> Tensor:
        *arguments, add_to = rest
        return self._sum(batch.kernels, self.shard(x, batch, *arguments, None), add_to)

    def _sum(self, kernels: Kernels, y: Tensor, add_to: Tensor | None) -> Tensor:
        """The residual is added last. Inside the all-reduce it would be rounded once for every rank."""
        if add_to is None:
            kernels.host_callback(self.communicator.all_reduce, y)
        else:
            kernels.host_callback(self._add_to, y, add_to)
        return y if add_to is None else add_to

    def _add_to(self, y: Tensor, stream: Tensor) -> None:
        self.communicator.all_reduce(y)
        stream.add_(y)


class WideNorm:
    """A shard of a mixer whose norms span the heads of several ranks, so that the ranks add up their squares."""

    communicator: Communicator


@dataclass(eq=False, kw_only=True)
class WideNormMamba(Mamba2, WideNorm):
    group: int  # of which this rank has some heads
    whole: MambaHeads

    def _mix(self, inputs: Tensor, batch: Batch, layer: int, norm: Norm | None) -> Tensor:
        y = super()._mix(inputs, batch, layer, None)
        batch.kernels.host_callback(self._normalize_in_place, y)
        return y

    def _normalize_in_place(self, y: Tensor) -> None:
        squares = y.new_zeros(self.whole.num_groups, len(y), dtype=torch.float32)
        squares[self.group] = y.float().square().sum(dim=1)
        self.communicator.all_reduce(squares)
        means = squares[self.group, :, None] * (self.whole.num_groups / self.whole.num_outputs)
        y.copy_(y * (means + self.eps).rsqrt() * self.gain.values)


@dataclass(eq=False, kw_only=True)
class WideNormAttention(Attention, WideNorm):
    num_copies: int  # of this rank's keys

    def _project(self, x: Tensor, kernels: Kernels, norm: Norm | None) -> tuple[Tensor, None]:
        qkv = kernels.linear(x, self.qkv.matrix, norm)
        kernels.host_callback(self._normalize, qkv)
        return qkv, None

    def _normalize(self, qkv: Tensor) -> None:
        assert self.query_norm and self.key_norm
        q, k, _ = qkv.split(list(self.qkv.num_outputs), dim=1)
        counts = self.query_norm.size, self.key_norm.size * self.num_copies
        means = torch.stack([x.float().square().sum(dim=1) / count for x, count in zip((q, k), counts, strict=True)])
        self.communicator.all_reduce(means)
        for x, mean, norm in zip((q, k), means, (self.query_norm.norm, self.key_norm.norm), strict=True):
            x.copy_(x * (mean[:, None] + norm.eps).rsqrt() * norm.weight)


@dataclass(eq=False)
class MissingBlock:
    """Stands in for a block of another pipeline stage, and for its mixer."""

    cache: Elsewhere

    @property
    def mixer(self) -> Any:
        return self

    def mix(self, x: Tensor, batch: Batch, layer: int) -> Tensor:
        return x

    def feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        return x


@dataclass(eq=False)
class CallbackBlock:
    """A block whose output goes through `callback`, which passes it between pipeline stages in place."""

    block: Layer
    callback: Callable[[Tensor], None]

    @property
    def mixer(self) -> Mixer:
        return self.block.mixer

    def mix(self, x: Tensor, batch: Batch, layer: int) -> Tensor:
        return self.block.mix(x, batch, layer)

    def feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.block.feed_forward(x, batch)
        batch.kernels.host_callback(self.callback, x)
        return x


class VocabParallelKernels:
    """`Kernels` that make a sharded embedding and output head seem whole. Rank 0 samples every token."""

    def __init__(self, kernels: Kernels, shards: Sequence[ShardedVocabulary], communicator: Communicator) -> None:
        self._kernels, self._shards, self._communicator = kernels, shards, communicator

    def embed(self, token_ids: Tensor, matrix: Matrix, scale: float, add_to: Tensor | None = None) -> Tensor:
        if (shard := self._find(matrix)) is None:
            return self._kernels.embed(token_ids, matrix, scale, add_to)
        assert add_to is None
        (own,), rows = shard.rows, torch.empty_like(token_ids)

        def find_rows(token_ids: Tensor) -> None:
            torch.clamp(token_ids - own.start, 0, len(own) - 1, out=rows)

        def all_reduce(token_ids: Tensor, x: Tensor) -> None:
            self._communicator.all_reduce(x.masked_fill_((rows + own.start != token_ids)[:, None], 0))

        self._kernels.host_callback(find_rows, token_ids)
        x = self._kernels.embed(rows, matrix, scale)
        self._kernels.host_callback(all_reduce, token_ids, x)
        return x

    def logits(self, x: Tensor, matrix: Matrix, norm: Norm | None, cap: float | None) -> Tensor:
        logits = self._kernels.logits(x, matrix, norm, cap)
        if (shard := self._find(matrix)) is None:
            return logits
        extra = max(map(len, shard.shares)) - logits.shape[1]
        parts = self._communicator.all_gather(functional.pad(logits, (0, extra)) if extra else logits)
        return torch.cat([part[:, : len(share)] for part, share in zip(parts, shard.shares, strict=True)], dim=1)

    def mask(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        if self._communicator.rank == 0:
            self._kernels.mask(logits, rows, bits)

    def sample(self, logits: Tensor, slots: Tensor, tables: Tables) -> Tensor:
        chosen = torch.empty_like(slots) if self._communicator.rank else self._kernels.sample(logits, slots, tables)
        self._communicator.broadcast(chosen)
        if self._communicator.rank:
            positions = tables.num_tokens[slots]
            tables.tokens[slots, positions] = chosen.clamp(0, logits.shape[1] - 1)  # or NOT_FINITE, or garbage
            tables.num_tokens[slots] = positions + 1
        return chosen

    def _find(self, matrix: Matrix) -> ShardedVocabulary | None:
        return next((shard for shard in self._shards if shard.matrix is matrix), None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)
