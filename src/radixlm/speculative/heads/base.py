"""The interface of a draft head, and the layers that several kinds of head share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Norm
from radixlm.kernels.quantized import Quantized, Weight, dequantize
from radixlm.layers import Attention, Batch, Block, Decoder, Linear, RMSNorm
from radixlm.layers.gated_delta_net import GatedAttention
from radixlm.layers.weights import Part, WeightSource, prepare_parts, read_matrix, read_part


@dataclass(eq=False)
class Columns(Linear):
    """The columns of a matrix that read one of `count` concatenated vectors.

    Adding up their products spares the concatenation. The matrix's bias goes with the first vector.
    """

    index: int = field(kw_only=True)
    count: int = field(kw_only=True)

    @classmethod
    def split(cls, count: int, num_inputs: int, num_outputs: tuple[int, ...], *, bias: bool) -> list[Self]:
        return [cls(num_inputs, num_outputs, bias and not i, index=i, count=count) for i in range(count)]

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        sized = list(zip(parts, self.num_outputs, strict=True))
        own = [self._cut(read_matrix(source, part, size, self.count * self.num_inputs)) for part, size in sized]
        bias = torch.cat([read_part(source, part, "bias", (size,)) for part, size in sized]) if self.bias else None
        self.matrix = kernels.pack(prepare_parts(kernels, own), bias)

    def _cut(self, whole: Weight) -> Weight:
        first, end = self.index * self.num_inputs, (self.index + 1) * self.num_inputs
        if isinstance(whole, Quantized) and whole.can_cut(self.num_inputs):
            return whole.take_columns(first, end)
        return dequantize(whole)[:, first:end].contiguous()


@dataclass(eq=False)
class LayerFusion:
    """Projects the inputs of several of the model's blocks into one vector of features, for EAGLE-3 and DFlash."""

    layers: list[int]  # the number of blocks stands for the last block's output
    matrices: Sequence[Linear]  # one for each layer, or one for all if there is a `joint_norm`
    norms: Sequence[RMSNorm] = ()  # one for each layer, if any
    joint_norm: RMSNorm | None = None  # over the concatenation

    def __call__(self, model: Decoder, batch: Batch) -> tuple[Tensor, Tensor]:
        """See `DraftHead.tap`."""
        kernels, joint = batch.kernels, self.joint_norm
        features = kernels.empty(len(batch.rows.slots), joint.size) if joint else None

        def read(layer: int, x: Tensor) -> None:
            nonlocal features
            if layer not in self.layers:
                return
            index = self.layers.index(layer)
            if model.streams and layer < len(model.blocks):
                x = model.streams.average(x, kernels)
            if joint and features is not None:
                kernels.host_callback(partial(_copy_columns, index), features, x)
            else:
                norm = self.norms[index].norm if self.norms else None
                features = kernels.linear(x, self.matrices[index].matrix, norm, add_to=features)

        tapped = replace(batch, taps=(*batch.taps, read))
        if len(model.blocks) in self.layers:
            hidden, all_rows = run_for_all_rows(model, tapped)
            read(len(model.blocks), all_rows)
        else:
            hidden = model(tapped)
        assert features is not None
        return hidden, kernels.linear(features, self.matrices[0].matrix, joint.norm) if joint else features


class DraftHead(ABC):
    """Its dataclass fields are the layers that it loads. `body` also has those that it borrows from the model."""

    body: Decoder
    token_ids: Tensor | None = None  # int64: the model's id for each of the head's, if it has a smaller vocabulary

    @property
    def num_features(self) -> int:
        return self.body.embedding.num_inputs

    @property
    def tapped_layers(self) -> Sequence[int]:
        """The model's blocks whose inputs it reads."""
        return ()

    def tap(self, model: Decoder, batch: Batch) -> tuple[Tensor, Tensor]:
        """Run the model. Returns its hidden states for the batch's output rows, and the features of all rows."""
        hidden, all_rows = run_for_all_rows(model, batch)
        return hidden, model.normalize(batch.kernels, all_rows)

    def store_keys(self, batch: Batch, features: Tensor) -> None:
        """Run only as much of the head as is needed to write its KV cache, if it has one."""
        return


class AutoregressiveHead(DraftHead):
    """It makes one draft in each pass, from the features at a position and the token after that position.

    It also yields features of its own, which stand in for the model's in the next pass.
    """

    @abstractmethod
    def __call__(self, batch: Batch, features: Tensor) -> Tensor:
        """The hidden states from which `read_out` makes a draft. It may overwrite `features`."""

    @abstractmethod
    def read_out(self, kernels: Kernels, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The draft's logits, and the features for the next pass."""

    def _embed(self, batch: Batch) -> Tensor:
        return batch.kernels.embed(batch.rows.token_ids, self.body.embedding.matrix, 1.0)


def run_for_all_rows(model: Decoder, batch: Batch) -> tuple[Tensor, Tensor]:
    """The model's last hidden states: of the batch's output rows, and of all rows."""
    x = model(replace(batch, output_rows=None))
    return x if batch.output_rows is None else batch.kernels.select(x, batch.output_rows), x


def rotate_and_store(mixer: Attention, qkv: Tensor, batch: Batch, layer: int) -> None:
    """`qkv` may lack the queries."""
    norms = (mixer.query_norm.norm, mixer.key_norm.norm) if mixer.query_norm and mixer.key_norm else None
    heads = replace(mixer.heads, num_query=qkv.shape[1] // mixer.heads.dim - 2 * mixer.heads.num_kv)
    rotations = batch.rotations if mixer.rope else None
    batch.kernels.rotate_and_store(qkv, heads, norms, rotations, batch.rows, batch.caches[layer])


def store_block_keys(block: Block, x: Tensor, batch: Batch, layer: int) -> None:
    """Write a block's KV cache, without running its attention if that can be avoided."""
    mixer = block.mixer.attention if isinstance(block.mixer, GatedAttention) else block.mixer
    if isinstance(mixer, Attention):
        rotate_and_store(mixer, batch.kernels.linear(x, mixer.qkv.matrix, find_norm(block.mixer_norm)), batch, layer)
    else:
        block.mix(x, batch, layer)


def find_norm(layer: object) -> Norm | None:
    return layer.norm if isinstance(layer, RMSNorm) else None


def _copy_columns(index: int, wide: Tensor, x: Tensor) -> None:
    wide[:, index * x.shape[1] : (index + 1) * x.shape[1]] = x
