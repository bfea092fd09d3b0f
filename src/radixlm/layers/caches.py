"""What a mixer remembers of earlier positions. Layers that are `Paged` alike share a pool and a page table."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Heads, Ints, Layout
from radixlm.layers.weights import Weighted


class Paged(Protocol):
    """Some numbers for each position."""

    page_dim: ClassVar[int]  # of what `allocate` returns

    @property
    def window(self) -> int | None:
        """The positions that a token sees, its own included; None for all."""

    def count_values(self, page_size: int) -> int:
        """For one page of one layer."""

    def choose_dtype(self, kernels: Kernels) -> torch.dtype: ...

    def allocate(self, kernels: Kernels, num_layers: int, num_pages: int, page_size: int) -> Tensor:
        """A `KVView.pool` for each layer."""

    def schedule(self, kernels: Kernels, layout: Layout) -> dict[str, Ints]:
        """A step's `KVView.work`."""


@dataclass(frozen=True)
class KeysAndValues:
    page_dim: ClassVar[int] = 2
    heads: Heads

    @property
    def window(self) -> int | None:
        return None if self.heads.two_way else self.heads.window  # such a prompt is computed whole

    def count_values(self, page_size: int) -> int:
        return page_size * 2 * self.heads.num_kv * self.heads.dim

    def choose_dtype(self, kernels: Kernels) -> torch.dtype:
        return kernels.choose_cache_dtype(self.heads)

    def allocate(self, kernels: Kernels, num_layers: int, num_pages: int, page_size: int) -> Tensor:
        return kernels.allocate_pool(num_layers, num_pages, page_size, self.heads)

    def schedule(self, kernels: Kernels, layout: Layout) -> dict[str, Ints]:
        return kernels.schedule(layout, self.heads)


@dataclass(frozen=True)
class CacheSet:
    """Several caches of one layer, such as its keys and values and its index keys. Each is in its own cache group."""

    members: tuple[Paged, ...]


@dataclass(frozen=True)
class Recurrent:
    """One state that sums up all positions. The layer's `KVView.pool` is float32 [state, float]."""

    count_floats: Callable[[Kernels], int]  # of a state, whose layout the backend chooses


class ExtraState(Weighted):
    """A recurrent layer in a block whose mixer is recurrent too. Its `KVView` is `Batch.caches[layer, INDEX]`.

    It takes as many rows of the state pool as it needs, so its `KVView.pool` is float32 [part, state, float].
    """

    INDEX: ClassVar[int] = 1

    @property
    @abstractmethod
    def num_state_floats(self) -> int: ...


Cache = Paged | CacheSet | Recurrent
CacheKey = int | tuple[int, int]  # a layer; or for a later member of its `CacheSet`, the layer and that member's index


@dataclass(frozen=True)
class Elsewhere:
    """The cache of a layer that another rank computes. Its group exists here too, so that all number them alike."""

    cache: Cache | None
