"""Gives the pools' and the weights' memory back, and takes it again.

Every tensor stays, with a storage of no bytes meanwhile. The addresses change, so graphs and recordings are made anew.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection, Iterable

import torch
from torch import Tensor

from radixlm.kernels.operands import Layout
from radixlm.model_runner.model_runner import Forward
from radixlm.worker.worker import Runner


class Parked:
    """Storages that have been freed. Either way, work that fails half-way can be done again."""

    def __init__(self, *, keeps_contents: bool) -> None:
        self._keeps_contents = keeps_contents
        self._freed: list[tuple[torch.UntypedStorage, int, Tensor | None]] = []

    def free(self, tensors: Iterable[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage.nbytes() and storage.resizable():
                backup = _as_bytes(storage).to("cpu", copy=True) if self._keeps_contents else None
                self._freed.append((storage, storage.nbytes(), backup))
                storage.resize_(0)

    def restore(self) -> None:
        while self._freed:
            storage, num_bytes, backup = self._freed[-1]
            storage.resize_(num_bytes)
            if backup is not None:
                _as_bytes(storage).copy_(backup)
            self._freed.pop()


class Residency:
    """Use it on the loop's thread, while no sequence runs."""

    def __init__(self, runner: Runner, forward: Forward, accelerate: Callable[[], Callable[[Layout], Tensor]]) -> None:
        self.released: set[str] = set()
        self._runner, self._forward, self._accelerate = runner, forward, accelerate
        self._parked = {"kv_cache": Parked(keeps_contents=False), "weights": Parked(keeps_contents=True)}

    def release(self, tags: Collection[str], weights: list[Tensor]) -> None:
        forward = self._forward
        self._runner.check_device()
        self.released.update(tags)
        self._runner.execute_with(forward)
        if "kv_cache" in tags:
            self._parked["kv_cache"].free([*(t for pool in forward.pools for t in pool), *forward.states.values()])
        if "weights" in tags and forward.kernels.device.type != "cpu":  # else they are where their backup would be
            stacks = forward.seats.stacks.values() if forward.seats else ()
            self._parked["weights"].free([*weights, *(t for stack in stacks for t in (stack.down, stack.up))])
        gc.collect()
        torch.cuda.empty_cache()  # does nothing where CUDA was never used

    def reclaim(self, tags: Collection[str]) -> None:
        for tag in self._parked.keys() & tags:
            self._parked[tag].restore()
        if "kv_cache" in self.released.intersection(tags) and self._forward.kernels.device.type != "cpu":
            for states in self._forward.states.values():  # as `allocate_states` leaves them
                states.zero_()
        if self.released and self.released.issubset(tags):
            self._forward.tables.pages.zero_()  # graphs are captured on made-up steps; see `rehearsal`
            self._forward.vacate()
            self._runner.execute_with(self._accelerate())
        self.released.difference_update(tags)


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
