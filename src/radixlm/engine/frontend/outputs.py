"""Builds SGLang's `{text, output_ids, meta_info}` from the engine's outputs, for `Engine.generate` and /generate."""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, starmap
from typing import Any

import numpy as np
import pybase64
from numpy.typing import NDArray

from radixlm.engine.frontend.engine_client import IndexedOutput
from radixlm.engine.frontend.input_processor import RequestGroup
from radixlm.types import Finish, Logprob, LogprobQuery, Output, Request

Result = dict[str, Any]
Columns = dict[str, Iterable[Any]]
Triple = tuple[float | None, int, str | None]  # logprob, token id, text


class GenerateOutputs:
    """The results of one call, built as its outputs arrive."""

    def __init__(
        self,
        group: RequestGroup,
        token_texts: Mapping[int, str] | None,
        *,
        hidden_size: int,
        has_text: bool,
        incremental: bool,
        is_lazy: bool = False,
        has_prompt_ids: bool = False,
    ) -> None:
        """`token_texts` fills in the text in logprobs. `incremental` results hold only what is new.

        If `is_lazy`, logprobs are iterators, which the server consumes while it sends the reply.
        """
        self.group = group
        self.on_finish: Callable[[Request, list[int]], None] | None = None  # gets a finished request's output ids
        self._token_texts = token_texts
        self._is_lazy, self._has_prompt_ids = is_lazy, has_prompt_ids
        self._hidden_size = hidden_size
        self._has_text = has_text
        self._incremental = incremental
        self._start_time = time.monotonic()
        self._progress: dict[int, _Produced] = {}

    def whole(self, outputs: list[IndexedOutput]) -> Result | list[Result]:
        """The reply to a call that is not streamed."""
        results = [self._result(*each) for each in sorted(outputs, key=lambda each: each[0])]
        return results if self.group.is_batch else results[0]

    def event(self, index: int, output: Output) -> Result:
        """The next event of a streamed call."""
        result = self._result(index, output)
        if self.group.is_batch:
            result["index"] = index
        return result

    def _result(self, index: int, output: Output) -> Result:
        request = self.group.requests[index]
        is_first = index not in self._progress
        progress = self._progress[index] = _Produced() if is_first else self._progress[index]
        if self._incremental:
            progress.text, progress.logprobs = "", {}
        progress.text += output.text
        progress.token_ids.extend(output.token_ids)
        if output.finish and self.on_finish:
            self.on_finish(request, progress.token_ids)
        num_tokens = len(progress.token_ids)
        if request.logprobs is not None:
            for key, entries in self._logprobs(request, request.logprobs, output, is_first).items():
                is_lazy = self._is_lazy and (self._incremental or not request.stream_interval)
                progress.logprobs[key] = entries if is_lazy else [*progress.logprobs.get(key, ()), *entries]
            if request.logprobs.max_kept_tokens:
                positions = (output.logprobs or [])[: len(output.token_ids)]
                progress.kept += [at.packed_kept or array("i", [at.token_id]).tobytes() for at in positions]

        meta_info: dict[str, Any] = {
            "id": request.rid,
            "finish_reason": output.finish and _finish_reason(output.finish, request),
            "prompt_tokens": len(request.prompt),
            "completion_tokens": num_tokens,
            "cached_tokens": output.num_cached_tokens,
            "num_retractions": output.num_retractions,
            "weight_version": output.weight_version,
            **progress.logprobs,
        }
        if output.finish:
            meta_info["e2e_latency"] = time.monotonic() - self._start_time
            if output.num_accepted is not None and num_tokens > 1:
                num_steps = meta_info["spec_verify_ct"] = max(num_tokens - 1 - output.num_accepted, 1)
                meta_info["spec_accept_length"] = num_tokens / num_steps
            if progress.kept:
                offsets = np.cumsum([0, *map(len, progress.kept)]) // 4
                meta_info["top_p_token_ids"] = encode_int32(np.frombuffer(b"".join(progress.kept), np.int32))
                meta_info["top_p_token_offsets"] = encode_int32(offsets)
        if output.routed_experts is not None:
            meta_info["routed_experts"] = encode_routed_experts(output.routed_experts)
        if output.hidden_states is not None:
            meta_info["hidden_states"] = self._hidden_states(request, output.hidden_states)
        output_ids = list(output.token_ids if self._incremental else progress.token_ids)
        result = {"output_ids": output_ids, "meta_info": meta_info}
        if self._has_prompt_ids and (is_first or not self._incremental):
            result["prompt_token_ids"] = request.prompt.tolist()
        return {"text": progress.text, **result} if self._has_text else result

    def _hidden_states(self, request: Request, values: bytes) -> list[Any]:
        """The last vector, or else the prompt's matrix followed by a vector for each later position."""
        vectors = np.frombuffer(values, np.float32)
        if request.hidden_states == "last":
            return list(vectors.tolist())
        rows = vectors.reshape(-1, self._hidden_size).tolist()
        return [rows[: len(request.prompt)], *rows[len(request.prompt) :]]

    def _logprobs(self, request: Request, query: LogprobQuery, output: Output, is_first: bool) -> Columns:
        """The entries that an output adds to each logprob list."""
        inputs = self._columns("input", query, output.prompt_logprobs or [])
        if is_first and query.prompt_start is not None:
            # The first token that is reported has no logprob.
            first = self._triple(None, request.prompt[query.prompt_start])
            inputs = {key: chain([first if key == "input_token_logprobs" else None], inputs[key]) for key in inputs}
        if request.bootstrap and request.bootstrap.peer is None:
            inputs = {key: [] for key in inputs}  # a prefill server sends them with the KV cache instead
        outputs = self._columns("output", query, output.logprobs or [])
        if not output.token_ids:
            outputs["output_token_logprobs"] = []  # `max_new_tokens: 0` reports a position, but no token
        if query.wants_entropy:
            outputs["output_token_entropy"] = (at.entropy for at in output.logprobs or ())
        return inputs | outputs

    def _columns(self, side: str, query: LogprobQuery, positions: list[Logprob]) -> Columns:
        triple = self._triple
        columns: Columns = {f"{side}_token_logprobs": (triple(at.value, at.token_id) for at in positions)}
        if query.num_top:
            columns[f"{side}_top_logprobs"] = (list(starmap(triple, at.top)) for at in positions)
        if query.token_ids:
            columns[f"{side}_token_ids_logprobs"] = (list(map(triple, at.chosen, query.token_ids)) for at in positions)
        return columns

    def _triple(self, logprob: float | None, token_id: int) -> Triple:
        return logprob, token_id, None if self._token_texts is None else self._token_texts[token_id]


class _Produced:
    """What one request has produced so far."""

    def __init__(self) -> None:
        self.text = ""
        self.token_ids: list[int] = []
        self.logprobs: Columns = {}
        self.kept: list[bytes] = []  # for each token: see `Logprob.packed_kept`


def encode_int32(values: NDArray[Any]) -> str:
    """SGLang's encoding of an array: base64 of little-endian int32."""
    return pybase64.b64encode_as_string(np.ascontiguousarray(values, "<i4").data)


def encode_routed_experts(packed: bytes) -> str:
    return encode_int32(np.frombuffer(packed, np.int16))


def _finish_reason(finish: Finish, request: Request) -> dict[str, Any]:
    if finish.reason == "length":
        return {"type": "length", "length": request.stopping.max_new_tokens}
    if finish.reason == "stop":
        return {"type": "stop", "matched": finish.matched}
    return {"type": "abort", "message": finish.message or "Aborted", "status_code": None, "err_type": None}
