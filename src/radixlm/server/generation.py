"""The fields that OpenAI's and Anthropic's generation routes share: sampling, structured output and the adapter."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.input_processor import RequestGroup
from radixlm.engine.frontend.inputs import CallOptions, PromptOptions
from radixlm.engine.frontend.prompts import PromptBatch
from radixlm.engine.frontend.sampling_params import ALIASES, Constraint, SamplingParams, only_constraint
from radixlm.engine.frontend.validation import Label, parse, renaming_errors
from radixlm.errors import RequestError
from radixlm.grammar.builder import LARK
from radixlm.server.bodies import MAX_BODY_BYTES
from radixlm.text.infill import find_infill_format

# Every top-level name of a sampling parameter, with ours for it.
SAMPLING_NAMES = {name: name for name in SamplingParams.__struct_fields__ if name != "given_as"} | ALIASES
# Anthropic's and OpenRouter's thinking budgets lie inside an object.
NESTED_NAMES = dict.fromkeys(("thinking.budget_tokens", "reasoning.max_tokens"), "max_thinking_tokens")

Choices = Annotated[list[str], Meta(min_length=1)]


class NamedSchema(Struct):
    schema: dict[str, Any]


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None  # chat completions have the schema here
    schema: dict[str, Any] | None = None  # and the other protocols here


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    """vLLM's way to ask for structured output. Its switches are accepted only while they are off."""

    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    whitespace_pattern: None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    disable_fallback: bool = False  # there is one grammar backend, so nothing falls back

    def constraints(self, field: str) -> Iterator[Constraint]:
        if self.disable_any_whitespace or self.disable_additional_properties:
            problem = "use --constrained-json-disable-any-whitespace, and additionalProperties in the schema"
            raise RequestError(field, f"its disable_ switches are not supported; {problem}")
        choice = self.choice and LARK + "start: " + " | ".join(json.dumps(x, ensure_ascii=False) for x in self.choice)
        kinds = ("json_schema", "json_schema", "regex", "ebnf", "ebnf", "structural_tag")
        any_object = {"type": "object"} if self.json_object else None
        values = self.json, any_object, self.regex, choice or None, self.grammar, self.structural_tag
        return (Constraint(field, kind, value) for kind, value in zip(kinds, values, strict=True) if value is not None)


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(CallOptions, kw_only=True):
    sampling: SamplingParams  # its fields are at the top level of the JSON
    model: Label | None = None
    stream: bool = False
    response_format: dict[str, Any] | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_choice: Choices | None = None

    @classmethod
    def prepare(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Collects the sampling parameters, under whichever names they came, into `sampling`."""
        given_as: dict[str, str] = {}
        for outer, inner in (name.split(".") for name in NESTED_NAMES):
            if isinstance(nested := fields.get(outer), dict) and nested.get(inner) is not None:
                fields = fields | {f"{outer}.{inner}": nested[inner]}
        for name, ours in (SAMPLING_NAMES | NESTED_NAMES).items():
            if name not in fields or (name == "grammar" and fields[name] == ""):  # llama.cpp's "no grammar"
                continue
            other = given_as.get(ours)
            if (
                other and fields[other] != fields[name] and name != "max_completion_tokens"
            ):  # which wins, in OpenAI's API
                raise RequestError(name, f"cannot be given together with {other}; choose one")
            given_as[ours] = name
        sampling = SamplingParams.from_dict({ours: fields[name] for ours, name in given_as.items()}, given_as)
        return super().prepare(fields) | {"sampling": sampling}

    @property
    def model_name(self) -> str:
        """The name that the reply echoes."""
        return "default" if self.model is None else self.model

    @property
    def adapter_source(self) -> str | None:
        """The name that may choose an adapter."""
        return self.model

    def formats(self) -> dict[str, dict[str, Any] | None]:
        """The fields in which this protocol may give a response format."""
        return {"response_format": self.response_format}

    def sampling_params(self, frontend: Frontend, **route_defaults: Any) -> SamplingParams:
        """With the defaults, and with the one constraint that any field asks for."""
        params = frontend.input_processor.resolver.with_defaults(self.sampling, **route_defaults)
        found = [params.constraint, *(_read_format(*each) for each in self.formats().items())]
        if self.structured_outputs:
            found += self.structured_outputs.constraints("structured_outputs")
        if self.guided_choice:
            found += StructuredOutputs(choice=self.guided_choice).constraints("guided_choice")
        constraint = only_constraint([each for each in found if each])
        return params.with_constraint(constraint) if constraint else params

    def make_requests(self, frontend: Frontend, batch: PromptBatch, options: PromptOptions) -> RequestGroup:
        if options.params.wants_kept_tokens:
            raise RequestError("custom_params", "only /generate can return the kept tokens")
        if options.routed_experts_start is not None and len(batch.values) * options.params.n > 1:
            raise RequestError("return_routed_experts", "a reply here has room for one choice's; use /generate")
        adapter = frontend.admin.name_adapter(self.adapter_source, frontend.model_name)
        call = structs.replace(self, lora_path=adapter) if adapter else self
        with renaming_errors({"lora_path": "model"} if adapter else {}):
            return frontend.input_processor.process(batch, [options] * len(batch.values), call, stream=self.stream)


def fill_in_middle(
    frontend: Frontend, batch: PromptBatch, suffix: str, params: SamplingParams
) -> tuple[PromptBatch, SamplingParams]:
    """The prompts and the stop tokens with which the model writes what lies between each text and `suffix`."""
    if (format := find_infill_format(frontend.require_tokenizer().backend.token_to_id)) is None:
        raise RequestError("suffix", "this model has no tokens for fill-in-the-middle; serve a code model that has")
    if batch.field != "text":
        raise RequestError("suffix", "needs a prompt that is text")
    if len(batch.values) * len(suffix) > MAX_BODY_BYTES:
        raise RequestError("suffix", f"once for each prompt, it is over {MAX_BODY_BYTES >> 20} MiB; split the call")
    stops = (token for token in format.stop_token_ids if token < frontend.ready.vocab_size)
    batch = batch._replace(values=[format.render(prefix, suffix) for prefix in batch.values])
    return batch, structs.replace(params, stop_token_ids=(*params.stop_token_ids, *stops))


def _read_format(field: str, given: dict[str, Any] | None) -> Constraint | None:
    if given is None:
        return None
    try:
        format = parse(given, ResponseFormat)
    except RequestError as error:
        raise RequestError(field, str(error)) from None
    schema = format.json_schema.schema if format.json_schema else format.schema
    if format.type == "text":
        return None
    if format.type == "structural_tag":
        return Constraint(field, "structural_tag", given)
    if schema is None and format.type == "json_schema":
        raise RequestError(field, "this type needs a schema, as in json_schema: {name, schema}")
    return Constraint(field, "json_schema", {"type": "object"} if schema is None else schema)
