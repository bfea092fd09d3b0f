"""Sampling without a sort.

`scan` finds each block's best token by logit / temperature + noise. `choose` takes the best of those and checks it
against top-k, top-p and min-p by counting the tokens above it. If it fails, so would every token that is no better,
and the next candidate is the best of the rest, under the same noise. That ends on exactly the token that a sort would.
"""

import triton
import triton.language as tl

from radixlm.kernels.cuda.common import release_next, wait_for_inputs


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _gumbel(seed, position, token):
    """See `kernels/noise.py`."""
    salt = _mix(seed.to(tl.uint32))
    bits = _mix(_mix(token.to(tl.uint32) + _mix(salt + _mix(position.to(tl.uint32)))) ^ salt)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    return -tl.log(tl.where(u < 0.01, u * (1 + u * (0.5 + u * (1 / 3))), -tl.log(1 - u)))


@triton.jit
def mask(logits, rows, bits, VOCAB: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    token, index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    word = tl.load(bits + index * tl.cdiv(VOCAB, 32) + token // 32, token < VOCAB, other=-1)
    target = logits + tl.load(rows + index).to(tl.int64) * VOCAB + token
    tl.store(target, float("-inf"), (token < VOCAB) & (word & (1 << token % 32) == 0))


@triton.jit
def scan(
    logits, slots, sampling, seeds, num_tokens, summaries, winners,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A block's summary is its largest logit, then its winner's score and its weight, both relative to that."""
    release_next(OVERLAP)
    wait_for_inputs(OVERLAP)
    block, row = tl.program_id(0), tl.program_id(1)
    token, slot = block * BLOCK + tl.arange(0, BLOCK), tl.load(slots + row)
    x = tl.load(logits + row.to(tl.int64) * VOCAB + token, token < VOCAB, other=float("-inf"))
    x = tl.where(x == x, x, float("inf"))  # a maximum skips NaN, and `choose` must see it
    temperature, at = tl.load(sampling + 4 * slot), row * tl.cdiv(VOCAB, BLOCK) + block
    peak = tl.max(x)
    winner = tl.min(tl.where(x == peak, token, VOCAB - 1))
    if temperature > 0:
        x = (x - tl.maximum(peak, -3e38)) / temperature
        scores = x + _gumbel(tl.load(seeds + slot), tl.load(num_tokens + slot), token)
        best = tl.max(scores)
        winner = tl.min(tl.where(scores == best, token, VOCAB - 1))
        tl.store(summaries + 3 * at + 1, best)
        tl.store(summaries + 3 * at + 2, tl.sum(tl.exp(x)))
    tl.store(summaries + 3 * at, peak)
    tl.store(winners + at, winner)


@triton.jit
def _measure_above(logits, pivot, peak, temperature, VOCAB: tl.constexpr, STRIDE: tl.constexpr):
    counts, weights = tl.zeros((STRIDE,), tl.float32), tl.zeros((STRIDE,), tl.float32)
    for first in range(0, VOCAB, STRIDE):
        token = first + tl.arange(0, STRIDE)
        x = tl.load(logits + token, token < VOCAB, other=float("-inf"))
        counts += tl.where(x > pivot, 1.0, 0.0)
        weights += tl.where(x > pivot, tl.exp((x - peak) / temperature), 0.0)
    return tl.sum(counts), tl.sum(weights)


@triton.jit
def _best_above(logits, pivot, peak, temperature, seed, position, VOCAB: tl.constexpr, STRIDE: tl.constexpr):
    best, winners = tl.full((STRIDE,), float("-inf"), tl.float32), tl.zeros((STRIDE,), tl.int32)
    for first in range(0, VOCAB, STRIDE):
        token = first + tl.arange(0, STRIDE)
        x = tl.load(logits + token, token < VOCAB, other=float("-inf"))
        scores = (x - peak) / temperature + _gumbel(seed, position, token)
        better = (x > pivot) & (scores > best)
        best, winners = tl.where(better, scores, best), tl.where(better, token, winners)
    return tl.min(tl.where(best == tl.max(best), winners, VOCAB - 1))


@triton.jit
def choose(
    logits, slots, sampling, seeds, num_tokens, summaries, winners, tokens, out, tokens_stride,
    VOCAB: tl.constexpr, NUM_BLOCKS: tl.constexpr, STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The token in `tokens` is inside the vocabulary whatever the logits are. `out` gets -1 if they are not finite."""
    wait_for_inputs(OVERLAP)
    row, block = tl.program_id(0), tl.arange(0, triton.next_power_of_2(NUM_BLOCKS))
    slot, at, inside = tl.load(slots + row), row * NUM_BLOCKS + block, block < NUM_BLOCKS
    position, temperature = tl.load(num_tokens + slot), tl.load(sampling + 4 * slot)
    peaks = tl.load(summaries + 3 * at, inside, other=float("-inf"))
    candidates, peak = tl.load(winners + at, inside, other=VOCAB - 1), tl.max(peaks)
    token = tl.min(tl.where(peaks == peak, candidates, VOCAB - 1))
    if temperature > 0:
        offsets = (peaks - peak) / temperature
        scores = offsets + tl.load(summaries + 3 * at + 1, inside, other=0.0)
        token = tl.min(tl.where(scores == tl.max(scores), candidates, VOCAB - 1))
        total = tl.sum(tl.exp(offsets) * tl.load(summaries + 3 * at + 2, inside, other=0.0))

        top_k, top_p, min_p = (
            tl.load(sampling + 4 * slot + 1),
            tl.load(sampling + 4 * slot + 2),
            tl.load(sampling + 4 * slot + 3),
        )
        logits += row.to(tl.int64) * VOCAB
        pivot = tl.load(logits + token)
        in_doubt = ((top_k > 0) | (top_p < 1) | (min_p > 0)) & (pivot < peak) & (total > 0)
        while in_doubt:
            count, weight = _measure_above(logits, pivot, peak, temperature, VOCAB, STRIDE)
            in_doubt = ((top_k > 0) & (count >= top_k)) | ((top_p < 1) & (weight >= top_p * total))
            in_doubt |= tl.exp((pivot - peak) / temperature) < min_p
            if in_doubt:
                token = _best_above(logits, pivot, peak, temperature, tl.load(seeds + slot), position, VOCAB, STRIDE)
                higher = tl.load(logits + token)
                in_doubt, pivot = (higher > pivot) & (higher < peak), higher
    tl.debug_barrier()  # every thread has read the length
    tl.store(out + row, tl.where(tl.abs(peak) < float("inf"), token, -1))
    tl.store(tokens + slot.to(tl.int64) * tokens_stride + position, token)
    tl.store(num_tokens + slot, position + 1)
