"""One pass through the model, in two halves: the host's arrays, then device work that depends only on their copies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Frequencies, Ints, KVView, Layout, Rows, Tables
from radixlm.kernels.transfer import join, split, upload
from radixlm.layers import Batch, Decoder, Embeddings
from radixlm.model_runner.kv_pools import Group
from radixlm.model_runner.lora_slots import Seats
from radixlm.model_runner.mrope import MultimodalRope, Turns
from radixlm.model_runner.recurrent_states import schedule_states
from radixlm.types import Request

Inputs = dict[tuple[int, str], Ints]  # by (cache group, name)
ROWS = -1  # the "group" of the arrays that describe the rows
STATES = -2  # and of the work lists that all recurrent layers share
ADAPTERS = -3  # and of the adapters'


class Forward:
    def __init__(
        self, model: Decoder, kernels: Kernels, tables: Tables, groups: list[Group], rope: Frequencies
    ) -> None:
        self.model = model
        self.run: Callable[[Batch], Tensor] = model  # speculation may also want what lies between the layers
        self.kernels = kernels
        self.tables = tables
        self.groups = groups
        self.rope = rope
        # Where sequences restart, a token is rotated as if all the known ones were the prompt.
        self._located = replace(tables, num_prompt_tokens=tables.num_tokens) if rope.restarts else tables
        self.local_rope = model.local_rope.frequencies(0, kernels.device) if model.local_rope else None
        self.multimodal_rope: MultimodalRope | None = None
        self.seats: Seats | None = None
        self.pools: list[list[Tensor]] = []  # [group][layer of the group]
        self.states: dict[int, Tensor] = {}  # by recurrent layer

    def allocate_pools(self, num_pages: list[int], page_size: int) -> None:
        self.pools = [
            list(group.cache.allocate(self.kernels, len(group.layers), count, page_size))
            for group, count in zip(self.groups, num_pages, strict=True)
        ]

    def admit(self, slot: int, request: Request) -> None:
        if self.seats:
            self.seats.admit(slot, request.adapter)

    def vacate(self) -> None:
        """While nothing runs: let made-up steps use any slot."""
        if self.seats:
            self.seats.vacate()

    def __call__(self, layout: Layout, embeddings: Embeddings | None = None, turns: Turns | None = None) -> Tensor:
        """The final hidden states of the layout's output rows."""
        inputs = self.prepare(layout)
        return self.compute(inputs, upload(join(list(inputs.values())), self.kernels.device), embeddings, turns)

    def prepare(self, layout: Layout) -> Inputs:
        if layout.num_padded_rows:
            slots, starts, offsets = np.zeros((3, layout.num_padded_rows), np.int32)
            count = len(layout.slots)
            slots[:count], slots[count:], starts[:count] = layout.slots, -1, layout.starts
        else:
            slots, starts = layout.slots.repeat(layout.lengths), layout.starts.repeat(layout.lengths)
            offsets = np.arange(len(slots), dtype=np.int32) - layout.first_rows.repeat(layout.lengths)
        if layout.offsets is not None:
            ahead = layout.offsets.repeat(layout.lengths)
            starts[: len(ahead)] -= ahead
            offsets[: len(ahead)] += ahead
        inputs = {(ROWS, "slots"): slots, (ROWS, "starts"): starts, (ROWS, "offsets"): offsets}
        if self.multimodal_rope:
            inputs[ROWS, "shifted"] = offsets + self.multimodal_rope.shifts[slots]
        if layout.output_rows is not None:
            inputs[ROWS, "outputs"] = layout.output_rows
        inputs |= self._schedule(layout)
        if self.states:
            inputs |= {(STATES, name): work for name, work in schedule_states(layout).items()}
        if self.seats:
            inputs |= {(ADAPTERS, name): work for name, work in self.seats.schedule(slots, layout.output_rows).items()}
        return inputs

    def compute(
        self, inputs: Inputs, joined: Tensor, embeddings: Embeddings | None = None, turns: Turns | None = None
    ) -> Tensor:
        """`joined` is the device's copy of `inputs`, of which only names and shapes are read here."""
        tensors: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for (index, name), tensor in zip(inputs, split(joined, list(inputs.values())), strict=True):
            tensors[index][name] = tensor
        given = tensors[ROWS]
        rows = self._locate(given)
        caches = {
            layer: KVView(pool, pages, tensors[index])
            for index, (group, pages) in enumerate(zip(self.groups, self.tables.pages, strict=False))
            for layer, pool in zip(group.layers, self.pools[index], strict=True)
        }
        for layer, pool in self.states.items():
            caches[layer] = KVView(pool, self.tables.pages[0], tensors[STATES])
        shifted = rows
        if self.multimodal_rope:
            shifted = self.multimodal_rope.shift(self.kernels, given["slots"], given["starts"], given["shifted"])
        rotations = self.kernels.rotations(shifted, self.rope)
        if turns:
            rotations.index_copy_(0, *turns)
        local = self.kernels.rotations(rows, self.local_rope) if self.local_rope else None
        kernels = self.seats.adapt(tensors[ADAPTERS], given.get("outputs")) if self.seats else self.kernels
        batch = Batch(kernels, rows, rotations, caches, given.get("outputs"), embeddings, local)
        return self.run(self._complete(batch, tensors))

    def _schedule(self, layout: Layout) -> Inputs:
        """Attention's work lists."""
        return {
            (index, name): work
            for index, group in enumerate(self.groups)
            for name, work in group.cache.schedule(self.kernels, layout).items()
        }

    def _complete(self, batch: Batch, tensors: dict[int, dict[str, Tensor]]) -> Batch:
        """For a subclass that has added inputs of its own."""
        return batch

    def _locate(self, given: dict[str, Tensor]) -> Rows:
        return self.kernels.locate(self._located, given["slots"], given["starts"], given["offsets"])
