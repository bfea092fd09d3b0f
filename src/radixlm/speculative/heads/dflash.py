"""DFlash and DFlash2, in the layout of their authors and in that of the `speculators` library.

The head reads a block of rows: the sequence's last token, and a mask token in the place of each draft. The rows attend
to each other and to the context, whose keys and values are projected straight from the model's features. DFlash2 adds
short convolutions over the block, and a selector that makes each draft depend on the one before.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.kernels.operands import Norm
from radixlm.layers import Attention, Batch, Decoder, GatedMLP, Linear, RMSNorm, VocabEmbedding
from radixlm.layers.weights import Part, Weighted, WeightSource
from radixlm.model_loader.weight_files import WeightFiles
from radixlm.model_loader.weight_names import WeightNames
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
from radixlm.speculative.heads.base import Columns, DraftHead, LayerFusion, rotate_and_store

UNSUPPORTED_OPTIONS = ("sample_from_anchor", "markov_rank", "projector_type")  # as in DSpark and Domino heads


class BlockRows(NamedTuple):
    """Describes the rows of a pass, which holds one block for each sequence. All are int32 [row]."""

    token_ids: Tensor
    offsets: Tensor  # within the block
    ends: Tensor  # the position of the block's last row


@dataclass(eq=False)
class BaseTaps(Weighted):
    """The fixed part of a `BlockConvolution`'s taps. It is named by its tensor, not a module."""

    shape: tuple[int, int, int]  # (before or after the sublayer, tap, channel)
    values: Tensor = field(init=False, repr=False)

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        self.values = source.read(str(parts[0]), self.shape).to(kernels.device, torch.float32, copy=True)


@dataclass(eq=False)
class BlockConvolution:
    """Causal, depthwise convolutions over a block's rows, before and after a sublayer.

    Each row adds to the fixed taps a correction for every group of channels, which it projects from its input.
    """

    base: BaseTaps
    projection: Linear

    def before(self, kernels: Kernels, x: Tensor, norm: Norm, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The sublayer's input, and the corrections for `after`."""
        y = kernels.normalize(x, norm)
        corrections = kernels.linear(y, self.projection.matrix)
        kernels.host_callback(lambda y, *rest: y.copy_(self._convolve(0, y, *rest)), y, corrections, offsets)
        return y, corrections

    def after(self, kernels: Kernels, y: Tensor, corrections: Tensor, offsets: Tensor, add_to: Tensor) -> None:
        kernels.host_callback(lambda x, *rest: x.add_(self._convolve(1, *rest)), add_to, y, corrections, offsets)

    def _convolve(self, side: int, x: Tensor, corrections: Tensor, offsets: Tensor) -> Tensor:
        num_taps = self.base.shape[1]
        corrections = corrections.view(len(x), 2, num_taps, -1, 1)[:, side]
        taps = (self.base.values[side].view(num_taps, corrections.shape[2], -1) + corrections).flatten(2)
        y = x * taps[:, 0]
        for tap in range(1, num_taps):
            y.addcmul_(x.roll(tap, 0).masked_fill_(offsets[:, None] < tap, 0), taps[:, tap])
        return y


@dataclass(eq=False)
class DFlashBlock:
    mixer: Attention
    ffn: GatedMLP
    mixer_norm: RMSNorm
    ffn_norm: RMSNorm
    context_kv: Linear  # the mixer's matrices for keys and values, without that for queries
    is_causal: bool
    mixer_conv: BlockConvolution | None
    ffn_conv: BlockConvolution | None

    def __call__(self, x: Tensor, batch: Batch, layer: int, rows: BlockRows) -> None:
        """Update the residual stream `x`."""
        attend = partial(self._attend, layer, rows)
        sublayers = (attend, self.mixer_norm, self.mixer_conv), (self.ffn, self.ffn_norm, self.ffn_conv)
        for sublayer, norm, conv in sublayers:
            if conv:
                y, corrections = conv.before(batch.kernels, x, norm.norm, rows.offsets)
                conv.after(batch.kernels, sublayer(y, batch, None, None), corrections, rows.offsets, x)
            else:
                sublayer(x, batch, norm.norm, x)

    def _attend(
        self, layer: int, rows: BlockRows, x: Tensor, batch: Batch, norm: Norm | None, add_to: Tensor | None
    ) -> Tensor:
        """Each row is a span of its own. It sees the whole block by attending from the block's last position."""
        kernels, mixer = batch.kernels, self.mixer
        qkv = kernels.linear(x, mixer.qkv.matrix, norm)
        rotate_and_store(mixer, qkv, batch, layer)
        attending = batch.rows if self.is_causal else replace(batch.rows, positions=rows.ends)
        mixed = kernels.attend(qkv, mixer.heads, attending, batch.caches[layer])
        return kernels.linear(mixed, mixer.out.matrix, add_to=add_to)


@dataclass(eq=False)
class Codebook(VocabEmbedding):
    """A vector for each token. Checkpoints name it with or without `.weight`."""

    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None:
        name = str(parts[0]) if str(parts[0]) in source else f"{parts[0]}.weight"
        self.matrix = kernels.pack_vocabulary(source.read(name, (*self.num_outputs, self.num_inputs)))


@dataclass(eq=False)
class CandidateSelector:
    """Rescores a row's best `top_k` tokens, by a low-rank product of the row, the token before, and the candidate."""

    projection: Linear
    predecessors: Codebook
    successors: Codebook
    top_k: int

    def rescore(self, kernels: Kernels, logits: Tensor, projected: Tensor, previous: Tensor) -> Tensor:
        """Logits in which only the candidates are finite. `previous` is int32 [row]."""
        best, candidates = logits.topk(self.top_k)
        context = kernels.embed(previous, self.predecessors.matrix, 1.0).float() * projected
        vectors = kernels.embed(candidates.flatten().int(), self.successors.matrix, 1.0).view(*best.shape, -1)
        return torch.full_like(logits, -torch.inf).scatter_(1, candidates, best + (vectors * context[:, None]).sum(2))


@dataclass(eq=False)
class DFlashHead(DraftHead):
    fusion: LayerFusion
    feature_norm: RMSNorm
    blocks: list[DFlashBlock]
    norm: RMSNorm
    embedding: Linear | None  # None: the model's, like the next
    head: Linear | None
    selector: CandidateSelector | None
    mask_token_id: int
    block_size: int  # that it was trained with: the drafts, plus one

    @property
    def tapped_layers(self) -> Sequence[int]:
        return self.fusion.layers

    def tap(self, model: Decoder, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.fusion(model, batch)

    def store_keys(self, batch: Batch, features: Tensor) -> None:
        context = batch.kernels.normalize(features, self.feature_norm.norm)
        for layer, block in enumerate(self.blocks):
            rotate_and_store(block.mixer, batch.kernels.linear(context, block.context_kv.matrix), batch, layer)

    def __call__(self, batch: Batch, rows: BlockRows) -> Tensor:
        """The hidden states before the final norm. `store_keys` later replaces the block's keys in the cache."""
        x = batch.kernels.embed(rows.token_ids, self.body.embedding.matrix, self.body.embedding_scale)
        for layer, block in enumerate(self.blocks):
            block(x, batch, layer, rows)
        return x


@dataclass(frozen=True)
class DFlashOptions:
    """Reads a config's fields from `dflash_config`, or else from its top."""

    config: Any

    def get(self, name: str, default: Any = None) -> Any:
        value = read_section(self.config, "dflash_config").get(name, getattr(self.config, name, None))
        return default if value is None else value

    def integer(self, name: str, default: int | None = None, low: int = 1, high: int = 1 << 20) -> int:
        if type(value := self.get(name, default)) is not int or not low <= value <= high:
            raise StartupError(f"its {name} must be a whole number from {low} to {high}; fix its config.json")
        return value

    def number(self, name: str, default: float) -> float:
        if not isinstance(value := self.get(name, default), int | float) or value < 0:
            raise StartupError(f"its {name} must be a number that is not negative; fix its config.json")
        return float(value)


def read_dflash(c: Any, model: Decoder, files: WeightFiles | None) -> DraftCheckpoint:
    options = DFlashOptions(c)
    model_hidden = options.get("target_hidden_size", c.hidden_size)
    check_sizes(model, model_hidden, c.vocab_size, options.get("num_target_layers"))
    if variant := next(filter(options.get, UNSUPPORTED_OPTIONS), None):
        raise StartupError(f"its config's {variant} is not supported; use a plain DFlash or DFlash2 head")
    if given := options.get("aux_hidden_state_layer_ids"):
        layers = check_tapped_layers(model, given, "aux_hidden_state_layer_ids", are_outputs=False)
    else:
        given = options.get("target_layer_ids") or _spread_layers(len(model.blocks), c.num_hidden_layers)
        layers = check_tapped_layers(model, given, "target_layer_ids", are_outputs=True)

    embedding, output, token_ids = read_vocabulary(c, model, files)
    head = DFlashHead(
        fusion=LayerFusion(layers, Columns.split(len(layers), model_hidden, (c.hidden_size,), bias=False)),
        feature_norm=rms(c),
        blocks=[_build_block(c, options, layer) for layer in range(c.num_hidden_layers)],
        norm=rms(c),
        embedding=embedding,
        head=output,
        selector=_build_selector(c, options) if options.get("selector_rank") else None,
        mask_token_id=options.integer("mask_token_id", low=0, high=c.vocab_size - 1),
        block_size=options.integer("block_size", 16, low=2),
    )
    head.token_ids = token_ids
    head.body = replace(
        build_body(c, model, head.blocks, head.norm, embedding, output),
        embedding_scale=options.number("input_embedding_scale", 1),
        logit_cap=options.number("final_logit_softcapping", 0) or None,
        logit_scale=options.number("output_multiplier", 1),
    )
    return DraftCheckpoint(head, WeightNames(_list_names(), prefixes={"": ("model.",)}, unread=BORROWED), files)


def _build_block(c: Any, options: DFlashOptions, layer: int) -> DFlashBlock:
    """Unless the config says otherwise, a layer is causal if it has a sliding window."""
    geometry, bias = heads(c, find_window(c, layer)), options.get("attention_bias", False)
    mixer = Attention.of(c.hidden_size, geometry, bias=bias, out_bias=bias, qk_norm_eps=c.rms_norm_eps)
    context_kv, kinds = Linear(c.hidden_size, mixer.qkv.num_outputs[1:], bias), options.get("layer_types")
    by_default = kinds and kinds[layer] == "sliding_attention" and not options.get("sliding_window_non_causal")
    is_causal = bool(options.get("is_causal", options.get("causal", by_default)))
    convolutions = (_build_convolution(c, options) if options.get("conv_kernel_size") else None for _ in range(2))
    return DFlashBlock(mixer, mlp(c, c.hidden_act), rms(c), rms(c), context_kv, is_causal, *convolutions)


def _build_convolution(c: Any, options: DFlashOptions) -> BlockConvolution:
    num_taps, hidden = options.integer("conv_kernel_size"), c.hidden_size
    num_groups, rest = divmod(hidden, options.integer("conv_group_size"))
    if rest:
        raise StartupError("its conv_group_size must divide its hidden_size; fix its config.json")
    return BlockConvolution(BaseTaps((2, num_taps, hidden)), Linear(hidden, (2 * num_taps * num_groups,)))


def _build_selector(c: Any, options: DFlashOptions) -> CandidateSelector:
    rank, top_k = options.integer("selector_rank"), options.integer("selector_top_k", high=c.vocab_size)
    codebooks = Codebook(rank, (c.vocab_size,)), Codebook(rank, (c.vocab_size,))
    return CandidateSelector(Linear(c.hidden_size, (rank,)), *codebooks, top_k)


def _spread_layers(num_model_layers: int, count: int) -> list[int]:
    """The layers that are read if a config names none: one for each of the head's, evenly spaced."""
    if count == 1:
        return [num_model_layers // 2]
    return [round(1 + index * (num_model_layers - 4) / (count - 1)) for index in range(count)]


def _list_names() -> dict[str, tuple[Part, ...]]:
    names = name_blocks() | VOCABULARY_NAMES
    for ours, theirs in ("mixer_conv", "attention_conv"), ("ffn_conv", "mlp_conv"):
        names[f"blocks.{{}}.{ours}.base"] = (f"layers.{{}}.{theirs}.base_kernel",)
        names[f"blocks.{{}}.{ours}.projection"] = (f"layers.{{}}.{theirs}.kernel_projection",)
    return names | {
        "blocks.{}.context_kv": names["blocks.{}.mixer.qkv"][1:],
        "fusion.matrices.{}": ("fc",),
        "feature_norm": ("hidden_norm",),
        "selector.projection": ("candidate_selector.hidden_projection",),
        "selector.predecessors": ("candidate_selector.predecessor_codebook",),
        "selector.successors": ("candidate_selector.successor_codebook",),
    }
