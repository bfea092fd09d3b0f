"""Products with one row, for small dense matrices and for experts.

A program loads all of its weights into registers before it waits for its input. The GPU's registers hold about 20 MB,
so the memory stays busy while the kernels before it finish. Weights are read as 32-bit words, or the compiler would
widen them before the wait. A block is BLOCK_K columns, of which each thread has a run of 16 bytes.
"""

import triton
import triton.language as tl

from radixlm.kernels.cuda.common import activate, gated, prefetch, release_next, wait_for_inputs
from radixlm.kernels.cuda.dequantize import BOOST, as_tiny_floats
from radixlm.kernels.cuda.matmul import _finish, _weight_rows


@triton.jit
def _load_words(at, wanted):
    return tl.load(at, wanted, other=0, eviction_policy="evict_first")


@triton.jit
def _load_runs(at, wanted, RUN: tl.constexpr):
    """Float32 [run, RUN], from each of `at`, [run, 1]. In pieces of 16 bytes, so that a run stays in one thread."""
    if RUN * at.dtype.element_ty.primitive_bitwidth == 128:
        return tl.load(at + tl.arange(0, RUN)[None, :], wanted, other=0.0).to(tl.float32)
    else:
        halves = tl.join(_load_runs(at, wanted, RUN // 2), _load_runs(at + RUN // 2, wanted, RUN // 2))
        return tl.reshape(tl.permute(halves, (0, 2, 1)), (at.shape[0], RUN))


@triton.jit
def _widen(words, DTYPE: tl.constexpr):
    """Pairs of 16-bit floats, [row, run, 4], as float32 [row, run, column]."""
    if DTYPE.is_bf16():
        pairs = tl.join(words << 16, words & -65536).to(tl.float32, bitcast=True)
    else:
        pairs = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(DTYPE, bitcast=True).to(tl.float32)
    return tl.reshape(pairs, (words.shape[0], words.shape[1], 8))


@triton.jit
def _multiply_row(x, gain, eps, num_inputs, blocks, scales, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr):
    """Wait for x, and multiply it by the blocks, [row, word]. If they have `scales`, each [run, row], they are FP8.

    An RMS norm is fused: its weight (`gain`) scales x, and 1 / rms the result.
    """
    if gain is not None:
        lane = tl.arange(0, 512)
        prefetch(gain + lane, (lane == 0) & (tl.program_id(0) == 0), 4 * num_inputs, OVERLAP)
    wait_for_inputs(OVERLAP)
    RUN: tl.constexpr = 8 if scales is None else 16
    sums, squares = 0.0, 0.0
    for index in tl.static_range(len(blocks)):
        k = index * BLOCK_K + tl.arange(0, BLOCK_K // RUN)[:, None] * RUN
        inside = (k < num_inputs) | (index < len(blocks) - 1)
        v = _load_runs(x + k, inside, RUN)
        if gain is not None:
            squares += tl.sum(v * v, 1)
            v *= _load_runs(gain + k, inside, RUN)
        words = tl.reshape(blocks[index], (blocks[0].shape[0], BLOCK_K // RUN, 4))
        if scales is None:
            sums += tl.sum(_widen(words, x.dtype.element_ty) * v[None], 2)
        else:
            values, unit = as_tiny_floats(words, "fp8", OVERLAP)
            sums += tl.sum(values * (v if OVERLAP else v * BOOST)[None], 2) * unit * tl.trans(scales[index])
    y = tl.sum(sums, 1)[None, :]
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares) / num_inputs + eps)
    return y


@triton.jit
def preloaded_matvec(
    x, weight, bias, out, num_outputs, num_inputs, gain, eps,
    ADD: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, NUM_BLOCKS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """`matmul.matvec` for a small matrix without a gate."""
    release_next(OVERLAP)
    block, blocks, num_words = tl.program_id(0), (), num_inputs // 16 * 8
    rows = _weight_rows(block, tl.arange(0, BLOCK_N), num_outputs, None, BLOCK_N)
    weight = weight.to(tl.pointer_type(tl.int32)) + rows[:, None] * num_words
    for index in tl.static_range(NUM_BLOCKS):
        word = index * BLOCK_K // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
        blocks += (_load_words(weight + word, (word < num_words) | (index < NUM_BLOCKS - 1)),)
    y = _multiply_row(x, gain, eps, num_inputs, blocks, None, BLOCK_K, OVERLAP)
    _finish(y, bias, out, block, tl.arange(0, 1), 1, num_outputs, None, ADD, BLOCK_N, ACTIVATION)


@triton.jit
def experts_up(
    x, weight, scales, out, picks, shares, gain, eps,
    FIRST: tl.constexpr, EXPERTS: tl.constexpr, ROUTED: tl.constexpr, TOP_K: tl.constexpr, PICKS: tl.constexpr,
    BLOCK_P: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, GATE: tl.constexpr,
    ACTIVATION: tl.constexpr, SCALES_INPUTS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Some inner features of one of a row's picks, times its share. Shared experts load before the router is done."""
    WIDTH: tl.constexpr = BLOCK_N if GATE is None else BLOCK_N // 2
    PER_WORD: tl.constexpr = 2 if scales is None else 4
    row, block = tl.program_id(1), tl.program_id(0) % (OUTPUTS // WIDTH)
    turn = PICKS - 1 - tl.program_id(0) // (OUTPUTS // WIDTH)
    expert = ROUTED - TOP_K + turn - FIRST
    if turn < TOP_K:
        wait_for_inputs(OVERLAP)
        expert = tl.load(picks + row * BLOCK_P + turn) - FIRST
    release_next(OVERLAP)  # only now, so that `experts_down` may read the picks before it waits
    is_held = (expert >= 0) & (expert < EXPERTS)
    first, rows = (expert * OUTPUTS + block * WIDTH).to(tl.int64), tl.arange(0, BLOCK_N)
    if GATE is not None:
        rows = rows // 2 + (rows % 2).to(tl.int64) * (EXPERTS * OUTPUTS)
    weight = weight.to(tl.pointer_type(tl.int32)) + first * (INPUTS // PER_WORD) + rows[:, None] * (INPUTS // PER_WORD)
    blocks, factors = (), ()
    for start in tl.static_range(0, INPUTS, BLOCK_K):
        word = start // PER_WORD + tl.arange(0, BLOCK_K // PER_WORD)[None, :]
        blocks += (_load_words(weight + word, (word < INPUTS // PER_WORD) & is_held),)
        if scales is not None:
            k = start + tl.arange(0, BLOCK_K // 16)[:, None] * 16
            at = scales + (first + rows[None, :]) * (INPUTS // GROUP) + k // GROUP
            factors += (tl.load(at, (k < INPUTS) & is_held, other=0.0),)
    wait_for_inputs(OVERLAP)
    share = tl.load(shares + row * PICKS + turn)
    y = _multiply_row(
        x + row * INPUTS, gain, eps, INPUTS, blocks, None if scales is None else factors, BLOCK_K, OVERLAP
    )
    if SCALES_INPUTS:
        y, share = y * share, 1.0
    if GATE is None:
        y = activate(y, ACTIVATION)
    else:
        a, b = tl.split(tl.reshape(y, (1, WIDTH, 2)))
        y = gated(a, b, GATE)
    tl.store(out + (row * PICKS + turn) * OUTPUTS + block * WIDTH + tl.arange(0, WIDTH)[None, :], y * share)


@triton.jit
def experts_down(
    x, weight, scales, out, picks,
    FIRST: tl.constexpr, EXPERTS: tl.constexpr, PICKS: tl.constexpr, BLOCK_P: tl.constexpr, INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr, HEIGHT: tl.constexpr, GROUP: tl.constexpr, ADD: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Some outputs of a row's whole mixture: its experts' matrices, side by side, times their inputs, end to end."""
    release_next(OVERLAP)
    PER_WORD: tl.constexpr = 2 if scales is None else 4
    WORDS: tl.constexpr = INPUTS // PER_WORD
    row, block, rows = tl.program_id(1), tl.program_id(0), tl.arange(0, BLOCK_N)
    weight, experts = weight.to(tl.pointer_type(tl.int32)) + block * BLOCK_N * WORDS, ()
    turns = tl.arange(0, max(BLOCK_P, 32))
    chosen = tl.load(picks + row * BLOCK_P + turns, turns < PICKS, cache_modifier=".cg")  # only a wait renews L1
    for turn in tl.static_range(PICKS):
        experts += (tl.sum(tl.where(turns == turn, chosen, 0)) - FIRST,)
    blocks, factors = (), ()
    for start in tl.static_range(0, PICKS * INPUTS, BLOCK_K):
        word = start // PER_WORD + tl.arange(0, BLOCK_K // PER_WORD)[None, :]
        expert = _choose(experts, word // WORDS, start // INPUTS, (start + BLOCK_K - 1) // INPUTS)
        at = weight + expert.to(tl.int64) * (HEIGHT * WORDS) + word % WORDS + rows[:, None] * WORDS
        blocks += (_load_words(at, (expert >= 0) & (expert < EXPERTS)),)
        if scales is not None:
            k = start + tl.arange(0, BLOCK_K // 16)[:, None] * 16
            expert = _choose(experts, k // INPUTS, start // INPUTS, (start + BLOCK_K - 1) // INPUTS)
            at = scales + (expert * HEIGHT + block * BLOCK_N + rows[None, :]) * (INPUTS // GROUP) + k % INPUTS // GROUP
            factors += (tl.load(at, (expert >= 0) & (expert < EXPERTS), other=0.0),)
    x += row * PICKS * INPUTS
    y = _multiply_row(x, None, 0.0, PICKS * INPUTS, blocks, None if scales is None else factors, BLOCK_K, OVERLAP)
    _finish(y, None, out, block, row + tl.arange(0, 1), row + 1, OUTPUTS, None, ADD, BLOCK_N)


@triton.jit
def _choose(values, index, LOWEST: tl.constexpr, HIGHEST: tl.constexpr):
    """values[index], or -1 past their end. A gather from memory would move the addresses between threads."""
    chosen = tl.full(index.shape, -1, tl.int32)
    for each in tl.static_range(LOWEST, min(HIGHEST + 1, len(values))):
        chosen = tl.where(index == each, values[each], chosen)
    return chosen
