"""The host tier's memory, and the copies between it and the device's pools.

On the host a page is one row of bytes, with all its layers, so neighbouring pages travel in one copy. On the device
they are gathered into a buffer, or scattered from it. On a GPU all of that runs in order on a stream of its own.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from radixlm.kernels.transfer import Fence, SideStream, upload
from radixlm.layers.caches import KeysAndValues
from radixlm.model_runner.kv_pools import Group
from radixlm.plan import Copies, Copy, Plan, Result
from radixlm.sampling import Masks
from radixlm.worker.worker import Launched, Pending, Stepper

BLOCK_BYTES = 1 << 28  # PyTorch rounds pinned memory up to a power of two, so it is taken in pieces of one
BUFFER_BYTES = 1 << 26


class HostPool:
    def __init__(self, num_pages: int, page_bytes: int, *, pinned: bool) -> None:
        self.page_bytes = page_bytes
        self._block_pages = step = max(BLOCK_BYTES // page_bytes, 1)
        self._blocks = [
            torch.empty(min(step, num_pages - first), page_bytes, dtype=torch.uint8, pin_memory=pinned)
            for first in range(0, num_pages, step)
        ]

    def find_runs(self, pages: Sequence[int]) -> Iterator[Tensor]:
        """The memory of `pages` in their order, as few pieces [page, byte]."""
        first = 0
        for end, page in enumerate(pages, 1):
            if end == len(pages) or pages[end] != page + 1 or (page + 1) % self._block_pages == 0:
                block, row = divmod(pages[first], self._block_pages)
                yield self._blocks[block][row : row + end - first]
                first = end


class Copier:
    """Only `wait` is for other threads."""

    def __init__(self, pages: list[Tensor], num_host_pages: list[int]) -> None:
        """`pages` are the device's pools, by group: [page, ...]."""
        self._device = device = pages[0].device
        self.num_pages = num_host_pages
        self._pages = [_widen(pool) for pool in pages]
        self.pools = [
            HostPool(count, pool[0].nbytes, pinned=device.type == "cuda")
            for pool, count in zip(pages, num_host_pages, strict=True)
        ]
        size = max(BUFFER_BYTES, *(pool.page_bytes for pool in self.pools))
        self._buffer = torch.empty(size, dtype=torch.uint8, device=device)
        self._lane = SideStream(device)
        self._unlaunched: deque[Copies] = deque()  # whatever fails to launch is tried again before the next step
        self._fences: deque[tuple[int, Fence]] = deque()  # of the tickets that may still be under way
        self._launched = 0
        self._changed = threading.Condition()
        with self._lane.follow():  # so that the first request finds the kernels loaded
            for group, (pool, count) in enumerate(zip(pages, num_host_pages, strict=True)):
                for size in (1, 32):
                    some = list(range(min(size, count, len(pool))))
                    self._copy(Copy(group, False, some, some))
                    self._copy(Copy(group, True, some, some))
            Fence(device).wait()

    def launch(self, copies: Copies) -> None:
        """Start them after the steps so far, and make the next step wait for the ticket that it needs."""
        if copies.copies:
            self._unlaunched.append(copies)
        while self._unlaunched:
            with self._lane.follow():
                for copy in self._unlaunched[0].copies:
                    self._copy(copy)
                fence = Fence(self._device)
            with self._changed:
                self._launched = self._unlaunched.popleft().ticket
                self._fences.append((self._launched, fence))
                self._changed.notify_all()
        if awaited := self._find_fence(copies.awaited):
            awaited.hold_back(self._device)

    def find_done(self) -> int:
        """The latest ticket whose copies have ended."""
        with self._changed:
            while self._fences and self._fences[0][1].is_passed():
                self._fences.popleft()
            return self._fences[0][0] - 1 if self._fences else self._launched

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

    def _find_fence(self, ticket: int) -> Fence | None:
        with self._changed:
            return next((fence for own, fence in self._fences if own == ticket), None)

    def _copy(self, copy: Copy) -> None:
        pages, host = self._pages[copy.group], self.pools[copy.group]
        order = np.argsort(copy.host_pages)
        host_pages = np.array(copy.host_pages)[order].tolist()
        indices = upload(np.array(copy.device_pages, np.int64)[order], self._device)
        step = len(self._buffer) // host.page_bytes
        for first in range(0, len(order), step):
            some, runs = indices[first : first + step], list(host.find_runs(host_pages[first : first + step]))
            rows = self._buffer[: len(some) * host.page_bytes].view(len(some), host.page_bytes)
            shaped = rows.view(pages.dtype).view(len(some), *pages.shape[1:])
            pairs = zip(rows.split([len(run) for run in runs]), runs, strict=True)
            if copy.is_restore:
                for part, run in pairs:
                    part.copy_(run, non_blocking=True)
                pages.index_copy_(0, some, shaped)
            else:
                torch.index_select(pages, 0, some, out=shaped)
                for part, run in pairs:
                    run.copy_(part, non_blocking=True)


@dataclass(frozen=True)
class _Copying(Pending):
    step: Pending
    copier: Copier

    def wait(self) -> Result:
        return structs.replace(self.step.wait(), copied=self.copier.find_done())


class CopyingRunner:
    """Launches a plan's copies, and then its step if it has one."""

    def __init__(self, runner: Stepper, copier: Copier) -> None:
        self._runner = runner
        self._copier = copier

    def forward(self, plan: Plan) -> Launched:
        if plan.copies:
            self._copier.launch(plan.copies)
        return self._runner.forward(plan) if plan.spans else Launched([], None, [], [])

    def sample(self, launched: Launched, masks: Masks | None = None) -> Pending:
        step = self._runner.sample(launched, masks)
        return _Copying(step.launched, step.token_ids, step.readouts, step.fence, step, self._copier)


def view_pages(group: Group, layers: list[Tensor]) -> Tensor:
    """A group's pool as [page, layer, ...]. Its layers are slices of one tensor."""
    first = layers[0]
    stride = layers[1].storage_offset() - first.storage_offset() if layers[1:] else first.numel()
    whole = first.as_strided((len(layers), *first.shape), (int(stride), *first.stride()))
    return whole.movedim(2 if isinstance(group.cache, KeysAndValues) else 1, 0)


def _widen(pages: Tensor) -> Tensor:
    """The same memory as the widest integers that fit, since indexing costs by the element."""
    row_bytes = pages.shape[-1] * pages.itemsize
    kinds = (torch.int64, torch.int32, torch.int16, torch.uint8)
    return pages.view(next(kind for kind in kinds if row_bytes % kind.itemsize == 0))
