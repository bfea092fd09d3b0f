"""Builds an `EngineCore` from the flags."""

from contextlib import nullcontext
from functools import partial
from queue import SimpleQueue

import torch

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.engine.core.admin_commands import AdminCommands
from radixlm.engine.core.connectors import ConnectorBuilder
from radixlm.engine.core.core import EngineCore
from radixlm.engine.core.encoder_cache import EncoderCache
from radixlm.engine.core.media_preprocessor import MediaPreprocessor
from radixlm.engine.core.output_processor import OutputProcessor
from radixlm.engine.core.pending_requests import PendingRequests
from radixlm.engine.core.profiler import Profiler
from radixlm.engine.core.stats import EngineStats
from radixlm.engine.preload import importing
from radixlm.engine.ranks.broadcast import RankBroadcaster
from radixlm.engine.supervisor import Supervisor
from radixlm.grammar.compiler import GrammarCompiler
from radixlm.kv_cache import KVCache
from radixlm.models.registry import open_model
from radixlm.scheduler import Scheduler, SchedulerLimits
from radixlm.scheduler.drafts import DraftPlanner
from radixlm.speculative.acceptance_rate import DraftModelEstimator, HeadEstimator
from radixlm.speculative.combined import CombinedEstimator
from radixlm.speculative.ngram import NgramEstimator
from radixlm.text.detokenizer import Detokenizer
from radixlm.types import Command, EngineInfo
from radixlm.worker.startup import WorkerSetup, build_worker


@torch.inference_mode()
def build_core(args: ServerArgs, detokenizer: Detokenizer | None, supervisor: Supervisor | None = None) -> EngineCore:
    with importing():
        checkpoint = open_model(args)
    inbox: SimpleQueue[list[Command]] = SimpleQueue()
    ranks = RankBroadcaster(args, partial(inbox.put, []), supervisor or Supervisor()) if args.num_ranks > 1 else None
    with ranks.closing_on_error() if ranks else nullcontext(), ConnectorBuilder(args) as connectors:
        return _build(args, checkpoint, detokenizer, inbox, ranks, connectors)


def _build(
    args: ServerArgs,
    checkpoint: Checkpoint,
    detokenizer: Detokenizer | None,
    inbox: SimpleQueue[list[Command]],
    ranks: RankBroadcaster | None,
    connectors: ConnectorBuilder,
) -> EngineCore:
    group, wake = ranks.join() if ranks else None, partial(inbox.put, [])
    setup = build_worker(args, checkpoint, group)
    worker, scheduler, ready = setup.worker, create_scheduler(args, setup), _describe(args, checkpoint, setup)
    outputs = OutputProcessor(scheduler, detokenizer)
    admin = AdminCommands(args, checkpoint.config, setup, scheduler, outputs, ranks, wake)
    scheduler.connectors += connectors.build(checkpoint, setup, group, scheduler.caches, admin, wake)
    if group:
        group.begin()

    encoder, tokenizer = setup.encoder, detokenizer.tokenizer if detokenizer else None
    encoder_cache = EncoderCache(encoder, worker.media, wake) if encoder and worker.media else None
    compiler = GrammarCompiler(tokenizer, ready.vocab_size, wake, jumps=not args.disable_jump_forward)
    return EngineCore(
        inbox=inbox,
        ready=ready,
        scheduler=scheduler,
        worker=worker,
        ranks=ranks,
        pending=PendingRequests(
            scheduler, admin, outputs, encoder_cache, compiler, detokenizer, args.max_queued_requests
        ),
        preprocessor=MediaPreprocessor(encoder, wake) if encoder else None,
        outputs=outputs,
        admin=admin,
        stats=EngineStats(scheduler, args.decode_log_interval),
        profiler=Profiler(setup.device),
        # A pipeline has other steps to compute meanwhile, and would need one more batch to plan ahead.
        overlaps=not args.disable_overlap_schedule and args.pp_size == 1 and _can_overlap(setup.device),
    )


def _can_overlap(device: torch.device) -> bool:
    """A CPU's step is over when it has been launched, so to plan ahead of it would only delay its outputs."""
    return device.type != "cpu"


def create_scheduler(args: ServerArgs, setup: WorkerSetup) -> Scheduler:
    sizes, reuse = setup.worker.sizes, args.keeps_prefixes and (setup.pooling is None or setup.pooling.reuses_prefixes)
    caches = [KVCache(setup.groups, sizes.page_size, reuse=reuse, dp_rank=i) for i in range(args.attention_dp_size)]
    preempts = args.enable_priority_scheduling and not args.disable_priority_preemption
    limits = SchedulerLimits(
        sizes.num_slots,
        sizes.chunk_tokens,
        args.schedule_conservativeness,
        max_held_steps=0 if args.enable_mixed_chunk else SchedulerLimits.max_held_steps,
        preemption_threshold=args.priority_scheduling_preemption_threshold if preempts else None,
        share_prefixes=not args.disable_shared_prefix_attention,
        whole_prompts=bool(setup.pooling and setup.pooling.is_two_way),
        caches_outputs=not args.enable_double_sparsity,
        num_lora_slots=args.max_loras_per_batch if args.uses_adapters else 0,
        snapshot_interval=args.mamba_track_interval,
        num_stages=args.pp_size,
    )
    return Scheduler(caches, limits, args.schedule_policy, _create_draft_planner(args, setup, caches))


def _create_draft_planner(args: ServerArgs, setup: WorkerSetup, caches: list[KVCache]) -> DraftPlanner | None:
    if (speculation := setup.speculation) is None:
        return None
    adapts, worker = not args.disable_adaptive_speculation, setup.worker
    costs = speculation.costs
    estimator: HeadEstimator | None = None
    if speculation.algorithm == "STANDALONE":
        estimator = DraftModelEstimator(costs, caches, worker.sizes.chunk_tokens, adapts=adapts)
    elif speculation.algorithm != "NGRAM":
        estimator = HeadEstimator(costs)
    if estimator and not adapts:
        return DraftPlanner(estimator, speculation.limits, None)
    ngrams = NgramEstimator(worker.runner.model.embedding.num_outputs[0], archives=caches[0].reuse)
    combined = CombinedEstimator(estimator, ngrams, costs, speculation.drafter_depth) if estimator else ngrams
    return DraftPlanner(combined, speculation.limits, costs if adapts else None)


def _describe(args: ServerArgs, checkpoint: Checkpoint, setup: WorkerSetup) -> EngineInfo:
    config, sizes = checkpoint.config, setup.worker.sizes
    num_pool_tokens = max(group.num_pages for group in setup.groups if not group.is_recurrent) * sizes.page_size
    return EngineInfo(
        model_type=config.model_type,
        architectures=list(config.architectures or []),
        vocab_size=checkpoint.text_config.vocab_size,
        hidden_size=checkpoint.text_config.hidden_size,
        eos_token_ids=checkpoint.eos_token_ids,
        sampling_defaults=checkpoint.sampling_defaults,
        context_length=sizes.context_length,
        max_length=min(sizes.context_length, num_pool_tokens),
        num_pool_tokens=num_pool_tokens * args.attention_dp_size,
        memory_bytes=setup.memory_bytes,
        pooling=setup.pooling.description if setup.pooling else None,
        markers=setup.encoder.tower.markers if setup.encoder else {},
        num_routed_values=setup.worker.routed_experts.num_values if setup.worker.routed_experts else 0,
        speech=setup.encoder.tower.speech if setup.encoder else None,
        needs_token_ids=setup.worker.runner.model.needs_token_ids,
        has_snapshots=setup.groups[-1].is_recurrent,
        chosen={
            "device": setup.device.type,
            "dtype": str(setup.dtype).removeprefix("torch."),
            "context_length": sizes.context_length,
            "page_size": sizes.page_size,
            "max_running_requests": sizes.num_slots,
            "chunked_prefill_size": sizes.chunk_tokens,
            "cuda_graph_max_bs": max(sizes.graph_sizes, default=0),
            **({"max_mamba_cache_size": sizes.num_states} if sizes.num_states else {}),
            **({"speculative_algorithm": args.speculative_algorithm or "NEXTN"} if setup.speculation else {}),
        },
    )
