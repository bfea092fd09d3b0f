"""Chooses the running sequence to retract: when the KV pool runs out, or for a waiting request with a better claim."""

from collections import defaultdict
from collections.abc import Mapping

from radixlm.kv_cache import Allocation, KVCache
from radixlm.scheduler.sequence import Sequence

MIN_PROGRESS_TOKENS = 16  # that a retracted sequence generates before a higher priority may preempt it again

Running = Mapping[Sequence, Allocation]  # in order of admission


def choose_for_pages(caches: list[KVCache], running: Running, ends: list[tuple[Allocation, int]]) -> Sequence | None:
    """One of a cache in which the allocations cannot all grow to their ends. Never its oldest, which thus finishes."""
    for cache in caches if ends else ():
        num_needed = sum(cache.count_pages(end) - alloc.num_pages for alloc, end in ends if alloc.cache is cache)
        if num_needed > cache.count_available():
            oldest, *others = (seq for seq, alloc in running.items() if alloc.cache is cache)
            return min(reversed(others), key=_get_priority, default=oldest)
    return None


def list_for_priority(waiting: Sequence, running: Running, threshold: int) -> list[Sequence]:
    """Those whose priority is lower by more than the threshold: the lowest first, and of those the newest."""
    lower = (
        seq
        for seq in reversed(list(running))
        if waiting.request.priority - seq.request.priority > threshold
        and (not seq.num_retractions or len(seq.tokens) >= seq.retracted_at + MIN_PROGRESS_TOKENS)
    )
    return sorted(lower, key=_get_priority)


def list_for_call(waiting: Sequence, running: Running, share: int) -> list[Sequence]:
    """Those that other API calls run beyond their share: the largest call's first, and of those the newest."""
    calls = defaultdict(list)
    for seq in running:
        if seq.call != waiting.call and seq.request.priority <= waiting.request.priority:
            calls[seq.call].append(seq)
    return [seq for own in sorted(calls.values(), key=len, reverse=True) for seq in reversed(own[share:])]


def _get_priority(seq: Sequence) -> int:
    return seq.request.priority
