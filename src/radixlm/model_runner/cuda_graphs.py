"""CUDA graphs for steps in which every span is short. Other steps launch their kernels one by one."""

from bisect import bisect_left
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from radixlm.kernels.operands import Layout
from radixlm.kernels.transfer import join, stage, upload
from radixlm.model_runner.model_runner import ModelRunner
from radixlm.plan import SharedPrefix

# Each row of a span reads the context by itself. Past these, that costs more than the launches saved.
MAX_SPAN = 32
MAX_REREAD_TOKENS = 1 << 18


def default_sizes(largest: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 32)]
    return [size for size in sizes if size < largest] + [largest]


def _are_short(layout: Layout) -> bool:
    num_reread = (layout.lengths - 1) @ layout.starts.astype(np.int64)
    return bool(layout.lengths.max() <= MAX_SPAN and num_reread <= MAX_REREAD_TOKENS)


def as_single_rows(layout: Layout) -> Layout:
    """The same step, with a span for each row.

    That works because attention stores every key before it reads any, and `schedule_states` joins the rows again.
    """
    rows = np.arange(layout.lengths.sum(), dtype=np.int32)
    starts = rows + (layout.starts - layout.first_rows).repeat(layout.lengths)
    shared = [SharedPrefix(count, layout.first_rows[spans].tolist()) for count, spans in layout.shared_prefixes]
    slots = layout.slots.repeat(layout.lengths)
    offsets = rows + ((0 if layout.offsets is None else layout.offsets) - layout.first_rows).repeat(layout.lengths)
    ones = np.ones_like(rows)
    return Layout(
        slots, starts, ones, rows, shared, layout.output_rows, state_moves=layout.state_moves, offsets=offsets
    )


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    hidden: Tensor  # good until the next replay of any graph: they share their memory


class CudaGraphs:
    def __init__(self, runner: ModelRunner, examples: Iterable[Layout]) -> None:
        """Capture a graph for each kind of step among `examples`, which should come largest first."""
        self._runner = runner
        self._device = runner.kernels.device
        self._graphs: dict[tuple[int, Hashable], Graph] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device)
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(stream):
            for layout in examples:
                size = len(layout.slots)
                inputs = runner.prepare(replace(layout, num_padded_rows=size))
                if (size, tuple(inputs)) in self._graphs:
                    continue
                joined = upload(join(list(inputs.values())), self._device)
                if not self._graphs:
                    runner.compute(inputs, joined)  # cuBLAS sets up a new stream in ways that cannot be captured
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                hidden = runner.compute(inputs, joined)
                graph.capture_end()
                graph.replay()  # the first replay uploads the graph
                self._graphs[size, tuple(inputs)] = Graph(graph, joined, hidden)
        torch.cuda.synchronize(self._device)
        self._sizes = sorted({size for size, _ in self._graphs})

    def __call__(self, layout: Layout) -> Tensor:
        count = int(layout.lengths.sum())
        if count > self._sizes[-1] or (count > len(layout.slots) and not _are_short(layout)):
            return self._runner(layout)
        size = self._sizes[bisect_left(self._sizes, count)]
        singles = layout if count == len(layout.slots) else as_single_rows(layout)
        inputs = self._runner.prepare(replace(singles, output_rows=None, num_padded_rows=size))
        joined = join(list(inputs.values()))
        if captured := self._graphs.get((size, tuple(inputs))):
            captured.inputs.copy_(stage(joined, self._device), non_blocking=True)
            captured.graph.replay()
            hidden = captured.hidden
        else:  # still padded: other ranks, whose work lists differ, may have a graph and add up that many rows
            hidden = self._runner.compute(inputs, upload(joined, self._device))
        if layout.output_rows is None:
            return hidden[:count]
        return hidden.index_select(0, upload(layout.output_rows, self._device))
