"""The kernels as the layers see them in a step with adapters, which is how no block has to mention those."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.lora import LoraOps, LoraStack
from radixlm.kernels.operands import Matrix, Norm


class LoraKernels:
    """`Kernels` for one pass through the model."""

    def __init__(
        self, kernels: Kernels, stacks: Mapping[int, LoraStack], work: dict[str, Tensor], output_rows: Tensor | None
    ) -> None:
        """`stacks` go by the `id` of their matrices. The work lists are "rows", and "outputs" for `output_rows`."""
        self._kernels, self._stacks = kernels, stacks
        self._ops = kernels.ops(LoraOps)
        self._lists, self._work, self._output_rows = work, work["rows"], output_rows

    def linear(self, x: Tensor, matrix: Matrix, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        if (stack := self._stacks.get(id(matrix))) is None:
            return self._kernels.linear(x, matrix, norm, add_to)
        return self._ops.linear(x, matrix, stack, self._work, norm, add_to)

    def select(self, x: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
        if rows is self._output_rows:  # the decoder goes on with these alone
            self._work = self._lists["outputs"]
        return self._kernels.select(x, rows, out)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)
