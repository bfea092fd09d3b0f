"""Anthropic's Messages API."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter, Request, Response

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.inputs import parse
from radixlm.server.anthropic.body import SPELLINGS, CountBody
from radixlm.server.anthropic.reply import MessageReply, error_body
from radixlm.server.chat import ChatTurn
from radixlm.server.http_flow import answer, respond
from radixlm.server.serialization import Json, describe

routes = APIRouter(prefix="/v1/messages")


@routes.post("")
async def create_message(request: Request) -> Response:
    return await respond(request, MessageReply)


@routes.post("/count_tokens")
async def count_tokens(request: Request) -> Response:
    return await answer(request, _count)


async def error_response(request: Request, error: Exception) -> Response:
    return Json(error_body(error), describe(error)["code"], getattr(error, "headers", None))


def _count(frontend: Frontend, body: dict[str, Any]) -> dict[str, int]:
    turn = ChatTurn(frontend, body | parse(body, CountBody).chat_fields(), SPELLINGS)
    return {"input_tokens": turn.count_tokens()}
