"""`BlockKeyOps` for a CPU. The kernel is in `jit/block_keys.py`."""

from typing import Any, NamedTuple

from radixlm.kernels.block_keys import BlockKeyOps
from radixlm.kernels.cpu.arguments import Floats, KernelVariant, PagedKV
from radixlm.kernels.cpu.backend import Launch
from radixlm.kernels.cpu.kernel_cache import load_kernels
from radixlm.kernels.cpu.mla import vector_cache_args
from radixlm.kernels.cpu.packing import ELEMENTS
from radixlm.kernels.operands import KVView, Norm, Rows


class PoolBlockKeysArgs(NamedTuple):
    cache: PagedKV  # its pool is [place, width]
    norm: Floats
    eps: float
    block: int
    dim: int
    width: int


class CpuBlockKeyOps(BlockKeyOps):
    def __init__(self, kernels: Any) -> None:
        super().__init__(kernels)
        load_kernels([KernelVariant(PoolBlockKeysArgs, ELEMENTS[kernels.dtype])])

    def pool(self, block: int, norm: Norm, rows: Rows, kv: KVView) -> None:
        width = kv.pool.shape[2]
        pool = PoolBlockKeysArgs(vector_cache_args(rows, kv), norm.weight, norm.eps, block, len(norm.weight), width)
        self.kernels.launch(Launch(pool, len(rows.slots), ELEMENTS[kv.pool.dtype], width))
