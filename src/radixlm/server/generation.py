"""Turns the fields that all of OpenAI's generation routes share into an order for the engine."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from radixlm.engine.frontend import Frontend, bootstrap
from radixlm.engine.frontend.input_processor import RequestGroup
from radixlm.engine.frontend.inputs import RENAMED, GenerateInput, parse
from radixlm.errors import RequestError
from radixlm.text.tokenizer import Tokenizer

# Fields that a `GenerateInput` or its sampling parameters have under the same name.
CALL_FIELDS = (
    "stream",
    "rid",
    "priority",
    "extra_key",
    "cache_salt",
    "lora_path",
    "data_parallel_rank",
    *bootstrap.FIELDS,
)
SAMPLING_FIELDS = (
    "n",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logit_bias",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "no_stop_trim",
    "skip_special_tokens",
)


class NamedSchema(Struct):
    schema: dict[str, Any]


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None


class ConstraintBody(Struct):
    response_format: ResponseFormat | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | dict[str, Any] | None = None


class StatesBody(Struct):
    return_hidden_states: bool = False


class Constraint(Struct):
    """What the reply must look like."""

    field: str  # of the body
    kind: str  # the sampling parameter
    value: str | dict[str, Any]

    def schema(self) -> dict[str, Any]:
        try:
            return self.value if isinstance(self.value, dict) else msgspec.json.decode(self.value, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise RequestError(self.field, f"expected a JSON Schema as a JSON object ({error})") from None


def read_constraint(body: dict[str, Any]) -> Constraint | None:
    given = structs.asdict(parse(body, ConstraintBody))
    format: ResponseFormat | None = given.pop("response_format")
    found = [Constraint(name, name, value) for name, value in given.items() if value is not None]
    if format and format.type == "structural_tag":
        found.append(Constraint("response_format", "structural_tag", body["response_format"]))
    elif format and format.type == "json_object":
        found.append(Constraint("response_format", "json_schema", {"type": "object"}))
    elif format and format.type == "json_schema":
        if format.json_schema is None:
            raise RequestError("response_format", "this type needs json_schema: {name, schema}")
        found.append(Constraint("response_format", "json_schema", format.json_schema.schema))
    if len(found) > 1:
        raise RequestError(found[1].field, f"cannot be given together with {found[0].field}; choose one")
    return found[0] if found else None


def make_order(
    frontend: Frontend,
    body: dict[str, Any],
    fields: dict[str, Any],
    constraint: Constraint | None,
    defaults: Mapping[str, Any],
) -> RequestGroup:
    """Run the shared checks on the body and on a route's own `GenerateInput` fields."""
    limit = "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
    renamed = {"max_new_tokens": limit, "min_new_tokens": "min_tokens", "sampling_seed": "seed"}
    sources = {name: name for name in SAMPLING_FIELDS} | renamed
    sampling = {name: body[source] for name, source in sources.items() if body.get(source) is not None}
    if constraint:
        sampling[constraint.kind], renamed[constraint.kind] = constraint.value, constraint.field
    if parse(body, StatesBody).return_hidden_states:
        fields = fields | {"return_hidden_states": "last"}
    if adapter := frontend.admin.name_adapter(body, frontend.model_name):
        fields, renamed["lora_path"] = fields | {"lora_path": adapter}, "model"
    with respelled(renamed):
        shared = {name: body.get(name) for name in (*CALL_FIELDS, *RENAMED)}
        call = parse(shared | fields | {"sampling_params": sampling}, GenerateInput)
        order = frontend.input_processor.order(call, defaults)
    if constraint and (grammar := order.requests[0].grammar):  # it may yet fail to compile, and names its field then
        grammar = structs.replace(grammar, field=constraint.field)
        return replace(order, requests=[structs.replace(request, grammar=grammar) for request in order.requests])
    return order


def tokenizer_of(frontend: Frontend) -> Tokenizer:
    if frontend.tokenizer is None:
        raise RequestError("model", "there is no tokenizer (--skip-tokenizer-init); use /generate with input_ids")
    return frontend.tokenizer


@contextmanager
def respelled(spellings: Mapping[str, str]) -> Iterator[None]:
    """Errors name a field as the caller spelled it."""
    try:
        yield
    except RequestError as error:
        raise RequestError(spellings.get(error.field, error.field), error.problem) from None
