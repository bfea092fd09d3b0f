"""Builds the grammar, in llguidance's Lark, that enforces a `ReplySpec`: forced or strict tool calls, or a JSON answer.

A call uses the model's own markers, but its arguments are always JSON, for which a whole schema can be enforced.
"""

import json
import re
from typing import Any, Protocol

import msgspec

from radixlm.text.parsers.formats import FINAL_CHANNEL, NEXT_MESSAGE
from radixlm.text.parsers.spec import ReplySpec, ReplyStart, Tool

ANY_TEXT = "/(?s:.*)/"
GAP = r"/[ \n]{1,2}/"  # bounded, or a model could pad for ever
NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


class Expressions(Protocol):
    """Writes the Lark that depends on the server's settings and tokenizer. `GrammarBuilder` implements it."""

    def check_length(self, field: str, num_chars: int) -> None: ...

    def json(self, schema: dict[str, Any], field: str) -> str: ...

    def json_string(self, lark: str, field: str) -> str: ...

    def literal(self, text: str) -> str: ...


def reply_grammar(spec: ReplySpec, expressions: Expressions, schema_field: str) -> str:
    """An error in the answer's schema names `schema_field`."""
    return _Writer(spec, expressions).grammar(schema_field)


class _Writer:
    def __init__(self, spec: ReplySpec, expressions: Expressions) -> None:
        self._spec = spec
        self._expressions = expressions
        self._rules: list[str] = []
        self._num_schema_chars = 0

    def grammar(self, schema_field: str) -> str:
        spec, calls = self._spec, self._spec.format.calls
        in_header = spec.format.has_channels and spec.start is not ReplyStart.ANSWER
        final = self._text(FINAL_CHANNEL) if in_header else ""
        trigger = self._text(calls.trigger)
        if spec.allows_bare_calls:
            trigger = f"({trigger})?"
        elif spec.format.has_channels and not in_header:
            trigger = self._text(f"<|end|>{NEXT_MESSAGE}{calls.trigger}")

        if spec.must_call:
            answers = [f"{trigger} {self._calls()}"]
        elif spec.schema is not None:
            answers = [f"{final} {self._json(spec.schema, schema_field)}"]
            answers += [f"{trigger} {self._calls()}"] if spec.tools else []
        elif spec.format.has_channels:
            answers = [f"{final} {ANY_TEXT}", f"{trigger} {self._calls()}"]
        else:
            # Text must not begin as a bare call does, or that call would escape the grammar.
            initial = re.escape(calls.first or "{")
            prose = rf"/(\s*[^\s{initial}](?s:.*))?/" if calls.is_bare else ANY_TEXT
            answers = [prose, f"({trigger} | {self._through(calls.trigger, prose)}) {self._calls()}"]
        start = f"start: {self._reasoning()} ({' | '.join(answers)})"
        return "\n".join(["%llguidance {}", start, *self._rules, ""])

    def _reasoning(self) -> str:
        format, start = self._spec.format, self._spec.start
        if format.reasoning is None or start is ReplyStart.ANSWER:
            return ""
        if start is ReplyStart.AFTER_REASONING:
            return f"{GAP}?"
        opener = self._text(format.reasoning.opener)
        after = self._text(NEXT_MESSAGE) if format.has_channels else f"{GAP}?"
        thought = f"{self._through(format.reasoning.closer, ANY_TEXT)} {after}"
        if start is ReplyStart.REASONING:
            return f"({opener})? {thought}" if format.reasoning.is_implied else thought
        if format.has_channels:
            return f"({opener} {thought})?"
        spelled = self._rule(f"{GAP}? {json.dumps(format.reasoning.opener)}", "[lazy]")  # or it would pass as text
        return f"{GAP}? (({opener} | {spelled}) {thought})?"

    def _calls(self) -> str:
        """One or more tool calls, from after the trigger."""
        format = self._spec.format.calls
        call = self._rule(" | ".join(self._call(tool) for tool in self._spec.tools.values()))
        more = "" if self._spec.one_call or not format.again else f"({self._text(format.again)} {call})*"
        return f"{self._text(format.first)} {call} {more} {self._text(format.closing)}"

    def _call(self, tool: Tool) -> str:
        format = self._spec.format.calls
        schema = (tool.parameters or NO_PARAMETERS) if tool.strict or self._spec.must_call else {}
        lark = self._spec.input_grammars.get(tool.name)
        arguments = self._json({**schema, "type": "object"}, "tools") if lark is None else self._input(lark)
        before, after = format.around(tool.name, 0)
        head = self._text(before)
        if format.is_numbered:
            head = f"{self._text(tool.name + ':')} /[0-9]{{1,4}}/ {self._text(format.middle)}"
        return f"{head} {arguments} {self._text(after + format.tail)}"

    def _json(self, schema: dict[str, Any], field: str) -> str:
        """Schemas are measured before they are rewritten, which takes far longer."""
        self._num_schema_chars += len(msgspec.json.encode(schema).decode())
        self._expressions.check_length(field, self._num_schema_chars)
        return self._rule(self._expressions.json(schema, field))

    def _input(self, lark: str) -> str:
        """The arguments of a tool whose one parameter, `input`, has a grammar."""
        self._num_schema_chars += len(lark)
        self._expressions.check_length("tools", self._num_schema_chars)
        string = self._rule(self._expressions.json_string(lark, "tools"))
        return rf'/\{{ ?"input": ?"/ {string} "\"}}"'

    def _through(self, marker: str, text: str) -> str:
        """`text` and then a marker, whether that is a special token or spelled out: the parser cannot tell."""
        written = self._text(marker)
        if inner := re.fullmatch(r'("[^"]+") (<\[.*)', written):  # the lexer would take its beginning for more text
            name = f"TEXT_{len(self._rules)}"
            self._rules.append(f"{name}: {text} {inner[1]}")
            written = f"{name} {inner[2]}"
        else:
            written = f"{text} {written}"
        return f"({written} | {self._rule(f'{text} {json.dumps(marker)}', '[lazy]')})"

    def _text(self, text: str) -> str:
        return self._expressions.literal(text) if text else ""

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name
