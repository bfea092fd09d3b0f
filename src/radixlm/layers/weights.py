"""Where weights come from, and what all layers that own some have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Protocol

from torch import Tensor

from radixlm.kernels import Kernels

Path = tuple[str | int, ...]


class WeightSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...


@dataclass(frozen=True)
class View:
    """A checkpoint's module that is not laid out as its layer wants it."""

    module: str
    rows: Sequence[int] | None = None  # the outputs to take, in order
    num_rows: int | None = None  # that the module has, if not as many as are taken
    transposed: bool = False  # its weight is [inputs, outputs]

    def format(self, *indices: int) -> View:
        return replace(self, module=self.module.format(*indices))


Part = str | View


def unfuse(module: str, *sizes: int, num_groups: int = 1) -> tuple[View, ...]:
    """The parts of a fused module. Its outputs are `num_groups` runs, each with an equal share of every part."""
    total, views = sum(sizes), []
    for index, size in enumerate(sizes):
        first, share = sum(sizes[:index]) // num_groups, size // num_groups
        runs = [range(start, start + share) for start in range(first, total, total // num_groups)]
        views.append(View(module, runs[0] if num_groups == 1 else [row for run in runs for row in run], total))
    return tuple(views)


def read_part(source: WeightSource, part: Part, member: str, shape: tuple[int, ...]) -> Tensor:
    """The `member`, "weight" or "bias", of a module. It has `shape`, whose first dimension is the outputs."""
    if isinstance(part, str):
        return source.read(f"{part}.{member}", shape)
    stored, name = (part.num_rows or shape[0], *shape[1:]), f"{part.module}.{member}"
    tensor = source.read(name, stored[::-1]).t() if part.transposed else source.read(name, stored)
    rows = part.rows
    if rows is None:
        return tensor
    return tensor[rows.start : rows.stop : rows.step] if isinstance(rows, range) else tensor[list(rows)]


class Weighted(ABC):
    """A layer that owns weights. It is declared by shape, and filled from a checkpoint later."""

    @abstractmethod
    def load(self, kernels: Kernels, source: WeightSource, parts: Sequence[Part]) -> None: ...

    def count_weights(self) -> int:
        """In its matrices, which are all that matters for memory."""
        return 0

    def count_bytes(self) -> int:
        """What they take, once loaded."""
        return 0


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
