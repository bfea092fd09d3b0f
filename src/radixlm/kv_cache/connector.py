"""The interface through which KV pages leave a `KVCache` and come back: host memory, a disk or another server.

A request meets the methods in the order in which they are listed. Only the engine core's thread calls them, and the
default of each does nothing.
"""

from __future__ import annotations

from array import array
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple

from radixlm.kv_cache.radix_cache import Allocation, CacheHit, KVCache
from radixlm.plan import Copies, PageWrite
from radixlm.types import Finish, Logprob, Output, Request


class Prefetched(NamedTuple):
    dp_rank: int  # whose cache can load the pages
    prompt_logprobs: list[Logprob]  # that came with them


class KVConnector:
    @property
    def has_copies(self) -> bool:
        """Whether a plan is needed even if there is nothing to compute."""
        return False

    def add(self, request: Request) -> Request | Finish:
        """A request has arrived. Returns it as this server is to run it, or its refusal."""
        return request

    def prefetch(self, request: Request, namespace: Hashable) -> Future[Prefetched | Finish] | None:
        """Start a slow transfer, for which the request waits before it joins the scheduler's queue."""
        return None

    def fetch(self, cache: KVCache, request: Request, namespace: Hashable, tokens: array[int], limit: int) -> bool:
        """The request is about to start. Returns whether it should wait while more of its prefix is brought near.

        Other requests may pass it meanwhile. The connector wakes the engine core when it is worth asking again.
        """
        return False

    def look_up(self, cache: KVCache, namespace: Hashable, tokens: array[int], limit: int) -> int:
        """The length of the longest prefix of `tokens[:limit]` that `load` could put in `cache`."""
        return 0

    def load(self, cache: KVCache, namespace: Hashable, tokens: array[int], limit: int) -> None:
        """Put that prefix in `cache`, if there is room. It matches at once, though its copies are still to run."""

    def find_ticket(self, hit: CacheHit) -> int:
        """The ticket of the last copies that fill one of the hit's pages, or 0."""
        return 0

    def store(self, request: Request, alloc: Allocation, tokens: array[int], num_computed: int) -> None:
        """The pages of `tokens[:num_computed]` have been inserted into the allocation's cache."""

    def take_copies(self, writes: list[list[PageWrite]]) -> Copies | None:
        """The copies for the next plan, in which each cache's sequences gain the pages of its `writes`."""
        return None

    def release(self, output: Output) -> None:
        """A request has ended with this output, in whatever state it was."""

    def poll(self) -> None:
        """Collect the transfers that have finished. Called before every step, and before the core sleeps."""

    def read_usage(self) -> dict[str, Any]:
        """Its fields of the engine's `Status`."""
        return {}

    def evict_prefix(self, request: Request, namespace: Hashable, tokens: array[int]) -> None:
        """As `KVCache.evict_prefix`."""

    def flush(self) -> None:
        """As `KVCache.flush`."""

    def close(self) -> None:
        pass
