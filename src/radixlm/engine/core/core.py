"""The engine's one loop: commands in, steps through the scheduler and the runner, events out.

    host     plan N | launch forward N | wait, commit N-1 | masks, launch sample N | detokenise N-1 | plan N+1 ...
    device   ... forward N-1, sample N-1 ................ | forward N ....................... sample N | forward N+1

The device always has the next forward pass queued, and sampling still comes after the previous step's commit.

A feature either wraps what a step calls (`Pipeline`) or is attached as a `Part`. Neither needs a change here.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

import torch

from radixlm.engine.core.output_processor import Emitter
from radixlm.engine.core.part import Part
from radixlm.engine.core.profiler import Profiler
from radixlm.engine.core.stats import Meter
from radixlm.plan import Plan, Result
from radixlm.sampling import Masks
from radixlm.scheduler import Scheduler, Sequence
from radixlm.types import Abort, Command, Event, Finish, Ready, Shutdown
from radixlm.worker import Launched, Pending, Stepper

logger = logging.getLogger(__name__)


class Planning(Protocol):
    """A scheduler, or what wraps one."""

    def plan(self) -> Plan | None: ...

    def commit(self, plan: Plan, result: Result) -> list[Sequence]: ...

    def settle(self) -> None: ...

    def flush(self) -> None: ...

    def abandon(self) -> list[Sequence]: ...


class Pipeline(NamedTuple):
    """What a step calls."""

    plans: Planning
    steps: Stepper
    mask: Callable[[Launched], Masks | None]
    overlaps: bool  # whether a step is planned before the last is committed


class Loop:
    """Build it on the thread that will call `run`. Only `send`, `wake` and `ready` are for other threads."""

    def __init__(
        self,
        inbox: SimpleQueue[list[Command]],
        scheduler: Scheduler,
        pipeline: Pipeline,
        emitter: Emitter,
        meter: Meter,
        profiler: Profiler,
        ready: Ready,
    ) -> None:
        self.scheduler, self.pipeline, self.emitter, self.ready = scheduler, pipeline, emitter, ready
        self.meter, self.profiler = meter, profiler
        self.parts: list[Part] = []
        self.is_paused = False  # at a client's wish
        self.is_halted = False  # nothing can be computed
        self._inbox = inbox
        self._handlers: dict[type, Callable[[Any], None]] = {Abort: self._abort, Shutdown: self._shut_down}
        self._in_flight: tuple[Plan, Pending] | None = None
        self._is_open = True

    @property
    def is_stepping(self) -> bool:
        return self._in_flight is not None

    def attach(self, part: Part) -> None:
        """Hooks are called in the order of attachment."""
        self.parts.append(part)
        self._handlers.update(part.list_handlers())

    def send(self, commands: list[Command]) -> None:
        self._inbox.put(commands)

    def wake(self) -> None:
        self._inbox.put([])

    @torch.inference_mode()
    def run(self, emit: Callable[[list[Event]], None]) -> None:
        """Serve until `Shutdown`. Raises if the device or another rank is lost."""
        with ExitStack() as closing:
            for part in reversed(self.parts):
                closing.push(lambda _, error, __, part=part: part.close(error))  # type: ignore[misc]
            while self._is_open:
                self._receive()
                try:
                    self._step()
                except Exception as error:
                    self._recover(error)
                self._deliver(emit)

    def cancel(self, rid: str | None, message: str, status_code: int | None = None) -> None:
        """End one request, or all if `rid` is None, wherever it is."""
        finish, sequences = Finish("abort", message=message, status_code=status_code), self.scheduler.sequences
        for part in self.parts:
            part.cancel(rid, finish)
        self._end(list(sequences.values()) if rid is None else [sequences[rid]] if rid in sequences else [], finish)

    def flush(self) -> None:
        """Empty the prefix cache. No sequence may be running."""
        self.pipeline.plans.flush()
        for part in self.parts:
            part.flush()

    def _receive(self) -> None:
        for part in self.parts:
            part.attend()
        can_plan = self.scheduler.has_work and not (self.is_paused or self.is_halted)
        if not (can_plan or self._in_flight or self.emitter.events):
            self._obey(self._inbox.get())  # idle
            self.meter.restart()
        for _ in range(self._inbox.qsize()):
            self._obey(self._inbox.get())

    def _obey(self, commands: list[Command]) -> None:
        for command in commands:
            self._handlers[type(command)](command)
        if not self._is_open:
            self.cancel(None, "the engine is shutting down", 503)

    def _step(self) -> None:
        (plans, steps, mask, overlaps), profiler = self.pipeline, self.profiler
        profiler.mark("plan")
        plan = None if self.is_paused or self.is_halted else plans.plan()
        profiler.begin_step(plan)
        launched = plan and steps.forward(plan)
        profiler.mark("commit")
        advanced = self._commit()
        try:
            profiler.mark("sample")
            if plan and launched:
                self._in_flight = plan, steps.sample(launched, mask(launched))
        finally:
            profiler.mark("detokenise")
            self.emitter.report(advanced)
        if not overlaps:
            self.emitter.report(self._commit())
        profiler.end_step()

    def _commit(self) -> list[Sequence]:
        if self._in_flight is None:
            return []
        (plan, pending), self._in_flight = self._in_flight, None
        advanced = self.pipeline.plans.commit(plan, pending.wait())
        self.meter.count_step(len(advanced))
        return advanced

    def _deliver(self, emit: Callable[[list[Event]], None]) -> None:
        for part in self.parts:
            part.check()
        if events := self.emitter.take_events():
            emit(events)
            self.pipeline.plans.settle()
            for part in self.parts:
                part.release(events)

    def _recover(self, error: Exception) -> None:
        """End the requests of a failed step. The waiting ones and the cache were not part of it."""
        for part in self.parts:
            part.recover(error)
        logger.error("A step failed", exc_info=error)
        self._in_flight = None
        if not (running := self.pipeline.plans.abandon()):
            raise error
        message = f"the step failed with {type(error).__name__}; see the server's log"
        self._end(running, Finish("abort", message=message, status_code=500))

    def _end(self, sequences: list[Sequence], finish: Finish) -> None:
        for seq in sequences:
            self.scheduler.finish(seq, finish)
        self.emitter.report(sequences)

    def _abort(self, command: Abort) -> None:
        self.cancel(command.rid, "the request was aborted")

    def _shut_down(self, _: Shutdown) -> None:
        self._is_open = False
