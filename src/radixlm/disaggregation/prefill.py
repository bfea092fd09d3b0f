"""The prefill side: compute a prompt, answer with one token, and keep the pages until a decode server pulls them."""

from __future__ import annotations

import logging
import threading
import time
from dataclasses import dataclass, field

from msgspec import structs

from radixlm.disaggregation.base import Handover, Local
from radixlm.disaggregation.channel import Answer, Cargo, Channel, Identity, Listener, Poll, Pull
from radixlm.kv_cache import Lease
from radixlm.scheduler import Sequence
from radixlm.types import Finish, Request, Stopping

logger = logging.getLogger(__name__)
POLL_SECONDS = 0.02  # a request that reaches the decode server during a poll is asked for in the next
IN_USE = Finish("abort", message="the room is in use", status_code=400, field="bootstrap_room")


@dataclass(eq=False)
class Offer:
    heard_at: float = field(default_factory=time.monotonic)
    seq: Sequence | None = None
    cargo: Cargo | None = None  # once the request has ended
    digest: bytes = b""
    lease: Lease | None = None  # of the host tier
    ticket: int = 0  # of the copies that fill it


class Prefill(Handover):
    def __init__(self, local: Local) -> None:
        self._changed = threading.Condition()  # guards `_offers`. Whoever takes one out passes it to `_spent`
        self._offers: dict[int, Offer] = {}  # by room
        self._running: dict[str, Offer] = {}  # by request id
        self._spent: list[Offer] = []
        self._polled_at: dict[Channel, float] = {}  # `_changed` guards it too
        args = local.args
        address = args.disaggregation_host, args.disaggregation_bootstrap_port
        self._listener = Listener(*address, args.disaggregation_timeout, self._serve)
        super().__init__(local)

    def add(self, request: Request) -> None:
        refusal = None if self._open_room(request) else IN_USE
        stopping = Stopping(min(request.stopping.max_new_tokens, 1))
        self._ready.append((structs.replace(request, stopping=stopping, grammar=None, hidden_states=None), refusal))

    def turn_away(self, request: Request) -> None:
        self._open_room(request)  # where the decode server hears of the refusal

    def watch(self, seq: Sequence) -> None:
        if offer := self._running.get(seq.request.rid):
            offer.seq = seq

    def take_ready(self) -> list[tuple[Request, Finish | None]]:
        while self._spent:
            if lease := self._spent.pop().lease:
                self._host.release(lease)
        return super().take_ready()

    def close(self) -> None:
        super().close()
        self._listener.close()

    def _open_room(self, request: Request) -> bool:
        assert request.bootstrap is not None
        if request.bootstrap.is_first:
            with self._changed:
                if request.bootstrap.room in self._offers:
                    return False
                self._offers[request.bootstrap.room] = self._running[request.rid] = Offer()
        return True

    def _end(self, rid: str, finish: Finish) -> None:
        offer = self._running.pop(rid, None)
        if offer is None:
            return
        cargo, seq = Cargo(failure=f"the prefill server ended the request: {finish.message}"), offer.seq
        if seq and finish.reason != "abort":
            hit = self._host.match(seq.namespace, seq.tokens, seq.num_prompt_tokens - 1)
            offer.lease, offer.ticket = self._host.pin(seq.namespace, hit), self._local.cache.last_ticket
            offer.digest, cargo = self._digest(seq.request, seq.namespace), Cargo(prompt_logprobs=seq.prompt_logprobs)
        with self._changed:
            offer.cargo, offer.heard_at, self._has_deadlines = cargo, time.monotonic(), True
            self._changed.notify_all()

    def _sweep(self, now: float) -> bool:
        with self._changed:
            oldest = min(self._polled_at.values(), default=now) - self._seconds
            lost = [room for room, offer in self._offers.items() if offer.cargo and offer.heard_at < oldest]
            leases = [lease for room in lost if (lease := self._offers.pop(room).lease)]
        for lease in leases:
            self._host.release(lease)
        if leases:
            logger.warning("No decode server asked for %d prompts within %g s", len(leases), self._seconds)
        return bool(self._offers)

    def _serve(self, channel: Channel) -> None:
        """On a decode server's thread, like the methods below."""
        theirs: Identity = channel.receive(Identity)
        channel.send(self._local.identity)
        try:
            while theirs == self._local.identity and not self._closed.is_set():
                message: Poll | Pull = channel.receive(Poll | Pull)
                if isinstance(message, Poll):
                    channel.send(self._answer(channel, message))
                else:
                    self._deliver(channel, message)
        finally:
            with self._changed:
                self._polled_at.pop(channel, None)

    def _answer(self, channel: Channel, poll: Poll) -> Answer:
        def find_ready() -> list[int]:
            return [room for room in poll.rooms if room in self._offers and self._offers[room].cargo]

        with self._changed:
            ready = self._changed.wait_for(find_ready, POLL_SECONDS)
            known = [room for room in poll.rooms + poll.later if room in self._offers]
            now = self._polled_at[channel] = time.monotonic()
            for room in known:
                self._offers[room].heard_at = now
        return Answer(known, ready)

    def _deliver(self, channel: Channel, pull: Pull) -> None:
        with self._changed:
            offer = self._offers.get(pull.room)
            cargo = offer.cargo if offer and offer.digest in (b"", pull.digest) else None
            if cargo:
                del self._offers[pull.room]
        if offer is None or cargo is None:
            channel.send(Cargo("the prefill server has another prompt in this room, or other weights"))
            return
        try:
            lease, copier = offer.lease, self._local.copier
            is_whole = lease and lease.num_pages == pull.end and all(map(int.__le__, lease.first, pull.firsts))
            has_pages = bool(is_whole) and copier.wait(offer.ticket, self._seconds / 2)
            channel.send(structs.replace(cargo, has_pages=has_pages))
            if lease and has_pages:
                for pool, pages, first in zip(copier.pools, lease.pages, pull.firsts, strict=True):
                    channel.send_pages(pool, pages[first : pull.end].tolist())
        finally:
            self._spent.append(offer)
            self._local.wake()
