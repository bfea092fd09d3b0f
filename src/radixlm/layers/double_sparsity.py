"""Double sparsity (Yang et al., 2024): sparse attention for the output tokens of a model that was trained dense.

A position's index key is its label: a few heavy channels of its key. The queries of a KV head score the labels with the
same channels, and attend to the positions with the highest sum. Prompt tokens keep dense attention.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Heads, Ints, KVView, Layout
from radixlm.kernels.sparse_attention import IndexHeads, SparseOps
from radixlm.layers.batch import Batch
from radixlm.layers.caches import CacheSet, KeysAndValues
from radixlm.layers.sparse_attention import IndexKeys

MAX_ROWS = 256  # that select at once. This bounds the memory for a retracted sequence's output, which comes in chunks


@dataclass(frozen=True)
class PromptKeysAndValues(KeysAndValues):
    """Its work lists have only the rows of prompts."""

    def schedule(self, kernels: Kernels, layout: Layout) -> dict[str, Ints]:
        assert layout.prompt_lengths is not None
        kept = layout.prompt_lengths > 0
        slots, starts, lengths = layout.slots[kept], layout.starts[kept], layout.prompt_lengths[kept]
        # Always padded, so that the warm-up's decoding steps also compile the kernel for a prompt's span of one token.
        padded = layout.num_padded_rows or len(kept)
        prompts = Layout(slots, starts, lengths, layout.first_rows[kept], [], None, padded, layout.lookahead)
        return kernels.schedule(prompts, self.heads)


@dataclass(frozen=True)
class Labels(IndexKeys):
    """Its work lists are for the rows of outputs, in parts. Part 0 has "0 rows", and "0 NAME" for attention's."""

    heads: Heads
    index: IndexHeads

    def schedule(self, kernels: Kernels, layout: Layout) -> dict[str, Ints]:
        assert layout.prompt_lengths is not None
        first_outputs = (layout.first_rows + layout.prompt_lengths).repeat(layout.lengths)
        rows = np.flatnonzero(np.arange(len(first_outputs)) >= first_outputs).astype(np.int32)
        if layout.num_padded_rows:
            rows = np.pad(rows, (0, layout.num_padded_rows - len(rows)), constant_values=-1)
        work: dict[str, Ints] = {}
        for part, first in enumerate(range(0, len(rows), MAX_ROWS)):
            listed = rows[first : first + MAX_ROWS]
            own = kernels.ops(SparseOps).schedule(len(listed), self.heads, self.index) | {"rows": listed}
            work |= {f"{part} {name}": values for name, values in own.items()}
        return work


@dataclass(eq=False)
class DoubleSparsity:
    """The settings of one attention layer."""

    channels: Tensor  # int32 [KV head, heavy channel]
    top_k: int
    max_dense: int  # see `IndexHeads`

    @property
    def index(self) -> IndexHeads:
        num_kv, num_channels = self.channels.shape
        return IndexHeads(1, num_channels, self.top_k, num_keys=num_kv, has_relu=False, max_dense=self.max_dense)

    def shard(self, kv_heads: range) -> Self:
        return replace(self, channels=self.channels[kv_heads.start : kv_heads.stop].clone())

    def list_caches(self, heads: Heads) -> CacheSet:
        return CacheSet((PromptKeysAndValues(heads), Labels(self.channels.numel(), heads, self.index)))

    def attend(self, qkv: Tensor, heads: Heads, batch: Batch, layer: int, kv: KVView) -> Tensor:
        """`Kernels.attend`, after the step's keys have been stored."""
        ops, rows, labels = batch.kernels.ops(SparseOps), batch.rows, batch.caches[layer, 1]
        self.channels = self.channels.to(qkv.device)  # the warm-up moves them
        queries = ops.label(qkv, heads, self.channels, rows, kv, labels)
        out = batch.kernels.attend(qkv, heads, rows, kv)
        parts: dict[str, dict[str, Tensor]] = {}
        for key, values in labels.work.items():
            part, name = key.split()
            parts.setdefault(part, {})[name] = values
        for work in parts.values():
            selection = ops.select(queries, None, self.index, rows, labels, work["rows"])
            ops.attend(qkv, heads, selection, rows, replace(kv, work=work), out)
        return out
