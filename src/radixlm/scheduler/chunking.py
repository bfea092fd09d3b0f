"""Chunked prefill: divides a step's token budget among the sequences that have more than one position to compute.

The one with the least work left goes first, unless another has a higher priority. The oldest keeps a quarter of the
budget, so a steady flow of short prompts slows a long one down but never stops it.
"""

from radixlm.scheduler.limits import SchedulerLimits
from radixlm.scheduler.sequence import Sequence

KEPT_SHARE = 4  # a prompt that others pass keeps one part in so many

Chunks = dict[Sequence, int]  # the length of each sequence's next span


class ChunkPlanner:
    def __init__(self, limits: SchedulerLimits, num_shares: int = 1) -> None:
        """Under data-parallel attention a prompt gets one share of the budget, or it would leave other ranks idle."""
        self._limits = limits
        self._max_chunk = -(-limits.chunk_tokens // (1 if limits.whole_prompts else num_shares))

    def divide(self, running: list[Sequence], num_decoding: int) -> tuple[Chunks, int]:
        """The chunks of these sequences, which are given oldest first, and the budget that is left."""
        budget = max(self._limits.chunk_tokens - num_decoding, (self._limits.chunk_tokens + 1) // 2)
        if not running:
            return {}, budget
        oldest = running[0]
        chunks = {oldest: self._find_kept(oldest, budget)}
        budget = max(budget - chunks[oldest], 0)
        for seq in sorted(running, key=lambda seq: (-seq.request.priority, seq.num_unplanned)):
            budget += chunks.get(seq, 0)
            if length := self.cut(seq, seq.num_planned, budget, must_advance=seq is oldest):
                chunks[seq], budget = length, max(budget - length, 0)
        return chunks, budget

    def find_long(self, chunks: Chunks) -> Sequence | None:
        """The longest chunk's sequence, of those that go on after it and have over half a step's tokens left."""
        half = self._limits.chunk_tokens // 2
        long = (seq for seq, length in chunks.items() if seq.num_unplanned > max(length, half))
        return max(long, key=chunks.__getitem__, default=None)

    def count_spare(self, seq: Sequence, chunks: Chunks) -> int:
        """The part of its chunk that others may take. The oldest is listed first, and keeps its share of the step."""
        return chunks[seq] - self._find_kept(seq, sum(chunks.values()) if seq is next(iter(chunks)) else chunks[seq])

    def _find_kept(self, seq: Sequence, budget: int) -> int:
        """The part of a budget that a running sequence gives up to no other."""
        return self.cut(seq, seq.num_planned, -(-budget // KEPT_SHARE), must_advance=True)

    def cut(self, seq: Sequence, start: int, budget: int, *, must_advance: bool) -> int:
        """The length of its chunk from `start`, or 0. With `must_advance` it exceeds the budget rather than be 0."""
        end = min(len(seq.tokens), start + min(budget, self._max_chunk))
        for first, last in [(0, len(seq.tokens))] if self._limits.whole_prompts else seq.request.unbroken:
            if first < end < last:
                return first - start if first > start else last - start if must_advance else 0
        return end - start

    def hold_back(self, decoding: list[Sequence], chunks: Chunks) -> list[Sequence]:
        """Those of `decoding` that run in this step; see `SchedulerLimits.max_held_steps`."""
        prompts = [seq for seq in chunks if seq.num_planned < seq.num_prompt_tokens]
        if not prompts:
            return decoding
        longest = max(prompts, key=lambda seq: seq.num_uncached)
        is_long = longest.num_uncached > self._limits.chunk_tokens

        def is_held(seq: Sequence) -> bool:
            if seq.num_planned > seq.num_prompt_tokens or seq.num_held_steps >= self._limits.max_held_steps:
                return False
            seq.num_held_steps += 1
            return not (is_long and seq.passes(longest, longest.num_uncached))

        return [seq for seq in decoding if not is_held(seq)]
