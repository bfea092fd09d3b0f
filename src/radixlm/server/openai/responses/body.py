"""The body of POST /v1/responses, and the `Conversation` that it describes."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, structs

from radixlm.engine.frontend.unsupported_fields import GENERATION, Refusals, unsupported
from radixlm.engine.frontend.validation import Label
from radixlm.errors import RequestError
from radixlm.server.chat import ChatBody
from radixlm.server.openai.responses.items import InputItem, to_messages
from radixlm.server.openai.responses.tools import BUILT_IN, OfferedTool, full_name, input_grammars, read_tools
from radixlm.text.messages import Conversation, Message, ToolMode, Verbosity


class ResponsesToolChoice(Struct, omit_defaults=True):
    """One tool, or with the type `allowed_tools`, a subset of them."""

    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[ResponsesToolChoice]" = []

    def resolve(self, offered: dict[str, OfferedTool]) -> tuple[ToolMode, list[str]]:
        chosen = self.tools if self.type == "allowed_tools" else [self]
        if not chosen or (self.type == "allowed_tools") != (self.mode is not None):
            raise RequestError("tool_choice", "allowed_tools needs a mode and tools, and no other type takes them")
        by_short_name = {tool.name: name for name, tool in offered.items()} | {name: name for name in offered}
        names = []
        for each in chosen:
            if each.type not in ("function", "custom", *BUILT_IN):
                problem = f"this server cannot run a tool of the type {each.type[:40]!r}"
                raise RequestError("tool_choice", f"{problem}; name a function or a custom tool")
            name = full_name(each.namespace, each.name or each.type)
            names.append(by_short_name.get(name, name))
        return self.mode or "named", names


class TextOptions(Struct):
    format: dict[str, Any] | None = None
    verbosity: Verbosity | None = None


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
        **unsupported("leave it out", "personality enable_response_messages"),
    }

    input: str | list[InputItem] = []
    instructions: str | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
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

    def formats(self) -> dict[str, dict[str, Any] | None]:
        return super().formats() | {"text.format": self.text.format if self.text else None}

    def offered_tools(self, items: list[InputItem]) -> dict[str, OfferedTool]:
        """The request's tools, and those that items add. A later definition replaces an earlier one."""
        offered = read_tools(self.tools)
        for item in items:
            if item.type in ("additional_tools", "tool_search_output"):
                offered |= read_tools(item.tools)
        return offered

    def conversation(self, items: list[InputItem], offered: dict[str, OfferedTool]) -> Conversation:
        """`items` are those of the previous response, followed by the input."""
        reasoning, choice, history = self.reasoning or ReasoningOptions(), self.tool_choice, to_messages(items)
        if reasoning.context == "current_turn":
            asked = max((at for at, message in enumerate(history) if message.role == "user"), default=0)
            history = [structs.replace(each, reasoning_content=None) for each in history[:asked]] + history[asked:]
        mode, names = (choice, []) if isinstance(choice, str) else choice.resolve(offered)
        efforts = [reasoning.effort, *(item.reasoning.effort for item in items if item.reasoning)]
        found = {name for item in items if item.type == "tool_search_output" for name in read_tools(item.tools)}
        return Conversation(
            [Message("system", self.instructions), *history] if self.instructions else history,
            [tool.function for tool in offered.values()],
            mode,
            names,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=next(filter(None, reversed(efforts)), None),
            verbosity=self.text.verbosity if self.text else None,
            unlisted_tools=frozenset(found.difference(read_tools(self.tools)) if found else ()),
            input_grammars=input_grammars(offered),
        )
