"""The OpenAPI description of the routes, with request bodies derived from the structs that check them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from msgspec import Struct, structs

from radixlm.engine.frontend.inputs import Count, GenerateInput, SamplingParams
from radixlm.engine.frontend.pooling import EncodeCall
from radixlm.engine.frontend.scoring import ScoreCall
from radixlm.engine.frontend.sessions import OpenSessionInput
from radixlm.server import anthropic, generate, openai, parsing, pooling, tokenization
from radixlm.server.admin import control, profile, weights
from radixlm.server.anthropic.body import CountBody, MessageBody
from radixlm.server.batches import api as batches
from radixlm.server.chat import ChatBody
from radixlm.server.generation import CALL_FIELDS, SAMPLING_FIELDS, ConstraintBody
from radixlm.server.openai import responses
from radixlm.server.openai.base import CommonBody
from radixlm.server.openai.completions import CompletionBody
from radixlm.server.openai.responses.body import ResponseBody
from radixlm.server.serialization import Json
from radixlm.types import Tracing
from radixlm.version import __version__

routes = APIRouter()


class Error(Struct):
    """Anthropic's routes have the details under `error` only, and the others at the top too."""

    error: dict[str, Any] | str
    message: str = ""
    param: str | None = None


def _joined(name: str, *kinds: type[Struct], only: Iterable[str] | None = None, **types: Any) -> type[Struct]:
    """A struct with the fields of several. `types` describe those that are declared loosely and checked later."""
    found = {field.name: field for kind in kinds for field in structs.fields(kind)}
    fields = [
        (field.name, types.get(field.name, field.type), _default(field))
        for field in map(found.__getitem__, only or found)
    ]
    return msgspec.defstruct(name, fields, kw_only=True)


def _default(field: structs.FieldInfo) -> Any:
    is_made = field.default_factory is not msgspec.NODEFAULT
    return msgspec.field(default_factory=field.default_factory) if is_made else field.default


class _Renamed(Struct):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    seed: int | None = None


Ids = list[Count | list[Count]]
Input = str | list[str | Count | list[Count] | pooling.Passage]
_Borrowed = _joined("Borrowed", GenerateInput, SamplingParams, only=(*CALL_FIELDS, *SAMPLING_FIELDS))
_OPENAI = CommonBody, ConstraintBody, _Borrowed, _Renamed

Endpoint = Callable[..., Any]

BODIES: dict[Endpoint, type[Struct]] = {
    generate.generate: _joined(
        "GenerateBody",
        GenerateInput,
        input_ids=Ids | None,
        input_embeds=list[list[float | list[float]]] | None,
        sampling_params=SamplingParams | list[SamplingParams | None] | None,
    ),
    generate.score: ScoreCall,
    pooling.encode: _joined("EncodeBody", EncodeCall, input_ids=Ids | None),
    pooling.embeddings: _joined("EmbeddingBody", pooling.EmbeddingBody, input=Input),
    pooling.classify: _joined("ClassifyBody", pooling.InputBody, input=Input),
    pooling.rerank: pooling.RerankBody,
    generate.open_session: OpenSessionInput,
    generate.close_session: generate.Closing,
    openai.completions: _joined(
        "CompletionBody", CompletionBody, *_OPENAI, prompt=str | list[str | Count | list[Count]]
    ),
    openai.chat_completions: _joined("ChatBody", ChatBody, *_OPENAI),
    responses.create_response: ResponseBody,
    responses.count_input_tokens: ResponseBody,
    anthropic.create_message: MessageBody,
    anthropic.count_tokens: CountBody,
    tokenization.tokenize: tokenization.TokenizeBody,
    tokenization.detokenize: tokenization.DetokenizeBody,
    parsing.parse_function_call: parsing.CallsBody,
    parsing.separate_reasoning: parsing.ReasoningBody,
    batches.create_batch: batches.BatchBody,
    control.abort_request: control.AbortBody,
    control.pause_generation: control.PauseBody,
    **{route: _joined(route.__name__.title().replace("_", ""), *kinds) for route, kinds in weights.BODIES.items()},
    profile.start_profile: Tracing,
}
QUERIES: dict[Endpoint, type[Struct]] = {
    batches.list_files: batches.FileListQuery,
    batches.list_batches: batches.ListQuery,
}
UPLOAD = {
    "type": "object",
    "properties": {"file": {"type": "string", "format": "binary"}, "purpose": {"enum": ["batch"]}},
    "required": ["file", "purpose"],
}


@routes.get("/openapi.json")
async def openapi(request: Request) -> Response:
    return Json(describe_routes(request.app.state.routers))


def describe_routes(routers: Iterable[APIRouter]) -> dict[str, Any]:
    kinds = [Error, *BODIES.values(), *QUERIES.values()]
    found, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    references = dict(zip(kinds, found, strict=True))
    failure = {"description": "An error", "content": {"application/json": {"schema": references[Error]}}}

    def operation(route: APIRoute) -> dict[str, Any]:
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ]
        if query := QUERIES.get(route.endpoint):
            properties = components[query.__name__]["properties"]
            parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in properties.items()]
        described = {
            "summary": route.name.replace("_", " ").capitalize(),
            "parameters": parameters,
            "responses": {"200": {"description": "Success"}, "default": failure},
        }
        if route.endpoint is batches.upload_file:
            described["requestBody"] = {"required": True, "content": {"multipart/form-data": {"schema": UPLOAD}}}
        elif body := BODIES.get(route.endpoint):
            described["requestBody"] = {"required": True, "content": {"application/json": {"schema": references[body]}}}
        return described

    paths: dict[str, dict[str, Any]] = {}
    for route in (route for router in routers for route in router.routes if isinstance(route, APIRoute)):
        for method in sorted(route.methods or ()):
            if method != "GET" or route.endpoint not in BODIES:  # OpenAPI has no GET with a body
                paths.setdefault(route.path_format, {})[method.lower()] = operation(route)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "radixlm",
            "version": __version__,
            "description": "In any optional top-level field, null stands for the default.",
        },
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, {}],
    }
