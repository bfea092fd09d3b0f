"""`Stored` for the panels of `packing`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from radixlm.kernels.cpu.arguments import LANES, PANEL
from radixlm.kernels.cpu.packing import FLOAT_TYPES, KINDS, Panels
from radixlm.kernels.operands import Matrix
from radixlm.kernels.stored import Stored


class CpuStored(Stored):
    def view_floats(self, matrix: Matrix) -> Tensor | None:
        assert isinstance(matrix, Panels)
        return matrix.weight.view(FLOAT_TYPES[matrix.element]) if matrix.element in FLOAT_TYPES else None

    def read_rows(self, matrix: Matrix, rows: Sequence[int]) -> Tensor | None:
        assert isinstance(matrix, Panels)
        if matrix.element in KINDS.values():
            return None
        values: Tensor = self.kernels.embed(_locate(matrix, rows), matrix, 1.0)
        return values

    def read_bias(self, matrix: Matrix, rows: Sequence[int]) -> Tensor | None:
        return None if matrix.bias is None else matrix.bias[_locate(matrix, rows)]


def _locate(matrix: Matrix, rows: Sequence[int]) -> Tensor:
    """Their places in the order of the panels."""
    assert isinstance(matrix, Panels)
    places = torch.tensor(rows, dtype=torch.int32)
    if not matrix.gate:
        return places
    half, output = places // matrix.num_outputs, places % matrix.num_outputs
    return output // LANES * PANEL + half * LANES + output % LANES
