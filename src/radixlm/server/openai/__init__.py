"""OpenAI's routes, with SGLang's additions."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from radixlm.errors import UnknownModel
from radixlm.server.http_flow import add_json_route
from radixlm.server.openai.chat_completions import ChatCompletionBody, ChatCompletionWriter
from radixlm.server.openai.completions import CompletionBody, CompletionWriter
from radixlm.server.serialization import Json
from radixlm.server.served_models import models_of

UNKNOWN_DATE = "1970-01-01T00:00:00Z"

routes = APIRouter(prefix="/v1")
add_json_route(routes, ["/completions"], CompletionBody, CompletionWriter)
add_json_route(routes, ["/chat/completions"], ChatCompletionBody, ChatCompletionWriter)


@routes.get("/models")
async def models(request: Request) -> Response:
    return Json({"object": "list", "data": _list_cards(request), "has_more": False})


@routes.get("/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    for card in _list_cards(request):
        if name == card["id"]:
            return Json(card)
    raise UnknownModel(f"the model {name[:100]!r} is not served here; /v1/models lists those that are")


def _list_cards(request: Request) -> list[dict[str, Any]]:
    """Each model's card, then its adapters'. Anthropic's clients ask at the same path, and read other fields."""
    models, cards = models_of(request), []
    for model in models.all:
        frontend = model.require_frontend() if models.only else model.frontend
        card: dict[str, Any] = {
            "id": model.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "radixlm",
            "root": model.name,
            "max_model_len": frontend.ready.context_length if frontend else model.args.context_length,
        }
        if "anthropic-version" in request.headers:
            card |= {"type": "model", "lifecycle": "active", "created_at": UNKNOWN_DATE}
            card["max_input_tokens"] = frontend and frontend.ready.max_prompt_length
        adapters = models.list_adapters(model).items()
        cards += [card, *(card | {"id": name, "root": path, "parent": model.name} for name, path in adapters)]
    return [card | {"display_name": card["id"]} if "type" in card else card for card in cards]
