"""A decode server's thread for one prefill server: it asks which prompts are ready, and pulls them one by one."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from radixlm.disaggregation.base import Local
from radixlm.disaggregation.channel import Answer, Cargo, Channel, Identity, Poll, Pull, dial, summarize
from radixlm.kv_cache import Lease
from radixlm.types import Request

logger = logging.getLogger(__name__)
MAX_IDLE_SECONDS = 60.0


@dataclass(eq=False)
class Fetch:
    """One prompt on its way, for all its samples."""

    request: Request
    namespace: Hashable
    digest: bytes
    room: int
    link: Link
    waiting: list[Request] = field(default_factory=list)
    heard_at: float = field(default_factory=time.monotonic)
    lease: Lease | None = None  # of the host tier
    ticket: int = 0  # of the last copies that may still use the lease's new pages
    pull: Pull | None = None  # once there is space


class Link:
    """A fetch that is added is either withdrawn, or comes back once through `arrive`."""

    def __init__(self, local: Local, peer: tuple[str, int], arrive: Callable[[Fetch, Cargo], None]) -> None:
        self.peer = peer
        self.is_open = True
        self.polled_at: float | None = None
        self._local, self._arrive = local, arrive
        self._seconds = local.args.disaggregation_timeout
        self._changed = threading.Condition()  # guards `is_open` and `_fetches`
        self._fetches: dict[Fetch, None] = {}  # without the one that is being pulled
        self.thread = threading.Thread(target=self._run, name="radixlm-link", daemon=True)

    def add(self, fetch: Fetch) -> bool:
        with self._changed:
            if self.is_open:
                self._fetches[fetch] = None
                self._changed.notify()
            return self.is_open

    def withdraw(self, fetch: Fetch) -> bool:
        """Unless it is too late, and its pages may be written to."""
        with self._changed:
            return self._fetches.pop(fetch, True) is None

    def close(self) -> None:
        with self._changed:
            self.is_open = False
            self._changed.notify()

    def _run(self) -> None:
        server = "the prefill server at {}:{}".format(*self.peer)
        failure = f"{server} cannot be reached, or was lost"
        try:
            channel = dial(*self.peer, self._local.args.disaggregation_host, self._seconds)
            channel.send(ours := self._local.identity)
            theirs: Identity = channel.receive(Identity)
            if theirs == ours:
                self._converse(channel)
            else:
                differences = " and ".join(name for name in ours if theirs.get(name) != ours[name])
                failure = f"{server} differs from this one in {differences}; start both alike"
        except Exception as error:
            logger.warning("Lost %s: %s", server, summarize(error))
        with self._changed:
            self.is_open = False
            fetches, self._fetches = self._fetches, {}
        for fetch in fetches:
            self._arrive(fetch, Cargo(failure))

    def _converse(self, channel: Channel) -> None:
        used_at = time.monotonic()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._fetches or not self.is_open, min(self._seconds / 4, 0.5))
                fetches = list(self._fetches)
                used_at = time.monotonic() if fetches else used_at
                self.is_open &= time.monotonic() - used_at < MAX_IDLE_SECONDS
                if not self.is_open:
                    return
            channel.send(Poll([f.room for f in fetches if f.pull], [f.room for f in fetches if not f.pull]))
            answer: Answer = channel.receive(Answer)
            known, ready, now = set(answer.known), set(answer.ready), time.monotonic()
            for fetch in fetches:
                fetch.heard_at = now if fetch.room in known else fetch.heard_at
            self.polled_at = now
            # One at a time, since only polls keep the others alive.
            first = next((fetch for fetch in fetches if fetch.pull and fetch.room in ready), None)
            if first and self.withdraw(first):
                self._pull(channel, first)

    def _pull(self, channel: Channel, fetch: Fetch) -> None:
        assert fetch.pull is not None and fetch.lease is not None
        outcome, copier = Cargo("the prefill server was lost while it sent the prompt"), self._local.copier
        try:
            if not copier.wait(fetch.ticket, self._seconds / 2):
                outcome = Cargo("the decode server is paused")
                return
            channel.send(fetch.pull)
            cargo: Cargo = channel.receive(Cargo)
            for pool, pages, first in zip(copier.pools, fetch.lease.pages, fetch.pull.firsts, strict=True):
                channel.receive_pages(pool, pages[first : fetch.pull.end].tolist() if cargo.has_pages else [])
            outcome = cargo
        finally:
            self._arrive(fetch, outcome)
