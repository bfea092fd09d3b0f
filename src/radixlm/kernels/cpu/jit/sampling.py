"""Chooses a row's token without sorting the vocabulary.

The argmax of logit / temperature + Gumbel noise is the winner of a race in which a token's speed is its probability
over an exponential variable. If the winner fails top-k or top-p, so does every token that is no likelier, and the
race is run again among the rest. The first winner that passes is the winner among all that pass.
"""

from __future__ import annotations

import math

from numba import float32, int64, uint32

from radixlm.kernels.cpu.arguments import LANES, SampleArgs
from radixlm.kernels.cpu.jit.language import (
    Pointer,
    exp,
    jit,
    keep,
    load,
    maximum,
    peak,
    splat,
    store,
    total,
    where_above,
)


def sample(a: SampleArgs, row: int, scratch: Pointer) -> None:
    slot, logits = a.slots[row], a.logits + row * a.vocab_size
    position = a.num_tokens[slot]
    token = _argmax(logits, a.vocab_size)
    if token >= 0 and a.sampling[4 * slot]:
        salt = _mix(a.seeds[slot])
        key = _mix(salt + _mix(position))
        token = _draw(logits, a.vocab_size, token, a.sampling + 4 * slot, salt, key, scratch)
    a.chosen[row], a.tokens[slot * a.tokens_stride + position] = token, max(token, 0)
    a.num_tokens[slot] = position + 1


@jit
def _argmax(x: Pointer, size: int) -> int:
    """The first of the largest, or -1 if there is NaN, +inf or only -inf."""
    highest, sums = splat(-math.inf), splat(0)
    for i in range(0, size, LANES):
        part = keep(load(x + i, size - i), 0, size - i, -math.inf)
        highest = maximum(part, highest)
        sums += part
    best = peak(highest)
    if math.isinf(best) or math.isnan(total(sums)):
        return -1
    for i in range(0, size, LANES):
        if total(where_above(best, load(x + i, size - i), 1)) < LANES:
            for token in range(i, min(i + LANES, size)):
                if x[token] == best:
                    return token
    return 0


@jit
def _draw(logits: Pointer, size: int, best: int, settings: Pointer, salt: int, key: int, scratch: Pointer) -> int:
    temperature, top_k, top_p, min_p = settings[0], settings[1], settings[2], settings[3]
    weights, uniforms = scratch, scratch + size  # a weight is a probability over the best token's
    masses = splat(0)
    for i in range(0, size, LANES):
        part = keep(exp((load(logits + i, size - i) - logits[best]) / temperature), 0, size - i, 0)
        store(weights + i, part, size - i)
        masses += part
    for token in range(size):  # the same numbers as `noise.gumbel` starts from
        bits = float32(_mix(_mix(token + key) ^ salt))
        uniforms[token] = min((bits + float32(0.5)) * float32(2.0**-32), float32(1 - 2.0**-24))

    floor = -math.inf  # tokens with logits up to this have failed
    while True:
        winner, speed = best, 0.0
        for token in range(size):
            # -log(1 - u) is at least u, which rules out nearly every token without a logarithm.
            if weights[token] > speed * uniforms[token] and logits[token] > floor and weights[token] >= min_p:
                own_speed = weights[token] / -math.log1p(-uniforms[token])
                if own_speed > speed:
                    winner, speed = token, own_speed
        floor = logits[winner]
        num_better, better_mass = splat(0), splat(0)
        for i in range(0, size, LANES):
            part = keep(load(logits + i, size - i), 0, size - i, -math.inf)
            num_better += where_above(part, floor, 1)
            better_mass += where_above(part, floor, load(weights + i, size - i))
        passes_top_k = not top_k or total(num_better) < top_k
        if winner == best or (passes_top_k and (top_p >= 1 or total(better_mass) < top_p * total(masses))):
            return winner


@jit
def _mix(x: int) -> int:
    """`noise._mix`. Numba widens every result to 64 bits, so each is cut back."""
    y = uint32(x)
    y = uint32((y ^ (y >> uint32(16))) * uint32(0x85EBCA6B))
    y = uint32((y ^ (y >> uint32(13))) * uint32(0xC2B2AE35))
    return int64(uint32(y ^ (y >> uint32(16))))
