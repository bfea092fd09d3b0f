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

    @property
    def needs_grammar(self) -> bool:
        limits_calls = self.must_call or self.one_call or any(tool.strict for tool in self.tools.values())
        return self.schema is not None or (bool(self.tools) and limits_calls)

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
    def allows_bare_calls(self) -> bool:
        """Whether a call may omit its trigger. Beside a JSON answer it may not, as the two would look alike."""
        return self.format.calls.is_bare and self.schema is None
