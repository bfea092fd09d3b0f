"""The routes of models that pool: SGLang's `/encode`, `/classify` and reranking, and OpenAI's embeddings."""

from __future__ import annotations

import base64
import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.engine_client import IndexedOutput
from radixlm.engine.frontend.inputs import Label, parse
from radixlm.engine.frontend.pooling import Common, Dimensions, EncodeCall, PairsCall, Pooled, refuse_media
from radixlm.errors import RequestError
from radixlm.server.generation import respelled
from radixlm.server.http_flow import Unstreamed, respond

FOREIGN_IDS = " (LangChain sends ids from OpenAI's vocabulary unless check_embedding_ctx_length=False)"

routes = APIRouter()


class InputBody(Common, frozen=True, kw_only=True):
    input: Any  # a text or token ids, or a list of either
    model: Label = "default"


class EmbeddingBody(InputBody, frozen=True, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Dimensions | None = None


class Passage(Struct, frozen=True):
    text: str


class RerankBody(Common, frozen=True, kw_only=True):
    query: str
    documents: Annotated[list[str | Passage], Meta(min_length=1)]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = True


class EncodeReply(Unstreamed):
    def __init__(self, frontend: Frontend, body: dict[str, Any]) -> None:
        refuse_media(body)
        pooled = frontend.pooler.encode(parse(body, EncodeCall))
        self.group, self.whole = pooled.group, pooled.whole


class EmbeddingReply(Unstreamed):
    def __init__(self, frontend: Frontend, body: dict[str, Any]) -> None:
        self._own = parse(body, EmbeddingBody)
        self._pooled = _pool_input(frontend, self._own, self._own.dimensions)
        self.group = self._pooled.group

    def whole(self, updates: list[IndexedOutput]) -> dict[str, Any]:
        vectors = self._pooled.vectors(updates)
        if self._own.encoding_format == "base64":
            embeddings = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
        else:
            embeddings = vectors.tolist()
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(embeddings)]
        return _listing(self._own, self._pooled, data)


class ClassifyReply(Unstreamed):
    def __init__(self, frontend: Frontend, body: dict[str, Any]) -> None:
        if not frontend.pooler.model.labels:
            raise RequestError("model", "this model gives embeddings and has no labels; use /v1/embeddings")
        self._own = parse(body, InputBody)
        self._pooled = _pool_input(frontend, self._own, None)
        self.group = self._pooled.group

    def whole(self, updates: list[IndexedOutput]) -> dict[str, Any]:
        labels = self._pooled.model.labels
        data = [
            {"index": index, "label": labels[probs.argmax()], "probs": probs.tolist(), "num_classes": len(labels)}
            for index, probs in enumerate(self._pooled.probabilities(updates))
        ]
        stamp = {"id": f"classify-{self.group.id}", "created": int(time.time())}
        return stamp | _listing(self._own, self._pooled, data)


class RerankReply(Unstreamed):
    def __init__(self, frontend: Frontend, body: dict[str, Any]) -> None:
        self._own = own = parse(body, RerankBody)
        self._documents = [each if isinstance(each, str) else each.text for each in own.documents]
        pairs = [(own.query, document) for document in self._documents]
        with respelled({"text": "documents"}):
            self._pooled = frontend.pooler.score_pairs(PairsCall(pairs=pairs, **own.common()))
        self.group = self._pooled.group

    def whole(self, updates: list[IndexedOutput]) -> list[dict[str, Any]]:
        ranked = sorted(enumerate(self._pooled.scores(updates)), key=lambda entry: -entry[1]["embedding"])
        return [
            {"score": result["embedding"], "index": index, "meta_info": result["meta_info"]}
            | ({"document": self._documents[index]} if self._own.return_documents else {})
            for index, result in ranked[: self._own.top_n]
        ]


@routes.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    return await respond(request, EmbeddingReply, generates=False)


@routes.api_route("/encode", methods=["POST", "PUT"])
@routes.api_route("/classify", methods=["POST", "PUT"])
async def encode(request: Request) -> Response:
    return await respond(request, EncodeReply, generates=False)


@routes.post("/v1/classify")
async def classify(request: Request) -> Response:
    return await respond(request, ClassifyReply, generates=False)


@routes.api_route("/v1/rerank", methods=["POST", "PUT"])
async def rerank(request: Request) -> Response:
    return await respond(request, RerankReply, generates=False)


def _pool_input(frontend: Frontend, own: InputBody, dimensions: int | None) -> Pooled:
    given = [_unwrap(item) for item in own.input] if isinstance(own.input, list) else own.input
    is_text = isinstance(given[0] if isinstance(given, list) and given else given, str)
    fields = {"text" if is_text else "input_ids": given, "dimensions": dimensions, **own.common()}
    try:
        with respelled({"text": "input", "input_ids": "input"}):
            return frontend.pooler.encode(parse(fields, EncodeCall))
    except RequestError as error:
        if "vocabulary" in error.problem:
            raise RequestError(error.field, error.problem + FOREIGN_IDS) from None
        raise


def _unwrap(item: Any) -> Any:
    """SGLang's `{text, image}` as its text."""
    if not isinstance(item, dict):
        return item
    if not isinstance(item.get("text"), str) or any(value for name, value in item.items() if name != "text"):
        raise RequestError("input", 'only text can be pooled; give each object a "text" and nothing else')
    return item["text"]


def _listing(own: InputBody, pooled: Pooled, data: list[dict[str, Any]]) -> dict[str, Any]:
    count = sum(len(request.prompt) for request in pooled.group.requests)
    usage = {"prompt_tokens": count, "completion_tokens": 0, "total_tokens": count}
    return {"object": "list", "model": own.model, "data": data, "usage": usage}
