"""/openapi.json. Each request body is described from the struct that its route decodes it into."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from msgspec import Struct, structs

from radixlm.engine.frontend.sampling_params import SamplingParams
from radixlm.engine.frontend.validation import Count
from radixlm.server.batches import api as batches
from radixlm.server.chat import FunctionTool
from radixlm.server.generation import SAMPLING_NAMES
from radixlm.server.http_flow import BODY_TYPES
from radixlm.server.openai.chat_completions import ChatCompletionBody
from radixlm.server.openai.transcriptions import TranscriptionBody, transcribe
from radixlm.server.pooling import Passage
from radixlm.server.serialization import Json
from radixlm.version import __version__

routes = APIRouter()

Ids = list[Count | list[Count]]
# The real types of fields that are declared as `Any`, because they are checked in bulk later.
BULK_TYPES = {
    "input_ids": Ids | None,
    "tokens": Ids,
    "input_embeds": list[list[float | list[float]]] | None,
    "prompt": str | list[str | Count | list[Count]],
    "input": str | list[str | Count | list[Count] | Passage],
}
QUERIES: dict[Any, type[Struct]] = {batches.list_files: batches.FileListQuery, batches.list_batches: batches.ListQuery}
FILE_PART = {"type": "object", "properties": {"file": {"type": "string", "format": "binary"}}, "required": ["file"]}
PURPOSE_PART = {"type": "object", "properties": {"purpose": {"enum": ["batch"]}}, "required": ["purpose"]}


class ErrorBody(Struct):
    """Anthropic's routes have the details under `error` only, and the others at the top too."""

    error: dict[str, Any] | str
    message: str = ""
    param: str | None = None


@routes.get("/openapi.json")
async def openapi(request: Request) -> Response:
    return Json(describe_routes(request.app.state.routers))


def describe_routes(routers: Iterable[APIRouter]) -> dict[str, Any]:
    bodies = {endpoint: _as_sent(*kinds) for endpoint, kinds in BODY_TYPES.items()}
    kinds = [ErrorBody, TranscriptionBody, *bodies.values(), *QUERIES.values()]
    found, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    references = dict(zip(kinds, found, strict=True))
    failure = {"description": "An error", "content": {"application/json": {"schema": references[ErrorBody]}}}
    forms: dict[Any, Any] = {
        batches.upload_file: {"allOf": [FILE_PART, PURPOSE_PART]},
        transcribe: {"allOf": [FILE_PART, references[TranscriptionBody]]},
    }

    def operation(route: APIRoute) -> dict[str, Any]:
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ]
        if query := QUERIES.get(route.endpoint):
            properties = components[query.__name__]["properties"]
            parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in properties.items()]
        described = {
            "summary": re.sub("^/(v1/)?|[/_]", " ", route.name).strip().capitalize(),
            "parameters": parameters,
            "responses": {"200": {"description": "Success"}, "default": failure},
        }
        if form := forms.get(route.endpoint):
            described["requestBody"] = {"required": True, "content": {"multipart/form-data": {"schema": form}}}
        elif body := bodies.get(route.endpoint):
            described["requestBody"] = {"required": True, "content": {"application/json": {"schema": references[body]}}}
        return described

    paths: dict[str, dict[str, Any]] = {}
    for route in (route for router in routers for route in router.routes if isinstance(route, APIRoute)):
        for method in sorted(route.methods or ()):
            if method != "GET" or route.endpoint not in bodies:  # OpenAPI has no GET with a body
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


@cache
def _as_sent(*kinds: type[Struct]) -> type[Struct]:
    """One struct with the fields of `kinds`, laid out and typed as they are in the JSON."""
    found = {field.name: field for kind in kinds for field in structs.fields(kind) if field.name != "given_as"}
    fields = {}
    if found.pop("sampling", None):
        sampling = {field.name: field.type for field in structs.fields(SamplingParams)}
        fields = {name: (name, sampling[ours], msgspec.UNSET) for name, ours in SAMPLING_NAMES.items()}
    for name, field in found.items():
        kind: Any = BULK_TYPES.get(name, Any) if field.type is Any else field.type
        if name == "sampling_params":
            params: Any = _as_sent(SamplingParams)
            kind = params | list[params | None] | None
        elif name == "tools" and issubclass(kinds[0], ChatCompletionBody):
            kind = list[FunctionTool]
        is_made = field.default_factory is not msgspec.NODEFAULT
        fields[name] = name, kind, msgspec.field(default_factory=field.default_factory) if is_made else field.default
    is_strict = kinds[0].__struct_config__.forbid_unknown_fields
    return msgspec.defstruct(kinds[0].__name__, list(fields.values()), kw_only=True, forbid_unknown_fields=is_strict)
