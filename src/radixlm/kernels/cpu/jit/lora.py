"""LoRA's shrink and expand kernels. Adjacent tasks take adjacent rows, so A and B stay in the cache."""

from __future__ import annotations

from radixlm.kernels.cpu.arguments import LANES
from radixlm.kernels.cpu.jit.language import Pointer, Vector, fma, jit, load, splat, store, total
from radixlm.kernels.cpu.jit.matmul import activate
from radixlm.kernels.cpu.lora import ExpandArgs, LoraRows, ShrinkArgs
from radixlm.kernels.lora import RANK_BLOCK


@jit
def find_rank(lora: LoraRows, row: int, part: int) -> int:
    slot = lora.slots[row]
    return lora.ranks[slot * lora.num_parts + part] if slot >= 0 else 0


def shrink(a: ShrinkArgs, task: int, scratch: Pointer) -> None:
    """A block of ranks of one part, four at a time."""
    lora, width = a.lora, a.num_inputs
    row, first = task % lora.num_rows, task // lora.num_rows * RANK_BLOCK
    if first % lora.rank >= find_rank(lora, row, first // lora.rank):
        return
    x, height = a.x + row * width, lora.num_parts * lora.rank
    for r in range(first, first + RANK_BLOCK, 4):
        down, low = a.down + (lora.slots[row] * height + r) * width, lora.low + (row * height + r)
        s0, s1, s2, s3 = splat(0), splat(0), splat(0), splat(0)
        for i in range(0, width, LANES):
            v, at, count = load(x + i, width - i), down + i, width - i
            s0, s1 = fma(v, load(at, count), s0), fma(v, load(at + width, count), s1)
            s2, s3 = fma(v, load(at + 2 * width, count), s2), fma(v, load(at + 3 * width, count), s3)
        low[0], low[1], low[2], low[3] = total(s0), total(s1), total(s2), total(s3)


@jit
def add_term(a: ExpandArgs, row: int, part: int, column: int, count: int) -> Vector:
    lora = a.lora
    low = lora.low + (row * lora.num_parts + part) * lora.rank
    up = a.up + (lora.slots[row] * lora.rank * a.num_outputs + column)
    even, odd = splat(0), splat(0)
    for r in range(0, find_rank(lora, row, part), 2):
        even = fma(load(up + r * a.num_outputs, count), low[r], even)
        odd = fma(load(up + (r + 1) * a.num_outputs, count), low[r + 1], odd)
    return load(a.y + (row * a.num_outputs + column), count) + (even + odd)


def expand(a: ExpandArgs, task: int, scratch: Pointer) -> None:
    """One block of columns; with a gate, the same columns of the second half too."""
    row, block = task % a.lora.num_rows, a.blocks + task // a.lora.num_rows * 3
    width = a.num_outputs // 2 if a.gate else a.num_outputs
    for column in range(block[1], block[2], LANES):
        count = block[2] - column
        y = add_term(a, row, block[0], column, count)
        if a.gate:
            y = activate(y, a.gate) * add_term(a, row, 1, width + column, count)
        elif a.activation:
            y = activate(y, a.activation)
        store(a.out + (row * width + column), y, count)
