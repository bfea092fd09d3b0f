"""Runs admin commands in the order of their arrival: LoRA adapters, weight updates, and releasing memory.

A command first reads and checks what it needs on a thread of its own, while the engine goes on serving. The rest runs
between two steps, on every rank. This module also knows which weights and adapter a request is computed with.
"""

import logging
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from radixlm import admin_tasks
from radixlm.config import ServerArgs
from radixlm.engine.core.lora_registry import LoraRegistry
from radixlm.engine.core.output_processor import OutputProcessor
from radixlm.engine.ranks.broadcast import RankBroadcaster
from radixlm.errors import StartupError
from radixlm.scheduler import Scheduler
from radixlm.scheduler.sequence import Restart
from radixlm.types import AdminCommand, AdminResult, Finish, Request
from radixlm.worker.admin import PreparedTask, TaskOutcome, WorkerAdmin
from radixlm.worker.startup import WorkerSetup

logger = logging.getLogger(__name__)


class CacheNamespace(NamedTuple):
    """Everything besides its tokens that determines a request's KV. Prefixes are shared only within a namespace."""

    salt: Hashable
    adapter: int
    num_updates: int
    rope_row: int  # keys that were rotated with different RoPE frequencies cannot be shared

    def is_plain(self) -> bool:
        """Whether a request needs only the right tokens in order to share its prefixes."""
        return not (self.salt or self.adapter)


class PreparedCommand(NamedTuple):
    command: AdminCommand
    task: Future[PreparedTask]
    is_exclusive: bool  # the engine must be idle, and its caches empty
    aborts: bool  # abort the requests in flight, instead of waiting for them


class AdminCommands:
    def __init__(
        self,
        args: ServerArgs,
        config: Any,
        setup: WorkerSetup,
        scheduler: Scheduler,
        outputs: OutputProcessor,
        ranks: RankBroadcaster | None,
        wake: Callable[[], None],
    ) -> None:
        self.is_paused = False
        self._scheduler, self._outputs, self._ranks, self._wake = scheduler, outputs, ranks, wake
        self._worker, runner = WorkerAdmin(args, config, setup), setup.worker.runner
        self._adapters = LoraRegistry(runner.lora, scheduler, ranks) if runner.lora else None
        self._rope, self._isolates = runner.rope, args.disable_radix_cache and args.keeps_prefixes
        self._processors = setup.worker.processors
        self._commands: deque[AdminCommand] = deque()
        self._task: Future[PreparedTask] | None = None  # of the first command
        self._num_updates, self._weight_digest = 0, setup.weight_digest
        self._staleness = ""  # on any rank; see `WorkerAdmin.describe_stale`
        # Of the updates from tensors since the engine was paused or released: whether one was applied, and the
        # tensors of those that were refused.
        self._has_applied = False
        self._refused: set[str] = set()

    @property
    def can_compute(self) -> bool:
        return not (self._is_suspended or self._staleness)

    @property
    def problem(self) -> str:
        """Why a request would be refused, unless generation is paused. Empty if it would not."""
        return "memory is released; call resume_memory_occupation" if self._worker.sleeper.released else self._staleness

    @property
    def _is_suspended(self) -> bool:
        return self.is_paused or bool(self._worker.sleeper.released)

    def resume(self) -> None:
        self.is_paused = False
        self._settle_buckets()

    def add(self, command: AdminCommand) -> None:
        self._commands.append(command)

    def poll(self) -> PreparedCommand | None:
        """The next command, once it has been prepared."""
        if not self._commands:
            return None
        task = self._commands[0].task
        if self._task is None:
            if isinstance(task, admin_tasks.Update) and not self.can_compute:
                task = replace(task, may_hold=True)
                self._commands[0] = replace(self._commands[0], task=task)
            if self._ranks:
                self._ranks.begin_task(task)
            self._task = self._worker.begin(task)
            self._task.add_done_callback(lambda _: self._wake())
        if not self._task.done():
            return None
        is_exclusive = admin_tasks.changes_weights(task) or isinstance(task, admin_tasks.Release)
        aborts = isinstance(task, admin_tasks.Update) and task.aborts
        return PreparedCommand(self._commands[0], self._task, is_exclusive and not self._task.exception(), aborts)

    def run(self, prepared: PreparedCommand) -> AdminResult:
        command, self._task = self._commands.popleft(), None
        result, task = self._try(command, prepared), command.task
        self._worker.end()
        if isinstance(task, admin_tasks.Update):
            if result.error:
                self._refused |= self._worker.list_given()
            elif isinstance(task.origin, admin_tasks.FromDisk):
                self._has_applied, self._refused = False, set()
            else:
                self._has_applied = True
                self._refused -= self._worker.list_given() if self._refused else set()
        self._settle_buckets()
        return result

    def drop_unused_adapters(self) -> None:
        if self._adapters:
            self._adapters.drop_unused()

    def check(self, request: Request) -> Request | Finish:
        """The request as it is to be scheduled now, or why it cannot be."""
        if not (self.can_compute or self.is_paused):
            return Finish("abort", message=self.problem, status_code=503)
        if request.sampling.processors and self._processors and (refusal := self._processors.check(request)):
            return refusal
        return self._adapters.resolve(request) if self._adapters else request

    def find_namespace(self, request: Request) -> CacheNamespace:
        salt: Hashable = request.cache_salt
        if self._isolates:  # only the samples of one handed-over prompt share it
            salt = salt, request.bootstrap.room if request.bootstrap else request.rid
        return CacheNamespace(salt, request.adapter, self._num_updates, self._rope.row(len(request.prompt)))

    def find_restart(self, namespace: CacheNamespace) -> Restart | None:
        restarts = self._rope.restarts and namespace.rope_row == 0
        return (self._rope.switch, namespace._replace(rope_row=1)) if restarts else None

    def describe_namespace(self, namespace: Any) -> str:
        """The namespace as a string that is the same on another server with the same weights and adapter."""
        adapter = self._adapters.find_digest(namespace.adapter) if self._adapters else b""
        return repr((*namespace._replace(adapter=adapter), self._outputs.weight_version))

    def describe_contents(self, namespace: Any) -> str | None:
        """The same, by the weights' contents. None if its pages were computed with weights that have changed since."""
        if self._weight_digest is None or namespace.num_updates != self._num_updates or self._staleness:
            return None
        adapter = self._adapters.find_digest(namespace.adapter) if self._adapters else b""
        if namespace.adapter and not adapter:
            return None
        return repr(tuple(namespace._replace(adapter=adapter, num_updates=self._weight_digest.value)))

    def _settle_buckets(self) -> None:
        """The buckets of one pause are one version. With some applied and some refused, the weights are mixed."""
        if self._has_applied:
            self._worker.stale_tensors |= self._refused
        if not self._is_suspended:
            self._has_applied, self._refused = False, set()
        self._staleness = self._worker.describe_stale() or self._staleness

    def _try(self, command: AdminCommand, prepared: PreparedCommand) -> AdminResult:
        try:
            return AdminResult(command.ticket, value=self._run(command.task, prepared.task.result()))
        except StartupError as error:
            return AdminResult(command.ticket, str(error))
        except torch.OutOfMemoryError:
            return AdminResult(command.ticket, "the GPU is out of memory; free some and try again")
        except Exception as error:
            logger.error("An admin command failed", exc_info=error)
            return AdminResult(command.ticket, f"it failed with {type(error).__name__}; see the server's log")

    def _run(self, task: admin_tasks.Task, prepared: PreparedTask) -> Any:
        scheduler, adapters = self._scheduler, self._adapters
        if isinstance(task, admin_tasks.LoadAdapter) and adapters:
            adapters.check(task)

        def run() -> TaskOutcome:
            if admin_tasks.changes_weights(task):
                self._num_updates += 1
                scheduler.change_namespaces(lambda namespace: namespace._replace(num_updates=self._num_updates))
            return self._worker.run(prepared)

        outcomes = self._ranks.run_together(task, prepared.tensors, run) if self._ranks else [run()]
        if admin_tasks.changes_weights(task):
            self._staleness = max(outcome.staleness for outcome in outcomes)
        match task:
            case admin_tasks.CheckWeights():
                return "; ".join(outcome.value for outcome in outcomes if outcome.value)
            case admin_tasks.LoadAdapter() if adapters:
                adapters.add(task)
            case admin_tasks.UnloadAdapter(number) if adapters:
                adapters.remove(number)
            case admin_tasks.Rename(version):
                self._outputs.weight_version = version
            case admin_tasks.Update(_, new_version):
                self._outputs.weight_version = new_version or self._outputs.weight_version
                return sum(seq.num_retractions > 0 for seq in scheduler.sequences.values())  # continue on new weights
        return outcomes[0].value
