"""Embeddings, classification and reranking: builds the requests of a pooling model, and reads its vectors."""

from __future__ import annotations

import time
from array import array
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from radixlm.engine.frontend.engine_client import IndexedOutput
from radixlm.engine.frontend.input_processor import InputProcessor, RequestGroup
from radixlm.engine.frontend.inputs import CallOptions
from radixlm.engine.frontend.outputs import Result
from radixlm.engine.frontend.prompts import PromptBatch, PromptProcessor
from radixlm.engine.frontend.unsupported_fields import POOLING, Refusals
from radixlm.errors import EngineError, RequestError
from radixlm.text.tokenizer import Tokenizer, encode_in_groups
from radixlm.types import EngineInfo, Pooling

MAX_PAIR_CHARS = 2**27  # of one call, in which a query counts once for each document

Pair = tuple[str, str]
Dimensions = Annotated[int, Meta(ge=1)]


class PoolingOptions(CallOptions):
    UNSUPPORTED: ClassVar[Refusals] = POOLING


class EncodeInput(PoolingOptions):
    text: str | list[str] | None = None
    input_ids: Any = None
    dimensions: Dimensions | None = None

    def prompts(self) -> PromptBatch:
        return PromptBatch.of("input_ids", self.input_ids) if self.text is None else PromptBatch.of("text", self.text)


class PairsInput(PoolingOptions):
    pairs: Annotated[list[Pair], Meta(min_length=1)]


class PoolingCall:
    """The requests of one call, and the ways to read their outputs."""

    def __init__(
        self, group: RequestGroup, model: Pooling, dimensions: int | None = None, *, applies_sigmoid: bool = False
    ) -> None:
        self.group = group
        self.model = model
        self._dimensions = dimensions
        self._applies_sigmoid = applies_sigmoid
        self._start_time = time.monotonic()

    def vectors(self, outputs: list[IndexedOutput]) -> NDArray[np.float32]:
        """[prompt, number]"""
        rows = {index: output.hidden_states for index, output in outputs if output.hidden_states}
        if len(rows) < len(self.group.requests):
            raise EngineError("the request was aborted", 503)
        vectors = np.frombuffer(b"".join(rows[index] for index in sorted(rows)), np.float32).reshape(len(rows), -1)
        if not np.isfinite(vectors).all():
            raise EngineError("the model's output is not finite; start it with --dtype bfloat16 or float32")
        if self._dimensions and self._dimensions < self.model.size:
            vectors = vectors[:, : self._dimensions]
            if self.model.is_normalized:
                vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return sigmoid(vectors) if self._applies_sigmoid else vectors

    def probabilities(self, outputs: list[IndexedOutput]) -> NDArray[np.float32]:
        """[prompt, label]. A softmax, or a sigmoid if there is one label or the model is multi-label."""
        logits = self.vectors(outputs)
        if self.model.is_multi_label or self.model.size == 1:
            return sigmoid(logits)
        return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)))

    def results(self, outputs: list[IndexedOutput]) -> list[Result]:
        """SGLang's `{embedding, meta_info}` for each prompt."""
        by_index, latency = dict(outputs), time.monotonic() - self._start_time
        vectors = self.vectors(outputs).tolist()
        return [
            {
                "embedding": vectors[index],
                "meta_info": {
                    "id": request.rid,
                    "finish_reason": {"type": "length", "length": 0},
                    "prompt_tokens": len(request.prompt),
                    "cached_tokens": by_index[index].num_cached_tokens,
                    "weight_version": by_index[index].weight_version,
                    "e2e_latency": latency,
                },
            }
            for index, request in enumerate(self.group.requests)
        ]

    def whole(self, outputs: list[IndexedOutput]) -> Result | list[Result]:
        results = self.results(outputs)
        return results if self.group.is_batch else results[0]

    def scores(self, outputs: list[IndexedOutput]) -> list[Result]:
        """`results`, with each pair's one number in place of a vector."""
        return [result | {"embedding": result["embedding"][0]} for result in self.results(outputs)]


class PoolingProcessor:
    def __init__(self, ready: EngineInfo, tokenizer: Tokenizer | None, processor: InputProcessor) -> None:
        self._ready = ready
        self._processor = processor
        self._backend = tokenizer.backend if tokenizer else None

    @property
    def model(self) -> Pooling:
        if self._ready.pooling is None:
            self._processor.require_generation()  # a speech model has an answer of its own
            problem = "this model generates text; serve an embedding or reward model, or add --is-embedding"
            raise RequestError("model", problem)
        return self._ready.pooling

    def encode(self, batch: PromptBatch, options: CallOptions, dimensions: int | None) -> PoolingCall:
        model, field, values = self.model, batch.field, batch.values
        if dimensions and model.labels:
            raise RequestError("dimensions", "a classifier's logits cannot be shortened; leave it out")
        if dimensions and dimensions > model.size:
            raise RequestError("dimensions", f"the model's embeddings have only {model.size}")
        reader = self._choose_reader(options)
        prompts = (
            self._tokenize(reader, [values]) if field == "text" else (self._check(reader, field, x) for x in values)
        )
        group = self._processor.process_pooled(field, prompts, len(values), options, is_batch=batch.is_batch)
        return PoolingCall(group, model, dimensions)

    def score_pairs(self, pairs: list[Pair], options: CallOptions) -> PoolingCall:
        if len((model := self.model).labels) != 1:
            gives = f"{model.size} logits" if model.labels else "embeddings"
            raise RequestError("model", f"this model gives {gives}; reranking needs a cross-encoder with one score")
        if sum(len(query) + len(document) for query, document in pairs) > MAX_PAIR_CHARS:
            raise RequestError("text", f"the pairs of a call may have {MAX_PAIR_CHARS} characters; split it")
        prompts = self._tokenize(self._choose_reader(options), [list(column) for column in zip(*pairs, strict=True)])
        group = self._processor.process_pooled("text", prompts, len(pairs), options, is_batch=True)
        return PoolingCall(group, model, applies_sigmoid=model.squashes_scores)

    def _choose_reader(self, options: CallOptions) -> PromptProcessor:
        return self._processor.prompts.truncating(options.truncate_prompt_tokens, options.truncation_side == "left")

    def _tokenize(self, reader: PromptProcessor, columns: list[list[str]]) -> Iterator[array[int]]:
        """`columns` are the texts, or the first and the second texts of pairs."""
        model, columns = self.model, [reader.check_texts(texts) for texts in columns]
        assert self._backend is not None  # or the texts were refused
        columns[0] = [model.prefix + text for text in columns[0]]
        if model.lowercases:
            columns = [[text.lower() for text in texts] for texts in columns]
        rows: list[Any] = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
        for encoding in encode_in_groups(self._backend, [rows[i] for i in reader.find_suspects(*columns)]):
            self._check(reader, "text", encoding.ids)
        for encoding in encode_in_groups(self._backend, rows):
            kept = _truncate(encoding, reader) if reader.truncates and len(encoding) > reader.max_tokens else None
            prompt = self._check(reader, "text", encoding.ids if kept is None else np.array(encoding.ids)[kept])
            if model.has_segments and len(columns) > 1:
                ids = np.frombuffer(prompt, np.intc)
                ids[np.array(encoding.type_ids)[slice(None) if kept is None else kept][: len(ids)] > 0] += (
                    self._ready.vocab_size
                )
            yield prompt

    def _check(self, reader: PromptProcessor, field: str, ids: Any) -> array[int]:
        prompt = reader.check(field, ids)
        if prompt[-1] == (pad := self.model.pad_token_id):
            del prompt[np.flatnonzero(np.frombuffer(prompt, np.intc) != pad).max(initial=0) + 1 :]
        return prompt


def _truncate(encoding: Any, reader: PromptProcessor) -> NDArray[np.bool_]:
    """Which tokens to keep: the special ones, and of two texts the shorter one whole if it fits in half the room."""
    owners = np.array([-1 if owner is None else owner for owner in encoding.sequence_ids])
    kept = owners < 0
    room = max(reader.max_tokens - int(kept.sum()), 0)
    shorter, longer = sorted((np.flatnonzero(owners == owner) for owner in (0, 1)), key=len)
    share = min(len(shorter), room // 2)
    for positions, count in (shorter, share), (longer, room - share):
        kept[(positions[::-1] if reader.keeps_end else positions)[:count]] = True
    return np.asarray(kept)


def sigmoid(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
