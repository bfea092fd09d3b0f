"""A rank's part in an admin command: loading a LoRA adapter, updating weights, or releasing memory."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from radixlm import admin_tasks
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.model_loader.readback import read_back
from radixlm.model_loader.reload import LayerUpdate, Tensors, WeightUpdater
from radixlm.worker.sleep import Sleeper
from radixlm.worker.startup import WorkerSetup
from radixlm.worker.weight_sources import WeightFetcher


class PreparedTask(NamedTuple):
    run: Callable[[], Any] = lambda: None  # between two steps; returns the command's value
    tensors: Tensors | None = None  # of an update, if other ranks cannot fetch them


class WorkerAdmin:
    def __init__(self, args: ServerArgs, config: Any, setup: WorkerSetup) -> None:
        self.sleeper = Sleeper(setup.worker)
        self.stale_layers: set[object] = set()  # those of a failed update, until another update writes them
        self._args, self._setup, self._lora = args, setup, setup.worker.runner.lora
        self._fetcher = WeightFetcher(args, config, setup.device, setup.weights)

    def prepare(self, task: admin_tasks.Task) -> PreparedTask:
        """Read and check all that the task needs, which may take long. Steps may run meanwhile, on another thread."""
        if self._setup.device.type == "cuda":
            torch.cuda.set_device(self._setup.device)  # each thread has its own
        match task:
            case admin_tasks.LoadAdapter(number, folder, is_pinned) if self._lora:
                self._lora.check(adapter := self._lora.read(number, Path(folder), is_pinned))
                return PreparedTask(partial(self._lora.add, number, adapter))
            case admin_tasks.Update(origin):
                tensors, is_checkpoint = self._fetcher.fetch(origin), isinstance(origin, admin_tasks.FromDisk)
                patches = self._find_weights().check(tensors, is_checkpoint=is_checkpoint)
                return PreparedTask(partial(self._update, patches), None if is_checkpoint else tensors)
            case admin_tasks.Join() if self._args.num_ranks > 1:
                raise StartupError("a trainer cannot broadcast to several ranks; update from disk or from tensors")
            case admin_tasks.Join():
                self._fetcher.join(task)
            case admin_tasks.Leave(name):
                self._fetcher.leave(name)
            case admin_tasks.ReadWeight() if self._args.num_ranks > 1:
                raise StartupError("weights that are divided among ranks cannot be read back; read the checkpoint")
            case admin_tasks.ReadWeight(name, count):
                return PreparedTask(lambda: read_back(self._find_weights(), name, count).tolist())
            case admin_tasks.Release(tags):
                weights = self._find_weights() if "weights" in set(tags) - self.sleeper.released else None
                return PreparedTask(lambda: self.sleeper.release(tags, weights.list_tensors() if weights else []))
            case admin_tasks.Reclaim(tags):
                return PreparedTask(partial(self.sleeper.reclaim, tags))
        return PreparedTask()

    def _find_weights(self) -> WeightUpdater:
        if self._args.cpu_offload_gb:
            raise StartupError("weights cannot be read, updated or released with --cpu-offload-gb; restart instead")
        if self._setup.weights is None:
            raise StartupError("an embedding model and transformers' layers have fixed weights; restart instead")
        if "weights" in self.sleeper.released:
            raise StartupError("the weights are released; call resume_memory_occupation first")
        return self._setup.weights

    def _update(self, patches: list[LayerUpdate]) -> None:
        layers, weights = {patch.loaded.layer for patch in patches}, self._find_weights()
        stale, self.stale_layers = self.stale_layers - layers, self.stale_layers | layers
        for patch in patches:
            weights.apply(patch)
        self._setup.worker.synchronize()  # the sender may change its tensors as soon as it has the answer
        if digest := self._setup.weight_digest:
            digest.update(layers)
        self.stale_layers = stale
