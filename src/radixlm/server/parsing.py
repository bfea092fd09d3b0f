"""SGLang's two routes that take a model's text apart, for clients that generate through `/generate`."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.inputs import parse
from radixlm.server.chat import Tools
from radixlm.server.http_flow import answer
from radixlm.text.parsers import ReplyFormat, ReplyParser, ReplySpec, ReplyStart, choose_format, texts_of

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
    format = _dialect(frontend, own.tool_call_parser, None)
    tools = {tool.function.name: tool.function for tool in own.tools}
    spec = ReplySpec(format if format.has_channels else replace(format, reasoning=None), ReplyStart.UNDECIDED, tools)
    segments = ReplyParser(spec, separate_reasoning=False).feed(own.text, is_last=True)
    calls = [
        {"tool_index": list(tools).index(name), "name": name, "parameters": arguments}
        for name, arguments in zip(texts_of(segments, "call"), texts_of(segments, "arguments"), strict=True)
    ]
    return {"normal_text": "".join(texts_of(segments, "content")), "calls": calls}


def _find_reasoning(frontend: Frontend, body: dict[str, Any]) -> dict[str, Any]:
    own = parse(body, ReasoningBody)
    format = _dialect(frontend, None, own.reasoning_parser)
    start = ReplyStart.after("", format)
    if format.reasoning and not format.has_channels and format.reasoning.closer in own.text:
        start = ReplyStart.REASONING  # the opener may have been the end of the prompt
    segments = ReplyParser(ReplySpec(format, start)).feed(own.text, is_last=True)
    return {"reasoning_text": "".join(texts_of(segments, "reasoning")), "text": "".join(texts_of(segments, "content"))}


def _dialect(frontend: Frontend, tool_call_parser: str | None, reasoning_parser: str | None) -> ReplyFormat:
    """The served model's, unless a format is named."""
    if tool_call_parser is None and reasoning_parser is None and frontend.tokenizer:
        return frontend.tokenizer.chat.format
    return choose_format("", tool_call_parser, reasoning_parser)
