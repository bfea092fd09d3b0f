"""`MlaOps` for a CPU. Prefill also uses absorbed weights, so that a row's result does not depend on its span."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from radixlm.kernels.cpu.arguments import GROUP, PANEL, Floats, KernelVariant, PagedKV, Panels
from radixlm.kernels.cpu.backend import CpuKernels, Launch
from radixlm.kernels.cpu.kernel_cache import load_kernels
from radixlm.kernels.cpu.packing import ELEMENTS, PackedMatrix
from radixlm.kernels.cpu.target import TARGET
from radixlm.kernels.mla import LatentHeads, MlaOps, split_heads
from radixlm.kernels.operands import Heads, Ints, KVView, Layout, Matrix, Norm, Rows

MIN_GROUP_HEADS = 4  # with fewer, laying a block out for them takes longer than their arithmetic


class HeadView(NamedTuple):
    """A strided [row, head, dim] view."""

    start: Floats
    row_stride: int
    head_stride: int


class StoreLatentArgs(NamedTuple):
    absorbed: HeadView
    queries: HeadView
    latents: Floats
    latents_stride: int
    rotations: Floats
    norm: Floats
    eps: float
    cache: PagedKV  # its pool is [place, latent then rotary key]
    num_heads: int
    rank: int
    plain_dim: int
    rotary_dim: int


class PerHeadMatmulArgs(NamedTuple):
    out: HeadView
    x: HeadView
    panels: Panels  # each head has whole panels
    num_rows: int
    num_inputs: int
    num_outputs: int


class CpuMlaOps(MlaOps):
    kernels: CpuKernels

    def pack(self, weight: Tensor, heads: LatentHeads) -> tuple[Matrix, ...]:
        """From queries to the latents' space, and from there to values."""
        to_keys, to_values = split_heads(weight, heads)
        halves = (functional.pad(half, (0, 0, 0, -half.shape[1] % PANEL)) for half in (to_keys.mT, to_values))
        absorb, expand = (self.kernels.pack([half.flatten(0, 1)]) for half in halves)
        assert isinstance(absorb, PackedMatrix)
        store = KernelVariant(StoreLatentArgs, ELEMENTS[self.kernels.cache_dtype])
        load_kernels([KernelVariant(PerHeadMatmulArgs, absorb.element), store])
        return absorb, expand

    def schedule(self, layout: Layout, heads: LatentHeads) -> dict[str, Ints]:
        return self.kernels.schedule(layout, self._group(heads, int(layout.lengths.sum())))

    def attend(
        self,
        queries: Tensor,
        latents: Tensor,
        heads: LatentHeads,
        norm: Norm,
        up: tuple[Matrix, ...],
        rotations: Tensor,
        rows: Rows,
        kv: KVView,
        selected: tuple[Rows, KVView] | None = None,
    ) -> Tensor:
        kernels, num_rows, width = self.kernels, len(queries), heads.cached_dim
        grouped = self._group(heads, num_rows)
        qkv = kernels.empty(num_rows, (heads.count + 2 * grouped.num_kv) * width)  # only its queries are used
        averages = kernels.empty(num_rows, heads.count * width)
        out = kernels.empty(num_rows, heads.count * heads.value_dim)
        given, absorbed = _by_head(queries, heads.query_dim), _by_head(qkv, width)
        seen_rows, seen = selected or (rows, kv)
        cache, seen_cache = vector_cache_args(rows, kv), vector_cache_args(seen_rows, seen)
        store = StoreLatentArgs(
            absorbed, given, latents[:, -width:], latents.stride(0), rotations, norm.weight, norm.eps, cache,
            heads.count, heads.rank, heads.plain_dim, heads.rotary_dim,
        )  # fmt: skip
        kernels.launch(
            Launch(store, num_rows, ELEMENTS[kv.pool.dtype]),
            _multiply(absorbed, given, up[0], heads.count, heads.rank),
            *kernels.attention_launches(averages, qkv, grouped, seen_cache, seen, 0, heads.rank),
            _multiply(_by_head(out, heads.value_dim), _by_head(averages, width), up[1], heads.count, heads.value_dim),
        )
        return out

    def _group(self, heads: LatentHeads, num_rows: int) -> Heads:
        """The fewest groups of heads that give each thread a task. No result depends on them."""
        counts = [n for n in range(1, max(heads.count // MIN_GROUP_HEADS, 1) + 1) if heads.count % n == 0]
        return heads.absorbed(
            next((n for n in counts if n * num_rows >= self.kernels.thread_pool.num_threads), counts[-1])
        )


def vector_cache_args(rows: Rows, kv: KVView) -> PagedKV:
    """For a pool with one vector a position. With no places from one key head to the next, all read the same ones."""
    page_size = kv.page_size or kv.pool.shape[1]
    return PagedKV(rows.slots, rows.positions, kv.pool, kv.pages, kv.pages.stride(0), page_size, 0)


def _by_head(x: Tensor, dim: int) -> HeadView:
    return HeadView(x, x.stride(0), dim)


def _multiply(out: HeadView, x: HeadView, matrix: Matrix, num_heads: int, num_outputs: int) -> Launch:
    assert isinstance(matrix, PackedMatrix)
    num_rows = len(x.start)
    matmul = PerHeadMatmulArgs(out, x, matrix.panels, num_rows, matrix.num_inputs, num_outputs)
    scratch_floats = TARGET.tile_rows * (PANEL + matrix.num_inputs + GROUP)
    return Launch(matmul, num_heads * -(-num_rows // TARGET.tile_rows), matrix.element, scratch_floats)
