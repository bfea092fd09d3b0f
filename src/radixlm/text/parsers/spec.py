"""What one reply may hold. Its parser and its grammar are both built from this, so they always agree."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Annotated, Any, Self

from msgspec import Meta, Struct

from radixlm.text.parsers.formats import FINAL_CHANNEL, NEXT_MESSAGE, ReplyFormat


class Tool(Struct):
    name: Annotated[str, Meta(max_length=256, pattern=r"^\S+$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ReplyStart(Enum):
    """The state in which the prompt leaves the model: before, inside or after its reasoning."""

    UNDECIDED = auto()  # it may reason or not
    REASONING = auto()
    AFTER_REASONING = auto()
    ANSWER = auto()  # every character is part of the answer

    @classmethod
    def after(cls, prompt: str, format: ReplyFormat, begun: str | None = None) -> Self:
        """`begun` is the text of the assistant's message that the reply continues, if it continues one."""
        reasoning, ending = format.reasoning, prompt.rstrip()
        if reasoning is None:
            return cls.ANSWER
        if begun is not None:
            return cls.REASONING if begun.rfind(reasoning.opener) > begun.rfind(reasoning.closer) else cls.ANSWER
        if ending.endswith(reasoning.closer):
            return cls.AFTER_REASONING
        return cls.REASONING if reasoning.is_implied or ending.endswith(reasoning.opener) else cls.UNDECIDED


@dataclass(frozen=True)
class ReplySpec:
    format: ReplyFormat
    start: ReplyStart
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that may be called, by name
    must_call: bool = False
    one_call: bool = False  # at most
    schema: dict[str, Any] | None = None  # of an answer that is not a call
    input_grammars: Mapping[str, str] = field(default_factory=dict)  # by tool: the Lark of its one argument, `input`

    @property
    def needs_grammar(self) -> bool:
        limits_calls = self.must_call or self.one_call or any(tool.strict for tool in self.tools.values())
        return self.schema is not None or bool(self.input_grammars) or (bool(self.tools) and limits_calls)

    @property
    def has_markers(self) -> bool:
        """Whether the reply may hold reasoning or tool calls, whose markers the parser must see."""
        return (
            bool(self.tools) or self.format.has_channels or self.start in (ReplyStart.UNDECIDED, ReplyStart.REASONING)
        )

    @property
    def skip_reasoning_text(self) -> str:
        """What to add to the prompt, so that the model answers without reasoning."""
        reasoning = self.format.reasoning
        closer = reasoning.closer if reasoning and self.start is ReplyStart.REASONING else ""
        if self.format.has_channels and self.start is not ReplyStart.ANSWER:
            return (closer and closer + NEXT_MESSAGE) + FINAL_CHANNEL
        return closer

    @property
    def reasoning_blocks(self) -> list[tuple[str, str]]:
        """For each block of reasoning that the reply may begin with: its opener, and the text that closes it early."""
        reasoning = self.format.reasoning
        if reasoning is None or self.start not in (ReplyStart.UNDECIDED, ReplyStart.REASONING):
            return []
        opener = "" if self.start is ReplyStart.REASONING else reasoning.opener
        if not self.format.has_channels:
            return [(opener, reasoning.closer)]
        # The model must be free to call a tool next, and so could begin a second block. After that it has to answer.
        closing = reasoning.closer + NEXT_MESSAGE
        return [(opener, closing), (NEXT_MESSAGE + reasoning.opener, closing + FINAL_CHANNEL)]

    @property
    def reasoning_ends(self) -> tuple[str, ...]:
        """The markers that end reasoning, without whitespace. A call may begin before the reasoning is closed."""
        assert self.format.reasoning is not None
        calls = self.format.calls
        call = calls.trigger + calls.opening
        return (self.format.reasoning.closer, call) if self.tools else (self.format.reasoning.closer,)

    @property
    def unchecked_tools(self) -> set[str]:
        """The tools whose calls need not come from a grammar, and so may be recovered from a near miss."""
        if self.must_call or self.schema is not None:
            return set()
        return {name for name, tool in self.tools.items() if not tool.strict and name not in self.input_grammars}

    @property
    def allows_bare_calls(self) -> bool:
        """Whether a call may omit its trigger. Beside a JSON answer it may not, as the two would look alike."""
        return self.format.calls.is_bare and self.schema is None
