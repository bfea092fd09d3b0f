"""Scheduling for a model with recurrent layers: where to take snapshots, and when they may be used.

The kernels write a snapshot as they pass its position, so it cuts no chunk and costs no step. It enters the cache when
that step is committed, and only if the sequence still runs. A live state may be a token ahead of what is committed,
and is simply abandoned with its slot.

Snapshots are taken near a prompt's end, after its last picture, where it left a cached path, where waiting requests
will leave it, and at intervals of the output, of which only the latest is kept.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from radixlm.kv_cache import Hit, Lease
from radixlm.kv_cache.snapshots import Snapshot, SnapshotCache
from radixlm.plan import Plan, Result, StateMoves
from radixlm.scheduler.scheduler import MIN_AWAITED_TOKENS, Amend, Limits, Scheduler
from radixlm.scheduler.sequence import Guide, Restart, Sequence
from radixlm.types import Request

MIN_GAIN_TOKENS = MIN_AWAITED_TOKENS  # a snapshot that would spare fewer is not taken
TAIL_TOKENS = 8  # chat templates write a prompt's last few tokens differently in the next turn
QUESTION_TOKENS = 512  # a long prompt is often a document and a question, and comes again with another question
MAX_MARKS = 6  # of one sequence at a time
MAX_PEEKS = 64  # waiting requests that are compared with one that starts


@dataclass(slots=True)
class Track:
    """A running sequence's snapshots in its prompt, by position."""

    base: int  # the deepest that is in the tree
    marks: set[int] = field(default_factory=set)  # those that are wanted and not yet committed


class Save(NamedTuple):
    seq: Sequence
    lease: Lease
    snapshot: Snapshot
    span: int
    start: int  # as planned. If the span turns out to begin earlier, the snapshot is of another position


class RecurrentScheduler(Scheduler):
    cache: SnapshotCache

    def __init__(self, cache: SnapshotCache, limits: Limits, policy: str, interval: int) -> None:
        """`interval` is the tokens of output between snapshots."""
        super().__init__(cache, limits, policy)
        self._interval = cache.count_pages(interval) * cache.page_size
        self._tracks: dict[Lease, Track] = {}
        self._saves: deque[list[Save]] = deque()  # of each plan in flight

    def add(
        self, request: Request, namespace: Hashable, guide: Guide | None = None, restart: Restart | None = None
    ) -> Sequence:
        seq = super().add(request, namespace, guide, restart)
        for leader in self.running:
            if leader.num_planned < leader.num_prompt_tokens:
                self._mark(leader, _count_common(seq, leader))
        return seq

    def plan(self, amend: Amend | None = None) -> Plan | None:
        plan = super().plan(amend)
        if plan is None or not self.cache.reuse:
            return plan
        self._saves.append(saves := [])
        by_slot: dict[int, list[tuple[int, int]]] = {}
        for span, (seq, lease) in enumerate(self._in_flight[-1]):
            slot, start, length, _ = plan.spans[span]
            if start < seq.num_prompt_tokens or start % self._interval + length >= self._interval:
                for snapshot in self._reserve(seq, lease, start, start + length):
                    saves.append(Save(seq, lease, snapshot, span, start))
                    by_slot.setdefault(slot, []).append(snapshot)
        return plan._replace(state_moves=StateMoves(self.cache.take_restores(), by_slot))

    def commit(self, plan: Plan, result: Result) -> list[Sequence]:
        for seq, lease, snapshot, span, start in self._saves.popleft() if plan.state_moves else ():
            end = plan.spans[span].start + plan.spans[span].length
            if seq.lease is not lease or start != seq.num_computed or snapshot.num_tokens > end:
                self.cache.discard(snapshot.state)
            elif snapshot.num_tokens > seq.num_prompt_tokens:
                self.cache.renew(lease, snapshot)
            else:
                self.cache.publish(lease, seq.tokens, snapshot.num_tokens)
                self.cache.keep(lease, snapshot)
                self._tracks[lease].marks.remove(snapshot.num_tokens)
                self._tracks[lease].base = snapshot.num_tokens
        return super().commit(plan, result)

    def abandon(self) -> list[Sequence]:
        self.cache.take_restores()
        while self._saves:
            for save in self._saves.pop():
                self.cache.discard(save.snapshot.state)
        return super().abandon()

    def _start(self, seq: Sequence, hit: Hit) -> Lease:
        branch = self.cache.find_branch(seq.namespace, seq.tokens, seq.first_logit)
        lease = super()._start(seq, hit)
        self._tracks[lease] = Track(hit.num_tokens)
        if seq.request.media:  # the next prompt may ask something else about the same files
            self._mark(seq, seq.request.media[-1].runs[-1][1])
        self._mark(seq, seq.num_prompt_tokens)
        if branch - hit.num_tokens >= self._interval:  # less may be just the end of a reply, after its snapshot
            self._mark(seq, branch)
        if seq.num_prompt_tokens - hit.num_tokens >= 2 * QUESTION_TOKENS:
            self._mark(seq, seq.num_prompt_tokens - QUESTION_TOKENS)
        block = slice(hit.num_tokens, hit.num_tokens + MIN_GAIN_TOKENS)
        alike = (other for other in self.waiting.peek(MAX_PEEKS) if other.tokens[block] == seq.tokens[block])
        for position in sorted({_count_common(other, seq) for other in alike}):
            self._mark(seq, position)
        return lease

    def _count_offered(self, lease: Lease) -> int:
        return self._tracks[lease].base

    def _awaits(self, seq: Sequence, leader: Sequence) -> bool:
        num_common = _count_common(seq, leader)
        self._mark(leader, num_common)
        return any(mark <= num_common for mark in self._tracks[self.running[leader]].marks)

    def _release(self, seq: Sequence) -> None:
        self._tracks.pop(self.running[seq], None)
        super()._release(seq)

    def _mark(self, seq: Sequence, position: int) -> None:
        """Ask for a snapshot at `position` of a running sequence's prompt, or a little before, if that would pay."""
        track = self._tracks[self.running[seq]]
        position = min(position, seq.num_prompt_tokens - TAIL_TOKENS)
        position -= position % self.cache.page_size
        if self.cache.reuse and position > seq.num_planned and len(track.marks) < MAX_MARKS:
            nearest = max(mark for mark in (track.base, *track.marks) if mark <= position)
            if position - nearest >= MIN_GAIN_TOKENS:
                track.marks.add(position)

    def _reserve(self, seq: Sequence, lease: Lease, start: int, end: int) -> Iterator[Snapshot]:
        """The snapshots that a span is to write."""
        marks = self._tracks[lease].marks
        for position in sorted(mark for mark in marks if start < mark <= end):
            if (state := self.cache.reserve()) is None:
                marks.remove(position)
            else:
                yield Snapshot(position, state)
        position = end - end % self._interval
        if position > max(start, seq.num_prompt_tokens) and (state := self.cache.reserve_latest(lease)) is not None:
            yield Snapshot(position, state)


def _count_common(seq: Sequence, other: Sequence) -> int:
    """How many of `other`'s tokens `seq` could take from the cache."""
    count = min(seq.first_logit, len(other.tokens)) if seq.namespace == other.namespace else 0
    differs = np.frombuffer(seq.tokens[:count], np.int32) != np.frombuffer(other.tokens[:count], np.int32)
    return int(differs.argmax()) if differs.any() else count
