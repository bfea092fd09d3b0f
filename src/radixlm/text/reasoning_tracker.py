"""Follows a reply's reasoning token by token, and says when to close it: at its budget, or when it loops.

The decision depends on the tokens alone, so it is the same with and without speculation or overlap. Markers are found
in the text, since a model may spell one with any tokens.
"""

from collections import Counter, deque

from radixlm.text.detokenizer import TextStream
from radixlm.types import ReasoningLimit

# Reasoning loops if nearly every n-gram in a window of its tokens has occurred several times before.
NGRAM_TOKENS = 12
MIN_EARLIER_COPIES = 4
WINDOW_TOKENS = 256
MIN_REPEATED = 230


class ReasoningTracker:
    def __init__(self, limit: ReasoningLimit, text: TextStream) -> None:
        self.forced: deque[int] = deque()  # the next tokens
        self._limit, self._text = limit, text
        self._blocks = deque(limit.blocks)  # the first is open, or may open next
        self._is_open = not self._blocks[0][0]
        self._seen = ""  # the end of the text since the last marker, without whitespace
        self._longest_end = max(map(len, limit.ends))
        self._num_left = limit.max_tokens
        self._num_tokens = self._num_repeated = 0
        self._ngram: deque[int] = deque(maxlen=NGRAM_TOKENS)
        self._copies = Counter[int]()
        self._force_if_due()

    @property
    def is_done(self) -> bool:
        return not (self._blocks or self.forced)

    @property
    def num_free(self) -> int:
        """How many of the next tokens are certain not to be forced."""
        if self.forced:
            return 0
        to_check = WINDOW_TOKENS - self._num_tokens % WINDOW_TOKENS if self._limit.closes_loops else self._num_left
        return max(min(self._num_left, to_check), 1)

    def advance(self, token_id: int) -> None:
        if self.forced and self.forced.popleft() != token_id:  # a grammar has ruled it out
            self.forced.clear()
            self._blocks.clear()
        if not self._blocks:
            return
        self._seen += "".join(self._text.push(token_id).split())
        if not self._is_open:
            opener = self._blocks[0][0]
            self._is_open = self._seen.startswith(opener)
            if not self._is_open and not opener.startswith(self._seen):
                self._blocks.clear()
        elif any(end in self._seen for end in self._limit.ends):
            self._blocks.popleft()
            self._is_open, self._seen = False, ""
        else:
            self._seen = self._seen[-self._longest_end :]
            self._count(token_id)
        self._force_if_due()

    def _count(self, token_id: int) -> None:
        self._num_left -= 1
        self._num_tokens += 1
        if self._limit.closes_loops:
            self._ngram.append(token_id)
            self._num_repeated += self._copies[ngram := hash(tuple(self._ngram))] >= MIN_EARLIER_COPIES
            self._copies[ngram] += 1
            if self._num_tokens % WINDOW_TOKENS == 0:
                self._num_left *= self._num_repeated < MIN_REPEATED
                self._num_repeated = 0

    def _force_if_due(self) -> None:
        if self._is_open and self._num_left <= 0 and not self.forced and not self._text.is_partial:
            self.forced += self._blocks[0][1] if self._blocks else ()
