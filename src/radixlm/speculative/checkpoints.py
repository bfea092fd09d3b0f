"""A drafter's checkpoint: how it is loaded, and the config fields and tensor names that heads have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from radixlm.checkpoint.quantization import Scheme
from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.kernels.quantized import Quantized
from radixlm.layers import Decoder, Linear, RMSNorm, Rope, VocabEmbedding
from radixlm.layers.weights import Part, QuantizedSource, WeightSource
from radixlm.model_loader.loader import DummyWeights, fill, open_source
from radixlm.model_loader.unused_weights import check_unread
from radixlm.model_loader.weight_files import WeightFiles
from radixlm.model_loader.weight_names import Names, WeightNames
from radixlm.models import qwen
from radixlm.models.family import head_dim
from radixlm.speculative.heads.base import DraftHead

# Copies of the model's tensors, and the maps between the two vocabularies.
BORROWED = ("*embed_tokens.weight", "*shared_head.head.weight", "verifier_*", "d2t", "t2d")
VOCABULARY_NAMES: dict[str, tuple[Part, ...]] = {
    "norm": ("norm",),
    "embedding": ("embed_tokens",),
    "head": ("lm_head",),
}


@dataclass(frozen=True)
class Refitted:
    """A source whose tensors have the names and the vocabulary that a drafter's layers ask for."""

    source: WeightSource
    renamed: tuple[str, str]
    vocabulary: tuple[int, int]

    def __contains__(self, name: str) -> bool:
        return self._rename(name) in self.source

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        stored, wanted = self.vocabulary
        if not self._resizes(shape):
            return self.source.read(self._rename(name), shape)
        rows = self.source.read(name, (stored, *shape[1:]))[:wanted]
        return torch.cat([rows, rows.mean(dim=0, keepdim=True).expand(wanted - len(rows), *shape[1:])])

    def read_quantized(self, name: str, shape: tuple[int, ...], transposed: bool = False) -> Quantized | None:
        if isinstance(self.source, QuantizedSource) and not self._resizes(shape):
            return self.source.read_quantized(self._rename(name), shape, transposed)
        return None

    def _rename(self, name: str) -> str:
        return name.replace(*self.renamed)

    def _resizes(self, shape: tuple[int, ...]) -> bool:
        return self.vocabulary[0] != self.vocabulary[1] == shape[0]


@dataclass(frozen=True)
class DraftCheckpoint:
    """A drafter's layers, not yet loaded."""

    layers: Decoder | DraftHead
    names: Names
    files: WeightFiles | None  # None: its weights are made up
    renamed: tuple[str, str] = ("", "")  # a prefix in `names`, and the one under which those tensors are stored
    vocabulary: tuple[int, int] = (0, 0)  # the rows that are stored, and those that are wanted
    scheme: Scheme | None = None

    @property
    def body(self) -> Decoder:
        return self.layers.body if isinstance(self.layers, DraftHead) else self.layers

    def load(self, kernels: Kernels) -> None:
        naming, files, scheme = WeightNames(self.names), self.files, self.scheme
        if files is None:
            fill(self.layers, naming, kernels, DummyWeights(kernels.device))
        else:
            source = open_source(files, naming, scheme, kernels.device)
            fill(self.layers, naming, kernels, Refitted(source, self.renamed, self.vocabulary))
            check_unread(files, naming)
        if isinstance(self.layers, DraftHead) and self.layers.token_ids is not None:
            self.layers.token_ids = self.layers.token_ids.to(kernels.device)


def name_blocks() -> dict[str, tuple[Part, ...]]:
    """The names of a head's blocks, which are those of Llama and Qwen3 without `model.`."""
    blocks = {path: parts for path, parts in qwen.NAMES.items() if path.startswith("blocks.")}
    return {path: tuple(str(part).removeprefix("model.") for part in parts) for path, parts in blocks.items()}


def read_section(c: Any, name: str) -> dict[str, Any]:
    """The part of a config that holds an algorithm's own options."""
    if not isinstance(section := getattr(c, name, None) or {}, dict):
        raise StartupError(f"its {name} must be a JSON object; fix its config.json")
    return section


def find_window(c: Any, layer: int) -> int | None:
    kinds = getattr(c, "layer_types", None)
    return getattr(c, "sliding_window", None) if kinds and kinds[layer] == "sliding_attention" else None


def read_vocabulary(
    c: Any, model: Decoder, files: WeightFiles | None
) -> tuple[Linear | None, Linear | None, Tensor | None]:
    """A head's embedding and output head, unless it borrows the model's, and its `DraftHead.token_ids`."""

    def has(module: str) -> bool:
        return any(name.removeprefix("model.").startswith(f"{module}.") for name in (files.tensors if files else ()))

    num_tokens = getattr(c, "draft_vocab_size", None) or c.vocab_size
    is_as_wide = c.hidden_size == model.embedding.num_inputs
    embedding = VocabEmbedding(c.hidden_size, (c.vocab_size,)) if has("embed_tokens") or not is_as_wide else None
    if not has("lm_head") and (c.tie_word_embeddings or (num_tokens == c.vocab_size and is_as_wide)):
        return embedding, None, None
    return embedding, VocabEmbedding(c.hidden_size, (num_tokens,)), _read_token_ids(files, num_tokens, c.vocab_size)


def build_body(
    c: Any, model: Decoder, blocks: Sequence[Any], norm: RMSNorm, embedding: Linear | None, output: Linear | None
) -> Decoder:
    """A head's `DraftHead.body`, from its own layers and those of the model."""
    output = output or (embedding if c.tie_word_embeddings else None) or model.head or model.embedding
    return Decoder(embedding or model.embedding, Rope(c, head_dim(c), partial=True), blocks, norm, output)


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
