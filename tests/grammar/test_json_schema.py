"""A rewritten schema accepts what the original does, as `jsonschema` judges both."""

import json
import random

import pytest
from jsonschema import Draft202012Validator

from radixlm.grammar.json_schema import rewrite

NAMES = ["a", "b", "c"]
SCALARS = [None, True, False, 0, 1, 2.5, "", "a", "ab", "a.", "b"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
REWRITTEN = ("oneOf", "not", "if", "dependentRequired", "dependentSchemas")


def random_value(rng, depth=2):
    kind = rng.random() if depth else 0
    if kind < 0.4:
        return rng.choice(SCALARS)
    if kind < 0.5:
        return [random_value(rng, 0) for _ in range(rng.randrange(3))]
    return {name: random_value(rng, depth - 1) for name in rng.sample(NAMES, rng.randrange(4))}


def random_schema(rng, depth, refers=True):
    def child():
        return random_schema(rng, depth - 1, refers)

    if refers and rng.random() < 0.1:
        return {"$ref": "#/$defs/shared"}
    makers = {
        "type": lambda: rng.sample(TYPES, rng.randint(1, 2)) if rng.random() < 0.5 else "object",
        "enum": lambda: rng.sample(SCALARS, 2),
        "const": lambda: rng.choice(SCALARS),
        "required": lambda: rng.sample(NAMES, rng.randint(1, 2)),
        "additionalProperties": lambda: False,
        "dependentRequired": lambda: {"a": rng.sample(NAMES, 1)},
        **dict.fromkeys(("minimum", "exclusiveMaximum", "minLength", "maxItems"), lambda: rng.randrange(3)),
    }
    if depth:
        makers |= dict.fromkeys(("oneOf", "anyOf", "allOf"), lambda: [child(), child()])
        makers |= dict.fromkeys(("not", "if", "then", "else"), child)
        makers |= dict.fromkeys(("properties", "dependentSchemas"), lambda: {rng.choice(NAMES): child()})
    return {key: makers[key]() for key in rng.sample(sorted(makers), rng.randint(1, 2))}


def test_rewriting_keeps_the_meaning():
    rng, num_freed = random.Random(0), dict.fromkeys(REWRITTEN, 0)
    values = [*SCALARS, *(random_value(rng) for _ in range(30))]
    for _ in range(700):
        schema = {**random_schema(rng, 2), "$defs": {"shared": random_schema(rng, 1, refers=False)}}
        before, rewritten = json.dumps(schema), rewrite(schema)
        assert json.dumps(schema) == before
        for key in REWRITTEN:
            num_freed[key] += f'"{key}"' in before and f'"{key}"' not in json.dumps(rewritten)
        old, new = Draft202012Validator(schema), Draft202012Validator(rewritten)
        for value in values:
            assert old.is_valid(value) == new.is_valid(value), (schema, value)
    assert min(num_freed.values()) > 20, num_freed


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"oneOf": {"type": "string"}, "format": {"const": {"not": 1}}}},
        {"oneOf": [{"type": "string"}, {"type": "null"}], "items": {"$ref": "#/oneOf/0"}},
        {"oneOf": 7, "not": "x", "if": [], "dependencies": None},
        {"not": {"$ref": "#/$defs/a"}, "$defs": {"a": {"$ref": "#/$defs/a"}}},
    ],
    ids=["names are not keywords", "pointed into", "malformed", "endless"],
)
def test_what_cannot_be_rewritten_is_left(schema):
    assert rewrite(schema) == schema


@pytest.mark.parametrize("target", [{"required": ["x" * 100_000]}, {"enum": [f"{i}" * 10 for i in range(300)]}])
def test_a_schema_does_not_multiply_out(target):
    schema = {"$defs": {"a": target}, "allOf": [{"not": {"$ref": "#/$defs/a"}}] * 1000}
    assert len(json.dumps(rewrite(schema))) < 4_000_000
