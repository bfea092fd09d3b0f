"""Converts Anthropic's content blocks to messages. Every block that a history may hold becomes something to read."""

import json
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct

from radixlm.errors import RequestError
from radixlm.server.anthropic.tools import ToolParam
from radixlm.text.messages import ContentPart, FunctionCall, Message, Role, ToolCall, left_out

CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
SILENT = ("thinking", "redacted_thinking", "mcp_tool_listing", "fallback", *CALLS)  # they add nothing to the content
READABLE = ("text", "image", "document", "search_result")
BLOCKS_OF_ROLE = {
    "system": ("text", "tool_addition", "tool_removal"),
    "user": (*READABLE, "tool_result", "container_upload", "compaction"),
    "tool": (*READABLE, "tool_reference", "browser_state"),
    "assistant": ("text", "compaction", *SILENT),
}
# The fields that are shown, with their names, of a block that is not plain text.
DETAILS = ("title", "url", "context", "file_id", "stdout", "stderr", "return_code", "error_code", "tabs", "lines")


class BlockSource(Struct):
    type: str
    data: str = ""
    url: str = ""
    content: "str | list[ContentBlock]" = ""


class ChangedTool(Struct):
    name: str = ""
    definition: ToolParam | None = None


class ContentBlock(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: "str | list[ContentBlock] | ContentBlock | None" = None
    is_error: bool | None = None
    status: Literal["running", "completed", "failed"] | None = None
    source: str | BlockSource | None = None
    transformations: dict[str, Literal["downsize"]] | None = None
    tool_name: str = ""
    tool_references: "list[ContentBlock]" = []
    tool: ChangedTool | None = None
    title: str | None = None
    url: str | None = None
    context: str | None = None
    file_id: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    return_code: int | None = None
    error_code: str | None = None
    tabs: list[Any] | None = None
    lines: list[str] | None = None

    @property
    def is_result(self) -> bool:
        """Of one of the client's tools, or of one that another server ran."""
        return self.type.endswith("tool_result")


def as_blocks(content: str | list[ContentBlock] | ContentBlock | None) -> list[ContentBlock]:
    if isinstance(content, str):
        return [ContentBlock("text", text=content)]
    return [content] if isinstance(content, ContentBlock) else content or []


class BlockReader:
    """Reads one conversation in order, and follows the changes that its blocks make to the tools."""

    def __init__(self, tools: Mapping[str, dict[str, Any]], unlisted: set[str]) -> None:
        self.tools, self.unlisted = dict(tools), unlisted
        self.removed: set[str] = set()
        self._defined: set[str] = set()

    def messages(self, role: Role, blocks: list[ContentBlock]) -> Iterator[Message]:
        """An assistant's turn is split at each result of a hosted tool. A user's results go before the rest."""
        _check_types(role, blocks)
        if role != "assistant":
            blocks = sorted(blocks, key=lambda block: not block.is_result)
        if any(block.is_result for block in blocks):
            blocks = [block for block in blocks if block.text or block.type != "text"]
        for is_result, run in groupby(blocks or as_blocks(""), key=lambda block: block.is_result):
            alike = list(run)
            yield from map(self._result, alike) if is_result else [self._message(role, alike)]

    def _message(self, role: Role, blocks: list[ContentBlock]) -> Message:
        thoughts = [block.thinking for block in blocks if block.type == "thinking"]
        calls = [ToolCall(FunctionCall(block.name, block.input), block.id) for block in blocks if block.type in CALLS]
        reasoning = "\n\n".join(thoughts) if thoughts else None
        return Message(role, self._content(blocks), reasoning_content=reasoning, tool_calls=calls)

    def _result(self, result: ContentBlock) -> Message:
        blocks = as_blocks(result.content)
        if result.type == "tool_result":
            _check_types("tool", blocks)
        prefix = "Error: " if result.is_error or result.status == "failed" else ""
        return Message("tool", self._content(blocks, prefix), tool_call_id=result.tool_use_id)

    def _content(self, blocks: list[ContentBlock], prefix: str = "") -> str | list[ContentPart]:
        parts: list[ContentPart] = []
        pieces = (piece for block in blocks for piece in self._pieces(block))
        for is_text, run in groupby(pieces, key=lambda piece: isinstance(piece, str)):
            alike: list[Any] = list(run)
            parts += [ContentPart("text", "\n\n".join(alike))] if is_text else alike
        if any(part.kind for part in parts):
            return [ContentPart("text", prefix), *parts]
        return prefix + "".join(part.text for part in parts)

    def _pieces(self, block: ContentBlock) -> Iterator[str | ContentPart]:
        """The paragraphs and pictures that stand for a block."""
        source = block.source
        if block.type == "text":
            yield block.text
        elif block.type == "image":
            yield _image(source)
        elif block.type == "tool_reference":
            yield self._define(block.tool_name)
        elif block.type in ("tool_addition", "tool_removal"):
            yield self._change(block.tool or ChangedTool(), is_added=block.type == "tool_addition")
        elif block.type not in SILENT:
            details = {"source": source if isinstance(source, str) else None}
            details |= {name: getattr(block, name) for name in DETAILS}
            if lines := [f"{name}: {value}" for name, value in details.items() if value not in (None, "")]:
                yield "\n".join(lines)
            inner = [*as_blocks(block.text or None), *as_blocks(block.content), *block.tool_references]
            if isinstance(source, BlockSource):
                text = source.data if source.type == "text" else left_out("A PDF or an uploaded file")
                inner += as_blocks(source.content if source.type == "content" else text)
            for each in inner:
                yield from self._pieces(each)

    def _change(self, tool: ChangedTool, *, is_added: bool) -> str:
        name = tool.definition.name if tool.definition else tool.name
        if not is_added:
            self.removed.add(name)
            return f"The tool {name} is no longer available."
        self.removed.discard(name)
        if tool.definition and tool.definition.is_offered:
            if name not in self.tools:
                self.unlisted.add(name)
            self.tools[name] = tool.definition.definition()
            self._defined.discard(name)
        return self._define(name)

    def _define(self, name: str) -> str:
        """A tool is defined only once, so that the prompt grows no faster than the request."""
        if name not in self.tools:
            return f"The tool {name} is not available."
        if name in self._defined or name not in self.unlisted:
            return f"You can call the tool {name}."
        self._defined.add(name)
        return f"You can now call this tool: {json.dumps(self.tools[name]['function'], ensure_ascii=False)}"


def _check_types(role: str, blocks: list[ContentBlock]) -> None:
    for block in blocks:
        is_hosted_result = role in ("assistant", "user") and block.type.endswith("_tool_result")
        if block.type not in BLOCKS_OF_ROLE[role] and not is_hosted_result:
            allowed = " or ".join(BLOCKS_OF_ROLE[role])
            raise RequestError("messages", f"a block of type {block.type[:40]!r} does not belong here; send {allowed}")


def _image(source: str | BlockSource | None) -> str | ContentPart:
    if not isinstance(source, BlockSource) or source.type not in ("base64", "url", "file"):
        raise RequestError("messages", "an image needs a source of the type base64 or url")
    if source.type == "file":
        return left_out("An uploaded picture")
    return ContentPart("image_url", image_url=source.url if source.type == "url" else f"data:;base64,{source.data}")
