"""Detects what a chat template supports (system messages, tools, reasoning, pictures) by rendering small samples.

Each sample holds `MARK` in one place. The template supports that place if the mark appears in the prompt.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from radixlm.errors import RequestError, TemplateTimeout
from radixlm.types import MediaKind

TemplateMessage = dict[str, Any]  # a message as a template sees it

MARK = "MARK"
SHORT_ID = "a" * 9


def turn(role: str, content: Any, **fields: Any) -> TemplateMessage:
    return {"role": role, "content": content, **fields}


def call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class TemplateCapabilities:
    def __init__(self, source: str, apply: Callable[..., str]) -> None:
        self._source = source
        self._apply = apply
        self._shown_files: dict[str, set[MediaKind]] = {}

    @cached_property
    def knows_developer(self) -> bool:
        """Many templates print any role they are given, so only one that names this role counts."""
        return "developer" in self._source and self._shows_late("developer")

    @cached_property
    def shows_system(self) -> bool:
        return MARK in self._sample(turn("system", MARK), turn("user", "?"))

    @cached_property
    def shows_system_to_the_end(self) -> bool:
        """Mistral Nemo's template shows the system message only if a user's message is the last."""
        shown = self._sample(turn("system", MARK), turn("user", "?"), turn("assistant", "!"))
        return MARK in shown or not shown

    @cached_property
    def text_after_system(self) -> str:
        return self._sample(turn("system", MARK), turn("user", "?")).partition(MARK)[2]

    @cached_property
    def shows_second_system(self) -> bool:
        return self._sample(turn("system", MARK), turn("system", MARK), turn("user", "?")).count(MARK) == 2

    @cached_property
    def shows_late_system(self) -> bool:
        return self._shows_late("system")

    @cached_property
    def shows_tools(self) -> bool:
        return MARK in self._sample(turn("user", "?"), tools=[_tool(MARK, description="?")])

    @cached_property
    def shows_tools_without_user(self) -> bool:
        return MARK in self._sample(
            turn("assistant", "", tool_calls=[self._call()]), tools=[_tool(MARK, description="?")]
        )

    @cached_property
    def shows_documents(self) -> bool:
        return MARK in self._sample(turn("user", "?"), documents=[{"doc_id": 1, "title": "?", "text": MARK}])

    @cached_property
    def needs_descriptions(self) -> bool:
        return self.shows_tools and not self._sample(turn("user", "?"), tools=[_tool("f")])

    @cached_property
    def shows_calls(self) -> bool:
        return any(MARK in self._sample_call(arguments) for arguments in ({"key": MARK}, f'{{"key": "{MARK}"}}'))

    @cached_property
    def shows_parallel_calls(self) -> bool:
        arguments = f'{{"key": "{MARK}"}}' if self.wants_string_arguments else {"key": MARK}
        return MARK in self._sample_call(tool_calls=[self._call(), call("b" * len(SHORT_ID), "f", arguments)])

    @cached_property
    def shows_results(self) -> bool:
        return "tool" in self._source and MARK in self._sample_call(result=MARK)

    @cached_property
    def shows_lone_results(self) -> bool:
        """Whether it shows a tool's result that follows no call."""
        return self.shows_results and MARK in self._sample(turn("user", "?"), turn("tool", MARK, tool_call_id=SHORT_ID))

    @cached_property
    def wants_string_arguments(self) -> bool:
        shown = self._sample_call({"key": MARK})
        if MARK in shown and repr(MARK) not in shown:  # neither dropped nor printed as Python
            return False
        return (text := f'{{"key": "{MARK}"}}') in self._sample_call(text)

    @cached_property
    def shows_any_arguments(self) -> bool:
        """Whether it accepts arguments that are a string but not a JSON object."""
        return MARK in self._sample_call(MARK)

    @cached_property
    def wants_short_call_ids(self) -> bool:
        """Mistral's templates insist on nine letters or digits."""
        return bool(self._sample_call()) and not self._sample_call(tool_calls=[self._call("call_" + "a" * 24)])

    @cached_property
    def wants_null_content(self) -> bool:
        """Whether an empty `content` beside a tool call is rendered as a message of its own."""
        return 0 < len(self._sample_call(content=None)) < len(self._sample_call())

    @cached_property
    def shows_content_with_reasoning(self) -> bool:
        """gpt-oss's template accepts content or reasoning beside a tool call, but not both."""
        return bool(self._sample_call(content="!", reasoning_content="?", thinking="?"))

    @cached_property
    def reasoning_key(self) -> str | None:
        """The field that holds reasoning, or None if it is a part of the content."""
        for key in "reasoning_content", "thinking":
            if MARK in self._sample_call(None, **{key: MARK}):
                return key
        shown = self._sample_call(content=[{"type": "thinking", "thinking": MARK}])
        return None if MARK in shown and repr(MARK) not in shown else "reasoning_content"

    @cached_property
    def needs_parts(self) -> bool:
        """Some templates for pictures drop content that is a string."""
        parts = [{"type": "text", "text": MARK}]
        return MARK not in self._sample(turn("user", MARK)) and MARK in self._sample(turn("user", parts))

    def find_shown_files(self, role: str) -> set[MediaKind]:
        """The kinds of file for which the template writes a placeholder, in a message of this role."""

        def sample(*parts: dict[str, str]) -> str:
            content = [{"type": "text", "text": MARK}, *parts]
            if role == "tool":
                return self._sample_call(result=content)
            asking, own = turn("user", [{"type": "text", "text": "?"}]), turn(role, content)
            return self._sample(*{"user": [own], "assistant": [asking, own, asking]}.get(role, [own, asking]))

        if role not in self._shown_files:
            plain = sample()
            reads_parts = MARK in plain and repr(MARK) not in plain and f'"text": "{MARK}"' not in plain
            kinds: tuple[MediaKind, ...] = ("image", "video") if reads_parts else ()
            self._shown_files[role] = {kind for kind in kinds if sample({"type": kind}) not in ("", plain)}
        return self._shown_files[role]

    def accepts_tools(self, tools: list[dict[str, Any]]) -> bool:
        return bool(self._sample(turn("user", "?"), tools=tools))

    def _shows_late(self, role: str) -> bool:
        exchange = turn(role, MARK), turn("user", "?"), turn("assistant", "!")
        return self._sample(*exchange, turn(role, MARK), turn("user", "?")).count(MARK) == 2

    def _call(self, call_id: str = SHORT_ID) -> dict[str, Any]:
        return call(call_id, "f", "{}" if self.wants_string_arguments else {})

    def _sample_call(self, arguments: str | dict[str, Any] | None = None, *, result: Any = "!", **fields: Any) -> str:
        calls = [self._call() if arguments is None else call(SHORT_ID, "f", arguments)]
        asking = turn("assistant", "", tool_calls=calls) | fields
        answer = turn("tool", result, tool_call_id=asking["tool_calls"][0]["id"])
        return self._sample(turn("user", "?"), asking, answer, tools=[_tool("f", description="?")])

    def _sample(self, *turns: TemplateMessage, **variables: Any) -> str:
        """Renders a conversation. Returns "" if the template raises."""
        try:
            return self._apply(list(turns), **variables)
        except TemplateTimeout:
            raise
        except RequestError:
            return ""


def _tool(name: str, **fields: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, **fields, "parameters": parameters}}
