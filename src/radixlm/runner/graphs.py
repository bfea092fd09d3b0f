"""CUDA graphs for steps in which every span has length 1. Other steps launch their kernels one by one."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from radixlm.kernels.operands import Layout
from radixlm.kernels.transfer import join, stage, upload
from radixlm.runner.forward import Forward


def default_sizes(largest: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 32)]
    return [size for size in sizes if size < largest] + [largest]


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    hidden: Tensor  # good until the next replay of any graph: they share their memory


class Graphs:
    def __init__(self, forward: Forward, examples: Iterable[Layout]) -> None:
        """Capture a graph for each kind of step among `examples`, which should come largest first."""
        self._forward = forward
        self._device = forward.kernels.device
        self._graphs: dict[tuple[int, Hashable], Graph] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device)
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(stream):
            for layout in examples:
                size = len(layout.slots)
                inputs = forward.prepare(replace(layout, num_padded_rows=size))
                if (size, tuple(inputs)) in self._graphs:
                    continue
                joined = upload(join(list(inputs.values())), self._device)
                if not self._graphs:
                    forward.compute(inputs, joined)  # cuBLAS sets up a new stream in ways that cannot be captured
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                hidden = forward.compute(inputs, joined)
                graph.capture_end()
                graph.replay()  # the first replay uploads the graph
                self._graphs[size, tuple(inputs)] = Graph(graph, joined, hidden)
        torch.cuda.synchronize(self._device)
        self._sizes = sorted({size for size, _ in self._graphs})

    def __call__(self, layout: Layout) -> Tensor:
        count = len(layout.slots)
        if count > self._sizes[-1] or layout.output_rows is not None or layout.lengths.max() > 1:
            return self._forward(layout)
        size = self._sizes[bisect_left(self._sizes, count)]
        inputs = self._forward.prepare(replace(layout, num_padded_rows=size))
        captured = self._graphs.get((size, tuple(inputs)))
        if captured is None:
            return self._forward(layout)
        captured.inputs.copy_(stage(join(list(inputs.values())), self._device), non_blocking=True)
        captured.graph.replay()
        return captured.hidden[:count]
