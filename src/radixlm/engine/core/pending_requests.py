"""Holds a request back from the scheduler while it waits for its pictures, its KV pages or its grammar."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any

from msgspec.structs import replace

from radixlm.engine.core.admin_commands import AdminCommands
from radixlm.engine.core.encoder_cache import EncoderCache
from radixlm.engine.core.output_processor import OutputProcessor
from radixlm.grammar.compiler import GrammarCompiler
from radixlm.scheduler import Scheduler
from radixlm.text.detokenizer import Detokenizer
from radixlm.text.reasoning_tracker import ReasoningTracker
from radixlm.types import Finish, Output, Request

FULL = Finish("abort", message="the request queue is full; try again later", status_code=503)
# It yields each future that it waits for, and is sent its result. A result that is a `Finish` ends the request instead.
Preparation = Generator[Future[Any], Any, None]


class PendingRequests:
    def __init__(
        self,
        scheduler: Scheduler,
        admin: AdminCommands,
        outputs: OutputProcessor,
        encoder_cache: EncoderCache | None,
        compiler: GrammarCompiler,
        detokenizer: Detokenizer | None,
        max_queued: int | None,
    ) -> None:
        self._scheduler, self._admin, self._outputs, self._detokenizer = scheduler, admin, outputs, detokenizer
        self._encoder_cache, self._compiler, self._max_queued = encoder_cache, compiler, max_queued
        self._waiting: dict[str, Preparation] = {}  # by request id
        self._due: deque[tuple[str, Future[Any]]] = deque()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, request: Request) -> None:
        rid = request.rid
        for connector in self._scheduler.connectors:
            if isinstance(added := connector.add(request), Finish):
                self._outputs.refuse(rid, added)
                return
            request = added
        if self._max_queued is not None and len(self._scheduler.waiting) + len(self) >= self._max_queued:
            self._outputs.refuse(rid, FULL)
        else:
            self._advance(rid, self._prepare(request), None)

    def poll(self) -> None:
        scheduler = self._scheduler
        if self._encoder_cache:
            self._encoder_cache.poll()
            self._resume()
        for connector in scheduler.connectors:
            connector.poll()
            self._resume()
        if self._waiting:
            self._compiler.poll(2 * scheduler.limits.num_slots - scheduler.num_constrained)
            self._resume()

    def cancel(self, rid: str | None, finish: Finish) -> None:
        """End a request that is here, or all if `rid` is None."""
        for one in list(self._waiting) if rid is None else [rid]:
            if self._waiting.pop(one, None):
                self._outputs.refuse(one, finish)

    def release(self, ended: list[Output]) -> None:
        """These requests have ended, here or in the scheduler, which has freed their pages."""
        for output in ended:
            self._compiler.release(output.rid)
            if self._encoder_cache:
                self._encoder_cache.release(output.rid)
            for connector in self._scheduler.connectors:
                connector.release(output)

    def flush(self) -> None:
        if self._encoder_cache:
            self._encoder_cache.flush()

    def close(self) -> None:
        for part in *self._scheduler.connectors, self._encoder_cache, self._compiler:
            if part:
                part.close()

    def _prepare(self, request: Request) -> Preparation:
        if request.media and self._encoder_cache:
            request = yield self._encoder_cache.acquire(request)
        prompt_logprobs, fetched_for = [], self._admin.find_namespace(request)
        for connector in self._scheduler.connectors:
            if transfer := connector.prefetch(request, fetched_for):
                dp_rank, prompt_logprobs = yield transfer
                request = replace(request, replica=dp_rank)
        matcher = (yield self._compiler.submit(request, request.grammar)) if request.grammar else None

        if isinstance(checked := self._admin.check(request), Finish):
            self._outputs.refuse(request.rid, checked)
            return
        namespace = self._admin.find_namespace(checked)  # the weights or the adapter may have changed meanwhile
        restart = self._admin.find_restart(namespace)
        limit, detokenizer = request.reasoning, self._detokenizer
        reasoning = ReasoningTracker(limit, detokenizer.open_unfiltered()) if limit and detokenizer else None
        scored = prompt_logprobs if namespace == fetched_for else ()
        self._scheduler.add(checked, namespace, matcher, restart, scored, reasoning)

    def _advance(self, rid: str, preparation: Preparation, result: Any) -> None:
        try:
            future = preparation.send(result)
        except StopIteration:
            return
        self._waiting[rid] = preparation
        future.add_done_callback(lambda done: self._due.append((rid, done)))

    def _resume(self) -> None:
        while self._due:
            rid, future = self._due.popleft()
            if (preparation := self._waiting.pop(rid, None)) is None:
                continue
            if isinstance(result := future.result(), Finish):
                self._outputs.refuse(rid, result)
            else:
                self._advance(rid, preparation, result)
