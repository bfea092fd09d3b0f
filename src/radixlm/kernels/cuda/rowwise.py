"""Kernels that treat each row on its own: positions, embeddings, norms, gates, RoPE and the write to the cache."""

import triton
import triton.language as tl

from radixlm.kernels.cuda.common import gated, release_next, tanh, wait_for_inputs
from radixlm.kernels.cuda.dequantize import to_cache


@triton.jit
def locate(
    tokens, num_tokens, num_prompt_tokens, slots, starts, offsets, token_ids, positions, horizons,
    num_rows, tokens_stride, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = row < num_rows
    slot = tl.load(slots + row, inside, other=-1)
    real = slot >= 0
    last = tl.load(num_tokens + slot, real, other=1) - 1
    position = tl.minimum(tl.load(starts + row, real, other=0), last) + tl.load(offsets + row, real, other=0)
    tl.store(token_ids + row, tl.load(tokens + slot.to(tl.int64) * tokens_stride + position, real, other=0), inside)
    tl.store(positions + row, position, inside)
    tl.store(horizons + row, tl.maximum(position + 1, tl.load(num_prompt_tokens + slot, real, other=0)), inside)


@triton.jit
def rotations(
    positions, horizons, table, out, switch, last, scale,
    HALF: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, d = tl.program_id(0), tl.arange(0, BLOCK)
    choice = tl.minimum(tl.maximum(tl.load(horizons + row) - switch, 0), last)
    angle = tl.load(positions + row).to(tl.float32) * tl.load(table + choice * HALF + d, d < HALF, other=0.0)
    tl.store(out + row * 2 * HALF + d, tl.cos(angle) * scale, d < HALF)
    tl.store(out + row * 2 * HALF + HALF + d, tl.sin(angle) * scale, d < HALF)


@triton.jit
def embed(
    token_ids, weight, out, scale, WIDTH: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):  # fmt: skip
    release_next(OVERLAP)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(weight + tl.load(token_ids + row).to(tl.int64) * WIDTH + column, column < WIDTH)
    target, y = out + row * WIDTH + column, x.to(tl.float32) * scale
    if ADD:
        y += tl.load(target, column < WIDTH).to(tl.float32)
    tl.store(target, y, column < WIDTH)


@triton.jit
def normalize(
    x, weight, bias, scale, out, eps, WIDTH: tl.constexpr, GROUPS: tl.constexpr, FIRST: tl.constexpr,
    STRIDE: tl.constexpr, CENTER: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Rows are STRIDE apart. From column FIRST each has GROUPS groups of WIDTH, and a program takes one."""
    release_next(OVERLAP)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    if GROUPS > 1:
        column += tl.program_id(1) * WIDTH
    at = tl.program_id(0).to(tl.int64) * STRIDE + FIRST + column
    gain = tl.load(weight + column, inside)
    if scale is not None:
        factor = tl.load(scale)
    wait_for_inputs(OVERLAP)
    y = tl.load(x + at, inside, other=0.0).to(tl.float32)
    if CENTER:
        y = tl.where(inside, y - tl.sum(y) / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * gain
    if bias is not None:
        y += tl.load(bias + column, inside)
    if ADD:
        y += tl.load(out + at, inside).to(tl.float32)
    if scale is not None:
        y *= factor
    tl.store(out + at, y, inside)


@triton.jit
def normalize_sum(
    a, b, a_weight, b_weight, weight, scale, out, a_eps, b_eps, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    a_gain, b_gain = tl.load(a_weight + column, inside, other=0.0), tl.load(b_weight + column, inside, other=0.0)
    gain, factor = tl.load(weight + column, inside), 1.0 if scale is None else tl.load(scale)
    wait_for_inputs(OVERLAP)
    u, v = tl.load(a + at, inside, other=0.0).to(tl.float32), tl.load(b + at, inside, other=0.0).to(tl.float32)
    residual = tl.load(out + at, inside).to(tl.float32)
    y = u * a_gain * tl.rsqrt(tl.sum(u * u) / WIDTH + a_eps) + v * b_gain * tl.rsqrt(tl.sum(v * v) / WIDTH + b_eps)
    tl.store(out + at, (residual + y * gain * tl.rsqrt(tl.sum(y * y) / WIDTH + eps)) * factor, inside)


@triton.jit
def multiply(
    x, factors, first_column, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):  # fmt: skip
    release_next(OVERLAP)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    y = tl.load(x + row * WIDTH + column, column < WIDTH).to(tl.float32)
    y *= tl.load(factors + row * STRIDE + first_column + column, column < WIDTH).to(tl.float32)
    tl.store(x + row * WIDTH + column, y, column < WIDTH)


@triton.jit
def soft_cap(x, cap, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    release_next(OVERLAP)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = x + tl.program_id(0).to(tl.int64) * WIDTH + column
    wait_for_inputs(OVERLAP)
    tl.store(at, cap * tanh(tl.load(at, column < WIDTH) / cap), column < WIDTH)


@triton.jit
def gate(x, out, WIDTH: tl.constexpr, GATE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    release_next(OVERLAP)
    num_blocks = tl.cdiv(WIDTH, BLOCK)
    row, column = (
        (tl.program_id(0) // num_blocks).to(tl.int64),
        tl.program_id(0) % num_blocks * BLOCK + tl.arange(0, BLOCK),
    )
    wait_for_inputs(OVERLAP)
    a = tl.load(x + row * 2 * WIDTH + column, column < WIDTH).to(tl.float32)
    b = tl.load(x + row * 2 * WIDTH + WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + column, gated(a, b, GATE), column < WIDTH)


@triton.jit
def rotate_and_store(
    qkv, query_gain, key_gain, rotations, slots, positions, pages, keys, values, eps, pages_stride,
    key_scale, value_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, CLIP: tl.constexpr, VALUE_EPS: tl.constexpr,
    GAIN: tl.constexpr, PERIOD: tl.constexpr, OFFSET: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes a few of one row's heads, be they queries, keys or values.

    Pair d of a head is its dimensions i and i + gap. The first PAIRS of them turn. KV_HEADS is 0 if there are only
    queries. GAIN, PERIOD and OFFSET are the `Temperature`, and the two scales the `CacheScales`, or None.
    """
    release_next(OVERLAP)
    HALF: tl.constexpr = DIM // 2
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    row = tl.program_id(0) // tl.cdiv(ALL, BLOCK_HEADS)
    head = (tl.program_id(0) % tl.cdiv(ALL, BLOCK_HEADS) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    d = tl.arange(0, BLOCK_HALF)[None, :]
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    if INTERLEAVED:
        i, gap = 2 * d, 1
    elif PAIRS % HALF == 0:
        i, gap = d, HALF
    else:
        i, gap = tl.where(d < PAIRS, d, d + PAIRS), tl.where(d < PAIRS, PAIRS, HALF - PAIRS)

    slot, position = tl.load(slots + row), tl.load(positions + row)
    page = tl.load(pages + slot.to(tl.int64) * pages_stride + position // PAGE, slot >= 0, other=0)
    if rotations is not None:
        cos = tl.load(rotations + row * (2 * PAIRS) + d, d < PAIRS, other=0.0 if PAIRS == HALF else 1.0)
        sin = tl.load(rotations + row * (2 * PAIRS) + PAIRS + d, d < PAIRS, other=0.0)
    if query_gain is not None:
        gain_a = tl.where(is_query, tl.load(query_gain + i, d < HALF), tl.load(key_gain + i, d < HALF))
        gain_b = tl.where(is_query, tl.load(query_gain + gap + i, d < HALF), tl.load(key_gain + gap + i, d < HALF))
    wait_for_inputs(OVERLAP)

    inside = (head < ALL) & (d < HALF) & (slot >= 0)
    source = qkv + (row.to(tl.int64) * ALL + head) * DIM + i
    raw_a, raw_b = tl.load(source, inside, other=0.0), tl.load(source + gap, inside, other=0.0)
    a, b = raw_a.to(tl.float32), raw_b.to(tl.float32)
    if VALUE_EPS is not None:
        value_inverse = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / DIM + VALUE_EPS)
        raw_a, raw_b = a * value_inverse, b * value_inverse
    if query_gain is not None:
        inverse = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / DIM + eps)
        a, b = a * inverse * gain_a, b * inverse * gain_b
    if CLIP is not None:
        a, b, raw_a, raw_b = _clip(a, CLIP), _clip(b, CLIP), _clip(raw_a, CLIP), _clip(raw_b, CLIP)
    if rotations is not None:
        a, b = a * cos - b * sin, b * cos + a * sin
    if GAIN is not None:
        factor = tl.where(is_query, 1 + GAIN * tl.log(1 + ((position + OFFSET) // PERIOD).to(tl.float32)), 1.0)
        a, b = a * factor, b * factor
    if key_scale is not None:
        rescale = tl.where(is_query, key_scale, 1 / key_scale)
        a, b = a * rescale, b * rescale
        raw_a, raw_b = raw_a.to(tl.float32) / value_scale, raw_b.to(tl.float32) / value_scale

    tl.store(source, a, inside & is_query)
    tl.store(source + gap, b, inside & is_query)
    if KV_HEADS > 0:
        at = ((page.to(tl.int64) * KV_HEADS + (head - HEADS) % KV_HEADS) * PAGE + position % PAGE) * DIM + i
        is_key = ~is_query & ~is_value
        tl.store(keys + at, to_cache(a, keys), inside & is_key)
        tl.store(keys + at + gap, to_cache(b, keys), inside & is_key)
        tl.store(values + at, to_cache(raw_a, values), inside & is_value)
        tl.store(values + at + gap, to_cache(raw_b, values), inside & is_value)


@triton.jit
def _clip(x, BOUND: tl.constexpr):
    return tl.minimum(tl.maximum(x.to(tl.float32), -BOUND), BOUND)
