"""What each layer took from the checkpoint, which is what an update may give it later."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from radixlm.layers.weights import Part, Weighted, WeightSource


class Read(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None if it came quantized


class Reads:
    """A `WeightSource` for one layer, which takes notes."""

    def __init__(self, source: WeightSource) -> None:
        self.tensors: dict[str, Read] = {}
        self.present: set[str] = set()  # of the names that the layer asked about
        self._source: Any = source

    def __contains__(self, name: str) -> bool:
        if name in self._source:
            self.present.add(name)
        return name in self.present

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor: Tensor = self._source.read(name, shape)
        self.tensors[name] = Read(shape, tensor.dtype)
        return tensor

    def read_quantized(self, name: str, shape: tuple[int, ...], transposed: bool = False) -> Any:
        """None if it is floats, as it is in any source without this method."""
        read = getattr(self._source, "read_quantized", None)
        quantized = read(name, shape, transposed) if read else None
        if quantized is not None:
            self.tensors[name] = Read(shape, None)
        return quantized

    def close(self) -> None:
        """Let go of the files."""
        self._source = None


class Loaded(NamedTuple):
    layer: Weighted
    parts: list[Part]
    reads: Reads
