"""`Engine`: the model in your own process, with the methods of SGLang's class of that name."""

from __future__ import annotations

import asyncio
import logging
import weakref
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any, Self

from radixlm.cancellation import CancelScope
from radixlm.config import ServerArgs, resolve
from radixlm.engine.controls import Controls
from radixlm.engine.core_thread import CoreThread
from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.engine_client import Job
from radixlm.engine.frontend.input_processor import CallLimits, RequestGroup
from radixlm.engine.frontend.inputs import RENAMED, UNSUPPORTED, GenerateInput, parse
from radixlm.engine.frontend.outputs import GenerateOutputs, Result
from radixlm.engine.frontend.pooling import MEDIA, EncodeCall, PairsCall, Pooled, refuse_media
from radixlm.engine.frontend.profiling import ask_to_start, ask_to_stop, check_answer
from radixlm.engine.frontend.scoring import ScoreCall, Scoring
from radixlm.engine.frontend.sessions import OpenSessionInput, SessionOutputs
from radixlm.engine.replicas import open_transport
from radixlm.errors import RequestError
from radixlm.hub import pin_revisions
from radixlm.logs import configure_logging
from radixlm.types import Flush, GetStatus, Tracing

logger = logging.getLogger(__name__)

LIMITS = CallLimits(num_requests=2**22, num_values=2**32, is_local=True)

Params = dict[str, Any] | list[dict[str, Any]] | None


@dataclass(frozen=True)
class FlushResult:
    success: bool  # false while any request is active


class Engine(Controls):
    """Loads a model and serves it from a background thread. Any thread or event loop may call it.

    `options` are the server's flags in snake_case, and override those in `server_args`.
    """

    def __init__(self, *, server_args: ServerArgs | None = None, **options: Any) -> None:
        args, notices = resolve((asdict(server_args) if server_args else {"log_level": "error"}) | options)
        configure_logging(args.log_level)
        for notice in notices:
            logger.warning(notice)
        self.server_args = args = pin_revisions(args)
        transport = open_transport(args, CoreThread)
        try:
            self._frontend = Frontend(args, transport, LIMITS)
        except Exception:
            transport.close()
            raise
        super().__init__(self._frontend.admin, shares_memory=isinstance(transport, CoreThread))
        self._close = weakref.finalize(self, self._frontend.close)  # also runs at exit

    def generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: Params = None,
        input_ids: Any = None,
        **fields: Any,
    ) -> Any:
        """Continue a prompt or a batch. `fields` are the others of `/generate`, such as `return_logprob`.

        Returns `{text, output_ids, meta_info}`, or a list of them for a batch or `n` above 1. With `stream=True` it
        returns an iterator of them; the requests start when it is first read, and closing it aborts them.
        """
        call = _call(prompt, sampling_params, input_ids, fields)
        results = self._frontend.results(call)
        if call.stream:
            return self._stream(results)
        with self._submit(results.group) as job:
            return results.whole(job.take())

    async def async_generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: Params = None,
        input_ids: Any = None,
        **fields: Any,
    ) -> Any:
        """`generate` for an event loop. With `stream=True`, awaiting it gives an async iterator."""
        call = _call(prompt, sampling_params, input_ids, fields)
        with closing(CancelScope()) as scope:
            results = await asyncio.to_thread(scope.run, self._frontend.results, call)
        if call.stream:
            return self._stream_async(results)
        with self._submit(results.group) as job:
            return results.whole(await job.take_async())

    def score(
        self,
        query: str | list[int] | None = None,
        items: str | list[str] | list[list[int]] | None = None,
        label_token_ids: list[int] | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
    ) -> list[list[float]]:
        """[item][label]: the probability of each label as the token after the query and the item."""
        scoring = self._scoring(query, items, label_token_ids, apply_softmax, item_first)
        with self._submit(scoring.group) as job:
            return scoring.scores(job.take())

    async def async_score(
        self,
        query: str | list[int] | None = None,
        items: str | list[str] | list[list[int]] | None = None,
        label_token_ids: list[int] | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
    ) -> list[list[float]]:
        """`score` for an event loop."""
        scoring = await asyncio.to_thread(self._scoring, query, items, label_token_ids, apply_softmax, item_first)
        with self._submit(scoring.group) as job:
            return scoring.scores(await job.take_async())

    def encode(self, prompt: str | list[str] | None = None, **fields: Any) -> Any:
        """Pool a prompt or a batch. `fields` are the others of `/encode`, such as `input_ids` and `dimensions`.

        Returns `{embedding, meta_info}`, or a list of them for a batch. A classifier's embedding holds its logits.
        """
        pooled = self._pool(prompt, fields)
        with self._submit(pooled.group) as job:
            return pooled.whole(job.take())

    async def async_encode(self, prompt: str | list[str] | None = None, **fields: Any) -> Any:
        """`encode` for an event loop."""
        pooled = await asyncio.to_thread(self._pool, prompt, fields)
        with self._submit(pooled.group) as job:
            return pooled.whole(await job.take_async())

    def rerank(self, prompt: Sequence[Sequence[str]]) -> list[Result]:
        """Score `[query, document]` pairs with a cross-encoder. Each result, in order, has its score in `embedding`."""
        try:
            pooled = self._frontend.pooler.score_pairs(parse({"pairs": prompt}, PairsCall))
        except RequestError as error:
            raise RequestError("model" if error.field == "model" else "prompt", error.problem) from None
        with self._submit(pooled.group) as job:
            return pooled.scores(job.take())

    def open_session(self, capacity_of_str_len: int = 0, session_id: str | None = None) -> str:
        """Start a session, and return the id to pass in `session_params`."""
        opening = parse({"capacity_of_str_len": capacity_of_str_len, "session_id": session_id}, OpenSessionInput)
        return self._frontend.sessions.open(opening)

    def close_session(self, session_id: str) -> None:
        """Forget a session's turns."""
        self._frontend.sessions.close(session_id)

    def abort_request(self, rid: str | None = None, *, abort_all: bool = False) -> None:
        """End the request with this id, or every request. Each returns what it had produced."""
        if abort_all or rid is not None:
            self._frontend.client.abort(None if abort_all else rid)

    def flush_cache(self) -> FlushResult:
        """Empty the prefix cache, unless a request is active."""
        return FlushResult(self._frontend.client.ask(Flush).result().success)

    def start_profile(self, **fields: Any) -> None:
        """Record a trace from the next step on. `fields` are those of `/start_profile`, such as `output_dir`."""
        _refuse_unknown("start_profile", fields.keys() - Tracing.__struct_fields__)
        check_answer(ask_to_start(self._frontend.client, fields).result())

    def stop_profile(self) -> list[str]:
        """End the profile, unless it has ended by itself. Returns the paths of its traces."""
        return check_answer(ask_to_stop(self._frontend.client).result())

    def get_server_info(self) -> dict[str, Any]:
        """The settings in force, the pool's size and the current load."""
        return self._frontend.server_info(self._frontend.client.ask(GetStatus).result())

    def get_tokenizer_info(self) -> dict[str, Any]:
        """The special tokens and the chat template, with its stops and variables."""
        return self._frontend.tokenizer_info()

    def shutdown(self) -> None:
        """Fail the requests in flight and free the model's memory. Calling it again does nothing."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _scoring(self, query: Any, items: Any, labels: Any, apply_softmax: bool, item_first: bool) -> Scoring:
        fields = {"query": query, "items": items, "label_token_ids": labels}
        call = parse(fields | {"apply_softmax": apply_softmax, "item_first": item_first}, ScoreCall)
        return Scoring(self._frontend.input_processor, call)

    def _pool(self, prompt: str | list[str] | None, fields: dict[str, Any]) -> Pooled:
        refuse_media(fields)
        _refuse_unknown("encode", fields.keys() - EncodeCall.__struct_fields__ - set(MEDIA))
        return self._frontend.pooler.encode(parse({"text": prompt, **fields}, EncodeCall))

    def _submit(self, order: RequestGroup) -> closing[Job]:
        return closing(self._frontend.client.submit(order.id, order.requests))

    def _stream(self, results: GenerateOutputs | SessionOutputs) -> Iterator[Result]:
        with self._submit(results.group) as job:
            while updates := job.take():
                for update in updates:
                    yield results.event(*update)

    async def _stream_async(self, results: GenerateOutputs | SessionOutputs) -> AsyncIterator[Result]:
        with self._submit(results.group) as job:
            while updates := await job.take_async():
                for update in updates:
                    yield results.event(*update)


def _call(
    prompt: str | list[str] | None, sampling_params: Params, input_ids: Any, fields: dict[str, Any]
) -> GenerateInput:
    _refuse_unknown("generate", fields.keys() - GenerateInput.__struct_fields__)
    return parse({"text": prompt, "sampling_params": sampling_params, "input_ids": input_ids, **fields}, GenerateInput)


def _refuse_unknown(method: str, names: set[str]) -> None:
    # HTTP ignores unknown fields, because proxies add their own. In Python, one is a slip of the pen.
    if unknown := names - UNSUPPORTED.keys() - RENAMED.keys():
        raise RequestError(min(unknown), f"{method}() has no such argument")
