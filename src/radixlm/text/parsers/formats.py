"""How each model family marks its reasoning and its tool calls, and how to tell the family from a chat template."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from radixlm.errors import RequestError
from radixlm.text.parsers.arguments import Reader, Tagged, read_keywords, read_object
from radixlm.text.parsers.elements import NAMESPACE, read_elements
from radixlm.text.parsers.scanner import compact
from radixlm.text.parsers.values import GEMMA_QUOTE


@dataclass(frozen=True)
class ReasoningFormat:
    sign: str  # a template that holds this text is of this format
    opener: str
    closer: str
    is_implied: bool = False  # the model reasons first, even if nobody writes the opener
    wrappers: tuple[str, ...] = ()  # markers around the answer that follows


@dataclass(frozen=True)
class CallFormat:
    """A run of calls reads `trigger first CALL tail (again CALL tail)... closing`. A CALL is `name middle arguments`.

    Whitespace is as the model writes it. The parser does not insist on it.
    """

    sign: str
    trigger: str
    first: str = ""
    middle: str = ""
    tail: str = ""
    again: str = ""  # empty if there can be only one call
    closing: str = ""
    sign_off: str = ""  # may follow the closing
    read: Reader = read_object
    key: str = ""  # if set, a CALL is instead a JSON object, with its arguments under this key
    is_bare: bool = False  # calls that begin the reply need no trigger
    is_numbered: bool = False  # a name is followed by a colon and the number of the call

    @cached_property
    def tail_parts(self) -> list[str]:
        """A model may leave out any of them."""
        return re.findall(r"<[^<>]+>|[^<\s]+", self.tail)

    @cached_property
    def followers(self) -> tuple[str, ...]:
        """The markup that may come after a call's arguments, without whitespace. The first closes the call."""
        markup = (*self.tail_parts[-1:], self.closing, self.sign_off, self.trigger, self.again)
        return tuple(dict.fromkeys(compact(each) for each in markup if "<" in each or each == self.trigger))

    @cached_property
    def opening(self) -> str:
        """How a run of calls goes on after its trigger, without whitespace. It is empty if a name comes first."""
        return compact(self.first + ('{"' if self.key else ""))

    def around(self, name: str, number: int) -> tuple[str, str]:
        """The text of a CALL before and after its arguments."""
        if self.key:
            return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.key}": ', "}"
        return (f"{name}:{number}" if self.is_numbered else name) + self.middle, ""

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """Calls, from their names and their arguments in JSON."""
        written = [arguments.join(self.around(name, i)) + self.tail for i, (name, arguments) in enumerate(calls)]
        return self.trigger + self.first + self.again.join(written) + self.closing


# gpt-oss writes a series of messages, each with a header that names its channel and perhaps a tool.
CHANNEL_REASONING = ReasoningFormat("<|channel|>", "<|channel|>analysis<|message|>", "<|end|>")
CHANNEL_CALLS = CallFormat("<|channel|>", "<|channel|>", "commentary to=functions.", " <|constrain|>json<|message|>")
NEXT_MESSAGE = "<|start|>assistant"
FINAL_CHANNEL = "<|channel|>final<|message|>"

_THINK = ReasoningFormat("</think>", "<think>", "</think>")
_ALWAYS_THINK = replace(_THINK, is_implied=True)

# In both tables the first format whose sign is in the template wins. A name stands for one format or a few.
REASONING_FORMATS: Mapping[str, tuple[ReasoningFormat, ...]] = {
    "gpt-oss": (CHANNEL_REASONING,),
    "gemma4": (ReasoningFormat("<|channel>", "<|channel>thought", "<channel|>"),),
    "mistral": (ReasoningFormat("[THINK]", "[THINK]", "[/THINK]"),),
    "kimi": (ReasoningFormat("◁think▷", "◁think▷", "◁/think▷"),),
    "minimax-m3": (ReasoningFormat("<mm:think>", "<mm:think>", "</mm:think>"),),
    "granite": (replace(_THINK, sign="<response></response>", wrappers=("<response>", "</response>")),),
    **dict.fromkeys(("qwen3", "deepseek-v3", "deepseek-v4", "glm45", "glm47", "kimi_k2", "nemotron_3"), (_THINK,)),
    **dict.fromkeys(("deepseek-r1", "qwen3-thinking", "step3", "step3p5"), (_ALWAYS_THINK,)),
    **dict.fromkeys(("minimax", "minimax-append-think"), (_ALWAYS_THINK,)),
}


def _deepseek(word: str) -> str:
    """DeepSeek's and Step's tokens are framed by full-width bars."""
    return f"<\uff5c{word}\uff5c>"


def _dsml(block: str) -> CallFormat:
    """DeepSeek V3.2 and V4 differ only in the name of the tag around the calls."""
    opening, closing = "<\uff5cDSML\uff5c", "</\uff5cDSML\uff5c"
    invoke, end = f'\n{opening}invoke name="', f"{closing}invoke>"
    read = Tagged(f'{opening}parameter name="', '"', ">", f"{closing}parameter>", end, marks_strings=True)
    trigger = f"{opening}{block}>"
    return CallFormat(trigger, trigger, invoke, '">\n', f"\n{end}", invoke, f"\n{closing}{block}>", read=read)


_BEGIN, _SEP, _END = map(_deepseek, ("tool▁call▁begin", "tool▁sep", "tool▁call▁end"))
_DEEPSEEK = CallFormat(
    _SEP, _deepseek("tool▁calls▁begin"), _BEGIN, _SEP, _END, _BEGIN, closing=_deepseek("tool▁calls▁end")
)
_STEP_CALL = f'{_deepseek("tool_call_begin")}function{_deepseek("tool_sep")}<steptml:invoke name="'
_HERMES = CallFormat("<tool_call>", "<tool_call>", "\n", "", "\n</tool_call>", "\n<tool_call>\n", key="arguments")
_JSON_LIST = CallFormat("[TOOL_CALLS]", "[TOOL_CALLS]", first="[", again=", ", closing="]", key="arguments")
_GLM = CallFormat(
    "<arg_key>",
    "<tool_call>",
    tail="</tool_call>",
    again="<tool_call>",
    read=Tagged("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", end="</tool_call>"),
)
_QWEN_CODER = CallFormat(
    "<parameter=",
    "<tool_call>",
    first="\n<function=",
    middle=">\n",
    tail="\n</function>\n</tool_call>",
    again="\n<tool_call>\n<function=",
    read=Tagged("<parameter=", ">", "", "</parameter>", end="</function>", padding="\n"),
)

CALL_FORMATS: Mapping[str, tuple[CallFormat, ...]] = {
    "gpt-oss": (CHANNEL_CALLS,),
    "gemma4": (CallFormat(GEMMA_QUOTE, "<|tool_call>", "call:", "", "<tool_call|>", "<|tool_call>call:"),),
    "minimax-m3": (
        CallFormat(
            NAMESPACE,
            f"{NAMESPACE}<tool_call>",
            first=f'\n{NAMESPACE}<invoke name="',
            middle='">',
            tail=f"{NAMESPACE}</invoke>",
            again=f'\n{NAMESPACE}<invoke name="',
            closing=f"\n{NAMESPACE}</tool_call>",
            read=read_elements,
        ),
    ),
    "minimax-m2": (
        CallFormat(
            "<minimax:tool_call>",
            "<minimax:tool_call>",
            first='\n<invoke name="',
            middle='">\n',
            tail="\n</invoke>",
            again='\n<invoke name="',
            closing="\n</minimax:tool_call>",
            read=Tagged('<parameter name="', '">', "", "</parameter>", end="</invoke>"),
        ),
    ),
    **dict.fromkeys(("qwen3_coder", "step3p5"), (_QWEN_CODER,)),
    **dict.fromkeys(("glm45", "glm47", "glm"), (_GLM,)),
    "step3": (
        CallFormat(
            "<steptml:invoke",
            _deepseek("tool_calls_begin"),
            first=_STEP_CALL,
            middle='">',
            tail="</steptml:invoke>" + _deepseek("tool_call_end"),
            again=_STEP_CALL,
            closing=_deepseek("tool_calls_end"),
            read=Tagged('<steptml:parameter name="', '">', "", "</steptml:parameter>", end="</steptml:invoke>"),
        ),
    ),
    "kimi_k2": (
        CallFormat(
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_begin|>",
            first="<|tool_call_begin|>functions.",
            middle="<|tool_call_argument_begin|>",
            tail="<|tool_call_end|>",
            again="<|tool_call_begin|>functions.",
            closing="<|tool_calls_section_end|>",
            is_numbered=True,
        ),
    ),
    "deepseekv32": (_dsml("function_calls"),),
    "deepseekv4": (replace(_dsml("tool_calls"), sign="\uff5cDSML\uff5c"),),
    "deepseekv3": (
        replace(
            _DEEPSEEK,
            sign=f"['type'] + '{_SEP}",
            first=f"{_BEGIN}function{_SEP}",
            middle="\n```json\n",
            tail=f"\n```{_END}",
            again=f"\n{_BEGIN}function{_SEP}",
        ),
    ),
    "deepseekv31": (_DEEPSEEK,),
    "mistral": (CallFormat("[ARGS]", "[TOOL_CALLS]", middle="[ARGS]", again="[TOOL_CALLS]"), _JSON_LIST),
    "granite": (replace(_JSON_LIST, sign="<|tool_call|>", trigger="<|tool_call|>"),),
    "pythonic": (
        CallFormat(
            "<|python_start|>",
            "<|python_start|>",
            first="[",
            middle="(",
            tail=")",
            again=", ",
            closing="]",
            sign_off="<|python_end|>",
            read=read_keywords,
            is_bare=True,
        ),
    ),
    **dict.fromkeys(("qwen25", "qwen", "hermes"), (_HERMES,)),
    "llama3": (CallFormat("ipython", "<|python_tag|>", again="; ", key="parameters", is_bare=True),),
}


@dataclass(frozen=True)
class ReplyFormat:
    """How one model writes."""

    reasoning: ReasoningFormat | None
    calls: CallFormat

    @property
    def has_channels(self) -> bool:
        return self.calls is CHANNEL_CALLS


def choose_format(template: str, tool_call_parser: str | None, reasoning_parser: str | None) -> ReplyFormat:
    """The formats that are named, or else those of a template. A model that knows no tools is taught Qwen's format."""
    calls = _choose(CALL_FORMATS, template, tool_call_parser, "tool_call_parser") or _HERMES
    reasoning = _choose(REASONING_FORMATS, template, reasoning_parser, "reasoning_parser")
    if calls is CHANNEL_CALLS or reasoning is CHANNEL_REASONING:
        if {tool_call_parser, reasoning_parser} - {None, "gpt-oss"}:
            field = "reasoning_parser" if tool_call_parser in (None, "gpt-oss") else "tool_call_parser"
            raise RequestError(field, "gpt-oss has one format for both calls and reasoning; name gpt-oss or nothing")
        return ReplyFormat(CHANNEL_REASONING, CHANNEL_CALLS)
    return ReplyFormat(reasoning, calls)


F = TypeVar("F", CallFormat, ReasoningFormat)


def _choose(table: Mapping[str, tuple[F, ...]], template: str, name: str | None, field: str) -> F | None:
    if name is None:
        return next((each for formats in table.values() for each in formats if each.sign in template), None)
    if name not in table:
        raise RequestError(field, f"expected one of {', '.join(sorted(table))}; got {name[:40]!r}")
    return next((each for each in table[name] if each.sign in template), table[name][-1])
