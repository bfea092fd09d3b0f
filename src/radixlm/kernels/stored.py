"""Looks into packed matrices, for the sake of updating weights and of showing them."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from radixlm.kernels.operands import Matrix
from radixlm.kernels.reference import Kit


class Stored(Kit):
    def view_floats(self, matrix: Matrix) -> Tensor | None:
        """Its `weight` with one float for each weight, in any order. None if it is quantized."""
        return matrix.weight if type(matrix) is Matrix else None

    def read_rows(self, matrix: Matrix, rows: Sequence[int]) -> Tensor | None:
        """[row, input], with rows counted as in the parts that were packed. None if this kind cannot be read back."""
        return matrix.weight[list(rows)] if type(matrix) is Matrix else None

    def read_bias(self, matrix: Matrix, rows: Sequence[int]) -> Tensor | None:
        return matrix.bias[list(rows)] if type(matrix) is Matrix and matrix.bias is not None else None
