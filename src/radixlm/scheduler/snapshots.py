"""Chooses where a model with recurrent layers takes snapshots of their state, from which later requests can resume.

Snapshots are taken near a prompt's end, after its last picture, at the request's branch points, where it left a cached
path, where waiting requests will leave it, and at intervals of the output, of which only the latest is kept.

A later prompt may also leave this one at a place that nothing announces. Fallback snapshots bound what it then has to
compute again. Most are never used, so they are few, and the cache keeps them to a share of its pool.

The kernels write a snapshot as they pass its position, so it cuts no chunk and costs no step. It joins the sequence's
allocation when that step is committed. A live state may be a token ahead of what is committed, and is never cached.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from radixlm.kv_cache import Allocation
from radixlm.plan import Span, StateMoves
from radixlm.scheduler.limits import SchedulerLimits
from radixlm.scheduler.sequence import Batched, Sequence

MIN_GAIN_TOKENS = 16  # a snapshot that would spare fewer is not taken
TAIL_TOKENS = 8  # chat templates write a prompt's last few tokens differently in the next turn
# Fallbacks, the most useful first: so many tokens before a prompt's end, then at these shares of its uncached part.
FALLBACK_TAILS, FALLBACK_SHARES = (32, 128, 512), (0.5, 0.75, 0.25)
TOKENS_PER_FALLBACK = 128  # a prompt gets one, and another for every so many uncached tokens
MAX_MARKS = 8  # of one sequence at a time
MAX_PEEKS = 64  # waiting requests that are compared with one that starts


@dataclass(slots=True)
class PromptSnapshots:
    """Positions in a running sequence's prompt."""

    cached: int  # of the deepest snapshot that is in the tree
    marks: set[int] = field(default_factory=set)  # of those that are wanted and not yet committed
    fallbacks: set[int] = field(default_factory=set)  # the same, for fallbacks


class Snapshot(NamedTuple):
    """A snapshot that a step in flight is writing."""

    alloc: Allocation
    num_tokens: int
    page: int


class SnapshotPlanner:
    def __init__(self, limits: SchedulerLimits, page_size: int) -> None:
        self._page_size, self._first_state = page_size, limits.num_slots
        self._interval = -(-limits.snapshot_interval // page_size) * page_size
        self._prompts: dict[Sequence, PromptSnapshots] = {}  # of the running sequences
        self._restores: dict[int, int] = {}
        # Snapshots of outputs cannot be evicted while their sequences run, so they get half of the pool at most.
        self._with_output: set[Sequence] = set()

    def count_cached(self, seq: Sequence) -> int:
        """How many of a running sequence's tokens another could resume from now."""
        return self._prompts[seq].cached

    def expect(self, seq: Sequence, leader: Sequence) -> bool:
        """Ask the running `leader` for a snapshot where `seq` diverges. Says whether one that `seq` can use is due."""
        num_common = _count_common(seq, leader)
        self._mark(leader, num_common)
        return any(mark <= num_common for mark in self._prompts[leader].marks)

    def admit(self, seq: Sequence, alloc: Allocation, waiting: Iterable[Sequence]) -> None:
        start, from_fallback = seq.num_computed, False
        self._prompts[seq] = PromptSnapshots(start)
        if start:
            page = int(alloc.pages[-1, alloc.node.end - 1])
            self._restores[alloc.slot], from_fallback = self._first_state + page, alloc.cache.pools[-1].flags[page]
        if seq.request.media:  # the next prompt may ask something else about the same files
            self._mark(seq, seq.request.media[-1].runs[-1][1])
        self._mark(seq, seq.num_prompt_tokens)
        for position in seq.request.branch_points:
            if position > start:
                self._mark(seq, position)
            else:  # a loop of tool calls resumes from deeper snapshots, and must not let this one age
                alloc.cache.touch_snapshot(seq.namespace, seq.tokens, position)
        branch = alloc.cache.match(seq.namespace, seq.tokens, seq.first_logit, needs_snapshot=False).num_tokens
        if from_fallback or branch - start >= self._interval:  # less may be just the end of a reply, after its snapshot
            self._mark(seq, branch)
        block = slice(start, start + MIN_GAIN_TOKENS)
        alike = (other for other in waiting if other.tokens[block] == seq.tokens[block])
        for position in sorted({_count_common(other, seq) for other in alike}):
            self._mark(seq, position)
        if from_fallback or 2 * start < seq.num_prompt_tokens:  # else it is a turn of a chat that only appends
            self._mark_fallbacks(seq)

    def release(self, seq: Sequence) -> None:
        del self._prompts[seq]
        self._with_output.discard(seq)

    def plan(self, spans: list[Span], batch: Batched) -> tuple[StateMoves, dict[int, list[Snapshot]]]:
        """Also returns the snapshots by slot. Each must end in `commit` or `discard`."""
        snapshots = {}
        for (slot, start, length, _), (seq, alloc) in zip(spans, batch, strict=True):
            is_due = start < seq.num_prompt_tokens or start % self._interval + length >= self._interval
            if is_due and (some := list(self._take_pages(seq, alloc, start, start + length))):
                snapshots[slot] = some
        saves = {slot: [(s.num_tokens, self._first_state + s.page) for s in some] for slot, some in snapshots.items()}
        restores, self._restores = self._restores, {}
        return StateMoves(restores, saves), snapshots

    def commit(self, seq: Sequence, snapshots: list[Snapshot]) -> None:
        """Their span has been committed, and began where it was planned to."""
        for snapshot in snapshots:
            alloc, num_tokens, page = snapshot
            if num_tokens > seq.num_computed:  # it follows a draft that was rejected
                self.discard([snapshot])
                continue
            alloc.pages[-1, num_tokens // self._page_size - 1] = page
            if num_tokens <= seq.num_prompt_tokens:
                self._prompts[seq].marks.discard(num_tokens)
                self._prompts[seq].fallbacks.discard(num_tokens)
                self._prompts[seq].cached = num_tokens

    def discard(self, snapshots: Iterable[Snapshot]) -> None:
        for alloc, _, page in snapshots:
            alloc.cache.pools[-1].drop(np.array([page], np.int32))

    def abandon(self) -> None:
        self._restores.clear()

    def _mark(self, seq: Sequence, position: int) -> None:
        """Ask for a snapshot at `position` of a running sequence's prompt, or a little before, if that would pay."""
        prompt = self._prompts[seq]
        position = min(position, seq.num_prompt_tokens - TAIL_TOKENS)
        position -= position % self._page_size
        if position > seq.num_planned and len(prompt.marks) < MAX_MARKS:
            nearest = max(mark for mark in (prompt.cached, *prompt.marks) if mark <= position)
            if position - nearest >= MIN_GAIN_TOKENS:
                prompt.marks.add(position)

    def _mark_fallbacks(self, seq: Sequence) -> None:
        prompt, end = self._prompts[seq], seq.num_prompt_tokens
        num_uncached = end - prompt.cached
        tails = (end - num_tokens for num_tokens in FALLBACK_TAILS)
        for position in (*tails, *(prompt.cached + int(num_uncached * share) for share in FALLBACK_SHARES)):
            position -= position % self._page_size
            gap = min(abs(position - other) for other in (prompt.cached, *prompt.marks, *prompt.fallbacks))
            is_affordable = len(prompt.fallbacks) <= num_uncached // TOKENS_PER_FALLBACK
            if prompt.cached < position < end and gap >= MIN_GAIN_TOKENS and is_affordable:
                prompt.fallbacks.add(position)

    def _take_pages(self, seq: Sequence, alloc: Allocation, start: int, end: int) -> Iterator[Snapshot]:
        cache, marks, fallbacks = alloc.cache, self._prompts[seq].marks, self._prompts[seq].fallbacks
        for position in sorted(mark for mark in marks | fallbacks if start < mark <= end):
            if (page := cache.take_snapshot_page(alloc, position, is_fallback=position not in marks)) is None:
                marks.discard(position)
            else:
                yield Snapshot(alloc, position, page)
        position = end - end % self._interval
        has_room = seq in self._with_output or len(self._with_output) < cache.pools[-1].num_pages // 2
        if position > max(start, seq.num_prompt_tokens) and has_room:
            self._with_output.add(seq)
            if (page := cache.take_snapshot_page(alloc, position)) is not None:
                yield Snapshot(alloc, position, page)


def _count_common(seq: Sequence, other: Sequence) -> int:
    """How many of `other`'s tokens `seq` could take from the cache."""
    count = min(seq.first_logit, len(other.tokens)) if seq.namespace == other.namespace else 0
    differs = np.frombuffer(seq.tokens[:count], np.int32) != np.frombuffer(other.tokens[:count], np.int32)
    return int(differs.argmax()) if differs.any() else count
