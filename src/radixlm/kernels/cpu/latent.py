"""`Latent` for a CPU. Every row is absorbed, so that its result does not depend on the span that it is in."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from radixlm.kernels.cpu.arguments import GROUP, PANEL, Cache, Floats, Stored, Variant
from radixlm.kernels.cpu.backend import ELEMENTS, CpuKernels, Step
from radixlm.kernels.cpu.library import load_kernels
from radixlm.kernels.cpu.packing import Panels
from radixlm.kernels.cpu.target import TARGET
from radixlm.kernels.latent import Latent, LatentHeads, split_heads
from radixlm.kernels.operands import Heads, Ints, KVView, Layout, Matrix, Norm, Rows

MIN_GROUP_HEADS = 4  # with fewer, laying a block out for them takes longer than their arithmetic


class ByHead(NamedTuple):
    """A part of the next two: where each row's heads are."""

    start: Floats
    row_stride: int
    head_stride: int


class StoreLatent(NamedTuple):
    absorbed: ByHead
    queries: ByHead
    latents: Floats
    latents_stride: int
    rotations: Floats
    norm: Floats
    eps: float
    cache: Cache  # its pool is [place, latent then rotary key]
    num_heads: int
    rank: int
    plain_dim: int
    rotary_dim: int


class MultiplyHeads(NamedTuple):
    out: ByHead
    x: ByHead
    panels: Stored  # each head has whole panels
    plane_bytes: int
    num_rows: int
    num_inputs: int
    num_outputs: int


class CpuLatent(Latent):
    kernels: CpuKernels

    def pack(self, weight: Tensor, heads: LatentHeads) -> tuple[Matrix, ...]:
        """From queries to the latents' space, and from there to values."""
        to_keys, to_values = split_heads(weight, heads)
        halves = (functional.pad(half, (0, 0, 0, -half.shape[1] % PANEL)) for half in (to_keys.mT, to_values))
        absorb, expand = (self.kernels.pack([half.flatten(0, 1)]) for half in halves)
        assert isinstance(absorb, Panels)
        load_kernels([Variant(MultiplyHeads, absorb.element), Variant(StoreLatent, ELEMENTS[self.kernels.dtype])])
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
    ) -> Tensor:
        kernels, num_rows, width = self.kernels, len(queries), heads.cached_dim
        grouped = self._group(heads, num_rows)
        qkv = kernels.empty(num_rows, (heads.count + 2 * grouped.num_kv) * width)  # only its queries are used
        averages = kernels.empty(num_rows, heads.count * width)
        out = kernels.empty(num_rows, heads.count * heads.value_dim)
        given, absorbed = _by_head(queries, heads.query_dim), _by_head(qkv, width)
        # With no places from one key head to the next, all groups read the same ones.
        cache = Cache(rows.slots, rows.positions, kv.pool, kv.pages, kv.pages.stride(0), kv.pool.shape[1], 0)
        store = StoreLatent(
            absorbed, given, latents[:, -width:], latents.stride(0), rotations, norm.weight, norm.eps, cache,
            heads.count, heads.rank, heads.plain_dim, heads.rotary_dim,
        )  # fmt: skip
        kernels.launch(
            Step(store, num_rows, ELEMENTS[kernels.dtype]),
            _multiply(absorbed, given, up[0], heads.count, heads.rank),
            kernels.attend_step(averages, qkv, grouped, cache, kv.work, 0, heads.rank),
            _multiply(_by_head(out, heads.value_dim), _by_head(averages, width), up[1], heads.count, heads.value_dim),
        )
        return out

    def _group(self, heads: LatentHeads, num_rows: int) -> Heads:
        """The fewest groups of heads that give each thread a task. No result depends on them."""
        counts = [n for n in range(1, max(heads.count // MIN_GROUP_HEADS, 1) + 1) if heads.count % n == 0]
        return heads.absorbed(next((n for n in counts if n * num_rows >= self.kernels.team.num_threads), counts[-1]))


def _by_head(x: Tensor, dim: int) -> ByHead:
    return ByHead(x, x.stride(0), dim)


def _multiply(out: ByHead, x: ByHead, matrix: Matrix, num_heads: int, num_outputs: int) -> Step:
    assert isinstance(matrix, Panels)
    num_rows = len(x.start)
    multiply = MultiplyHeads(out, x, matrix.weight, matrix.weight.stride(0), num_rows, matrix.num_inputs, num_outputs)
    scratch_floats = TARGET.tile_rows * (PANEL + matrix.num_inputs + GROUP)
    return Step(multiply, num_heads * -(-num_rows // TARGET.tile_rows), matrix.element, scratch_floats)
