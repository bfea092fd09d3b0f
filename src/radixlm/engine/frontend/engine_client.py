"""Sends requests and commands to the engine core, and dispatches each output to the caller that waits for it.

A caller may wait on a thread or in an event loop. A request is registered from the moment it is sent until its last
output arrives or the engine stops, so every waiter is answered exactly once.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Literal, Protocol

from msgspec.structs import replace

from radixlm.errors import EngineError, RequestError
from radixlm.types import Abort, Command, Event, Finish, Logprob, Output, Pause, Request, Resume

logger = logging.getLogger(__name__)

MAX_UNMERGED = 8  # outputs of one request that queue up as they are

IndexedOutput = tuple[int, Output]  # the index of a request within its job, and what it produced


class Observer(Protocol):
    """Sees every request and event, for metrics or traces. It is called under the client's lock."""

    def submitted(self, requests: Sequence[Request]) -> None: ...

    def received(self, events: list[Event]) -> None: ...


class Sink(Protocol):
    """Receives a transport's events: the `EngineClient`, or the dispatcher that merges several replicas."""

    def dispatch(self, events: list[Event]) -> None: ...

    def stop(self, reason: str) -> None: ...


class Job:
    """The requests of one call, in flight. It has one consumer, who calls `close` when done with it."""

    def __init__(self, client: EngineClient, name: str, requests: Sequence[Request], max_unread: float) -> None:
        self.name = name
        self._client = client
        self._requests = requests
        self._streaming = any(request.stream_interval for request in requests)
        self._max_unread = max_unread
        # The client's lock guards the rest.
        self._num_unfinished = len(requests)
        self._started: set[int] = set()
        # A request's first output is never merged, since benchmarks time it. Later ones that queue up are.
        self._firsts: list[IndexedOutput] = []
        self._later: dict[int, list[Output]] = {}
        self._num_unread = 0  # tokens and logprobs that queue behind other outputs
        self._error: EngineError | RequestError | None = None
        self._waiter: threading.Event | asyncio.Future[None] | None = None

    def take(self) -> list[IndexedOutput]:
        """Blocks until there is any output if streaming, or else all of them. Empty once all have been taken."""
        event = threading.Event()
        if self._must_wait(event):
            event.wait()
        return self._drain()

    async def take_async(self) -> list[IndexedOutput]:
        future = asyncio.get_running_loop().create_future()
        if self._must_wait(future):
            await future
        return self._drain()

    def close(self) -> None:
        """Abort the requests that are still running. Each then ends with an output that says so."""
        with self._client._lock:
            if self._num_unfinished:
                self._client._send([Abort(rid) for rid in self._list_unfinished()])

    def _list_unfinished(self) -> list[str]:
        routes = self._client._in_flight
        return [request.rid for request in self._requests if routes.get(request.rid, (None,))[0] is self]

    def _add(self, index: int, output: Output) -> None:
        if self._num_unread > self._max_unread:
            return
        if index not in self._started:
            self._started.add(index)
            self._firsts.append((index, output))
        elif index not in self._later:
            self._later[index] = [output]
        else:
            self._queue_up(index, output)

    def _queue_up(self, index: int, output: Output) -> None:
        """For a slow consumer. Outputs of similar size are merged, so few are kept and each token is seldom copied."""
        outputs, query = self._later[index], self._requests[index].logprobs
        outputs.append(output)
        while len(outputs) > MAX_UNMERGED and len(outputs[-2].token_ids) < 2 * len(outputs[-1].token_ids):
            outputs[-2:] = [_merged(outputs[-2:])]
        self._num_unread += len(output.token_ids) * (1 + query.num_top + len(query.token_ids) if query else 1)
        if self._num_unread > self._max_unread:
            self._firsts, self._later = [], {}
            problem = f"over {self._max_unread} tokens and logprobs were left unread; read sooner, or do not stream"
            self._error = RequestError("stream", problem)
            self.close()

    def _is_ready(self) -> bool:
        has_outputs = bool(self._later or self._firsts)
        return (self._streaming and has_outputs) or not self._num_unfinished or self._error is not None

    def _must_wait(self, waiter: threading.Event | asyncio.Future[None]) -> bool:
        with self._client._lock:
            if self._is_ready():
                return False
            self._waiter = waiter
            return True

    def _drain(self) -> list[IndexedOutput]:
        with self._client._lock:
            firsts, later, self._firsts, self._later = self._firsts, self._later, [], {}
            if self._error is not None and not ((firsts or later) and self._streaming):
                raise self._error
            self._num_unread = 0
        for index, outputs in later.items():
            firsts.append((index, outputs[0] if len(outputs) == 1 else _merged(outputs)))
        return firsts


class EngineClient:
    """Safe to call from any thread."""

    def __init__(
        self, send: Callable[[list[Command]], None], tracer: Observer | None = None, *, log_requests: bool = False
    ) -> None:
        self.stopped = threading.Event()
        self.stop_reason = ""
        self.is_paused = False
        self.observer: Observer | None = None
        self._send, self._tracer = send, tracer
        self._log_requests = log_requests
        self._lock = threading.RLock()  # re-entrant, as the garbage collector may close a job at any point
        self._in_flight: dict[str, tuple[Job, int]] = {}
        self._jobs: dict[str, set[Job]] = {}  # with requests in flight, by name
        self._pending_answers: dict[int, Future[Any]] = {}
        self._tickets = itertools.count()

    @property
    def is_idle(self) -> bool:
        return not self._in_flight

    def observe(self, observer: Observer | None) -> None:
        with self._lock:
            self.observer = observer

    def submit(self, name: str, requests: Sequence[Request], max_unread: float = math.inf) -> Job:
        """A stream fails, and its requests end, once its consumer is `max_unread` tokens and logprobs behind."""
        if len(requests) > 1:  # the scheduler shares its slots fairly among calls
            requests = [replace(request, call=requests[0].rid, index=index) for index, request in enumerate(requests)]
        job = Job(self, name, requests, max_unread)
        routes = {request.rid: (job, index) for index, request in enumerate(requests)}
        with self._lock:
            self._check_running()
            if len(routes) < len(requests) or not self._in_flight.keys().isdisjoint(routes):
                raise RequestError("rid", "another request that has not finished has the same id")
            self._in_flight |= routes
            self._jobs.setdefault(name, set()).add(job)
            for observer in filter(None, (self.observer, self._tracer)):
                observer.submitted(requests)
            self._send(list(requests))
        if self._log_requests:
            for request in requests:
                summary = request.rid, len(request.prompt), request.sampling, request.stopping
                logger.info("Request %r arrived: %d prompt tokens, %r, %r", *summary)
        return job

    def abort(self, name: str | None) -> None:
        """End the request or the job of this name, or every request if it is None."""
        with self._lock:
            if name is None:
                self._send([Abort(None)])
                return
            rids = [rid for job in self._jobs.get(name, ()) for rid in job._list_unfinished() if rid != name]
            self._send([Abort(rid) for rid in (name, *rids) if rid in self._in_flight])

    def pause(self, mode: Literal["abort", "retract", "in_place"]) -> None:
        """Hold every request until `resume`. The mode says what becomes of those that are already there."""
        with self._lock:
            self.is_paused = True
            self._send([Abort(None), Pause("in_place")] if mode == "abort" else [Pause(mode)])

    def resume(self) -> None:
        with self._lock:
            self.is_paused = False
            self._send([Resume()])

    def ask(self, question: Callable[[int], Command]) -> Future[Any]:
        """Sends the command that `question` builds from a ticket, and returns the future of the core's answer."""
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()  # so that a caller who gives up cannot cancel it
        with self._lock:
            self._check_running()
            ticket = next(self._tickets)
            self._pending_answers[ticket] = answer
            self._send([question(ticket)])
        return answer

    def dispatch(self, events: list[Event]) -> None:
        """Deliver one step's events."""
        with self._lock:
            for observer in filter(None, (self.observer, self._tracer)):
                observer.received(events)
            jobs = []
            for event in events:
                if not isinstance(event, Output):
                    if answer := self._pending_answers.pop(event.ticket, None):
                        answer.set_result(event)
                elif route := self._in_flight.get(event.rid):
                    self._deliver(*route, event)
                    jobs.append(route[0])
            _wake(jobs)

    def stop(self, reason: str) -> None:
        """Fails every waiting caller and every later one. Only the first reason is kept."""
        with self._lock:
            if self.stopped.is_set():
                return
            self.stop_reason = reason
            self.stopped.set()
            jobs = [job for job, _ in self._in_flight.values()]
            for job in jobs:
                job._error = EngineError(reason, 503)
            for answer in self._pending_answers.values():
                answer.set_exception(EngineError(reason, 503))
            self._in_flight.clear()
            self._jobs.clear()
            self._pending_answers.clear()
            _wake(jobs)

    def _check_running(self) -> None:
        if self.stopped.is_set():
            raise EngineError(self.stop_reason, 503)

    def _deliver(self, job: Job, index: int, output: Output) -> None:
        if finish := output.finish:
            del self._in_flight[output.rid]
            job._num_unfinished -= 1
            if not job._num_unfinished:
                self._jobs[job.name].remove(job)
                if not self._jobs[job.name]:
                    del self._jobs[job.name]
            if self._log_requests:
                logger.info("Request %r ended: %r", output.rid, finish)
            if finish.status_code is not None:
                job._error = job._error or _as_error(finish, finish.status_code)
                return
        job._add(index, output)


def _as_error(finish: Finish, status_code: int) -> EngineError | RequestError:
    return RequestError(finish.field, finish.message) if finish.field else EngineError(finish.message, status_code)


def _wake(jobs: list[Job]) -> None:
    """Wake the consumers whose jobs are ready, with one hop into each event loop."""
    futures: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for job in jobs:
        if (waiter := job._waiter) is not None and job._is_ready():
            job._waiter = None
            if isinstance(waiter, threading.Event):
                waiter.set()
            else:
                futures[waiter.get_loop()].append(waiter)
    for loop, waiting in futures.items():
        with suppress(RuntimeError):  # the event loop has closed, and its tasks with it
            loop.call_soon_threadsafe(_resolve, waiting)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.cancelled():
            future.set_result(None)


def _merged(outputs: list[Output]) -> Output:
    """Merges consecutive outputs of one request. None of them may be its first."""
    token_ids, text, logprobs = list[int](), "", list[Logprob]()
    for output in outputs:
        token_ids += output.token_ids
        text += output.text
        logprobs += output.logprobs or ()
    return replace(outputs[-1], token_ids=token_ids, text=text, logprobs=logprobs or None)
