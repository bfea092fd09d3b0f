"""The options that every call to the model may carry, and the input of `Engine.generate` and `/generate`."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from radixlm.engine.frontend.prompts import PromptBatch
from radixlm.engine.frontend.sampling_params import ALIASES, SamplingParams, SamplingResolver
from radixlm.engine.frontend.unsupported_fields import GENERATION, Refusals, is_given, refusals, refuse_unsupported
from radixlm.engine.frontend.validation import Count, Label, NumTop, per_prompt
from radixlm.text.parsers import ReplySpec
from radixlm.types import LogprobQuery, MediaKind

Port = Annotated[int, Meta(ge=1, le=65535)]
TokenIds = Annotated[list[int], Meta(max_length=1024)]
LogprobStart = Annotated[int, Meta(ge=-1)]
# sglang-router adds `top_k: -1` to the bodies that it forwards.
TOP_LEVEL_NEUTRAL = {"top_k": -1, "skip_special_tokens": True, "spaces_between_special_tokens": True}


class CallOptions(Struct, kw_only=True):
    """The base of every body that runs the model. A list gives one value for each prompt of a batch."""

    UNSUPPORTED: ClassVar[Refusals] = GENERATION

    rid: Label | list[Label] | None = None
    priority: Annotated[int, Meta(ge=-(2**62), le=2**62)] = 0
    extra_key: Label | list[Label | None] | None = None
    cache_salt: Label | list[Label | None] | None = None
    lora_path: Label | list[Label | None] | None = None  # an adapter's name
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # -1 keeps as many as fit
    truncation_side: Literal["left", "right"] | None = None
    data_parallel_rank: Count | None = None
    routed_dp_rank: Count | None = None  # newer SGLang's name for the same
    bootstrap_host: Label | list[Label | None] | None = None
    bootstrap_port: Port | list[Port | None] | None = None
    bootstrap_room: int | list[int | None] | None = None

    @classmethod
    def prepare(cls, fields: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(fields, cls.__struct_fields__, cls.UNSUPPORTED)
        return fields


class PromptOptions(NamedTuple):
    """What to generate and to report for one prompt. Nothing in it has been checked against the model yet."""

    params: SamplingParams  # with the defaults applied
    logprobs: LogprobQuery | None = None
    hidden_states: Literal["all", "last"] | None = None
    reply: ReplySpec | None = None  # of a chat
    routed_experts_start: int | None = None  # -1 stands for the prompt's last token


class SessionParams(Struct, frozen=True, forbid_unknown_fields=True):
    id: Label
    rid: Label | None = None  # the finished turn to continue; None starts from nothing
    offset: int | None = None  # where to cut that turn's tokens, as in a slice; 0 keeps them all
    replace: bool | None = None  # discard the turns that descend from it
    drop_previous_output: bool | None = None


class GenerateInput(CallOptions):
    UNSUPPORTED: ClassVar[Refusals] = {
        **GENERATION,
        **{
            name: (f"belongs in sampling_params, as {ours}", TOP_LEVEL_NEUTRAL.get(name))
            for name, ours in ({name: name for name in SamplingParams.__struct_fields__} | ALIASES).items()
        },
        **refusals(
            "belongs in sampling_params, as json_schema, regex or ebnf",
            "response_format structured_outputs guided_choice",
        ),
    }

    text: str | list[str] | None = None
    input_ids: Any = None  # checked in bulk, not id by id
    input_embeds: Any = None
    image_data: Any = None
    video_data: Any = None
    add_special_tokens: bool = True  # to `text`: those that the tokenizer adds, such as BOS
    sampling_params: dict[str, Any] | list[dict[str, Any] | None] | None = None
    stream: bool = False
    return_logprob: bool | list[bool | None] = False
    logprob_start_len: LogprobStart | list[LogprobStart | None] = -1
    top_logprobs_num: NumTop | list[NumTop | None] = 0
    token_ids_logprob: Annotated[list[int | TokenIds | None], Meta(max_length=2**22)] | None = None
    return_text_in_logprobs: bool = False
    return_hidden_states: bool | Literal["last"] | list[bool | Literal["last"] | None] = False
    return_entropy: bool = False
    return_prompt_token_ids: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: LogprobStart = 0
    session_params: SessionParams | None = None

    @property
    def files(self) -> dict[MediaKind, Any]:
        files: dict[MediaKind, Any] = {"image": self.image_data, "video": self.video_data}
        return files if any(map(is_given, files.values())) else {}

    def prompts(self) -> PromptBatch:
        field = next((name for name in ("text", "input_ids", "input_embeds") if getattr(self, name) is not None), None)
        return PromptBatch.of(field or "text", field and getattr(self, field), self.add_special_tokens, self.files)

    def prompt_options(self, resolver: SamplingResolver, count: int) -> Iterator[PromptOptions]:
        """For each of `count` prompts. It is lazy, so that a batch that is too large is refused before this work."""

        def resolve(values: dict[str, Any] | None) -> SamplingParams:
            return resolver.with_defaults(SamplingParams.from_dict(values or {}))

        if isinstance(self.sampling_params, list):
            params = list(map(resolve, per_prompt("sampling_params", self.sampling_params, count)))
        else:
            params = [resolve(self.sampling_params)] * count
        chosen: Any = self.token_ids_logprob  # its value for one prompt is itself a list
        is_shared = not chosen or isinstance(chosen[0], int)
        chosen = [chosen] * count if is_shared else per_prompt("token_ids_logprob", chosen, count)
        names = "return_logprob", "logprob_start_len", "top_logprobs_num", "return_hidden_states"
        columns = [per_prompt(name, getattr(self, name), count) for name in names]
        experts_start = self.routed_experts_start_len if self.return_routed_experts else None
        for own, token_ids, wanted, start, num_top, states in zip(params, chosen, *columns, strict=True):
            query = LogprobQuery(None if start == -1 else start, num_top or 0, () if token_ids is None else token_ids)
            if self.return_entropy or own.wants_kept_tokens:  # each comes with the logprobs
                query, wanted = replace(query if wanted else LogprobQuery(), wants_entropy=self.return_entropy), True
            hidden: Any = "all" if states is True else states or None
            yield PromptOptions(own, query if wanted else None, hidden, routed_experts_start=experts_start)
