"""Translates the body of a request for a response into that of a chat completion."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from radixlm.engine.frontend.inputs import Label
from radixlm.errors import RequestError

SPELLINGS = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")

Message = dict[str, Any]


class Part(Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    detail: str | None = None


class Item(Struct):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str = ""
    output: str | list[Part] = ""


class NamedChoice(Struct, tag="function"):
    name: str


class AllowedChoice(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[NamedChoice]


class TextOptions(Struct):
    format: dict[str, Any] | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(Struct):
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None
    experimental: None = None


class CacheOptions(Struct):
    prewarm: bool = False


class ResponseBody(Struct):
    input: str | list[Item] = []
    model: Label = "default"
    instructions: str | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    previous_response_id: Label | None = None
    store: bool = True
    background: bool = False
    stream: bool = False
    metadata: dict[str, str] = {}
    include: list[str] = []
    n: Literal[1] = 1
    top_logprobs: int = 0
    truncation: str = "disabled"
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None
    moderation: Any = None
    personality: Any = None
    prompt_cache_options: CacheOptions | None = None

    def __post_init__(self) -> None:
        for field in "moderation", "personality":
            if getattr(self, field):
                raise RequestError(field, "is not supported; leave it out")
        if self.prompt_cache_options and self.prompt_cache_options.prewarm:
            raise RequestError("prompt_cache_options", "prewarm is not supported; ask for one token instead")
        if any(tool.get("allowed_callers") == ["programmatic"] for tool in self.tools):
            raise RequestError("tools", 'the server runs no programs; allowed_callers must hold "direct"')
        for field in "conversation", "prompt", "context_management":
            if getattr(self, field):
                raise RequestError(field, "is not supported; send the whole input, or use previous_response_id")
        if self.truncation != "disabled":
            raise RequestError("truncation", "is not supported; shorten the input yourself")
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            field = "top_logprobs" if self.top_logprobs else "include"
            raise RequestError(field, "this route reports no logprobs; use /v1/chat/completions")
        if self.background and (self.stream or not self.store):
            raise RequestError("background", "needs store to be true and stream to be false; poll for the response")
        if any(tool.get("type") != "function" for tool in self.tools):
            raise RequestError("tools", 'the server runs no tools of its own; each must have the type "function"')

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def chat_fields(self, history: list[Message]) -> dict[str, Any]:
        """The fields that a chat completion spells differently. `history` ends with this request's input."""
        format = self.text.format if self.text else None
        functions = [{key: tool[key] for key in tool if key != "type" and tool[key] is not None} for tool in self.tools]
        if self.reasoning and self.reasoning.context == "current_turn":
            asked = max((at for at, message in enumerate(history) if message["role"] == "user"), default=0)
            history = [message | {"reasoning_content": None} for message in history[:asked]] + history[asked:]
        return {
            "messages": [{"role": "system", "content": self.instructions}, *history] if self.instructions else history,
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": _choice(self.tool_choice),
            "response_format": {"json_schema": format, **format} if format and "schema" in format else format,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "max_tokens": self.max_output_tokens,
        }


def _choice(choice: str | NamedChoice | AllowedChoice) -> Any:
    if isinstance(choice, AllowedChoice):
        allowed = {"mode": choice.mode, "tools": list(map(_choice, choice.tools))}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice if isinstance(choice, str) else {"function": {"name": choice.name}}


def to_messages(items: Iterable[Item]) -> list[Message]:
    """A run of the assistant's reasoning, text and calls is one message."""
    messages: list[Message] = []

    def assistant() -> Message:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    def extend(field: str, text: str) -> None:
        assistant()[field] = "\n\n".join(filter(None, (assistant().get(field), text)))

    for item in items:
        if item.type == "reasoning":
            extend("reasoning_content", _text(item.content or item.summary))
        elif item.type == "function_call" and item.name:
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            assistant().setdefault("tool_calls", []).append(call)
        elif item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
        elif item.type != "message" or item.role is None:
            kinds = "a message with a role, reasoning, a function_call with a name, or a function_call_output"
            raise RequestError("input", f"each item must be {kinds}; this one has the type {item.type[:40]!r}")
        elif item.role == "assistant":
            extend("content", _text(item.content))
        else:
            messages.append({"role": item.role, "content": _content(item.content)})
    return messages


def _content(content: str | list[Part] | None) -> str | list[dict[str, Any]]:
    if not isinstance(content, list) or all(part.type != "input_image" for part in content):
        return _text(content)
    return [_image(part) if part.type == "input_image" else {"type": "text", "text": _text([part])} for part in content]


def _image(part: Part) -> dict[str, Any]:
    if part.image_url is None:
        raise RequestError("input", "an input_image needs an image_url; a file_id is not supported")
    return {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}


def _text(content: str | list[Part] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    if other := next((part for part in content if part.type not in TEXT_PARTS), None):
        raise RequestError("input", f"content of type {other.type[:40]!r} is not supported here; send text")
    return "".join(part.text or part.refusal for part in content)
