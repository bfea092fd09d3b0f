"""The routes of Ollama's API that run and list models."""

import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.validation import Label, parse
from radixlm.server.http_flow import (
    ModelResponse,
    ReplyWriter,
    handle_received,
    hold_model,
    off_loop,
    read_fields,
    receiving,
    takes,
)
from radixlm.server.ollama import catalog
from radixlm.server.ollama.body import ModelChoice, OllamaChatBody, OllamaEmbedBody, OllamaGenerateBody
from radixlm.server.ollama.reply import (
    Arrival,
    OllamaChatWriter,
    OllamaEmbeddingsWriter,
    OllamaEmbedWriter,
    OllamaGenerateWriter,
    head,
)
from radixlm.server.serialization import Json, decode_object
from radixlm.server.served_models import models_of
from radixlm.version import __version__

API_VERSION = "0.12.11"  # clients compare it with the release of Ollama that brought the fields they need

routes = APIRouter(prefix="/api")


def _add_route(
    path: str,
    body_type: type[Struct],
    writer: Callable[[Frontend, Any, Arrival], ReplyWriter],
    nothing: dict[str, Any],
) -> None:
    """A body with nothing to compute only loads or unloads its model. The reply to it has the fields `nothing`."""

    @takes(body_type)
    async def endpoint(request: Request) -> Response:
        received_at, models = time.monotonic(), models_of(request)
        async with receiving(request) as (body, scope):
            choice = await off_loop(lambda: parse(decode_object(body.read() or b"{}"), ModelChoice), size=body.size)
            name, has_work, seconds = choice.model, choice.has_work, choice.keep_alive_seconds
            model = models.find(name or request.query_params.get("model"))
            del choice  # the decoded body is not kept while the model loads
            if has_work or seconds != 0 or models.is_serving(model):
                await hold_model(request, name, scope)
                model.keep_alive = seconds
            if not has_work:
                unloads = seconds == 0 and not (models.only or model.is_pinned)
                return Json(head(name or model.name) | nothing | {"done": True, "done_reason": "un" * unloads + "load"})
            arrival = Arrival(received_at, time.monotonic())

            def handle(frontend: Frontend, fields: Any) -> Response:
                return ModelResponse(frontend, writer(frontend, fields, arrival))

            generates = getattr(writer, "generates", False)
            return await handle_received(model.require_frontend(), body, body_type, handle, scope, generates=generates)

    routes.add_api_route(path, endpoint, methods=["POST"], name=routes.prefix + path)


_add_route("/chat", OllamaChatBody, OllamaChatWriter, {"message": {"role": "assistant", "content": ""}})
_add_route("/generate", OllamaGenerateBody, OllamaGenerateWriter, {"response": ""})
_add_route("/embed", OllamaEmbedBody, OllamaEmbedWriter, {"embeddings": []})
_add_route("/embeddings", OllamaEmbedBody, OllamaEmbeddingsWriter, {"embedding": []})


class ShowBody(Struct):
    model: Label | None = None
    name: Label | None = None  # older clients' word for the same


@routes.post("/show")
@takes(ShowBody)
async def show(request: Request) -> Response:
    """A model is loaded for this only if it has never been."""
    body = await read_fields(request, ShowBody)
    if not (model := models_of(request).find(body.model or body.name)).facts:
        (await hold_model(request, model.name)).require_frontend()
    return Json(catalog.describe_in_full(model))


@routes.get("/tags")
async def tags(request: Request) -> Response:
    models = models_of(request)
    return Json(
        {
            "models": [
                catalog.describe_listed(model) | {"name": name, "model": name}
                for model in models.all
                for name in (model.name, *models.list_adapters(model))
            ]
        }
    )


@routes.get("/ps")
async def loaded(request: Request) -> Response:
    return Json({"models": [catalog.describe_loaded(model) for model in models_of(request).all if model.frontend]})


@routes.get("/version")
async def version() -> Response:
    return Json({"version": API_VERSION, "radixlm_version": __version__})
