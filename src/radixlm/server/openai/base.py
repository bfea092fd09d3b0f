"""What the two completion routes share: the envelope around their choices, and the usage."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable
from typing import Any, ClassVar

from msgspec import Struct

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.engine_client import IndexedOutput
from radixlm.engine.frontend.input_processor import RequestGroup
from radixlm.engine.frontend.inputs import Label, parse
from radixlm.server.generation import tokenizer_of
from radixlm.types import Finish, Output

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

Choice = dict[str, Any]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class CommonBody(Struct):
    model: Label = "default"
    stream_options: StreamOptions | None = None


class OpenAIReply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    group: RequestGroup

    def __init__(self, frontend: Frontend, body: dict[str, Any]) -> None:
        common = parse(body, CommonBody)
        self._frontend = frontend
        self._tokenizer = tokenizer_of(frontend)
        self._options = common.stream_options or StreamOptions()
        self.group = self._read(body)
        self._head = {
            "id": self.group.id if body.get("rid") else f"{self.id_prefix}-{self.group.id}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": common.model,
        }
        self._started: set[int] = set()
        self._num_prompt_tokens = sum(len(request.prompt) for request in self.group.requests[:: self.group.num_samples])
        self._num_cached_tokens = 0
        self._num_new_tokens = 0

    @abstractmethod
    def _read(self, body: dict[str, Any]) -> RequestGroup:
        """Check the route's own fields, and make the order."""

    @abstractmethod
    def _choice(self, index: int, output: Output) -> Choice:
        """A request's whole output."""

    @abstractmethod
    def _deltas(self, index: int, output: Output, is_first: bool) -> Iterable[Choice]:
        """A streamed output, as one choice for each chunk."""

    def whole(self, updates: list[IndexedOutput]) -> dict[str, Any]:
        choices = []
        for index, output in sorted(updates, key=lambda update: update[0]):
            self._count(index, output)
            choices.append(_add_hidden_states(self._choice(index, output), output))
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
            "metadata": {"weight_version": updates[-1][1].weight_version},
        }

    def events(self, index: int, output: Output) -> Iterable[Any]:
        is_first = self._count(index, output)
        usage = self._usage() if self._options.continuous_usage_stats else None
        deltas = list(self._deltas(index, output, is_first))
        if output.finish:
            _add_hidden_states(deltas[-1], output)
        return [{**self._head, "choices": [delta], "usage": usage} for delta in deltas]

    def last_events(self) -> Iterable[Any]:
        return [{**self._head, "choices": [], "usage": self._usage()}] if self._options.include_usage else []

    def _count(self, index: int, output: Output) -> bool:
        """Add an output to the usage, where a prompt counts once for all its samples. Is it its request's first?"""
        self._num_new_tokens += len(output.token_ids)
        if index in self._started:
            return False
        self._started.add(index)
        if index % self.group.num_samples == 0:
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


def _add_hidden_states(last: Choice, output: Output) -> Choice:
    if output.hidden_states is not None:
        last["hidden_states"] = array("f", output.hidden_states).tolist()
    return last


def choice(index: int, finish: Finish | None, **fields: Any) -> Choice:
    return {
        "index": index,
        "logprobs": None,
        **fields,
        "finish_reason": finish and finish.reason,
        "matched_stop": finish and finish.matched,
    }
