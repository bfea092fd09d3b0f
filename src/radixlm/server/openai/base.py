"""What the two completion routes share: most request fields, and the envelope around their choices."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from msgspec import Struct

from radixlm.engine.call import Call, Label, parse
from radixlm.engine.frontend import Frontend
from radixlm.engine.intake import Order
from radixlm.engine.results import WEIGHT_VERSION
from radixlm.engine.router import Update
from radixlm.errors import RequestError
from radixlm.types import Finish, Output

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

# Fields that a `Call` or its sampling parameters have under the same name.
CALL_FIELDS = ("stream", "rid", "priority", "extra_key", "cache_salt", "data_parallel_rank")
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

Choice = dict[str, Any]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ResponseFormat(Struct):
    type: str


class CommonBody(Struct):
    model: Label = "default"
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None


class OpenAIReply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    order: Order

    def __init__(self, frontend: Frontend, body: dict[str, Any]) -> None:
        if frontend.tokenizer is None:
            raise RequestError("model", "there is no tokenizer (--skip-tokenizer-init); use /generate with input_ids")
        common = parse(body, CommonBody)
        if common.response_format is not None and common.response_format.type != "text":
            raise RequestError("response_format", "structured output is not supported yet")
        self._frontend = frontend
        self._tokenizer = frontend.tokenizer
        self._options = common.stream_options or StreamOptions()
        self.order = self._read(body)
        self._head = {
            "id": self.order.id if body.get("rid") else f"{self.id_prefix}-{self.order.id}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": common.model,
        }
        self._started: set[int] = set()
        self._num_prompt_tokens = sum(len(request.prompt) for request in self.order.requests[:: self.order.num_samples])
        self._num_cached_tokens = 0
        self._num_new_tokens = 0

    @abstractmethod
    def _read(self, body: dict[str, Any]) -> Order:
        """Check the route's own fields, and pass the prompt to `_order`."""

    @abstractmethod
    def _choice(self, index: int, output: Output) -> Choice:
        """A request's whole output."""

    @abstractmethod
    def _deltas(self, index: int, output: Output, is_first: bool) -> Iterable[Choice]:
        """A streamed output, as one choice for each chunk."""

    def whole(self, updates: list[Update]) -> dict[str, Any]:
        choices = []
        for index, output in sorted(updates, key=lambda update: update[0]):
            self._count(index, output)
            choices.append(self._choice(index, output))
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
            "metadata": {"weight_version": WEIGHT_VERSION},
        }

    def events(self, index: int, output: Output) -> Iterable[Any]:
        is_first = self._count(index, output)
        usage = self._usage() if self._options.continuous_usage_stats else None
        return [{**self._head, "choices": [delta], "usage": usage} for delta in self._deltas(index, output, is_first)]

    def last_events(self) -> Iterable[Any]:
        return [{**self._head, "choices": [], "usage": self._usage()}] if self._options.include_usage else []

    def _order(
        self,
        body: dict[str, Any],
        fields: dict[str, Any],
        *,
        spellings: Mapping[str, str],
        defaults: Mapping[str, Any],
        add_special_tokens: bool,
    ) -> Order:
        """Run the shared checks on the body and a route's own `Call` fields. Errors use the caller's `spellings`."""
        limit = "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
        renamed = {"max_new_tokens": limit, "min_new_tokens": "min_tokens", "sampling_seed": "seed"}
        sources = {name: name for name in SAMPLING_FIELDS} | renamed
        sampling = {name: body[source] for name, source in sources.items() if body.get(source) is not None}
        try:
            call = parse({name: body.get(name) for name in CALL_FIELDS} | fields | {"sampling_params": sampling}, Call)
            return self._frontend.intake.order(call, defaults, add_special_tokens=add_special_tokens)
        except RequestError as error:
            raise RequestError({**renamed, **spellings}.get(error.field, error.field), error.problem) from None

    def _count(self, index: int, output: Output) -> bool:
        """Add an output to the usage, where a prompt counts once for all its samples. Is it its request's first?"""
        self._num_new_tokens += len(output.token_ids)
        if index in self._started:
            return False
        self._started.add(index)
        if index % self.order.num_samples == 0:
            self._num_cached_tokens += output.num_cached_tokens
        return True

    def _usage(self) -> dict[str, Any]:
        report = self._frontend.args.enable_cache_report and self._num_cached_tokens
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_new_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_new_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens} if report else None,
        }


def choice(index: int, finish: Finish | None, **fields: Any) -> Choice:
    return {
        "index": index,
        "logprobs": None,
        **fields,
        "finish_reason": finish and finish.reason,
        "matched_stop": finish and finish.matched,
    }
