"""The body of POST /v1/responses, and the `Conversation` that it describes."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, structs

from radixlm.engine.frontend.unsupported_fields import GENERATION, Refusals, unsupported
from radixlm.engine.frontend.validation import Label
from radixlm.errors import RequestError
from radixlm.server.chat import ChatBody
from radixlm.text.messages import ContentPart, Conversation, FunctionCall, MediaUrl, Message, ToolCall, ToolMode

TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")


class ItemPart(Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    detail: str | None = None


class InputItem(Struct):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str = ""
    output: str | list[ItemPart] = ""


class NamedChoice(Struct, tag="function"):
    name: str


class AllowedChoice(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedChoice], Meta(min_length=1)]


class TextOptions(Struct):
    format: dict[str, Any] | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(Struct):
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None
    experimental: None = None


class PromptCacheOptions(Struct):
    prewarm: bool = False


class ResponsesBody(ChatBody):
    MESSAGES_FIELD: ClassVar[str] = "input"
    UNSUPPORTED: ClassVar[Refusals] = {
        **GENERATION,
        **unsupported(
            "send the whole input, or use previous_response_id",
            "conversation prompt context_management previous_input_messages",
        ),
        **unsupported("shorten the input yourself", truncation="disabled"),
        **unsupported("leave it out", "personality enable_response_messages"),
    }

    input: str | list[InputItem] = []
    instructions: str | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    n: Literal[1] = 1
    previous_response_id: Label | None = None
    store: bool = True
    background: bool = False
    metadata: dict[str, str] = {}
    include: list[str] = []
    prompt_cache_options: PromptCacheOptions | None = None

    def __post_init__(self) -> None:
        if self.prompt_cache_options and self.prompt_cache_options.prewarm:
            raise RequestError("prompt_cache_options", "prewarm is not supported; ask for one token instead")
        if "message.output_text.logprobs" in self.include:
            raise RequestError("include", "this route reports no logprobs; use /v1/chat/completions")
        if self.background and (self.stream or not self.store):
            raise RequestError("background", "needs store to be true and stream to be false; poll for the response")
        if any(tool.get("allowed_callers") == ["programmatic"] for tool in self.tools):
            raise RequestError("tools", 'the server runs no programs; allowed_callers must hold "direct"')
        if any(tool.get("type") != "function" for tool in self.tools):
            raise RequestError("tools", 'the server runs no tools of its own; each must have the type "function"')

    def formats(self) -> dict[str, dict[str, Any] | None]:
        return super().formats() | {"text.format": self.text.format if self.text else None}

    def input_messages(self) -> list[Message]:
        return [Message("user", self.input)] if isinstance(self.input, str) else to_messages(self.input)

    def conversation(self, history: list[Message]) -> Conversation:
        """`history` is that of the previous response, followed by `input_messages`."""
        reasoning, choice = self.reasoning or ReasoningOptions(), self.tool_choice
        if reasoning.context == "current_turn":
            asked = max((at for at, message in enumerate(history) if message.role == "user"), default=0)
            history = [structs.replace(each, reasoning_content=None) for each in history[:asked]] + history[asked:]
        mode: ToolMode
        if isinstance(choice, AllowedChoice):
            mode, names = choice.mode, [tool.name for tool in choice.tools]
        else:
            mode, names = (choice, []) if isinstance(choice, str) else ("named", [choice.name])
        functions = [{key: tool[key] for key in tool if key != "type" and tool[key] is not None} for tool in self.tools]
        return Conversation(
            [Message("system", self.instructions), *history] if self.instructions else history,
            [{"type": "function", "function": function} for function in functions],
            mode,
            names,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=reasoning.effort,
        )


def to_messages(items: Iterable[InputItem]) -> list[Message]:
    """Consecutive items of the assistant (reasoning, text and calls) become one message."""
    messages: list[Message] = []

    def assistant() -> Message:
        if not messages or messages[-1].role != "assistant":
            messages.append(Message("assistant"))
        return messages[-1]

    def extend(field: str, text: str) -> None:
        setattr(assistant(), field, "\n\n".join(filter(None, (getattr(assistant(), field), text))))

    for item in items:
        if item.type == "reasoning":
            extend("reasoning_content", _text(item.content or item.summary))
        elif item.type == "function_call" and item.name:
            calls = assistant().tool_calls = assistant().tool_calls or []
            calls.append(ToolCall(FunctionCall(item.name, item.arguments), item.call_id))
        elif item.type == "function_call_output":
            messages.append(Message("tool", _content(item.output), tool_call_id=item.call_id))
        elif item.type != "message" or item.role is None:
            kinds = "a message with a role, reasoning, a function_call with a name, or a function_call_output"
            raise RequestError("input", f"each item must be {kinds}; this one has the type {item.type[:40]!r}")
        elif item.role == "assistant":
            extend("content", _text(item.content))
        else:
            messages.append(Message(item.role, _content(item.content)))
    return messages


def _content(content: str | list[ItemPart] | None) -> str | list[ContentPart]:
    if not isinstance(content, list) or all(part.type != "input_image" for part in content):
        return _text(content)
    return [_image(part) if part.type == "input_image" else ContentPart("text", _text([part])) for part in content]


def _image(part: ItemPart) -> ContentPart:
    if part.image_url is None:
        raise RequestError("input", "an input_image needs an image_url; a file_id is not supported")
    return ContentPart("image_url", image_url=MediaUrl(part.image_url, part.detail))


def _text(content: str | list[ItemPart] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    if other := next((part for part in content if part.type not in TEXT_PARTS), None):
        raise RequestError("input", f"content of type {other.type[:40]!r} is not supported here; send text")
    return "".join(part.text or part.refusal for part in content)
