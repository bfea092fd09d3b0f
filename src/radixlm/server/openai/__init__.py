"""OpenAI's routes, with SGLang's additions."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from radixlm.server.http_flow import add_json_route, frontend_of
from radixlm.server.openai.chat_completions import ChatCompletionBody, ChatCompletionWriter
from radixlm.server.openai.completions import CompletionBody, CompletionWriter
from radixlm.server.serialization import Json

UNKNOWN_DATE = "1970-01-01T00:00:00Z"

routes = APIRouter(prefix="/v1")
add_json_route(routes, ["/completions"], CompletionBody, CompletionWriter)
add_json_route(routes, ["/chat/completions"], ChatCompletionBody, ChatCompletionWriter)


@routes.get("/models")
async def models(request: Request) -> Response:
    return Json({"object": "list", "data": _list_cards(request), "has_more": False})


@routes.get("/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    frontend = frontend_of(request)
    for card in _list_cards(request):
        if name == card["id"]:
            return Json(card)
    message = f"the model {name!r} is not served here; {frontend.model_name!r} is"
    error = {"message": message, "type": "invalid_request_error", "param": "model", "code": "model_not_found"}
    return Json({"error": error}, 404)


def _list_cards(request: Request) -> list[dict[str, Any]]:
    """The model's card, then one for each adapter. Anthropic's clients ask at the same path, and read other fields."""
    frontend = frontend_of(request)
    base = {
        "id": frontend.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "radixlm",
        "root": frontend.model_name,
        "max_model_len": frontend.ready.context_length,
    }
    paths = frontend.admin.adapter_paths.items()
    cards = [base, *(base | {"id": name, "root": path, "parent": frontend.model_name} for name, path in paths)]
    if "anthropic-version" not in request.headers:
        return cards
    more = {"type": "model", "lifecycle": "active", "max_input_tokens": frontend.ready.max_prompt_length}
    return [card | more | {"display_name": card["id"], "created_at": UNKNOWN_DATE} for card in cards]
