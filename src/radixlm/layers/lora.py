"""Adds LoRA to the linear layers by wrapping the kernels, so that no model has to mention adapters."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.lora import LoraOps, LoraStack
from radixlm.kernels.operands import Matrix, Norm


class LoraKernels:
    """Stands in for `Kernels` during one forward pass whose batch uses adapters."""

    def __init__(
        self, kernels: Kernels, stacks: Mapping[int, LoraStack], work: dict[str, Tensor], output_rows: Tensor | None
    ) -> None:
        """`stacks` are keyed by the `id` of their base matrix. `work` has kernel plans for "rows" and for "outputs"."""
        self._kernels, self._stacks = kernels, stacks
        self._ops = kernels.ops(LoraOps)
        self._lists, self._work, self._output_rows = work, work["rows"], output_rows

    def linear(self, x: Tensor, matrix: Matrix, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        if (stack := self._stacks.get(id(matrix))) is None:
            return self._kernels.linear(x, matrix, norm, add_to)
        return self._ops.linear(x, matrix, stack, self._work, norm, add_to)

    def linear_pieces(self, x: Tensor, matrix: Matrix, norm: Norm | None) -> list[Tensor]:
        if id(matrix) in self._stacks:
            return [self.linear(x, matrix, norm)]
        return self._kernels.linear_pieces(x, matrix, norm)

    mlp = Kernels.mlp  # through this class's `linear`

    def select(self, x: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
        if rows is self._output_rows:  # from here on the decoder computes only the output rows
            self._work = self._lists["outputs"]
        return self._kernels.select(x, rows, out)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)
