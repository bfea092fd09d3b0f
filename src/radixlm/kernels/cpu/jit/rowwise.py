"""The small kernels, which take a row at a time."""

from __future__ import annotations

import math

from numba import float32

from radixlm.kernels.cpu.arguments import (
    LANES,
    LocateArgs,
    MultiplyArgs,
    NormalizeArgs,
    PagedKV,
    ReorderArgs,
    RotateArgs,
    RotationsArgs,
    SelectArgs,
)
from radixlm.kernels.cpu.jit.language import Pointer, inverse_rms, is_given, jit, load, maximum, splat, store, total


def locate(a: LocateArgs, task: int, scratch: Pointer) -> None:
    for row in range(a.num_rows):
        slot = a.slots[row]
        position = min(a.starts[row], a.num_tokens[slot] - 1) + a.offsets[row]
        a.positions[row] = position
        a.token_ids[row] = a.tokens[slot * a.tokens_stride + position]
        a.horizons[row] = max(position + 1, a.num_prompt_tokens[slot])


def select(a: SelectArgs, row: int, scratch: Pointer) -> None:
    x, out = a.x + (a.rows[row] if is_given(a.rows) else row) * a.width, a.out + row * a.stride
    for i in range(0, a.width, LANES):
        store(out + i, load(x + i, a.width - i), a.width - i)


def reorder(a: ReorderArgs, pair: int, scratch: Pointer) -> None:
    order = a.orders + (a.picks[pair] * a.width if is_given(a.picks) else 0)
    x, out = a.x + pair // a.pairs_per_row * a.width, a.out + pair * a.width
    for i in range(a.width):
        out[i] = x[order[i]]


def rotations(a: RotationsArgs, row: int, scratch: Pointer) -> None:
    frequencies = a.frequencies + min(max(a.horizons[row] - a.switch, 0), a.last_row) * a.half
    out = a.out + 2 * row * a.half
    for i in range(a.half):
        angle = float32(a.positions[row]) * frequencies[i]
        out[i], out[a.half + i] = math.cos(angle) * a.scale, math.sin(angle) * a.scale


def normalize(a: NormalizeArgs, task: int, scratch: Pointer) -> None:
    row, first = task // a.num_groups, task % a.num_groups * a.width
    x, out = a.x + (row * a.stride + first), a.out + (row * a.stride + first)
    if a.centers:
        sums = splat(0)
        for i in range(0, a.width, LANES):
            sums += load(x + i, a.width - i)
        mean = total(sums) / a.width
        for i in range(0, a.width, LANES):
            store(scratch + i, load(x + i, a.width - i) - mean, a.width - i)
        x = scratch
    factor = inverse_rms(x, a.width, a.eps)
    for i in range(0, a.width, LANES):
        count = a.width - i
        y = load(x + i, count) * factor * load(a.weight + (first + i), count)
        if is_given(a.bias):
            y += load(a.bias + (first + i), count)
        if a.adds:
            y = load(out + i, count) + y
        store(out + i, y * a.scale[0] if is_given(a.scale) else y, count)


def multiply(a: MultiplyArgs, row: int, scratch: Pointer) -> None:
    x, factors = a.x + row * a.width, a.factors + row * a.stride
    for i in range(0, a.width, LANES):
        store(x + i, load(x + i, a.width - i) * load(factors + i, a.width - i), a.width - i)


def rotate(a: RotateArgs, row: int, scratch: Pointer) -> None:
    """Normalise, clip and rotate a row's queries and keys in place, then copy its keys and values to the pool."""
    position, width = a.cache.positions[row], (a.num_query + 2 * a.num_kv) * a.dim
    qkv, angles = a.qkv + row * width, a.rotations + row * 2 * a.num_pairs
    for head in range(a.num_query + a.num_kv if is_given(a.query_norm) else 0):
        x = qkv + head * a.dim
        norm, eps = (a.query_norm, a.query_eps) if head < a.num_query else (a.key_norm, a.key_eps)
        factor = inverse_rms(x, a.dim, eps)
        for i in range(0, a.dim, LANES):
            store(x + i, load(x + i, a.dim - i) * factor * load(norm + i, a.dim - i), a.dim - i)
    for head in range(a.num_kv if a.value_eps else 0):
        x = qkv + (a.num_query + a.num_kv + head) * a.dim
        _scale(x, a.dim, inverse_rms(x, a.dim, a.value_eps))
    for i in range(0, width if a.clip else 0, LANES):
        store(qkv + i, 0 - maximum(0 - maximum(load(qkv + i, width - i), -a.clip), -a.clip), width - i)
    for head in range(a.num_query + a.num_kv):
        turn(qkv + head * a.dim, angles, a.num_pairs, a.interleaved)
    if a.gain:
        _scale(qkv, a.num_query * a.dim, 1 + a.gain * math.log(1 + (position + a.offset) // a.period))
    if a.key_scale != 1:
        _scale(qkv, a.num_query * a.dim, a.key_scale)

    place = find_place(a.cache, a.cache.slots[row], position)
    for head in range(a.num_kv):
        for part in range(2):
            x = qkv + (a.num_query + part * a.num_kv + head) * a.dim
            out = a.cache.pool + ((head * a.cache.num_places + place) * 2 + part) * a.dim
            inverse = 1 / (a.value_scale if part else a.key_scale)
            for i in range(0, a.dim, LANES):
                store(out + i, load(x + i, a.dim - i) * inverse, a.dim - i)


@jit
def _scale(x: Pointer, count: int, factor: float) -> None:
    for i in range(0, count, LANES):
        store(x + i, load(x + i, count - i) * factor, count - i)


@jit
def turn(x: Pointer, angles: Pointer, num_pairs: int, interleaved: int) -> None:
    if interleaved:
        for i in range(num_pairs):
            even, odd = x[2 * i], x[2 * i + 1]
            x[2 * i] = even * angles[i] - odd * angles[num_pairs + i]
            x[2 * i + 1] = odd * angles[i] + even * angles[num_pairs + i]
        return
    for i in range(0, num_pairs, LANES):
        j, count = num_pairs + i, num_pairs - i
        low, high = load(x + i, count), load(x + j, count)
        cos, sin = load(angles + i, count), load(angles + j, count)
        store(x + i, low * cos - high * sin, count)
        store(x + j, high * cos + low * sin, count)


@jit
def find_place(cache: PagedKV, slot: int, position: int) -> int:
    pages = cache.pages + slot * cache.pages_stride
    if cache.page_size == 1:  # the default, which needs no division
        return pages[position]
    return pages[position // cache.page_size] * cache.page_size + position % cache.page_size
