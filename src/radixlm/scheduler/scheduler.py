"""Continuous batching: `plan()` hands out spans, `commit()` takes their results in the same order.

There are no prefill and decode modes, only sequences whose computed positions catch up with their known tokens.
The next plan may be made before the previous one is committed.

A lease is released before the next plan when its sequence ends or is retracted, even with a span in flight. That is
safe because the device runs steps in order, so the next owner of a page or slot comes after that span; and because
only committed pages enter the tree, so nobody reads what the span writes. Its result is dropped at commit.

Tokens that a guide forces are appended at commit. The span in flight then no longer ends at the last known token, so
what it samples is dropped too, and the next plan overwrites that on the device.
"""

from __future__ import annotations

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import count

from radixlm.kv_cache import Cache, Hit, Lease
from radixlm.plan import NOT_FINITE, Admission, Jump, Plan, Result, Span
from radixlm.scheduler.grammar_budget import DEADLINE_SECONDS, GrammarBudget
from radixlm.scheduler.sequence import Guide, Restart, Sequence
from radixlm.scheduler.waiting_queue import WaitingQueue
from radixlm.types import Finish, Request

HEADROOM_TOKENS = 256  # admission leaves each running sequence room for this much more output
MIN_AWAITED_TOKENS = 16  # a shorter common prefix is cheaper to compute twice than to wait for
MAX_CALL_SHARE = 8  # so many of an API call's requests are treated like separate ones; the rest give way to others
OVERFLOW = Finish(
    "abort",
    message="the model's output is not finite; it may overflow in this --dtype, or its weights or adapter are damaged",
    status_code=500,
)

Owners = list[tuple[Sequence, Lease]]  # of a plan's spans
Amend = Callable[[Plan, Owners, int], Plan]  # the number is that of the first spans, which decode


@dataclass(frozen=True)
class Limits:
    num_slots: int
    chunk_tokens: int  # a step has at most this many prompt tokens, and one token for each other sequence
    conservativeness: float = 1.0  # scales the headroom
    # While prompts keep coming, a sequence that has only its first token sits out this many steps. A burst of
    # requests then starts to stream together, with one pause each instead of a stutter at every chunk.
    max_held_steps: int = 32
    share_prefixes: bool = True  # tell the runner which sequences read the same pages
    whole_prompts: bool = False  # never split a prompt; one that exceeds the budget is its step's only chunk


class Scheduler:
    def __init__(self, cache: Cache, limits: Limits, policy: str = "fcfs") -> None:
        self.cache = cache
        self.limits = limits
        self.sequences: dict[str, Sequence] = {}  # every unfinished one, by request id
        self.waiting = WaitingQueue(policy, cache)
        self.running: dict[Sequence, Lease] = {}  # in order of admission
        self._grammars = GrammarBudget()
        self._skipped: set[Sequence] = set()  # in the step that is being planned
        self._arrivals = count()
        self._call_share = max(min(limits.num_slots // 8, MAX_CALL_SHARE), 1)
        self._lacked_pages = False  # at the last attempt to admit
        self._free_slots = list(reversed(range(limits.num_slots)))
        self._in_flight: deque[Owners] = deque()
        self._jumps: dict[Sequence, Jump] = {}  # that the device has not been told of
        self._unsettled: Owners = []  # sequences that have stopped running, and whose leases are still held

    @property
    def has_work(self) -> bool:
        return bool(self.sequences)

    @property
    def num_guided(self) -> int:
        return len(self._grammars.guided)

    def add(
        self, request: Request, namespace: Hashable, guide: Guide | None = None, restart: Restart | None = None
    ) -> Sequence:
        seq = self.sequences[request.rid] = Sequence(request, namespace, guide, restart)
        seq.arrival, seq.round = next(self._arrivals), request.index // self._call_share
        if guide:
            self._grammars.guided[seq] = None
        self.waiting.add(seq)
        return seq

    def finish(self, seq: Sequence, finish: Finish) -> None:
        """The one way out, from any state. The slow part is left to `settle`, so that the reply need not wait."""
        seq.finish = finish
        del self.sequences[seq.request.rid]
        self._grammars.guided.pop(seq, None)
        if seq in self.running:
            self._release(seq)
        else:
            self.waiting.remove(seq)

    def settle(self) -> None:
        """Cache and give back what finished sequences held. Call it before looking at the cache."""
        for seq, lease in self._unsettled:
            self.cache.publish(lease, seq.tokens, seq.num_computed)
            self.cache.release(lease)
            if seq.finish is OVERFLOW:
                self.cache.forget(lease, seq.tokens)
            self._free_slots.append(lease.slot)
        self._unsettled.clear()

    def flush(self) -> None:
        self.settle()
        self.cache.flush()

    def plan(self, amend: Amend | None = None) -> Plan | None:
        """The next step, or None if nothing can be computed before a commit or a new request.

        `amend` may lengthen its spans. Whoever does that must also give `commit` the spans as they turned out.
        """
        self.settle()
        if self.waiting and (self._lacked_pages or not self._free_slots):
            self._preempt()
        self._skipped = self._grammars.choose_skipped(self.running)
        decoding, chunks, budget = self._continue_running()
        admissions = self._admit(chunks, budget) if budget and self.waiting else []
        if any(seq.num_planned < seq.num_prompt_tokens for seq in chunks):
            decoding = [seq for seq in decoding if not self._holds(seq)]
        elif not decoding and not chunks:
            return None

        owners = [(seq, self.running[seq]) for seq in (*decoding, *chunks)]
        spans = []
        for seq, lease in owners:
            start, length = seq.num_planned, chunks.get(seq, 1)
            seq.num_planned = end = start + length
            num_logits = min(max(end - seq.first_logit, 0), length) if seq in chunks else 1
            spans.append(Span(lease.slot, start, length, num_logits))
        self._in_flight.append(owners)
        sharing = owners[: len(decoding)] if self.limits.share_prefixes else []
        shared = self.cache.find_shared(enumerate(lease for _, lease in sharing))
        jumps, self._jumps = self._jumps, {}
        plan = Plan(admissions, self.cache.take_writes(), spans, shared, list(jumps.values()))
        return amend(plan, owners, len(decoding)) if amend else plan

    def commit(self, plan: Plan, result: Result) -> list[Sequence]:
        """Apply the oldest uncommitted plan. Returns the sequences that got a token or ended."""
        advanced, grammar_seconds = [], 0.0
        for (slot, start, length, _), (seq, lease) in zip(plan.spans, self._in_flight.popleft(), strict=True):
            if seq.lease is not lease:
                continue
            scores = result.prompt_logprobs.get(slot, ())
            if result.token_ids.get(slot) == NOT_FINITE or (scores and any(math.isnan(s.value) for s in scores)):
                self.finish(seq, OVERFLOW)
                advanced.append(seq)
                continue
            if seq.guide and grammar_seconds > DEADLINE_SECONDS:
                self.postpone(seq)
                continue
            seq.num_computed = end = start + length
            # Not after a jump: a node for each would make the path, which every step walks, as long as the output.
            if start < seq.num_prompt_tokens or (length > 1 and end < len(seq.tokens)):
                self.cache.publish(lease, seq.tokens, seq.num_computed)
                seq.prompt_logprobs += scores
            if slot in result.hidden_states:
                seq.add_hidden_states(result.hidden_states[slot])
            if self.cache.has_window:
                self.cache.slide(lease, seq.num_computed)
            if slot in result.token_ids and end == len(seq.tokens):
                advanced.append(seq)
                if slot in result.logprobs:
                    seq.logprobs.append(result.logprobs[slot])
                began = time.thread_time() if seq.guide else 0.0
                finish = seq.append(result.token_ids[slot])
                grammar_seconds += time.thread_time() - began if seq.guide else 0.0
                if finish:
                    self.finish(seq, finish)
                elif seq.restart and len(seq.tokens) > seq.restart[0]:
                    self._retract(seq)  # which leaves what it has computed in the old namespace
                    seq.namespace, seq.restart = seq.restart[1], None
                elif len(seq.tokens) > end + 1:
                    self._jumps[seq] = Jump(slot, end + 1, seq.tokens[end + 1 :])
        return advanced

    def postpone(self, seq: Sequence) -> None:
        """Retract a sequence whose grammar the step has no time left for."""
        assert seq.guide is not None
        seq.guide.seconds = DEADLINE_SECONDS
        self._retract(seq)

    def find_guided(self) -> dict[int, Sequence]:
        """By slot, the guided sequences that the latest plan samples for. Every earlier plan must be committed."""
        return {
            lease.slot: seq
            for seq, lease in self._in_flight[-1]
            if seq.guide is not None and seq.lease is lease and seq.num_planned == len(seq.tokens)
        }

    def retract_all(self) -> None:
        for seq in list(reversed(self.running)):
            self._retract(seq)

    def abandon(self) -> list[Sequence]:
        """Forget the uncommitted plans. Returns the running sequences, which the caller must finish."""
        self._in_flight.clear()
        self.cache.take_writes()
        return list(self.running)

    def _preempt(self) -> None:
        """Make room for another call's request, if one API call has more than its share of running sequences."""
        (head,) = self.waiting.peek(1)
        if head.round or self.waiting.is_closed:
            return
        for call, num_running in Counter(seq.call for seq in self.running).most_common(1):
            if num_running > self._call_share and call != head.call:
                victim = next(seq for seq in reversed(self.running) if seq.call == call)
                if self.waiting.rank(head)[0] <= self.waiting.rank(victim)[0]:  # by priority
                    victim.round = max(victim.round, 1)
                    self._retract(victim)

    def _continue_running(self) -> tuple[list[Sequence], dict[Sequence, int], int]:
        """Find pages for the running sequences' next spans, retracting the newest until they suffice.

        Returns those that need one position, the lengths of those that need more, and the budget left over.
        """
        cache = self.cache
        while True:
            decoding, behind = [], []
            for seq in self.running:
                if seq in self._skipped:
                    continue
                if seq.num_planned < seq.num_prompt_tokens or seq.num_planned < len(seq.tokens) - 1:
                    behind.append(seq)
                elif seq.num_planned < seq.end:
                    decoding.append(seq)
            budget = max(self.limits.chunk_tokens - len(decoding), (self.limits.chunk_tokens + 1) // 2)
            chunks: dict[Sequence, int] = {}
            for seq in behind:
                if budget and (length := self._cut_chunk(seq, seq.num_planned, budget, is_first=not chunks)):
                    chunks[seq], budget = length, max(budget - length, 0)

            ends = [(self.running[seq], seq.num_planned + chunks.get(seq, 1)) for seq in (*decoding, *chunks)]
            growing = [(lease, end) for lease, end in ends if end > lease.num_pages * cache.page_size]
            if (victim := self._choose_victim(growing)) is None:
                for lease, end in growing:
                    cache.grow(lease, end)
                return decoding, chunks, budget
            self._retract(victim)

    def _choose_victim(self, growing: list[tuple[Lease, int]]) -> Sequence | None:
        """The sequence to retract, unless the leases can all grow to their ends."""
        cache = self.cache
        num_needed = sum(cache.count_pages(end) - lease.num_pages for lease, end in growing)
        return next(reversed(self.running)) if any(num_needed > pool.num_available for pool in cache.pools) else None

    def _admit(self, chunks: dict[Sequence, int], budget: int) -> list[Admission]:
        """Start waiting sequences while slots, pages and the budget last, adding their first chunks to `chunks`."""
        if not self._free_slots:
            return []
        cache, admissions, self._lacked_pages = self.cache, [], False
        num_reserved = sum(self._count_headroom(seq) for seq in self.running)
        upcoming = {
            self._next_block(seq, self._count_offered(lease)): seq
            for seq, lease in self.running.items()
            if seq.num_computed < seq.num_prompt_tokens and seq not in self._skipped
        }
        for seq in self._offers():
            if seq in self._skipped:
                continue
            hit = self._match(seq)
            block = self._next_block(seq, hit.num_tokens)
            if block is not None and block in upcoming and self._awaits(seq, upcoming[block]):
                continue
            num_reserved += self._count_headroom(seq)
            length = self._cut_chunk(seq, hit.num_tokens, budget, is_first=not chunks)
            self._lacked_pages = bool(self.running) and not self._fits(seq, hit, num_reserved)
            if not length or self._lacked_pages:
                break

            lease = self._start(seq, hit)
            cache.grow(lease, hit.num_tokens + length)
            admissions.append(Admission(lease.slot, seq.request, seq.tokens[:]))
            chunks[seq], upcoming[block] = length, seq
            budget -= length
            if budget <= 0 or not self._free_slots:
                break
        return admissions

    def _offers(self) -> Iterator[Sequence]:
        return self.waiting.offers()

    def _match(self, seq: Sequence) -> Hit:
        return self.cache.match(seq.namespace, seq.tokens, seq.first_logit)

    def _start(self, seq: Sequence, hit: Hit) -> Lease:
        self.waiting.remove(seq)
        seq.lease = self.running[seq] = self.cache.acquire(self._free_slots.pop(), seq.namespace, hit, seq.end)
        seq.num_computed = seq.num_planned = hit.num_tokens
        if not seq.num_retractions:
            seq.num_cached_tokens, seq.admitted_at = hit.num_tokens, time.monotonic()
        return seq.lease

    def _cut_chunk(self, seq: Sequence, start: int, budget: int, *, is_first: bool) -> int:
        """The length of its next chunk, or 0. A step's first chunk exceeds the budget rather than be empty."""
        end = min(len(seq.tokens), start + budget)
        for first, last in [(0, len(seq.tokens))] if self.limits.whole_prompts else seq.request.unbroken:
            if first < end < last:
                return first - start if first > start else last - start if is_first else 0
        return end - start

    def _count_offered(self, lease: Lease) -> int:
        """How many of a running sequence's tokens another could take from the cache now."""
        return lease.node.end * self.cache.page_size

    def _awaits(self, seq: Sequence, leader: Sequence) -> bool:
        """Whether `seq` gains by waiting for a running sequence that is about to compute its next tokens."""
        return True

    def _next_block(self, seq: Sequence, num_cached: int) -> Hashable:
        """Equal for two sequences that would compute the same cacheable tokens next; None if there are none."""
        end = min(num_cached + max(MIN_AWAITED_TOKENS, self.cache.page_size), seq.first_logit)
        end -= end % self.cache.page_size
        if end <= num_cached or not self.cache.reuse:
            return None
        return seq.namespace, num_cached, hash(seq.tokens[:end].tobytes())

    def _count_headroom(self, seq: Sequence) -> int:
        num_tokens = min(seq.end + 1 - len(seq.tokens), HEADROOM_TOKENS)
        return self.cache.count_pages(int(num_tokens * self.limits.conservativeness))

    def _fits(self, seq: Sequence, hit: Hit, num_reserved: int) -> bool:
        return self._fits_in(self.cache, seq, hit, num_reserved)

    def _fits_in(self, cache: Cache, seq: Sequence, hit: Hit, num_reserved: int) -> bool:
        for pool, num_revived in zip(cache.pools, cache.count_revived(hit), strict=True):
            num_tokens = len(seq.tokens) - hit.num_tokens
            if pool.window:
                num_tokens = min(num_tokens, pool.window + 2 * self.limits.chunk_tokens)
            if num_revived + cache.count_pages(num_tokens) + num_reserved > pool.num_available:
                return False
        return True

    def _holds(self, seq: Sequence) -> bool:
        if seq.num_planned > seq.num_prompt_tokens or seq.num_held_steps >= self.limits.max_held_steps:
            return False
        seq.num_held_steps += 1
        return True

    def _retract(self, seq: Sequence) -> None:
        self._release(seq)
        self.settle()
        seq.num_retractions += 1
        self.waiting.add(seq)

    def _release(self, seq: Sequence) -> None:
        self._unsettled.append((seq, self.running.pop(seq)))
        self._jumps.pop(seq, None)
        seq.lease = None
