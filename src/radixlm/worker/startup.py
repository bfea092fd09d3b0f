"""Builds a warm `Worker`, in the same way on every rank: load, compile, measure scratch memory, size the KV pools,
and capture CUDA graphs."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.config.logit_processors import parse_processors
from radixlm.distributed import ModelSharding, ProcessGroup
from radixlm.errors import MemoryShortage, StartupError
from radixlm.hardware import GIB, choose_device, choose_dtype, measure_memory
from radixlm.kernels import choose_kernels
from radixlm.kv_cache.groups import CacheGroup
from radixlm.layers.weights import find_weighted
from radixlm.model_loader.reload import WeightUpdater
from radixlm.model_runner.kv_pools import group_layers
from radixlm.model_runner.model_runner import ModelRunner
from radixlm.model_runner.recurrent_states import allocate_states, count_state_bytes
from radixlm.model_runner.sizing import choose_sizes, divide_memory, fit_states, share_memory
from radixlm.model_runner.slot_tables import create_tables
from radixlm.models.pooling import PoolingModel
from radixlm.sampling.processors import LogitProcessors
from radixlm.speculative.speculation import Speculation
from radixlm.worker.host_sizing import create_host_pools
from radixlm.worker.load_model import WeightLoader, check_before_download
from radixlm.worker.media_encoder import MediaEncoder
from radixlm.worker.model_spec import ModelSpec, build_model
from radixlm.worker.own_head import load_own_head
from radixlm.worker.pipeline import Pipeline
from radixlm.worker.routed_experts import ExpertsLayout, RoutedExperts
from radixlm.worker.warmup import warm_up, warm_up_two_way
from radixlm.worker.weight_digest import WeightDigest
from radixlm.worker.worker import Worker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerSetup:
    """A worker, and what else start-up has built or settled."""

    worker: Worker
    device: torch.device
    dtype: torch.dtype
    groups: list[CacheGroup]
    memory_bytes: dict[str, int]
    pooling: PoolingModel | None
    speculation: Speculation | None
    encoder: MediaEncoder | None  # only on rank 0
    weights: WeightUpdater | None  # if they can be updated
    weight_digest: WeightDigest | None  # if pages leave this server
    channels_digest: str | None  # see `ModelSpec`


def build_worker(args: ServerArgs, checkpoint: Checkpoint, ranks: ProcessGroup | None = None) -> WorkerSetup:
    if args.num_ranks > 1 and ranks is None:
        raise StartupError("this command runs a single rank; remove --tp-size and --pp-size, or measure a server")
    try:
        return _build(args, checkpoint, ranks)
    except torch.OutOfMemoryError as error:
        raise MemoryShortage(
            "the GPU ran out of memory during start-up; free some, lower --mem-fraction-static or "
            "--chunked-prefill-size, or use a smaller model"
        ) from error


def _build(args: ServerArgs, checkpoint: Checkpoint, ranks: ProcessGroup | None) -> WorkerSetup:
    processors = LogitProcessors(parse_processors(args.logit_processors)) if args.logit_processors else None
    if not Path(args.model_path).exists():
        check_before_download(args, checkpoint, ModelSharding(ranks) if ranks else None)
    sharding = ModelSharding(ranks) if ranks else None
    minimum: Callable[..., list[int]] = ranks.minimum if ranks else lambda *numbers: list(numbers)
    spec, device = build_model(args, checkpoint, sharding), choose_device(args)
    _check_determinism(args, spec, device)
    speculation = None
    if args.speculative_algorithm:
        speculation = Speculation(args, checkpoint, spec.pooling or spec.model, spec.names, sharding)
    model, dtype = spec.model, choose_dtype(args, checkpoint.config, device)
    kernels = choose_kernels(device, dtype, args, checkpoint.scheme, checkpoint.config.dtype)
    kernels = sharding.connect(kernels) if sharding else kernels
    num_sharers, dp_rank = (sharding.num_sharers, sharding.dp_rank) if sharding else (1, None)

    # Settle the sizes and load the weights.
    free_at_start, total_bytes = measure_memory(device)
    (total_bytes,) = minimum(total_bytes // num_sharers)
    sizes = choose_sizes(args, spec.context_length, device, total_bytes)
    sizes = replace(sizes, chunk_tokens=max(sizes.chunk_tokens, spec.picture_tokens))
    if not spec.can_replay or (sharding and not sharding.can_capture):
        sizes = replace(sizes, graph_sizes=[])
    loader = WeightLoader(args, spec, speculation, kernels, sizes.num_slots)
    loader.check_room(free_at_start)
    (room,) = minimum(_estimate_pools(args, device, loader.num_bytes * num_sharers) // num_sharers)
    if state_bytes := -minimum(-count_state_bytes(model, kernels))[0]:  # the most
        sizes = fit_states(args, sizes, state_bytes, room)
    sizes = speculation.resize(sizes, kernels, room, state_bytes) if speculation else sizes
    if own_head := load_own_head(args, checkpoint, spec, kernels, sizes, room, state_bytes):
        speculation = own_head.speculation
        loader.add_loaded(speculation.layers)
    num_states = sizes.num_states + (speculation.num_spare_states if speculation else 0)
    state_bytes *= num_states
    weights = loader.load(checkpoint)

    # Compile, by warming up in pools of one page.
    began = time.monotonic()
    experts = _lay_out_experts(spec, minimum) if args.enable_return_routed_experts else None
    stage = None
    if sharding:
        sharding.add_collectives()
        tapped_layers = speculation.tapped_layers if speculation else ()
        stage = sharding.connect_stages(model, kernels, tapped_layers, max(sizes.graph_sizes, default=0))
    costs = [(each.count_bytes(kernels, sizes.page_size), each.cache.window) for each in group_layers(model)]
    num_own_groups = len(costs)
    if speculation and speculation.cache_groups:
        # No window, since a draft model may fall far behind. A rank drafts for all the data-parallel ones.
        draft_bytes = sum(each.count_bytes(kernels, sizes.page_size) for each in speculation.cache_groups)
        costs.append((draft_bytes * args.attention_dp_size, None))
    runner = ModelRunner(
        model,
        kernels,
        create_tables(sizes.num_slots, sizes.context_length, len(costs) + bool(experts), sizes.page_size, device),
        sizes.context_length,
        states=allocate_states(model, kernels, num_states),
        lora=loader.lora,
        dp_rank=dp_rank,
        mrope_axes=spec.tower.axes if spec.tower else None,
        taps=(loader.offloader,) if loader.offloader else (),
    )
    runner.allocate_pools([1] * num_own_groups, sizes.page_size)
    verifier = speculation.create_verifier(runner, sizes) if speculation else None
    worker = Worker(spec, runner, sizes, verifier, processors)
    if stage:
        worker.pipeline = Pipeline(stage, runner, verifier.drafter.features if verifier else None)
    if experts:
        max_rows = 2 * sizes.chunk_tokens + sizes.num_slots  # a picture that no chunk may cut can exceed the budget
        max_rows = max(max_rows, verifier.limits.max_rows if verifier else 0, *sizes.graph_sizes)
        worker.routed_experts = RoutedExperts(runner, experts, sizes.page_size, max_rows, sharding)
    run_warm_up = partial(warm_up, worker, spec.count_step_tokens(sizes))
    kernels.prepare(run_warm_up)
    if spec.picture_tokens:
        kernels.prepare(partial(warm_up_two_way, runner, spec.picture_tokens))

    # Give the pools the memory that is left.
    encoder = MediaEncoder(spec.tower, args) if spec.tower and not (ranks and ranks.rank) else None
    untouched = state_bytes if device.type == "cpu" else 0  # the system still counts these as free
    pool_bytes = _find_spare_memory(device, run_warm_up) // num_sharers
    pool_bytes -= untouched + (encoder.reserved_bytes if encoder else 0)
    pool_bytes = own_head.enlarge_pools(pool_bytes) if own_head else pool_bytes
    max_tokens = args.max_total_tokens or spec.count_useful_tokens(sizes)
    if args.mem_fraction_static is not None:
        allowed = int(total_bytes * args.mem_fraction_static) - loader.num_bytes - state_bytes
        pool_bytes = min(allowed, pool_bytes if device.type == "cuda" else measure_memory(device)[0] - untouched)
    elif max_tokens is None:
        max_tokens = sizes.num_slots * sizes.context_length + sizes.page_size  # every slot at full length
    if experts:
        costs.insert(num_own_groups, (experts.num_values * torch.int16.itemsize, None))
    if args.max_loaded_models and not (args.mem_fraction_static or args.max_total_tokens):
        pool_bytes = share_memory(pool_bytes, args.max_loaded_models, costs, sizes)
    num_pages = minimum(*divide_memory(pool_bytes, max_tokens, costs, sizes))
    draft_group = num_own_groups + bool(experts)
    groups = [CacheGroup(num_pages[i], window, is_draft=i == draft_group) for i, (_, window) in enumerate(costs)]
    if sizes.num_states:
        groups.append(CacheGroup(sizes.num_states - sizes.num_slots, is_recurrent=True))
    runner.allocate_pools(num_pages[:num_own_groups], sizes.page_size)
    if worker.verifier:
        worker.verifier.drafter.allocate_pools(num_pages[-1])
    if worker.routed_experts:
        worker.routed_experts.allocate_pool(num_pages[num_own_groups])
    pool_bytes = sum(pool.nbytes for pool in worker.pools)

    # Capture the graphs.
    free_before_graphs, _ = measure_memory(device)
    worker.capture_graphs()
    graph_bytes = max(free_before_graphs - measure_memory(device)[0], 0) if device.type == "cuda" else 0
    if device.type == "cuda":  # once more, so that the allocator holds a step's memory before the first request
        run_warm_up()
    logger.info(
        "Warmed up in %.1f s; the KV pool holds %d tokens in %.2f GiB",
        *(time.monotonic() - began, max(num_pages) * sizes.page_size, pool_bytes / GIB),
    )
    if args.has_host_tier:
        worker.host_pools = create_host_pools(args, spec, worker, groups, dp_rank or 0, minimum)
    drafter = speculation.layers if speculation and speculation.cache_groups else None  # else it shapes no page
    parts = [part for _, part in find_weighted([model, drafter])], model, runner.rope
    digest = WeightDigest(parts, loader.offloader, ranks) if args.exports_pages else None
    memory_bytes = {"weight": loader.num_bytes, "kvcache": pool_bytes + state_bytes, "graph": graph_bytes}
    return WorkerSetup(
        worker, device, dtype, groups, memory_bytes, spec.pooling, speculation, encoder, weights, digest,
        spec.channels_digest,
    )  # fmt: skip


def _check_determinism(args: ServerArgs, spec: ModelSpec, device: torch.device) -> None:
    if args.enable_deterministic_inference and device.type == "cuda" and (spec.pooling or spec.tower):
        raise StartupError(
            f"--enable-deterministic-inference on a GPU does not cover {'pooling' if spec.pooling else 'pictures'}, "
            "where PyTorch adds in an order that depends on the step; leave it out"
        )


def _lay_out_experts(spec: ModelSpec, minimum: Callable[..., list[int]]) -> ExpertsLayout:
    layout = ExpertsLayout.of(list(spec.model.blocks))
    top_k = -minimum(-layout.top_k)[0]  # a pipeline stage may have only dense layers
    if spec.pooling or not top_k:
        raise StartupError(
            "--enable-return-routed-experts needs a mixture of experts that generates, in radixlm's own model code; "
            "leave it out"
        )
    return layout._replace(top_k=top_k)


def _estimate_pools(args: ServerArgs, device: torch.device, weight_bytes: int) -> int:
    """The bytes that pages and states will have between them, before the weights are loaded."""
    free, total = measure_memory(device)
    spare = int((free - weight_bytes) * (0.8 if device.type == "cuda" or args.mem_fraction_static else 0.5))
    return min(spare, int(total * (args.mem_fraction_static or 1)) - weight_bytes)


def _find_spare_memory(device: torch.device, run_warm_up: Callable[[], None]) -> int:
    """The bytes that the pools may take."""
    if device.type != "cuda":
        return measure_memory(device)[0] // 2  # the rest is for scratch memory and other programs
    torch.cuda.reset_peak_memory_stats(device)
    run_warm_up()
    scratch = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    free, total = measure_memory(device)
    # As much again for fragmentation, and a margin for the graphs and for code that the driver loads on first use.
    return free - 2 * scratch - GIB // 2 - total // 50
