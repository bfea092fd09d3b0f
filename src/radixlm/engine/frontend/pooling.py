"""Calls to a model that pools: texts, ids or pairs in, and a vector for each out. For `Engine` and the routes alike."""

from __future__ import annotations

import time
from array import array
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import tokenizers
from msgspec import Meta, Struct
from numpy.typing import NDArray

from radixlm.config import ServerArgs
from radixlm.engine.frontend.engine_client import IndexedOutput
from radixlm.engine.frontend.input_processor import InputProcessor, RequestGroup
from radixlm.engine.frontend.inputs import Count, GenerateInput, Label, Priority
from radixlm.engine.frontend.outputs import Result
from radixlm.engine.frontend.prompts import split_prompts
from radixlm.errors import EngineError, RequestError
from radixlm.text.tokenizer import Tokenizer, encode_in_groups
from radixlm.types import Pooling, Ready

MAX_PAIR_CHARS = 2**27  # of one call, in which a query counts once for each document
MEDIA = ("image_data", "audio_data", "video_data")

Pair = tuple[str, str]
Dimensions = Annotated[int, Meta(ge=1)]


class Common(Struct, frozen=True, kw_only=True):
    """The fields of every call to a model that pools."""

    rid: Label | list[Label] | None = None
    priority: Priority = 0
    data_parallel_rank: Count | None = None
    extra_key: Label | list[Label | None] | None = None
    cache_salt: Label | list[Label | None] | None = None
    lora_path: Any = None

    def __post_init__(self) -> None:
        if any(self.lora_path) if isinstance(self.lora_path, list) else self.lora_path:
            raise RequestError("lora_path", "a model that pools takes no adapters; merge the adapter into it")

    def common(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Common.__struct_fields__}


class EncodeCall(Common, frozen=True, kw_only=True):
    text: str | list[str] | None = None
    input_ids: Any = None
    dimensions: Dimensions | None = None


class PairsCall(Common, frozen=True, kw_only=True):
    pairs: Annotated[list[Pair], Meta(min_length=1)]


class Pooled:
    """A checked call, and what its outputs mean."""

    def __init__(
        self, order: RequestGroup, model: Pooling, dimensions: int | None = None, *, squashed: bool = False
    ) -> None:
        self.group = order
        self.model = model
        self._dimensions = dimensions
        self._squashed = squashed
        self._start_time = time.monotonic()

    def vectors(self, updates: list[IndexedOutput]) -> NDArray[np.float32]:
        """[prompt, number]"""
        rows = {index: output.hidden_states for index, output in updates if output.hidden_states}
        if len(rows) < len(self.group.requests):
            raise EngineError("the request was aborted", 503)
        vectors = np.frombuffer(b"".join(rows[index] for index in sorted(rows)), np.float32).reshape(len(rows), -1)
        if not np.isfinite(vectors).all():
            raise EngineError("the model's output is not finite; start it with --dtype bfloat16 or float32")
        if self._dimensions and self._dimensions < self.model.size:
            vectors = vectors[:, : self._dimensions]
            if self.model.is_normalized:
                vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return sigmoid(vectors) if self._squashed else vectors

    def probabilities(self, updates: list[IndexedOutput]) -> NDArray[np.float32]:
        """[prompt, label]. Labels compete, unless there is only one or the model says that they do not."""
        logits = self.vectors(updates)
        if self.model.is_multi_label or self.model.size == 1:
            return sigmoid(logits)
        return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)))

    def results(self, updates: list[IndexedOutput]) -> list[Result]:
        """SGLang's `{embedding, meta_info}` for each prompt."""
        outputs, latency = dict(updates), time.monotonic() - self._start_time
        return [
            {
                "embedding": vector,
                "meta_info": {
                    "id": request.rid,
                    "finish_reason": {"type": "length", "length": 0},
                    "prompt_tokens": len(request.prompt),
                    "cached_tokens": outputs[index].num_cached_tokens,
                    "weight_version": outputs[index].weight_version,
                    "e2e_latency": latency,
                },
            }
            for index, (request, vector) in enumerate(
                zip(self.group.requests, self.vectors(updates).tolist(), strict=True)
            )
        ]

    def whole(self, updates: list[IndexedOutput]) -> Result | list[Result]:
        results = self.results(updates)
        return results if self.group.is_batch else results[0]

    def scores(self, updates: list[IndexedOutput]) -> list[Result]:
        """`results`, with each pair's one number in place of a vector."""
        return [result | {"embedding": result["embedding"][0]} for result in self.results(updates)]


class Pooler:
    def __init__(self, args: ServerArgs, ready: Ready, tokenizer: Tokenizer | None, intake: InputProcessor) -> None:
        self._ready = ready
        self._intake = intake
        self._backend = tokenizer.backend if tokenizer else None
        if self._backend and ready.pooling and args.allow_auto_truncate:
            # The tokenizer cuts a text, since it knows which special tokens must stay at the end.
            self._backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
            self._backend.enable_truncation(max(ready.max_length, self._backend.num_special_tokens_to_add(True) + 2))

    @property
    def model(self) -> Pooling:
        if self._ready.pooling is None:
            problem = "this model generates text; serve an embedding or reward model, or add --is-embedding"
            raise RequestError("model", problem)
        return self._ready.pooling

    def encode(self, call: EncodeCall) -> Pooled:
        model = self.model
        if call.dimensions and model.labels:
            raise RequestError("dimensions", "a classifier's logits cannot be shortened; leave it out")
        if call.dimensions and call.dimensions > model.size:
            raise RequestError("dimensions", f"the model's embeddings have only {model.size}")
        field = "input_ids" if call.text is None and call.input_ids is not None else "text"
        inputs, is_batch = split_prompts(field, getattr(call, field))
        prompts = self._tokenize([inputs]) if field == "text" else (self._check(field, ids) for ids in inputs)
        order = self._intake.order_pooled(
            GenerateInput(**call.common()), field, prompts, len(inputs), is_batch=is_batch
        )
        return Pooled(order, model, call.dimensions)

    def score_pairs(self, call: PairsCall) -> Pooled:
        model, pairs = self.model, call.pairs
        if len(model.labels) != 1:
            gives = f"{model.size} logits" if model.labels else "embeddings"
            raise RequestError("model", f"this model gives {gives}; reranking needs a cross-encoder with one score")
        if sum(len(query) + len(document) for query, document in pairs) > MAX_PAIR_CHARS:
            raise RequestError("text", f"the pairs of a call may have {MAX_PAIR_CHARS} characters; split it")
        prompts = self._tokenize([list(column) for column in zip(*pairs, strict=True)])
        order = self._intake.order_pooled(GenerateInput(**call.common()), "text", prompts, len(pairs), is_batch=True)
        return Pooled(order, model, squashed=model.squashes_scores)

    def _tokenize(self, columns: list[list[str]]) -> Iterator[array[int]]:
        """`columns` are the texts, or the first and the second texts of pairs."""
        model, columns = self.model, [self._intake.prompts.check_texts(texts) for texts in columns]
        assert self._backend is not None  # or the texts were refused
        columns[0] = [model.prefix + text for text in columns[0]]
        if model.lowercases:
            columns = [[text.lower() for text in texts] for texts in columns]
        rows: list[Any] = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
        for encoding in encode_in_groups(
            self._backend, [rows[i] for i in self._intake.prompts.find_suspects(*columns)]
        ):
            self._check("text", encoding.ids)
        for encoding in encode_in_groups(self._backend, rows):
            prompt = self._check("text", encoding.ids)
            if model.has_segments and len(columns) > 1:
                ids = np.frombuffer(prompt, np.intc)
                ids[np.array(encoding.type_ids[: len(ids)]) > 0] += self._ready.vocab_size
            yield prompt

    def _check(self, field: str, ids: Any) -> array[int]:
        prompt = self._intake.prompts.check(field, ids)
        if prompt[-1] == (pad := self.model.pad_token_id):
            del prompt[np.flatnonzero(np.frombuffer(prompt, np.intc) != pad).max(initial=0) + 1 :]
        return prompt


def refuse_media(fields: dict[str, Any]) -> None:
    for name in (*MEDIA, "input_embeds"):
        if fields.get(name) is not None:
            raise RequestError(name, "only text and token ids can be pooled; leave it out")


def sigmoid(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
