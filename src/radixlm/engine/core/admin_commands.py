"""Runs the loop's admin_tasks: adapters, weight updates and memory. They take their turns in the order of arrival.

An errand first reads and checks what it needs on a thread of its own, while the loop goes on serving. What is left
runs on the loop's thread. If that changes the weights or the pools, no new sequence starts, and it waits for the ones
under way to end. In a paused loop they cannot, so they go back to the queue and are computed afresh later.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from msgspec import structs

from radixlm import admin_tasks
from radixlm.config import ServerArgs
from radixlm.engine.core.core import Loop
from radixlm.engine.core.part import Part
from radixlm.engine.ranks.broadcast import Leader
from radixlm.engine.ranks.messages import Keep
from radixlm.errors import StartupError
from radixlm.kernels.transfer import Fence
from radixlm.model_loader.lora import LoraAdapter
from radixlm.model_loader.readback import read_back
from radixlm.model_loader.reload import LayerUpdate, Tensors, WeightUpdater
from radixlm.scheduler import Sequence, TieredScheduler
from radixlm.scheduler.gate import GatedQueue
from radixlm.scheduler.sequence import Guide
from radixlm.types import AdminCommand, AdminResult, Event, Finish, Output, Request
from radixlm.worker import Setup
from radixlm.worker.weight_sources import Origins

logger = logging.getLogger(__name__)


class Work(NamedTuple):
    """The part of an errand that runs on the loop's thread."""

    finish: Callable[[], Any] = lambda: None
    is_exclusive: bool = False  # no sequence may be under way
    aborts: bool = False
    tensors: Tensors | None = None  # of an update, if other ranks cannot fetch them


class Steward(Part):
    """It also schedules the requests, since it knows which weights and adapters they are computed with."""

    def __init__(self, loop: Loop, args: ServerArgs, config: Any, setup: Setup, ranks: Leader | None) -> None:
        self._loop, self._scheduler, self._emitter = loop, loop.scheduler, loop.emitter
        self._args, self._setup, self._ranks = args, setup, ranks
        self._errands: deque[AdminCommand] = deque()
        self._seats, self._residency = setup.seats, setup.residency
        self._queue = cast(GatedQueue, loop.scheduler.waiting)
        self._origins = Origins(args, config, setup.device, setup.weights)
        self._work: Future[Work] | None = None  # of the first errand
        self._num_updates = 0
        self._stale: set[object] = set()  # the layers of an update that broke off, until another writes them
        self._loaded = set(self._seats.adapters) if self._seats else set()  # the adapters that new requests may use
        self._successors: dict[int, int] = {}  # the load that replaced each one
        self._sweep()

    def list_handlers(self) -> Mapping[type, Callable[[Any], None]]:
        return {AdminCommand: self._errands.append}

    def attend(self) -> None:
        while self._errands:
            if self._work is None:
                self._work = Future()
                arguments = (self._errands[0].task, self._work)
                threading.Thread(target=self._think, args=arguments, name="radixlm-errand", daemon=True).start()
            if not self._work.done() or not (self._work.exception() or self._clear()):
                break
            work, self._work = self._work, None
            self._emitter.post(self._conclude(self._errands.popleft(), work))
            self._share_adapters()
            self._queue.is_closed = False
            self._loop.is_halted = bool(self._residency.released or self._stale)

    def release(self, events: list[Event]) -> None:
        if self._seats and len(self._seats.adapters) > len(self._loaded) and any(map(_is_last, events)):
            self._sweep()
            self._share_adapters()

    def schedule(self, request: Request, guide: Guide | None) -> Sequence | Finish:
        while successor := self._successors.get(request.adapter):  # replaced since the request was checked
            request = structs.replace(request, adapter=successor)
        if request.adapter and request.adapter not in self._loaded:
            return Finish("abort", message="the adapter has been unloaded", status_code=400, field="lora_path")
        if self._stale:
            return Finish("abort", message="a weight update broke off; send it again", status_code=503)
        if self._loop.is_halted and not self._loop.is_paused:
            return Finish("abort", message="memory is released; call resume_memory_occupation", status_code=503)
        rope, (key, row) = self._setup.rope, self.find_namespace(request)
        restart = (rope.switch, (key, 1)) if rope.restarts and row == 0 else None
        return self._scheduler.add(request, (key, row), guide, restart)

    def find_namespace(self, request: Request) -> tuple[Hashable, int]:
        """What shapes a request's KV, besides its tokens. Keys rotated with other frequencies are other keys."""
        return self._key(request), self._setup.rope.row(len(request.prompt))

    def _key(self, request: Request) -> Hashable:
        return request.cache_salt, request.adapter, self._num_updates

    def _share_adapters(self) -> None:
        if self._ranks and self._seats:
            self._ranks.order(Keep(list(self._seats.adapters)))

    def _think(self, task: admin_tasks.Task, work: Future[Work]) -> None:
        try:
            if self._setup.device.type == "cuda":
                torch.cuda.set_device(self._setup.device)  # each thread has its own
            work.set_result(self._prepare(task))
        except Exception as error:
            work.set_exception(error)
        self._loop.wake()

    def _clear(self) -> bool:
        """Make way for the first errand. Says whether it can finish now."""
        assert self._work is not None
        work, loop = self._work.result(), self._loop
        if not work.is_exclusive:
            return True
        self._queue.is_closed = True
        if work.aborts:
            loop.cancel(None, "the weights were updated")
        return not loop.is_stepping and (loop.is_paused or loop.is_halted or not self._queue.has_started)

    def _conclude(self, errand: AdminCommand, work: Future[Work]) -> AdminResult:
        ticket = errand.ticket
        try:
            with self._ranks.together(errand.task, work.result().tensors) if self._ranks else nullcontext():
                return AdminResult(ticket, value=work.result().finish())
        except StartupError as error:
            return AdminResult(ticket, str(error))
        except torch.OutOfMemoryError:
            return AdminResult(ticket, "the GPU is out of memory; free some and try again")
        except Exception as error:
            logger.error("An errand failed", exc_info=error)
            return AdminResult(ticket, f"it failed with {type(error).__name__}; see the server's log")

    def _prepare(self, task: admin_tasks.Task) -> Work:
        match task:
            case admin_tasks.Join() if self._ranks:
                raise StartupError("a trainer cannot broadcast to several ranks; update from disk or from tensors")
            case admin_tasks.ReadWeight() if self._ranks:
                raise StartupError("weights that are divided among ranks cannot be read back; read the checkpoint")
            case admin_tasks.LoadAdapter(_, folder, is_pinned):
                assert self._seats is not None
                adapter = self._seats.read(Path(folder), is_pinned)
                self._seats.check(adapter)
                return Work(partial(self._load, task, adapter))
            case admin_tasks.UnloadAdapter(number):
                return Work(partial(self._unload, number))
            case admin_tasks.Update(origin, version, aborts):
                tensors = self._origins.fetch(origin)
                patches = self._find_weights().check(tensors, is_checkpoint=isinstance(origin, admin_tasks.FromDisk))
                relayed = None if isinstance(origin, admin_tasks.FromDisk) else tensors
                return Work(partial(self._update, patches, version), is_exclusive=True, aborts=aborts, tensors=relayed)
            case admin_tasks.Rename(version):
                return Work(partial(self._rename, version))
            case admin_tasks.Join():
                self._origins.join(task)
            case admin_tasks.Leave(name):
                self._origins.leave(name)
            case admin_tasks.ReadWeight(name, count):
                return Work(lambda: read_back(self._find_weights(), name, count).tolist())
            case admin_tasks.Release(tags):
                if self._args.speculative_algorithm:
                    raise StartupError("memory cannot be released with speculative decoding; start without it")
                if isinstance(self._scheduler, TieredScheduler):
                    raise StartupError("memory cannot be released while the cache has a host tier; start without it")
                weights = self._find_weights() if "weights" in set(tags) - self._residency.released else None
                return Work(partial(self._release, tags, weights), is_exclusive=True)
            case admin_tasks.Reclaim(tags):
                return Work(partial(self._residency.reclaim, tags))
        return Work()

    def _find_weights(self) -> WeightUpdater:
        if self._args.cpu_offload_gb:
            raise StartupError("weights cannot be read, updated or released with --cpu-offload-gb; restart instead")
        if self._setup.weights is None:
            raise StartupError("an embedding model and transformers' layers have fixed weights; restart instead")
        if "weights" in self._residency.released:
            raise StartupError("the weights are released; call resume_memory_occupation first")
        return self._setup.weights

    def _load(self, task: admin_tasks.LoadAdapter, adapter: LoraAdapter) -> None:
        assert self._seats is not None
        if adapter.is_pinned and len(self._queue.pinned - {task.replaces}) + 1 >= self._seats.count:
            raise StartupError("pinned adapters must leave one of --max-loras-per-batch free; unload one, or raise it")
        self._seats.adapters = self._seats.adapters | {task.number: adapter}
        self._loaded.add(task.number)
        if task.replaces:
            self._successors[task.replaces] = task.number
        self._unload(task.replaces)

    def _unload(self, number: int) -> None:
        self._loaded.discard(number)
        self._sweep()

    def _sweep(self) -> None:
        """Forget the unloaded adapters that no request needs any more."""
        if self._seats:
            self._seats.keep(self._loaded | {seq.request.adapter for seq in self._scheduler.sequences.values()})
            self._queue.pinned = {number for number in self._loaded if self._seats.adapters[number].is_pinned}

    def _update(self, patches: list[LayerUpdate], version: str | None) -> int:
        """Returns how many requests will go on under the new weights."""
        num_paused = self._empty()
        self._num_updates += 1
        for seq in self._scheduler.sequences.values():
            key = self._key(seq.request)
            seq.namespace = _rekey(seq.namespace, key)
            seq.restart = seq.restart and (seq.restart[0], _rekey(seq.restart[1], key))
        layers, weights = {patch.loaded.layer for patch in patches}, self._find_weights()
        stale, self._stale = self._stale - layers, self._stale | layers
        for patch in patches:
            weights.apply(patch)
        Fence(self._setup.device).wait()  # the sender may change its tensors as soon as it has the answer
        self._stale = stale
        self._rename(version or self._emitter.weight_version)
        return num_paused

    def _rename(self, version: str) -> None:
        self._emitter.weight_version = version

    def _release(self, tags: list[admin_tasks.Tag], weights: WeightUpdater | None) -> None:
        self._empty()
        self._residency.release(tags, weights.list_tensors() if weights else [])

    def _empty(self) -> int:
        """Leave no KV anywhere. Returns the number of sequences that had begun."""
        self._scheduler.retract_all()
        self._loop.flush()
        return sum(seq.num_retractions > 0 for seq in self._scheduler.sequences.values())


def _is_last(event: Event) -> bool:
    return isinstance(event, Output) and event.finish is not None


def _rekey(namespace: Any, key: Hashable) -> Hashable:
    return key, *namespace[1:]
