"""The decoder-only transformer: MLPs, residual blocks and the `Decoder` that stacks them.

The residual stream `x` is [token, hidden], and is updated in place. Each sublayer is passed its input norm and the
tensor to add its output to, so that kernels can fuse both into its matrix products.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import torch
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Activation, Norm
from radixlm.layers.attention import Attention
from radixlm.layers.batch import Batch
from radixlm.layers.caches import Cache
from radixlm.layers.hyper_connections import ResidualStreams
from radixlm.layers.layer_inputs import LayerInputs
from radixlm.layers.linear import Linear
from radixlm.layers.norms import Normalization
from radixlm.layers.rope import NoRope, Rope


class Mixer(Protocol):
    """The sublayer that mixes tokens: attention, or a recurrent layer."""

    @property
    def cache(self) -> Cache | None:
        """None if it has no cache of its own."""

    def __call__(self, x: Tensor, batch: Batch, layer: int, norm: Norm, add_to: Tensor | None) -> Tensor: ...


class FeedForward(Protocol):
    """The sublayer that treats each token alone: an MLP, or a mixture of experts."""

    def __call__(self, x: Tensor, batch: Batch, norm: Norm | None, add_to: Tensor | None) -> Tensor: ...


class Layer(Protocol):
    """One block of a decoder. It runs in two halves, so that the last block can drop unneeded rows between them."""

    @property
    def mixer(self) -> Mixer: ...

    def mix(self, x: Tensor, batch: Batch, layer: int) -> Tensor: ...

    def feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        """The per-token half of the block. `x` may hold only some of the batch's rows."""


@dataclass(eq=False)
class GatedMLP:
    gate_up: Linear
    down: Linear

    @classmethod
    def of(cls, hidden: int, inner: int, gate: Activation, *, bias: bool = False) -> Self:
        return cls(Linear(hidden, (inner, inner), bias, gate), Linear(inner, (hidden,), bias))

    def __call__(self, x: Tensor, batch: Batch, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        return batch.kernels.mlp(x, self.gate_up.matrix, self.down.matrix, norm, add_to)


@dataclass(eq=False)
class MLP:
    up: Linear
    down: Linear

    @classmethod
    def of(cls, hidden: int, inner: int, activation: Activation, *, bias: bool = False) -> Self:
        return cls(Linear(hidden, (inner,), bias, activation=activation), Linear(inner, (hidden,), bias))

    def __call__(self, x: Tensor, batch: Batch, norm: Norm | None, add_to: Tensor | None) -> Tensor:
        return batch.kernels.mlp(x, self.up.matrix, self.down.matrix, norm, add_to)


class Absent:
    """The mixer or feed-forward network that a `Block` lacks. Nemotron-H has only one of the two in each block."""

    cache = None

    def __bool__(self) -> bool:
        return False

    def __call__(self, x: Tensor, *_: object, **__: object) -> Tensor:
        return x


@dataclass(eq=False)
class Block:
    """The usual pre-norm block: attention, then a feed-forward network. Gemma also normalises after each."""

    mixer: Mixer
    ffn: FeedForward
    mixer_norm: Normalization
    ffn_norm: Normalization
    mixer_post_norm: Normalization | None = None
    ffn_post_norm: Normalization | None = None

    def mix(self, x: Tensor, batch: Batch, layer: int) -> Tensor:
        post = self.mixer_post_norm
        y = self.mixer(x, batch, layer, self.mixer_norm.norm, None if post else x)
        return batch.kernels.normalize(y, post.norm, add_to=x) if post else y

    def feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        post = self.ffn_post_norm
        y = self.ffn(x, batch, self.ffn_norm.norm, None if post else x)
        return batch.kernels.normalize(y, post.norm, add_to=x) if post else y


@dataclass(eq=False)
class PostNormBlock:
    """A block with a norm after each sublayer and none before, as in OLMo 2."""

    mixer: Attention
    ffn: GatedMLP
    mixer_post_norm: Normalization
    ffn_post_norm: Normalization

    def mix(self, x: Tensor, batch: Batch, layer: int) -> Tensor:
        return batch.kernels.normalize(self.mixer(x, batch, layer, None, None), self.mixer_post_norm.norm, add_to=x)

    def feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        return batch.kernels.normalize(self.ffn(x, batch, None, None), self.ffn_post_norm.norm, add_to=x)


@dataclass(eq=False)
class ParallelBlock:
    """A block whose attention and MLP read the same normalised input, as in Command-R."""

    mixer: Attention
    ffn: GatedMLP
    mixer_norm: Normalization

    def mix(self, x: Tensor, batch: Batch, layer: int) -> Tensor:
        y = batch.kernels.normalize(x, self.mixer_norm.norm)
        return self.ffn(y, batch, None, self.mixer(y, batch, layer, None, x))

    def feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        return x


@dataclass(eq=False)
class Decoder:
    embedding: Linear
    rope: Rope | NoRope
    blocks: Sequence[Layer]
    norm: Normalization
    head: Linear | None  # None: tied to the embedding
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    logit_scale: float = 1.0  # before the cap
    input_scale: float = 1.0  # for embeddings that come with the prompt, such as a picture's
    positions: Linear | None = None  # learned, and added to the embeddings
    local_rope: Rope | None = None  # a second RoPE with fixed frequencies, for Gemma 3's windowed layers
    layer_inputs: LayerInputs | None = None
    streams: ResidualStreams | None = None  # if there are several residual streams: it merges them after the last block
    has_ngrams: bool = False  # whether a block, on any rank, has n-gram embeddings
    has_hash_routing: bool = False  # or picks its experts by the token

    def __call__(self, batch: Batch) -> Tensor:
        """The hidden states of the batch's output rows, before the final norm."""
        x = self.run_blocks(batch)
        return self.streams.read(x, batch.kernels)[0] if self.streams else x

    @property
    def residual_width(self) -> int:
        """Of what one block passes to the next."""
        return self.embedding.num_inputs * (self.streams.num_streams if self.streams else 1)

    @property
    def needs_token_ids(self) -> bool:
        """Whether anything but the embedding reads the tokens."""
        return bool(self.layer_inputs) or self.has_ngrams or self.has_hash_routing

    def run_blocks(self, batch: Batch) -> Tensor:
        """The last block's output for the batch's output rows."""
        x, between = self.embed(batch), batch.embeddings.between if batch.embeddings else None
        if self.streams:
            x = self.streams.expand(x, batch.kernels)
        if self.layer_inputs:
            batch = replace(batch, layer_inputs=self.layer_inputs(x, batch))
        for layer, block in enumerate(self.blocks):
            if between:
                between(layer, x)
            for tap in batch.taps:
                tap(layer, x)
            x = block.mix(x, batch, layer)
            if block is self.blocks[-1] and batch.output_rows is not None:
                x = batch.kernels.select(x, batch.output_rows)  # nothing reads the other rows from here on
                batch = self._select_inputs(batch, batch.output_rows)
            x = block.feed_forward(x, batch)
        return x

    def _select_inputs(self, batch: Batch, rows: Tensor) -> Batch:
        """Keep only some rows of what a feed-forward network reads besides its input."""
        if batch.layer_inputs is not None:
            batch = replace(batch, layer_inputs=batch.kernels.select(batch.layer_inputs, rows))
        if self.has_hash_routing:  # a CPU's `select` copies the bits into floats
            token_ids = batch.kernels.select(batch.rows.token_ids[:, None], rows).view(torch.int32)[:, 0]
            batch = replace(batch, rows=replace(batch.rows, token_ids=token_ids))
        return batch

    def embed(self, batch: Batch) -> Tensor:
        x = batch.kernels.embed(batch.rows.token_ids, self.embedding.matrix, self.embedding_scale)
        if batch.embeddings is not None:
            x.index_copy_(0, batch.embeddings.rows, (batch.embeddings.values * self.input_scale).to(x.dtype))
        if self.positions:
            batch.kernels.embed(batch.rows.positions, self.positions.matrix, 1.0, add_to=x)
        return x

    def normalize(self, kernels: Kernels, hidden: Tensor) -> Tensor:
        """The final norm, if the model has one."""
        return kernels.normalize(hidden, self.norm.norm) if self.norm.norm else hidden

    def logits(self, kernels: Kernels, hidden: Tensor) -> Tensor:
        norm = self.norm.norm if self.logit_scale == 1 else self._scaled_norm
        return kernels.logits(hidden, (self.head or self.embedding).matrix, norm, self.logit_cap)

    @cached_property
    def _scaled_norm(self) -> Norm:
        norm, scale = self.norm.norm, self.logit_scale
        return replace(norm, weight=norm.weight * scale, bias=None if norm.bias is None else norm.bias * scale)
