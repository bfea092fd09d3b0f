"""Builds a loop from the flags. This is the one place that knows which features there are, and how they nest."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from queue import SimpleQueue

import torch

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.disaggregation import Decode, Local, Prefill, describe_server
from radixlm.engine.core.admin_commands import Steward
from radixlm.engine.core.console import Console
from radixlm.engine.core.core import Loop, Pipeline
from radixlm.engine.core.encoder_cache import Examiner, Gallery
from radixlm.engine.core.grammar_masks import DraftMasker
from radixlm.engine.core.grammars import Grammars, Masker
from radixlm.engine.core.guards import DeviceGuard, RankGuard
from radixlm.engine.core.output_processor import Emitter
from radixlm.engine.core.pending_requests import Lobby
from radixlm.engine.core.profiler import Profiler
from radixlm.engine.core.stats import Meter
from radixlm.engine.core.tiers import create_copier
from radixlm.engine.preload import importing
from radixlm.engine.ranks.broadcast import Leader
from radixlm.engine.supervisor import Overseer
from radixlm.grammar.compiler import Compiler
from radixlm.kv_cache import Cache, PagePool, SnapshotCache
from radixlm.kv_cache.host_connector import TieredCache
from radixlm.kv_cache.teams import TeamCaches
from radixlm.models.registry import open_model
from radixlm.scheduler import Limits, RecurrentScheduler, Scheduler, TieredScheduler
from radixlm.scheduler.admission import TeamScheduler
from radixlm.scheduler.gate import GatedQueue
from radixlm.scheduler.stage import Stage
from radixlm.speculative.speculation import Speculation
from radixlm.text.detokenizer import Detokenizer
from radixlm.types import Command, Ready
from radixlm.worker import Setup, start
from radixlm.worker.host_pools import Copier, CopyingRunner
from radixlm.worker.media_inputs import VisionRunner


@torch.inference_mode()
def build_core(args: ServerArgs, detokenizer: Detokenizer | None, overseer: Overseer | None = None) -> Loop:
    with importing():
        checkpoint = open_model(args)
    inbox: SimpleQueue[list[Command]] = SimpleQueue()
    ranks = Leader(args, partial(inbox.put, []), overseer) if args.num_ranks > 1 else None
    with ranks.guard() if ranks else nullcontext():
        return _build(args, checkpoint, detokenizer, inbox, ranks)


def _build(
    args: ServerArgs,
    checkpoint: Checkpoint,
    detokenizer: Detokenizer | None,
    inbox: SimpleQueue[list[Command]],
    ranks: Leader | None,
) -> Loop:
    speculation = Speculation(args, checkpoint) if args.speculative_algorithm else None
    runner, setup = start(args, checkpoint, speculation, ranks.join() if ranks else None)
    copier = create_copier(args, setup) if args.has_host_tier else None
    scheduler, ready, tally = create_scheduler(args, setup, copier), _describe(args, checkpoint, setup), None

    # What a step calls, from the inside out.
    pipeline = Pipeline(scheduler, runner, Masker(scheduler, ready.vocab_size), not args.disable_overlap_schedule)
    if speculation:
        planner = speculation.wrap_scheduler(scheduler)
        mask, tally = DraftMasker(planner, pipeline.mask, ready.vocab_size), planner.tally
        pipeline = Pipeline(planner, speculation.wrap_runner(runner), mask, pipeline.overlaps and speculation.overlaps)
    if copier:
        pipeline = pipeline._replace(steps=CopyingRunner(pipeline.steps, copier))
    if ranks:
        pipeline = pipeline._replace(steps=ranks.lead(pipeline.steps, runner))

    emitter, meter = Emitter(scheduler, detokenizer), Meter(scheduler, args.decode_log_interval, tally)
    loop = Loop(inbox, scheduler, pipeline, emitter, meter, Profiler(setup.device), ready)
    loop.attach(RankGuard(ranks) if ranks else DeviceGuard(runner))
    steward = Steward(loop, args, checkpoint.config, setup, ranks)

    # What a request may have to wait for, in order.
    stages: list[Stage] = []
    if copier and isinstance(cache := scheduler.cache, TieredCache) and args.disaggregation_mode != "null":
        identity = describe_server(args, checkpoint, setup)
        local = Local(args, identity, cache, copier, steward.find_namespace, lambda: emitter.weight_version, loop.wake)
        stages.append(Prefill(local) if args.disaggregation_mode == "prefill" else Decode(local))
    if setup.encoder and isinstance(runner, VisionRunner):
        stages.append(Gallery(setup.encoder, runner, loop.wake))
        loop.attach(Examiner(setup.encoder, emitter, loop.wake))
    tokenizer = detokenizer.tokenizer if detokenizer else None
    compiler = Compiler(tokenizer, ready.vocab_size, loop.wake, jumps=not args.disable_jump_forward)
    stages.append(Grammars(compiler, scheduler))

    lobby = Lobby(loop, stages, steward.schedule, args.max_queued_requests)
    for part in lobby, steward, Console(loop, lobby):
        loop.attach(part)
    return loop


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
    elif args.num_teams > 1:
        copies = ([PagePool(*shape) for shape in setup.pools] for _ in range(args.num_teams))
        caches = [Cache(own, setup.sizes.page_size, reuse=reuse) for own in copies]
        has_drafter = args.speculative_algorithm not in (None, "NGRAM")  # whose keys are the last group
        scheduler = TeamScheduler(TeamCaches(caches, len(pools) - 1 if has_drafter else None), limits, policy)
    else:
        scheduler = Scheduler(Cache(pools, setup.sizes.page_size, reuse=reuse), limits, policy)
    num_seats = args.max_loras_per_batch if args.uses_adapters else 0
    scheduler.waiting = GatedQueue(policy, scheduler.cache, scheduler.running, num_seats)
    return scheduler


def _describe(args: ServerArgs, checkpoint: Checkpoint, setup: Setup) -> Ready:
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
        num_pool_tokens=num_pool_tokens * args.num_teams,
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
