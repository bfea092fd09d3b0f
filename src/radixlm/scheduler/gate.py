"""A queue that holds sequences back: those whose adapter has no seat, or all while the weights wait to change.

Others may pass a sequence that waits for a seat, until the queue's patience runs out. Then nothing starts before it
does, and the running sequences free a seat by ending.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from radixlm.kv_cache import Cache
from radixlm.scheduler.sequence import Sequence
from radixlm.scheduler.waiting_queue import PATIENCE, WaitingQueue


class GatedQueue(WaitingQueue):
    def __init__(self, policy: str, cache: Cache, running: Collection[Sequence], num_seats: int) -> None:
        """`running` is the scheduler's own. `num_seats` is 0 if there are no adapters."""
        super().__init__(policy, cache)
        self.pinned: set[int] = set()  # the adapters that keep a seat; fewer than there are seats
        self._running = running
        self._num_seats = num_seats

    @property
    def has_started(self) -> bool:
        """Whether any sequence is under way: running, or retracted."""
        return bool(self._running or self._retracted)

    def offers(self) -> Iterator[Sequence]:
        offers = super().offers()
        return self._screen(offers) if self._num_seats else offers

    def _screen(self, offers: Iterator[Sequence]) -> Iterator[Sequence]:
        in_use = {seq.request.adapter for seq in self._running} - {0}
        for seq in offers:
            adapter = seq.request.adapter
            if not adapter or adapter in in_use or len(in_use | self.pinned | {adapter}) <= self._num_seats:
                yield seq
                if adapter and seq in self._running:
                    in_use.add(adapter)
            elif seq.num_retractions or self._num_overtakes >= PATIENCE:
                return
