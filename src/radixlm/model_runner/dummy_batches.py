"""Dummy batches, with which start-up compiles kernels, measures scratch memory and captures CUDA graphs.

They run while no request does. Every page table is then zero, so they all read and write page 0.
"""

from collections.abc import Iterator

import numpy as np

from radixlm.kernels.operands import Layout, size_class
from radixlm.plan import SharedPrefix

MAX_CONTEXT = 8192  # long enough that sharing a prefix pays


def decode_layouts(sizes: list[int], context_length: int, num_slots: int | None = None) -> Iterator[Layout]:
    """A step of each size, with and without a shared prefix; largest first."""
    context = min(context_length, MAX_CONTEXT)
    for size in sorted(sizes, reverse=True):
        rows, ones = np.arange(size, dtype=np.int32), np.ones(size, np.int32)
        for shared in list_sharings(size, context):
            yield Layout(rows % (num_slots or size), ones * (context - 1), ones, rows, shared, None)


def list_sharings(count: int, context: int) -> list[list[SharedPrefix]]:
    return [[], [SharedPrefix(context - 1, list(range(count)))]] if count > 1 else [[]]


def size_classes(largest: int) -> list[int]:
    return sorted({min(size_class(count), largest) for count in range(1, largest + 1)})
