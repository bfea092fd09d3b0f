"""Steps that are recorded once and replayed without Python, for kernels that run on the host."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from radixlm.kernels.operands import Ints, Layout
from radixlm.kernels.transfer import join
from radixlm.model_runner.cuda_graphs import CudaGraphs
from radixlm.model_runner.model_runner import ModelRunner

MAX_RECORDINGS = 128
MAX_SPAN = 32  # a step with a longer one is slow anyway, and seldom comes twice


class Recording(NamedTuple):
    inputs: Ints
    replay: Callable[[], Tensor]  # its result is good until the next replay of any recording


class CpuReplays:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._recordings: dict[Hashable, Recording] = {}  # by the shapes of the inputs; least recently used first

    def __call__(self, layout: Layout) -> Tensor:
        inputs = self._runner.prepare(layout)
        joined = join(list(inputs.values()))
        shapes = tuple((name, array.shape) for name, array in inputs.items())
        if recording := self._recordings.pop(shapes, None):
            recording.inputs[:] = joined
        else:
            tensor = torch.from_numpy(joined)
            recording = Recording(joined, self._runner.kernels.record(lambda: self._runner.compute(inputs, tensor)))
        if layout.lengths.max() <= MAX_SPAN:
            self._recordings[shapes] = recording
            if len(self._recordings) > MAX_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
        return recording.replay()


def accelerate(runner: ModelRunner, examples: list[Layout]) -> Callable[[Layout], Tensor]:
    """The fastest way to run a forward pass on its device. On a GPU, a graph is captured for each of the examples."""
    if examples and runner.kernels.can_capture:
        return CudaGraphs(runner, examples)
    return CpuReplays(runner) if runner.kernels.can_record else runner
