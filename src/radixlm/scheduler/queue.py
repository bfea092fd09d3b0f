"""The waiting sequences, and the order in which they are offered for admission.

Retracted sequences go first. Under every policy the oldest of the others is overtaken at most `PATIENCE` times, so a
request with k others ahead of it starts within (k + 1) * (PATIENCE + 1) admissions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from heapq import nsmallest
from itertools import islice

from radixlm.cache import Cache
from radixlm.scheduler.sequence import Sequence

PATIENCE = 16
MAX_OFFERS = 256  # bounds the work of one step, however long the queue

Policy = Callable[[Iterator[Sequence], Cache], list[Sequence]]


def first_come(waiting: Iterator[Sequence], cache: Cache) -> list[Sequence]:
    return list(islice(waiting, MAX_OFFERS))


def longest_prefix(waiting: Iterator[Sequence], cache: Cache) -> list[Sequence]:
    oldest = islice(waiting, MAX_OFFERS)
    return sorted(oldest, key=lambda seq: -cache.match(seq.namespace, seq.tokens, seq.first_logit).num_tokens)


def highest_priority(waiting: Iterator[Sequence], cache: Cache) -> list[Sequence]:
    return nsmallest(MAX_OFFERS, waiting, key=lambda seq: -seq.request.priority)


POLICIES: dict[str, Policy] = {"fcfs": first_come, "lpm": longest_prefix, "priority": highest_priority}


class WaitingQueue:
    def __init__(self, policy: str, cache: Cache) -> None:
        self._rank = POLICIES[policy]
        self._cache = cache
        self._arrived: dict[Sequence, None] = {}  # oldest first
        self._retracted: list[Sequence] = []  # most recently admitted first
        self._num_overtakes = 0
        self.num_tokens = 0

    def __len__(self) -> int:
        return len(self._arrived) + len(self._retracted)

    def add(self, seq: Sequence) -> None:
        self.num_tokens += len(seq.tokens)
        if seq.num_retractions:
            self._retracted.append(seq)
        else:
            self._arrived[seq] = None

    def remove(self, seq: Sequence) -> None:
        self.num_tokens -= len(seq.tokens)
        if seq.num_retractions:
            self._retracted.remove(seq)
        else:
            self._num_overtakes = 0 if seq is next(iter(self._arrived)) else self._num_overtakes + 1
            del self._arrived[seq]

    def oldest(self, count: int) -> Iterator[Sequence]:
        """Of those that have never run."""
        return islice(self._arrived, count)

    def offers(self) -> Iterator[Sequence]:
        """Candidates, best first. The caller may remove each one as it gets it."""
        yield from self._retracted[::-1]
        for seq in self._rank(iter(self._arrived), self._cache):
            if self._num_overtakes >= PATIENCE and self._arrived:
                yield next(iter(self._arrived))
            if seq in self._arrived:
                yield seq
