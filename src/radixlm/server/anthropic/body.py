"""Translates the body of a request for a message into that of a chat completion."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from radixlm.engine.frontend.inputs import Label
from radixlm.errors import RequestError
from radixlm.server.chat import THINKING_SWITCHES

SPELLINGS = {"stop": "stop_sequences", "response_format": "output_config.format"}
BLOCKS_OF_ROLE = {
    "system": ("text",),
    "user": ("text", "image", "tool_result"),
    "tool": ("text", "image"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


class Source(Struct):
    type: str
    data: str = ""
    url: str = ""


class Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: str | list[Block] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None
    source: Source | None = None
    transformations: dict[str, Literal["downsize"]] | None = None


class Turn(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Block]
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: Annotated[dict[str, Any], Meta(max_length=0)] | None = None


class Tool(Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    input_examples: list[dict[str, Any]] | None = None
    allowed_callers: list[str] | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    format: OutputFormat | None = None
    effort: str | None = None
    task_budget: None = None


class Edit(Struct):
    type: str


class ContextManagement(Struct):
    edits: list[Edit] = []


class CountBody(Struct, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1)]
    model: Label = "default"
    system: str | list[Block] = ""
    tools: list[Tool] = []
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    stop_sequences: list[str] = []
    chat_template_kwargs: dict[str, Any] = {}
    n: Literal[1] = 1
    thread: Any = None
    previous_message_id: Any = None
    container: Any = None
    mcp_servers: Any = None
    context_management: ContextManagement | None = None

    def __post_init__(self) -> None:
        if self.thread is not None or self.previous_message_id is not None:
            raise RequestError("thread", "the server keeps no conversations; send the whole history")
        if any(tool.type not in (None, "custom") or tool.input_schema is None for tool in self.tools):
            raise RequestError("tools", "the server runs no tools of its own; give each a name and an input_schema")
        if any("direct" not in (tool.allowed_callers or ["direct"]) for tool in self.tools):
            raise RequestError("tools", 'the server runs no code; allowed_callers must hold "direct"')
        edits = self.context_management.edits if self.context_management else []
        if any(not edit.type.startswith("clear_thinking") for edit in edits):  # which is up to the chat template
            raise RequestError("context_management", "the server edits no conversations; shorten it yourself")
        if self.container or self.mcp_servers:
            field = "container" if self.container else "mcp_servers"
            raise RequestError(field, "the server runs no tools of its own; list them in tools and run them yourself")

    def chat_fields(self) -> dict[str, Any]:
        """The fields that a chat completion spells differently."""
        messages = [{"role": "system", "content": _text(_blocks(self.system, "system"))}] if self.system else []
        asked = max((at for at, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        shown = [turn for at, turn in enumerate(self.messages) if at >= asked or turn.clear_at != "next_user_message"]
        for role, turns in groupby(shown, key=lambda turn: turn.role):  # the API joins these too
            messages += _messages(role, [block for turn in turns for block in _blocks(turn.content, role)])
        choice, config = self.tool_choice or ToolChoice("auto"), self.output_config or OutputConfig()
        choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
        format = config.format or self.output_format
        thinks = self.thinking is not None and self.thinking.type != "disabled"
        return {
            "messages": messages,
            "continue_final_message": "tool_calls" not in messages[-1],
            "tools": [{"type": "function", "function": _function(tool)} for tool in self.tools],
            "tool_choice": choices.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": format and {"type": "json_schema", "json_schema": {"schema": format.schema}},
            "reasoning_effort": config.effort,
            "chat_template_kwargs": dict.fromkeys(THINKING_SWITCHES, thinks) | self.chat_template_kwargs,
            "stop": self.stop_sequences,
        }


class MessageBody(CountBody, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=0)]
    compaction: Any = None
    resumption: dict[str, Any] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.compaction is not None:
            raise RequestError("compaction", "is not supported; ask the model for a summary instead")
        if self.resumption.get("type", "disabled") != "disabled":
            raise RequestError("resumption", "is not supported; send the reply so far as a last assistant message")


def _messages(role: str, blocks: list[Block]) -> Iterator[dict[str, Any]]:
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        prefix = "Error: " if result.is_error or result.status == "failed" else ""
        content = _content(_blocks(result.content or "", "tool"), prefix)
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    message: dict[str, Any] = {"role": role, "content": _content(blocks)}
    if thoughts := [block.thinking for block in blocks if block.type == "thinking"]:
        message["reasoning_content"] = "\n\n".join(thoughts)
    if uses := [block for block in blocks if block.type == "tool_use"]:
        message["tool_calls"] = [{"id": use.id, "function": {"name": use.name, "arguments": use.input}} for use in uses]
    if message["content"] or not results:
        yield message


def _blocks(content: str | list[Block], role: str) -> list[Block]:
    if isinstance(content, str):
        return [Block("text", text=content)]
    if other := next((block for block in content if block.type not in BLOCKS_OF_ROLE[role]), None):
        allowed = " or ".join(BLOCKS_OF_ROLE[role])
        raise RequestError("messages", f"a block of type {other.type[:40]!r} is not supported here; send {allowed}")
    return content


def _text(blocks: list[Block]) -> str:
    return "\n\n".join(block.text for block in blocks if block.type == "text")


def _content(blocks: list[Block], prefix: str = "") -> str | list[dict[str, Any]]:
    if all(block.type != "image" for block in blocks):
        return prefix + _text(blocks)
    parts: list[dict[str, Any]] = [{"type": "text", "text": prefix}]
    for is_image, group in groupby(blocks, key=lambda block: block.type == "image"):
        alike = list(group)
        parts += map(_image, alike) if is_image else [{"type": "text", "text": _text(alike)}]
    return parts


def _image(block: Block) -> dict[str, Any]:
    if (source := block.source) is None or source.type not in ("base64", "url"):
        raise RequestError("messages", "an image needs a source of the type base64 or url")
    return {"type": "image_url", "image_url": source.url if source.type == "url" else f"data:;base64,{source.data}"}


def _function(tool: Tool) -> dict[str, Any]:
    examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples or ()]
    fields = {
        "name": tool.name,
        "description": "\n".join(filter(None, (tool.description, *examples))) if examples else tool.description,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }
    return {key: value for key, value in fields.items() if value is not None}
