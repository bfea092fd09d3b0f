"""Reads and writes the host tier's pages on all ranks, for a peer server or the disk tier.

Each rank's host tier holds its own shard of every page. Only rank 0 talks to a peer or a disk. It reaches the other
ranks' shards over a gloo pair with each, which a thread on that rank serves. Pages are only exchanged between servers
with the same ranks, so a shard goes to the rank with the same place.
"""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import timedelta

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from radixlm.config import ServerArgs
from radixlm.distributed import ProcessGroup
from radixlm.distributed.peer_channel import PeerChannel
from radixlm.distributed.rendezvous import FOREVER
from radixlm.worker.host_pools import HostPools

logger = logging.getLogger(__name__)
PIECE_BYTES = 1 << 25  # a shard is sent so much at a time


class ShardAccess(Struct):
    """It is followed by the bytes of a write, and answered with whether it worked, and the bytes of a read."""

    ticket: int  # of the copies that must have ended first
    group: int
    dp_rank: int
    pages: list[int]
    is_write: bool


class HostShards:
    """On rank 0, for any thread. Every other rank must call `serve_shard` while it is built."""

    def __init__(self, args: ServerArgs, pools: HostPools, ranks: ProcessGroup | None) -> None:
        self._args, self._pools, self._lock = args, pools, threading.Lock()
        self._page_bytes = _gather_page_bytes(pools, ranks)
        timeout, pairs = timedelta(seconds=2 * args.disaggregation_timeout), ranks.open_pairs("kv") if ranks else {}
        self._channels = {rank: PeerChannel(pair, timeout) for rank, pair in pairs.items()}

    def wait(self, ticket: int) -> bool:
        """Wait for rank 0's copies to the host. By then the other ranks have been told to launch theirs."""
        return self._pools.wait(ticket, self._args.disaggregation_timeout / 2)

    def list_sizes(self, pages: list[list[int]]) -> list[int]:
        """The bytes of each piece that `read` gives for `pages`, which are listed by cache group."""
        return [len(some) * self._page_bytes[shard[0]][group] for shard, group, some in self._cut(pages)]

    def read(self, ticket: int, dp_rank: int, pages: list[list[int]]) -> Iterator[NDArray[np.uint8]]:
        """Every rank's shard of `pages`, in pieces."""
        for shard, group, some in self._cut(pages):
            access = ShardAccess(ticket, group, dp_rank, some, is_write=False)
            yield self._access(shard[dp_rank], access, np.empty(0, np.uint8))

    def write(self, ticket: int, dp_rank: int, pages: list[list[int]], pieces: Iterable[NDArray[np.uint8]]) -> None:
        for (shard, group, some), data in zip(self._cut(pages), pieces, strict=True):
            for rank in shard if self._pools.groups[group].is_draft else [shard[dp_rank]]:
                self._access(rank, ShardAccess(ticket, group, dp_rank, some, is_write=True), data)

    def _cut(self, pages: list[list[int]]) -> Iterator[tuple[range, int, list[int]]]:
        """Split pages into pieces: (the rank with the shard in each data-parallel group, cache group, pages)."""
        tp_size, size = self._args.tp_size, self._args.tp_size // self._args.attention_dp_size
        for stage in range(0, self._args.num_ranks, tp_size):
            for shard in (range(stage + place, stage + tp_size, size) for place in range(size)):
                for group, own in enumerate(pages):
                    step = max(PIECE_BYTES // max(self._page_bytes[shard[0]][group], 1), 1)
                    yield from ((shard, group, own[first : first + step]) for first in range(0, len(own), step))

    def _access(self, rank: int, access: ShardAccess, data: NDArray[np.uint8]) -> NDArray[np.uint8]:
        if rank == 0:
            return _access_own(self._args, self._pools, access, data)
        with self._lock:
            channel = self._channels[rank]
            channel.send(access)
            channel.send_bytes(data)
            if not channel.receive(bool):
                raise RuntimeError(f"rank {rank} could not read or write its pages")
            return channel.receive_bytes(len(access.pages) * self._page_bytes[rank][access.group])


def serve_shard(args: ServerArgs, pools: HostPools, ranks: ProcessGroup) -> None:
    """On a rank other than 0: answer its `HostShards` on a new thread, until the connection closes."""
    limit = max(PIECE_BYTES, *_gather_page_bytes(pools, ranks)[ranks.rank])
    channel = PeerChannel(ranks.open_pairs("kv")[0], FOREVER)

    def serve() -> None:
        with suppress(RuntimeError):
            while True:
                access, data = channel.receive(ShardAccess), channel.receive_bytes(limit)
                try:
                    answer = _access_own(args, pools, access, data)
                except (ValueError, TimeoutError) as error:
                    logger.error("Pages could not be transferred: %s", error)
                    channel.send(False)
                else:
                    channel.send(True)
                    channel.send_bytes(answer)

    threading.Thread(target=serve, name="radixlm-shard", daemon=True).start()


def _access_own(args: ServerArgs, pools: HostPools, access: ShardAccess, data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    if not pools.wait(access.ticket, args.disaggregation_timeout / 2):
        raise TimeoutError("the copies between the device and the host tier have not started")
    if not access.is_write:
        return pools.read(access.group, access.dp_rank, access.pages)
    pools.write(access.group, access.dp_rank, access.pages, data)
    return data[:0]


def _gather_page_bytes(pools: HostPools, ranks: ProcessGroup | None) -> list[list[int]]:
    """By rank and group, the size of a page's shard."""
    own = [sum(pool.page_bytes for pool in some) for some in pools.pools]
    return ranks.all_gather_values(own, list[int]) if ranks else [own]
