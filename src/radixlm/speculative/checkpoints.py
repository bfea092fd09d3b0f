"""Draft models and heads as they are published: their configs, and the names of their tensors."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from radixlm.checkpoint import Checkpoint
from radixlm.checkpoint.quantization import Scheme
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.kernels.quantized import Quantized
from radixlm.layers import Attention, Block, Decoder, Linear, Rope, VocabEmbedding
from radixlm.layers.weights import Part, WeightSource
from radixlm.model_loader.loader import DummyWeights, fill, open_source
from radixlm.model_loader.quantized_weights import QuantizedWeights
from radixlm.model_loader.tied_embeddings import use_stored_head
from radixlm.model_loader.unused_weights import check_unread
from radixlm.model_loader.weight_files import WeightFiles, open_weights
from radixlm.model_loader.weight_names import Names, PrefixedSource, WeightNames
from radixlm.model_runner.recurrent_states import find_recurrent
from radixlm.models import llama
from radixlm.models.family import head_dim, heads, mlp, require, rms
from radixlm.models.moe_blocks import V3_TYPES
from radixlm.models.registry import find_family, open_model
from radixlm.speculative.heads import Columns, DraftHead, Eagle3Head, FusingHead

MAX_VOCABULARY_PADDING = 1024  # by which two models with one tokenizer may differ
QWEN_TYPES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
WITH_HEADS = "DeepSeek V3, GLM-4.5 to 4.7, Qwen3-Next and Qwen3.5"
FIRST_BLOCK = "model.layers.0."
BORROWED = ("*embed_tokens.weight", "*shared_head.head.weight", "d2t", "t2d")


@dataclass(frozen=True)
class Refitted:
    """A source whose tensors have the names and the vocabulary that a drafter's layers ask for."""

    source: WeightSource
    first_block: str
    vocabulary: tuple[int, int]
    stays_quantized: bool

    def __contains__(self, name: str) -> bool:
        return self._rename(name) in self.source

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        stored, wanted = self.vocabulary
        if not self._resizes(shape):
            return self.source.read(self._rename(name), shape)
        rows = self.source.read(name, (stored, *shape[1:]))[:wanted]
        return torch.cat([rows, rows.mean(dim=0, keepdim=True).expand(wanted - len(rows), *shape[1:])])

    def read_quantized(self, name: str, shape: tuple[int, ...], transposed: bool = False) -> Quantized | None:
        if isinstance(self.source, QuantizedWeights) and self.stays_quantized and not self._resizes(shape):
            return self.source.read_quantized(self._rename(name), shape, transposed)
        return None

    def _rename(self, name: str) -> str:
        return name.replace(FIRST_BLOCK, self.first_block)

    def _resizes(self, shape: tuple[int, ...]) -> bool:
        return self.vocabulary[0] != self.vocabulary[1] == shape[0]


@dataclass(frozen=True)
class DraftCheckpoint:
    """A drafter's layers, not yet loaded."""

    layers: Decoder | DraftHead
    names: Names
    files: WeightFiles | None  # None: its weights are made up
    first_block: str = FIRST_BLOCK  # the prefix under which it is stored
    vocabulary: tuple[int, int] = (0, 0)  # the rows that are stored, and those that are wanted
    scheme: Scheme | None = None

    @property
    def body(self) -> Decoder:
        return self.layers.body if isinstance(self.layers, DraftHead) else self.layers

    def load(self, kernels: Kernels, *, stays_quantized: bool) -> None:
        naming, files, scheme = WeightNames(self.names), self.files, self.scheme
        if files is None:
            fill(self.layers, naming, kernels, DummyWeights(kernels.device))
        else:
            source = open_source(files, naming, scheme, kernels.device)
            fill(self.layers, naming, kernels, Refitted(source, self.first_block, self.vocabulary, stays_quantized))
            check_unread(files, naming)
        if isinstance(self.layers, DraftHead) and self.layers.token_ids is not None:
            self.layers.token_ids = self.layers.token_ids.to(kernels.device)


def has_own_head(checkpoint: Checkpoint) -> bool:
    """Whether its family's checkpoints may come with a multi-token head."""
    return checkpoint.text_config.model_type in (*V3_TYPES, *QWEN_TYPES)


def read_draft_checkpoint(algorithm: str, args: ServerArgs, checkpoint: Checkpoint, model: Decoder) -> DraftCheckpoint:
    if path := args.speculative_draft_model_path:
        own = {"revision": args.speculative_draft_model_revision, "json_model_override_args": "{}"}
        args = replace(args, model_path=path, context_length=None, model_impl="auto", **own)  # type: ignore[arg-type]
    elif not has_own_head(checkpoint):
        raise StartupError(
            f"--speculative-algorithm {algorithm} needs --speculative-draft-model-path; only {WITH_HEADS} have heads "
            "of their own"
        )
    try:
        files = None if args.load_format == "dummy" else open_weights(args)
        if algorithm == "NEXTN":
            head = _nextn(checkpoint.config, model, files)
            return replace(head, scheme=(open_model(args) if path else checkpoint).scheme)
        read = {"STANDALONE": _standalone, "EAGLE": _eagle, "EAGLE3": _eagle3}[algorithm]
        draft = open_model(args)
        return replace(read(draft.config, model, files), scheme=draft.scheme)
    except StartupError as error:
        raise StartupError(f"the drafter {args.model_path!r} cannot be used: {error}") from error


def _standalone(c: Any, model: Decoder, files: WeightFiles | None) -> DraftCheckpoint:
    text, wanted = c.get_text_config(), model.embedding.num_outputs[0]
    stored, text.vocab_size = text.vocab_size, wanted
    if abs(stored - wanted) > MAX_VOCABULARY_PADDING:
        raise StartupError(f"it has {stored} tokens and the model {wanted}; choose one with the model's tokenizer")
    family = find_family(c)
    draft = family.build(c)
    if find_recurrent(draft) or type(draft) is not Decoder:
        raise StartupError(
            "it has recurrent layers or a vision tower; choose a plain text model, or use NEXTN or NGRAM"
        )
    names = family.find_names(c)
    use_stored_head(draft, names, files.tensors if files else {})
    return DraftCheckpoint(draft, names, files, vocabulary=(stored, wanted))


def _check_sizes(c: Any, model: Decoder, hidden_size: int) -> None:
    theirs, ours = (model.embedding.num_inputs, *model.embedding.num_outputs), (hidden_size, c.vocab_size)
    if theirs != ours:
        raise StartupError(
            f"it was trained for a hidden size and vocabulary of {ours}, and the model has {theirs}; choose the "
            "model's own head"
        )


def _block_names(prefix: str) -> dict[str, tuple[Part, ...]]:
    """Llama's names for a block, under another prefix."""
    blocks = {path: parts for path, parts in llama.NAMES.items() if path.startswith("blocks.")}
    return {path: tuple(str(p).replace("model.layers.{}.", prefix) for p in parts) for path, parts in blocks.items()}


def _eagle(c: Any, model: Decoder, files: WeightFiles | None) -> DraftCheckpoint:
    def has(name: str) -> bool:
        return files is not None and any(prefix + name in files for prefix in ("", "model."))

    if has("midlayer.hidden_norm.weight"):
        raise StartupError("it is an EAGLE3 head; give --speculative-algorithm EAGLE3")
    _check_sizes(c, model, c.hidden_size)

    def block(layer: int) -> Block:
        biases = (has(f"layers.{layer}.self_attn.{part}_proj.bias") for part in "qo")
        mixer = Attention.of(c.hidden_size, heads(c), bias=next(biases), out_bias=next(biases))
        return Block(mixer, mlp(c, c.hidden_act), rms(c) if layer else None, rms(c))  # type: ignore[arg-type]

    blocks = [block(layer) for layer in range(c.num_hidden_layers)]
    head = FusingHead(Columns.split(2, c.hidden_size, (c.hidden_size,), bias=has("fc.bias")), blocks)
    head.body = Decoder(model.embedding, Rope(c, head_dim(c)), blocks, model.norm, model.head)
    names = _block_names("layers.{}.") | {"fuse.{}": ("fc",)}
    unread = (*BORROWED, "*layers.0.input_layernorm.weight")  # which EAGLE skips, and some trainers save
    return DraftCheckpoint(head, WeightNames(names, prefixes={"": ("model.",)}, unread=unread), files)


def _eagle3(c: Any, model: Decoder, files: WeightFiles | None) -> DraftCheckpoint:
    prefixes = {"": ("model.",), "midlayer.": ("layers.0.", "model.layers.0.")}

    def has(name: str) -> bool:
        return files is not None and name in PrefixedSource(files, prefixes)

    if files and not has("midlayer.hidden_norm.weight"):
        raise StartupError("it is not an EAGLE3 head; give another --speculative-algorithm")
    require(c, num_hidden_layers=1, norm_before_residual=False, norm_before_fc=False, fc_norm=False, norm_output=False)
    hidden, model_hidden = c.hidden_size, getattr(c, "target_hidden_size", None) or c.hidden_size
    _check_sizes(c, model, model_hidden)
    if model.input_scale != 1:
        raise StartupError("the model scales its residual stream, which is not supported; use NGRAM or STANDALONE")

    shape, num_tokens = heads(c), getattr(c, "draft_vocab_size", None)
    q, kv = shape.num_query * shape.dim, shape.num_kv * shape.dim
    owns_embedding = has("embed_tokens.weight") or hidden != model_hidden
    owns_head = has("lm_head.weight") or bool(num_tokens and not c.tie_word_embeddings)
    head = Eagle3Head(
        _choose_layers(c, len(model.blocks)),
        shape,
        Columns.split(3, model_hidden, (hidden,), bias=has("fc.bias")),
        rms(c),
        rms(c),
        Columns.split(2, hidden, (q, kv, kv), bias=has("midlayer.self_attn.q_proj.bias")),
        Linear(q, (hidden,), has("midlayer.self_attn.o_proj.bias")),
        rms(c),
        mlp(c, c.hidden_act),
        rms(c),
        VocabEmbedding(hidden, (c.vocab_size,)) if owns_embedding else None,
        VocabEmbedding(hidden, (num_tokens or c.vocab_size,)) if owns_head else None,
    )
    output = head.head or (None if head.embedding else model.head)
    block = Block(head, head.ffn, head.feature_norm, head.ffn_norm)  # type: ignore[arg-type]  # for its cache
    head.body = Decoder(head.embedding or model.embedding, Rope(c, head_dim(c)), [block], head.norm, output)
    if head.head:
        head.token_ids = _read_token_ids(files, head.head.num_outputs[0], c.vocab_size)
    own = {path.removeprefix("blocks.{}."): parts for path, parts in _block_names("midlayer.").items()}
    names = own | {
        "fuse.{}": ("fc",),
        "token_norm": own["mixer_norm"],
        "feature_norm": ("midlayer.hidden_norm",),
        "qkv.{}": own["mixer.qkv"],
        "out": own["mixer.out"],
        "norm": ("norm",),
        "embedding": ("embed_tokens",),
        "head": ("lm_head",),
    }
    return DraftCheckpoint(head, WeightNames(names, prefixes=prefixes, unread=BORROWED), files)


def _choose_layers(c: Any, num_layers: int) -> list[int]:
    """The blocks whose inputs an EAGLE3 head reads. A config names the blocks before them."""
    options = getattr(c, "eagle_config", None) or {}
    given = options.get("eagle_aux_hidden_state_layer_ids") or getattr(c, "eagle_aux_hidden_state_layer_ids", None)
    layers = sorted({layer + 1 for layer in given} if given else {2, num_layers // 2, num_layers - 3})
    if (
        len(layers) != 3
        or not 0 <= layers[0] <= layers[-1] < num_layers
        or not options.get("use_aux_hidden_state", True)
    ):
        raise StartupError(
            f"it must read the outputs of three of the model's first {num_layers - 1} layers; set "
            "eagle_config.eagle_aux_hidden_state_layer_ids in its config.json"
        )
    return layers


def _read_token_ids(files: WeightFiles | None, count: int, vocab_size: int) -> Tensor | None:
    """`d2t` holds what to add to each of the head's ids."""
    if files is None:
        return torch.arange(count) if count < vocab_size else None
    stored = files.tensors.get("d2t")
    if stored is None and count == vocab_size:
        return None
    if stored is not None and stored.shape == (count,) and stored.dtype in (torch.int64, torch.int32):
        token_ids = torch.arange(count) + stored.read()
        if token_ids.min() >= 0 and token_ids.max() < vocab_size:
            return token_ids
    raise StartupError(f"its tensor d2t must map {count} tokens into the model's {vocab_size}; download it again")


def _nextn(config: Any, model: Decoder, files: WeightFiles | None) -> DraftCheckpoint:
    """Its block is like the model's last one with attention. Only the first of several heads is used."""
    config = deepcopy(config)
    c, family = config.get_text_config(), find_family(config)
    if c.model_type in QWEN_TYPES:
        c.num_hidden_layers, c.layer_types, offset = 1, ["full_attention"], 1.0
        prefix, fuse = "mtp.layers.0.", "mtp.fc"
        norms = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    elif c.model_type in V3_TYPES:
        is_apart = files is not None and "model.layers.0.eh_proj.weight" in files
        prefix, offset = f"model.layers.{0 if is_apart else c.num_hidden_layers}.", 0.0
        fuse, *norms = (prefix + name for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))
        c.num_hidden_layers += 1
    else:
        raise StartupError(f"NEXTN is for {WITH_HEADS}; give another --speculative-algorithm")
    if files is not None and f"{fuse}.weight" not in files:
        raise StartupError(f"it has no multi-token head ({fuse}.weight); give another --speculative-algorithm")

    block = family.build(config).blocks[-1]
    assert isinstance(block, Block)
    columns = Columns.split(2, c.hidden_size, (c.hidden_size,), bias=False)
    head = FusingHead(columns, [block], rms(c, offset), rms(c, offset), rms(c, offset))
    head.body = Decoder(model.embedding, model.rope, [block], model.norm, model.head)
    own = {"fuse.{}": fuse, **dict(zip(("token_norm", "feature_norm", "norm"), norms, strict=True))}
    names = {**family.find_names(config), **{path: (name,) for path, name in own.items()}}
    return DraftCheckpoint(head, WeightNames(names, unread=("*",)), files, first_block=prefix)
