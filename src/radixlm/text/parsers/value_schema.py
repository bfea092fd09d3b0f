"""Finds the types that a tool's JSON Schema allows at one place in its arguments, however the schema is composed.

It validates nothing. Where a schema is too large to follow, or says nothing, every type is allowed.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import islice, product
from typing import Any
from urllib.parse import unquote

Node = dict[str, Any]
Branch = list[Node]  # a value of this branch satisfies all of them

MAX_NODES = 200  # visited for one place; references may form a cycle
MAX_BRANCHES = 128
MAX_TAGS = 8  # properties that tell a branch from the others

TYPES_OF = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
ANY_TYPE = frozenset[str]().union(*TYPES_OF.values())
# Tools that are generated from Python signatures often use Python's names.
_NAMED_TYPES = {name: {name} for name in ANY_TYPE} | {kind.__name__: names for kind, names in TYPES_OF.items()}
_NAMED_TYPES |= dict.fromkeys(("number", "float"), {"number", "integer"})  # noqa: RUF024
# What a schema without `type` means by these keywords.
_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array", "minimum": "number"}
_IMPLIED_TYPES |= {"maximum": "number"} | dict.fromkeys(("pattern", "minLength", "maxLength"), "string")


class ValueSchema:
    def __init__(self, root: Node | None = None, options: Iterable[list[Any]] | None = None) -> None:
        """The value satisfies all the schemas of one of the `options`. By default it is the root's own value."""
        self._root, self._num_visits = root or {}, 0
        expanded = (branch for option in options or [[self._root]] for branch in self._expand_all(option))
        try:
            self._branches = list(islice(expanded, MAX_BRANCHES + 1))
        except OverflowError:
            self._branches = []
        if not 0 < len(self._branches) <= MAX_BRANCHES:
            self._branches = [[]]
        self._children: dict[Any, ValueSchema] = {}

    @cached_property
    def types(self) -> frozenset[str]:
        return frozenset[str]().union(*map(_find_types, self._branches)) or ANY_TYPE

    @cached_property
    def strings(self) -> set[str]:
        """Those that an `enum` or a `const` lists."""
        listed = (value for branch in self._branches for node in branch for value in _list_values(node))
        return {value for value in listed if isinstance(value, str)}

    @cached_property
    def names(self) -> set[str]:
        """Of the properties that it declares."""
        return {name for branch in self._branches for node in branch for name in _mapping(node, "properties")}

    @cached_property
    def required(self) -> set[str]:
        listed = (name for branch in self._branches for node in branch for name in _listed(node.get("required")))
        return {name for name in listed if isinstance(name, str)}

    def member(self, key: str, given: Mapping[str, Any]) -> "ValueSchema":
        """The schema of a property. The properties `given` before it may rule out branches of a union."""
        live = tuple(at for at, tags in enumerate(self._tags) if all(k not in given or given[k] in v for k, v in tags))
        known = key if key in self.names else None
        if (known, live) not in self._children:
            branches = [self._branches[at] for at in live] or self._branches
            declaring = [each for each in branches if any(key in _mapping(node, "properties") for node in each)]
            options = [
                [_find_member(node, key, is_declared=bool(declaring)) for node in b] for b in declaring or branches
            ]
            self._children[known, live] = ValueSchema(self._root, options)
        return self._children[known, live]

    def item(self, index: int) -> "ValueSchema":
        index = min(index, self._num_prefix_items)
        if index not in self._children:
            arrays = [branch for branch in self._branches if "array" in _find_types(branch)]
            self._children[index] = ValueSchema(self._root, [[_find_item(n, index) for n in b] for b in arrays or [[]]])
        return self._children[index]

    @cached_property
    def _tags(self) -> list[list[tuple[str, list[Any]]]]:
        """For each branch of a union, the properties that it limits to listed values."""
        members = ([item for node in b for item in _mapping(node, "properties").items()] for b in self._branches)
        tags = [[(key, values) for key, node in own if (values := _list_values(node))][:MAX_TAGS] for own in members]
        return tags if len(tags) > 1 else [[]]

    @cached_property
    def _num_prefix_items(self) -> int:
        return max((len(_list_prefix(node)) for branch in self._branches for node in branch), default=0)

    def _expand_all(self, nodes: list[Any]) -> list[Branch]:
        return _combine([self._expand(node) for node in nodes if node is not None])

    def _expand(self, node: Any) -> list[Branch]:
        self._num_visits += 1
        if self._num_visits > MAX_NODES:
            raise OverflowError
        if not isinstance(node, dict):
            return [] if node is False else [[]]
        parts = [[[node]], *map(self._expand, _listed(node.get("allOf")))]
        unions = [_listed(node.get("anyOf")), _listed(node.get("oneOf"))]
        unions += [[{"allOf": [node["if"], node.get("then")]}, node.get("else")]] if "if" in node else []
        unions += [[each, True] for each in islice(_mapping(node, "dependentSchemas").values(), MAX_NODES)]
        parts += [[branch for each in union for branch in self._expand(each)] for union in unions if union]
        if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
            parts.append(self._expand(self._resolve(reference)))
        return _combine(parts)

    def _resolve(self, reference: str) -> Any:
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            children = (
                {str(at): each for at, each in enumerate(target[:MAX_NODES])} if isinstance(target, list) else target
            )
            target = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
        return target


def _combine(parts: list[list[Branch]]) -> list[Branch]:
    """The branches of a value that satisfies one branch of each part."""
    choices = list(islice(product(*parts), MAX_BRANCHES + 1))
    if len(choices) > MAX_BRANCHES:
        return _combine([part for part in parts if len(part) == 1])
    return [[node for branch in choice for node in branch] for choice in choices]


def _find_types(branch: Branch) -> frozenset[str]:
    types = ANY_TYPE
    for node in branch:
        named = [_NAMED_TYPES.get(str(name).lower(), ANY_TYPE) for name in _listed(node.get("type"))]
        listed = [TYPES_OF[type(value)] for value in _list_values(node)]
        for own in named, listed:
            types &= {name for names in own for name in names} or ANY_TYPE
    if types == ANY_TYPE:
        implied = [_NAMED_TYPES[name] for node in branch for word, name in _IMPLIED_TYPES.items() if word in node]
        types = frozenset[str]().union(*implied) or types
    return types | {"null"} if any(node.get("nullable") is True for node in branch) else types


def _find_member(node: Node, key: str, *, is_declared: bool) -> Any:
    """A client's patterns are never run, since one could take for ever. Any of them may apply to an unlisted key."""
    if is_declared:
        return _mapping(node, "properties").get(key)
    patterns, other = list(_mapping(node, "patternProperties").values()), node.get("additionalProperties")
    return {"anyOf": [*patterns, other or False]} if patterns else other


def _find_item(node: Node, index: int) -> Any:
    prefix = _list_prefix(node)
    return prefix[index] if index < len(prefix) else node.get("items")


def _list_prefix(node: Node) -> list[Any]:
    prefix = node.get("prefixItems", node.get("items"))
    return prefix if isinstance(prefix, list) else []


def _list_values(node: Any) -> list[Any]:
    values = [] if not isinstance(node, dict) else [node["const"]] if "const" in node else _listed(node.get("enum"))
    return values if len(values) <= MAX_NODES else []


def _mapping(node: Node, word: str) -> Node:
    return value if isinstance(value := node.get(word), dict) else {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
