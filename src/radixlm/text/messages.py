"""A conversation as OpenAI's clients send it. The other chat protocols are translated into this."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from radixlm.errors import RequestError
from radixlm.types import MediaKind

FILE_PARTS: dict[str, MediaKind] = {"image_url": "image", "video_url": "video"}


class FunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: FunctionCall
    id: str | None = None


class MediaUrl(Struct):
    url: str
    detail: str | None = None
    num_frames: int | None = None


class ContentPart(Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | MediaUrl | None = None
    video_url: str | MediaUrl | None = None

    @property
    def kind(self) -> MediaKind | None:
        """Of its file, if it is one."""
        return FILE_PARTS.get(self.type)

    @property
    def words(self) -> str:
        if self.type not in ("text", "refusal"):
            raise RequestError("messages", f"content of type {self.type[:40]!r} is not supported here; send text")
        return self.text or self.refusal

    @property
    def source(self) -> dict[str, Any]:
        """Its file, as an item of `image_data` or `video_data`."""
        if (file := getattr(self, self.type)) is None:
            raise RequestError("messages", f"a part of type {self.type} needs {self.type}: {{url}}")
        return structs.asdict(MediaUrl(file) if isinstance(file, str) else file)


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # another name for the same
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    function_call: Any = None
    audio: Any = None

    def __post_init__(self) -> None:
        if self.function_call:
            raise RequestError("messages", "function_call is not supported; use tool_calls")
        if self.audio:
            raise RequestError("messages", "audio is not supported; send its transcript as content")

    @property
    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or self.refusal or ""
        return "".join(part.words for part in self.content)


Conversation = Annotated[list[Message], Meta(min_length=1, max_length=16384)]
