"""`CompressedAttentionOps` for a CPU. The kernels are in `jit/compressed_attention.py`."""

from typing import NamedTuple

from torch import Tensor

from radixlm.kernels.compressed_attention import CompressedAttentionOps, CompressedHeads
from radixlm.kernels.cpu.arguments import LANES, Floats, Ints, KernelVariant, PagedKV
from radixlm.kernels.cpu.backend import CpuKernels, Launch
from radixlm.kernels.cpu.kernel_cache import load_kernels
from radixlm.kernels.cpu.mla import vector_cache_args
from radixlm.kernels.cpu.packing import ELEMENTS
from radixlm.kernels.cpu.sparse_attention import StoreIndexKeysArgs
from radixlm.kernels.operands import KVView, Norm, Rows
from radixlm.kernels.sparse_attention import Selection

HEADS_PER_TASK = 8


class RotateEndsArgs(NamedTuple):
    x: Floats
    rotations: Floats
    norm: Floats  # may be null
    eps: float
    num_heads: int
    dim: int
    rotary_dim: int


class CompressBlocksArgs(NamedTuple):
    out: Floats
    biases: Floats
    norm: Floats
    eps: float
    inputs: PagedKV  # its pool is [place, 2 * width + rotary_dim]
    ratio: int
    width: int
    dim: int
    rotary_dim: int


class AttendCompressedArgs(NamedTuple):
    out: Floats
    queries: Floats
    sinks: Floats
    rotations: Floats
    recent: PagedKV
    entries: PagedKV
    entries_per_page: int  # 0 if there are none
    selected: Ints  # this and the next are the `Selection`, or null
    counts: Ints
    selected_width: int
    num_rows: int
    rotary_dim: int
    num_heads: int  # this and the rest are the `CompressedHeads`
    num_groups: int
    dim: int
    window: int
    ratio: int


class CpuCompressedAttentionOps(CompressedAttentionOps):
    kernels: CpuKernels

    def __init__(self, kernels: CpuKernels) -> None:
        super().__init__(kernels)
        typed = [(CompressBlocksArgs, kernels.dtype), (AttendCompressedArgs, kernels.cache_dtype)]
        typed += [(StoreIndexKeysArgs, kernels.cache_dtype)]
        load_kernels([KernelVariant(RotateEndsArgs), *(KernelVariant(each, ELEMENTS[dtype]) for each, dtype in typed)])

    def rotate(self, x: Tensor, dim: int, norm: Norm | None, rotations: Tensor) -> None:
        gain, eps = (norm.weight, norm.eps) if norm else (None, 0)
        rotate = RotateEndsArgs(x, rotations, gain, eps, x.shape[1] // dim, dim, rotations.shape[1])
        self.kernels.launch(Launch(rotate, len(x)))

    def compress(self, biases: Tensor, norm: Norm, rows: Rows, inputs: KVView) -> Tensor:
        (ratio, width), dim = biases.shape, len(norm.weight)
        out, rotary_dim = self.kernels.empty(len(rows.slots), dim), inputs.pool.shape[2] - 2 * width
        cache = vector_cache_args(rows, inputs)
        compress = CompressBlocksArgs(out, biases, norm.weight, norm.eps, cache, ratio, width, dim, rotary_dim)
        self.kernels.launch(Launch(compress, len(out), ELEMENTS[inputs.pool.dtype], rotary_dim))
        return out

    def attend(
        self,
        queries: Tensor,
        heads: CompressedHeads,
        sinks: Tensor,
        rotations: Tensor,
        rows: Rows,
        recent: KVView,
        entries: KVView | None,
        selection: Selection | None,
    ) -> Tensor:
        out = self.kernels.empty(heads.num_groups, len(queries), heads.group_width)
        caches = (vector_cache_args(rows, each) for each in (recent, entries or recent))
        selected = (*selection[:2], selection.positions.shape[2]) if selection else (None, None, 0)
        attend = AttendCompressedArgs._make((
            out, queries, sinks, rotations, *caches, entries.pool.shape[1] if entries else 0, *selected, len(queries),
            rotations.shape[1], heads.count, heads.num_groups, heads.dim, heads.window, heads.ratio,
        ))  # fmt: skip
        num_tasks = len(queries) * -(-heads.count // HEADS_PER_TASK)
        scratch_floats = (LANES + 2 * HEADS_PER_TASK) * (heads.dim + LANES) + LANES + 2 * HEADS_PER_TASK
        self.kernels.launch(Launch(attend, num_tasks, ELEMENTS[recent.pool.dtype], scratch_floats))
        return out
