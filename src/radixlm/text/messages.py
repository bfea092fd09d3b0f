"""The conversation that every chat protocol decodes into.

`Message` has the shape that chat templates were written for, which is also its shape in a chat completion's JSON.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from radixlm.errors import RequestError
from radixlm.types import MediaKind

MAX_MESSAGES = 16384
FILE_PARTS: dict[str, MediaKind] = {"image_url": "image", "video_url": "video"}

Role = Literal["system", "developer", "user", "assistant", "tool"]
ToolMode = Literal["auto", "none", "required", "named"]
Verbosity = Literal["low", "medium", "high"]


def left_out(what: str) -> str:
    """The note that the model is shown in place of something that it cannot be."""
    return f"[{what} was left out here, because you cannot read it.]"


def function_tool(**fields: Any) -> dict[str, Any]:
    """A tool in the form that chat templates take. Fields that are None are left out."""
    return {"type": "function", "function": {name: value for name, value in fields.items() if value is not None}}


def object_schema(properties: Mapping[str, Any], *required: str) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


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
    # SGLang's options for preprocessing, which would change the reply. Only null is accepted.
    fps: None = None
    max_frames: None = None
    max_dynamic_patch: None = None
    min_dynamic_patch: None = None
    max_tokens_per_frame: None = None
    max_image_tokens: None = None


class ContentPart(Struct, omit_defaults=True):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | MediaUrl | None = None
    video_url: str | MediaUrl | None = None

    @property
    def kind(self) -> MediaKind | None:
        """The kind of file that it holds, or None for text."""
        return FILE_PARTS.get(self.type)

    @property
    def plain_text(self) -> str:
        if self.type not in ("text", "refusal"):
            raise RequestError("messages", f"content of type {self.type[:40]!r} is not supported here; send text")
        return self.text or self.refusal

    @property
    def source(self) -> dict[str, Any]:
        """Its file, as an item of `image_data` or `video_data`."""
        if (file := getattr(self, self.type)) is None:
            raise RequestError("messages", f"a part of type {self.type} needs {self.type}: {{url}}")
        file = MediaUrl(file) if isinstance(file, str) else file
        return {"url": file.url, "detail": file.detail, "num_frames": file.num_frames}


class Message(Struct, omit_defaults=True):
    role: Role
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # another name for the same
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    function_call: Any = None
    audio: Any = None
    tools: Any = None

    def __post_init__(self) -> None:
        if self.function_call:
            raise RequestError("messages", "function_call is not supported; use tool_calls")
        if self.audio:
            raise RequestError("messages", "audio is not supported; send its transcript as content")
        if self.tools:
            raise RequestError("messages", "a message cannot bring tools; list them in the request's tools")

    @property
    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or self.refusal or ""
        return "".join(part.plain_text for part in self.content)


Messages = Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]


class Conversation(Struct, frozen=True):
    """What the chat template shows the model, and which tool calls the reply may hold."""

    messages: list[Message]
    tools: list[dict[str, Any]]  # each `{"type": "function", "function": {name, description, parameters}}`
    tool_mode: ToolMode
    tool_names: list[str]  # the tools that may be called; empty allows all
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    thinking: bool | None = None  # None leaves it to `reasoning_effort`, or to the template
    reasoning_effort: str | None = None
    verbosity: Verbosity | None = None
    # Tools that are defined where a message loads them, so that the list at the start of the prompt stays cached.
    unlisted_tools: frozenset[str] = frozenset()
    input_grammars: dict[str, str] = {}  # by tool: the Lark grammar of its one argument, the string `input`
