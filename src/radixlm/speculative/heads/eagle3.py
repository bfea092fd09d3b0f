"""EAGLE-3, in the layout of its authors and SpecForge, and in that of the `speculators` library."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.layers import Attention, Batch, Block, Decoder, Linear, RMSNorm
from radixlm.model_loader.weight_files import WeightFiles
from radixlm.model_loader.weight_names import PrefixedSource, WeightNames
from radixlm.models.family import heads, mlp, rms
from radixlm.speculative.checkpoints import (
    BORROWED,
    VOCABULARY_NAMES,
    DraftCheckpoint,
    build_body,
    find_window,
    name_blocks,
    read_section,
    read_vocabulary,
)
from radixlm.speculative.compatibility import check_sizes, check_tapped_layers
from radixlm.speculative.heads.base import AutoregressiveHead, Columns, LayerFusion, rotate_and_store, store_block_keys

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
PREFIXES = {"": ("model.",), "layers.0.": ("midlayer.", "model.midlayer.")}


@dataclass(eq=False)
class Eagle3Head(AutoregressiveHead):
    """Its first attention reads both the token and the features. The first block holds the features' columns."""

    fusion: LayerFusion
    token_norm: RMSNorm
    token_qkv: Columns
    blocks: list[Block]
    norm: RMSNorm
    embedding: Linear | None  # None: the model's, like the next
    head: Linear | None
    norms_residual: bool  # whether the residual stream starts from the normalised features
    norms_output: bool  # whether the next pass gets its features after the final norm

    @property
    def tapped_layers(self) -> Sequence[int]:
        return self.fusion.layers

    def tap(self, model: Decoder, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.fusion(model, batch)

    def __call__(self, batch: Batch, features: Tensor) -> Tensor:
        return self._run(batch, features, len(self.blocks))

    def read_out(self, kernels: Kernels, hidden: Tensor) -> tuple[Tensor, Tensor]:
        features = kernels.normalize(hidden, self.norm.norm) if self.norms_output else hidden
        return self.body.logits(kernels, hidden), features

    def store_keys(self, batch: Batch, features: Tensor) -> None:
        if last := len(self.blocks) - 1:
            store_block_keys(self.blocks[last], self._run(batch, features, last), batch, last)
        else:
            self._store_first(batch, features)

    def _run(self, batch: Batch, features: Tensor, num_blocks: int) -> Tensor:
        kernels, first = batch.kernels, self.blocks[0]
        assert isinstance(first.mixer, Attention)
        mixed = kernels.attend(self._store_first(batch, features), first.mixer.heads, batch.rows, batch.caches[0])
        x = kernels.normalize(features, first.mixer_norm.norm) if self.norms_residual else features
        x = first.feed_forward(kernels.linear(mixed, first.mixer.out.matrix, add_to=x), batch)
        for layer, block in enumerate(self.blocks[1:num_blocks], 1):
            x = block.feed_forward(block.mix(x, batch, layer), batch)
        return x

    def _store_first(self, batch: Batch, features: Tensor) -> Tensor:
        """Write the first block's KV cache, and return its queries."""
        first = self.blocks[0]
        assert isinstance(first.mixer, Attention)
        qkv = batch.kernels.linear(self._embed(batch), self.token_qkv.matrix, self.token_norm.norm)
        batch.kernels.linear(features, first.mixer.qkv.matrix, first.mixer_norm.norm, add_to=qkv)
        rotate_and_store(first.mixer, qkv, batch, 0)
        return qkv


def read_eagle3(c: Any, model: Decoder, files: WeightFiles | None) -> DraftCheckpoint:
    def has(name: str) -> bool:
        return files is not None and name in PrefixedSource(files, PREFIXES)

    def is_set(option: str) -> bool:
        return bool(read_section(c, "eagle_config").get(option, getattr(c, option, False)))

    def attention(layer: int) -> Attention:
        stem = f"layers.{layer}.self_attn."
        eps = c.rms_norm_eps if has(stem + "q_norm.weight") else None
        biases = {"bias": has(stem + "q_proj.bias"), "out_bias": has(stem + "o_proj.bias")}
        return Attention.of(hidden, heads(c, find_window(c, layer)), qk_norm_eps=eps, **biases)

    hidden, model_hidden = c.hidden_size, getattr(c, "target_hidden_size", None) or c.hidden_size
    check_sizes(model, model_hidden, c.vocab_size)
    layers, eps = _choose_layers(c, model), c.rms_norm_eps
    if is_set("norm_before_fc"):
        width = len(layers) * model_hidden
        fusion = LayerFusion(layers, [Linear(width, (hidden,), has("fc.bias"))], joint_norm=RMSNorm(width, eps))
    else:
        norms = [RMSNorm(model_hidden, eps) for _ in layers if is_set("fc_norm")]
        fusion = LayerFusion(layers, Columns.split(len(layers), model_hidden, (hidden,), bias=has("fc.bias")), norms)

    first, *others = map(attention, range(c.num_hidden_layers))
    token_qkv, feature_qkv = Columns.split(2, hidden, first.qkv.num_outputs, bias=first.qkv.bias)
    has_bias = has("layers.0.mlp.down_proj.bias")
    mixers = [replace(first, qkv=feature_qkv), *others]
    blocks = [Block(mixer, mlp(c, c.hidden_act, bias=has_bias), rms(c), rms(c)) for mixer in mixers]
    embedding, output, token_ids = read_vocabulary(c, model, files)
    options = is_set("norm_before_residual"), is_set("norm_output")
    head = Eagle3Head(fusion, rms(c), token_qkv, blocks, rms(c), embedding, output, *options)
    head.body, head.token_ids = build_body(c, model, blocks, head.norm, embedding, output), token_ids

    names = name_blocks() | VOCABULARY_NAMES
    names |= {
        "fusion.matrices.{}": ("fc",),
        "fusion.norms.{}": ("fc_norm.{}",),
        "fusion.joint_norm": ("input_norm",),
        "token_norm": ("layers.0.input_layernorm",),
        "token_qkv": tuple(part.format(0) for part in names["blocks.{}.mixer.qkv"]),
        "blocks.0.mixer_norm": ("layers.0.hidden_norm",),
    }
    unread = (*BORROWED, "*layers.[1-9].hidden_norm.weight")  # vLLM's further layers have this norm, and skip it
    return DraftCheckpoint(head, WeightNames(names, prefixes=PREFIXES, unread=unread), files)


def _choose_layers(c: Any, model: Decoder) -> list[int]:
    """The blocks whose inputs the head reads.

    At the top of a config the ids are these blocks, as in vLLM. Inside `eagle_config` they are the blocks whose outputs
    are read, as in SGLang, and so one less.
    """
    options, count = read_section(c, "eagle_config"), len(model.blocks)
    if not options.get("use_aux_hidden_state", True):
        raise StartupError("a head without auxiliary hidden states is not supported; use NGRAM or STANDALONE")
    if options.get(LAYER_IDS):
        return sorted(check_tapped_layers(model, options[LAYER_IDS], f"eagle_config.{LAYER_IDS}", are_outputs=True))
    given = getattr(c, LAYER_IDS, None) or [2, count // 2, count - 3]
    return sorted(check_tapped_layers(model, given, LAYER_IDS, are_outputs=False))
