"""A decode server's thread for one prefill server: it asks which prompts are ready, and pulls them one by one."""

from __future__ import annotations

import logging
import threading
import time
from array import array
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field

from radixlm.disaggregation.channel import Identity, PollRooms, PullPages, PullReply, RoomStatus, connect
from radixlm.disaggregation.local_server import LocalServer
from radixlm.distributed.peer_channel import PeerChannel
from radixlm.errors import first_line
from radixlm.kv_cache import Allocation
from radixlm.kv_cache.connector import Prefetched
from radixlm.types import Finish

logger = logging.getLogger(__name__)
MAX_IDLE_SECONDS = 60.0
ALLOCATION_SECONDS = 0.02  # to wait for the engine core to allocate a ready prompt's pages, before polling again


@dataclass(eq=False)
class PromptTransfer:
    """The transfer of one prompt's KV pages, shared by all its samples."""

    prompt: array[int]
    namespace: Hashable
    peer: tuple[str, int]
    room: int
    digest: bytes
    dp_rank: int
    connection: PrefillConnection = field(init=False)
    waiting: dict[str, Future[Prefetched | Finish]] = field(default_factory=dict)  # by request id
    heard_at: float = field(default_factory=time.monotonic)
    num_offered: int | None = None  # tokens, once the prefill server is ready
    pinned: Allocation | None = None  # in the host tier, once there is space
    ticket: int = 0  # of the last copies that may still use its new pages
    is_over: bool = False


class PrefillConnection:
    """A transfer that is added is either withdrawn, or put in `returned` once. Before that it may be `offered`."""

    def __init__(
        self,
        local: LocalServer,
        first: PromptTransfer,
        offered: deque[PromptTransfer],
        returned: deque[tuple[PromptTransfer, PullReply]],
    ) -> None:
        self.polled_at: float | None = None
        self._local, self._peer, self._offered, self._returned = local, first.peer, offered, returned
        self._seconds = local.args.disaggregation_timeout
        self._changed = threading.Condition()  # guards the next two
        self._is_open = True
        self._transfers: dict[PromptTransfer, PullPages | None] = {first: None}  # but the one that is being pulled
        self.thread = threading.Thread(target=self._run, name="radixlm-prefill-connection", daemon=True)
        self.thread.start()

    def add(self, transfer: PromptTransfer) -> bool:
        with self._changed:
            if self._is_open:
                self._transfers[transfer] = None
                self._changed.notify()
            return self._is_open

    def pull(self, transfer: PromptTransfer, pull: PullPages) -> None:
        """Queue the pull of a transfer whose host pages have been allocated."""
        with self._changed:
            if transfer in self._transfers:
                self._transfers[transfer] = pull
                self._changed.notify()

    def withdraw(self, transfer: PromptTransfer) -> bool:
        """Cancel a transfer. Returns False if it is too late, in which case its pages may still be written to."""
        with self._changed:
            return self._transfers.pop(transfer, False) is not False

    def close(self) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify()

    def _run(self) -> None:
        server = "the prefill server at {}:{}".format(*self._peer)
        failure = f"{server} cannot be reached, or was lost"
        try:
            channel = connect(*self._peer, self._local.args.disaggregation_host, self._seconds)
            channel.send(ours := self._local.identity)
            theirs: Identity = channel.receive(Identity)
            if theirs == ours:
                self._converse(channel)
            else:
                differences = " and ".join(name for name in ours if theirs.get(name) != ours[name])
                failure = f"{server} differs from this one in {differences}; start both alike"
        except Exception as error:
            logger.warning("Lost %s: %s", server, first_line(error))
        with self._changed:
            self._is_open = False
            transfers, self._transfers = self._transfers, {}
        self._returned.extend((transfer, PullReply(failure)) for transfer in transfers)
        self._local.wake()

    def _converse(self, channel: PeerChannel) -> None:
        used_at = time.monotonic()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._transfers or not self._is_open, min(self._seconds / 4, 0.5))
                transfers = list(self._transfers)
                used_at = time.monotonic() if transfers else used_at
                self._is_open &= time.monotonic() - used_at < MAX_IDLE_SECONDS
                if not self._is_open:
                    return
            self._poll(channel, transfers)
            # One at a time, since only polls keep the others alive.
            with self._changed:
                is_due = any(transfer.num_offered is not None for transfer in self._transfers)
                self._changed.wait_for(lambda: any(self._transfers.values()), ALLOCATION_SECONDS if is_due else 0)
                first = next((transfer for transfer, pull in self._transfers.items() if pull), None)
                pull = self._transfers.pop(first) if first else None
            if first and pull:
                self._pull(channel, first, pull)

    def _poll(self, channel: PeerChannel, transfers: list[PromptTransfer]) -> None:
        later = [transfer.room for transfer in transfers if transfer.num_offered is not None]
        channel.send(PollRooms([transfer.room for transfer in transfers if transfer.num_offered is None], later))
        status: RoomStatus = channel.receive(RoomStatus)
        known, now = set(status.known), time.monotonic()
        for transfer in transfers:
            transfer.heard_at = now if transfer.room in known else transfer.heard_at
            if transfer.num_offered is None and transfer.room in status.ready:
                transfer.num_offered = max(status.ready[transfer.room], 0)
                self._offered.append(transfer)
                self._local.wake()
        self.polled_at = now

    def _pull(self, channel: PeerChannel, transfer: PromptTransfer, pull: PullPages) -> None:
        assert transfer.pinned is not None
        outcome = PullReply("the prefill server was lost while it sent the prompt")
        try:
            channel.send(pull)
            reply: PullReply = channel.receive(PullReply)
            if reply.has_pages:
                pages = [row[some].tolist() for row, some in zip(transfer.pinned.pages, pull.indices, strict=True)]
                pieces = map(channel.receive_bytes, self._local.shards.list_sizes(pages))
                self._local.shards.write(transfer.ticket, transfer.dp_rank, pages, pieces)
            outcome = reply
        finally:
            self._returned.append((transfer, outcome))
            self._local.wake()
