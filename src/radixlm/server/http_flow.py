"""The path of an HTTP request: receive the body, decode it into its struct, run it, and send the reply or the stream.

A route supplies its body's struct and a handler. For a route that runs the model, the handler is a `ReplyWriter`. Work
that grows with the input runs on a worker thread. A streamed token costs one wake-up, one encoding and one write.
"""

import asyncio
import math
import re
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, ClassVar, TypeVar

from fastapi import APIRouter
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from radixlm.cancellation import Budget, CancelScope
from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.engine_client import IndexedOutput, Job
from radixlm.engine.frontend.input_processor import RequestGroup
from radixlm.engine.frontend.validation import Label, parse
from radixlm.errors import EngineError, RequestError, UnknownModel
from radixlm.pools import FEW_THREADS, PoolsBySize
from radixlm.server.access_log import DIRECT_SEND, ERROR
from radixlm.server.auth.peers import check_bootstrap_peers
from radixlm.server.bodies import SMALL_BODY_BYTES, Body
from radixlm.server.framing import SSE, Framing
from radixlm.server.serialization import Json, decode_object, describe, encode_in_slices
from radixlm.server.served_models import ServedModel, models_of
from radixlm.types import GetStatus, Output, Status

T = TypeVar("T")
Handler = Callable[[Frontend, Any], T]  # takes the decoded body, on a worker thread

# With these fields even a small body can hold its thread for long: they name files, or expand to much more text.
# A name may be spelled with escapes, which ordinary clients do not write for letters.
SLOW_FIELDS = re.compile(
    rb'"(?:(?:image|video)_(?:url|data)|images|source|previous_response_id|documents|label_token_ids)"\s*:|\\u00[5-7]'
    rb'|"item_reference"'
)
MAX_HELD_FILE_BYTES = 2 << 30  # of all the requests in flight
MAX_UNREAD = 1 << 22  # tokens and logprobs of a stream; one completion never has more
MAX_RENDERED_ON_LOOP = 2048  # logprobs
CHUNK_BYTES = 1 << 20  # a larger reply is rendered and sent in chunks
# A cumulative stream pauses after a large event, and the tokens that arrive meanwhile go into one event. Its cost then
# grows with its duration, and not with the square of its length.
LARGE_EVENT_BYTES = 64 << 10
BYTES_PER_SECOND = 32 << 20
PING_SECONDS = 5.0  # a stream that has been silent this long gets a keep-alive
HEADER_SECONDS = 0.25  # a stream's status waits this long for the first output, which may turn out to be a refusal
STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events back
]

# By the bytes of a body. The threads are few, so that a burst of requests cannot starve the event loop of the GIL.
_workers = PoolsBySize("input", {SMALL_BODY_BYTES: FEW_THREADS, 1 << 20: FEW_THREADS, math.inf: 2})
# These requests mostly wait, for downloads, the processors or the tokenizer, and must not keep others waiting.
_waiting_workers = PoolsBySize("input-waiting", {SMALL_BODY_BYTES: 32, 4 << 20: 16, math.inf: 4})
_file_budget = Budget(MAX_HELD_FILE_BYTES, "files")

BODY_TYPES: dict[Callable[..., Any], tuple[type[Struct], ...]] = {}  # of each endpoint, for /openapi.json


class _NamesModel(Struct):
    model: Label | None = None


class ReplyWriter(ABC):
    """Builds the requests of one body in `__init__`, and writes their outputs in the route's protocol."""

    generates: ClassVar[bool] = True  # it needs a model that generates, and not one that pools
    framing: ClassVar[Framing] = SSE
    is_cumulative = False  # each event repeats all earlier output
    group: RequestGroup

    @abstractmethod
    def whole(self, outputs: list[IndexedOutput]) -> Any:
        """The body of a reply that is not streamed, from the one output of each request."""

    def events(self, index: int, output: Output) -> Iterable[Any]:
        """The events that one output adds to a stream."""
        return ()

    def ping_events(self) -> Iterable[Any]:
        """The protocol's keep-alive, if it has one."""
        return ()

    def last_events(self) -> Iterable[Any]:
        return ()

    def failure_events(self, error: Exception) -> Iterable[Any]:
        return [{"error": describe(error)}]


def takes(*body_types: type[Struct]) -> Callable[[Any], Any]:
    """Declares the body of an endpoint, which has the fields of all these structs."""

    def declare(endpoint: Any) -> Any:
        BODY_TYPES[endpoint] = body_types
        return endpoint

    return declare


def add_json_route(
    routes: APIRouter,
    paths: Sequence[str],
    body_type: type[Struct],
    handler: Handler[Any],
    methods: Sequence[str] = ("POST",),
) -> None:
    """`handler` returns a `ReplyWriter`, a `Response`, or the JSON value to reply with."""

    def handle(frontend: Frontend, body: Struct) -> Response:
        result = handler(frontend, body)
        if isinstance(result, ReplyWriter):
            return ModelResponse(frontend, result)
        return result if isinstance(result, Response) else Json(result)

    @takes(body_type)
    async def endpoint(request: Request) -> Response:
        return await handle_body(request, body_type, handle, generates=getattr(handler, "generates", False))

    for path in paths:
        routes.add_api_route(path, endpoint, methods=list(methods), name=routes.prefix + path)


async def handle_body(request: Request, body_type: type[Struct], handler: Handler[T], *, generates: bool = False) -> T:
    """Receives the body, and runs `handler` on it with the model that it names."""
    async with receiving(request) as (body, scope):
        name = None
        if not models_of(request).only:
            name = await off_loop(lambda: read_model_name(body.read()), size=body.size)
        frontend = (await hold_model(request, name, scope)).require_frontend()
        return await handle_received(frontend, body, body_type, handler, scope, generates=generates)


@asynccontextmanager
async def receiving(request: Request, limit: int | None = None) -> AsyncIterator[tuple[Body, CancelScope]]:
    """Gives the whole body, and the request's scope. Within the block, a disconnect closes the scope."""
    with closing(Body()) as body:
        models_of(request).check_open()
        await body.receive(request, limit)
        request.state.scope = scope = begin_scope()
        scope.on_close(body.close)
        watcher = asyncio.create_task(close_on_disconnect(request.receive, scope))
        try:
            yield body, scope
        finally:
            watcher.cancel()


async def handle_received(
    frontend: Frontend, body: Body, body_type: type[Struct], handler: Handler[T], scope: CancelScope, *, generates: bool
) -> T:
    if generates:  # before the body's own faults, such as a missing chat template
        frontend.input_processor.require_generation()
    content = body.take() if body.size <= SMALL_BODY_BYTES else body
    return await handle_off_loop(frontend, content, body_type, handler, scope)


def read_model_name(body: bytes) -> str | None:
    return parse(decode_object(body or b"{}"), _NamesModel).model


def find_model(request: Request, name: str | None = None) -> ServedModel:
    """The model of this name, or else of `?model=`, whether or not it is loaded."""
    models = models_of(request)
    model = models.only or models.find(name or request.query_params.get("model"))
    if not (models.only or name) and (asked := request.query_params["model"]) != model.name:
        raise UnknownModel(f"?model= takes a name from /v1/models, without an adapter or a tag; not {asked[:100]!r}")
    return model


async def hold_model(
    request: Request, name: str | None = None, scope: CancelScope | None = None, *, pins: bool = False
) -> ServedModel:
    """Finds the model and loads it. It stays loaded until the scope closes or the request ends."""
    model = find_model(request, name)
    model.is_pinned |= pins  # first, so that it is not chosen for unloading meanwhile
    await models_of(request).hold(model, scope or begin_scope())
    model.is_pinned |= pins  # again, in case /unload_model came while it waited
    request.state.model = model
    return model


async def load_frontend(request: Request) -> Frontend:
    """For a route without a body."""
    return (await hold_model(request)).require_frontend()


def begin_scope() -> CancelScope:
    """A scope that is cancelled, and gives back its files' bytes, when the current task ends."""
    scope = CancelScope(_file_budget)
    scope.last_for(asyncio.current_task())
    return scope


async def handle_off_loop(
    frontend: Frontend, body: bytes | Body, body_type: type[Struct], handler: Handler[T], scope: CancelScope
) -> T:
    """A body is decoded only once it has its thread, since its values can take ten times its bytes."""
    size, load = (body.size, body.take) if isinstance(body, Body) else (len(body), lambda: body)
    may_wait = SLOW_FIELDS.search(load()) if size <= SMALL_BODY_BYTES else frontend.ready.markers
    workers = _waiting_workers if may_wait else _workers

    def handle() -> T:
        return handler(frontend, parse(decode_object(load() or b"{}"), body_type))

    return await asyncio.wrap_future(workers.submit(size, scope.run, handle))


async def read_fields(request: Request, kind: type[T]) -> T:
    """Receives and decodes the body. An empty one stands for the defaults."""
    with closing(Body()) as body:
        await body.receive(request)
        return await off_loop(lambda: parse(decode_object(body.take() or b"{}"), kind), size=body.size)


async def status_of(frontend: Frontend) -> Status:
    """The engine core answers between two steps, so an answer proves that it is making progress."""
    timeout = frontend.args.health_check_timeout
    try:
        status: Status = await asyncio.wait_for(asyncio.wrap_future(frontend.client.ask(GetStatus)), timeout)
    except TimeoutError:
        raise EngineError(f"the engine has not answered for {timeout:g} s", 503) from None
    return status


def frontend_of(request: Request) -> Frontend:
    """That of the model which the request holds."""
    model: ServedModel = request.state.model
    return model.require_frontend()


def prompt_usage(group: RequestGroup) -> dict[str, int]:
    """OpenAI's `usage` for a call that generates nothing."""
    return {"prompt_tokens": group.num_prompt_tokens, "completion_tokens": 0, "total_tokens": group.num_prompt_tokens}


class ModelResponse(Response):
    """Submits a writer's requests and sends the reply. The requests are aborted if the client disconnects."""

    def __init__(self, frontend: Frontend, writer: ReplyWriter) -> None:
        super().__init__()
        self._frontend = frontend
        self._writer = writer
        self._sent_at = time.monotonic()  # when the stream last sent anything; infinite while it is sending
        self._framing, self._frame = writer.framing, writer.framing.frame

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        group = self._writer.group
        check_bootstrap_peers(scope, group.requests)
        with closing(self._frontend.client.submit(group.id, group.requests, MAX_UNREAD)) as job:
            watcher = asyncio.create_task(close_on_disconnect(receive, job))
            try:
                if group.requests[0].stream_interval:
                    # In a task of its own, or every token would resume each middleware's coroutine on the way here.
                    await asyncio.create_task(self._stream(job, scope, send))
                else:
                    await self._send_whole(await job.take_async(), send)
            finally:
                watcher.cancel()

    async def _send_whole(self, outputs: list[IndexedOutput], send: Send) -> None:
        pieces = self._render_whole(outputs)
        body = await off_loop(_next_chunk, pieces)  # a reply that fails does so here, before the status is sent
        has_more = len(body) >= CHUNK_BYTES
        headers = [(b"content-type", b"application/json"), *[(b"content-length", b"%d" % len(body))] * (not has_more)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body, "more_body": has_more})
        if has_more:
            await _send_chunks(pieces, send)
            await send({"type": "http.response.body"})

    async def _stream(self, job: Job, scope: Scope, send: Send) -> None:
        outputs = await self._wait_for_refusal(job)
        headers = [(b"content-type", self._framing.content_type), *STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        send_body, writer = scope.get(DIRECT_SEND, send), self._writer
        if not outputs:
            await self._ping(send)
        has_logprobs = any(request.logprobs for request in writer.group.requests)
        pinger = asyncio.create_task(self._keep_alive(send))
        try:
            while outputs := outputs or await job.take_async():
                if has_logprobs and _is_large(outputs):
                    self._sent_at = math.inf  # no ping may come between the chunks of an event
                    size = await _send_chunks(self._render_large(outputs), send)
                    self._sent_at = time.monotonic()
                elif size := len(body := self._render(outputs)):
                    await self._send_events(body, send_body)
                if writer.is_cumulative and size > LARGE_EVENT_BYTES * len(outputs) and not outputs[-1][1].finish:
                    await asyncio.sleep(size / BYTES_PER_SECOND)
                outputs = []
            ending = writer.last_events()
        except (EngineError, RequestError) as error:
            scope[ERROR], ending = error, writer.failure_events(error)
        finally:
            pinger.cancel()
        await asyncio.sleep(0)  # streams often end together: let the others send their last tokens first
        await send({"type": "http.response.body", "body": b"".join(map(self._frame, ending)) + self._framing.end})

    async def _wait_for_refusal(self, job: Job) -> list[IndexedOutput]:
        """The first outputs, if they come soon. A refusal by the engine core is raised while it can be a status."""
        first, has_queue_limit = self._writer.group.requests[0], self._frontend.args.max_queued_requests is not None
        may_be_refused = has_queue_limit or first.grammar or first.media or first.bootstrap or first.sampling.processors
        with suppress(TimeoutError):
            async with asyncio.timeout(PING_SECONDS if may_be_refused else HEADER_SECONDS):
                return await job.take_async()
        return []

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(PING_SECONDS - max(time.monotonic() - self._sent_at, 0))
            if time.monotonic() - self._sent_at >= PING_SECONDS:
                await self._ping(send)

    async def _ping(self, send: Send) -> None:
        await self._send_events(b"".join(map(self._frame, self._writer.ping_events())) or self._framing.ping, send)

    async def _send_events(self, body: bytes, send: Send) -> None:
        self._sent_at = math.inf
        await send({"type": "http.response.body", "body": body, "more_body": True})
        self._sent_at = time.monotonic()

    def _render(self, outputs: list[IndexedOutput]) -> bytes:
        return b"".join([self._frame(event) for each in outputs for event in self._writer.events(*each)])

    def _render_large(self, outputs: list[IndexedOutput]) -> Iterator[bytes]:
        for event in (event for each in outputs for event in self._writer.events(*each)):
            yield from self._framing.frame_in_slices(event)

    def _render_whole(self, outputs: list[IndexedOutput]) -> Iterator[bytes]:
        yield from encode_in_slices(self._writer.whole(outputs))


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


def _is_large(outputs: list[IndexedOutput]) -> bool:
    count = 0
    for _, output in outputs:
        for positions in output.prompt_logprobs, output.logprobs:
            if positions:
                count += len(positions) * (1 + len(positions[0].top) + len(positions[0].chosen))
    return count > MAX_RENDERED_ON_LOOP


async def close_on_disconnect(receive: Receive, work: Job | CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    work.close()


async def off_loop(work: Callable[..., T], *arguments: Any, size: int = 0) -> T:
    """`size` is roughly the bytes of JSON that `work` reads or writes."""
    return await asyncio.wrap_future(_workers.submit(size, work, *arguments))
