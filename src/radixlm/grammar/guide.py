"""One request's place in its grammar, and the masks of many.

Where the grammar forces text, llguidance names the tokens that the tokenizer would use for it, short of a last one
that could merge with what follows. The mask then allows only the first of them. So jumping over them changes nothing
but the time.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import cache

import numpy as np
from llguidance import LLExecutor, LLMatcher
from numpy.typing import NDArray

from radixlm.grammar.checker import summarize
from radixlm.types import Finish

MIN_SHARED_MASKS = 3  # fewer are done before other threads have woken


class Guide:
    def __init__(self, matcher: LLMatcher, field: str, *, jumps: bool) -> None:
        self.matcher = matcher
        self._field = field
        self._jumps = jumps
        self.upcoming: deque[int] = deque()  # forced tokens that are to be sampled, since jumps are off

    def fork(self) -> Guide:
        """A copy, to look ahead with."""
        copy = Guide(self.matcher.deep_copy(), self._field, jumps=self._jumps)
        copy.upcoming += self.upcoming
        return copy

    def advance(self, token_id: int) -> tuple[list[int], Finish | None]:
        """Take a sampled token. Returns the tokens that must follow it, and the reason to end after them, if any."""
        matcher, forced = self.matcher, []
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
            problem = f"the grammar failed part of the way through ({summarize(matcher.get_error())}); simplify it"
            return [], Finish("abort", message=problem, status_code=400, field=self._field)
        return forced, Finish("stop")


def compute_masks(guides: Sequence[Guide], vocab_size: int) -> NDArray[np.int32]:
    """[guide, word]: bit t % 32 of word t // 32 says whether token t may come next."""
    masks, rows = np.empty((len(guides), -(-vocab_size // 32)), np.int32), []
    for row, guide in enumerate(guides):
        if guide.upcoming:
            word, bit = divmod(guide.upcoming[0], 32)
            masks[row] = 0
            masks.view(np.uint32)[row, word] = 1 << bit
        else:
            rows.append((guide.matcher, row))
    if len(rows) < MIN_SHARED_MASKS:
        for matcher, row in rows:
            matcher.unsafe_compute_mask_ptr(masks[row].ctypes.data, masks.strides[0])
    else:
        _threads().unsafe_compute_mask_ptr(rows, masks.ctypes.data, masks.strides[0], len(masks))
    return masks


@cache
def _threads() -> LLExecutor:
    return LLExecutor()
