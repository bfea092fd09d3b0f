"""Builds the grammar text for a request's JSON schema, regex, EBNF or structural tag. `validator` checks it later."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec
from llguidance import regex_to_lark
from msgspec import Meta, Struct

from radixlm.config import ServerArgs
from radixlm.errors import RequestError
from radixlm.grammar.json_schema import rewrite
from radixlm.grammar.json_string import escape_grammar
from radixlm.types import Grammar

KINDS = ("json_schema", "regex", "ebnf", "structural_tag")
MAX_CHARS = 1 << 20
LARK = "%llguidance {}\n"
WHITESPACE = r"[ \t]{1,2}|(\r?\n){1,2}[ \t]{0,32}"  # allows indentation, but not endless whitespace
MediaPlaceholder = Annotated[str, Meta(min_length=1, max_length=1024)]


class Structure(Struct):
    begin: MediaPlaceholder
    end: Annotated[str, Meta(max_length=1024)]
    schema: dict[str, Any] | None = None


class StructuralTag(Struct, forbid_unknown_fields=True):
    """Free text, in which every trigger must continue as one of the structures that begin with it."""

    structures: Annotated[list[Structure], Meta(min_length=1)]
    triggers: Annotated[list[MediaPlaceholder], Meta(min_length=1, max_length=64)]
    at_least_one: bool = False
    type: Literal["structural_tag"] = "structural_tag"


class GrammarBuilder:
    def __init__(self, args: ServerArgs, added_tokens: Mapping[str, int], eos_token_ids: frozenset[int]) -> None:
        self._style: dict[str, Any] = {"whitespace_pattern": args.constrained_json_whitespace_pattern or WHITESPACE}
        if args.constrained_json_disable_any_whitespace:
            self._style = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        self._style["lenient"] = args.constrained_json_lenient
        self._eos_token_ids = tuple(sorted(eos_token_ids))
        self._tokens = {text: token for text, token in added_tokens.items() if text.strip()}
        longest_first = sorted(self._tokens, key=len, reverse=True)
        self._token_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._build_cached = lru_cache(32)(self._build)  # a batch usually repeats one constraint

    def read(self, kind: str, value: str | dict[str, Any]) -> Grammar:
        """`kind` is one of `KINDS`."""
        text = value if isinstance(value, str) else _encode(kind, value)
        self.check_length(kind, len(text))
        if not self._eos_token_ids:
            raise RequestError(kind, "the model has no end-of-text token, which structured output needs")
        return self._build_cached(kind, text)

    def check_length(self, field: str, num_chars: int) -> None:
        if num_chars > MAX_CHARS:
            raise RequestError(field, f"may be at most {MAX_CHARS} characters long")

    def json(self, schema: dict[str, Any], field: str) -> str:
        """The Lark for a JSON value. It must be the whole right side of a rule."""
        try:
            schema = rewrite(schema)
        except RecursionError:
            raise RequestError(field, "the schema is nested too deeply") from None
        except OverflowError as error:
            raise RequestError(field, str(error)) from None
        own = schema.get("x-guidance")
        return "%json " + _encode(field, schema | {"x-guidance": self._style | (own if isinstance(own, dict) else {})})

    def json_string(self, lark: str, field: str) -> str:
        """The Lark for the inside of a JSON string whose value matches `lark`. It must be a rule's whole right side."""
        try:
            return f"%lark {{\n{escape_grammar(lark)}\n}}"
        except ValueError as error:
            raise RequestError(field, f"a tool's grammar {error}") from None

    def literal(self, text: str) -> str:
        """The Lark for exactly `text`. Added tokens are given by id, or the model would have to spell them out."""
        parts = filter(None, self._token_pattern.split(text))
        return " ".join(f"<[{self._tokens[part]}]>" if part in self._tokens else _quote(part) for part in parts)

    def _build(self, kind: str, text: str) -> Grammar:
        try:
            text.encode()
            if kind == "json_schema":
                schema = msgspec.json.decode(text, type=dict[str, Any] | Literal[True])
                text = f"{LARK}start: {self.json({} if schema is True else schema, kind)}"
            elif kind == "regex":
                text = f"{LARK}start: /{regex_to_lark(text, 'dw')}/"
            elif kind == "structural_tag":
                text = self._build_structural_tag(msgspec.json.decode(text, type=StructuralTag))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise RequestError(kind, f"cannot be read ({str(error)[:200]})") from None
        return Grammar(text, kind, self._eos_token_ids)

    def _build_structural_tag(self, tag: StructuralTag) -> str:
        """A lazy rule ends free text at the first trigger. A special token needs none: text never matches one."""
        for unused in tag.triggers:
            if not any(structure.begin.startswith(unused) for structure in tag.structures):
                raise RequestError("structural_tag", f"no structure begins with the trigger {unused!r}")
        rules, options = [r"TEXT: /(?s:.*)/"], []
        for index, structure in enumerate(tag.structures):
            trigger = min(filter(structure.begin.startswith, tag.triggers), key=len, default=None)
            if trigger is None:
                raise RequestError("structural_tag", f"no trigger is the start of {structure.begin!r}")
            number, begin = tag.triggers.index(trigger), self.literal(structure.begin)
            if self._token_pattern.match(structure.begin):
                begin = f"TEXT {begin}"
            elif self._token_pattern.search(trigger):
                raise RequestError("structural_tag", f"a special token may only be at the start of {trigger!r}")
            else:
                begin = f"lead_{number} {self.literal(structure.begin[len(trigger) :])}"
                rules.append(f"lead_{number}[lazy]: TEXT {_quote(trigger)}")
            rules.append(f"value_{index}: {self.json(structure.schema or {}, 'structural_tag')}")
            options.append(f"{begin} value_{index} {self.literal(structure.end)}")
        start = f"start: ({' | '.join(options)}){'+' if tag.at_least_one else '*'} TEXT"
        return "\n".join([LARK + start, *dict.fromkeys(rules)])


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _encode(field: str, value: Any) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(field, f"is not JSON ({str(error)[:200]})") from None
