"""The kernels as the layers see them in a step with adapters, which is how no block has to mention those."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.adapters import Adapters, Stack
from radixlm.kernels.operands import Matrix, Norm


class AdaptedKernels:
    """`Kernels` for one pass through the model."""

    def __init__(self, kernels: Kernels, stacks: Mapping[int, Stack], work: Tensor, output_work: Tensor) -> None:
        """`stacks` go by the `id` of their matrices. The work lists are for all rows, and for the output rows."""
        self._kernels, self._stacks = kernels, stacks
        self._kit = kernels.kit(Adapters)
        self._work, self._output_work = work, output_work

    def linear(self, x: Tensor, matrix: Matrix, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        if (stack := self._stacks.get(id(matrix))) is None:
            return self._kernels.linear(x, matrix, norm, add_to)
        return self._kit.linear(x, matrix, stack, self._work, norm, add_to)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        """The decoder goes on with the output rows alone."""
        self._work = self._output_work
        return self._kernels.select(x, rows)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)
