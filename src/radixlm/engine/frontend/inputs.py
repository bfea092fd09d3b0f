"""What a caller may ask for: the fields of SGLang's `/generate`, with their types and ranges.

Every protocol translates into a `GenerateInput`. What depends on the model is checked next, in `intake`.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from radixlm.errors import RequestError

T = TypeVar("T")

UNSUPPORTED = {
    **dict.fromkeys(("audio_data", "use_audio_in_video"), "audio"),
    **dict.fromkeys(("custom_logit_processor", "custom_params"), "a custom logit processor"),
    "beam_width": "beam search",
    "stop_regex": "stopping at a regular expression",
    "positional_embed_overrides": "replacing some of a prompt's embeddings",
    **{
        f"return_{name}": "this addition to the reply"
        for name in ("entropy", "indexer_topk", "meta_info", "prompt_token_ids", "routed_experts", "sampling_mask")
    },
}
RENAMED = {"routed_dp_rank": "data_parallel_rank"}  # newer SGLang's names

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Label = Annotated[str, Meta(max_length=256)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Priority = Annotated[int, Meta(ge=-(2**62), le=2**62)]
Stop = Annotated[str, Meta(max_length=256)]
TokenIds = Annotated[list[int], Meta(max_length=1024)]
Start = Annotated[int, Meta(ge=-1)]
NumTop = Annotated[int, Meta(ge=0, le=128)]
# The largest bias, divided by the smallest temperature and repetition penalty, is still finite in float32.
Bias = Annotated[float, Meta(ge=-1e20, le=1e20)]


class SamplingParams(Struct, frozen=True, forbid_unknown_fields=True):
    max_new_tokens: Count | None = 128  # None fills the context
    min_new_tokens: Count = 0
    n: Annotated[int, Meta(ge=1, le=1024)] = 1
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = -1
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=2)] = 1.0
    logit_bias: Annotated[dict[int | str, Bias], Meta(max_length=4096)] = {}
    sampling_seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=64)] = ""
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=1024)] = ()
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # as in transformers, it means nothing to a fast tokenizer
    stream_interval: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.top_k == 0:
            raise RequestError("top_k", "must be at least 1, or -1 to keep every token")


class SessionParams(Struct, frozen=True, forbid_unknown_fields=True):
    id: Label
    rid: Label | None = None  # the finished turn to continue; None starts from nothing
    offset: int | None = None  # where to cut that turn's tokens, as in a slice; 0 keeps them all
    replace: bool | None = None  # discard the turns that descend from it
    drop_previous_output: bool | None = None


class GenerateInput(Struct, frozen=True):
    """One prompt or a batch. In a batch, a list where one value would do gives one value to each prompt."""

    text: str | list[str] | None = None
    input_ids: Any = None  # checked in bulk, not id by id
    input_embeds: Any = None
    image_data: Any = None
    video_data: Any = None
    add_special_tokens: bool = True  # to `text`: those that the tokenizer adds, such as BOS
    sampling_params: dict[str, Any] | list[dict[str, Any] | None] | None = None
    rid: Label | list[Label] | None = None
    stream: bool = False
    return_logprob: bool | list[bool | None] = False
    logprob_start_len: Start | list[Start | None] = -1
    top_logprobs_num: NumTop | list[NumTop | None] = 0
    token_ids_logprob: Annotated[list[int | TokenIds | None], Meta(max_length=2**22)] | None = None
    return_text_in_logprobs: bool = False
    return_hidden_states: bool | Literal["last"] | list[bool | Literal["last"] | None] = False
    priority: Priority = 0
    extra_key: Label | list[Label | None] | None = None
    cache_salt: Label | list[Label | None] | None = None
    lora_path: Label | list[Label | None] | None = None  # an adapter's name
    session_params: SessionParams | None = None
    bootstrap_host: Label | list[Label | None] | None = None
    bootstrap_port: Port | list[Port | None] | None = None
    bootstrap_room: int | list[int | None] | None = None
    data_parallel_rank: Count | None = None

    @property
    def has_files(self) -> bool:
        return _is_given(self.image_data) or _is_given(self.video_data)


def parse(fields: Mapping[str, Any], kind: type[T]) -> T:
    """`fields` as the struct `kind`. A null stands for the field's default."""
    for name in UNSUPPORTED.keys() & fields.keys():
        if _is_given(fields[name]):
            raise RequestError(name, f"{UNSUPPORTED[name]} is not supported yet")
    if fields.get("session_params") is not None and kind is not GenerateInput:
        raise RequestError("session_params", "sessions work with /generate only")
    if kind is not GenerateInput:
        for name in ("image_data", "video_data"):
            if _is_given(fields.get(name)):
                raise RequestError(name, "is a field of /generate; in chat, put files into the messages")
    given = {name: _plain(value) for name, value in fields.items() if value is not None and name not in UNSUPPORTED}
    given |= {ours: given.pop(theirs) for theirs, ours in RENAMED.items() if theirs in given}
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, RequestError):
            raise error.__cause__ from None
        raise _explained(str(error), kind) from None


def _is_given(value: Any) -> bool:
    """Clients say "none" with a null, with false, or with a list of those."""
    return any(each is not None and each is not False for each in (value if isinstance(value, list) else [value]))


def _plain(value: Any) -> Any:
    """A NumPy scalar as Python's, and 3.0, as data frames write whole numbers, as 3."""
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _explained(message: str, kind: type) -> RequestError:
    """msgspec's complaint, with the field that it is about put first."""
    problem, _, path = message.partition(" - at ")
    problem = problem[0].lower() + problem[1:200]
    if place := re.search(r"\$\.(\w+)(.*)`", path):
        return RequestError(place[1], f"{problem} at `{place[2]}`" if place[2] else problem)
    missing_or_unknown = re.search(r"field `(.*)`", problem)
    field = missing_or_unknown[1] if missing_or_unknown else "request"
    if problem.startswith("object missing"):
        problem = "is required"
    elif kind is SamplingParams and missing_or_unknown:
        similar = difflib.get_close_matches(field, SamplingParams.__struct_fields__, n=1, cutoff=0.6)
        problem = "is not a sampling parameter" + (f"; did you mean {similar[0]}?" if similar else "")
    return RequestError(field, problem)
