"""The decode side: hold a request back until its prompt's pages are in the host tier, and keep them until it starts."""

from __future__ import annotations

import logging
from collections import deque
from dataclasses import dataclass

from radixlm.disaggregation.base import Handover, Local
from radixlm.disaggregation.channel import Cargo, Pull, bind
from radixlm.disaggregation.connection import Fetch, Link
from radixlm.kv_cache import Lease
from radixlm.scheduler import Sequence
from radixlm.types import Finish, Request

logger = logging.getLogger(__name__)
MAX_LINKS = 256


@dataclass
class Arrival:
    fetch: Fetch
    cargo: Cargo
    lease: Lease
    seq: Sequence | None = None


class Decode(Handover):
    def __init__(self, local: Local) -> None:
        bind(local.args.disaggregation_host, 0).close()  # so that a wrong address stops the start
        super().__init__(local)
        self._links: dict[tuple[str, int], Link] = {}
        self._fetches: dict[tuple[tuple[str, int], int, bytes], Fetch] = {}  # that requests still wait for
        self._held: dict[str, Fetch] = {}  # by request id
        self._unplaced: dict[Fetch, None] = {}  # that wait for space in the host tier, oldest first
        self._returned: deque[tuple[Fetch, Cargo]] = deque()  # from the links' threads
        self._arrivals: dict[str, Arrival] = {}  # by request id, until it has started

    @property
    def num_waiting(self) -> int:
        return len(self._held) + len(self._ready)

    def add(self, request: Request) -> None:
        assert request.bootstrap is not None and request.bootstrap.peer is not None
        room, peer, namespace = request.bootstrap.room, request.bootstrap.peer, self._local.find_namespace(request)
        key = peer, room, self._digest(request, namespace)
        self._links = {address: link for address, link in self._links.items() if link.thread.is_alive()}
        if peer not in self._links and len(self._links) >= MAX_LINKS:
            refusal = Finish("abort", message="too many prefill servers are connected; try again", status_code=503)
            self._ready.append((request, refusal))
            return
        if key not in self._fetches:
            link = self._links.get(peer)
            if link is None or not link.add(fetch := Fetch(request, namespace, key[2], room, link)):
                link = self._links[peer] = Link(self._local, peer, self._arrive)
                link.add(fetch := Fetch(request, namespace, key[2], room, link))
                link.thread.start()
            self._fetches[key], self._unplaced[fetch], self._has_deadlines = fetch, None, True
        self._held[request.rid] = self._fetches[key]
        self._fetches[key].waiting.append(request)

    def watch(self, seq: Sequence) -> None:
        arrival = self._arrivals[seq.request.rid]
        arrival.seq = seq
        if seq.namespace == arrival.fetch.namespace:  # else the weights have changed since
            seq.prompt_logprobs += arrival.cargo.prompt_logprobs

    def take_ready(self) -> list[tuple[Request, Finish | None]]:
        while self._returned:
            self._conclude(*self._returned.popleft())
        while self._unplaced and self._place(fetch := next(iter(self._unplaced))):
            del self._unplaced[fetch]
        return super().take_ready()

    def cancel(self, rid: str | None) -> list[str]:
        cancelled = list(self._held) if rid is None else [rid] if rid in self._held else []
        for one in cancelled:
            fetch = self._held.pop(one)
            fetch.waiting = [request for request in fetch.waiting if request.rid != one]
            if not fetch.waiting and fetch.link.withdraw(fetch):
                self._conclude(fetch, Cargo("cancelled"))
        return cancelled + super().cancel(rid)

    def close(self) -> None:
        super().close()
        for link in self._links.values():
            link.close()
        for link in self._links.values():
            link.thread.join(1)

    def _arrive(self, fetch: Fetch, cargo: Cargo) -> None:
        self._returned.append((fetch, cargo))
        self._local.wake()

    def _place(self, fetch: Fetch) -> bool:
        """Take host pages for what is missing of the prompt, unless that has to wait for others to leave."""
        host, prompt = self._host, fetch.request.prompt
        end = (len(prompt) - 1) // host.page_size
        hit = host.match(fetch.namespace, prompt, len(prompt) - 1)
        lease = host.pin(fetch.namespace, hit, end)
        firsts = [max(first, lease.num_pages) for first in host.find_firsts(end)]
        if not host.extend(lease, firsts, end):
            host.release(lease)
            if any(pool.num_available < pool.num_pages for pool in host.pools):
                return False
            logger.warning("A prompt of %d tokens is computed here, since it exceeds the host tier", len(prompt))
            lease, firsts = host.pin(fetch.namespace, hit), [end] * len(firsts)
        fetch.lease, fetch.ticket = lease, self._local.cache.last_ticket
        fetch.pull = Pull(fetch.room, fetch.digest, firsts, end)
        return True

    def _conclude(self, fetch: Fetch, cargo: Cargo, status_code: int = 502) -> None:
        """For a fetch that its link no longer has."""
        host, prompt = self._host, fetch.request.prompt
        del self._fetches[fetch.link.peer, fetch.room, fetch.digest]
        self._unplaced.pop(fetch, None)
        if fetch.lease and cargo.has_pages:
            host.publish(fetch.lease, prompt, fetch.lease.num_pages * host.page_size)
        elif not cargo.failure:
            logger.warning(
                "A prompt of %d tokens is computed here: the prefill server's host tier is full", len(prompt)
            )
        for request in fetch.waiting:
            del self._held[request.rid]
            if cargo.failure:
                self._ready.append((request, Finish("abort", message=cargo.failure, status_code=status_code)))
            else:
                lease = host.pin(fetch.namespace, host.match(fetch.namespace, prompt, len(prompt) - 1))
                self._arrivals[request.rid] = Arrival(fetch, cargo, lease)
                self._ready.append((request, None))
        if fetch.lease:
            host.release(fetch.lease)

    def _end(self, rid: str, finish: Finish) -> None:
        if arrival := self._arrivals.pop(rid, None):
            self._host.release(arrival.lease)

    def _sweep(self, now: float) -> bool:
        for rid in [rid for rid, arrival in self._arrivals.items() if arrival.seq and arrival.seq.admitted_at]:
            self._host.release(self._arrivals.pop(rid).lease)
        for fetch in list(self._fetches.values()):
            if (fetch.link.polled_at or now) - fetch.heard_at > self._seconds and fetch.link.withdraw(fetch):
                self._conclude(
                    fetch, Cargo(f"the prefill server said nothing of this room for {self._seconds:g} s"), 504
                )
        return bool(self._fetches)
