"""Splits a reply into reasoning, content and tool calls while it is being written.

Whatever only looks like a call, or calls a tool that was not offered, stays content. A near miss whose intent is plain
is delivered as a call: one that lacks its trigger or some of its closing tags, or that ends the reasoning without
closing it. The whitespace that sets reasoning and calls apart from the content is dropped.
"""

import re
from dataclasses import replace
from functools import partial

from radixlm.text.parsers.calls import CallReader
from radixlm.text.parsers.formats import ReasoningFormat
from radixlm.text.parsers.scanner import Reading, Scanner, Sink
from radixlm.text.parsers.segments import Kind, Segment, joined
from radixlm.text.parsers.spec import ReplySpec, ReplyStart

MAX_HEADER_WORDS = 4

_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER_STARTS = ("<|start|>", "<|channel|>", "<|constrain|>")
_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class ReplyParser:
    def __init__(self, spec: ReplySpec, hidden: tuple[str, ...] = (), *, separate_reasoning: bool = True) -> None:
        """`hidden` are special tokens to leave out. Reasoning that is not separated is content, markers and all."""
        self._spec = spec
        self._hidden = hidden
        self._separates = separate_reasoning
        self._scanner = Scanner()
        self._calls = CallReader(spec, self._scanner, self._add)
        self._segments: list[Segment] = []
        self._space = ""  # whitespace that is sent only if more text follows
        self._at_edge = spec.start in (ReplyStart.REASONING, ReplyStart.AFTER_REASONING)  # whitespace is dropped
        self._text_end = self._calls_start = 0  # where the latest text ended, and the text before the latest call
        self._content = partial(self._write, "content")
        self._reading = self._read_messages() if spec.format.has_channels else self._read_reply()

    @property
    def num_calls(self) -> int:
        return self._calls.num_calls

    def feed(self, text: str, *, is_last: bool = False, is_complete: bool = False) -> list[Segment]:
        """Returns the segments that this text completes. Once joined, they do not depend on the chunking.

        `is_complete` says that the model ended the reply itself. Otherwise a call that is still open was cut short, and
        its arguments stay unfinished JSON, so that nobody mistakes them for whole ones.
        """
        self._scanner.add(text, is_last=is_last, is_complete=is_complete)
        next(self._reading, None)
        if is_last and self._space and not self._at_edge:
            self._segments.append(Segment("content", self._space))
        segments, self._segments = self._segments, []
        return joined(segments) if len(segments) > 1 else segments

    def _read_reply(self) -> Reading[None]:
        spec, scanner, format, reasoning = (
            self._spec,
            self._scanner,
            self._spec.format.calls,
            self._spec.format.reasoning,
        )
        if reasoning and spec.start in (ReplyStart.UNDECIDED, ReplyStart.REASONING):
            opener = reasoning.opener if (yield from scanner.accept(reasoning.opener)) else ""
            if opener or spec.start is ReplyStart.REASONING or (yield from scanner.sees(reasoning.closer)):
                yield from self._read_reasoning(reasoning, opener)
        if spec.tools and ((yield from scanner.sees(format.trigger)) or spec.allows_bare_calls):
            self._content((yield from self._calls.read_run()))
        triggers = [format.trigger] if spec.tools and spec.schema is None else []  # JSON may quote one
        # Where a call without its trigger could begin. One that begins with its tool's name must begin a line.
        heads = [format.opening[: 1 if format.key else 5] or "\n"] if self._calls.recoverable else []
        marker = "\n" if heads == ["\n"] else (yield from self._pass_text(self._content, *triggers, *heads))
        while marker:
            self._content((yield from scanner.skip_space()))
            before = scanner.position
            if (yield from scanner.sees(format.trigger)):
                self._content((yield from self._calls.read_run()))
            elif (yield from scanner.sees(format.opening)):
                self._content((yield from self._calls.recover_run()))
            if scanner.position == before:
                self._content((yield from scanner.take(marker)))
            marker = yield from self._pass_text(self._content, *triggers, *heads)

    def _read_reasoning(self, reasoning: ReasoningFormat, opener: str) -> Reading[None]:
        format, scanner = self._spec.format.calls, self._scanner
        sink = partial(self._write, "reasoning") if self._separates else self._content
        if self._separates:
            self._at_edge = True
        else:
            sink(opener)
        heads: tuple[str, ...] = ()
        if self._spec.format.has_channels:
            heads = _HEADER_STARTS
        elif self._calls.recoverable:
            heads = (format.trigger, format.first.strip()) if format.opening.startswith("<") else (format.trigger,)
        marker = yield from self._pass_text(sink, reasoning.closer, *heads)
        last: list[Segment] = []
        if marker in heads and not self._spec.format.has_channels:
            last = yield from self._read_last_calls(sink, reasoning.closer)
        closer = yield from scanner.take(reasoning.closer)
        if self._separates:
            self._space, self._at_edge = "", True
            self._hidden += reasoning.wrappers
        else:
            sink(closer)
        for segment in last:
            self._calls.send(segment)
        scanner.stop_recording()

    def _read_last_calls(self, sink: Sink, closer: str) -> Reading[list[Segment]]:
        """Reads the rest of reasoning that holds a call. Returns the calls that are meant, and not only drafted.

        They are meant if they end the reasoning and no call follows at once, or if the reasoning is never closed.
        """
        spec, scanner, parts = self._spec, self._scanner, list[str]()
        is_closed = yield from scanner.pass_before(parts.append, closer)
        text, tools = "".join(parts), {name: spec.tools[name] for name in self._calls.recoverable}
        inner = ReplyParser(replace(spec, start=ReplyStart.ANSWER, tools=tools), self._hidden)
        segments = inner.feed(text, is_last=True, is_complete=True)
        if is_closed:
            is_last = bool(segments) and segments[-1].kind == "arguments"
            is_meant = is_last and not (yield from scanner.sees(closer + spec.format.calls.trigger))
        else:
            is_meant = scanner.is_complete and inner.num_calls > 0
        thought = text[: inner._calls_start] if is_meant else text
        sink(re.sub("|".join(map(re.escape, self._hidden)), "", thought))
        if not is_meant:
            return []
        texts = [at for at, segment in enumerate(segments[:-1]) if segment.kind == "content"]
        return segments[texts[-1] + 1 if texts else 0 :]

    def _read_messages(self) -> Reading[None]:
        """gpt-oss: each message's header says whether it is reasoning, content or a call."""
        header = {ReplyStart.REASONING: "<|channel|>analysis", ReplyStart.ANSWER: ""}.get(self._spec.start)
        while header is not None or (header := (yield from self._read_header())) is not None:
            recipient = _RECIPIENT.search(header)
            if recipient and recipient[1] in self._spec.tools:
                self._content((yield from self._calls.read_message(recipient[1], _MESSAGE_ENDS)))
            elif _ANALYSIS.search(header) and (reasoning := self._spec.format.reasoning):
                yield from self._read_reasoning(reasoning, reasoning.opener)
            else:
                yield from self._scanner.take((yield from self._pass_text(self._content, *_MESSAGE_ENDS)))
            header = None

    def _read_header(self) -> Reading[str | None]:
        """None if the reply ends first. Text outside any message is content: the model has left the format."""
        start, scanner = "", self._scanner
        if not (yield from scanner.sees("to=")):
            start = yield from scanner.take((yield from self._pass_text(self._content, *_HEADER_STARTS, "<|message|>")))
        if start == "<|message|>":
            return ""
        rest, marker = yield from scanner.read_until("<|message|>")
        if not marker and len(rest.split()) > MAX_HEADER_WORDS:  # or else it was only cut short
            self._content(start + rest)
        return start + rest if marker else None

    def _pass_text(self, sink: Sink, *ends: str) -> Reading[str]:
        """Hands over the text before the first of `ends`, without the hidden tokens."""
        while (marker := (yield from self._scanner.pass_before(sink, *ends, *self._hidden))) and marker not in ends:
            yield from self._scanner.take(marker)
        return marker

    def _add(self, segment: Segment) -> None:
        """Takes a part of a call, or the text after one."""
        if segment.kind == "call":
            self._at_edge, self._calls_start = True, self._text_end
        self._segments.append(segment)

    def _write(self, kind: Kind, text: str) -> None:
        if self._at_edge:
            text = text.lstrip()
        body = text.rstrip() if kind == "reasoning" or self._spec.tools else text
        if body:
            self._segments.append(Segment(kind, self._space + body))
            self._space, self._at_edge, self._text_end = "", False, self._scanner.position
        self._space += text[len(body) :]
