"""OpenAI's routes, with SGLang's additions."""

from __future__ import annotations

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from radixlm.engine.frontend import Frontend
from radixlm.server.exchange import frontend_of, respond
from radixlm.server.openai.chat import ChatReply
from radixlm.server.openai.completions import CompletionReply
from radixlm.server.wire import Json

routes = APIRouter(prefix="/v1")


@routes.post("/completions")
async def completions(request: Request) -> Response:
    return await respond(request, CompletionReply)


@routes.post("/chat/completions")
async def chat_completions(request: Request) -> Response:
    return await respond(request, ChatReply)


@routes.get("/models")
async def models(request: Request) -> Response:
    return Json({"object": "list", "data": _list_cards(frontend_of(request))})


@routes.get("/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    frontend = frontend_of(request)
    for card in _list_cards(frontend):
        if name == card["id"]:
            return Json(card)
    message = f"the model {name!r} is not served here; {frontend.model_name!r} is"
    error = {"message": message, "type": "invalid_request_error", "param": "model", "code": "model_not_found"}
    return Json({"error": error}, 404)


def _list_cards(frontend: Frontend) -> list[dict[str, Any]]:
    """The model's, then its adapters'."""
    base = {
        "id": frontend.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "radixlm",
        "root": frontend.model_name,
        "max_model_len": frontend.ready.context_length,
    }
    paths = frontend.admin.adapter_paths.items()
    return [base, *(base | {"id": name, "root": path, "parent": frontend.model_name} for name, path in paths)]
