"""One rank's memory for the host tier, and the copies between it and the device's KV pools.

On the host a page is one row of bytes, with all its layers, so neighbouring pages travel in one copy. On the device
they are gathered into a buffer, or scattered from it. On a GPU all of that runs in order on a stream of its own.
"""

import threading
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixlm.kernels.transfer import Fence, SideStream, upload
from radixlm.kv_cache.groups import CacheGroup
from radixlm.kv_cache.page_pool import HOLE
from radixlm.plan import Copies, Copy

BLOCK_BYTES = 1 << 28  # PyTorch rounds pinned memory up to a power of two, so it is taken in pieces of one
BUFFER_BYTES = 1 << 26


class HostPool:
    """The host's pages for one of the device's tensors."""

    def __init__(self, device_pages: Tensor, num_pages: int) -> None:
        self.device_pages, self.page_bytes = _widen(device_pages), device_pages[0].nbytes
        self._block_pages = step = max(BLOCK_BYTES // self.page_bytes, 1)
        self._blocks = [
            torch.empty(min(step, num_pages - at), self.page_bytes, dtype=torch.uint8, pin_memory=device_pages.is_cuda)
            for at in range(0, num_pages, step)
        ]

    def find_runs(self, pages: Sequence[int]) -> Iterator[Tensor]:
        """The memory of `pages` in their order, as few pieces [page, byte]."""
        first = 0
        for end, page in enumerate(pages, 1):
            if end == len(pages) or pages[end] != page + 1 or (page + 1) % self._block_pages == 0:
                block, row = divmod(pages[first], self._block_pages)
                yield self._blocks[block][row : row + end - first]
                first = end


class HostPools:
    """Only `wait`, `read` and `write` are for other threads."""

    def __init__(
        self, views: list[list[Tensor]], device_groups: list[CacheGroup], groups: list[CacheGroup], dp_rank: int = 0
    ) -> None:
        """`views` are the device's tensors by group, each [page, ...].

        Under data-parallel attention a rank holds the pages of its own `dp_rank`. A drafter runs on every rank, so its
        tensors hold the pages of all of them, one after another.
        """
        self.groups, self._device_groups, self._dp_rank = groups, device_groups, dp_rank
        self.pools = [
            [HostPool(view, len(view) // on_device.num_pages * on_host.num_pages) for view in own]
            for own, on_device, on_host in zip(views, device_groups, groups, strict=True)
        ]
        self._device = device = next(view.device for own in views for view in own)
        size = max(BUFFER_BYTES, *(pool.page_bytes for own in self.pools for pool in own))
        self._buffer = torch.empty(size, dtype=torch.uint8, device=device)
        self._stream = SideStream(device)
        self._unlaunched: deque[Copies] = deque()  # whatever fails to launch is tried again before the next step
        self._fences: deque[tuple[int, Fence]] = deque()  # of the tickets that may still be under way
        self._launched = 0
        self._changed = threading.Condition()
        with self._stream.follow():  # so that the first request finds the kernels loaded
            for group, (on_device, on_host) in enumerate(zip(device_groups, groups, strict=True)):
                for size in (1, 32):
                    some = list(range(min(size, on_device.num_pages, on_host.num_pages)))
                    self._copy(Copy(group, False, some, some, dp_rank))
                    self._copy(Copy(group, True, some, some, dp_rank))
            Fence(device).wait()

    def launch(self, copies: Copies) -> None:
        """Start them after the steps so far, and make the next step wait for the ticket that it needs."""
        if copies.copies:
            self._unlaunched.append(copies)
        while self._unlaunched:
            with self._stream.follow():
                for copy in self._unlaunched[0].copies:
                    self._copy(copy)
                fence = Fence(self._device)
            with self._changed:
                self._launched = self._unlaunched.popleft().ticket
                self._fences.append((self._launched, fence))
                self._changed.notify_all()
        self.find_done()
        if awaited := self._find_fence(copies.awaited):
            awaited.hold_back(self._device)

    def find_done(self) -> int:
        """The latest ticket whose copies have ended."""
        with self._changed:
            while self._fences and self._fences[0][1].is_passed():
                self._fences.popleft()
            return self._fences[0][0] - 1 if self._fences else self._launched

    def synchronize(self) -> None:
        self.wait(self._launched, 0)

    def wait(self, ticket: int, seconds: float) -> bool:
        """Wait for the copies up to `ticket`, unless they are not even launched in time."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._launched >= ticket, seconds):
                return False
        if fence := self._find_fence(ticket):
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)  # a new thread has GPU 0, and waiting would take memory there
            fence.wait()
        return True

    def read(self, group: int, dp_rank: int, pages: list[int]) -> NDArray[np.uint8]:
        own = self._find_own(group, dp_rank, pages)
        runs = (run.numpy().ravel() for pool in self.pools[group] for run in pool.find_runs(own))
        return np.concatenate([np.empty(0, np.uint8), *runs])

    def write(self, group: int, dp_rank: int, pages: list[int], data: NDArray[np.uint8]) -> None:
        """`data` is what `read` gave on a rank with the same shard. Where `pages` has a hole, that page is skipped."""
        if len(data) != len(pages) * sum(pool.page_bytes for pool in self.pools[group]):
            raise ValueError(f"{len(data)} bytes do not fill {len(pages)} pages")
        own = self._find_own(group, dp_rank, [page for page in pages if page != HOLE])
        for pool in self.pools[group]:
            part, data = np.split(data, [len(pages) * pool.page_bytes])
            rows = part.reshape(len(pages), pool.page_bytes)
            rows = rows[np.not_equal(pages, HOLE)] if HOLE in pages else rows
            for run in pool.find_runs(own):
                run.numpy()[:], rows = rows[: len(run)], rows[len(run) :]

    def _find_own(self, group: int, dp_rank: int, pages: list[int]) -> list[int]:
        first = dp_rank * self.groups[group].num_pages if self.groups[group].is_draft else 0
        return [first + page for page in pages]

    def _find_fence(self, ticket: int) -> Fence | None:
        with self._changed:
            return next((fence for own, fence in self._fences if own == ticket), None)

    def _copy(self, copy: Copy) -> None:
        on_device, on_host = self._device_groups[copy.group], self.groups[copy.group]
        if copy.dp_rank != self._dp_rank and not on_host.is_draft:
            return
        share, order = copy.dp_rank if on_host.is_draft else 0, np.argsort(copy.host_pages)
        host_pages = (np.array(copy.host_pages)[order] + share * on_host.num_pages).tolist()
        indices = upload(np.array(copy.device_pages, np.int64)[order] + share * on_device.num_pages, self._device)
        for pool in self.pools[copy.group]:
            step = len(self._buffer) // pool.page_bytes
            for at in range(0, len(order), step):
                self._copy_buffered(pool, indices[at : at + step], host_pages[at : at + step], is_load=copy.is_load)

    def _copy_buffered(self, pool: HostPool, indices: Tensor, host_pages: list[int], *, is_load: bool) -> None:
        pages, runs = pool.device_pages, list(pool.find_runs(host_pages))
        rows = self._buffer[: len(indices) * pool.page_bytes].view(len(indices), pool.page_bytes)
        shaped = rows.view(pages.dtype).view(len(indices), *pages.shape[1:])
        pairs = zip(rows.split([len(run) for run in runs]), runs, strict=True)
        if is_load:
            for part, run in pairs:
                part.copy_(run, non_blocking=True)
            pages.index_copy_(0, indices, shaped)
        else:
            torch.index_select(pages, 0, indices, out=shaped)
            for part, run in pairs:
                run.copy_(part, non_blocking=True)


def _widen(pages: Tensor) -> Tensor:
    """The same memory as the widest integers that fit, since indexing costs by the element."""
    row_bytes = pages.shape[-1] * pages.itemsize
    kinds = (torch.int64, torch.int32, torch.int16, torch.uint8)
    return pages.view(next(kind for kind in kinds if row_bytes % kind.itemsize == 0))
