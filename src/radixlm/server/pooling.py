"""The routes of pooling models: OpenAI's embeddings, Cohere's /rerank, and SGLang's /encode, /classify, /v1/rerank."""

import base64
import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from msgspec import Meta, Struct

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.engine_client import IndexedOutput
from radixlm.engine.frontend.pooling import Dimensions, EncodeInput, PoolingCall, PoolingOptions, sigmoid
from radixlm.engine.frontend.prompts import PromptBatch
from radixlm.engine.frontend.validation import Label, renaming_errors
from radixlm.errors import RequestError
from radixlm.server.http_flow import ReplyWriter, add_json_route, prompt_usage

FOREIGN_IDS = " (LangChain sends ids from OpenAI's vocabulary unless check_embedding_ctx_length=False)"


class ClassifyBody(PoolingOptions):
    input: Any  # a text or token ids, or a list of either
    model: Label = "default"


class EmbeddingBody(ClassifyBody):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Dimensions | None = None


class Passage(Struct):
    text: str


class RerankBody(PoolingOptions):
    query: str
    documents: Annotated[list[str | Passage], Meta(min_length=1)]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = True
    instruct: str | None = None
    instruction: str | None = None  # vLLM's name for the same
    model: Label = "default"


class EncodeWriter(ReplyWriter):
    generates = False

    def __init__(self, frontend: Frontend, body: EncodeInput) -> None:
        self._call = frontend.pooler.encode(body.prompts(), body, body.dimensions)
        self.group = self._call.group

    def whole(self, outputs: list[IndexedOutput]) -> Any:
        return self._call.whole(outputs)


class EmbeddingWriter(ReplyWriter):
    generates = False

    def __init__(self, frontend: Frontend, body: EmbeddingBody) -> None:
        self._body, self._call = body, _pool_input(frontend, body, body.dimensions)
        self.group = self._call.group

    def whole(self, outputs: list[IndexedOutput]) -> dict[str, Any]:
        vectors = self._call.vectors(outputs)
        if self._body.encoding_format == "base64":
            embeddings = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
        else:
            embeddings = vectors.tolist()
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(embeddings)]
        return {"object": "list", "model": self._body.model, "data": data, "usage": prompt_usage(self.group)}


class ClassifyWriter(ReplyWriter):
    generates = False

    def __init__(self, frontend: Frontend, body: ClassifyBody) -> None:
        if not frontend.pooler.model.labels:
            raise RequestError("model", "this model gives embeddings and has no labels; use /v1/embeddings")
        self._body, self._call = body, _pool_input(frontend, body, None)
        self.group = self._call.group

    def whole(self, outputs: list[IndexedOutput]) -> dict[str, Any]:
        labels = self._call.model.labels
        data = [
            {"index": index, "label": labels[probs.argmax()], "probs": probs.tolist(), "num_classes": len(labels)}
            for index, probs in enumerate(self._call.probabilities(outputs))
        ]
        head = {"id": f"classify-{self.group.id}", "created": int(time.time()), "object": "list"}
        return head | {"model": self._body.model, "data": data, "usage": prompt_usage(self.group)}


class RerankWriter(ReplyWriter):
    generates = False

    def __init__(self, frontend: Frontend, body: RerankBody) -> None:
        self._body, self._documents = body, [each if isinstance(each, str) else each.text for each in body.documents]
        with renaming_errors({"text": "documents"}):
            pairs = [(body.query, each) for each in self._documents]
            self._call = frontend.score_pairs(pairs, body, body.instruct or body.instruction or None)
        self.group = self._call.group

    def whole(self, outputs: list[IndexedOutput]) -> Any:
        ranked = sorted(enumerate(self._call.scores(outputs)), key=lambda entry: -entry[1]["embedding"])
        return [
            {"score": result["embedding"], "index": index, "meta_info": result["meta_info"]}
            | ({"document": self._documents[index]} if self._body.return_documents else {})
            for index, result in ranked[: self._body.top_n]
        ]


class RelevanceWriter(RerankWriter):
    """The shape of Cohere, Jina and vLLM, whose clients expect scores between 0 and 1."""

    def whole(self, outputs: list[IndexedOutput]) -> dict[str, Any]:
        values = self._call.vectors(outputs)[:, 0]
        scores = (values if self._call.model.squashes_scores else sigmoid(values)).tolist()
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": self._documents[index]}} if self._body.return_documents else {})
            for index in (-values).argsort(kind="stable")[: self._body.top_n].tolist()
        ]
        head = {"id": f"rerank-{self.group.id}", "model": self._body.model}
        return head | {"results": results, "usage": prompt_usage(self.group)}


def _pool_input(frontend: Frontend, body: ClassifyBody, dimensions: int | None) -> PoolingCall:
    given = list(map(_unwrap, body.input)) if isinstance(body.input, list) else body.input
    try:
        with renaming_errors({"text": "input", "input_ids": "input"}):
            return frontend.pooler.encode(PromptBatch.detect(given), body, dimensions)
    except RequestError as error:
        raise RequestError(error.field, error.problem + FOREIGN_IDS * ("vocabulary" in error.problem)) from None


def _unwrap(item: Any) -> Any:
    """SGLang also takes an input as `{text, image}`."""
    if not isinstance(item, dict):
        return item
    if not isinstance(item.get("text"), str) or any(value for name, value in item.items() if name != "text"):
        raise RequestError("input", 'only text can be pooled; give each object a "text" and nothing else')
    return item["text"]


routes = APIRouter()
add_json_route(routes, ["/v1/embeddings"], EmbeddingBody, EmbeddingWriter)
add_json_route(routes, ["/encode", "/classify"], EncodeInput, EncodeWriter, methods=["POST", "PUT"])
add_json_route(routes, ["/v1/classify"], ClassifyBody, ClassifyWriter)
add_json_route(routes, ["/v1/rerank"], RerankBody, RerankWriter, methods=["POST", "PUT"])
add_json_route(routes, ["/rerank", "/v2/rerank"], RerankBody, RelevanceWriter)
