"""Carries each event from the loop to whoever waits for it, on a thread or in an event loop.

A request has a route from the moment it is sent until its last output arrives or the engine stops, so every waiter
is answered exactly once.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Literal, Protocol

from msgspec.structs import replace

from radixlm.errors import EngineError, RequestError
from radixlm.types import Abort, Command, Event, Finish, Output, Pause, Request, Resume

logger = logging.getLogger(__name__)

Update = tuple[int, Output]  # the index of a request within its job, and what it produced


class Observer(Protocol):
    """Sees all that passes, under the router's lock."""

    def submitted(self, requests: Sequence[Request]) -> None: ...

    def received(self, events: list[Event]) -> None: ...


class Sink(Protocol):
    """Where a transport delivers: a `Router`, or what stands between several loops and one."""

    def dispatch(self, events: list[Event]) -> None: ...

    def stop(self, reason: str) -> None: ...


class Job:
    """The requests of one call, in flight. It has one consumer, who calls `close` when done with it."""

    def __init__(self, router: Router, name: str, requests: Sequence[Request]) -> None:
        self.name = name
        self._router = router
        self._requests = requests
        self._streaming = any(request.stream_interval for request in requests)
        self._started: set[int] = set()
        # The router's lock guards the rest.
        self._num_unfinished = len(requests)
        self._updates: list[Update] = []
        self._error: EngineError | RequestError | None = None
        self._waiter: threading.Event | asyncio.Future[None] | None = None

    def take(self) -> list[Update]:
        """Block until there is news: any output if streaming, else all of them. Empty once all was taken."""
        event = threading.Event()
        if self._must_wait(event):
            event.wait()
        return self._drain()

    async def take_async(self) -> list[Update]:
        future = asyncio.get_running_loop().create_future()
        if self._must_wait(future):
            await future
        return self._drain()

    def close(self) -> None:
        """Abort the requests that are still running. Each then ends with an output that says so."""
        with self._router._lock:
            if self._num_unfinished:
                routes = self._router._routes
                mine = [request.rid for request in self._requests if routes.get(request.rid, (None,))[0] is self]
                self._router._send([Abort(rid) for rid in mine])

    def _has_news(self) -> bool:
        return (self._streaming and bool(self._updates)) or not self._num_unfinished or self._error is not None

    def _must_wait(self, waiter: threading.Event | asyncio.Future[None]) -> bool:
        with self._router._lock:
            if self._has_news():
                return False
            self._waiter = waiter
            return True

    def _drain(self) -> list[Update]:
        with self._router._lock:
            updates, self._updates = self._updates, []
            if self._error is not None and not (updates and self._streaming):
                raise self._error
        if len(updates) == 1:
            self._started.add(updates[0][0])
            return updates
        # A request's first output stays apart, since benchmarks time it. Later ones that queued up become one.
        firsts: list[Update] = []
        later: dict[int, list[Output]] = defaultdict(list)
        for index, output in updates:
            if index in self._started:
                later[index].append(output)
            else:
                self._started.add(index)
                firsts.append((index, output))
        return firsts + [(index, _merged(outputs)) for index, outputs in later.items()]


class Router:
    """Safe to call from any thread."""

    def __init__(self, send: Callable[[list[Command]], None], *, log_requests: bool = False) -> None:
        self.stopped = threading.Event()
        self.stop_reason = ""
        self.is_paused = False
        self.observer: Observer | None = None
        self._send = send
        self._log_requests = log_requests
        self._lock = threading.RLock()  # re-entrant, as the garbage collector may close a job at any point
        self._routes: dict[str, tuple[Job, int]] = {}
        self._questions: dict[int, Future[Any]] = {}
        self._tickets = itertools.count()

    @property
    def is_idle(self) -> bool:
        return not self._routes

    def observe(self, observer: Observer | None) -> None:
        with self._lock:
            self.observer = observer

    def submit(self, name: str, requests: Sequence[Request]) -> Job:
        job = Job(self, name, requests)
        routes = {request.rid: (job, index) for index, request in enumerate(requests)}
        with self._lock:
            self._check_running()
            if len(routes) < len(requests) or not self._routes.keys().isdisjoint(routes):
                raise RequestError("rid", "another request that has not finished has the same id")
            self._routes |= routes
            if self.observer:
                self.observer.submitted(requests)
            self._send(list(requests))
        if self._log_requests:
            for request in requests:
                summary = request.rid, len(request.prompt), request.sampling, request.stopping
                logger.info("Request %r arrived: %d prompt tokens, %r, %r", *summary)
        return job

    def abort(self, name: str | None) -> None:
        """End the request or the job of this name, or every request if it is None."""
        with self._lock:
            rids = [rid for rid, (job, _) in list(self._routes.items()) if name in (rid, job.name)]
            self._send([Abort(None)] if name is None else [Abort(rid) for rid in rids])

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
        """The loop's answer, such as `Flushed` or `Status`. `question` is given a ticket."""
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()  # so that an asker who gives up cannot cancel it
        with self._lock:
            self._check_running()
            ticket = next(self._tickets)
            self._questions[ticket] = answer
            self._send([question(ticket)])
        return answer

    def dispatch(self, events: list[Event]) -> None:
        """Deliver one step's events."""
        with self._lock:
            if self.observer:
                self.observer.received(events)
            jobs = []
            for event in events:
                if not isinstance(event, Output):
                    if answer := self._questions.pop(event.ticket, None):
                        answer.set_result(event)
                elif route := self._routes.get(event.rid):
                    self._deliver(*route, event)
                    jobs.append(route[0])
            _wake(jobs)

    def stop(self, reason: str) -> None:
        """Fail all who wait, and all who come later. The first reason stands."""
        with self._lock:
            if self.stopped.is_set():
                return
            self.stop_reason = reason
            self.stopped.set()
            jobs = [job for job, _ in self._routes.values()]
            for job in jobs:
                job._error = EngineError(reason, 503)
            for answer in self._questions.values():
                answer.set_exception(EngineError(reason, 503))
            self._routes.clear()
            self._questions.clear()
            _wake(jobs)

    def _check_running(self) -> None:
        if self.stopped.is_set():
            raise EngineError(self.stop_reason, 503)

    def _deliver(self, job: Job, index: int, output: Output) -> None:
        if finish := output.finish:
            del self._routes[output.rid]
            job._num_unfinished -= 1
            if self._log_requests:
                logger.info("Request %r ended: %r", output.rid, finish)
            if finish.status_code is not None:
                job._error = job._error or _as_error(finish, finish.status_code)
                return
        job._updates.append((index, output))


def _as_error(finish: Finish, status_code: int) -> EngineError | RequestError:
    return RequestError(finish.field, finish.message) if finish.field else EngineError(finish.message, status_code)


def _wake(jobs: list[Job]) -> None:
    """Wake the consumers that have news, with one hop into each event loop."""
    futures: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for job in jobs:
        if (waiter := job._waiter) is not None and job._has_news():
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
    """Consecutive outputs of one request, none of them its first, as one."""
    if len(outputs) == 1:
        return outputs[0]
    return replace(
        outputs[-1],
        token_ids=[token for output in outputs for token in output.token_ids],
        text="".join(output.text for output in outputs),
        logprobs=[entry for output in outputs for entry in output.logprobs or ()] or None,
    )
