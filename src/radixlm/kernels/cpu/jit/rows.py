"""The small kernels, which take a row at a time."""

from __future__ import annotations

import math

from numba import float32

from radixlm.kernels.cpu.arguments import LANES, Cache, Locate, Normalize, Rotate, Rotations, Select
from radixlm.kernels.cpu.jit.language import Pointer, inverse_rms, is_given, jit, load, store


def locate(a: Locate, task: int, scratch: Pointer) -> None:
    for row in range(a.num_rows):
        slot = a.slots[row]
        position = min(a.starts[row], a.num_tokens[slot] - 1) + a.offsets[row]
        a.positions[row] = position
        a.token_ids[row] = a.tokens[slot * a.tokens_stride + position]
        a.horizons[row] = max(position + 1, a.num_prompt_tokens[slot])


def select(a: Select, row: int, scratch: Pointer) -> None:
    x, out = a.x + a.rows[row] * a.width, a.out + row * a.width
    for i in range(0, a.width, LANES):
        store(out + i, load(x + i, a.width - i), a.width - i)


def rotations(a: Rotations, row: int, scratch: Pointer) -> None:
    frequencies = a.frequencies + min(max(a.horizons[row] - a.switch, 0), a.last_row) * a.half
    out = a.out + 2 * row * a.half
    for i in range(a.half):
        angle = float32(a.positions[row]) * frequencies[i]
        out[i], out[a.half + i] = math.cos(angle) * a.scale, math.sin(angle) * a.scale


def normalize(a: Normalize, row: int, scratch: Pointer) -> None:
    x, out = a.x + row * a.width, a.out + row * a.width
    factor = inverse_rms(x, a.width, a.eps)
    for i in range(0, a.width, LANES):
        count = a.width - i
        y = load(x + i, count) * factor * load(a.weight + i, count)
        store(out + i, load(out + i, count) + y if a.adds else y, count)


def rotate(a: Rotate, row: int, scratch: Pointer) -> None:
    """Normalise and rotate a row's queries and keys in place, then copy its keys and values to the pool."""
    half, position = a.dim // 2, a.cache.positions[row]
    qkv, angles = a.qkv + row * (a.num_query + 2 * a.num_kv) * a.dim, a.rotations + row * a.dim
    for head in range(a.num_query + a.num_kv):
        x = qkv + head * a.dim
        norm, eps = (a.query_norm, a.query_eps) if head < a.num_query else (a.key_norm, a.key_eps)
        factor = inverse_rms(x, a.dim, eps) if is_given(norm) else 1.0
        for i in range(0, half, LANES):
            j, count = half + i, half - i
            low, high = load(x + i, count), load(x + j, count)
            if is_given(norm):
                low, high = low * factor * load(norm + i, count), high * factor * load(norm + j, count)
            cos, sin = load(angles + i, count), load(angles + j, count)
            store(x + i, low * cos - high * sin, count)
            store(x + j, high * cos + low * sin, count)

    place = find_place(a.cache, a.cache.slots[row], position)
    for head in range(a.num_kv):
        for part in range(2):
            x = qkv + (a.num_query + part * a.num_kv + head) * a.dim
            out = a.cache.pool + ((head * a.cache.num_places + place) * 2 + part) * a.dim
            for i in range(0, a.dim, LANES):
                store(out + i, load(x + i, a.dim - i), a.dim - i)


@jit
def find_place(cache: Cache, slot: int, position: int) -> int:
    pages = cache.pages + slot * cache.pages_stride
    if cache.page_size == 1:  # the default, which needs no division
        return pages[position]
    return pages[position // cache.page_size] * cache.page_size + position % cache.page_size
