"""What each layer took from the checkpoint, which is what an update may give it later."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from radixlm.kernels.quantized import Quantized
from radixlm.layers.weights import Part, Weighted, WeightSource, read_quantized


class TensorRead(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # from `describe` if it came quantized
    transposed: bool = False


class ReadLog:
    """A `WeightSource` for one layer, which takes notes."""

    def __init__(self, source: WeightSource) -> None:
        self.tensors: dict[str, TensorRead] = {}
        self.present: set[str] = set()  # of the names that the layer asked about
        self._source: Any = source

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(read.dtype, str) for read in self.tensors.values())

    def __contains__(self, name: str) -> bool:
        if name in self._source:
            self.present.add(name)
        return name in self.present

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor: Tensor = self._source.read(name, shape)
        self.tensors[name] = TensorRead(shape, tensor.dtype)
        return tensor

    def read_quantized(self, name: str, shape: tuple[int, ...], transposed: bool = False) -> Quantized | None:
        if (quantized := read_quantized(self._source, name, shape, transposed)) is not None:
            self.tensors[name] = TensorRead(shape, describe(quantized), transposed)
        return quantized

    def close(self) -> None:
        """Let go of the files."""
        self._source = None


def describe(matrix: Quantized) -> str:
    """Equal for matrices that are packed to the same shapes."""
    parts = (matrix.codes, matrix.scales, matrix.zeros, matrix.order)
    return repr((matrix.kind, matrix.rounds_inputs, *(None if t is None else (t.dtype, t.shape) for t in parts)))


class LoadedLayer(NamedTuple):
    layer: Weighted
    parts: list[Part]
    reads: ReadLog
