"""SGLang's two routes that take a model's text apart, for clients that generate through `/generate`."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from radixlm.engine.call import parse
from radixlm.engine.frontend import Frontend
from radixlm.server.exchange import answer
from radixlm.server.openai.turn import Tools
from radixlm.text.replies import Dialect, Outline, ReplyParser, Start, choose_dialect, texts_of

Text = Annotated[str, Meta(max_length=2**20)]

routes = APIRouter()


class CallsBody(Struct):
    text: Text
    tools: Tools
    tool_call_parser: str | None = None


class ReasoningBody(Struct):
    text: Text
    reasoning_parser: str | None = None


@routes.post("/parse_function_call")
async def parse_function_call(request: Request) -> Response:
    return await answer(request, _find_calls)


@routes.post("/separate_reasoning")
async def separate_reasoning(request: Request) -> Response:
    return await answer(request, _find_reasoning)


def _find_calls(frontend: Frontend, body: dict[str, Any]) -> dict[str, Any]:
    own = parse(body, CallsBody)
    dialect = _dialect(frontend, own.tool_call_parser, None)
    tools = {tool.function.name: tool.function for tool in own.tools}
    outline = Outline(dialect if dialect.has_channels else replace(dialect, reasoning=None), Start.UNDECIDED, tools)
    pieces = ReplyParser(outline, separate_reasoning=False).feed(own.text, is_last=True)
    calls = [
        {"tool_index": list(tools).index(name), "name": name, "parameters": arguments}
        for name, arguments in zip(texts_of(pieces, "call"), texts_of(pieces, "arguments"), strict=True)
    ]
    return {"normal_text": "".join(texts_of(pieces, "content")), "calls": calls}


def _find_reasoning(frontend: Frontend, body: dict[str, Any]) -> dict[str, Any]:
    own = parse(body, ReasoningBody)
    dialect = _dialect(frontend, None, own.reasoning_parser)
    start = Start.after("", dialect)
    if dialect.reasoning and not dialect.has_channels and dialect.reasoning.closer in own.text:
        start = Start.REASONING  # the opener may have been the end of the prompt
    pieces = ReplyParser(Outline(dialect, start)).feed(own.text, is_last=True)
    return {"reasoning_text": "".join(texts_of(pieces, "reasoning")), "text": "".join(texts_of(pieces, "content"))}


def _dialect(frontend: Frontend, tool_call_parser: str | None, reasoning_parser: str | None) -> Dialect:
    """The served model's, unless a format is named."""
    if tool_call_parser is None and reasoning_parser is None and frontend.tokenizer:
        return frontend.tokenizer.chat.dialect
    return choose_dialect("", tool_call_parser, reasoning_parser)
