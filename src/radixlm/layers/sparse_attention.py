"""The caches of a sparse attention layer: the index keys that it selects by, and the keys and values that it reads."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Ints, Layout
from radixlm.kernels.sparse_attention import IndexHeads, SparseOps
from radixlm.layers.caches import KeysAndValues


@dataclass(frozen=True)
class IndexKeys:
    """One vector for each position, whose first columns are the keys that `SparseOps.select` scores."""

    page_dim: ClassVar[int] = 1
    width: int

    @property
    def window(self) -> int | None:
        return None

    def count_values(self) -> int:
        return self.width

    def choose_dtype(self, kernels: Kernels) -> torch.dtype:
        return kernels.dtype

    def allocate(self, kernels: Kernels, num_layers: int, num_pages: int, page_size: int) -> Tensor:
        return kernels.ops(SparseOps).allocate_pool(num_layers, num_pages, page_size, self.width)

    def schedule(self, kernels: Kernels, layout: Layout) -> dict[str, Ints]:
        return {}


@dataclass(frozen=True)
class SparseKeysAndValues(KeysAndValues):
    """Keys and values that every row reads through `SparseOps.attend`."""

    index: IndexHeads

    def schedule(self, kernels: Kernels, layout: Layout) -> dict[str, Ints]:
        return kernels.ops(SparseOps).schedule(layout.count_rows(), self.heads, self.index)
