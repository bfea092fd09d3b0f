"""Lets one pipeline stage run a forward pass without the others, which are busy with other steps.

Whatever the pass needs from another stage is in a `StageBuffer` before it starts: the residual stream, and the tokens'
embeddings, whose table all ranks divide. `worker/pipeline.py` fills the buffers.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from radixlm.distributed.process_group import Communicator
from radixlm.kernels import Kernels
from radixlm.kernels.operands import Matrix
from radixlm.layers.linear import Linear


class StageBuffer:
    """Activations [row, width]. For steps that a CUDA graph can run, their address never changes."""

    def __init__(self, kernels: Kernels, width: int, max_graph_rows: int) -> None:
        self.width = width
        self._fixed = self._large = kernels.empty(max_graph_rows, width).zero_()

    def view(self, num_rows: int) -> Tensor:
        if num_rows <= len(self._fixed):
            return self._fixed[:num_rows]
        if num_rows > len(self._large):
            self._large = self._fixed.new_zeros(num_rows, self.width)
        return self._large[:num_rows]

    def write(self, x: Tensor) -> None:
        self.view(len(x)).copy_(x)

    def read(self, out: Tensor, scale: float = 1.0) -> None:
        torch.mul(self.view(len(out)), scale, out=out)


@dataclass(frozen=True)
class PipelineStage:
    index: int
    embeddings: Mapping[Linear, StageBuffer]  # by the table that they come from
    outputs: list[list[StageBuffer]]  # of every stage but the last: what it sends to the later ones
    communicator: Communicator  # a rank of each stage


class StageKernels:
    """`Kernels` that take the tokens' embeddings from their buffers."""

    def __init__(self, kernels: Kernels, embeddings: Mapping[Linear, StageBuffer]) -> None:
        self._kernels, self._buffers = kernels, {id(table.matrix): buffer for table, buffer in embeddings.items()}

    def embed(self, token_ids: Tensor, matrix: Matrix, scale: float, add_to: Tensor | None = None) -> Tensor:
        if (buffer := self._buffers.get(id(matrix))) is None:
            return self._kernels.embed(token_ids, matrix, scale, add_to)
        assert add_to is None
        x = self._kernels.empty(len(token_ids), buffer.width)
        self._kernels.host_callback(lambda out: buffer.read(out, scale), x)
        return x

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)
