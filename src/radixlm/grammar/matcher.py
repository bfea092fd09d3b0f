"""Tracks one request's position in its grammar, and computes the token masks of a batch.

Where the grammar forces text, llguidance names the tokens that the tokenizer would use for it, short of a last one
that could merge with what follows. The mask then allows only the first of them. So jumping over them changes nothing
but the time.
"""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Sequence
from functools import cache

import numpy as np
from llguidance import LLExecutor, LLMatcher
from numpy.typing import NDArray

from radixlm.grammar.validator import summarize
from radixlm.types import Finish

MIN_SHARED_MASKS = 3  # fewer are done before other threads have woken
MAX_MASK_SECONDS = 0.25  # of processor time; a request whose grammar needs more for one token fails
ALONE_SECONDS = 0.002  # a matcher that took longer is timed by itself
GROUP_SIZE = 4 * (os.cpu_count() or 1)  # the others are computed in parallel, so many at a time


class GrammarMatcher:
    def __init__(self, matcher: LLMatcher, field: str, *, jumps: bool) -> None:
        self._matcher = matcher
        self._field = field
        self._jumps = jumps
        self.upcoming: deque[int] = deque()  # forced tokens that are to be sampled, since jumps are off
        self.seconds = 0.0  # that its last mask took; an estimate if it was computed with others
        self.is_too_slow = False

    def fork(self) -> GrammarMatcher:
        """A copy, to look ahead with."""
        copy = GrammarMatcher(self._matcher.deep_copy(), self._field, jumps=self._jumps)
        copy.upcoming += self.upcoming
        return copy

    def advance(self, token_id: int) -> tuple[list[int], Finish | None]:
        """Take a sampled token. Returns the tokens that must follow it, and the reason to end after them, if any."""
        if self.is_too_slow:
            return [], self._fail(f"one token took over {MAX_MASK_SECONDS} s, as happens when it is ambiguous")
        matcher, forced = self._matcher, []
        matcher.consume_token(token_id)
        if self.upcoming:
            self.upcoming.popleft()
        if not self.upcoming and not matcher.is_stopped() and (tokens := matcher.compute_ff_tokens()):
            if self._jumps:
                matcher.consume_tokens(forced := tokens)
            else:
                self.upcoming += tokens
        if not matcher.is_stopped():
            return forced, None
        if matcher.is_error():
            return [], self._fail(summarize(matcher.get_error()))
        return forced, Finish("stop")

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        began = time.thread_time()
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        self.seconds = time.thread_time() - began
        self.is_too_slow = self.seconds > MAX_MASK_SECONDS

    def _fail(self, cause: str) -> Finish:
        problem = f"the grammar failed part of the way through ({cause}); simplify it"
        return Finish("abort", message=problem, status_code=400, field=self._field)


def compute_masks(
    matchers: Sequence[GrammarMatcher], vocab_size: int, seconds: float = float("inf")
) -> tuple[NDArray[np.int32], list[int]]:
    """Masks [matcher, word], in which bit t % 32 of word t // 32 says whether token t may come next.

    It starts on no mask after `seconds`, and also returns the indices of those that it left out. They allow everything.
    """
    masks = np.empty((len(matchers), -(-vocab_size // 32)), np.int32)
    quick: list[int] = []
    slow: list[int] = []
    for row, matcher in enumerate(matchers):
        if matcher.upcoming:
            word, bit = divmod(matcher.upcoming[0], 32)
            masks[row] = 0
            masks.view(np.uint32)[row, word] = 1 << bit
        else:
            (slow if matcher.seconds > ALONE_SECONDS or len(matchers) < MIN_SHARED_MASKS else quick).append(row)

    groups = [quick[first : first + GROUP_SIZE] for first in range(0, len(quick), GROUP_SIZE)] + [[row] for row in slow]
    deadline, left_out = time.monotonic() + seconds, []
    for rows in groups:
        if (began := time.monotonic()) > deadline and rows is not groups[0]:
            masks[rows] = -1
            left_out += rows
        elif len(rows) == 1:
            matchers[rows[0]].fill_mask(masks[rows[0]])
        else:
            pairs = [(matchers[row]._matcher, row) for row in rows]
            _threads().unsafe_compute_mask_ptr(pairs, masks.ctypes.data, masks.strides[0], len(masks))
            each = (time.monotonic() - began) / 4  # each thread has about four of them
            for row in rows:
                matchers[row].seconds = each
    return masks, left_out


@cache
def _threads() -> LLExecutor:
    return LLExecutor()
