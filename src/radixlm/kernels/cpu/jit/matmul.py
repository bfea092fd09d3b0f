"""Kernels that read packed matrices. A linear layer is `stage`, which also applies its norm, and then `matmul`."""

from __future__ import annotations

from radixlm.kernels.cpu.arguments import GATES, GROUP, LANES, PANEL, EmbedArgs, MatmulArgs, StageArgs
from radixlm.kernels.cpu.jit.language import (
    Pointer,
    Vector,
    exp,
    fma,
    inverse_rms,
    is_given,
    jit,
    load,
    maximum,
    sigmoid,
    soft_cap,
    store,
)
from radixlm.kernels.cpu.jit.microkernel import multiply_tile, stage_group, staged_words
from radixlm.kernels.cpu.jit.panels import load_weights

GELU_TANH, GELU, RELU2 = GATES["gelu_tanh"], GATES["gelu"], GATES["relu2"]
GELU_LINEAR, GELU_CUBIC = 1.5957691216057308, 0.07135481627260025  # 2 sqrt(2 / pi), and that times 0.044715


@jit
def activate(x: Vector, kind: int) -> Vector:
    """`kind` is one of `GATES`."""
    if kind == RELU2:
        return maximum(x, 0) * x
    if kind == GELU:  # with erfc to within 1.5e-7, by formula 7.1.26 of Abramowitz and Stegun
        size = maximum(x, 0 - x)
        t = 1 / fma(size, 0.3275911 * 0.5**0.5, 1)
        series = t * fma(t, fma(t, fma(t, fma(t, 1.061405429, -1.453152027), 1.421413741), -0.284496736), 0.254829592)
        return maximum(x, 0) - 0.5 * size * series * exp(-0.5 * x * x)
    return x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x) if kind == GELU_TANH else x)


def embed(a: EmbedArgs, row: int, scratch: Pointer) -> None:
    token, panels = a.token_ids[row], a.panels
    first, half = token // PANEL * (a.width + -a.width % GROUP), token % PANEL // LANES
    for i in range(a.width):
        store(scratch, load_weights(panels.start, panels.plane_bytes, panels.block_groups, first + i, half), LANES)
        a.out[row * a.width + i] = scratch[token % LANES] * a.scale + (a.out[row * a.width + i] if a.adds else 0)


def stage(a: StageArgs, row: int, scratch: Pointer) -> None:
    """Normalise a row, and lay it out as [tile][group][row of the tile][word], with zeros past its end."""
    x, num_groups = a.x + row * a.width, (a.width + GROUP - 1) // GROUP
    factor = inverse_rms(x, a.width, a.eps) if is_given(a.norm) else 1.0
    first = row // a.tile_rows * num_groups * a.tile_rows + row % a.tile_rows
    for group in range(num_groups):
        i, j = group * GROUP, group * GROUP + LANES
        low, high = load(x + i, a.width - i), load(x + j, a.width - j)
        if is_given(a.norm):
            low, high = low * factor * load(a.norm + i, a.width - i), high * factor * load(a.norm + j, a.width - j)
        stage_group(a.staged, (first + group * a.tile_rows) * staged_words(a.staged), low, high)


def matmul(a: MatmulArgs, task: int, sums: Pointer) -> None:
    """One panel times a few tiles of rows. The bias, the gate, the cap and the residual are applied on the way out."""
    index = task % a.num_panels
    first_row = task // a.num_panels * a.task_tiles * a.tile_rows
    num_tiles = min((a.num_rows - first_row + a.tile_rows - 1) // a.tile_rows, a.task_tiles)
    for tile in range(num_tiles):
        row = first_row + tile * a.tile_rows
        num_rows = min(a.num_rows - row, a.tile_rows)
        x = a.staged + row * a.num_groups * staged_words(a.panels.start)
        multiply_tile(sums, x, num_rows, a.tile_rows, a.panels, index, a.num_groups, tile, num_tiles)

        for i in range(num_rows):
            low, high = load(sums + i * PANEL, LANES), load(sums + i * PANEL + LANES, LANES)
            if is_given(a.bias):
                low += load(a.bias + index * PANEL, LANES)
                high += load(a.bias + index * PANEL + LANES, LANES)
            if a.gate:
                low = activate(low, a.gate) * high
            num_vectors = 1 if a.gate else 2
            for half in range(num_vectors):
                y, column = high if half else low, (index * num_vectors + half) * LANES
                out, count = a.out + ((row + i) * a.stride + column), a.width - column
                if a.activation:
                    y = activate(y, a.activation)
                if a.cap:
                    y = soft_cap(y, a.cap)
                store(out, load(out, count) + y if a.adds else y, count)
