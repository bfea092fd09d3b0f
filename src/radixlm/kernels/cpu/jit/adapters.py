"""An adapter's term. Neighbouring tasks take neighbouring rows, which find the same factors still in the cache."""

from __future__ import annotations

from radixlm.kernels.adapters import RANK_BLOCK
from radixlm.kernels.cpu.adapters import Expand, Seated, Shrink
from radixlm.kernels.cpu.arguments import LANES
from radixlm.kernels.cpu.jit.language import Pointer, Vector, fma, jit, load, splat, store, total
from radixlm.kernels.cpu.jit.matrices import activate


@jit
def find_rank(seated: Seated, row: int, part: int) -> int:
    seat = seated.seats[row]
    return seated.ranks[seat * seated.num_parts + part] if seat >= 0 else 0


def shrink(a: Shrink, task: int, scratch: Pointer) -> None:
    """A block of ranks of one part, four at a time."""
    seated, width = a.seated, a.num_inputs
    row, first = task % seated.num_rows, task // seated.num_rows * RANK_BLOCK
    if first % seated.rank >= find_rank(seated, row, first // seated.rank):
        return
    x, height = a.x + row * width, seated.num_parts * seated.rank
    for r in range(first, first + RANK_BLOCK, 4):
        down, low = a.down + (seated.seats[row] * height + r) * width, seated.low + (row * height + r)
        s0, s1, s2, s3 = splat(0), splat(0), splat(0), splat(0)
        for i in range(0, width, LANES):
            v, at, count = load(x + i, width - i), down + i, width - i
            s0, s1 = fma(v, load(at, count), s0), fma(v, load(at + width, count), s1)
            s2, s3 = fma(v, load(at + 2 * width, count), s2), fma(v, load(at + 3 * width, count), s3)
        low[0], low[1], low[2], low[3] = total(s0), total(s1), total(s2), total(s3)


@jit
def add_term(a: Expand, row: int, part: int, column: int, count: int) -> Vector:
    seated = a.seated
    low = seated.low + (row * seated.num_parts + part) * seated.rank
    up = a.up + (seated.seats[row] * seated.rank * a.num_outputs + column)
    even, odd = splat(0), splat(0)
    for r in range(0, find_rank(seated, row, part), 2):
        even = fma(load(up + r * a.num_outputs, count), low[r], even)
        odd = fma(load(up + (r + 1) * a.num_outputs, count), low[r + 1], odd)
    return load(a.y + (row * a.num_outputs + column), count) + (even + odd)


def expand(a: Expand, task: int, scratch: Pointer) -> None:
    """One block of columns; with a gate, the same columns of the second half too."""
    row, block = task % a.seated.num_rows, a.blocks + task // a.seated.num_rows * 3
    width = a.num_outputs // 2 if a.gate else a.num_outputs
    for column in range(block[1], block[2], LANES):
        count = block[2] - column
        y = add_term(a, row, block[0], column, count)
        if a.gate:
            y = activate(y, a.gate) * add_term(a, row, 1, width + column, count)
        elif a.activation:
            y = activate(y, a.activation)
        store(a.out + (row * width + column), y, count)
