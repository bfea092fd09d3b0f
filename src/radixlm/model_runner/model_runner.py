"""One forward pass, in two halves: the host builds arrays, then the device does work that depends only on their copies.

That split is what lets a CUDA graph or a CPU recording replay the second half.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from torch import Tensor

from radixlm.distributed.dp_attention import DataParallelRows
from radixlm.kernels import Kernels
from radixlm.kernels.operands import Ints, KVView, Layout, Rows, Tables
from radixlm.kernels.transfer import join, split, upload
from radixlm.layers import Batch, Decoder, Embeddings
from radixlm.layers.caches import CacheKey
from radixlm.layers.double_sparsity import Labels
from radixlm.model_runner.kv_pools import group_layers
from radixlm.model_runner.lora_slots import LoraSlots
from radixlm.model_runner.mrope import GivenRotations, MultimodalRope
from radixlm.model_runner.recurrent_states import find_recurrent, place_states, schedule_states
from radixlm.plan import Admission

Inputs = dict[tuple[int, str], Ints]  # by (layer group, name)
ROWS = -1  # the "group" of the arrays that describe the rows
STATES = -2  # of the work lists that all recurrent layers share
LORA = -3  # of the adapters' work lists
OWN_ROWS, OWN_LORA = -4, -5  # of the same for this rank's rows, under data-parallel attention


class ModelRunner:
    def __init__(
        self,
        model: Decoder,
        kernels: Kernels,
        tables: Tables,
        context_length: int,
        *,
        states: Tensor | None = None,
        lora: LoraSlots | None = None,
        dp_rank: int | None = None,
        mrope_axes: list[int] | None = None,
        taps: tuple[Callable[[int, Tensor], None], ...] = (),
        reads_next_token: bool = False,
        rotates_next: bool = False,
    ) -> None:
        """`states` is the pool of its recurrent layers.

        A draft head's position `reads_next_token`. With `rotates_next` too, RoPE uses that token's position.
        """
        self.model, self.kernels, self.tables, self.lora, self.states = model, kernels, tables, lora, states
        self.model_fn: Callable[[Batch], Tensor] = model  # a draft head also keeps what lies between the layers
        self.groups = group_layers(model)
        self.pools: list[Tensor] = []  # by group: [layer, ...]
        self.rope = rope = model.rope.frequencies(context_length, kernels.device)
        self.mrope = MultimodalRope(mrope_axes, rope, tables) if mrope_axes else None
        self._local_rope = model.local_rope.frequencies(0, kernels.device) if model.local_rope else None
        self._dp_rows = None if dp_rank is None else DataParallelRows(dp_rank, len(tables.tokens))
        self._taps, self._reads_next_token, self._rotates_next = taps, reads_next_token, rotates_next
        # Where sequences restart, a token is rotated as if all the known ones were the prompt.
        self._located = replace(tables, num_prompt_tokens=tables.num_tokens) if rope.restarts else tables
        self._layer_pools: list[tuple[CacheKey, int, Tensor, Tensor]] = []  # (layer, group, pool, page table)
        self._is_recurrent = bool(find_recurrent(model))
        self._has_labels = any(isinstance(group.cache, Labels) for group in self.groups)
        self._num_prompt_tokens = np.zeros(len(tables.tokens), np.int32)  # by slot

    def allocate_pools(self, num_pages: list[int], page_size: int) -> None:
        counts = zip(self.groups, num_pages, strict=True)
        self.use_pools([group.cache.allocate(self.kernels, len(group.layers), n, page_size) for group, n in counts])

    def use_pools(self, pools: list[Tensor]) -> None:
        self.pools, self._layer_pools = pools, []
        for index, (group, pool) in enumerate(zip(self.groups, pools, strict=True)):
            pages = self.tables.pages[index]
            self._layer_pools += [(layer, index, own, pages) for layer, own in zip(group.layers, pool, strict=True)]
        for layer, rows in place_states(self.model, self.kernels)[0].items():
            assert self.states is not None
            self._layer_pools.append((layer, STATES, self.states[rows], self.tables.pages[0]))

    def borrow_pools(self, owner: Self, sources: Sequence[int]) -> None:
        """Let each layer read the cache of `owner`'s layer in `sources`, for the same requests as `owner` does."""
        theirs = {layer: (pool, pages) for layer, _, pool, pages in owner._layer_pools}
        own = [(layer, index) for index, group in enumerate(self.groups) for layer in group.layers]
        source_of: dict[CacheKey, int] = dict(enumerate(sources))
        self._layer_pools = [(layer, index, *theirs[source_of[layer]]) for layer, index in own]
        self._dp_rows = owner._dp_rows

    def admit(self, admission: Admission) -> None:
        self._num_prompt_tokens[admission.slot] = len(admission.request.prompt)
        if self.lora:
            self.lora.admit(admission.slot, admission.request.adapter)
        if self._dp_rows:
            self._dp_rows.admit(admission.slot, admission.dp_rank)

    def clear_slots(self) -> None:
        """While nothing runs: let dummy batches use any slot."""
        self.tables.pages.zero_()
        if self.lora:
            self.lora.clear_assignments()
        if self._dp_rows:
            self._dp_rows.claim_all()

    def __call__(
        self, layout: Layout, embeddings: Embeddings | None = None, rotations: GivenRotations | None = None
    ) -> Tensor:
        """The final hidden states of the layout's output rows."""
        inputs = self.prepare(layout)
        return self.compute(inputs, upload(join(list(inputs.values())), self.kernels.device), embeddings, rotations)

    def find_token_ids(self, layout: Layout) -> Tensor:
        """The token of each row, on the device."""
        rows = self._list_rows(layout)
        arrays = [rows[name] for name in ("slots", "starts", "offsets")]
        return self.kernels.locate(self.tables, *split(upload(join(arrays), self.kernels.device), arrays)).token_ids

    def prepare(self, layout: Layout) -> Inputs:
        rows = self._list_rows(layout)
        inputs = {(ROWS, name): values for name, values in rows.items()}
        if own := self._dp_rows.restrict(layout) if self._dp_rows else layout:
            if self._has_labels:  # exact, since only drafts make a start inexact, and they come after the prompt
                left = self._num_prompt_tokens[own.slots] - own.starts
                own = replace(own, prompt_lengths=left.clip(0, own.lengths))
            for index, group in enumerate(self.groups):
                inputs |= {(index, name): work for name, work in group.cache.schedule(self.kernels, own).items()}
            if self._is_recurrent:
                inputs |= {(STATES, name): work for name, work in schedule_states(own).items()}
        if self.lora:
            lists = self.lora.schedule(rows["slots"], layout.output_rows)
            inputs |= {(LORA, name): work for name, work in lists.items()}
        if self._dp_rows:
            own_rows = self._dp_rows.prepare(rows, layout.num_padded_rows)
            inputs |= {(OWN_ROWS, name): values for name, values in own_rows.items()}
            if self.lora and own:
                inputs[OWN_LORA, "rows"] = self.lora.schedule(own_rows["slots"], None)["rows"]
        return inputs

    def compute(
        self,
        inputs: Inputs,
        joined: Tensor,
        embeddings: Embeddings | None = None,
        given_rotations: GivenRotations | None = None,
    ) -> Tensor:
        """`joined` is the device's copy of `inputs`, of which only names and shapes are read here."""
        tensors: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for (index, name), tensor in zip(inputs, split(joined, list(inputs.values())), strict=True):
            tensors[index][name] = tensor
        given, kernels, lora = tensors[ROWS], self.kernels, self.lora
        rotated = rows = self._locate(given, "offsets")
        if self._reads_next_token:
            following = self._locate(given, "next")
            rows, rotated = replace(rows, token_ids=following.token_ids), following if self._rotates_next else rows
        shifted = (
            self.mrope.shift(kernels, given["slots"], given["starts"], given["shifted"]) if self.mrope else rotated
        )
        rotations = kernels.rotations(shifted, self.rope)
        if given_rotations:
            rotations.index_copy_(0, *given_rotations)
        batch = Batch(
            lora.adapt(tensors[LORA], given.get("outputs")) if lora else kernels,
            rows,
            rotations,
            {layer: KVView(pool, pages, tensors[index]) for layer, index, pool, pages in self._layer_pools},
            given.get("outputs"),
            embeddings,
            kernels.rotations(rotated, self._local_rope) if self._local_rope else None,
            self._taps,
            tokens=self.tables.tokens,
        )
        if self._dp_rows:
            located = self._locate(own, "offsets") if len((own := tensors[OWN_ROWS])["rows"]) else None
            adapted = lora.adapt(tensors[OWN_LORA], None) if lora and located else kernels
            batch = self._dp_rows.extend(batch, own, adapted, located)
        return self.model_fn(batch)

    def _list_rows(self, layout: Layout) -> dict[str, Ints]:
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
        rows = {"slots": slots, "starts": starts, "offsets": offsets}
        if self._reads_next_token:
            rows["next"] = offsets + 1
        if self.mrope:
            rows["shifted"] = offsets + self.mrope.shifts[slots]
        if layout.output_rows is not None:
            rows["outputs"] = layout.output_rows
        return rows

    def _locate(self, given: dict[str, Tensor], offsets: str) -> Rows:
        return self.kernels.locate(self._located, given["slots"], given["starts"], given[offsets])
