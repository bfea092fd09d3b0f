"""Rewrites JSON Schema keywords that llguidance lacks in terms of those that it has.

A rewritten schema accepts the same values. Where that cannot be done the keyword stays, and llguidance refuses it.
The exception is an integer that a float cannot hold, which llguidance would round: a bound is moved inwards, and a
constant is refused.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from radixlm.grammar.schema_logic import NoExactAnswer, Schema, SchemaLogic

# Any other format is an annotation, like a title.
STANDARD_FORMATS = {
    "date", "date-time", "duration", "email", "hostname", "idn-email", "idn-hostname", "ipv4", "ipv6", "iri",
    "iri-reference", "json-pointer", "regex", "relative-json-pointer", "time", "uri", "uri-reference", "uri-template",
    "uuid",
}  # fmt: skip
SUBSCHEMA_KEYWORDS = {
    "additionalItems", "additionalProperties", "allOf", "anyOf", "else", "if", "items", "not", "oneOf", "prefixItems",
    "then",
}  # fmt: skip
SUBSCHEMA_MAP_KEYWORDS = {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
INWARDS = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}
MALFORMED = (TypeError, AttributeError, ValueError)  # left for llguidance to explain


def rewrite(root: dict[str, Any]) -> dict[str, Any]:
    nodes = list(_walk(root))
    references = [node["$ref"] for node in nodes if isinstance(node.get("$ref"), str)]
    pinned = {part for reference in references for part in reference.split("/")}  # moving these would break a pointer
    identifiers = (node.get(key) for node in nodes[1:] for key in ("$id", "id"))
    logic = SchemaLogic(root, has_one_base=all(name[:1] == "#" for name in identifiers if isinstance(name, str)))

    def visit(node: Any) -> Any:
        if not isinstance(node, dict):
            return [visit(item) for item in node] if isinstance(node, list) else node
        result = {key: value for key, value in node.items() if not _is_noop(key, node)}
        for keys, express in REWRITES:
            if keys[0] in node and pinned.isdisjoint(keys):
                with suppress(NoExactAnswer, *MALFORMED):
                    result["allOf"] = [*result.get("allOf", ()), *express(logic, node, keys[0])]
                    result = {key: value for key, value in result.items() if key not in keys}
        for key, value in result.items():
            if key in SUBSCHEMA_KEYWORDS:
                result[key] = visit(value)
            elif key in SUBSCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                result[key] = {name: visit(schema) for name, schema in value.items()}
            elif key in INWARDS and _is_rounded(value) and abs(value) <= 2**64:
                result[key] = int(math.nextafter(value, INWARDS[key]))
            elif key in ("const", "enum"):
                _check_exact(key, value)
        return result

    rewritten: dict[str, Any] = visit(root)
    return rewritten


def _is_rounded(value: Any) -> bool:
    return isinstance(value, int) and (abs(value) >= 2**63 or float(value) != value)


def _check_exact(key: str, value: Any) -> None:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _check_exact(key, item)
    elif _is_rounded(value):
        raise OverflowError(f"an integer beyond 2^53 in {key} cannot be enforced exactly; make it a string")


def _walk(value: Any) -> Iterator[dict[str, Any]]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def _is_noop(key: str, node: dict[str, Any]) -> bool:
    match key, node[key]:
        case "format", str(name):
            return name not in STANDARD_FORMATS
        case "uniqueItems", is_wanted:
            return is_wanted is False or node.get("maxItems") in (0, 1)
        case "propertyNames", names:
            return names in (True, {}, {"type": "string"})
    return key in ("then", "else") and "if" not in node


def _one_of(logic: SchemaLogic, node: dict[str, Any], key: str) -> list[Schema]:
    """An anyOf in which each option excludes the other options that it may overlap with."""
    context = {"type": node["type"]} if "type" in node else True
    options = []
    for index, option in enumerate(node[key]):
        others = node[key][:index] + node[key][index + 1 :]
        exclusions = [logic.negate(other) for other in others if not logic.are_disjoint(option, other, context)]
        options.append({"allOf": [option, *exclusions]} if exclusions else option)
    return [{"anyOf": options}]


def _not(logic: SchemaLogic, node: dict[str, Any], key: str) -> list[Schema]:
    return [logic.negate(node[key])]


def _if(logic: SchemaLogic, node: dict[str, Any], key: str) -> list[Schema]:
    branches = [node[key], node.get("then", True)], [logic.negate(node[key]), node.get("else", True)]
    return [{"anyOf": [{"allOf": branch} for branch in branches]}]


def _dependencies(logic: SchemaLogic, node: dict[str, Any], key: str) -> list[Schema]:
    rules: list[Schema] = [True]
    for name, then in node[key].items():
        present = {"required": [name, *then]} if isinstance(then, list) else {"required": [name], "allOf": [then]}
        rules.append({"anyOf": [{"properties": {name: False}}, {"type": "object", **present}]})
    return rules


REWRITES: list[tuple[tuple[str, ...], Callable[[SchemaLogic, dict[str, Any], str], list[Schema]]]] = [
    (("oneOf",), _one_of),
    (("not",), _not),
    (("if", "then", "else"), _if),
    *(((key,), _dependencies) for key in ("dependencies", "dependentRequired", "dependentSchemas")),
]
