"""The waiting sequences, and the order in which they are offered for admission.

A higher priority goes first. The first few requests of an API call are ordered like separate ones, and the rest queue
behind every other call's first few, so a call with a large `n` or a long list of prompts delays nobody by more than
that. The policy orders those that are equal in both.

The oldest sequence is overtaken at most `PATIENCE` times, not counting the times when an older prompt was using up the
steps' budget anyway. So every request starts within a bounded number of admissions.

Others may pass a sequence whose LoRA adapter has no free slot, within the same bound. Then nothing starts before it
does, and the running sequences free a slot by ending.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from radixlm.kv_cache import KVCache
from radixlm.scheduler.policies import POLICIES
from radixlm.scheduler.sequence import Sequence

PATIENCE = 16
MAX_OFFERS = 256  # bounds the work of one step, however long the queue
MAX_PASSING = 8  # the same, for the requests that may pass a long prompt


class SortedSequences:
    def __init__(self, key: Callable[[Sequence], Any]) -> None:
        """Keys are unique, and do not change while their sequences are in the list."""
        self.items: list[Sequence] = []
        self._key = key

    def add(self, seq: Sequence) -> None:
        insort(self.items, seq, key=self._key)

    def remove(self, seq: Sequence) -> None:
        del self.items[bisect_left(self.items, self._key(seq), key=self._key)]


class WaitingQueue:
    def __init__(
        self,
        policy: str,
        caches: list[KVCache],
        running: Collection[Sequence],
        num_lora_slots: int,
        look_up: Callable[[Sequence, KVCache], int],
    ) -> None:
        """`running` is the scheduler's own. `look_up` says how much of a sequence the connectors could load."""
        self.num_tokens = 0
        self.is_closed = False  # to the sequences that have never run
        self.pinned_adapters: set[int] = set()  # which keep a slot; fewer than there are slots
        self._policy, self._caches, self._look_up = POLICIES[policy], caches, look_up
        self._running, self._num_lora_slots = running, num_lora_slots
        self._by_age = SortedSequences(lambda seq: seq.arrival)
        self._by_rank = SortedSequences(lambda seq: (-seq.request.priority, seq.round, seq.arrival))
        self._by_work = SortedSequences(lambda seq: (-seq.request.priority, seq.round, seq.num_uncached, seq.arrival))
        self._retracted: dict[Sequence, None] = {}
        self._num_overtakes = 0

    def __len__(self) -> int:
        return len(self._by_age.items)

    @property
    def has_retracted(self) -> bool:
        return bool(self._retracted)

    def add(self, seq: Sequence) -> None:
        self.num_tokens += len(seq.tokens)
        seq.num_uncached = len(seq.tokens) if seq.round else self._count_uncached(seq)
        for order in self._by_age, self._by_rank, self._by_work:
            order.add(seq)
        if seq.num_retractions:
            self._retracted[seq] = None

    def remove(self, seq: Sequence, passed: Sequence | None = None) -> None:
        """`passed` is the prompt from whose share of a step it takes its first chunk."""
        self.num_tokens -= len(seq.tokens)
        if seq is (oldest := self._by_age.items[0]):
            self._num_overtakes = 0
        elif passed is None or passed.arrival >= oldest.arrival:
            self._num_overtakes += 1
        for order in self._by_age, self._by_rank, self._by_work:
            order.remove(seq)
        self._retracted.pop(seq, None)

    def peek(self, count: int) -> list[Sequence]:
        """The next few, if the policy is left out of account."""
        return self._by_rank.items[:count]

    def offer_all(self) -> Iterator[Sequence]:
        """Candidates, best first. The caller may remove each one as it gets it."""
        if self.is_closed:
            return self._limit_adapters(list(reversed(self._retracted))[:MAX_OFFERS])
        chosen = self.peek(MAX_OFFERS)
        if self._policy:
            chosen = self._policy(chosen, self._caches)
            chosen.sort(key=lambda seq: (-seq.request.priority, seq.round > 0, not seq.num_retractions))
        return self._limit_adapters(self._add_overdue(chosen))

    def offer_passing(self, long: Sequence, num_tokens: int) -> Iterator[Sequence]:
        """The same, of those that may go ahead of a sequence with so many tokens left to compute."""
        if self.is_closed:
            return iter(())
        if long in self._running:  # what it has computed so far may have made others short
            for seq in self.peek(MAX_PASSING):
                self._recount(seq)
        shortest = (seq for seq in self._by_work.items[:MAX_PASSING] if seq.passes(long, num_tokens))
        checked = (seq for seq in shortest if self._recount(seq).passes(long, num_tokens))
        return self._limit_adapters(self._add_overdue(checked))

    def has_lora_slot(self, adapter: int, in_use: set[int]) -> bool:
        if not adapter or adapter in in_use:
            return True
        return len((in_use | self.pinned_adapters | {adapter}) - {0}) <= self._num_lora_slots

    def _add_overdue(self, offers: Iterable[Sequence]) -> Iterator[Sequence]:
        for seq in offers:
            if self._num_overtakes >= PATIENCE and self:
                yield self._by_age.items[0]
            if seq not in self._running:
                yield seq

    def _limit_adapters(self, offers: Iterable[Sequence]) -> Iterator[Sequence]:
        in_use = {seq.request.adapter for seq in self._running} if self._num_lora_slots else set()
        for seq in offers:
            adapter = seq.request.adapter
            if self.has_lora_slot(adapter, in_use):
                yield seq
                if adapter and seq in self._running:
                    in_use.add(adapter)
            elif seq.num_retractions or self._num_overtakes >= PATIENCE:
                return

    def _recount(self, seq: Sequence) -> Sequence:
        if not seq.round and seq not in self._running:
            self._by_work.remove(seq)
            seq.num_uncached = self._count_uncached(seq)
            self._by_work.add(seq)
        return seq

    def _count_uncached(self, seq: Sequence) -> int:
        hits = (max(seq.match(cache).num_tokens, self._look_up(seq, cache)) for cache in self._caches)
        return len(seq.tokens) - max(hits)
