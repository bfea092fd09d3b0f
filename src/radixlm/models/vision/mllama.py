"""Llama 3.2 Vision (Mllama). A picture takes one position, and cross-attention layers read its tiles.

Those layers run in plain PyTorch between Llama's blocks, and only for sequences that have a picture.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.kernels.transfer import upload
from radixlm.layers import Attention, Block, Decoder, Embeddings, View
from radixlm.layers.weights import Part, WeightSource
from radixlm.media import images
from radixlm.model_loader.weight_names import Names
from radixlm.models import llama
from radixlm.models.family import Family, decoder, heads, mlp, rms
from radixlm.models.vision.tower import (
    CrossSpan,
    EncodedMedia,
    ProcessedMedia,
    VisionTower,
    create_module,
    vision_family,
)
from radixlm.types import Media

NUM_EXTRA_TOKENS = 8  # that have an embedding and no logit; the picture's is one
CROSS = "cross_layers."


class CrossKV(NamedTuple):
    pool: Tensor  # [cross layer, key or value, kv head, patch, dim]
    num_patches: int  # the rest are of tiles that pad the picture


class RowGroup(NamedTuple):
    """Consecutive rows that attend to the same pictures."""

    rows: range
    pools: list[Tensor]
    feeds_forward: bool


@dataclass(eq=False)
class MllamaTower(VisionTower):
    keeps_on_device = True
    shapes_earlier_text = True  # see `_divide`

    def __post_init__(self) -> None:
        from transformers.initialization import no_init_weights
        from transformers.models.mllama.modeling_mllama import MllamaCrossAttentionDecoderLayer

        c, text = self.config, self.config.text_config
        crossing = _list_cross_layers(text)
        if text.num_hidden_layers - 1 in crossing:
            raise StartupError("the model's last layer must not be one of cross_attention_layers; fix config.json")
        self.module = create_module(c)
        with no_init_weights():
            layers = {str(index): MllamaCrossAttentionDecoderLayer(text, index) for index in crossing}
        self.module.cross_layers = torch.nn.ModuleDict(layers)
        self._next_blocks = [layer - index for index, layer in enumerate(crossing)]
        self._kv_shape = text.num_key_value_heads, text.hidden_size // text.num_attention_heads
        self.markers = {"image": self._mark("<|image|>", c.image_token_index)}
        self._processor = self.settings.create_processor("mllama", "Mllama")
        if self._processor.max_image_tiles != c.vision_config.max_num_tiles:
            raise StartupError(f"this model's max_image_tiles must be {c.vision_config.max_num_tiles}")

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        super().load(kernels, source, parts)
        text = self.config.text_config
        table = source.read("model.embed_tokens.weight", (text.vocab_size + NUM_EXTRA_TOKENS, text.hidden_size))
        self._embedding = table[self.config.image_token_index][None].to("cpu", self.dtype, copy=True)

    def prepare(self, media: Media) -> ProcessedMedia:
        image = images.decode(media.data)
        if media.is_low_detail:
            image.thumbnail((self.config.vision_config.image_size,) * 2)
        inputs = self._processor([[image]], return_tensors="np")
        return ProcessedMedia([1], inputs["pixel_values"], (inputs["aspect_ratio_ids"], inputs["aspect_ratio_mask"]))

    def encode(self, prepared: ProcessedMedia) -> EncodedMedia:
        ids, mask = (torch.from_numpy(facts).to(self.device) for facts in prepared.facts)
        tower = self.module.vision_model(self._upload(prepared.pixels), aspect_ratio_ids=ids, aspect_ratio_mask=mask)
        states = self.module.multi_modal_projector(tower.last_hidden_state).flatten(0, -2)
        num_heads, dim = self._kv_shape
        pool = states.new_empty(len(self._next_blocks), 2, num_heads, len(states), dim)
        for (keys, values), layer in zip(pool, self.module.cross_layers.values(), strict=True):
            attention = layer.cross_attn
            keys.copy_(attention.k_norm(attention.k_proj(states).view(-1, num_heads, dim)).transpose(0, 1))
            values.copy_(attention.v_proj(states).view(-1, num_heads, dim).transpose(0, 1))
        if pool.is_cuda:  # the encoder cache may evict it with a step in flight
            pool.record_stream(torch.cuda.default_stream(self.device))
        tiles = prepared.facts[1]
        return EncodedMedia(self._embedding, memory=CrossKV(pool, len(states) // tiles.size * int(tiles.sum())))

    def count_kept_bytes(self, num_features: int) -> int:
        num_patches = self.config.vision_config.max_num_tiles * self.module.vision_model.num_patches
        return int(len(self._next_blocks) * 2 * np.prod(self._kv_shape) * num_patches * self.dtype.itemsize)

    def scale_scratch(self, prepared: ProcessedMedia) -> float:
        return 1  # every picture is padded to the most tiles

    def add_cross_attention(self, embeddings: Embeddings, spans: Iterable[CrossSpan]) -> Embeddings:
        """The cross-attention layers run before the blocks that follow them."""
        stretches = sorted((each for span in spans for each in _divide(span)), key=lambda each: not each.feeds_forward)
        rows = upload(np.array([row for each in stretches for row in each.rows], np.int64), self.device)
        num_fed = sum(len(each.rows) for each in stretches if each.feeds_forward)

        def between(block: int, x: Tensor) -> None:
            for index, layer in enumerate(self.module.cross_layers.values()):
                if self._next_blocks[index] == block:
                    y = x.index_select(0, rows).to(self.dtype)
                    y += layer.cross_attn_attn_gate.tanh() * self._attend(layer, index, y, stretches)
                    fed = y[:num_fed]
                    fed += layer.cross_attn_mlp_gate.tanh() * layer.mlp(layer.post_attention_layernorm(fed))
                    x.index_copy_(0, rows, y.to(x.dtype))

        return embeddings._replace(between=between)

    def _attend(self, layer: Any, index: int, x: Tensor, stretches: list[RowGroup]) -> Any:
        attention, (num_heads, dim) = layer.cross_attn, self._kv_shape
        queries = attention.q_norm(attention.q_proj(layer.input_layernorm(x)).view(len(x), num_heads, -1, dim))
        out = []
        for stretch, part in zip(stretches, queries.split([len(each.rows) for each in stretches]), strict=True):
            pools = [pool[index] for pool in stretch.pools]
            keys, values = (pools[0] if len(pools) == 1 else torch.cat(pools, dim=2)).split(1)
            grouped = part.transpose(0, 1).reshape(1, num_heads, -1, dim)  # the queries of a kv head, as its rows
            seen = functional.scaled_dot_product_attention(grouped, keys, values)
            out.append(seen.reshape(num_heads, len(part), -1).transpose(0, 1).flatten(1))
        return attention.o_proj(torch.cat(out))

    def _read(self, source: WeightSource, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.startswith(CROSS):
            return source.read(f"model.layers.{name.removeprefix(CROSS)}", shape)
        return super()._read(source, name, shape)


def _divide(span: CrossSpan) -> Iterator[RowGroup]:
    """A position sees the last picture up to it, and those that came directly before that one.

    In transformers, text before the first picture attends to every tile of all of them, and skips only the MLP.
    """
    positions = [position for position, _ in span.files]
    seen: list[Tensor] = []
    for index, (first, end) in enumerate(pairwise([0, *positions, span.end]), start=-1):
        if index >= 0:
            pool, num_patches = span.files[index][1]
            seen = [*(seen if index and positions[index - 1] == first - 1 else ()), pool[:, :, :, :num_patches]]
        offset = span.first_row - span.start
        if rows := range(max(first, span.start) + offset, min(end, span.end) + offset):
            yield RowGroup(rows, seen or [memory.pool for _, memory in span.files], bool(seen))


def _list_cross_layers(c: Any) -> list[int]:
    return sorted({layer for layer in c.cross_attention_layers if layer < c.num_hidden_layers})


def text_model(c: Any) -> Decoder:
    def block(layer: int) -> Block:
        return Block(Attention.of(c.hidden_size, heads(c)), mlp(c, c.hidden_act), rms(c), rms(c))

    c, num_crossing = copy.copy(c), len(_list_cross_layers(c))
    c.num_hidden_layers -= num_crossing
    return decoder(c, block, rms(c))


class _Renumbered(str):
    """A weight name that skips the cross-attention layers when it turns a block's index into a layer number."""

    layers: list[int]

    def format(self, *indices: Any, **unused: Any) -> str:
        return str(self).format(*(self.layers[index] for index in indices))


def text_names(c: Any) -> Names:
    def renumbered(name: Part) -> _Renumbered:
        result = _Renumbered(name)
        result.layers = [layer for layer in range(c.num_hidden_layers) if layer not in c.cross_attention_layers]
        return result

    embedding = View("model.embed_tokens", range(c.vocab_size), c.vocab_size + NUM_EXTRA_TOKENS)
    return {path: tuple(map(renumbered, parts)) for path, parts in llama.NAMES.items()} | {"embedding": (embedding,)}


TEXT = {"mllama_text_model": Family("mllama_text_model", text_model, text_names)}
FAMILIES = {"MllamaForConditionalGeneration": vision_family("mllama", MllamaTower, TEXT)}
