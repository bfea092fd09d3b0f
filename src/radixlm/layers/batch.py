"""A plan as the layers see it."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.operands import KVView, Rows


@dataclass(frozen=True)
class Batch:
    kernels: Kernels
    rows: Rows
    rotations: Tensor
    caches: list[KVView]  # by layer
    output_rows: Tensor | None  # whose final hidden states are wanted; None for all
