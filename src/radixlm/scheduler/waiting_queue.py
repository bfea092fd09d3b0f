"""The waiting sequences, and the order in which they are offered for admission.

The first few requests of an API call are ordered like separate ones. The rest queue behind every other call's first
few, so a call with a large `n` or a long list of prompts delays nobody by more than that.

Under every policy the oldest sequence is overtaken at most `PATIENCE` times, so a request with k others ahead of it
starts within (k + 1) * (PATIENCE + 1) admissions. A retracted sequence counts as the oldest.

Others may pass a sequence whose LoRA adapter has no free slot, within the same bound. Then nothing starts before it
does, and the running sequences free a slot by ending.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Collection, Iterator
from itertools import islice

from radixlm.kv_cache import KVCache
from radixlm.scheduler.sequence import Sequence

PATIENCE = 16
MAX_OFFERS = 256  # bounds the work of one step, however long the queue


class WaitingQueue:
    def __init__(self, policy: str, caches: list[KVCache], running: Collection[Sequence], num_lora_slots: int) -> None:
        """`running` is the scheduler's own."""
        self.num_tokens = 0
        self.is_closed = False  # to the sequences that have never run
        self.pinned_adapters: set[int] = set()  # which keep a slot; fewer than there are slots
        self._policy, self._caches, self._running, self._num_lora_slots = policy, caches, running, num_lora_slots
        self._by_age: OrderedDict[Sequence, None] = OrderedDict()  # a dict would scan past its deleted keys
        self._by_rank: list[Sequence] = []
        self._retracted: dict[Sequence, None] = {}
        self._num_overtakes = 0

    def __len__(self) -> int:
        return len(self._by_age)

    @property
    def has_retracted(self) -> bool:
        return bool(self._retracted)

    def add(self, seq: Sequence) -> None:
        self.num_tokens += len(seq.tokens)
        self._by_age[seq] = None
        insort(self._by_rank, seq, key=self.rank)
        if seq.num_retractions:
            self._retracted[seq] = None
            self._by_age.move_to_end(seq, last=False)

    def remove(self, seq: Sequence) -> None:
        self.num_tokens -= len(seq.tokens)
        self._num_overtakes = 0 if seq is next(iter(self._by_age)) else self._num_overtakes + 1
        del self._by_age[seq], self._by_rank[bisect_left(self._by_rank, self.rank(seq), key=self.rank)]
        self._retracted.pop(seq, None)

    def peek(self, count: int) -> list[Sequence]:
        """The next few, if the cache is left out of account."""
        return self._by_rank[:count]

    def offers(self) -> Iterator[Sequence]:
        """Candidates, best first. The caller may remove each one as it gets it."""
        return self._limit_adapters(self._order()) if self._num_lora_slots else self._order()

    def rank(self, seq: Sequence) -> tuple[int, int, int]:
        """Lower goes first."""
        return -seq.request.priority if self._policy == "priority" else 0, seq.round, seq.arrival

    def _order(self) -> Iterator[Sequence]:
        if self.is_closed:
            yield from list(islice(reversed(self._retracted), MAX_OFFERS))
            return
        chosen = self.peek(MAX_OFFERS)
        if self._policy == "lpm":
            chosen.sort(key=lambda seq: (seq.round > 0, not seq.num_retractions, -self._count_cached(seq)))
        for seq in chosen:
            if self._num_overtakes >= PATIENCE and self._by_age:
                yield next(iter(self._by_age))
            if seq in self._by_age:
                yield seq

    def _limit_adapters(self, offers: Iterator[Sequence]) -> Iterator[Sequence]:
        in_use = {seq.request.adapter for seq in self._running} - {0}
        for seq in offers:
            adapter = seq.request.adapter
            has_slot = not adapter or adapter in in_use
            if has_slot or len(in_use | self.pinned_adapters | {adapter}) <= self._num_lora_slots:
                yield seq
                if adapter and seq in self._running:
                    in_use.add(adapter)
            elif seq.num_retractions or self._num_overtakes >= PATIENCE:
                return

    def _count_cached(self, seq: Sequence) -> int:
        return max(seq.match(cache).num_tokens for cache in self._caches)
