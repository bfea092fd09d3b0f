"""Gemma 4's assistant: a small Gemma 4 whose attention has only queries, and reads the model's own KV cache."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import InitVar, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.layers import Attention, Batch, Block, Decoder, Linear
from radixlm.model_loader.weight_files import WeightFiles
from radixlm.model_loader.weight_names import WeightNames
from radixlm.models import gemma4
from radixlm.speculative.checkpoints import DraftCheckpoint
from radixlm.speculative.compatibility import check_sizes
from radixlm.speculative.heads.base import AutoregressiveHead, Columns

ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
TOKEN_ORDER = "masked_embedding.token_ordering"


@dataclass(eq=False)
class TokenClusters:
    """Limits drafts to the tokens in the best few clusters of the vocabulary, as the assistant was trained to."""

    centroids: Linear
    top_k: int
    by_token: Tensor = field(repr=False)  # int64: each token's cluster

    def mask(self, kernels: Kernels, normalized: Tensor, logits: Tensor) -> None:
        scores = kernels.linear(normalized, self.centroids.matrix)
        is_left_out = torch.ones_like(scores, dtype=torch.bool).scatter_(1, scores.topk(self.top_k).indices, False)
        self.by_token = self.by_token.to(logits.device)
        logits.masked_fill_(is_left_out[:, self.by_token], -torch.inf)


@dataclass(eq=False)
class AssistantHead(AutoregressiveHead):
    """Every pass sees the same keys, and its queries are rotated for the position of the sequence's last token."""

    body: Decoder  # all its own. Its embedding serves only as the output head
    fuse: list[Columns]
    project: Linear  # to the next features
    clusters: TokenClusters | None
    sources: Sequence[int]  # for each block, the model's layer whose cache it reads
    model: InitVar[Decoder]  # whose embedding it borrows, and must not load again

    def __post_init__(self, model: Decoder) -> None:
        self._model = model

    @property
    def num_features(self) -> int:
        return self.fuse[1].num_inputs

    def __call__(self, batch: Batch, features: Tensor) -> Tensor:
        kernels = batch.kernels
        tokens = kernels.embed(batch.rows.token_ids, self._model.embedding.matrix, self._model.embedding_scale)
        x = kernels.linear(features, self.fuse[1].matrix, add_to=kernels.linear(tokens, self.fuse[0].matrix))
        for layer, block in enumerate(self.body.blocks):
            x = block.feed_forward(block.mix(x, batch, layer), batch)
        return kernels.normalize(x, self.body.norm.norm)

    def read_out(self, kernels: Kernels, hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits = kernels.logits(hidden, (self.body.head or self.body.embedding).matrix, None, None)
        if self.clusters:
            self.clusters.mask(kernels, hidden, logits)
        return logits, kernels.linear(hidden, self.project.matrix)


def read_assistant(config: Any, model: Decoder, files: WeightFiles | None, model_config: Any) -> DraftCheckpoint:
    c, theirs = deepcopy(config.get_text_config()), model_config.get_text_config()
    if theirs.model_type not in (family.model_type for family in gemma4.FAMILIES.values()):
        raise StartupError(f"it is an assistant for Gemma 4, and the model's type is {theirs.model_type!r}")
    width = config.backbone_hidden_size
    check_sizes(model, width, c.vocab_size)
    sources = [_find_source(c, layer, theirs) for layer in range(c.num_hidden_layers)]

    c.num_kv_shared_layers, c.tie_word_embeddings = 0, config.tie_word_embeddings
    body = gemma4.gemma4(c)
    for block in body.blocks:
        assert isinstance(block, Block) and isinstance(block.mixer, Attention)
        heads = block.mixer.heads
        # It attends from the position before the last token, and the model keeps only that token's window.
        window = heads.window and max(min(heads.window, theirs.sliding_window) - 1, 1)
        block.mixer = replace(block.mixer.sharing(0), heads=replace(heads, window=window), source=None)

    fuse = Columns.split(2, width, (c.hidden_size,), bias=False)
    clusters = _read_clusters(config, files) if config.use_ordered_embeddings else None
    head = AssistantHead(body, fuse, Linear(c.hidden_size, (width,)), clusters, sources, model)
    names = {f"body.{path}": parts for path, parts in gemma4.NAMES.items()}
    names |= {
        "body.blocks.{}.mixer.qkv": ("model.layers.{}.self_attn.q_proj",),
        "fuse.{}": ("pre_projection",),
        "project": ("post_projection",),
        "clusters.centroids": ("masked_embedding.centroids",),
    }
    return DraftCheckpoint(head, WeightNames(names, unread=(TOKEN_ORDER,)), files)


def _find_source(c: Any, layer: int, theirs: Any) -> int:
    """The model's last layer of the same type that has keys of its own."""
    kind, num_with_keys = c.layer_types[layer], theirs.num_hidden_layers - theirs.num_kv_shared_layers
    source = max((index for index in range(num_with_keys) if theirs.layer_types[index] == kind), default=None)
    if source is None:
        raise StartupError(f"it reads the keys of a {kind} layer, and the model has none; choose its own assistant")
    both = c.per_layer_config[layer], theirs.per_layer_config[source]
    wanted, found = (f"{each.num_key_value_heads} KV heads of size {each.head_dim}" for each in both)
    if wanted != found:
        raise StartupError(f"it reads {wanted} in {kind} layers, and the model has {found}; choose its own assistant")
    return source


def _read_clusters(config: Any, files: WeightFiles | None) -> TokenClusters:
    """The checkpoint lists the tokens cluster by cluster."""
    c, count, top_k = config.get_text_config(), config.num_centroids, config.centroid_intermediate_top_k
    stored, tokens = files.tensors.get(TOKEN_ORDER) if files else None, torch.arange(c.vocab_size)
    order = stored.read().long() if stored else tokens
    if (files and not stored) or not torch.equal(order.sort().values, tokens):
        raise StartupError(f"its tensor {TOKEN_ORDER} must list each of the {len(tokens)} tokens; download it again")
    if not 0 < top_k <= count or len(tokens) % count:
        raise StartupError("num_centroids must divide the vocabulary, and be at least the top k; fix its config.json")
    return TokenClusters(Linear(c.hidden_size, (count,)), top_k, order.argsort() // (len(tokens) // count))
