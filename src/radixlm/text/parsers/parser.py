"""Splits a reply into reasoning, content and tool calls while it is being written.

No text is lost: whatever only looks like a call, or calls a tool that was not offered, stays content. The whitespace
that sets reasoning and calls apart from the content is dropped.
"""

import re
from collections.abc import Iterable
from functools import partial
from itertools import groupby
from typing import Literal, NamedTuple

import msgspec

from radixlm.text.parsers.formats import ReasoningFormat
from radixlm.text.parsers.scanner import Mismatch, Reading, Scanner, Sink, compact
from radixlm.text.parsers.spec import ReplySpec, ReplyStart

Kind = Literal["reasoning", "content", "call", "arguments"]

MAX_HEADER_WORDS = 4

_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER_STARTS = ("<|start|>", "<|channel|>", "<|constrain|>")
_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class Segment(NamedTuple):
    """A part of a reply. The text of a "call" is the tool's name, and the "arguments" after it add up to JSON."""

    kind: Kind
    text: str


def joined(segments: Iterable[Segment]) -> list[Segment]:
    """Merges adjacent segments of one kind. A call always has arguments, so two calls are never adjacent."""
    runs = groupby(segments, key=lambda segment: segment.kind)
    return [Segment(kind, "".join(segment.text for segment in run)) for kind, run in runs]


def texts_of(segments: Iterable[Segment], kind: str) -> list[str]:
    return [segment.text for segment in segments if segment.kind == kind]


class ReplyParser:
    def __init__(self, spec: ReplySpec, hidden: tuple[str, ...] = (), *, separate_reasoning: bool = True) -> None:
        """`hidden` are special tokens to leave out. Reasoning that is not separated is content, markers and all."""
        self.num_calls = 0
        self._spec = spec
        self._format = spec.format.calls
        after_name = ":" if self._format.is_numbered else self._format.middle
        self._names = {compact(name + after_name): name for name in spec.tools}  # by how a call spells them
        self._spellings = sorted(self._names)
        self._hidden = hidden
        self._separates = separate_reasoning
        self._scanner = Scanner()
        self._segments: list[Segment] = []
        self._space = ""  # whitespace that is sent only if more text follows
        self._at_edge = spec.start in (ReplyStart.REASONING, ReplyStart.AFTER_REASONING)  # where whitespace is dropped
        self._content = partial(self._write, "content")
        self._reading = self._read_messages() if spec.format.has_channels else self._read_reply()

    def feed(self, text: str, *, is_last: bool = False) -> list[Segment]:
        """Returns the segments that this text completes. Once joined, they do not depend on the chunking."""
        self._scanner.add(text, is_last=is_last)
        next(self._reading, None)
        if is_last and self._space and not self._at_edge:
            self._segments.append(Segment("content", self._space))
        segments, self._segments = self._segments, []
        return joined(segments) if len(segments) > 1 else segments

    def _read_reply(self) -> Reading[None]:
        spec, scanner, reasoning = self._spec, self._scanner, self._spec.format.reasoning
        if reasoning and spec.start in (ReplyStart.UNDECIDED, ReplyStart.REASONING):
            opener = reasoning.opener if (yield from scanner.accept(reasoning.opener)) else ""
            if opener or spec.start is ReplyStart.REASONING:
                yield from self._read_reasoning(reasoning, opener)
        trigger = self._format.trigger
        if spec.tools and ((yield from scanner.sees(trigger)) or spec.allows_bare_calls):
            scanner.record()
            yield from scanner.accept(trigger)
            yield from self._read_calls()
        triggers = (trigger,) if spec.tools and spec.schema is None else ()  # JSON may quote one
        while (yield from self._pass_text(self._content, *triggers)):
            scanner.record(trigger)
            yield from self._read_calls()

    def _read_reasoning(self, reasoning: ReasoningFormat, opener: str) -> Reading[None]:
        if not self._separates:
            self._content(opener)
            self._content((yield from self._pass_text(self._content, reasoning.closer)))
            return
        self._at_edge = True
        yield from self._pass_text(partial(self._write, "reasoning"), reasoning.closer)
        self._space, self._at_edge = "", True
        self._hidden += reasoning.wrappers

    def _read_calls(self) -> Reading[None]:
        """Read a run of calls. The scanner records what has not been passed on, since that may yet be content."""
        scanner, format = self._scanner, self._format
        try:
            yield from scanner.expect(format.first)
            while True:
                yield from self._read_object() if format.key else self._read_named()
                yield from scanner.accept(format.tail)
                scanner.record()
                if not (yield from scanner.accept(format.again)):
                    break
            yield from scanner.accept(format.closing)
            yield from scanner.accept(format.sign_off)
            scanner.stop_recording()
        except Mismatch:
            self._content(scanner.stop_recording())

    def _read_named(self) -> Reading[None]:
        scanner, format = self._scanner, self._format
        if (spelling := (yield from scanner.accept_longest(self._spellings))) is None:
            raise Mismatch
        if format.is_numbered:
            number, marker = yield from scanner.read_until(format.middle, format.tail)
            if marker != format.middle or not re.fullmatch(r"\w*", number.strip(), re.ASCII):
                raise Mismatch
        name = self._names[spelling]
        yield from format.read(scanner, self._spec.tools[name].parameters or {}, self._call(name))

    def _read_object(self) -> Reading[None]:
        """A call as a JSON object. Its arguments stream if its name comes first."""
        scanner, num_calls = self._scanner, self.num_calls
        name, arguments = None, ""
        yield from scanner.expect("{")
        while True:
            key = _string((yield from scanner.read_value()))
            if key not in ("name", "arguments", "parameters", "type", "id"):
                raise Mismatch
            yield from scanner.expect(":")
            if key == "name":
                if (name := _string((yield from scanner.read_value()))) not in self._spec.tools:
                    raise Mismatch
            elif key in ("type", "id"):
                yield from scanner.read_value()
            elif arguments or self.num_calls > num_calls:
                raise Mismatch
            elif name and (yield from scanner.sees("{")):
                yield from scanner.pass_value(self._call(name))
            else:
                value = yield from scanner.read_value()
                text = _string(value)  # some write JSON in a string
                arguments = "" if value.strip() in ("null", "None") else value if text is None else text
            if not (yield from scanner.accept(",")):
                break
        yield from scanner.expect("}") if self.num_calls == num_calls else scanner.accept("}")
        if name is None:
            raise Mismatch
        if self.num_calls == num_calls:
            self._call(name)(arguments or "{}")

    def _read_messages(self) -> Reading[None]:
        """gpt-oss: each message's header says whether it is reasoning, content or a call."""
        header = {ReplyStart.REASONING: "<|channel|>analysis", ReplyStart.ANSWER: ""}.get(self._spec.start)
        while header is not None or (header := (yield from self._read_header())) is not None:
            recipient = _RECIPIENT.search(header)
            if recipient and recipient[1] in self._spec.tools:
                yield from self._pass_text(self._call(recipient[1]), *_MESSAGE_ENDS)
            elif _ANALYSIS.search(header) and (reasoning := self._spec.format.reasoning):
                yield from self._read_reasoning(reasoning, reasoning.opener)
            else:
                yield from self._pass_text(self._content, *_MESSAGE_ENDS)
            header = None

    def _read_header(self) -> Reading[str | None]:
        """None if the reply ends first. Text outside any message is content: the model has left the format."""
        start = ""
        if not (yield from self._scanner.sees("to=")):
            start = yield from self._pass_text(self._content, *_HEADER_STARTS, "<|message|>")
        if start == "<|message|>":
            return ""
        rest, marker = yield from self._scanner.read_until("<|message|>")
        if not marker and len(rest.split()) > MAX_HEADER_WORDS:  # or else it was only cut short
            self._content(start + rest)
        return start + rest if marker else None

    def _pass_text(self, sink: Sink, *ends: str) -> Reading[str]:
        while (marker := (yield from self._scanner.pass_until(sink, *ends, *self._hidden))) and marker not in ends:
            pass
        return marker

    def _call(self, name: str) -> Sink:
        """Where a call's arguments go. The call begins with the first of them."""
        number = self.num_calls

        def write(arguments: str) -> None:
            if not arguments:
                return
            if self.num_calls == number:
                self.num_calls += 1
                self._at_edge = True
                self._segments.append(Segment("call", name))
            self._segments.append(Segment("arguments", arguments))
            self._scanner.record()

        return write

    def _write(self, kind: Kind, text: str) -> None:
        if self._at_edge:
            text = text.lstrip()
        body = text.rstrip() if kind == "reasoning" or self._spec.tools else text
        if body:
            self._segments.append(Segment(kind, self._space + body))
            self._space, self._at_edge = "", False
        self._space += text[len(body) :]


def _string(value: str) -> str | None:
    try:
        return msgspec.json.decode(value, type=str)
    except (msgspec.DecodeError, UnicodeError):
        return None
