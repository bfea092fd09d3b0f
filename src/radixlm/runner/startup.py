"""From settings to a warm `Runner`: load, compile, measure scratch memory, size the pools, capture graphs."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.kernels import choose_kernels
from radixlm.kernels.operands import Frequencies, Layout
from radixlm.layers.weights import find_weighted
from radixlm.models import choose_family
from radixlm.models.hosted import HostedDecoder
from radixlm.models.loader import load_weights
from radixlm.models.pooling import PoolingModel, build_pooling
from radixlm.models.updates import Weights
from radixlm.models.vision.tower import VisionDecoder
from radixlm.parallel import Whole
from radixlm.runner.coordinates import MultimodalRope
from radixlm.runner.copier import view_pages
from radixlm.runner.encoder import Encoder
from radixlm.runner.extension import Extension
from radixlm.runner.features import VisionRunner, rehearse_two_way
from radixlm.runner.forward import Forward
from radixlm.runner.groups import form_groups
from radixlm.runner.hardware import GIB, choose_device, choose_dtype, measure_memory
from radixlm.runner.offload import Offload
from radixlm.runner.pooling import PoolingRunner
from radixlm.runner.rehearsal import decode_layouts
from radixlm.runner.replay import accelerate
from radixlm.runner.residency import Residency
from radixlm.runner.runner import Runner
from radixlm.runner.seats import Seats
from radixlm.runner.sizing import Sizes, choose_sizes, divide_memory, fit_states
from radixlm.runner.states import allocate_states, count_state_bytes, find_recurrent
from radixlm.runner.tables import create_tables
from radixlm.runner.teams import TeamForward

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """What start-up settled."""

    device: torch.device
    dtype: torch.dtype
    sizes: Sizes
    pools: list[tuple[int, int | None]]  # by cache group: its number of pages, and its window
    rope: Frequencies
    memory_bytes: dict[str, int]
    pooling: PoolingModel | None
    encoder: Encoder | None
    seats: Seats | None
    weights: Weights | None  # if they can be updated
    residency: Residency
    pages: list[torch.Tensor]  # the model's pools, by cache group: [page, layer, ...]; none with several ranks


def start(
    args: ServerArgs, checkpoint: Checkpoint, extension: Extension | None = None, shard: Whole | None = None
) -> tuple[Runner, Setup]:
    if args.num_ranks > 1 and shard is None:
        raise StartupError("this command runs a single rank; remove --tp-size and --pp-size, or measure a server")
    try:
        return _start(args, checkpoint, extension or Extension(), shard or Whole())
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "the GPU ran out of memory during start-up; free some, lower --mem-fraction-static or "
            "--chunked-prefill-size, or use a smaller model"
        ) from error


def _start(args: ServerArgs, checkpoint: Checkpoint, extension: Extension, shard: Whole) -> tuple[Runner, Setup]:
    if pooling := build_pooling(args, checkpoint):
        model, names, context_length = pooling.body, pooling.names, pooling.context_length
    else:
        family, context_length = choose_family(args, checkpoint), checkpoint.context_length
        model, names = family.build(checkpoint.config), family.find_names(checkpoint.config)
    names = shard.cut(model, names)
    tower = model.tower if isinstance(model, VisionDecoder) and not pooling else None
    create_runner: Callable[..., Runner] = partial(PoolingRunner, pooling=pooling) if pooling else Runner
    create_runner = partial(VisionRunner, tower=tower) if tower else create_runner
    device = choose_device(args)
    if args.enable_deterministic_inference and device.type == "cuda" and (tower or pooling):
        raise StartupError(
            f"--enable-deterministic-inference on a GPU does not cover {'pictures' if tower else 'pooling'}, "
            "where PyTorch adds in an order that depends on the step; leave it out"
        )
    dtype = choose_dtype(args, checkpoint.config, device)
    kernels = shard.connect(choose_kernels(device, dtype, args, checkpoint.scheme, checkpoint.config.dtype))
    free_at_start, total_bytes = measure_memory(device)
    (total_bytes,) = shard.least(total_bytes // shard.num_sharers)
    sizes = choose_sizes(args, context_length, device, total_bytes)
    run_tokens = min(tower.two_way_tokens, context_length) if tower else 0  # that no chunk may cut
    sizes = replace(sizes, chunk_tokens=max(sizes.chunk_tokens, run_tokens))
    is_two_way, step_tokens = bool(pooling and pooling.is_two_way), sizes.chunk_tokens
    if is_two_way:  # a prompt is never split, neither into chunks nor into a graph's single rows
        step_tokens = max(step_tokens, context_length)
    can_replay = not is_two_way and not isinstance(model, HostedDecoder) and not args.cpu_offload_gb
    if not (can_replay and shard.can_capture):
        sizes = replace(sizes, graph_sizes=[])
    seats = Seats(args, pooling or model, names, kernels, sizes.num_slots) if args.uses_adapters else None
    bytes_per_weight = dtype.itemsize if isinstance(model, HostedDecoder) else kernels.bytes_per_weight  # not packed
    extra = extension.declare(pooling or model)
    weighted = [part for _, part in find_weighted([model, extra])]
    weight_bytes = math.ceil(sum(part.count_weights() for part in weighted) * bytes_per_weight)
    offload = Offload(model, args.cpu_offload_gb * 10**9, bytes_per_weight, device) if args.cpu_offload_gb else None
    weight_bytes -= offload.saved_bytes if offload else 0
    if weight_bytes > free_at_start:
        raise StartupError(
            f"the weights need {weight_bytes / GIB:.1f} GiB and {device} has {free_at_start / GIB:.1f} GiB free; "
            f"free some, {'raise --cpu-offload-gb, ' * (device.type != 'cpu')}or use a smaller model"
        )
    if state_bytes := -shard.least(-count_state_bytes(model))[0]:  # the most
        (room,) = shard.least(_estimate_pools(args, device, weight_bytes * shard.num_sharers) // shard.num_sharers)
        sizes = fit_states(args, sizes, state_bytes, room)
    sizes = extension.resize(sizes, kernels)
    num_states = sizes.num_states + extension.num_states
    state_bytes *= num_states

    began = time.monotonic()
    on_loaded = offload.take if offload else None
    layers = load_weights(pooling or model, names, kernels, args, checkpoint.scheme, on_loaded, checkpoint.config.dtype)
    weights = Weights(model, layers, names, kernels) if layers and not pooling and not offload else None
    extension.load(kernels)
    weight_bytes = sum(part.count_bytes() for part in weighted) + (seats.count_bytes() if seats else 0)
    if offload:
        offload.connect()
        weight_bytes -= offload.saved_bytes
    logger.info("Loaded %.2f GiB of weights onto %s in %.1f s", weight_bytes / GIB, device, time.monotonic() - began)

    began = time.monotonic()
    shard.join(model)
    own_groups = form_groups(model)
    groups = own_groups + extension.groups
    tables = create_tables(sizes.num_slots, sizes.context_length, len(groups), sizes.page_size, device)
    given = model, kernels, tables, own_groups, model.rope.frequencies(sizes.context_length, device)
    forward = Forward(*given) if shard.team is None else TeamForward(*given, team=shard.team)
    forward.seats = seats
    if offload:
        forward.run = partial(model, tap=offload)
    forward.allocate_pools([1] * len(own_groups), sizes.page_size)
    states = allocate_states(model, num_states, device)
    forward.states = dict(zip(find_recurrent(model), states, strict=True))
    extension.connect(forward, states)
    run_rehearsal = partial(extension.rehearse, create_runner(forward, forward), sizes, step_tokens)
    if tower and tower.axes:
        forward.multimodal_rope = MultimodalRope(tower.axes, forward.rope, tables)
    kernels.prepare(run_rehearsal)
    if run_tokens:
        kernels.prepare(partial(rehearse_two_way, forward, run_tokens))

    encoder = Encoder(tower, args) if tower and shard.is_first else None
    untouched = state_bytes if device.type == "cpu" else 0  # the system still counts these as free
    pool_bytes = _find_spare_memory(device, run_rehearsal) // shard.num_sharers
    pool_bytes -= untouched + (encoder.reserved_bytes if encoder else 0)
    max_tokens = args.max_total_tokens
    if is_two_way and max_tokens is None:  # no page outlives its step, and two steps are in flight
        max_tokens = 2 * (step_tokens + sizes.num_slots * sizes.page_size)
    if args.mem_fraction_static is not None:
        allowed = int(total_bytes * args.mem_fraction_static) - weight_bytes - state_bytes
        pool_bytes = min(allowed, pool_bytes if device.type == "cuda" else measure_memory(device)[0] - untouched)
    elif max_tokens is None:
        max_tokens = sizes.num_slots * sizes.context_length + sizes.page_size  # every slot at full length
    num_pages = shard.least(*divide_memory(pool_bytes, max_tokens, groups, kernels.cache_dtype, sizes))
    forward.allocate_pools(num_pages[: len(own_groups)], sizes.page_size)
    pool_bytes = sum(layer.nbytes for pool in forward.pools for layer in pool) + extension.allocate(num_pages[-1])

    def speed_up() -> Callable[[Layout], torch.Tensor]:
        layouts = decode_layouts(sizes.graph_sizes, sizes.context_length, sizes.num_slots)
        return accelerate(forward, list(layouts)) if can_replay else forward

    free_before_graphs, _ = measure_memory(device)
    runner = create_runner(forward, speed_up())
    extension.capture()
    graph_bytes = max(free_before_graphs - measure_memory(device)[0], 0) if device.type == "cuda" else 0
    if device.type == "cuda":  # once more, so that the allocator holds a step's memory before the first request
        extension.rehearse(runner, sizes, step_tokens)

    logger.info(
        "Warmed up in %.1f s; the KV pool holds %d tokens in %.2f GiB",
        *(time.monotonic() - began, max(num_pages) * sizes.page_size, pool_bytes / GIB),
    )
    pools = [(count, group.cache.window) for count, group in zip(num_pages, groups, strict=True)]
    memory_bytes = {"weight": weight_bytes, "kvcache": pool_bytes + state_bytes, "graph": graph_bytes}
    pages = list(map(view_pages, own_groups, forward.pools)) if args.num_ranks == 1 else []
    upkeep = (seats, weights, Residency(runner, forward, speed_up), pages)
    return runner, Setup(device, dtype, sizes, pools, forward.rope, memory_bytes, pooling, encoder, *upkeep)


def _estimate_pools(args: ServerArgs, device: torch.device, weight_bytes: int) -> int:
    """The bytes that pages and states will have between them, before the weights are loaded."""
    free, total = measure_memory(device)
    spare = int((free - weight_bytes) * (0.8 if device.type == "cuda" or args.mem_fraction_static else 0.5))
    return min(spare, int(total * (args.mem_fraction_static or 1)) - weight_bytes)


def _find_spare_memory(device: torch.device, run_rehearsal: Callable[[], None]) -> int:
    """The bytes that the pools may take."""
    if device.type != "cuda":
        return measure_memory(device)[0] // 2  # the rest is for scratch memory and other programs
    torch.cuda.reset_peak_memory_stats(device)
    run_rehearsal()
    scratch = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    free, total = measure_memory(device)
    # As much again for fragmentation, and a margin for the graphs and for code that the driver loads on first use.
    return free - 2 * scratch - GIB // 2 - total // 50
