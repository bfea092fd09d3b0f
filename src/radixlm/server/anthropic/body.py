"""The body of POST /v1/messages, and the `Conversation` that it describes."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from radixlm.engine.frontend.unsupported_fields import GENERATION, Refusals, unsupported
from radixlm.engine.frontend.validation import Count
from radixlm.errors import RequestError
from radixlm.server.chat import ChatBody
from radixlm.text.messages import ContentPart, Conversation, FunctionCall, Message, Role, ToolCall, ToolMode

TOOL_MODES: dict[str, ToolMode] = {"auto": "auto", "any": "required", "tool": "named", "none": "none"}
BLOCKS_OF_ROLE = {
    "system": ("text",),
    "user": ("text", "image", "tool_result"),
    "tool": ("text", "image"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


class BlockSource(Struct):
    type: str
    data: str = ""
    url: str = ""


class ContentBlock(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: str | list[ContentBlock] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None
    source: BlockSource | None = None
    transformations: dict[str, Literal["downsize"]] | None = None


class MessageParam(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[ContentBlock]
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: Annotated[dict[str, Any], Meta(max_length=0)] | None = None


class ToolParam(Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    input_examples: list[dict[str, Any]] | None = None
    allowed_callers: list[str] | None = None

    def definition(self) -> dict[str, Any]:
        """The tool in the form that chat templates take."""
        if self.type not in (None, "custom") or self.input_schema is None:
            raise RequestError("tools", "the server runs no tools of its own; give each a name and an input_schema")
        if "direct" not in (self.allowed_callers or ["direct"]):
            raise RequestError("tools", 'the server runs no code; allowed_callers must hold "direct"')
        examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples or ()]
        description = "\n".join(filter(None, (self.description, *examples))) if examples else self.description
        fields = {"name": self.name, "description": description, "parameters": self.input_schema, "strict": self.strict}
        return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}


class ToolChoiceParam(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputConfig(Struct):
    format: dict[str, Any] | None = None
    effort: str | None = None
    task_budget: None = None


class ContextEdit(Struct):
    type: str


class ContextManagement(Struct):
    edits: list[ContextEdit] = []


class CountTokensBody(ChatBody, kw_only=True):
    UNSUPPORTED: ClassVar[Refusals] = {
        **GENERATION,
        **unsupported("the server keeps no conversations, so send the whole history", "thread previous_message_id"),
        **unsupported("list the tools in tools, and run them yourself", "container mcp_servers"),
        **unsupported("ask the model for a summary instead", "compaction"),
        **unsupported("send the reply so far as a last assistant message", resumption={"type": "disabled"}),
    }

    messages: Annotated[list[MessageParam], Meta(min_length=1)]
    system: str | list[ContentBlock] = ""
    tools: list[ToolParam] = []
    tool_choice: ToolChoiceParam | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: dict[str, Any] | None = None  # the older place of `output_config.format`
    context_management: ContextManagement | None = None
    n: Literal[1] = 1

    def formats(self) -> dict[str, dict[str, Any] | None]:
        format = self.output_config.format if self.output_config else None
        return super().formats() | {"output_config.format": format or self.output_format}

    def conversation(self) -> Conversation:
        edits = self.context_management.edits if self.context_management else []
        if any(not edit.type.startswith("clear_thinking") for edit in edits):  # which is up to the chat template
            raise RequestError("context_management", "the server edits no conversations; shorten it yourself")
        messages = [Message("system", _text(_blocks(self.system, "system")))] if self.system else []
        asked = max((at for at, each in enumerate(self.messages) if each.role == "user"), default=0)
        shown = [each for at, each in enumerate(self.messages) if at >= asked or each.clear_at != "next_user_message"]
        for role, run in groupby(shown, key=lambda each: each.role):  # Anthropic's API joins these too
            messages += _messages(role, [block for each in run for block in _blocks(each.content, role)])
        choice = self.tool_choice or ToolChoiceParam("auto")
        return Conversation(
            messages,
            [tool.definition() for tool in self.tools],
            TOOL_MODES[choice.type],
            [choice.name] if choice.type == "tool" else [],
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=not messages[-1].tool_calls,
            thinking=self.thinking is not None and self.thinking.type != "disabled",
            reasoning_effort=self.output_config.effort if self.output_config else None,
        )


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: Count


def _messages(role: Role, blocks: list[ContentBlock]) -> Iterator[Message]:
    """A message for each tool result, then one with the other blocks."""
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        prefix = "Error: " if result.is_error or result.status == "failed" else ""
        yield Message("tool", _content(_blocks(result.content or "", "tool"), prefix), tool_call_id=result.tool_use_id)
    thoughts = [block.thinking for block in blocks if block.type == "thinking"]
    calls = [ToolCall(FunctionCall(block.name, block.input), block.id) for block in blocks if block.type == "tool_use"]
    if (content := _content(blocks)) or not results:
        yield Message(role, content, reasoning_content="\n\n".join(thoughts) if thoughts else None, tool_calls=calls)


def _blocks(content: str | list[ContentBlock], role: str) -> list[ContentBlock]:
    if isinstance(content, str):
        return [ContentBlock("text", text=content)]
    if other := next((block for block in content if block.type not in BLOCKS_OF_ROLE[role]), None):
        allowed = " or ".join(BLOCKS_OF_ROLE[role])
        raise RequestError("messages", f"a block of type {other.type[:40]!r} is not supported here; send {allowed}")
    return content


def _text(blocks: list[ContentBlock]) -> str:
    return "\n\n".join(block.text for block in blocks if block.type == "text")


def _content(blocks: list[ContentBlock], prefix: str = "") -> str | list[ContentPart]:
    if all(block.type != "image" for block in blocks):
        return prefix + _text(blocks)
    parts = [ContentPart("text", prefix)]
    for is_image, run in groupby(blocks, key=lambda block: block.type == "image"):
        alike = list(run)
        parts += map(_image, alike) if is_image else [ContentPart("text", _text(alike))]
    return parts


def _image(block: ContentBlock) -> ContentPart:
    if (source := block.source) is None or source.type not in ("base64", "url"):
        raise RequestError("messages", "an image needs a source of the type base64 or url")
    return ContentPart("image_url", image_url=source.url if source.type == "url" else f"data:;base64,{source.data}")
