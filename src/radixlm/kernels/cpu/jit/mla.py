"""The MLA kernels that run before and after `attention.attend`."""

from __future__ import annotations

from llvmlite import ir

from radixlm.kernels.cpu.arguments import GROUP, LANES, PANEL
from radixlm.kernels.cpu.jit.emitter import IREmitter
from radixlm.kernels.cpu.jit.language import (
    Pointer,
    PointerType,
    TypedPointer,
    inverse_rms,
    jit,
    load,
    primitive,
    store,
)
from radixlm.kernels.cpu.jit.microkernel import multiply_tile, stage_group, staged_words
from radixlm.kernels.cpu.jit.rowwise import find_place
from radixlm.kernels.cpu.mla import HeadView, PerHeadMatmulArgs, StoreLatentArgs
from radixlm.kernels.cpu.target import TARGET

TILE_ROWS = TARGET.tile_rows


def store_latent(a: StoreLatentArgs, row: int, scratch: Pointer) -> None:
    """Cache a row's normalised latent and rotated key, and put its rotated queries behind the absorbed ones."""
    latent, angles = a.latents + row * a.latents_stride, a.rotations + row * a.rotary_dim
    out = a.cache.pool + find_place(a.cache, a.cache.slots[row], a.cache.positions[row]) * (a.rank + a.rotary_dim)
    factor = inverse_rms(latent, a.rank, a.eps)
    for i in range(0, a.rank, LANES):
        store(out + i, load(latent + i, a.rank - i) * factor * load(a.norm + i, a.rank - i), a.rank - i)
    _rotate(out + a.rank, latent + a.rank, angles, a.rotary_dim // 2)
    for head in range(a.num_heads):
        _rotate(
            _find(a.absorbed, row, head) + a.rank, _find(a.queries, row, head) + a.plain_dim, angles, a.rotary_dim // 2
        )


def per_head_matmul(a: PerHeadMatmulArgs, task: int, sums: Pointer) -> None:
    """One head of a tile of rows, times that head's own matrix."""
    num_tiles, num_groups = (a.num_rows + TILE_ROWS - 1) // TILE_ROWS, (a.num_inputs + GROUP - 1) // GROUP
    head, first_row, num_panels = task // num_tiles, task % num_tiles * TILE_ROWS, (a.num_outputs + PANEL - 1) // PANEL
    num_rows, staged = min(a.num_rows - first_row, TILE_ROWS), sums + TILE_ROWS * PANEL
    typed = _like(a.panels.start, staged)
    for row in range(num_rows):
        x = _find(a.x, first_row + row, head)
        for i in range(0, a.num_inputs, GROUP):
            low, high = load(x + i, a.num_inputs - i), load(x + (i + LANES), a.num_inputs - i - LANES)
            stage_group(typed, (i // GROUP * num_rows + row) * staged_words(typed), low, high)

    for index in range(num_panels):
        multiply_tile(sums, staged, num_rows, num_rows, a.panels, head * num_panels + index, num_groups, 0, 1)
        for row in range(num_rows):
            out = _find(a.out, first_row + row, head) + index * PANEL
            for i in range(0, PANEL, LANES):
                store(out + i, load(sums + (row * PANEL + i), LANES), a.num_outputs - index * PANEL - i)


@jit
def _find(x: HeadView, row: int, head: int) -> Pointer:
    return x.start + (row * x.row_stride + head * x.head_stride)


@jit
def _rotate(out: Pointer, x: Pointer, angles: Pointer, half: int) -> None:
    for i in range(0, half, LANES):
        j, count = half + i, half - i
        a, b, cos, sin = load(x + i, count), load(x + j, count), load(angles + i, count), load(angles + j, count)
        store(out + i, a * cos - b * sin, count)
        store(out + j, b * cos + a * sin, count)


@primitive(lambda model: model, PointerType, PointerType)
def _like(e: IREmitter, model: TypedPointer, pointer: TypedPointer) -> ir.Value:
    """`pointer`, with the element of `model`."""
    return pointer.address
