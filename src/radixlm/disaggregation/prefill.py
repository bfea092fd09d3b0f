"""The prefill server's connector: it keeps a computed prompt's pages until a decode server pulls them."""

from __future__ import annotations

import logging
import threading
import time
from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

from msgspec import structs

from radixlm.disaggregation.channel import (
    BootstrapServer,
    Identity,
    PollRooms,
    PullPages,
    PullReply,
    RoomStatus,
)
from radixlm.disaggregation.local_server import LocalServer, SweepTimer
from radixlm.distributed.peer_channel import PeerChannel
from radixlm.kv_cache import Allocation
from radixlm.kv_cache.connector import KVConnector
from radixlm.kv_cache.page_pool import HOLE
from radixlm.types import Finish, Output, Request, Stopping

logger = logging.getLogger(__name__)
POLL_SECONDS = 0.02  # a request that reaches the decode server during a poll is asked for in the next
IN_USE = Finish("abort", message="the room is in use", status_code=400, field="bootstrap_room")
OTHER_PROMPT = PullReply("the prefill server has another prompt in this room, or other weights")
OTHER_WEIGHTS = PullReply(
    "the prefill server's weights differ from this one's; give both the same checkpoint and updates, on like hardware"
)


@dataclass(eq=False)
class Room:
    heard_at: float = field(default_factory=time.monotonic)
    stored: tuple[Request, Hashable, int] | None = None  # its request, namespace and data-parallel rank
    reply: PullReply | None = None  # once the request has ended
    digest: bytes = b""
    num_tokens: int = 0  # that are pinned
    pinned: Allocation | None = None  # in the host tier
    ticket: int = 0  # of the copies that fill it


class PrefillConnector(KVConnector):
    def __init__(self, local: LocalServer) -> None:
        args, self._local = local.args, local
        self._changed = threading.Condition()  # guards `_rooms`. Whoever takes one out passes it to `_spent`
        self._rooms: dict[int, Room] = {}
        self._running: dict[str, Room] = {}  # by request id
        self._spent: list[Room] = []
        self._polled_at: dict[PeerChannel, float] = {}  # `_changed` guards it too
        self._is_open = True
        address = args.disaggregation_host, args.disaggregation_bootstrap_port
        self._server = BootstrapServer(*address, args.disaggregation_timeout, self._serve)
        self._timer = SweepTimer(local.wake)

    def add(self, request: Request) -> Request | Finish:
        """The room opens at once, so that the decode server hears of a refusal too."""
        if request.bootstrap is None:
            return request
        if request.bootstrap.is_first:
            with self._changed:
                if request.bootstrap.room in self._rooms:
                    return IN_USE
                self._rooms[request.bootstrap.room] = self._running[request.rid] = Room()
        stopping = Stopping(min(request.stopping.max_new_tokens, 1))
        return structs.replace(request, stopping=stopping, grammar=None, hidden_states=None, routed_experts_start=None)

    def store(self, request: Request, alloc: Allocation, tokens: array[int], num_computed: int) -> None:
        if room := self._running.get(request.rid):
            room.stored = request, alloc.namespace, alloc.cache.dp_rank

    def release(self, output: Output) -> None:
        if (room := self._running.pop(output.rid, None)) is None or output.finish is None:
            return
        reply = PullReply(failure=f"the prefill server ended the request: {output.finish.message}")
        if room.stored and output.finish.reason != "abort":
            request, namespace, dp_rank = room.stored
            tier, prompt = self._local.host.tiers[dp_rank], request.prompt
            room.num_tokens = tier.match(namespace, prompt, len(prompt) - 1).num_tokens
            room.pinned = tier.pin(namespace, prompt, tier.find_needed(room.num_tokens))
            room.ticket, room.digest = self._local.host.last_ticket, self._local.digest(request, namespace)
            reply = PullReply(prompt_logprobs=output.prompt_logprobs or [])
        with self._changed:
            room.reply, room.heard_at, self._timer.has_deadlines = reply, time.monotonic(), True
            self._changed.notify_all()

    def poll(self) -> None:
        self._timer.poll(self._sweep)
        while self._spent:
            if pinned := self._spent.pop().pinned:
                pinned.cache.free(pinned)

    def close(self) -> None:
        self._is_open = False
        self._timer.closed.set()
        self._server.close()

    def _sweep(self, now: float) -> bool:
        seconds = self._local.args.disaggregation_timeout
        with self._changed:
            oldest = min(self._polled_at.values(), default=now) - seconds
            numbers = [number for number, room in self._rooms.items() if room.reply and room.heard_at < oldest]
            lost = [self._rooms.pop(number) for number in numbers]
        self._spent += lost
        if num_lost := sum(room.pinned is not None for room in lost):
            logger.warning("No decode server asked for %d prompts within %g s", num_lost, seconds)
        return bool(self._rooms)

    def _serve(self, channel: PeerChannel) -> None:
        """On the thread for one decode server, like the methods below."""
        theirs: Identity = channel.receive(Identity)
        channel.send(self._local.identity)
        try:
            while theirs == self._local.identity and self._is_open:
                message: PollRooms | PullPages = channel.receive(PollRooms | PullPages)
                if isinstance(message, PollRooms):
                    channel.send(self._answer(channel, message))
                else:
                    self._deliver(channel, message)
        finally:
            with self._changed:
                self._polled_at.pop(channel, None)

    def _answer(self, channel: PeerChannel, poll: PollRooms) -> RoomStatus:
        def find_ready() -> dict[int, int]:
            rooms = ((number, self._rooms.get(number)) for number in poll.rooms)
            return {number: room.num_tokens for number, room in rooms if room and room.reply}

        with self._changed:
            ready = self._changed.wait_for(find_ready, POLL_SECONDS if poll.rooms and not poll.later else 0)
            known = [number for number in poll.rooms + poll.later if number in self._rooms]
            now = self._polled_at[channel] = time.monotonic()
            for number in known:
                self._rooms[number].heard_at = now
        return RoomStatus(known, ready)

    def _deliver(self, channel: PeerChannel, pull: PullPages) -> None:
        with self._changed:
            room = self._rooms.get(pull.room)
            reply = room.reply if room and room.digest in (b"", pull.digest) else None
            if reply:
                del self._rooms[pull.room]
        if room is None or reply is None:
            channel.send(OTHER_PROMPT if pull.weights == self._local.weights.value else OTHER_WEIGHTS)
            return
        try:
            pinned, shards = room.pinned, self._local.shards
            pages = [row[some].tolist() for row, some in zip(pinned.pages, pull.indices, strict=True)] if pinned else []
            has_pages = bool(pinned) and not any(HOLE in own for own in pages) and shards.wait(room.ticket)
            channel.send(structs.replace(reply, has_pages=has_pages))
            if pinned and has_pages:
                for piece in shards.read(room.ticket, pinned.cache.dp_rank, pages):
                    channel.send_bytes(piece)
        finally:
            self._spent.append(room)
            self._local.wake()
