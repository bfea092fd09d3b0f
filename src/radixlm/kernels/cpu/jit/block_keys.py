"""Pools the index keys of a block of positions."""

from __future__ import annotations

from radixlm.kernels.cpu.arguments import LANES
from radixlm.kernels.cpu.block_keys import PoolBlockKeysArgs
from radixlm.kernels.cpu.jit.language import Pointer, inverse_rms, load, splat, store
from radixlm.kernels.cpu.jit.rowwise import find_place, turn


def pool_block_keys(a: PoolBlockKeysArgs, row: int, scratch: Pointer) -> None:
    cache, slot, last = a.cache, a.cache.slots[row], a.cache.positions[row]
    if (last + 1) % a.block:
        return
    for i in range(0, a.dim, LANES):
        sums = splat(0)
        for position in range(last + 1 - a.block, last + 1):
            sums += load(cache.pool + (find_place(cache, slot, position) * a.width + i), a.dim - i)
        store(scratch + i, sums / a.block, a.dim - i)
    factor = inverse_rms(scratch, a.dim, a.eps)
    for i in range(0, a.dim, LANES):
        store(scratch + i, load(scratch + i, a.dim - i) * factor * load(a.norm + i, a.dim - i), a.dim - i)
    first = cache.pool + find_place(cache, slot, last + 1 - a.block) * a.width
    for i in range(a.dim, a.width, LANES):
        store(scratch + i, load(first + i, a.width - i), a.width - i)
    turn(scratch, scratch + a.dim, (a.width - a.dim) // 2, 0)
    out = cache.pool + find_place(cache, slot, last) * a.width
    for i in range(0, a.dim, LANES):
        store(out + i, load(scratch + i, a.dim - i), a.dim - i)
