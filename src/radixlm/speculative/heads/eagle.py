"""The first EAGLE. Its head has the same structure as a multi-token head, with fewer norms."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.layers import Attention, Batch, Block, Decoder, RMSNorm, Rope
from radixlm.model_loader.weight_files import WeightFiles
from radixlm.model_loader.weight_names import WeightNames
from radixlm.models.family import head_dim, heads, mlp, rms
from radixlm.speculative.checkpoints import BORROWED, DraftCheckpoint, name_blocks
from radixlm.speculative.compatibility import check_sizes
from radixlm.speculative.heads.base import AutoregressiveHead, Columns, find_norm, store_block_keys


@dataclass(eq=False)
class FusingHead(AutoregressiveHead):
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

    def read_out(self, kernels: Kernels, hidden: Tensor) -> tuple[Tensor, Tensor]:
        body = self.body
        return kernels.logits(hidden, (body.head or body.embedding).matrix, None, body.logit_cap), hidden

    def store_keys(self, batch: Batch, features: Tensor) -> None:
        last = max(layer for layer, block in enumerate(self.blocks) if block.mixer.cache)
        store_block_keys(self.blocks[last], self._run(batch, features, self.blocks[:last]), batch, last)

    def _run(self, batch: Batch, features: Tensor, blocks: list[Block]) -> Tensor:
        x = batch.kernels.linear(self._embed(batch), self.fuse[0].matrix, find_norm(self.token_norm))
        batch.kernels.linear(features, self.fuse[1].matrix, find_norm(self.feature_norm), add_to=x)
        for layer, block in enumerate(blocks):
            block.mixer(x, batch, layer, find_norm(block.mixer_norm), x)  # type: ignore[arg-type]
            x = block.feed_forward(x, batch)
        return x


def read_eagle(c: Any, model: Decoder, files: WeightFiles | None) -> DraftCheckpoint:
    def has(name: str) -> bool:
        return files is not None and any(prefix + name in files for prefix in ("", "model."))

    check_sizes(model, c.hidden_size, c.vocab_size)

    def block(layer: int) -> Block:
        biases = (has(f"layers.{layer}.self_attn.{part}_proj.bias") for part in "qo")
        mixer = Attention.of(c.hidden_size, heads(c), bias=next(biases), out_bias=next(biases))
        return Block(mixer, mlp(c, c.hidden_act), rms(c) if layer else None, rms(c))  # type: ignore[arg-type]

    blocks = [block(layer) for layer in range(c.num_hidden_layers)]
    head = FusingHead(Columns.split(2, c.hidden_size, (c.hidden_size,), bias=has("fc.bias")), blocks)
    head.body = Decoder(model.embedding, Rope(c, head_dim(c)), blocks, model.norm, model.head)
    names = name_blocks() | {"fuse.{}": ("fc",)}
    unread = (*BORROWED, "*layers.0.input_layernorm.weight")  # which EAGLE skips, and some trainers save
    return DraftCheckpoint(head, WeightNames(names, prefixes={"": ("model.",)}, unread=unread), files)
