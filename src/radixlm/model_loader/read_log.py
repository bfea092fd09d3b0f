"""Records which tensors each layer read at start-up, with their shapes and dtypes. A weight update must match."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from radixlm.kernels.quantized import Quantized
from radixlm.layers.weights import Part, Weighted, WeightSource, read_quantized


class TensorRead(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # for a quantized matrix, the string from `describe`
    transposed: bool = False


class ReadLog:
    """Wraps the `WeightSource` of one layer, and records what that layer reads."""

    def __init__(self, source: WeightSource) -> None:
        self.tensors: dict[str, TensorRead] = {}
        self.present: set[str] = set()  # the names that the layer tested with `in`, and found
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
        """Drop the source, so that its files can be unmapped."""
        self._source = None


def describe(matrix: Quantized) -> str:
    """A string that is equal for two quantized matrices if they are packed alike."""
    parts = (matrix.codes, matrix.scales, matrix.zeros, matrix.order, matrix.block_scales)
    return repr((matrix.kind, matrix.rounds_inputs, *(None if t is None else (t.dtype, t.shape) for t in parts)))


class LoadedLayer(NamedTuple):
    layer: Weighted
    parts: list[Part]
    reads: ReadLog
