"""From settings to a warm `Runner`: load, compile, measure scratch memory, size the pools, capture graphs."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.distributed import Whole
from radixlm.errors import StartupError
from radixlm.hardware import GIB, choose_device, choose_dtype, measure_memory
from radixlm.kernels import Kernels, choose_kernels
from radixlm.kernels.operands import Frequencies, Layout
from radixlm.layers import Decoder
from radixlm.model_loader.reload import WeightUpdater
from radixlm.model_runner.cpu_replay import accelerate
from radixlm.model_runner.dp_attention import TeamForward
from radixlm.model_runner.kv_pools import form_groups
from radixlm.model_runner.lora_slots import Seats
from radixlm.model_runner.model_runner import Forward
from radixlm.model_runner.recurrent_states import allocate_states, count_state_bytes, find_recurrent
from radixlm.model_runner.sizing import Sizes, choose_sizes, divide_memory, fit_states
from radixlm.model_runner.slot_tables import create_tables
from radixlm.model_runner.warmup import decode_layouts
from radixlm.models.pooling import PoolingModel
from radixlm.worker.extension import Extension
from radixlm.worker.host_pools import view_pages
from radixlm.worker.load_model import Loading
from radixlm.worker.media_encoder import Encoder
from radixlm.worker.model_spec import build_model
from radixlm.worker.sleep import Residency
from radixlm.worker.worker import Runner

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
    weights: WeightUpdater | None  # if they can be updated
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
    device = choose_device(args)  # first, since building a tied model downloads its weights
    purpose = build_model(args, checkpoint, shard)
    purpose.check(args, device)
    model, dtype = purpose.model, choose_dtype(args, checkpoint.config, device)
    kernels = shard.connect(choose_kernels(device, dtype, args, checkpoint.scheme, checkpoint.config.dtype))

    # Settle the sizes and load the weights.
    free_at_start, total_bytes = measure_memory(device)
    (total_bytes,) = shard.least(total_bytes // shard.num_sharers)
    sizes = purpose.resize(choose_sizes(args, purpose.context_length, device, total_bytes))
    step_tokens, can_replay = purpose.count_step_tokens(sizes), purpose.can_replay and not args.cpu_offload_gb
    if not (can_replay and shard.can_capture):
        sizes = replace(sizes, graph_sizes=[])
    loading = Loading(args, purpose, extension, kernels, sizes.num_slots)
    loading.check_room(free_at_start)
    if state_bytes := -shard.least(-count_state_bytes(model))[0]:  # the most
        room = _estimate_pools(args, device, loading.num_bytes * shard.num_sharers) // shard.num_sharers
        sizes = fit_states(args, sizes, state_bytes, *shard.least(room))
    sizes = extension.resize(sizes, kernels)
    num_states = sizes.num_states + extension.num_states
    state_bytes *= num_states
    weights = loading.load(checkpoint)

    # Compile, by rehearsing in pools of one page.
    began = time.monotonic()
    shard.join(model)
    forward = _create_forward(model, kernels, sizes, len(extension.groups), shard)
    loading.connect(forward)
    states = allocate_states(model, num_states, device)
    forward.states = dict(zip(find_recurrent(model), states, strict=True))
    extension.connect(forward, states)
    rehearse = partial(extension.rehearse, purpose.create_runner(forward, forward), sizes, step_tokens)
    purpose.prepare(kernels, forward, rehearse)

    # Give the pools the memory that is left.
    encoder = purpose.create_encoder(args) if shard.is_first else None
    untouched = state_bytes if device.type == "cpu" else 0  # the system still counts these as free
    pool_bytes = _find_spare_memory(device, rehearse) // shard.num_sharers
    pool_bytes -= untouched + (encoder.reserved_bytes if encoder else 0)
    max_tokens = args.max_total_tokens or purpose.count_useful_tokens(sizes)
    if args.mem_fraction_static is not None:
        allowed = int(total_bytes * args.mem_fraction_static) - loading.num_bytes - state_bytes
        pool_bytes = min(allowed, pool_bytes if device.type == "cuda" else measure_memory(device)[0] - untouched)
    elif max_tokens is None:
        max_tokens = sizes.num_slots * sizes.context_length + sizes.page_size  # every slot at full length
    groups = forward.groups + extension.groups
    num_pages = shard.least(*divide_memory(pool_bytes, max_tokens, groups, kernels.cache_dtype, sizes))
    forward.allocate_pools(num_pages[: len(forward.groups)], sizes.page_size)
    pool_bytes = sum(layer.nbytes for pool in forward.pools for layer in pool) + extension.allocate(num_pages[-1])

    # Capture the graphs.
    def speed_up() -> Callable[[Layout], torch.Tensor]:
        layouts = decode_layouts(sizes.graph_sizes, sizes.context_length, sizes.num_slots)
        return accelerate(forward, list(layouts)) if can_replay else forward

    free_before_graphs, _ = measure_memory(device)
    runner = purpose.create_runner(forward, speed_up())
    extension.capture()
    graph_bytes = max(free_before_graphs - measure_memory(device)[0], 0) if device.type == "cuda" else 0
    if device.type == "cuda":  # once more, so that the allocator holds a step's memory before the first request
        extension.rehearse(runner, sizes, step_tokens)

    logger.info(
        "Warmed up in %.1f s; the KV pool holds %d tokens in %.2f GiB",
        *(time.monotonic() - began, max(num_pages) * sizes.page_size, pool_bytes / GIB),
    )
    return runner, Setup(
        device=device,
        dtype=dtype,
        sizes=sizes,
        pools=[(count, group.cache.window) for count, group in zip(num_pages, groups, strict=True)],
        rope=forward.rope,
        memory_bytes={"weight": loading.num_bytes, "kvcache": pool_bytes + state_bytes, "graph": graph_bytes},
        pooling=purpose.pooling,
        encoder=encoder,
        seats=loading.seats,
        weights=weights,
        residency=Residency(runner, forward, speed_up),
        pages=list(map(view_pages, forward.groups, forward.pools)) if args.num_ranks == 1 else [],
    )


def _create_forward(model: Decoder, kernels: Kernels, sizes: Sizes, num_other_groups: int, shard: Whole) -> Forward:
    groups, device = form_groups(model), kernels.device
    num_groups = len(groups) + num_other_groups
    tables = create_tables(sizes.num_slots, sizes.context_length, num_groups, sizes.page_size, device)
    given = model, kernels, tables, groups, model.rope.frequencies(sizes.context_length, device)
    forward = Forward(*given) if shard.team is None else TeamForward(*given, team=shard.team)
    forward.allocate_pools([1] * len(groups), sizes.page_size)
    return forward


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
