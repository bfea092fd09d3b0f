"""The path that every request to the model takes: read, check, submit, and answer whole or as server-sent events.

A protocol supplies a function that reads its body, and the `ReplyWriter` that this returns. Work that
grows with the input runs on a worker thread. A streamed token costs one wake-up, one encoding and one write.
"""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import Any, Protocol, TypeVar, runtime_checkable

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from radixlm.cancellation import Budget, CancelScope
from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.engine_client import EngineClient, IndexedOutput, Job
from radixlm.engine.frontend.input_processor import RequestGroup
from radixlm.engine.frontend.inputs import parse
from radixlm.errors import EngineError, RequestError
from radixlm.pools import FEW_THREADS, PoolsBySize
from radixlm.server.auth.peers import check_bootstrap_peers
from radixlm.server.bodies import SMALL_BODY_BYTES, Body
from radixlm.server.serialization import Json, decode_object, describe, encode, encode_in_slices
from radixlm.types import GetStatus, Output, Status

T = TypeVar("T")

# With these fields, even a small body can keep its thread for long: they name files, or stand for much more text.
# A name may be spelled with escapes, which ordinary clients do not write for letters.
SLOW_FIELDS = re.compile(
    rb'"(?:(?:image|video)_(?:url|data)|source|previous_response_id|documents|label_token_ids)"\s*:|\\u00[5-7]'
)
MAX_HELD_FILE_BYTES = 2 << 30  # of all the requests in flight
MAX_UNREAD = 1 << 22  # tokens and logprobs of a stream; one completion never has more
MAX_RENDERED_ON_LOOP = 2048  # logprobs
CHUNK_BYTES = 1 << 20  # a larger reply is rendered and sent in chunks
# A stream whose events repeat all that came before rests after a large one, and the tokens that come meanwhile share
# the next. Its cost then grows with its duration, and not with the square of its length.
LARGE_EVENT_BYTES = 64 << 10
BYTES_PER_SECOND = 32 << 20
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events back
]

# By the bytes of a body. The threads are few, so that a burst of requests cannot starve the event loop of the GIL.
_workers = PoolsBySize("intake", {SMALL_BODY_BYTES: FEW_THREADS, 1 << 20: FEW_THREADS, math.inf: 2})
# These requests mostly wait, for downloads, the processors or the tokenizer, and must not keep others waiting.
_waiting_workers = PoolsBySize("intake-waiting", {SMALL_BODY_BYTES: 32, 4 << 20: 16, math.inf: 4})
_file_budget = Budget(MAX_HELD_FILE_BYTES, "files")


class ReplyWriter(Protocol):
    """A checked call, and how its protocol words the answer."""

    @property
    def group(self) -> RequestGroup: ...

    def whole(self, updates: list[IndexedOutput]) -> Any:
        """The body of a reply that is not streamed, from the one output of each request."""

    def events(self, index: int, output: Output) -> Iterable[Any]:
        """The events that one output adds to a stream."""

    def last_events(self) -> Iterable[Any]:
        """The events that end a stream."""


class Unstreamed:
    """The rest of a `ReplyWriter` that only ever comes whole."""

    def events(self, index: int, output: Output) -> Iterable[Any]:
        return ()

    def last_events(self) -> Iterable[Any]:
        return ()


@runtime_checkable
class NamedEvents(Protocol):
    """A `ReplyWriter` whose events are sent under the name in their `type`, and whose stream needs no `[DONE]`."""

    def failure_events(self, error: Exception) -> Iterable[Any]:
        """The events that end a stream which has failed."""


async def respond(
    request: Request, read: Callable[[Frontend, dict[str, Any]], ReplyWriter], *, generates: bool = True
) -> Response:
    if generates:  # before the body's own faults, such as a chat for a model that has no template
        frontend_of(request).input_processor.require_generation()
    return ModelResponse(frontend_of(request).client, await prepare(request, read))


async def prepare(request: Request, read: Callable[[Frontend, dict[str, Any]], T]) -> T:
    """What `read` makes of the body, on a worker thread. It stops if the client disconnects."""
    frontend = frontend_of(request)
    with closing(Body()) as body:
        await body.receive(request)
        request.state.scope = scope = begin_scope()
        scope.on_close(body.close)
        watcher = asyncio.create_task(_close_on_disconnect(request.receive, scope))
        try:
            return await read_off_loop(frontend, body.take() if body.size <= SMALL_BODY_BYTES else body, read, scope)
        finally:
            watcher.cancel()


def begin_scope() -> CancelScope:
    """For the request that the current task answers."""
    scope = CancelScope(_file_budget)
    scope.last_for(asyncio.current_task())
    return scope


async def read_off_loop(
    frontend: Frontend, body: bytes | Body, read: Callable[[Frontend, dict[str, Any]], T], scope: CancelScope
) -> T:
    """A body is decoded only once it has its thread, since its values can take ten times its bytes."""
    size, load = (body.size, body.take) if isinstance(body, Body) else (len(body), lambda: body)
    may_wait = SLOW_FIELDS.search(load()) if size <= SMALL_BODY_BYTES else frontend.ready.markers
    workers = _waiting_workers if may_wait else _workers
    return await asyncio.wrap_future(workers.submit(size, scope.run, lambda: read(frontend, decode_object(load()))))


async def answer(request: Request, work: Callable[[Frontend, dict[str, Any]], Any]) -> Response:
    """`respond` for a route that does not run the model: `work` returns the reply's body."""
    return await prepare(request, lambda frontend, body: Json(work(frontend, body)))


async def read_fields(request: Request, kind: type[T]) -> T:
    """A body as the struct `kind`. No body stands for the defaults."""
    with closing(Body()) as body:
        await body.receive(request)
        return await off_loop(lambda: parse(decode_object(body.take() or b"{}"), kind), size=body.size)


async def status_of(frontend: Frontend) -> Status:
    """The loop answers between two steps, so an answer proves that it is making progress."""
    timeout = frontend.args.health_check_timeout
    try:
        status: Status = await asyncio.wait_for(asyncio.wrap_future(frontend.client.ask(GetStatus)), timeout)
    except TimeoutError:
        raise EngineError(f"the engine has not answered for {timeout:g} s", 503) from None
    return status


def frontend_of(request: Request) -> Frontend:
    frontend: Frontend | None = request.app.state.frontend
    if frontend is None:
        raise EngineError("the model is still loading", 503)
    return frontend


class ModelResponse(Response):
    """Runs a reply's requests for as long as the client stays connected."""

    def __init__(self, client: EngineClient, reply: ReplyWriter) -> None:
        super().__init__()
        self._client = client
        self._reply = reply
        self._named = reply if isinstance(reply, NamedEvents) else None
        self._is_cumulative: bool = getattr(reply, "is_cumulative", False)
        self._frame = _named_frame if self._named else _frame

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        group = self._reply.group
        check_bootstrap_peers(scope, group.requests)
        with closing(self._client.submit(group.id, group.requests, MAX_UNREAD)) as job:
            watcher = asyncio.create_task(_close_on_disconnect(receive, job))
            try:
                # Nothing is sent before the first output, so a full queue is a 503 even for a stream.
                updates = await job.take_async()
                if group.requests[0].stream_interval:
                    await self._stream(job, updates, send)
                else:
                    await self._send_whole(updates, send)
            finally:
                watcher.cancel()

    async def _send_whole(self, updates: list[IndexedOutput], send: Send) -> None:
        pieces = self._render_whole(updates)
        body = await off_loop(_next_chunk, pieces)  # a reply that fails does so here, before the status is sent
        has_more = len(body) >= CHUNK_BYTES
        headers = [(b"content-type", b"application/json"), *[(b"content-length", b"%d" % len(body))] * (not has_more)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body, "more_body": has_more})
        if has_more:
            await _send_chunks(pieces, send)
            await send({"type": "http.response.body"})

    async def _stream(self, job: Job, updates: list[IndexedOutput], send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            while updates:
                if _is_large(updates):
                    size = await _send_chunks(self._render_large(updates), send)
                elif size := len(body := self._render(updates)):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                if self._is_cumulative and size > LARGE_EVENT_BYTES * len(updates) and not updates[-1][1].finish:
                    await asyncio.sleep(size / BYTES_PER_SECOND)
                updates = await job.take_async()
            ending = self._reply.last_events()
        except (EngineError, RequestError) as error:
            ending = self._named.failure_events(error) if self._named else [{"error": describe(error)}]
        await asyncio.sleep(0)  # streams often end together: let the others send their last tokens first
        done = b"" if self._named else b"data: [DONE]\n\n"
        await send({"type": "http.response.body", "body": b"".join(map(self._frame, ending)) + done})

    def _render(self, updates: list[IndexedOutput]) -> bytes:
        return b"".join([self._frame(event) for update in updates for event in self._reply.events(*update)])

    def _render_large(self, updates: list[IndexedOutput]) -> Iterator[bytes]:
        for event in (event for update in updates for event in self._reply.events(*update)):
            yield from (self._frame(event),) if self._named else chain([b"data: "], encode_in_slices(event), [b"\n\n"])

    def _render_whole(self, updates: list[IndexedOutput]) -> Iterator[bytes]:
        yield from encode_in_slices(self._reply.whole(updates))


async def _send_chunks(pieces: Iterator[bytes], send: Send) -> int:
    """Renders on a worker thread, no faster than the client reads. Returns the number of bytes."""
    size = 0
    while body := await off_loop(_next_chunk, pieces):
        await send({"type": "http.response.body", "body": body, "more_body": True})
        size += len(body)
    return size


def _next_chunk(pieces: Iterator[bytes]) -> bytes:
    """At least `CHUNK_BYTES`, unless the pieces run out."""
    taken, size = [], 0
    while size < CHUNK_BYTES and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        size += len(piece)
    return b"".join(taken)


def _is_large(updates: list[IndexedOutput]) -> bool:
    count = 0
    for _, output in updates:
        for positions in output.prompt_logprobs, output.logprobs:
            if positions:
                count += len(positions) * (1 + len(positions[0].top) + len(positions[0].chosen))
    return count > MAX_RENDERED_ON_LOOP


def _frame(event: Any) -> bytes:
    return b"data: %b\n\n" % encode(event)


def _named_frame(event: Any) -> bytes:
    return b"event: %b\n%b" % (event["type"].encode(), _frame(event))


async def _close_on_disconnect(receive: Receive, work: Job | CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    work.close()


async def off_loop(work: Callable[..., T], *arguments: Any, size: int = 0) -> T:
    """`size` is roughly the bytes of JSON that `work` reads or writes."""
    return await asyncio.wrap_future(_workers.submit(size, work, *arguments))
