"""A conversation as OpenAI's clients send it. The other chat protocols are translated into this."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from radixlm.errors import RequestError


class Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: Function
    id: str | None = None


class Part(Struct):
    type: str
    text: str = ""
    refusal: str = ""


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # another name for the same
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        for part in self.content:
            if part.type not in ("text", "refusal"):
                raise RequestError("messages", f"content of type {part.type[:40]!r} is not supported yet; send text")
        return "".join(part.text or part.refusal for part in self.content)


Conversation = Annotated[list[Message], Meta(min_length=1, max_length=16384)]
