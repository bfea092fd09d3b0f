"""Runs the lines of every batch, oldest batch first, through the same code as requests to the batch's endpoint.

Only results are stored. A line that was running when the process ended has none, so it runs again after a restart.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing, suppress

from radixlm.cancellation import CancelScope
from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.inputs import CallOptions
from radixlm.errors import EngineError, RequestError
from radixlm.server.batches.async_store import AsyncBatchStore
from radixlm.server.batches.lines import BatchLine, LineResult
from radixlm.server.batches.objects import BatchObject
from radixlm.server.batches.store import BatchStore, PendingLine
from radixlm.server.http_flow import Handler, ReplyWriter, begin_scope, handle_off_loop, off_loop
from radixlm.server.openai.chat_completions import ChatCompletionBody, ChatCompletionWriter
from radixlm.server.openai.completions import CompletionBody, CompletionWriter
from radixlm.server.pooling import EmbeddingBody, EmbeddingWriter
from radixlm.server.served_models import ServedModels

logger = logging.getLogger(__name__)

ENDPOINTS: dict[str, tuple[type[CallOptions], Handler[ReplyWriter]]] = {
    "/v1/chat/completions": (ChatCompletionBody, ChatCompletionWriter),
    "/v1/completions": (CompletionBody, CompletionWriter),
    "/v1/embeddings": (EmbeddingBody, EmbeddingWriter),
}
RETRY_SECONDS = 0.5
CHECK_SECONDS = 30  # between checks for expired batches, and between retries after a storage error


class BatchRunner:
    def __init__(self, storage: AsyncBatchStore, models: ServedModels) -> None:
        self._storage = storage
        self._models = models
        self._by_name = {model.name: model for model in models.all}
        self._running: dict[asyncio.Task[LineResult], PendingLine] = {}
        self._position = 0  # of the latest line that was started
        self._other_models_batches: set[str] = set()  # created under another served model name
        self._is_waiting = False  # for the store to get below its size limit

    async def run(self) -> None:
        """Runs until it is cancelled."""
        await self._storage.changed.wait()
        while True:
            try:
                await self._run()
            except Exception:
                logger.exception("Batches are on hold")
            finally:
                self._stop(lambda work: True)
            await asyncio.sleep(CHECK_SECONDS)

    async def _run(self) -> None:
        self._position = 0
        while True:
            self._storage.changed.clear()
            await self._advance()
            with suppress(TimeoutError):
                async with asyncio.timeout(CHECK_SECONDS):
                    await self._storage.changed.wait()

    async def _advance(self) -> None:
        results = [(self._running.pop(task), task.result()) for task in list(self._running) if task.done()]
        await self._storage.use(lambda store: store.record(results))
        batches = list(filter(self._is_for_this_server, await self._storage.use(BatchStore.end_finished_batches)))
        names = {batch.id for batch in batches}
        self._stop(lambda work: work.batch.id not in names)
        excess = await self._storage.use(BatchStore.describe_limit_excess) if batches else None
        if excess and not self._is_waiting:
            logger.warning("Batches are waiting for room for their results: %s", excess)
        self._is_waiting = excess is not None
        room = 0 if excess or not batches else max(self._count_slots(batches[0]) - len(self._running), 0)
        for work in await self._storage.use(lambda store: store.pending(batches, self._position, room)):
            task = asyncio.create_task(self._answer(work))
            task.add_done_callback(lambda _: self._storage.changed.set())
            self._running[task], self._position = work, work.position

    def _count_slots(self, batch: BatchObject) -> int:
        """Enough lines to fill the running batch and no more, so that other clients wait behind no long queue."""
        frontend = self._by_name[batch.model].frontend
        return int(frontend.ready.chosen["max_running_requests"]) if frontend else 1

    async def _answer(self, work: PendingLine) -> LineResult:
        """If the engine stops, the line runs again once its model has been loaded again."""
        model = self._by_name[work.batch.model]
        while True:
            with closing(CancelScope()) as scope:
                try:
                    await self._models.hold(model, scope)
                except EngineError as error:
                    if error.status_code != 503:
                        return work.line.failure(error)
                else:
                    if result := await answer_line(model.require_frontend(), work.batch.endpoint, work.line):
                        return result
            await asyncio.sleep(RETRY_SECONDS)

    def _is_for_this_server(self, batch: BatchObject) -> bool:
        if batch.model not in self._by_name and batch.id not in self._other_models_batches:
            self._other_models_batches.add(batch.id)
            logger.warning("%s waits for a server of the model %r", batch.id, batch.model)
        return batch.id not in self._other_models_batches

    def _stop(self, is_unwanted: Callable[[PendingLine], bool]) -> None:
        for task, work in list(self._running.items()):
            if is_unwanted(work):
                task.cancel()
                del self._running[task]


async def answer_line(frontend: Frontend, endpoint: str, line: BatchLine) -> LineResult | None:
    """Runs one line, and retries while the queue is full or the request is aborted. None if the engine has stopped."""
    try:
        while (result := await asyncio.create_task(_attempt(frontend, endpoint, line))) is None:
            if frontend.client.stopped.is_set():
                break
            await asyncio.sleep(RETRY_SECONDS)
    except Exception as error:
        if not isinstance(error, RequestError | EngineError):
            logger.exception("Line %d of a batch failed", line.number)
        return line.failure(error)
    return result


async def _attempt(frontend: Frontend, endpoint: str, line: BatchLine) -> LineResult | None:
    """None if the line got a 503 or was aborted. Its images and videos are released when the current task ends."""
    limit = frontend.args.max_queued_requests
    try:
        reply = await handle_off_loop(frontend, line.body, *ENDPOINTS[endpoint], begin_scope())
        if limit is not None and len(reply.group.requests) > limit:
            field, unit = ("input", "inputs") if frontend.ready.pooling else ("n", "completions")
            raise RequestError(field, f"the queue holds {limit} {unit} (--max-queued-requests); ask for fewer")
        with closing(frontend.client.submit(reply.group.id, reply.group.requests)) as job:
            updates = await job.take_async()
    except EngineError as error:
        if error.status_code == 503:
            return None
        raise
    if any(output.finish and output.finish.reason == "abort" for _, output in updates):
        return None
    return await off_loop(lambda: line.success(reply.whole(updates)))
