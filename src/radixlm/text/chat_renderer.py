"""Renders a conversation with the model's chat template, in transformers' Jinja sandbox."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jinja2

from radixlm.errors import RequestError, StartupError, TemplateTimeout
from radixlm.text.media_parts import MediaParts, as_part
from radixlm.text.messages import Message
from radixlm.text.named_templates import TemplateSource
from radixlm.text.normalize_messages import MessageNormalizer, Tools
from radixlm.text.parsers import choose_format
from radixlm.text.repairs import join_replies, quote_markers, simplify_tool
from radixlm.text.template_capabilities import TemplateCapabilities, TemplateMessage, turn
from radixlm.text.time_limit import Overtime, TimeLimits
from radixlm.types import MediaKind, MediaPlaceholder

MAX_RENDER_SECONDS = 20.0
_limits = TimeLimits()


class ChatRenderer:
    def __init__(
        self,
        tokenizer: Any,
        override: TemplateSource | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        """`tokenizer` is transformers'. The other arguments override its template and the parsers that it implies."""
        self._tokenizer = tokenizer
        self._override = override.source if override else None
        self.stops = override.stops if override else ()
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        source = self._override or tokenizer.chat_template or ""
        self.source = "\n".join(source.values()) if isinstance(source, dict) else str(source)
        try:
            self.format = choose_format(self.source, tool_call_parser, reasoning_parser)
        except RequestError as error:
            raise StartupError(f"--{error.field.replace('_', '-')}: {error.problem}") from None
        self._plain_capabilities = TemplateCapabilities(self.source, self._fill)
        self._capabilities = TemplateCapabilities(self.source, self._apply)
        self._normalizer = MessageNormalizer(self._capabilities, self.format.calls)
        try:
            self._apply([turn("user", "?")])  # compiles it before the first request
        except TemplateTimeout as error:
            raise StartupError(f"{error.problem} on one short message; give another with --chat-template") from None
        except RequestError as error:
            if override is not None and isinstance(error.__cause__, jinja2.TemplateSyntaxError):
                raise StartupError(f"--chat-template is not valid Jinja: {error.__cause__.message}") from error

    @property
    def text_after_system(self) -> str:
        """What the template writes after a system message's text, to the end of a short prompt."""
        return self._capabilities.text_after_system

    def render(
        self,
        messages: Sequence[Message],
        tools: Tools | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
        documents: list[dict[str, Any]] | None = None,
        parts: MediaParts | None = None,
    ) -> str:
        """The prompt, special tokens included: encode it without adding any. With `parts`, it may hold files."""
        variables = variables or {}
        if reserved := self._reserved.intersection(variables):
            raise RequestError("chat_template_kwargs", f"{min(reserved)!r} is not a template variable")
        if documents and not self._capabilities.shows_documents:
            raise RequestError("documents", "this model's chat template does not show them; put them into a message")
        if parts:
            messages = list(map(parts.mark, messages))
            tools, documents = parts.quote([tools, documents])
        errors = []
        for turns, shown in self._list_forms(messages, tools):
            turns = parts.restore(turns) if parts else turns
            continuing = continue_final_message and turns[-1]["role"] == "assistant"
            ending = {
                "continue_final_message": continuing,
                "add_generation_prompt": add_generation_prompt and not continuing,
            }
            try:
                return self._apply(turns, tools=shown, documents=documents, **ending, **variables)
            except TemplateTimeout:
                raise
            except RequestError as error:
                errors.append(error)
        raise errors[0]

    def render_pair(self, query: str, document: str, instruction: str | None) -> str:
        """A reranker's prompt. Templates take the texts by role or by index, and the instruction in three ways."""
        turns = [turn("query", query), turn("document", document)]
        if instruction is None:
            return self._fill(turns)
        return self._fill([*turns, turn("system", instruction)], instruct=instruction, instruction=instruction)

    def open_parts(self, markers: Mapping[MediaKind, MediaPlaceholder]) -> MediaParts:
        """Returns the `parts` for one call of `render`, which collects the prompt's files in it."""
        return MediaParts(self._plain_capabilities, markers)

    def _list_forms(
        self, messages: Sequence[Message], tools: Tools | None
    ) -> Iterator[tuple[list[TemplateMessage], Tools | None]]:
        """The turns and the tools for the template. Each later form is for one that has rejected the earlier ones."""
        turns, shown = self._normalizer.normalize(messages, tools)
        yield turns, shown
        if shown and not self._capabilities.accepts_tools(shown):
            tools = [tool if self._capabilities.accepts_tools([tool]) else simplify_tool(tool) for tool in shown]
            yield turns, tools
        for quotes in False, True:
            repaired = join_replies(quote_markers(messages, self.source) if quotes else messages)
            yield self._normalizer.normalize(repaired, tools, alternates=True)

    def _apply(self, turns: list[TemplateMessage], /, **variables: Any) -> str:
        if self._plain_capabilities.needs_parts:
            turns = [t | {"content": [as_part(t["content"])]} if isinstance(t["content"], str) else t for t in turns]
        return self._fill(turns, **variables)

    def _fill(self, turns: list[TemplateMessage], /, *, add_generation_prompt: bool = True, **variables: Any) -> str:
        if not self.source:
            raise RequestError("messages", "the model has no chat template; start the server with --chat-template")
        options = {"chat_template": self._override, "tokenize": False, "add_generation_prompt": add_generation_prompt}
        render = partial(self._tokenizer.apply_chat_template, turns, **options, **variables)
        try:
            prompt: str = _limits.run(MAX_RENDER_SECONDS, render)
        except Overtime:
            raise TemplateTimeout("messages", f"the chat template did not finish in {MAX_RENDER_SECONDS:g} s") from None
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError("messages", f"the chat template failed: {str(error)[:500]}") from error
        return prompt
