"""Releases the device memory of the KV pools and the weights, and takes it again (`/release_memory_occupation`).

Every tensor stays, with a storage of no bytes meanwhile. The addresses change, so CUDA graphs are captured anew.
"""

import gc
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from radixlm.worker.worker import Worker


class FreedStorages:
    """If `free` or `restore` fails half-way, it can be called again."""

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


class Sleeper:
    """Use it between steps, while no sequence runs and no copy is left to launch."""

    def __init__(self, worker: Worker) -> None:
        self.released: set[str] = set()
        self._worker, self._is_host = worker, worker.runner.kernels.device.type == "cpu"
        self._freed = {"kv_cache": FreedStorages(keeps_contents=False), "weights": FreedStorages(keeps_contents=True)}

    def release(self, tags: Collection[str], weights: list[Tensor]) -> None:
        worker, runner = self._worker, self._worker.runner
        worker.synchronize()
        if worker.host_pools:
            worker.host_pools.synchronize()
        self.released.update(tags)
        worker.drop_graphs()
        if "kv_cache" in tags:
            states = [] if runner.states is None else [runner.states]
            self._freed["kv_cache"].free([*worker.pools, *states])
        if "weights" in tags and not self._is_host:  # else they are where their backup would be
            stacks = runner.lora.stacks.values() if runner.lora else ()
            self._freed["weights"].free([*weights, *(t for stack in stacks for t in (stack.down, stack.up))])
        gc.collect()
        torch.cuda.empty_cache()  # does nothing where CUDA was never used

    def reclaim(self, tags: Collection[str]) -> None:
        states = self._worker.runner.states
        for tag in self._freed.keys() & tags:
            self._freed[tag].restore()
        if "kv_cache" in self.released.intersection(tags) and states is not None and not self._is_host:
            states.zero_()  # as `allocate_states` leaves them
        if self.released and self.released.issubset(tags):
            self._worker.capture_graphs()
        self.released.difference_update(tags)


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
