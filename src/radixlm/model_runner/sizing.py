"""Chooses the sizes of steps, tables and KV pools that the flags leave open."""

import logging
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import partial

import torch

from radixlm.config import ServerArgs
from radixlm.errors import MemoryShortage, StartupError
from radixlm.hardware import GIB
from radixlm.model_runner.cuda_graphs import default_sizes

logger = logging.getLogger(__name__)

# For a GPU with less than so many GiB: tokens in a chunk, and the largest graph.
GPU_TIERS = ((20, 2048, 64), (35, 2048, 128), (60, 4096, 256), (160, 8192, 512), (float("inf"), 16384, 512))
WINDOW_SHARE = 0.8  # a windowed group's pool holds this share of the tokens that an unwindowed one does
MAX_WINDOW_RATIO = 9  # but they take at most so many times the others' memory, which sets the longest context
STATES_PER_SLOT = 3  # a running sequence has a live state, a snapshot in its prompt and one in its output
SPARE_SNAPSHOTS = 64  # beyond those, if there is memory, for the prefixes of requests that have ended


@dataclass(frozen=True)
class WorkerSizes:
    context_length: int
    page_size: int
    num_slots: int
    chunk_tokens: int
    graph_sizes: list[int]
    num_states: int = 0  # of recurrent layers: a live one for each slot, then the snapshots


def choose_sizes(args: ServerArgs, context_length: int, device: torch.device, total_bytes: int) -> WorkerSizes:
    if device.type == "cuda":
        chunk_tokens, largest_graph = next(sizes for limit, *sizes in GPU_TIERS if total_bytes < limit * GIB)
        page_size, num_slots = 16, 2 * largest_graph
    else:
        # A new request waits for up to two steps, and a chunk of this size already keeps the cores busy.
        page_size, num_slots, chunk_tokens, largest_graph = 1, 64, 128, 0
    page_size = args.page_size or page_size
    # The token table has a row as long as the context for each slot; keep it to a small share of the memory.
    num_slots = args.max_running_requests or max(min(num_slots, total_bytes // 64 // (4 * context_length)), 16)
    if (table_bytes := 4 * num_slots * (context_length + context_length // page_size)) > total_bytes // 2:
        raise StartupError(
            f"the token tables for {num_slots} requests of {context_length} tokens would take "
            f"{table_bytes / GIB:.1f} GiB; lower --context-length or --max-running-requests"
        )
    if args.chunked_prefill_size is not None:
        chunk_tokens = args.chunked_prefill_size if args.chunked_prefill_size > 0 else args.max_prefill_tokens

    graph_sizes = []
    if largest_graph and not args.disable_cuda_graph:
        wanted = args.cuda_graph_bs or default_sizes(args.cuda_graph_max_bs or largest_graph)
        graph_sizes = sorted({min(size, num_slots) for size in wanted})
    chunk_tokens = min(chunk_tokens, args.max_prefill_tokens)
    return WorkerSizes(context_length, page_size, num_slots, chunk_tokens, graph_sizes)


def fit_states(args: ServerArgs, sizes: WorkerSizes, state_bytes: int, pool_bytes: int) -> WorkerSizes:
    """For a model with recurrent layers. Its states take a share of `pool_bytes`, and that may limit the slots."""
    reuses, asked = args.keeps_prefixes, args.max_running_requests
    most = pool_bytes // state_bytes - 1  # the pages need something too
    num_states = args.max_mamba_cache_size
    if num_states is None:
        ratio = args.mamba_full_memory_ratio
        share = min(int(most * ratio / (1 + ratio)), STATES_PER_SLOT * sizes.num_slots + SPARE_SNAPSHOTS)
        num_states = max(share, min(asked * 4 // 3 if asked and reuses else asked or 1, most * 4 // 5), 1)
    if num_states > most:
        advice = f"lower --max-mamba-cache-size to {most}" if most > 0 else "free some, or use a smaller model"
        raise MemoryShortage(f"there is too little memory for states of {state_bytes / 2**20:.1f} MiB each; {advice}")

    room = num_states if not reuses else num_states - num_states // 4 if asked else num_states // STATES_PER_SLOT
    num_slots = min(sizes.num_slots, max(room, 1))
    if asked and num_slots < asked:
        logger.warning("%d states let only %d requests run at once; raise --max-mamba-cache-size", num_states, room)
    num_states = num_states if reuses else num_slots
    logger.info(
        "Recurrent layers hold %d running requests and %d snapshots in %.2f GiB",
        *(num_slots, num_states - num_slots, num_states * state_bytes / GIB),
    )
    graph_sizes = sorted({min(size, num_slots) for size in sizes.graph_sizes})
    return replace(sizes, num_slots=num_slots, num_states=num_states, graph_sizes=graph_sizes)


def count_window_tokens(window: int, chunk_tokens: int, page_size: int) -> int:
    """The least that a windowed pool must hold for one sequence: its window, two chunks in flight, and part pages."""
    return window + 2 * chunk_tokens + 3 * page_size


def share_memory(num_bytes: int, num_models: int, groups: list[tuple[int, int | None]], sizes: WorkerSizes) -> int:
    """One model's part of the memory for KV pools. It is never cut below what one request of full length needs."""
    whole_context = (sizes.context_length + sizes.page_size) * sum(bytes_per_token for bytes_per_token, _ in groups)
    return max(num_bytes // num_models, min(num_bytes, whole_context))


def divide_memory(
    num_bytes: int, max_tokens: int | None, groups: list[tuple[int, int | None]], sizes: WorkerSizes
) -> list[int]:
    """The number of pages for each group, which is given as its bytes per token and its window."""
    windows = [min(window or sizes.context_length, sizes.context_length) for _, window in groups]
    costs = [bytes_per_token for bytes_per_token, _ in groups]
    windowed = sum(each for each, window in zip(costs, windows, strict=True) if window < max(windows))
    most_share = MAX_WINDOW_RATIO * (sum(costs) - windowed) / max(windowed, 1) or 1.0  # a stage may have only windows
    shares = [1.0 if window == max(windows) else min(WINDOW_SHARE, most_share) for window in windows]
    floors = [count_window_tokens(window, sizes.chunk_tokens, sizes.page_size) for window in windows]

    def spread(num_tokens: int, least: int = 0) -> list[int]:
        counts = (max(int(num_tokens * share), floor, least) for share, floor in zip(shares, floors, strict=True))
        return [min(count, num_tokens) // sizes.page_size for count in counts]

    def cost(num_tokens: int, least: int = 0) -> int:
        return sizes.page_size * sum(pages * each for pages, each in zip(spread(num_tokens, least), costs, strict=True))

    most = min(max_tokens or 1 << 30, 1 << 30)
    num_tokens = max(bisect_right(range(most + 1), num_bytes, key=cost) - 1, 0)
    # Memory that `max_tokens` leaves over brings the windowed pools up to their usual share.
    least = bisect_right(range(int(num_tokens * WINDOW_SHARE) + 1), num_bytes, key=partial(cost, num_tokens)) - 1
    num_pages = spread(num_tokens, least)
    if min(num_pages) * sizes.page_size < 2:
        if max_tokens and cost(max_tokens) <= num_bytes:
            raise StartupError(f"--max-total-tokens {max_tokens} is too small for pages of {sizes.page_size}; raise it")
        raise MemoryShortage(
            "no memory is left for the KV cache; free some, raise --mem-fraction-static, "
            "lower --chunked-prefill-size or use a smaller model"
        )
    return num_pages
