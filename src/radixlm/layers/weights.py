"""The interface between layers and checkpoints: `Weighted` layers read their tensors from a `WeightSource`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

import torch
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.quantized import Quantized, Weight, dequantize

W = TypeVar("W", Tensor, Quantized)
Path = tuple[str | int, ...]


class WeightSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...


@runtime_checkable
class QuantizedSource(WeightSource, Protocol):
    """A source that can return quantized matrices as they are. Its plain `read` dequantizes them."""

    def read_quantized(self, name: str, shape: tuple[int, ...], transposed: bool = False) -> Quantized | None:
        """None if the matrix is not quantized. Stacked matrices come back joined by rows.

        `shape` ends with (outputs, inputs). `transposed` says that an unquantized checkpoint would swap the two.
        """


@dataclass(frozen=True)
class View:
    """A checkpoint module whose rows a layer takes only in part, in another order, or transposed."""

    module: str
    rows: Sequence[int] | None = None  # the outputs to take, in order
    num_rows: int | None = None  # that the module has, if not as many as are taken
    transposed: bool = False  # its weight is [inputs, outputs]
    has_bias: bool = True  # False if it is fused with modules that have one, and it has none

    def format(self, *indices: int) -> Self:
        return replace(self, module=self.module.format(*indices))


Part = str | View


def as_view(part: Part) -> View:
    return View(part) if isinstance(part, str) else part


def unfuse(module: str, *sizes: int, num_groups: int = 1) -> tuple[View, ...]:
    """Split a fused module, such as QKV, into parts of these sizes. With `num_groups`, the parts are interleaved."""
    total, views = sum(sizes), []
    for index, size in enumerate(sizes):
        first, share = sum(sizes[:index]) // num_groups, size // num_groups
        runs = [range(start, start + share) for start in range(first, total, total // num_groups)]
        views.append(View(module, runs[0] if num_groups == 1 else [row for run in runs for row in run], total))
    return tuple(views)


def read_part(source: WeightSource, part: Part, member: str, shape: tuple[int, ...]) -> Tensor:
    """Read a module's "weight" or "bias". The first dimension of `shape` is the outputs."""
    if isinstance(part, str):
        return source.read(f"{part}.{member}", shape)
    if member == "bias" and not part.has_bias:
        return torch.zeros(shape)
    stored, name = (part.num_rows or shape[0], *shape[1:]), f"{part.module}.{member}"
    tensor = source.read(name, stored[::-1]).t() if part.transposed else source.read(name, stored)
    return _select(tensor, part.rows)


def read_matrix(source: WeightSource, part: Part, num_outputs: int, num_inputs: int) -> Weight:
    """A module's weight, which stays quantized if it is."""
    view = as_view(part)
    shape = (view.num_rows or num_outputs, num_inputs)
    if (quantized := read_quantized(source, f"{view.module}.weight", shape, view.transposed)) is not None:
        return _select(quantized, view.rows)
    return read_part(source, part, "weight", (num_outputs, num_inputs))


def read_stack(source: WeightSource, name: str, shape: tuple[int, int, int], transposed: bool = False) -> list[Weight]:
    """Split a tensor of stacked matrices, [matrix, outputs, inputs] or if `transposed` [matrix, inputs, outputs]."""
    count, num_outputs, num_inputs = shape
    if (quantized := read_quantized(source, name, shape, transposed)) is not None:
        return [quantized[index * num_outputs : (index + 1) * num_outputs] for index in range(count)]
    return list(source.read(name, (count, num_inputs, num_outputs)).mT if transposed else source.read(name, shape))


def prepare_parts(kernels: Kernels, parts: Sequence[Weight]) -> Sequence[Weight]:
    """Apply --quantization to matrices on their way to `kernels.pack`."""
    if kernels.quant_config:
        return [kernels.quant_config.apply(dequantize(part), kernels.device) for part in parts]
    return parts


def read_quantized(source: WeightSource, name: str, shape: tuple[int, ...], transposed: bool) -> Quantized | None:
    """None if the matrix is not quantized, or the source has no quantized matrices."""
    return source.read_quantized(name, shape, transposed) if isinstance(source, QuantizedSource) else None


def _select(matrix: W, rows: Sequence[int] | None) -> W:
    if rows is None:
        return matrix
    return matrix[rows.start : rows.stop : rows.step] if isinstance(rows, range) else matrix[list(rows)]


class Weighted(ABC):
    """A layer that owns weights. It is declared by shape, and filled from a checkpoint later."""

    @abstractmethod
    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None: ...

    def count_weights(self) -> int:
        """The number of values in its matrices, for estimating memory before loading."""
        return 0

    def count_host_weights(self) -> int:
        """The number of further values, which stay in host memory on any device."""
        return 0

    def count_bytes(self) -> int:
        """The bytes that its matrices take once they are loaded."""
        return 0


class FrozenModule(Weighted):
    """A layer that wraps a PyTorch module, such as a vision tower. Weight updates cannot change it."""

    module: Any

    def list_stored(self) -> Iterator[Tensor]:
        """Its tensors as the checkpoint has them, in the order in which `load` reads them."""
        yield from self.module.state_dict().values()


def find_weighted(layer: object, path: Path = ()) -> Iterator[tuple[Path, Weighted]]:
    """Every weight-owning layer below `layer`, with the field names and list indices that lead to it."""
    if isinstance(layer, Weighted):
        yield path, layer
    elif isinstance(layer, list | tuple):
        for index, item in enumerate(layer):
            yield from find_weighted(item, (*path, index))
    elif is_dataclass(layer):
        for member in fields(layer):
            yield from find_weighted(getattr(layer, member.name, None), (*path, member.name))
