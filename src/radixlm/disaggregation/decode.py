"""The decode server's connector: holds a request back until its prompt's pages are in the host tier."""

from __future__ import annotations

import logging
from array import array
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future

import numpy as np

from radixlm.disaggregation.channel import PullPages, PullReply, bind
from radixlm.disaggregation.local_server import LocalServer, SweepTimer
from radixlm.disaggregation.prefill_connection import PrefillConnection, PromptTransfer
from radixlm.kv_cache import Allocation
from radixlm.kv_cache.connector import KVConnector, Prefetched
from radixlm.kv_cache.page_pool import HOLE
from radixlm.types import Finish, Output, Request

logger = logging.getLogger(__name__)
MAX_CONNECTIONS = 256
TOO_MANY = Finish("abort", message="too many prefill servers are connected; try again", status_code=503)
USUAL_TAIL_TOKENS = 32  # besides part of a page, a prompt's last snapshot may leave up to this many to compute


class DecodeConnector(KVConnector):
    def __init__(self, local: LocalServer) -> None:
        bind(local.args.disaggregation_host, 0).close()  # so that a wrong address stops the start
        self._local, self._timer = local, SweepTimer(local.wake)
        self._connections: dict[tuple[str, int], PrefillConnection] = {}
        self._transfers: dict[tuple[tuple[str, int], int, bytes], PromptTransfer] = {}  # that requests wait for
        self._waiting: dict[str, PromptTransfer] = {}  # by request id
        self._offered: deque[PromptTransfer] = deque()  # that are ready, and wait for space in the host tier
        self._returned: deque[tuple[PromptTransfer, PullReply]] = deque()  # like those, from the connections' threads
        self._pinned: dict[str, Allocation] = {}  # by request id: its pages in the host tier, until it has started

    def prefetch(self, request: Request, namespace: Hashable) -> Future[Prefetched | Finish] | None:
        if request.bootstrap is None or request.bootstrap.peer is None:
            return None
        room, peer, digest = request.bootstrap.room, request.bootstrap.peer, self._local.digest(request, namespace)
        result: Future[Prefetched | Finish] = Future()
        self._connections = {address: known for address, known in self._connections.items() if known.thread.is_alive()}
        if peer not in self._connections and len(self._connections) >= MAX_CONNECTIONS:
            result.set_result(TOO_MANY)
            return result
        if (transfer := self._transfers.get((peer, room, digest))) is None:
            num_tiers = len(self._local.host.tiers)
            dp_rank = (room if request.replica is None else request.replica) % num_tiers
            transfer = self._transfers[peer, room, digest] = PromptTransfer(
                request.prompt, namespace, peer, room, digest, dp_rank
            )
            if peer not in self._connections or not self._connections[peer].add(transfer):
                self._connections[peer] = PrefillConnection(self._local, transfer, self._offered, self._returned)
            transfer.connection, self._timer.has_deadlines = self._connections[peer], True
        self._waiting[request.rid], transfer.waiting[request.rid] = transfer, result
        return result

    def store(self, request: Request, alloc: Allocation, tokens: array[int], num_computed: int) -> None:
        self._unpin(request.rid)

    def release(self, output: Output) -> None:
        self._unpin(output.rid)
        if transfer := self._waiting.pop(output.rid, None):
            del transfer.waiting[output.rid]
            if not transfer.waiting and transfer.connection.withdraw(transfer):
                self._conclude(transfer, PullReply("cancelled"))

    def poll(self) -> None:
        while self._returned:
            self._conclude(*self._returned.popleft())
        self._timer.poll(self._sweep)
        while self._offered and (self._offered[0].is_over or self._allocate(self._offered[0])):
            self._offered.popleft()

    def close(self) -> None:
        self._timer.closed.set()
        for connection in self._connections.values():
            connection.close()
        for connection in self._connections.values():
            connection.thread.join(1)

    def _allocate(self, transfer: PromptTransfer) -> bool:
        """Take host pages for what is missing of the prompt, unless that has to wait for others to leave."""
        tier, prompt = self._local.host.tiers[transfer.dp_rank], transfer.prompt
        num_tokens = min(transfer.num_offered or 0, len(prompt) - 1)
        wanted = tier.find_needed(num_tokens)
        pinned = tier.pin(transfer.namespace, prompt, wanted)
        missing = wanted & (pinned.pages == HOLE)
        if not tier.allocate_missing(pinned, missing):
            tier.free(pinned)
            if any(pool.num_available < pool.num_pages for pool in tier.pools):
                return False
            missing = tier.find_needed(0)  # it exceeds the whole tier
            pinned = tier.pin(transfer.namespace, prompt, missing)
        transfer.pinned, transfer.ticket = pinned, self._local.host.last_ticket
        indices = [np.flatnonzero(row).tolist() for row in missing]
        weights = self._local.weights.value
        transfer.connection.pull(transfer, PullPages(transfer.room, transfer.digest, weights, indices))
        return True

    def _conclude(self, transfer: PromptTransfer, reply: PullReply, status_code: int = 502) -> None:
        """Finish a transfer that its connection has returned or given up, and answer the requests that wait for it."""
        tier, prompt, namespace = self._local.host.tiers[transfer.dp_rank], transfer.prompt, transfer.namespace
        del self._transfers[transfer.peer, transfer.room, transfer.digest]
        transfer.is_over = True
        if transfer.pinned and reply.has_pages:
            tier.insert_pinned(transfer.pinned, prompt, transfer.pinned.num_pages * tier.page_size)
        num_cached = tier.match(namespace, prompt, len(prompt) - 1).num_tokens
        if not reply.failure and len(prompt) - num_cached > tier.page_size + USUAL_TAIL_TOKENS:
            logger.warning("%d tokens of a prompt are computed here: a host tier is full", len(prompt) - num_cached)
        for rid, result in transfer.waiting.items():
            del self._waiting[rid]
            if reply.failure:
                result.set_result(Finish("abort", message=reply.failure, status_code=status_code))
            else:
                self._pinned[rid] = tier.pin(namespace, prompt, tier.find_needed(num_cached))
                result.set_result(Prefetched(transfer.dp_rank, reply.prompt_logprobs))
        if transfer.pinned:
            tier.free(transfer.pinned)

    def _unpin(self, rid: str) -> None:
        if pinned := self._pinned.pop(rid, None):
            pinned.cache.free(pinned)

    def _sweep(self, now: float) -> bool:
        seconds = self._local.args.disaggregation_timeout
        for transfer in list(self._transfers.values()):
            connection = transfer.connection
            if (connection.polled_at or now) - transfer.heard_at > seconds and connection.withdraw(transfer):
                silence = PullReply(f"the prefill server said nothing of this room for {seconds:g} s")
                self._conclude(transfer, silence, 504)
        return bool(self._transfers)
