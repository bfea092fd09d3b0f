"""Chooses the running sequence to retract: when the KV pool runs out, or for a waiting request with a better claim."""

from collections import Counter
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
            return _find_least_urgent(others) or oldest
    return None


def choose_for_priority(waiting: Sequence, running: Running, threshold: int) -> Sequence | None:
    """One whose priority is lower by more than the threshold."""
    return _find_least_urgent(
        [
            seq
            for seq, alloc in running.items()
            if waiting.request.priority - seq.request.priority > threshold
            and waiting.request.replica in (None, alloc.cache.dp_rank)
            and (not seq.num_retractions or len(seq.tokens) >= seq.retracted_at + MIN_PROGRESS_TOKENS)
        ]
    )


def choose_for_call(waiting: Sequence, running: Running, share: int) -> Sequence | None:
    """The newest of another API call that has more than its share of running sequences."""
    for call, num_running in Counter(seq.call for seq in running).most_common(1):
        if num_running > share and call != waiting.call:
            victim = [seq for seq in running if seq.call == call][-1]
            return victim if victim.request.priority <= waiting.request.priority else None
    return None


def _find_least_urgent(sequences: list[Sequence]) -> Sequence | None:
    """The newest of those with the lowest priority."""
    return min(reversed(sequences), key=lambda seq: seq.request.priority, default=None)
