"""The envelope and the usage around the choices of /v1/completions and /v1/chat/completions."""

import time
from abc import abstractmethod
from array import array
from collections.abc import Iterable
from typing import Any, ClassVar

from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.engine_client import IndexedOutput
from radixlm.engine.frontend.outputs import encode_routed_experts
from radixlm.server.generation import GenerationBody, StreamOptions
from radixlm.server.http_flow import ReplyWriter
from radixlm.server.openai.token_report import TokenReport
from radixlm.types import Finish, Output

Choice = dict[str, Any]


class ChoicesWriter(ReplyWriter):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    _report: TokenReport

    def __init__(self, frontend: Frontend, body: GenerationBody, options: StreamOptions | None) -> None:
        """A subclass sets `group` and `_report` first."""
        self._token_texts = frontend.require_tokenizer().token_texts
        self._options = options or StreamOptions()
        self._head = {
            "id": self.group.id if body.rid else f"{self.id_prefix}-{self.group.id}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": body.model_name,
        }
        self._is_plain = not (self._options.continuous_usage_stats or self._report.has_ids)
        self._started: set[int] = set()
        self._num_prompt_tokens = self.group.num_prompt_tokens
        self._num_cached_tokens = 0
        self._num_new_tokens = 0
        self._extension: dict[str, Any] = {}  # SGLang's additions to the reply, which a stream sends in its own chunk

    @abstractmethod
    def _choice(self, index: int, output: Output) -> Choice:
        """The choice for a request's whole output."""

    @abstractmethod
    def _deltas(self, index: int, output: Output, is_first: bool) -> Iterable[Choice]:
        """The choices for a streamed output, one for each chunk."""

    def whole(self, outputs: list[IndexedOutput]) -> dict[str, Any]:
        choices = []
        for index, output in sorted(outputs, key=lambda each: each[0]):
            self._count(index, output)
            choices.append(self._extend(self._choice(index, output), output))
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
            "metadata": {"weight_version": outputs[-1][1].weight_version},
            **self._extension,
        }

    def events(self, index: int, output: Output) -> Iterable[Any]:
        is_first = index not in self._started
        if self._is_plain and not (is_first or output.finish):  # nearly every token
            self._num_new_tokens += len(output.token_ids)
            return [{**self._head, "choices": [delta], "usage": None} for delta in self._deltas(index, output, False)]
        self._count(index, output)
        usage = self._usage() if self._options.continuous_usage_stats else None
        deltas = list(self._deltas(index, output, is_first))
        if deltas:
            self._extend(deltas[-1], output)
        return [{**self._head, "choices": [delta], "usage": usage} for delta in deltas]

    def last_events(self) -> Iterable[Any]:
        usage = {"usage": self._usage()} if self._options.include_usage else {}
        return [{**self._head, "choices": [], **fields} for fields in (self._extension, usage) if fields]

    def _count(self, index: int, output: Output) -> None:
        """Adds an output to the usage. A prompt's cached tokens count once for all its samples."""
        self._num_new_tokens += len(output.token_ids)
        if index not in self._started and index % self.group.num_samples == 0:
            self._num_cached_tokens += output.num_cached_tokens
        self._started.add(index)

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_new_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_new_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
        }

    def _extend(self, last: Choice, output: Output) -> Choice:
        last |= self._report.describe_output(output)
        if output.routed_experts is not None:
            self._extension = {"sglext": {"routed_experts": encode_routed_experts(output.routed_experts)}}
        if output.hidden_states is not None:
            last["hidden_states"] = array("f", output.hidden_states).tolist()
        return last

    def _describe_prompt(self, index: int, first: Output) -> dict[str, Any]:
        return self._report.describe_prompt(self.group.requests[index], first, self._token_texts)


def choice(index: int, finish: Finish | None, **fields: Any) -> Choice:
    return {
        "index": index,
        "logprobs": None,
        **fields,
        "finish_reason": finish and finish.reason,
        "matched_stop": finish and finish.matched,
    }
