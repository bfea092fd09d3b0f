"""The waiting sequences, and the order in which they are offered for admission.

Retracted sequences go first. Under every policy the oldest of the others is overtaken at most `PATIENCE` times, so a
request with k others ahead of it starts within (k + 1) * (PATIENCE + 1) admissions.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from itertools import count, islice

from radixlm.cache import Cache
from radixlm.scheduler.sequence import Sequence

PATIENCE = 16
MAX_OFFERS = 256  # bounds the work of one step, however long the queue


class WaitingQueue:
    def __init__(self, policy: str, cache: Cache) -> None:
        self._policy = policy
        self._cache = cache
        # Oldest first, with their numbers. A dict would search for its first key past all that were deleted.
        self._arrived: OrderedDict[Sequence, int] = OrderedDict()
        self._numbers = count()
        self._by_priority: list[Sequence] = []  # the same under that policy, best first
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
            self._arrived[seq] = next(self._numbers)
            if self._policy == "priority":
                insort(self._by_priority, seq, key=self._rank)

    def remove(self, seq: Sequence) -> None:
        self.num_tokens -= len(seq.tokens)
        if seq.num_retractions:
            self._retracted.remove(seq)
        else:
            self._num_overtakes = 0 if seq is next(iter(self._arrived)) else self._num_overtakes + 1
            if self._policy == "priority":
                del self._by_priority[bisect_left(self._by_priority, self._rank(seq), key=self._rank)]
            del self._arrived[seq]

    def oldest(self, count: int) -> Iterator[Sequence]:
        """Of those that have never run."""
        return islice(self._arrived, count)

    def offers(self) -> Iterator[Sequence]:
        """Candidates, best first. The caller may remove each one as it gets it."""
        yield from self._retracted[::-1]
        for seq in self._choose():
            if self._num_overtakes >= PATIENCE and self._arrived:
                yield next(iter(self._arrived))
            if seq in self._arrived:
                yield seq

    def _choose(self) -> list[Sequence]:
        if self._policy == "priority":
            return self._by_priority[:MAX_OFFERS]
        chosen, match = list(self.oldest(MAX_OFFERS)), self._cache.match
        if self._policy == "lpm":
            chosen.sort(key=lambda seq: -match(seq.namespace, seq.tokens, seq.first_logit).num_tokens)
        return chosen

    def _rank(self, seq: Sequence) -> tuple[int, int]:
        return -seq.request.priority, self._arrived[seq]
