"""SGLang's routes that find tool calls and reasoning in a text, for clients that generate through /generate."""

from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter
from msgspec import Meta, Struct

from radixlm.engine.frontend import Frontend
from radixlm.server.chat import ToolList
from radixlm.server.http_flow import add_json_route
from radixlm.text.parsers import ReplyFormat, ReplyParser, ReplySpec, ReplyStart, choose_format, texts_of

Text = Annotated[str, Meta(max_length=2**20)]


class ParseCallsBody(ToolList):
    text: Text
    tool_call_parser: str | None = None


class SeparateReasoningBody(Struct):
    text: Text
    reasoning_parser: str | None = None


def parse_function_call(frontend: Frontend, body: ParseCallsBody) -> dict[str, Any]:
    format, tools = _choose_format(frontend, body.tool_call_parser, None), body.by_name()
    spec = ReplySpec(format if format.has_channels else replace(format, reasoning=None), ReplyStart.UNDECIDED, tools)
    segments = ReplyParser(spec, separate_reasoning=False).feed(body.text, is_last=True, is_complete=True)
    calls = [
        {"tool_index": list(tools).index(name), "name": name, "parameters": arguments}
        for name, arguments in zip(texts_of(segments, "call"), texts_of(segments, "arguments"), strict=True)
    ]
    return {"normal_text": "".join(texts_of(segments, "content")), "calls": calls}


def separate_reasoning(frontend: Frontend, body: SeparateReasoningBody) -> dict[str, Any]:
    format = _choose_format(frontend, None, body.reasoning_parser)
    start = ReplyStart.after("", format)
    if format.reasoning and not format.has_channels and format.reasoning.closer in body.text:
        start = ReplyStart.REASONING  # the opening tag may have been the end of the prompt
    segments = ReplyParser(ReplySpec(format, start)).feed(body.text, is_last=True)
    return {"reasoning_text": "".join(texts_of(segments, "reasoning")), "text": "".join(texts_of(segments, "content"))}


def _choose_format(frontend: Frontend, tool_call_parser: str | None, reasoning_parser: str | None) -> ReplyFormat:
    """The served model's format, unless the request names a parser."""
    if tool_call_parser is None and reasoning_parser is None and frontend.tokenizer:
        return frontend.tokenizer.chat.format
    return choose_format("", tool_call_parser, reasoning_parser)


routes = APIRouter()
add_json_route(routes, ["/parse_function_call"], ParseCallsBody, parse_function_call)
add_json_route(routes, ["/separate_reasoning"], SeparateReasoningBody, separate_reasoning)
