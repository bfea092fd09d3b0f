"""The engine core: it reads commands, runs steps through the scheduler and the worker, and emits events.

    host     plan N | launch forward N | wait, commit N-1 | masks, launch sample N | detokenise N-1 | plan N+1 ...
    device   ... forward N-1, sample N-1 ................ | forward N ....................... sample N | forward N+1

The device always has the next forward pass queued, and sampling still comes after the previous step's commit.

With several pipeline stages, the step that is sampled is the one that leaves the last stage, and not the one that has
just been planned.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

import torch
from msgspec.structs import replace

from radixlm import types
from radixlm.engine.core.admin_commands import AdminCommands
from radixlm.engine.core.grammar_masks import compute_step_masks
from radixlm.engine.core.media_preprocessor import MediaPreprocessor
from radixlm.engine.core.output_processor import OutputProcessor
from radixlm.engine.core.pending_requests import PendingRequests
from radixlm.engine.core.profiler import Profiler
from radixlm.engine.core.stats import EngineStats
from radixlm.engine.core.tree_report import describe_tree
from radixlm.engine.ranks.broadcast import RankBroadcaster
from radixlm.plan import Plan
from radixlm.scheduler import Scheduler, Sequence
from radixlm.worker.step import PendingStep
from radixlm.worker.worker import Worker

logger = logging.getLogger(__name__)
STALLED_SECONDS = 0.1  # between two attempts to plan, while the only requests wait for a connector that is silent


@dataclass
class EngineCore:
    """Only `send` and `ready` are for other threads."""

    inbox: SimpleQueue[list[types.Command]]  # an empty list only wakes the core
    ready: types.EngineInfo
    scheduler: Scheduler
    worker: Worker
    ranks: RankBroadcaster | None  # the workers of the other ranks
    pending: PendingRequests
    preprocessor: MediaPreprocessor | None
    outputs: OutputProcessor
    admin: AdminCommands
    stats: EngineStats
    profiler: Profiler
    overlaps: bool  # whether a step is planned before the last is committed
    _in_flight: tuple[Plan, PendingStep] | None = field(default=None, init=False)
    _is_open: bool = field(default=True, init=False)

    def send(self, commands: list[types.Command]) -> None:
        self.inbox.put(commands)

    @torch.inference_mode()
    def run(self, emit: Callable[[list[types.Event]], None]) -> None:
        """Serve until `Shutdown`. Raises if the device or another rank is lost."""
        with ExitStack() as closing:
            closing.callback(self.profiler.stop)
            if self.preprocessor:
                closing.callback(self.preprocessor.close)
            if ranks := self.ranks:
                closing.push(lambda _, error, __: ranks.close(error))
            closing.callback(self.pending.close)  # before the ranks, whose shards the last writes to disk need
            while self._is_open:
                self._poll()
                self._receive()
                try:
                    self._step(copies_only=not self.admin.can_compute)
                except Exception as error:
                    self._recover(error)
                self._deliver(emit)

    @property
    def _has_steps(self) -> bool:
        """Whether some step has been planned and not yet committed."""
        return self._in_flight is not None or self.worker.has_staged_steps

    def _poll(self) -> None:
        """Collect the work that background threads have finished."""
        if self.preprocessor:
            self.outputs.events += self.preprocessor.poll()
        self.pending.poll()
        while (prepared := self.admin.poll()) and (not prepared.is_exclusive or self._make_idle(prepared.aborts)):
            self.outputs.events.append(self.admin.run(prepared))
            self.scheduler.waiting.is_closed = False

    def _receive(self) -> None:
        can_plan = (self.scheduler.sequences and self.admin.can_compute) or self.scheduler.has_copies
        if not (can_plan or self._has_steps or self.outputs.events):
            self._handle_all(self.inbox.get())  # idle
            self.stats.restart()
        elif self.scheduler.is_stalled and not (self._has_steps or self.outputs.events):
            with suppress(Empty):
                self._handle_all(self.inbox.get(timeout=STALLED_SECONDS))
        for _ in range(self.inbox.qsize()):
            self._handle_all(self.inbox.get())

    def _handle_all(self, commands: list[types.Command]) -> None:
        for command in commands:
            if event := self._handle(command):
                self.outputs.events.append(event)
        if not self._is_open:
            self._cancel(None, "the engine is shutting down", 503)

    def _handle(self, command: types.Command) -> types.Event | None:
        scheduler = self.scheduler
        match command:
            case types.Request():
                self.pending.add(command)
            case types.Abort(rid):
                self._cancel(rid, "the request was aborted")
            case types.GetStatus(ticket):
                return replace(self.stats.status(ticket, len(self.pending)), problem=self.admin.problem)
            case types.DescribeTree(ticket):
                status = self.stats.status(ticket, len(self.pending))
                return describe_tree(scheduler.caches, status, self.stats.num_generated)
            case types.Flush(ticket):
                is_active = bool(scheduler.running if self.admin.is_paused else scheduler.sequences)
                if not is_active:
                    self._flush()
                return types.Flushed(ticket, success=not is_active)
            case types.PreprocessMedia() if self.preprocessor:
                self.preprocessor.submit(command)
            case types.Profile():
                return self.profiler.handle(command)
            case types.AdminCommand():
                self.admin.add(command)
            case types.Pause(mode):
                self.admin.is_paused = True
                if mode == "retract":
                    scheduler.retract_all()
            case types.Resume():
                self.admin.resume()
            case types.Shutdown():
                self._is_open = False
        return None

    def _step(self, *, copies_only: bool) -> None:
        profiler, ranks = self.profiler, self.ranks
        profiler.mark("plan")
        plan = self.scheduler.plan(copies_only=copies_only)
        profiler.begin_step(plan)
        if ranks and (plan or self.worker.has_staged_steps):
            ranks.send_plan(plan, self.worker.media)
        leaving = self.worker.advance(plan)
        profiler.mark("commit")
        advanced = self._commit()
        try:
            profiler.mark("sample")
            if leaving:
                plan, launched = leaving
                masks = compute_step_masks(self.scheduler, launched, self.ready.vocab_size)
                if ranks:
                    ranks.send_masks(masks)
                self._in_flight = plan, self.worker.sample(launched, masks)
        finally:
            profiler.mark("detokenise")
            self.outputs.process(advanced)
        if not self.overlaps:
            self.outputs.process(self._commit())
        profiler.end_step()

    def _commit(self) -> list[Sequence]:
        if self._in_flight is None:
            return []
        (plan, pending), self._in_flight = self._in_flight, None
        advanced = self.scheduler.commit(plan, pending.wait())
        self.stats.count_step(len(advanced))
        return advanced

    def _deliver(self, emit: Callable[[list[types.Event]], None]) -> None:
        if self.ranks:
            self.ranks.check()
        if not (events := self.outputs.take_events()):
            return
        emit(events)
        self.scheduler.free_stopped()
        if ended := [event for event in events if isinstance(event, types.Output) and event.finish]:
            self.pending.release(ended)
            self.admin.drop_unused_adapters()

    def _recover(self, error: Exception) -> None:
        """End the requests of a failed step. The waiting ones and the cache were not part of it."""
        if self.ranks:
            raise error  # the ranks are no longer in step
        self.worker.synchronize()  # which raises if the device is lost
        logger.error("A step failed", exc_info=error)
        self._in_flight = None
        if not (running := self.scheduler.abandon()):
            raise error
        message = f"the step failed with {type(error).__name__}; see the server's log"
        self._end(running, types.Finish("abort", message=message, status_code=500))

    def _make_idle(self, aborts: bool) -> bool:
        """Drain the engine for a command that changes the weights or the pools. Returns whether all KV is freed.

        No new sequence starts, and those under way finish. While the engine is paused they cannot, so they go back to
        the queue and are computed afresh later.
        """
        scheduler = self.scheduler
        scheduler.waiting.is_closed = True
        if aborts:
            self._cancel(None, "the weights were updated")
        if self._has_steps or (self.admin.can_compute and (scheduler.running or scheduler.waiting.has_retracted)):
            return False
        scheduler.retract_all()
        self._flush()
        return not scheduler.has_copies

    def _flush(self) -> None:
        self.scheduler.flush()
        self.pending.flush()

    def _cancel(self, rid: str | None, message: str, status_code: int | None = None) -> None:
        """End one request, or all if `rid` is None, wherever it is."""
        finish, sequences = types.Finish("abort", message=message, status_code=status_code), self.scheduler.sequences
        self.pending.cancel(rid, finish)
        self._end(list(sequences.values()) if rid is None else [sequences[rid]] if rid in sequences else [], finish)

    def _end(self, sequences: list[Sequence], finish: types.Finish) -> None:
        for seq in sequences:
            self.scheduler.finish(seq, finish)
        self.outputs.process(sequences)
