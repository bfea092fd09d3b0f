"""Converts the items of a Responses conversation to messages. Every item that a history may hold is accepted."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct

from radixlm.errors import RequestError
from radixlm.server.openai.responses.tools import full_name, read_tools
from radixlm.text.messages import ContentPart, FunctionCall, MediaUrl, Message, ToolCall, left_out

TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
UNREADABLE_PARTS = {
    "input_image": "An uploaded picture",
    "computer_screenshot": "An uploaded picture",
    "input_file": "A file",
    "input_audio": "A recording",
    "encrypted_content": "Encrypted text",
}
# They change settings, or record what another server did, and say nothing to the model.
SILENT_ITEMS = {"additional_tools", "configuration_update", "reasoning_deadline", "program", "program_output"}
SILENT_ITEMS |= {"mcp_list_tools", "mcp_approval_request", "mcp_approval_response"}
# Another server ran these, so no item with their output follows.
HOSTED_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_call")


class ItemPart(Struct, omit_defaults=True):
    type: str = "text"  # a shell's output has none
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    file_id: str | None = None
    detail: str | None = None
    stdout: str = ""
    stderr: str = ""
    outcome: dict[str, Any] | None = None


class ReasoningUpdate(Struct):
    effort: str | None = None


class InputItem(Struct, omit_defaults=True):
    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    status: str | None = None
    # A call has its arguments in one of these, by its type.
    arguments: str | dict[str, Any] | None = None
    input: str = ""
    action: str | dict[str, Any] | None = None
    operation: dict[str, Any] | None = None
    output: str | list[ItemPart] | ItemPart | None = None
    results: Any = None  # of a hosted search
    tools: list[dict[str, Any]] = []
    author: str | None = None
    current_time: str | None = None
    reasoning: ReasoningUpdate | None = None
    text: None = None  # a `configuration_update` may not change the format

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or (self.type is None and self.role is None and self.id is not None)


def to_messages(items: Iterable[InputItem]) -> list[Message]:
    """Consecutive items of the assistant (reasoning, text and calls) become one message."""
    messages: list[Message] = []
    for role, run in groupby((each for item in items for each in _messages(item)), key=lambda each: each.role):
        pieces = list(run)
        messages += [_joined(pieces)] if role == "assistant" else pieces
    return messages


def _joined(pieces: list[Message]) -> Message:
    return Message(
        "assistant",
        "\n\n".join(filter(None, (piece.text for piece in pieces))) or None,
        reasoning_content="\n\n".join(filter(None, (piece.reasoning_content for piece in pieces))) or None,
        tool_calls=[call for piece in pieces for call in piece.tool_calls or ()] or None,
    )


def _messages(item: InputItem) -> Iterator[Message]:
    kind = item.type or "message"
    if kind == "message" and item.role:
        yield Message(item.role, _text(item.content) if item.role == "assistant" else _content(item.content))
    elif kind == "reasoning":
        yield Message("assistant", reasoning_content=_text(item.content or item.summary))
    elif kind.endswith("_call") and (item.name or kind not in ("function_call", "custom_tool_call")):
        name = full_name(item.namespace, item.name or kind.removesuffix("_call"))
        given = item.action if isinstance(item.action, dict) else item.arguments or item.operation
        arguments = {"input": item.input} if kind == "custom_tool_call" else given
        yield Message("assistant", tool_calls=[ToolCall(FunctionCall(name, arguments), item.call_id or item.id)])
        if kind in HOSTED_CALLS:
            found = json.dumps(item.results, ensure_ascii=False) if item.results else left_out("The result")
            yield Message("tool", _content(item.output) or found, tool_call_id=item.id)
    elif kind.endswith("_call_output"):
        output = item.status if item.output is None else _content(item.output)  # `apply_patch` may have only a status
        yield Message("tool", output, tool_call_id=item.call_id or item.id)
    elif kind == "tool_search_output":
        found = json.dumps([tool.function["function"] for tool in read_tools(item.tools).values()], ensure_ascii=False)
        yield Message("tool", f"You can now call these tools: {found}", tool_call_id=item.call_id)
    elif kind == "agent_message":  # Codex's, from one of its agents to another
        yield Message("user", f"From {item.author}:\n{_text(item.content)}")
    elif kind == "current_time_reminder":
        yield Message("system", f"The time is {item.current_time}.")
    elif kind in ("compaction", "context_compaction"):
        yield Message("user", left_out("An encrypted summary of the conversation so far"))
    elif kind not in SILENT_ITEMS:
        kinds = "a message with a role, reasoning, a call with a name, or a call's output"
        raise RequestError("input", f"each item must be {kinds}; this one has the type {kind[:40]!r}")


def _content(content: str | list[ItemPart] | ItemPart | None) -> str | list[ContentPart]:
    content = [content] if isinstance(content, ItemPart) else content
    if not isinstance(content, list) or all(part.image_url is None for part in content):
        return _text(content)
    return [
        ContentPart("text", _part_text(part))
        if part.image_url is None
        else ContentPart("image_url", image_url=MediaUrl(part.image_url, part.detail))
        for part in content
    ]


def _text(content: str | list[ItemPart] | None) -> str:
    return "".join(map(_part_text, content)) if isinstance(content, list) else content or ""


def _part_text(part: ItemPart) -> str:
    if part.outcome is not None:
        return f"{part.stdout}{part.stderr}\n{json.dumps(part.outcome)}\n"
    if part.type in TEXT_PARTS:
        return part.text or part.refusal
    if part.type == "input_image" and not (part.file_id or part.image_url):
        raise RequestError("input", "an input_image needs an image_url")
    if part.type not in UNREADABLE_PARTS:
        raise RequestError("input", f"content of type {part.type[:40]!r} is not supported here; send text")
    return left_out(UNREADABLE_PARTS[part.type])
