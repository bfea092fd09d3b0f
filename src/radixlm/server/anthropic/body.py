"""The body of POST /v1/messages, and the `Conversation` that it describes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from radixlm.engine.frontend.unsupported_fields import GENERATION, Refusals, unsupported
from radixlm.engine.frontend.validation import Count
from radixlm.errors import RequestError
from radixlm.server.anthropic.blocks import BlockReader, ContentBlock, as_blocks
from radixlm.server.anthropic.tools import ToolParam
from radixlm.server.chat import ChatBody
from radixlm.text.messages import Conversation, Message, ToolMode

TOOL_MODES: dict[str, ToolMode] = {"auto": "auto", "any": "required", "tool": "named", "none": "none"}
# Claude Code's first system block. It changes between requests, so it would keep the prefix cache from ever matching.
BILLING_HEADER = re.compile(r"x-anthropic-billing-header:.*\n*")


class TurnConfig(Struct, forbid_unknown_fields=True):
    effort: str | None = None


class MessageParam(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[ContentBlock] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None

    def __post_init__(self) -> None:
        if self.content is None and not (self.role == "system" and self.output_config):
            raise RequestError("messages", "a message needs content")


class ToolChoiceParam(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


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
        choice, reader = self.tool_choice or ToolChoiceParam("auto"), self._block_reader()
        messages = [*self._system_message(reader), *self._turns(reader)]
        if choice.type == "tool" and any(tool.name == choice.name and not tool.is_offered for tool in self.tools):
            raise RequestError("tool_choice", "this server cannot run that tool; name one that the client runs")
        configs = [self.output_config, *(each.output_config for each in self.messages)]
        return Conversation(
            messages,
            [tool for name, tool in reader.tools.items() if name not in reader.removed],
            TOOL_MODES[choice.type],
            [choice.name] if choice.type == "tool" else [],
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=not (messages and messages[-1].tool_calls),
            thinking=self.thinking is not None and self.thinking.type != "disabled",
            reasoning_effort=next((each.effort for each in reversed(configs) if each and each.effort), None),
            unlisted_tools=frozenset(reader.unlisted),
        )

    def _block_reader(self) -> BlockReader:
        """A deferred tool is defined where a block loads it. If a hosted search was to find it, it is listed."""
        offered = [tool for tool in self.tools if tool.is_offered]
        definitions = {tool.name: tool.definition() for tool in offered}
        if len(definitions) < len(offered):
            raise RequestError("tools", "two tools have the same name")
        has_hosted_search = any((tool.type or "").startswith("tool_search_tool") for tool in self.tools)
        return BlockReader(definitions, {tool.name for tool in offered if tool.defer_loading and not has_hosted_search})

    def _system_message(self, reader: BlockReader) -> Iterable[Message]:
        blocks = as_blocks(self.system or None)
        if blocks and (header := BILLING_HEADER.match(blocks[0].text)):
            blocks = [*as_blocks(blocks[0].text[header.end() :] or None), *blocks[1:]]
        return reader.messages("system", blocks) if blocks else ()

    def _turns(self, reader: BlockReader) -> Iterator[Message]:
        asked = max((at for at, each in enumerate(self.messages) if each.role == "user"), default=0)
        shown = [each for at, each in enumerate(self.messages) if at >= asked or each.clear_at != "next_user_message"]
        shown = [each for each in shown if each.content or each.role != "system"]  # it may only set the effort
        for role, run in groupby(shown, key=lambda each: each.role):  # Anthropic's API joins these too
            yield from reader.messages(role, [block for each in run for block in as_blocks(each.content)])


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: Count
