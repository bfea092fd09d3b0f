"""Assigns the loaded LoRA adapters to the device's fixed LoRA slots.

The scheduler lets no more adapters run than there are LoRA slots. An adapter is copied into one by the first step that
needs it. The device works in order, so the step in flight still finds the adapter that was there before.
"""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
from torch import Tensor

from radixlm import hub
from radixlm.config import ServerArgs
from radixlm.config.adapters import parse_paths
from radixlm.errors import StartupError
from radixlm.kernels import Kernels
from radixlm.kernels.lora import NO_LORA, LoraOps
from radixlm.kernels.operands import Ints
from radixlm.layers.lora import LoraKernels
from radixlm.model_loader.lora import LoraAdapter, LoraMatrices, LoraTargets
from radixlm.model_loader.peft import PeftAdapter
from radixlm.model_loader.weight_names import Names
from radixlm.models.pooling import PoolingModel
from radixlm.models.transformers_backend import TransformersDecoder

WAITING = -2  # in place of the LoRA slot of a sequence whose adapter may have none yet


class LoraSlots:
    def __init__(self, args: ServerArgs, model: object, names: Names, kernels: Kernels, num_slots: int) -> None:
        """Before the weights are loaded: the adapted layers lose their gates here, and are then packed without them."""
        if isinstance(model, PoolingModel | TransformersDecoder):
            raise StartupError("LoRA needs a model that generates with our own layers; merge the adapter into it")
        self.count = args.max_loras_per_batch
        self.adapters: dict[int, LoraAdapter] = {}  # by adapter id
        # Of each load's files, so that another server, or a later one, can tell that it has the same adapter.
        self.digests: dict[int, bytes] = {}
        self._needs_digests = args.exports_pages
        self._kernels, self._kit = kernels, kernels.ops(LoraOps)
        self._targets = LoraTargets(model, names)
        layers = self._targets.select(args.lora_target_modules or ())
        paths = parse_paths(args.lora_paths)
        for number, path in paths.items():
            try:
                folder = hub.fetch_adapter(path.lora_path, args)
                self.adapters[number] = self.read(number, folder, path.pinned, is_trusted=True)
            except StartupError as error:
                raise StartupError(f"--lora-paths {path.lora_name}: {error}") from error

        self._rank = args.max_lora_rank or max(adapter.rank for adapter in self.adapters.values())
        layers = layers or {layer for adapter in self.adapters.values() for layer in adapter.factors}
        self.stacks = {
            layer: self._kit.allocate(
                self.count, self._rank, layer.num_inputs, layer.num_outputs, layer.gate, layer.activation
            )
            for layer in self._targets.layers
            if layer in layers
        }
        for layer in layers:
            layer.gate = layer.activation = None
        for adapter in self.adapters.values():
            self.check(adapter)

        self._loaded = np.zeros(self.count, np.int64)  # by LoRA slot: its adapter, or 0
        self._last_steps = np.zeros(self.count + 1, np.int64)  # the extra entry, like the next two's, is for index -1
        self._slot_adapters = np.zeros(num_slots + 1, np.int64)
        self._assigned = np.full(num_slots + 1, NO_LORA, np.int32)
        self._num_steps = 0

    def count_bytes(self) -> int:
        return sum(stack.down.nbytes + stack.up.nbytes for stack in self.stacks.values())

    def read(self, number: int, folder: Path, is_pinned: bool, *, is_trusted: bool = False) -> LoraAdapter:
        """Read an adapter into host memory. Safe to call from any thread."""
        files = PeftAdapter(folder, is_trusted=is_trusted)
        adapter = self._targets.fit(files, self._kit.dtype, is_pinned)
        if self._needs_digests:
            self.digests[number] = files.digest()
        if self._kernels.device.type != "cuda":
            return adapter
        staged = {layer: LoraMatrices(*(t.pin_memory() for t in factors)) for layer, factors in adapter.factors.items()}
        return replace(adapter, factors=staged)

    def check(self, adapter: LoraAdapter) -> None:
        if adapter.rank > self._rank:
            raise StartupError(f"the adapter has rank {adapter.rank}; start with --max-lora-rank {adapter.rank}")
        if layer := next((layer for layer in adapter.factors if layer not in self.stacks), None):
            modules = " or ".join(view.module for view in self._targets.layers[layer])
            raise StartupError(f"the adapter changes {modules}; start with --lora-target-modules all")

    def add(self, number: int, adapter: LoraAdapter) -> None:
        self.adapters = self.adapters | {number: adapter}

    def keep(self, numbers: Collection[int]) -> None:
        """Forget all the other adapters."""
        self.adapters = {number: adapter for number, adapter in self.adapters.items() if number in numbers}
        self._loaded[[number not in numbers for number in self._loaded.tolist()]] = 0

    def clear_assignments(self) -> None:
        """While nothing runs: give no sequence an adapter, so that dummy batches can use any slot."""
        self._assigned[:] = NO_LORA

    def admit(self, slot: int, adapter: int) -> None:
        self._slot_adapters[slot], self._assigned[slot] = adapter, WAITING if adapter else NO_LORA

    def schedule(self, slots: Ints, output_rows: Ints | None) -> dict[str, Ints]:
        """The work lists of a step whose rows have these slots."""
        if (lora_slots := self._assigned[slots]).min() == WAITING:
            self._assign(set(self._slot_adapters[slots].tolist()) - {0})
            lora_slots = self._assigned[slots]
        self._num_steps += 1
        self._last_steps[lora_slots] = self._num_steps
        work = {"rows": self._kit.schedule(lora_slots, self.count)}
        if output_rows is not None:
            work["outputs"] = self._kit.schedule(lora_slots[output_rows], self.count)
        return work

    def adapt(self, work: dict[str, Tensor], output_rows: Tensor | None) -> Kernels:
        stacks = {id(layer.matrix): stack for layer, stack in self.stacks.items()}
        return cast(Kernels, LoraKernels(self._kernels, stacks, work, output_rows))

    def _assign(self, needed: set[int]) -> None:
        def rate(lora_slot: int) -> tuple[bool, bool, bool, int]:
            holder = int(self._loaded[lora_slot])
            is_pinned = holder > 0 and self.adapters[holder].is_pinned
            return holder in needed, is_pinned, holder > 0, self._last_steps[lora_slot]

        assert len(needed) <= self.count
        for number in needed:
            if number not in self._loaded:
                self._fill(min(range(self.count), key=rate), number)
            self._assigned[self._slot_adapters == number] = (self._loaded == number).argmax()

    def _fill(self, lora_slot: int, number: int) -> None:
        self._assigned[self._assigned == lora_slot], self._loaded[lora_slot] = WAITING, 0
        for layer, stack in self.stacks.items():
            if (factors := self.adapters[number].factors.get(layer)) is None:
                stack.ranks[lora_slot].zero_()
                continue
            rank = len(factors.up)
            targets = (stack.down[lora_slot, :, :rank], stack.up[lora_slot, :rank], stack.ranks[lora_slot])
            for target, tensor in zip(targets, factors, strict=True):
                target.copy_(tensor, non_blocking=target.is_cuda)
        self._loaded[lora_slot] = number
