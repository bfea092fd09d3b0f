"""The routes of Anthropic's Messages API."""

from fastapi import APIRouter

from radixlm.engine.frontend import Frontend
from radixlm.server.anthropic.body import CountTokensBody, MessagesBody
from radixlm.server.anthropic.reply import MessageWriter
from radixlm.server.chat import ChatPipeline
from radixlm.server.http_flow import add_json_route


def count_tokens(frontend: Frontend, body: CountTokensBody) -> dict[str, int]:
    return {"input_tokens": len(ChatPipeline(frontend, body, body.conversation()).tokenize())}


routes = APIRouter(prefix="/v1/messages")
add_json_route(routes, [""], MessagesBody, MessageWriter)
add_json_route(routes, ["/count_tokens"], CountTokensBody, count_tokens)
