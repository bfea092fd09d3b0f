"""Builds embedding, reward and classification models: a family's decoder, a pooling mode, and a dense head."""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.layers import Attention, Decoder, NoRope
from radixlm.layers.encoder import BertEncoder
from radixlm.layers.pooling_head import Dense
from radixlm.model_loader.weight_names import Names, WeightNames
from radixlm.models import bert
from radixlm.models.family import Family, find_two_way_option
from radixlm.models.registry import find_family, list_families
from radixlm.models.sentence_transformers import EmbeddingPipeline, Mode, apply_files, name_activation
from radixlm.models.vision.tower import VisionDecoder
from radixlm.types import Pooling

# Any decoder may come without a head, or with transformers' classification head. Reward heads differ by publisher.
VARIANT = re.compile(r"(\w+?)((?:Text)?Model|ForSequenceClassification|(?:(?<=^Qwen2)|(?<=^InternLM2))ForRewardModel)")
ROBERTA_HEAD = ("classifier.dense", "classifier.out_proj")
BARE_PREFIXES = ("model.", "transformer.")  # that a checkpoint without an output head may lack


@dataclass(eq=False)
class PoolingModel:
    body: Decoder
    head: list[Dense]
    names: Names
    modes: tuple[Mode, ...]
    is_two_way: bool  # bidirectional attention, so a prompt cannot be chunked
    context_length: int
    description: Pooling

    @property
    def reuses_prefixes(self) -> bool:
        """The prefix cache holds no hidden states, so it helps only a causal model that pools the last token."""
        return self.modes == ("lasttoken",) and not self.is_two_way


def build_pooling(args: ServerArgs, checkpoint: Checkpoint) -> PoolingModel | None:
    """None if the checkpoint is to be served as a model that generates."""
    config, c = checkpoint.config, checkpoint.text_config
    architecture = str((config.architectures or [""])[0])
    if (family := _find_body(architecture, config, args)) is None:
        return None
    body = replace(family.build(config), head=None)
    if isinstance(body, VisionDecoder) and body.tower.speech:
        raise StartupError("a speech model gives no embeddings; remove --is-embedding")
    is_encoder = isinstance(body, BertEncoder)
    is_two_way = is_encoder or find_two_way_option(c) is not None
    if is_encoder and config.dtype != torch.bfloat16:
        config.dtype = torch.float16  # for a GPU: their states are small, and bfloat16 would only round them more

    head = _build_head(architecture, config, c.hidden_size)
    pipeline = EmbeddingPipeline(
        ("cls",) if is_encoder else ("lasttoken",), head, not head, activation=_find_activation(config)
    )
    labels = tuple(str(config.id2label.get(i, f"LABEL_{i}")) for i in range(head[-1].num_outputs)) if head else ()
    apply_files(config, args, pipeline, is_classifier=bool(labels))
    activation = name_activation(pipeline.activation) if labels and pipeline.activation else "Identity"
    if activation not in ("Identity", "Sigmoid"):
        raise StartupError(f"scores that pass through {activation} are not supported; use Identity or Sigmoid")

    limits = [checkpoint.context_length, pipeline.max_length, args.max_prefill_tokens if is_two_way else None]
    limits.append(body.rope.num_positions if isinstance(body.rope, NoRope) else None)
    context_length = args.context_length or min(filter(None, limits))
    if is_two_way and not is_encoder:
        _make_bidirectional(body, c, context_length)
    skips_padding = architecture.endswith("ForSequenceClassification") and not is_two_way
    description = Pooling(
        size=pipeline.head[-1].num_outputs if pipeline.head else len(pipeline.modes) * c.hidden_size,
        is_normalized=pipeline.is_normalized,
        labels=labels,
        is_multi_label=getattr(config, "problem_type", None) == "multi_label_classification",
        squashes_scores=activation == "Sigmoid",
        prefix=pipeline.prefix,
        lowercases=pipeline.lowercases,
        has_segments=is_encoder and c.type_vocab_size > 1,
        pad_token_id=getattr(c, "pad_token_id", None) if skips_padding else None,
    )
    names = _rename(family.find_names(config))
    return PoolingModel(body, pipeline.head, names, pipeline.modes, is_two_way, context_length, description)


def _find_body(architecture: str, config: Any, args: ServerArgs) -> Family | None:
    families, body = list_families(), None
    if architecture not in families and (variant := VARIANT.fullmatch(architecture)):
        causal = (families.get(variant[1] + suffix) for suffix in ("ForCausalLM", "LMHeadModel"))
        body = next((family for family in causal if family and family.model_type == config.model_type), None)
    if not (body or args.is_embedding or architecture in bert.FAMILIES):
        return None
    if args.model_impl == "transformers":
        raise StartupError("--model-impl transformers only generates; leave it out to serve a model that pools")
    return body or find_family(config)


def _build_head(architecture: str, config: Any, hidden: int) -> list[Dense]:
    if architecture == "Qwen2ForRewardModel":
        return [Dense("score.0", hidden, hidden, activation="ReLU"), Dense("score.2", hidden, 1)]
    if architecture == "InternLM2ForRewardModel":
        return [Dense("v_head", hidden, 1, bias=False)]
    if not architecture.endswith("ForSequenceClassification"):
        return []
    if architecture not in bert.FAMILIES:
        return [Dense("score", hidden, config.num_labels, bias=False)]
    first, second = ("pooler.dense", "classifier") if config.model_type == "bert" else ROBERTA_HEAD
    return [Dense(first, hidden, hidden, activation="Tanh"), Dense(second, hidden, config.num_labels)]


def _find_activation(config: Any) -> str | None:
    """A cross-encoder's activation, which earlier releases of sentence-transformers kept in config.json."""
    own = getattr(config, "sentence_transformers", None)
    named = own.get("activation_fn") if isinstance(own, dict) else None
    path = named or getattr(config, "sbert_ce_default_activation_function", None)
    return str(path) if path else None


def _make_bidirectional(body: Decoder, c: Any, context_length: int) -> None:
    own_window = None
    if c.model_type == "gemma3_text" and c.use_bidirectional_attention:
        # EmbeddingGemma sees half of its sliding_window to each side. The config class halves it, and older releases
        # of transformers also add the token itself.
        own_window = c.sliding_window + 2 - type(c)(use_bidirectional_attention=True, sliding_window=2).sliding_window
    for block in body.blocks:
        if type(mixer := block.mixer) is not Attention or mixer.heads.alibi:
            raise StartupError("two-way attention is not supported for this architecture; use a causal model")
        if (window := mixer.heads.window) and not own_window and window < context_length:
            raise StartupError(
                f"two-way attention in a sliding window is not supported; set --context-length to {window} or less"
            )
        mixer.heads = replace(mixer.heads, window=window and own_window, two_way=True)


def _rename(names: Names) -> WeightNames:
    """A family's weight names, for a decoder that is the `body` of a `PoolingModel`."""
    own = WeightNames(names)
    output_head = [f"{part}.*" for part in own.get("head", ()) if isinstance(part, str)]
    return WeightNames(
        {f"body.{path}": parts for path, parts in own.items()} | {"head.{}": ()},
        prefixes={**own.prefixes, **{prefix: (*own.prefixes.get(prefix, ()), "") for prefix in BARE_PREFIXES}},
        unread=(*own.unread, *output_head),
        derived=own.derived,
    )
