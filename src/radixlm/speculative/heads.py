"""Draft heads: EAGLE, EAGLE-3 and NEXTN.

They predict the token after next, from the model's features at a position and the token that follows it.

A head yields features of its own, which stand in for the model's when it goes on to the next draft. The published
matrices read two or three vectors side by side. Here each vector has its columns, and the products are added.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Heads, Norm
from radixlm.layers import Attention, Batch, Block, Decoder, GatedMLP, Linear, RMSNorm
from radixlm.layers.caches import KeysAndValues, Paged
from radixlm.layers.gated_delta_net import GatedAttention
from radixlm.layers.weights import Part, WeightSource, read_part


@dataclass(eq=False)
class Columns(Linear):
    """The part of some matrices that reads one of `count` vectors. Their bias goes with the first."""

    index: int = field(kw_only=True)
    count: int = field(kw_only=True)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        sized = list(zip(parts, self.num_outputs, strict=True))
        whole = [read_part(source, part, "weight", (size, self.count * self.num_inputs)) for part, size in sized]
        bias = torch.cat([read_part(source, part, "bias", (size,)) for part, size in sized]) if self.bias else None
        self.matrix = kernels.pack([w.chunk(self.count, dim=1)[self.index].contiguous() for w in whole], bias)

    @classmethod
    def split(cls, count: int, num_inputs: int, num_outputs: tuple[int, ...], *, bias: bool) -> list[Columns]:
        return [cls(num_inputs, num_outputs, bias and not i, index=i, count=count) for i in range(count)]


class DraftHead(ABC):
    """Its dataclass fields are the layers that it loads. `body` also has those that it borrows from the model."""

    body: Decoder
    token_ids: Tensor | None = None  # int64: the model's id for each of the head's, if it has a smaller vocabulary

    def tap(self, model: Decoder, batch: Batch) -> tuple[Tensor, Tensor]:
        """Run the model. Returns what it does, and the features of all rows."""
        x = model(replace(batch, output_rows=None))
        hidden = x if batch.output_rows is None else batch.kernels.select(x, batch.output_rows)
        return hidden, batch.kernels.normalize(x, model.norm.norm)

    @abstractmethod
    def __call__(self, batch: Batch, features: Tensor) -> Tensor:
        """The next features. It may overwrite those that it is given."""

    @abstractmethod
    def store_keys(self, batch: Batch, features: Tensor) -> None:
        """Run only as much of the head as is needed to write its KV cache."""

    def logits(self, kernels: Kernels, features: Tensor) -> Tensor:
        return kernels.logits(features, (self.body.head or self.body.embedding).matrix, None, self.body.logit_cap)

    def _embed(self, batch: Batch) -> Tensor:
        return batch.kernels.embed(batch.rows.token_ids, self.body.embedding.matrix, 1.0)


@dataclass(eq=False)
class FusingHead(DraftHead):
    """A matrix fuses the token and the features, and ordinary blocks follow.

    EAGLE has no norms of its own, and none before its first attention. A multi-token head (NEXTN) has them all.
    """

    fuse: list[Columns]
    blocks: list[Block]
    token_norm: RMSNorm | None = None
    feature_norm: RMSNorm | None = None
    norm: RMSNorm | None = None

    def __call__(self, batch: Batch, features: Tensor) -> Tensor:
        x = self._run(batch, features, self.blocks)
        return batch.kernels.normalize(x, self.norm.norm) if self.norm else x

    def store_keys(self, batch: Batch, features: Tensor) -> None:
        *earlier, last = self.blocks
        x, layer, kernels = self._run(batch, features, earlier), len(earlier), batch.kernels
        mixer = last.mixer.attention if isinstance(last.mixer, GatedAttention) else last.mixer
        if isinstance(mixer, Attention):
            qkv = kernels.linear(x, mixer.qkv.matrix, _find_norm(last.mixer_norm))
            norms = (mixer.query_norm.norm, mixer.key_norm.norm) if mixer.query_norm and mixer.key_norm else None
            kernels.rotate_and_store(qkv, mixer.heads, norms, batch.rotations, batch.rows, batch.caches[layer])
        else:
            last.mix(x, batch, layer)

    def _run(self, batch: Batch, features: Tensor, blocks: list[Block]) -> Tensor:
        x = batch.kernels.linear(self._embed(batch), self.fuse[0].matrix, _find_norm(self.token_norm))
        batch.kernels.linear(features, self.fuse[1].matrix, _find_norm(self.feature_norm), add_to=x)
        for layer, block in enumerate(blocks):
            block.mixer(x, batch, layer, _find_norm(block.mixer_norm), x)  # type: ignore[arg-type]
            x = block.feed_forward(x, batch)
        return x


@dataclass(eq=False)
class Eagle3Head(DraftHead):
    """Its features fuse the inputs of three of the model's blocks. Its one attention reads them and the token."""

    tapped_layers: list[int]
    heads: Heads
    fuse: list[Columns]
    token_norm: RMSNorm
    feature_norm: RMSNorm
    qkv: list[Columns]
    out: Linear
    ffn_norm: RMSNorm
    ffn: GatedMLP
    norm: RMSNorm
    embedding: Linear | None  # None: the model's, like the next
    head: Linear | None

    @property
    def cache(self) -> Paged:
        return KeysAndValues(self.heads)

    def tap(self, model: Decoder, batch: Batch) -> tuple[Tensor, Tensor]:
        sums: list[Tensor] = []

        def read(layer: int, x: Tensor) -> None:
            if layer in self.tapped_layers:
                matrix = self.fuse[len(sums)].matrix
                sums.append(batch.kernels.linear(x, matrix, add_to=sums[0] if sums else None))

        return model(replace(batch, taps=(*batch.taps, read))), sums[0]

    def __call__(self, batch: Batch, features: Tensor) -> Tensor:
        kernels = batch.kernels
        mixed = kernels.attend(self._store(batch, features), self.heads, batch.rows, batch.caches[0])
        x = kernels.linear(mixed, self.out.matrix, add_to=features)
        return self.ffn(x, batch, self.ffn_norm.norm, x)

    def store_keys(self, batch: Batch, features: Tensor) -> None:
        self._store(batch, features)

    def logits(self, kernels: Kernels, features: Tensor) -> Tensor:
        return self.body.logits(kernels, features)

    def _store(self, batch: Batch, features: Tensor) -> Tensor:
        qkv = batch.kernels.linear(self._embed(batch), self.qkv[0].matrix, self.token_norm.norm)
        batch.kernels.linear(features, self.qkv[1].matrix, self.feature_norm.norm, add_to=qkv)
        batch.kernels.rotate_and_store(qkv, self.heads, None, batch.rotations, batch.rows, batch.caches[0])
        return qkv


def _find_norm(layer: object) -> Norm | None:
    return layer.norm if isinstance(layer, RMSNorm) else None
