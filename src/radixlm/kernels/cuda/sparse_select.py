"""The Triton kernel that selects the top k of each row's scores.

A program holds CHUNK scores in its registers, and searches for a threshold that k of them reach. Each guess costs one
count, and about six guesses find it. Scores past the first CHUNK are read again for each count, so a long context is
split among programs: each selects its own top k, and the last to finish selects among those.
"""

import triton
import triton.language as tl

from radixlm.kernels.cuda.common import is_last, release_next, wait_for_inputs
from radixlm.kernels.cuda.sparse_index import MAX_SCORE, RUN, find_row, place_score

SAMPLE = tl.constexpr(512)  # scores, whose mean and variance give the first guess
NARROW = tl.constexpr(256)  # so few undecided scores are spread about evenly
MAX_GUESSES = tl.constexpr(12)  # later ones halve the interval, and look for ties if they gain nothing
BLOCK_N = tl.constexpr(2048)


@triton.jit
def _load_chunk(scores, start, count, CHUNK: tl.constexpr):
    """[8, CHUNK / 8], in which four columns hold 32 consecutive scores. The padding is below every score."""
    row, column = tl.arange(0, 8)[:, None], tl.arange(0, CHUNK // 8)[None, :]
    first = start + column // 32 * RUN
    x = tl.load(scores + first + row * 32 + column % 32, first < count, cache_modifier=".cg")
    return tl.where(row * 4 < count - (start + column // 4 * 32 + column % 4), x, float("-inf"))


@triton.jit
def _count_from(x, bound):
    """A thread adds floats, which is cheapest, and a warp adds integers, which takes one instruction."""
    by_word = tl.sum(tl.sum(tl.reshape(tl.where(x >= bound, 1.0, 0.0), (8, x.numel // 32, 4)), 0), 1)
    return tl.sum(by_word.to(tl.int32))


@triton.jit
def _find_extremes(x, low, high):
    """The least and the greatest score in [low, high)."""
    least, top = tl.where(x >= low, x, float("inf")), tl.where(x < high, x, float("-inf"))
    return tl.min(tl.min(least, 0)), tl.max(tl.max(top, 0))


@triton.jit
def _log2(x):
    """Plus a constant and to within 0.01, from the exponent and a parabola. `tl.log2` is too slow for each guess."""
    bits = x.to(tl.int32, bitcast=True)
    mantissa = (bits & 0x7FFFFF | 0x3F800000).to(tl.float32, bitcast=True)
    return (bits >> 23) + (2 - mantissa * (1 / 3)) * mantissa


@triton.jit
def _logit(part, whole):
    return _log2(part.to(tl.float32) + 0.5) - _log2((whole - part).to(tl.float32) + 0.5)


@triton.jit
def _try(guess, x, scores, count, low, high, num_low, num_high, TOP_K: tl.constexpr):
    """Move one of the bounds to `guess`. Also returns the number of scores that reach it."""
    reached = _count_from(x, guess)
    for start in range(x.numel, count, x.numel // 2):
        reached += _count_from(_load_chunk(scores, start, count, x.numel // 2), guess)
    is_low = reached >= TOP_K
    low, num_low = tl.where(is_low, guess, low), tl.where(is_low, reached, num_low)
    return low, tl.where(is_low, high, guess), num_low, tl.where(is_low, num_high, reached), reached


@triton.jit
def _find_threshold(x, sample, scores, count, TOP_K: tl.constexpr):
    """Bounds `low` and `high`, and how many scores reach each. Either TOP_K reach `low`, or those between them tie."""
    low, high = tl.full((), -MAX_SCORE, tl.float32), tl.full((), 2 * MAX_SCORE, tl.float32)
    num_low, num_high, num_guesses = count, 0, 0

    # The secant method on the logit of the count, which is nearly linear for scores with a bell-shaped density.
    goal, last = _logit(tl.full((), TOP_K, tl.int32), count), tl.sum(sample) / SAMPLE
    slope = tl.sqrt(tl.sum((sample - last) * (sample - last)) / SAMPLE) * 0.42 / (1 + 0.028 * tl.abs(goal))  # if normal
    guess, num_last, last_logit = last - slope * goal, count // 2, tl.zeros((), tl.float32)
    while (
        (num_low > TOP_K) & (num_low - num_high > NARROW) & (low < guess) & (guess < high) & (num_guesses < MAX_GUESSES)
    ):
        low, high, num_low, num_high, reached = _try(guess, x, scores, count, low, high, num_low, num_high, TOP_K)
        logit = _logit(reached, count)
        is_telling = (num_guesses > 0) & (tl.abs(reached - num_last) >= 16)  # a smaller difference is mostly noise
        slope = tl.where(is_telling, (guess - last) / tl.where(is_telling, last_logit - logit, 1.0), slope)
        slope *= tl.where(reached == num_last, 2.0, 1.0)
        last, num_last, last_logit, num_guesses = guess, reached, logit, num_guesses + 1
        guess += slope * (logit - goal)

    # Linear interpolation between the bounds, and in the end bisection.
    top, is_stalled = high, (num_low == count) | (num_high == 0)  # no undecided score is above `top`
    while (num_low > TOP_K) & (low < top):
        if is_stalled:
            least, top = _find_extremes(x, low, high)
            for start in range(x.numel, count, x.numel // 2):
                own_least, own_top = _find_extremes(_load_chunk(scores, start, count, x.numel // 2), low, high)
                least, top = tl.minimum(least, own_least), tl.maximum(top, own_top)
            low = least
        is_late, num_undecided = num_guesses >= MAX_GUESSES, num_low - num_high
        guess = low + tl.where(is_late, 0.5, (num_low - TOP_K) / num_undecided) * (top - low)
        guess = tl.where((low < guess) & (guess < top), guess, top)
        low, high, num_low, num_high, _ = _try(guess, x, scores, count, low, high, num_low, num_high, TOP_K)
        is_stalled = is_late & (num_low - num_high == num_undecided)
        top, num_guesses = tl.minimum(top, high), num_guesses + 1
    return low, high, num_low, num_high


@triton.jit
def _pack(flags):
    """The flags of a chunk, as a word for each 32 scores."""
    bit = tl.arange(0, 8)[:, None, None] * 4 + tl.arange(0, 4)[None, None, :]
    bits = tl.where(tl.reshape(flags, (8, flags.shape[1] // 4, 4)), 1 << bit, 0)
    return tl.sum(tl.sum(bits, 0), 1).to(tl.uint32, bitcast=True)


@triton.jit
def _count_bits(words):
    words -= words >> 1 & 0x55555555
    words = (words & 0x33333333) + (words >> 2 & 0x33333333)
    return (((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def _list_chunk(out, x, first, low, high, has_ties, num_ties, BLOCK: tl.constexpr):
    """List the blocks that reach `high`, and up to `num_ties` more that reach `low`. Returns what is left of both."""
    wins = _pack(x >= low)
    if has_ties:
        ties = wins ^ _pack(x >= high)
        own_ties = _count_bits(ties)
        room = num_ties - (tl.cumsum(own_ties, 0) - own_ties)
        for i in range(32):
            ties = tl.where(i < room, ties & (ties - 1), ties)
        wins, num_ties = wins ^ ties, num_ties - tl.sum(own_ties)
    own = _count_bits(wins)
    at, word = tl.cumsum(own, 0) - own, first + 32 * tl.arange(0, x.numel // 32)
    for i in range(tl.max(own)):
        rest = wins & (wins - 1)
        bit = ((wins ^ rest).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # the exponent
        for within in tl.static_range(BLOCK):
            tl.store(out + (at + i) * BLOCK + within, (word + bit) * BLOCK + within, wins != 0)
        wins = rest
    return out + tl.sum(own) * BLOCK, num_ties


@triton.jit
def _list_top(out, scores, first, count, TOP_K: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr):
    """Store the positions of the TOP_K best of `count` blocks, ascending. The first score is that of block `first`."""
    sample = tl.load(scores + place_score(tl.arange(0, SAMPLE).to(tl.int64) * count // SAMPLE), cache_modifier=".cg")
    x = _load_chunk(scores, 0, count, CHUNK)
    low, high, num_low, num_high = _find_threshold(x, sample, scores, count, TOP_K)
    out, num_ties = _list_chunk(out, x, first, low, high, num_low > TOP_K, TOP_K - num_high, BLOCK)
    for start in range(CHUNK, count, CHUNK // 2):
        rest = _load_chunk(scores, start, count, CHUNK // 2)
        out, num_ties = _list_chunk(out, rest, first + start, low, high, num_low > TOP_K, num_ties, BLOCK)


@triton.jit
def select_top(
    out, counts, scores, finalists, final_scores, counters, slots, positions, listed, first, num_splits, scores_stride,
    finalists_stride, KEYS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, MAX_BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Up to `num_splits` programs take one index key of one row. `finalists` is None if no context needs several."""
    release_next(OVERLAP)
    task, part, lane = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_N)
    _, _, length = find_row(listed, first + task // KEYS, slots, positions)
    num_blocks, num_parts = length // BLOCK, 1
    is_sparse, count = num_blocks > MAX_BLOCKS, num_blocks
    out, scores = out + (first.to(tl.int64) * KEYS + task) * WIDTH, scores + task * scores_stride
    if finalists is not None:
        num_parts = tl.minimum(tl.minimum(num_splits, tl.cdiv(num_blocks, CHUNK)), num_blocks // (2 * TOP_K + RUN))
        num_parts = tl.where(is_sparse, tl.maximum(num_parts, 1), 1)
        if part >= num_parts:
            return
    wait_for_inputs(OVERLAP)

    # One loop serves both rounds, since fetching the code takes a good part of this kernel's time.
    target, begin, num_rounds, is_final = out, 0, is_sparse.to(tl.int32), part == 0
    if finalists is not None:
        finalists, final_scores = finalists + task * finalists_stride * BLOCK, final_scores + task * finalists_stride
        if num_parts > 1:
            share = num_blocks // num_parts
            begin, target, num_rounds = part * share // RUN * RUN, finalists + part * TOP_K * BLOCK, 2
            count = tl.where(part == num_parts - 1, num_blocks, (part + 1) * share // RUN * RUN) - begin
    while num_rounds > 0:
        _list_top(target, scores + begin, begin, count, TOP_K, BLOCK, CHUNK)
        num_rounds -= 1
        if finalists is not None and num_rounds > 0:
            tl.debug_barrier()  # threads read what others have stored
            for start in range(0, TOP_K, BLOCK_N):
                i = start + lane
                block = tl.load(target + i * BLOCK, i < TOP_K, other=0, cache_modifier=".cg") // BLOCK
                tl.store(final_scores + place_score(part * TOP_K + i), tl.load(scores + place_score(block)), i < TOP_K)
            is_final = is_last(counters + task, num_parts)
            target, scores, begin, count, num_rounds = out, final_scores, 0, num_parts * TOP_K, is_final.to(tl.int32)
    if finalists is not None and num_parts > 1:
        if not is_final:
            return
        tl.debug_barrier()
        for start in range(0, TOP_K * BLOCK, BLOCK_N):
            i = start + lane
            finalist = tl.load(out + i, i < TOP_K * BLOCK, other=0, cache_modifier=".cg")
            tl.store(out + i, tl.load(finalists + finalist, cache_modifier=".cg"), i < TOP_K * BLOCK)

    num_scored = tl.where(is_sparse, TOP_K * BLOCK, 0)
    first_unscored = tl.where(is_sparse, num_blocks * BLOCK, 0)
    for start in range(first_unscored, length, BLOCK_N):
        tl.store(out + num_scored + (start - first_unscored) + lane, start + lane, start + lane < length)
    tl.store(counts + first + task // KEYS, num_scored + length - first_unscored, task % KEYS == 0)
