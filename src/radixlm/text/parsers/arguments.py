"""Readers that convert a tool call's arguments from a model's notation (tags, Python, Gemma's) to streamed JSON.

Every reader also takes JSON itself, which is what a grammar makes a model write. Arguments that are cut short stay
unfinished JSON, so that nobody mistakes them for whole ones.
"""

import ast
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from radixlm.text.parsers.scanner import Mismatch, Reading, Scanner, Sink

Schema = dict[str, Any]
Reader = Callable[[Scanner, Schema, Sink], Reading[None]]

GEMMA_QUOTE = '<|"|>'
MAX_SCHEMA_NODES = 64  # visited to learn one parameter's types; references may form a cycle

# Python's parser warns of such things as an unknown escape, which would let a model's text fill the log.
warnings.filterwarnings("ignore", module="<arguments>")

_TYPE_NAMES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def read_json(scanner: Scanner, schema: Schema, sink: Sink) -> Reading[None]:
    if not (yield from scanner.sees("{")):
        raise Mismatch
    yield from scanner.pass_value(sink)


def read_keywords(scanner: Scanner, schema: Schema, sink: Sink) -> Reading[None]:
    """Python's `city="Bern", days=2`."""
    if (yield from scanner.sees("{")):
        return (yield from scanner.pass_value(sink))
    lead = "{"
    while not (yield from scanner.sees(")")):
        key, marker = yield from scanner.read_until("=", ")")
        if marker != "=" or not key.strip().isidentifier():
            raise Mismatch
        sink(f"{lead}{_dump(key.strip())}: {_typed((yield from _read_python(scanner)), set())}")
        lead = ", "
        yield from scanner.accept(",")
    sink("{}" if lead == "{" else "}")


def read_gemma(scanner: Scanner, schema: Schema, sink: Sink) -> Reading[None]:
    """JSON with bare keys, and with strings that lie unescaped between two quote tokens."""
    yield from scanner.expect("{")
    sink("{")
    depth = 1
    while depth:
        if (yield from scanner.accept(GEMMA_QUOTE)):
            yield from _pass_string(scanner, sink, GEMMA_QUOTE)
        elif (yield from scanner.sees('"')):
            yield from scanner.pass_value(sink)
        word, marker = yield from scanner.read_until(*"{}[],:")
        if not marker:
            raise Mismatch
        if word := word.strip():
            sink(_dump(word) if marker == ":" else _typed(word, set()))
        sink(marker + " " if marker in ",:" else marker)
        depth += (marker in "{[") - (marker in "}]")


@dataclass(frozen=True)
class Tagged:
    """Each key and value between tags. Strings have no quotes, so only the schema tells `7` from `"7"`."""

    before_key: str
    after_key: str
    before_value: str
    after_value: str
    end: str  # what follows the last argument
    padding: str = ""  # a character on either side of a value that is not part of it

    def __call__(self, scanner: Scanner, schema: Schema, sink: Sink) -> Reading[None]:
        if (yield from scanner.sees("{")):
            return (yield from scanner.pass_value(sink))
        lead, closers = "{", (self.padding + self.after_value, self.after_value)
        while (yield from scanner.accept(self.before_key)):
            key, marker = yield from scanner.read_until(self.after_key)
            if not marker:
                raise Mismatch
            yield from scanner.expect(self.before_value)
            yield from scanner.skip(self.padding)
            sink(f"{lead}{_dump(key.strip())}: ")
            lead, types = ", ", _types(schema, key.strip())
            if types == {"string"}:
                yield from _pass_string(scanner, sink, *closers)
            else:
                sink(_typed((yield from scanner.read_until(*closers))[0], types))
        if not (yield from scanner.sees(self.end)):
            raise Mismatch
        sink("{}" if lead == "{" else "}")


def _read_python(scanner: Scanner) -> Reading[str]:
    """A value's text. To the scanner, a string in triple quotes begins with an empty one."""
    text = yield from scanner.read_value()
    if text[-2:] in ('""', "''") and text[:-2] in ("", "r") and (yield from scanner.skip(text[-1])):
        quotes = 3 * text[-1]
        return text + text[-1] + "".join((yield from scanner.read_until(quotes)))
    return text


def _pass_string(scanner: Scanner, sink: Sink, *closers: str) -> Reading[None]:
    sink('"')
    if (yield from scanner.pass_until(lambda text: sink(_dump(text)[1:-1]), *closers)):
        sink('"')


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _typed(text: str, types: set[str]) -> str:
    """As JSON, the value that `text` spells in JSON or Python. It stays a string if it may, and fits no other type."""
    for load in json.loads, _load_python:
        try:
            value = load(text.strip())
            dumped = _dump(value).encode().decode()  # refuses a lone surrogate
        except (ValueError, TypeError, OverflowError, SyntaxError, RecursionError, MemoryError):
            continue
        if "string" not in types or _TYPE_NAMES.get(type(value), set()) & (types - {"string"}):
            return dumped
    return _dump(text)


def _load_python(text: str) -> Any:
    return ast.literal_eval(ast.parse(text, "<arguments>", "eval"))


def _types(schema: Schema, key: str) -> set[str]:
    """The JSON types that a parameter may have; none if the schema does not say."""
    types: set[str] = set()
    named = _child(schema.get("properties"), key)
    nodes = [schema.get("additionalProperties") if named is None else named]
    for _ in range(MAX_SCHEMA_NODES):
        if nodes and isinstance(node := nodes.pop(), dict):
            types.update(name for name in _listed(node.get("type")) if isinstance(name, str))
            values = [node["const"]] if "const" in node else _listed(node.get("enum"))
            types.update(*(_TYPE_NAMES[type(value)] for value in values))
            nodes += [option for word in ("anyOf", "oneOf", "allOf") for option in _listed(node.get(word))]
            if isinstance(reference := node.get("$ref"), str):
                target: Any = schema
                for step in reference.split("/")[1:]:
                    target = _child(target, step)
                nodes.append(target)
    return types


def _child(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None


def _listed(value: Any) -> list[Any]:
    return value[:MAX_SCHEMA_NODES] if isinstance(value, list) else [] if value is None else [value]
