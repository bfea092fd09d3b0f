"""The engine's one loop: commands in, steps through the scheduler and the runner, events out.

    host     plan N | launch forward N | wait, commit N-1 | masks, launch sample N | detokenise N-1 | plan N+1 ...
    device   ... forward N-1, sample N-1 ................ | forward N ....................... sample N | forward N+1

The device always has the next forward pass queued, and sampling still comes after the previous step's commit.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from functools import partial
from queue import SimpleQueue
from typing import cast

import torch

from radixlm.cache import Cache, PagePool, SnapshotCache
from radixlm.cache.tiers import TieredCache
from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.disaggregation import Decode, Handover, Local, Prefill, describe_server
from radixlm.engine.attachments import restore_files
from radixlm.engine.emitter import Emitter
from radixlm.engine.gallery import Gallery
from radixlm.engine.group.leader import Leader
from radixlm.engine.meter import Meter
from radixlm.engine.profiler import Profiler
from radixlm.engine.steward import Hooks, Steward
from radixlm.engine.survey import survey
from radixlm.engine.tiers import create_copier
from radixlm.grammar.compiler import Compiler
from radixlm.grammar.guide import Guide, compute_masks
from radixlm.models import open_model
from radixlm.plan import Plan
from radixlm.runner import Launched, Pending, Setup, Stepper, start
from radixlm.runner.copier import Copier, CopyingRunner
from radixlm.runner.features import VisionRunner
from radixlm.sampling import Masks
from radixlm.scheduler import Limits, RecurrentScheduler, Scheduler, Sequence, TieredScheduler
from radixlm.scheduler.gate import GatedQueue
from radixlm.speculative import Drafted, Planner, Speculation, mask_drafts
from radixlm.text.stream import Detokenizer
from radixlm.types import (
    Abort,
    Command,
    Errand,
    Event,
    Examine,
    Finish,
    Flush,
    Flushed,
    Output,
    Pause,
    Probe,
    Profile,
    Ready,
    Request,
    Resume,
    Shutdown,
    Survey,
)

logger = logging.getLogger(__name__)


class Loop:
    """Construct it on the thread that will call `run`. Only `send` and `ready` are for other threads."""

    @torch.inference_mode()
    def __init__(self, args: ServerArgs, detokenizer: Detokenizer | None, emit: Callable[[list[Event]], None]) -> None:
        checkpoint = open_model(args)
        self._args, self._emit = args, emit
        self._inbox: SimpleQueue[list[Command]] = SimpleQueue()
        self._ranks = Leader(args, partial(self._inbox.put, [])) if args.num_ranks > 1 else None
        with self._ranks.guard() if self._ranks else nullcontext():
            self._start(args, checkpoint, detokenizer)

    def _start(self, args: ServerArgs, checkpoint: Checkpoint, detokenizer: Detokenizer | None) -> None:
        speculation = Speculation(args, checkpoint) if args.speculative_algorithm else None
        self._runner, self._setup = start(args, checkpoint, speculation, self._ranks.join() if self._ranks else None)
        copier = create_copier(args, self._setup) if args.has_host_tier else None
        self._scheduler = create_scheduler(args, self._setup, copier)
        # Speculation wraps both halves of a step.
        self._planner = speculation.wrap_scheduler(self._scheduler) if speculation else None
        self._plans: Scheduler | Planner = self._planner or self._scheduler
        self._steps: Stepper = speculation.wrap_runner(self._runner) if speculation else self._runner
        if copier:
            self._steps = CopyingRunner(self._steps, copier)
        if self._ranks:
            self._steps = self._ranks.lead(self._steps, self._runner)
        self._overlaps = not args.disable_overlap_schedule and (speculation is None or speculation.overlaps)
        self._emitter = Emitter(self._scheduler, detokenizer)
        self._meter = Meter(self._scheduler, args.decode_log_interval, self._planner.tally if self._planner else None)
        self._profiler = Profiler(self._setup.device)
        self._grammars = Compiler(
            detokenizer.tokenizer if detokenizer else None,
            checkpoint.text_config.vocab_size,
            lambda: self.send([]),
            jumps=not args.disable_jump_forward,
        )
        self._gallery: Gallery | None = None
        if self._setup.encoder:
            self._gallery = Gallery(self._setup.encoder, cast(VisionRunner, self._runner), lambda: self.send([]))
        hooks = Hooks(lambda: self.send([]), self._flush, lambda: self._cancel(None, "the weights were updated"))
        self._steward = Steward(
            args, checkpoint.config, self._setup, self._scheduler, self._emitter, hooks, self._ranks
        )
        self._handover: Handover | None = None
        if copier and args.disaggregation_mode != "null":
            identity, cache = describe_server(args, checkpoint, self._setup), cast(TieredCache, self._scheduler.cache)
            local = Local(args, identity, cache, copier, self._find_namespace, self._find_version, hooks.wake)
            self._handover = Prefill(local) if args.disaggregation_mode == "prefill" else Decode(local)
        self._events: list[Event] = []
        self._in_flight: tuple[Plan, Pending] | None = None
        self._is_open = True
        self._is_paused = False
        self.ready = _describe(checkpoint, self._setup)

    def send(self, commands: list[Command]) -> None:
        self._inbox.put(commands)

    @torch.inference_mode()
    def run(self) -> None:
        """Serve until `Shutdown`. Raises if the device or another rank is lost."""
        with self._ranks.guard() if self._ranks else nullcontext():
            self._serve()
        if self._ranks:
            self._ranks.close()

    def _serve(self) -> None:
        while self._is_open:
            self._receive()
            try:
                self._step()
            except Exception as error:
                self._recover(error)
            if self._ranks:
                self._ranks.check()
            if self._events:
                events, self._events = self._events, []
                if self._gallery:
                    self._gallery.release(events)
                self._emit(events)
                self._plans.settle()
                if self._handover:
                    self._handover.release(events)
        if self._handover:
            self._handover.close()
        self._profiler.stop()
        self._grammars.close()
        if self._gallery:
            self._gallery.close()

    def _step(self) -> None:
        profiler = self._profiler
        profiler.mark("plan")
        plan = None if self._is_paused or self._steward.is_halted else self._plans.plan()
        profiler.begin_step(plan)
        launched = plan and self._steps.forward(plan)
        profiler.mark("commit")
        advanced = self._commit()
        try:
            profiler.mark("sample")
            if plan and launched:
                self._in_flight = plan, self._steps.sample(launched, self._compute_masks(launched))
        finally:
            profiler.mark("detokenise")
            self._report(advanced)
        if not self._overlaps:
            self._report(self._commit())
        profiler.end_step()

    def _compute_masks(self, launched: Launched) -> Masks | None:
        if self._planner and self._scheduler.num_guided and isinstance(launched, Drafted):
            return mask_drafts(self._planner.find_guides(), launched, self.ready.vocab_size)
        guides = cast(dict[int, Guide], self._scheduler.find_guides()) if self._scheduler.num_guided else {}
        return Masks(list(guides), compute_masks(list(guides.values()), self.ready.vocab_size)) if guides else None

    def _commit(self) -> list[Sequence]:
        if self._in_flight is None:
            return []
        (plan, pending), self._in_flight = self._in_flight, None
        advanced = self._plans.commit(plan, pending.wait())
        self._meter.count_step(len(advanced))
        return advanced

    def _report(self, sequences: Iterable[Sequence]) -> None:
        self._events += filter(None, map(self._emitter.report, sequences))

    def _receive(self) -> None:
        if self._handover:
            self._go_on(self._handover.take_ready())
        if self._gallery:
            self._collect_files(self._gallery)
        if self._grammars:
            self._collect_guides()
        if self._steward.errands:
            self._events.extend(self._steward.attend(self._is_paused, self._in_flight is not None))
        is_held = self._is_paused or self._steward.is_halted
        if (is_held or not self._scheduler.has_work) and self._in_flight is None and not self._events:
            self._obey(self._inbox.get())  # idle
            self._meter.restart()
        for _ in range(self._inbox.qsize()):
            self._obey(self._inbox.get())

    def _collect_files(self, gallery: Gallery) -> None:
        self._events += gallery.take_answers()
        self._go_on(gallery.take_ready())

    def _go_on(self, held: Iterable[tuple[Request, Finish | None]]) -> None:
        for request, failure in held:
            if failure:
                self._refuse(request.rid, failure)
            else:
                self._compile(request)

    def _collect_guides(self) -> None:
        for request, outcome in self._grammars.take_ready():
            if isinstance(outcome, Finish):
                self._refuse(request.rid, outcome)
            else:
                self._schedule(request, outcome)
        self._grammars.start(2 * self._scheduler.limits.num_slots - self._scheduler.num_guided)

    def _obey(self, commands: list[Command]) -> None:
        for command in restore_files(commands) if self._gallery else commands:
            match command:
                case Request():
                    self._add(command)
                case Abort(rid):
                    self._cancel(rid, "the request was aborted")
                case Flush(ticket):
                    is_active = bool(self._scheduler.running if self._is_paused else self._scheduler.sequences)
                    if not is_active:
                        self._flush()
                    self._events.append(Flushed(ticket, success=not is_active))
                case Pause(mode):
                    self._is_paused = True
                    if mode == "retract":
                        self._scheduler.retract_all()
                case Resume():
                    self._is_paused = False
                case Probe(ticket):
                    self._events.append(self._meter.status(ticket, self._count_held()))
                case Survey(ticket):
                    status = self._meter.status(ticket, self._count_held())
                    self._events.append(survey(self._scheduler.cache, status, self._meter.num_generated))
                case Profile():
                    self._events.append(self._profiler.obey(command))
                case Examine() if self._gallery:
                    self._gallery.examine(command)
                case Errand():
                    self._steward.errands.append(command)
                case Shutdown():
                    self._is_open = False
        if not self._is_open:
            self._cancel(None, "the engine is shutting down", 503)

    def _flush(self) -> None:
        self._scheduler.settle()
        self._scheduler.cache.flush()
        if self._planner:
            self._planner.flush()
        if self._gallery:
            self._gallery.flush()

    def _add(self, request: Request) -> None:
        limit, full = self._args.max_queued_requests, None
        if limit is not None and len(self._scheduler.waiting) + self._count_held() >= limit:
            full = Finish("abort", message="the request queue is full; try again later", status_code=503)
        if request.bootstrap and self._handover:
            self._handover.add(request, full)
        elif full:
            self._refuse(request.rid, full)
        elif request.media and self._gallery:
            self._gallery.add(request)
        else:
            self._compile(request)

    def _count_held(self) -> int:
        """The requests that wait for their grammar, their files or a prefill server."""
        return len(self._grammars) + sum(stage.num_waiting for stage in (self._gallery, self._handover) if stage)

    def _compile(self, request: Request) -> None:
        if request.grammar:
            self._grammars.add(request, request.grammar)
        else:
            self._schedule(request, None)

    def _schedule(self, request: Request, guide: Guide | None) -> None:
        request = self._steward.renew(request)
        if fault := self._steward.find_fault(request, self._is_paused):
            self._refuse(request.rid, fault)
            return
        rope, (salt, row) = self._setup.rope, self._find_namespace(request)
        restart = (rope.switch, (salt, 1)) if rope.restarts and row == 0 else None
        seq = self._scheduler.add(request, (salt, row), guide, restart)
        if request.bootstrap and self._handover:
            self._handover.watch(seq)

    def _find_namespace(self, request: Request) -> tuple[Hashable, int]:
        """Keys rotated with other frequencies are other keys."""
        return self._steward.key(request), self._setup.rope.row(len(request.prompt))

    def _find_version(self) -> str:
        return self._emitter.weight_version

    def _refuse(self, rid: str, finish: Finish) -> None:
        """End a request that the scheduler has never seen."""
        self._events.append(Output(rid, [], "", finish=finish, weight_version=self._find_version()))

    def _cancel(self, rid: str | None, message: str, status_code: int | None = None) -> None:
        """End one request, or all if `rid` is None, wherever it is."""
        for stage in self._grammars, self._gallery, self._handover:
            for held in stage.cancel(rid) if stage else ():
                self._refuse(held, Finish("abort", message=message, status_code=status_code))
        sequences = self._scheduler.sequences
        targets = list(sequences.values()) if rid is None else [sequences[rid]] if rid in sequences else []
        self._abort(targets, message, status_code)

    def _abort(self, sequences: list[Sequence], message: str, status_code: int | None = None) -> None:
        for seq in sequences:
            self._scheduler.finish(seq, Finish("abort", message=message, status_code=status_code))
        self._report(sequences)

    def _recover(self, error: Exception) -> None:
        """End the requests of a failed step. The waiting ones and the cache were not part of it."""
        if self._ranks:  # they are no longer in step
            raise error
        logger.error("A step failed", exc_info=error)
        self._runner.check_device()
        self._in_flight = None
        running = self._plans.abandon()
        if not running:
            raise error
        self._abort(running, f"the step failed with {type(error).__name__}; see the server's log", 500)


def create_scheduler(args: ServerArgs, setup: Setup, copier: Copier | None = None) -> Scheduler:
    pools = [PagePool(num_pages, window) for num_pages, window in setup.pools]
    limits = Limits(
        setup.sizes.num_slots,
        setup.sizes.chunk_tokens,
        args.schedule_conservativeness,
        max_held_steps=0 if args.enable_mixed_chunk else Limits.max_held_steps,
        share_prefixes=not args.disable_shared_prefix_attention,
        whole_prompts=bool(setup.pooling and setup.pooling.is_two_way),
    )
    policy = "priority" if args.enable_priority_scheduling else args.schedule_policy
    reuse = not args.disable_radix_cache and (setup.pooling is None or setup.pooling.reuses_prefixes)
    if setup.sizes.num_states:
        snapshots = range(setup.sizes.num_slots, setup.sizes.num_states if reuse else 0)
        cache = SnapshotCache(pools, setup.sizes.page_size, snapshots)
        scheduler: Scheduler = RecurrentScheduler(cache, limits, policy, args.mamba_track_interval)
    elif copier:
        host_pools = [PagePool(count, pool.window) for count, pool in zip(copier.num_pages, pools, strict=True)]
        scheduler = TieredScheduler(TieredCache(pools, setup.sizes.page_size, host_pools), limits, policy)
    else:
        scheduler = Scheduler(Cache(pools, setup.sizes.page_size, reuse=reuse), limits, policy)
    num_seats = args.max_loras_per_batch if args.uses_adapters else 0
    scheduler.waiting = GatedQueue(policy, scheduler.cache, scheduler.running, num_seats)
    return scheduler


def _describe(checkpoint: Checkpoint, setup: Setup) -> Ready:
    config, sizes = checkpoint.config, setup.sizes
    num_pool_tokens = max(num_pages for num_pages, _ in setup.pools) * sizes.page_size
    return Ready(
        model_type=config.model_type,
        architectures=list(config.architectures or []),
        vocab_size=checkpoint.text_config.vocab_size,
        hidden_size=checkpoint.text_config.hidden_size,
        eos_token_ids=checkpoint.eos_token_ids,
        sampling_defaults=checkpoint.sampling_defaults,
        context_length=sizes.context_length,
        max_length=min(sizes.context_length, num_pool_tokens),
        num_pool_tokens=num_pool_tokens,
        memory_bytes=setup.memory_bytes,
        pooling=setup.pooling.description if setup.pooling else None,
        markers=setup.encoder.tower.markers if setup.encoder else {},
        chosen={
            "device": setup.device.type,
            "dtype": str(setup.dtype).removeprefix("torch."),
            "context_length": sizes.context_length,
            "page_size": sizes.page_size,
            "max_running_requests": sizes.num_slots,
            "chunked_prefill_size": sizes.chunk_tokens,
            "cuda_graph_max_bs": max(sizes.graph_sizes, default=0),
            **({"max_mamba_cache_size": sizes.num_states} if sizes.num_states else {}),
        },
    )
