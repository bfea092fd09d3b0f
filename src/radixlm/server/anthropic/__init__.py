"""The routes of Anthropic's Messages API."""

from fastapi import APIRouter, Request, Response

from radixlm.engine.frontend import Frontend
from radixlm.server.anthropic.body import CountTokensBody, MessagesBody
from radixlm.server.anthropic.reply import MessageWriter, error_body
from radixlm.server.chat import ChatPipeline
from radixlm.server.http_flow import add_json_route
from radixlm.server.serialization import Json, describe


def count_tokens(frontend: Frontend, body: CountTokensBody) -> dict[str, int]:
    return {"input_tokens": len(ChatPipeline(frontend, body, body.conversation()).tokenize())}


async def error_response(request: Request, error: Exception) -> Response:
    return Json(error_body(error), describe(error)["code"], getattr(error, "headers", None))


routes = APIRouter(prefix="/v1/messages")
add_json_route(routes, [""], MessagesBody, MessageWriter)
add_json_route(routes, ["/count_tokens"], CountTokensBody, count_tokens)
