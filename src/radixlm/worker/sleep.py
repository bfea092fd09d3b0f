"""Releases the device memory of the KV pools and the weights, and takes it again (`/release_memory_occupation`).

Every tensor stays, with a storage of no bytes meanwhile. The addresses change, so CUDA graphs are captured anew.
The weights wait in pinned host memory. Pinning takes longer than copying, so that memory is kept for the next time.
"""

import gc
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from radixlm.errors import StartupError
from radixlm.hardware import GIB, measure_host_memory
from radixlm.kernels.transfer import Fence, allocate_mapped
from radixlm.worker.worker import Worker

ALIGNMENT = 4096


class FreedStorages:
    """If `free` or `restore` fails half-way, it can be called again."""

    def __init__(self, *, keeps_contents: bool) -> None:
        self._keeps_contents = keeps_contents
        self._freed: list[tuple[torch.UntypedStorage, int, Tensor | None]] = []
        self._host = torch.empty(0, dtype=torch.uint8)  # holds the backups

    def free(self, tensors: Iterable[Tensor]) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        kept = [storage for storage in storages.values() if storage.nbytes() and storage.resizable()]
        backups = self._back_up(kept) if self._keeps_contents and kept else [None] * len(kept)
        for storage, backup in zip(kept, backups, strict=True):
            self._freed.append((storage, storage.nbytes(), backup))
            storage.resize_(0)

    def restore(self) -> None:
        while self._freed:
            storage, num_bytes, backup = self._freed[-1]
            storage.resize_(num_bytes)
            if backup is not None:
                _as_bytes(storage).copy_(backup, non_blocking=True)
            self._freed.pop()

    def _back_up(self, storages: list[torch.UntypedStorage]) -> list[Tensor]:
        sizes, device = [storage.nbytes() + -storage.nbytes() % ALIGNMENT for storage in storages], storages[0].device
        if self._freed or len(self._host) < sum(sizes):
            if sum(sizes) > (free := measure_host_memory()[0]):
                raise StartupError(
                    f"the weights need {sum(sizes) / GIB:.1f} GiB of host memory and {free / GIB:.1f} GiB are free; "
                    "free some, or release only kv_cache"
                )
            self._host = allocate_mapped((sum(sizes),), torch.uint8, device)
        places = zip(self._host[: sum(sizes)].split(sizes), storages, strict=True)
        backups = [place[: storage.nbytes()].copy_(_as_bytes(storage), non_blocking=True) for place, storage in places]
        Fence(device).wait()
        return backups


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
        if "weights" in tags and not self._is_host:  # else they are where their backup would be
            stacks = runner.lora.stacks.values() if runner.lora else ()
            self._freed["weights"].free([*weights, *(t for stack in stacks for t in (stack.down, stack.up))])
        self.released.update(tags)
        worker.drop_graphs()
        if "kv_cache" in tags:
            states = [] if runner.states is None else [runner.states]
            self._freed["kv_cache"].free([*worker.pools, *states])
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
        self._worker.synchronize()
        self.released.difference_update(tags)


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
