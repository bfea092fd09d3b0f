"""Negates JSON schemas and proves them disjoint, so that `not`, `if` and `oneOf` can be rewritten. Work is bounded."""

from functools import reduce
from itertools import groupby
from typing import Any
from urllib.parse import unquote

Schema = bool | dict[str, Any]

MAX_STEPS = 100_000  # for one root schema, whose references may expand exponentially
CHARS_PER_STEP = 32
LEAVES = ("$ref", "const", "enum", "required", "type")
MAX_DEPTH = 8  # of the recursion in `negate` and `are_disjoint`
TYPES = ("null", "boolean", "number", "string", "array", "object")
TYPE_NAMES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
# By keyword: the type that it applies to, its opposite, and what to add to the bound.
BOUNDS = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}
ANNOTATIONS = {"$comment", "$id", "default", "deprecated", "description", "examples", "id", "readOnly", "title"}


class NoExactAnswer(Exception):
    """There is no exact answer, or none within the budget."""


class SchemaLogic:
    def __init__(self, root: dict[str, Any], *, has_one_base: bool) -> None:
        """`$ref` is followed only if no subschema has its own `$id`, so that every pointer starts at `root`."""
        self._root = root if has_one_base else None
        self._num_steps = 0

    def negate(self, schema: Schema, depth: int = 0) -> Schema:
        """A schema for exactly the values that `schema` rejects."""
        schema = self._resolve(schema)
        if isinstance(schema, bool):
            return not schema
        if depth > MAX_DEPTH:
            raise NoExactAnswer
        ways = [
            way for key in schema if key not in ANNOTATIONS for way in self._negate_keyword(key, schema[key], depth + 1)
        ]
        return {"anyOf": ways} if ways else False

    def are_disjoint(self, a: Schema, b: Schema, context: Schema = True, depth: int = 0) -> bool:
        """True only if no value that fits `context` fits both."""
        try:
            a, b = self._resolve(a), self._resolve(b)
        except NoExactAnswer:
            return False
        if isinstance(a, bool) or isinstance(b, bool) or depth > MAX_DEPTH:
            return a is False or b is False
        types = _list_types(a) & _list_types(b) & _list_types(context)
        values = [_list_values(a), _list_values(b)]
        if not types or (values[0] and values[1] and set(values[0]).isdisjoint(values[1])):
            return True
        for one, other in ((a, b), (b, a)):
            if any(self.are_disjoint(part, other, context, depth + 1) for part in one.get("allOf", ())):
                return True
            options = one.get("anyOf") or one.get("oneOf")
            if options and all(self.are_disjoint(option, other, context, depth + 1) for option in options):
                return True
            for name in one.get("required", ()) if types == {"object"} else ():
                if self.are_disjoint(_find_property(one, name), _find_property(other, name), True, depth + 1):
                    return True
        return False

    def _negate_keyword(self, key: str, value: Any, depth: int) -> list[Schema]:
        """Schemas whose union is exactly the values that fail one keyword."""
        match key:
            case "type":
                names = value if isinstance(value, list) else [value]
                if "integer" not in names or "number" in names:
                    return [{"type": name} for name in TYPES if name not in names]
            case "const" | "enum":
                self._spend(len(repr(value)))  # each character becomes a piece of a regex
                return _complement([value] if key == "const" else value)
            case "required":
                return [{"type": "object", "properties": {name: False}} for name in value]
            case "properties":
                failures = ((name, self.negate(schema, depth)) for name, schema in value.items())
                return [{"type": "object", "properties": {name: no}, "required": [name]} for name, no in failures if no]
            case "allOf":
                return [self.negate(part, depth) for part in value]
            case "anyOf":
                return [{"allOf": [self.negate(option, depth) for option in value]}]
            case "not":
                return [self.negate(self.negate(value, depth), depth)]  # returning `value` would skip the step budget
            case _ if key in BOUNDS and not isinstance(value, bool):
                kind, opposite, step = BOUNDS[key]
                return [] if step and value + step < 0 else [{"type": kind, opposite: value + step}]
        raise NoExactAnswer

    def _spend(self, num_steps: int) -> None:
        self._num_steps += num_steps
        if self._num_steps > MAX_STEPS:
            raise NoExactAnswer

    def _resolve(self, schema: Any) -> Schema:
        while True:
            self._spend(1)
            if not isinstance(schema, bool | dict):
                raise NoExactAnswer
            if isinstance(schema, dict):  # charge for the parts that the caller may copy or search
                leaves = [schema.get(key) for key in LEAVES], list(schema.get("properties", ()))
                self._spend(len(schema) + len(repr(leaves)) // CHARS_PER_STEP)
            if isinstance(schema, bool) or "$ref" not in schema:
                return schema
            # JSON Schema's versions disagree on whether keywords beside a $ref apply.
            if self._root is None or schema.keys() - ANNOTATIONS != {"$ref"} or not schema["$ref"].startswith("#/"):
                raise NoExactAnswer
            names = (name.replace("~1", "/").replace("~0", "~") for name in unquote(schema["$ref"]).split("/")[1:])
            try:
                schema = reduce(lambda at, name: at[int(name) if isinstance(at, list) else name], names, self._root)
            except LookupError:
                raise NoExactAnswer from None


def _list_values(schema: dict[str, Any]) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _list_types(schema: Schema) -> set[str]:
    """A superset of the types that the schema allows, with integers counted as numbers."""
    if isinstance(schema, bool):
        return set(TYPES)
    names = schema.get("type", TYPES)
    types = {"number" if name == "integer" else name for name in ([names] if isinstance(names, str) else names)}
    values = _list_values(schema)
    return types if values is None else types & {TYPE_NAMES.get(type(value), "object") for value in values}


def _find_property(schema: dict[str, Any], name: str) -> Any:
    """A schema that the property must match if it is present."""
    otherwise = True if schema.get("patternProperties") else schema.get("additionalProperties", True)
    return schema.get("properties", {}).get(name, otherwise)


def _complement(values: list[Any]) -> list[Schema]:
    """Schemas whose union is every value except `values`, which may be short strings, booleans and null."""
    words = sorted({value for value in values if isinstance(value, str)})
    if any(not isinstance(value, str | bool | None) for value in values) or any(len(word) > 40 for word in words):
        raise NoExactAnswer
    others: list[Schema] = [{"const": value} for value in (None, True, False) if value not in values]
    others += [{"type": name} for name in ("number", "array", "object")]
    return [*others, {"type": "string", "pattern": f"^{_regex_excluding(words)}$"} if words else {"type": "string"}]


def _regex_excluding(words: list[str]) -> str:
    """A regex for every string but these, which are sorted."""
    tails = {
        first if first.isalnum() or not first.isascii() else rf"\x{ord(first):02x}": [word[1:] for word in alike]
        for first, alike in groupby(filter(None, words), lambda word: word[0])
    }
    other_char = f"[^{''.join(tails)}]" if tails else r"[\s\S]"
    ways = [other_char + r"[\s\S]*", *(first + _regex_excluding(rest) for first, rest in tails.items())]
    return f"(?:{'|'.join(ways)}){'' if '' in words else '?'}"
