"""How large to make steps, tables and pools, where the user has not said."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass

import torch

from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.runner.graphs import default_sizes
from radixlm.runner.groups import Group
from radixlm.runner.hardware import GIB

# For a GPU with less than so many GiB: tokens in a chunk, and the largest graph.
GPU_TIERS = ((20, 2048, 64), (35, 2048, 128), (60, 4096, 256), (160, 8192, 512), (float("inf"), 16384, 512))
WINDOW_SHARE = 0.8  # a windowed group's pool holds this share of the tokens that an unwindowed one does


@dataclass(frozen=True)
class Sizes:
    context_length: int
    page_size: int
    num_slots: int
    chunk_tokens: int
    graph_sizes: list[int]


def choose_sizes(args: ServerArgs, context_length: int, device: torch.device, total_bytes: int) -> Sizes:
    if device.type == "cuda":
        chunk_tokens, largest_graph = next(sizes for limit, *sizes in GPU_TIERS if total_bytes < limit * GIB)
        page_size, num_slots = 16, 2 * largest_graph
    else:
        page_size, num_slots, chunk_tokens, largest_graph = 1, 64, 512, 0
    # The token table has a row as long as the context for each slot; keep it to a small share of the memory.
    num_slots = args.max_running_requests or max(min(num_slots, total_bytes // 64 // (4 * context_length)), 16)
    if args.chunked_prefill_size is not None:
        chunk_tokens = args.chunked_prefill_size if args.chunked_prefill_size > 0 else args.max_prefill_tokens

    graph_sizes = []
    if largest_graph and not args.disable_cuda_graph:
        wanted = args.cuda_graph_bs or default_sizes(args.cuda_graph_max_bs or largest_graph)
        graph_sizes = sorted({min(size, num_slots) for size in wanted})
    return Sizes(
        context_length, args.page_size or page_size, num_slots, min(chunk_tokens, args.max_prefill_tokens), graph_sizes
    )


def count_window_tokens(window: int, chunk_tokens: int, page_size: int) -> int:
    """The least that a windowed pool must hold for one sequence: its window, two chunks in flight, and part pages."""
    return window + 2 * chunk_tokens + 3 * page_size


def divide_memory(
    num_bytes: int, max_tokens: int | None, groups: list[Group], dtype: torch.dtype, sizes: Sizes
) -> list[int]:
    """The number of pages for each group."""
    windows = [min(group.cache.window or sizes.context_length, sizes.context_length) for group in groups]
    shares = [1.0 if window == max(windows) else WINDOW_SHARE for window in windows]
    costs = [group.bytes_per_token(dtype) for group in groups]
    floors = [count_window_tokens(window, sizes.chunk_tokens, sizes.page_size) for window in windows]

    def spread(num_tokens: int) -> list[int]:
        counts = (min(max(int(num_tokens * s), floor), num_tokens) for s, floor in zip(shares, floors, strict=True))
        return [count // sizes.page_size for count in counts]

    def cost(num_tokens: int) -> int:
        return sizes.page_size * sum(pages * each for pages, each in zip(spread(num_tokens), costs, strict=True))

    most = min(max_tokens or 1 << 30, 1 << 30)
    num_pages = spread(max(bisect_right(range(most + 1), num_bytes, key=cost) - 1, 0))
    if min(num_pages) * sizes.page_size < 2:
        if max_tokens and cost(max_tokens) <= num_bytes:
            raise StartupError(f"--max-total-tokens {max_tokens} is too small for pages of {sizes.page_size}; raise it")
        raise StartupError(
            "no memory is left for the KV cache; free some, raise --mem-fraction-static, "
            "lower --chunked-prefill-size or use a smaller model"
        )
    return num_pages
