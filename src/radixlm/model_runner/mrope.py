"""Multimodal RoPE. A feature has a time, a row and a column, and each of RoPE's frequencies reads one of them.

Text has all three equal, and goes on from the largest so far. After a prompt's last feature that is the position plus
a constant, so decoding needs only a shift for each slot, and stays within graphs and recordings.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Frequencies, Ints, Rows, Tables
from radixlm.kernels.transfer import upload

Coordinates = NDArray[np.int64]  # [axis, position]


class GivenRotations(NamedTuple):
    """Rows whose rotations do not follow from their positions."""

    rows: Tensor  # int64
    rotations: Tensor


class MultimodalRope:
    def __init__(self, axes: list[int], frequencies: Frequencies, tables: Tables) -> None:
        self._axes, self._frequencies = axes, frequencies
        num_slots, width = tables.tokens.shape
        self.max_shift = width - 1
        self.shifts = np.zeros(num_slots + 1, np.int32)  # by slot; the last is for padding
        # `locate` finds true positions, and reads the token at each. A shifted one may lie past the real table.
        self._tables = replace(tables, tokens=tables.tokens.new_zeros(1, 2 * width).expand(num_slots, -1))

    def shift(self, kernels: Kernels, slots: Tensor, starts: Tensor, shifted_offsets: Tensor) -> Rows:
        return kernels.locate(self._tables, slots, starts, shifted_offsets)

    def rotate(self, rows: Ints, coordinates: Coordinates) -> GivenRotations:
        table = self._frequencies.table
        angles = upload(np.ascontiguousarray(coordinates[self._axes].T, np.float32), table.device) * table[0]
        rotations = torch.cat([angles.cos(), angles.sin()], dim=1) * self._frequencies.scale
        return GivenRotations(upload(rows.astype(np.int64), table.device), rotations)


def lay_out(runs: Iterable[tuple[int, Coordinates]]) -> tuple[Coordinates, int]:
    """From each run's start and own coordinates: those of the prompt up to its last feature, and the shift after."""
    parts, position, shift = [], 0, 0
    for start, own in runs:
        parts += [np.tile(np.arange(position, start) + shift, (3, 1)), own + start + shift]
        position = start + own.shape[1]
        shift += int(own.max()) + 1 - own.shape[1]
    return np.concatenate(parts, axis=1), shift
