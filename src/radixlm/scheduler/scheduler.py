"""Continuous batching: `plan()` hands out spans, and `commit()` takes their results in the same order.

There are no prefill and decode modes, only sequences whose computed positions catch up with their known tokens. The
next plan may be made before the previous one is committed.

A sequence that ends or is retracted frees its pages before the next plan, even with a span in flight. That is safe
because the device runs steps in order, so the next owner of a page or slot comes after that span; and because only
committed pages enter the prefix cache, so nobody reads what the span writes. Its result is dropped at commit.

Tokens that a grammar forces are appended at commit. The span in flight then no longer ends at the last known token, so
what it samples is dropped too, and the next plan overwrites that on the device.

With several pipeline stages, a plan is applied to the device's tables while earlier steps have stages left to run. So
the decoding sequences are divided among the steps, and each waits for its span's commit. The chunks of a prompt follow
each other without waiting. If a sequence stops with a span in the pipeline, nothing is planned until that has left, so
its slot and pages get no new owner before then.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from typing import TYPE_CHECKING, Any

from radixlm.kv_cache import Allocation, CacheHit, KVCache
from radixlm.kv_cache.connector import KVConnector
from radixlm.kv_cache.radix_cache import find_shared_prefixes
from radixlm.plan import NOT_FINITE, Admission, Draft, Jump, Plan, Result, Span
from radixlm.scheduler.admission import AdmissionControl
from radixlm.scheduler.chunking import ChunkPlanner, Chunks
from radixlm.scheduler.drafts import DraftOutcome, DraftPlanner
from radixlm.scheduler.grammar_budget import DEADLINE_SECONDS, GrammarBudget
from radixlm.scheduler.limits import SchedulerLimits
from radixlm.scheduler.preemption import choose_for_pages, list_for_call, list_for_priority
from radixlm.scheduler.sequence import Batched, Restart, Sequence
from radixlm.scheduler.snapshots import MAX_PEEKS, Snapshot, SnapshotPlanner
from radixlm.scheduler.waiting_queue import MAX_PASSING, WaitingQueue
from radixlm.types import Finish, Logprob, Request

if TYPE_CHECKING:
    from radixlm.grammar.matcher import GrammarMatcher
    from radixlm.text.reasoning_tracker import ReasoningTracker

MIN_AWAITED_TOKENS = 16  # a shorter common prefix is cheaper to compute twice than to wait for
MAX_CALL_SHARE = 8  # so many of an API call's requests are treated like separate ones; the rest give way to others
MAX_LOADING = 16  # requests whose prefixes a connector loads at once
OVERFLOW = Finish(
    "abort",
    message="the model's output is not finite; it may overflow in this --dtype, or its weights or adapter are damaged",
    status_code=500,
)


@dataclass
class PlannedStep:
    batch: Batched
    num_decoding: int = 0  # the first spans
    num_drafts: dict[Sequence, int] = field(default_factory=dict)  # 0 once a jump has made them useless
    snapshots: dict[int, list[Snapshot]] = field(default_factory=dict)  # by slot


class Scheduler:
    def __init__(
        self, caches: list[KVCache], limits: SchedulerLimits, policy: str = "fcfs", drafts: DraftPlanner | None = None
    ) -> None:
        """There is one cache, or under data-parallel attention one for each group of ranks."""
        self.caches, self.limits, self.drafts = caches, limits, drafts
        self.connectors: list[KVConnector] = []
        self.is_stalled = False  # the last `plan` found nothing to do until a connector has fetched a prefix
        self.sequences: dict[str, Sequence] = {}  # every unfinished one, by request id
        self.running: dict[Sequence, Allocation] = {}  # in order of admission
        self.waiting = WaitingQueue(policy, caches, self.running, limits.num_lora_slots, self._look_up)
        self._page_size, self._reuse = caches[0].page_size, caches[0].reuse
        self._admission = AdmissionControl(caches, self._look_up)
        self._snapshots = SnapshotPlanner(limits, self._page_size) if self._reuse and caches[0].snapshot_pool else None
        self._chunker, self._grammars = ChunkPlanner(limits), GrammarBudget()
        self._arrivals = count()
        self._call_share = max(min(limits.num_slots // 8, MAX_CALL_SHARE), 1)
        # The snapshots that are loaded for later requests must not evict the first one's.
        self._max_loading = min(MAX_LOADING, caches[0].pools[-1].num_pages // 2 + 1 if self._snapshots else MAX_LOADING)
        self._too_large: Sequence | None = None  # the one that lacked pages at the last attempt to admit
        self._free_slots = list(reversed(range(limits.num_slots)))
        self._in_flight: deque[PlannedStep] = deque()
        self._jumps: dict[Sequence, Jump] = {}  # that the device has not been told of
        self._stopped: Batched = []  # sequences that no longer run, and whose pages are still held
        self._copied = 0  # the latest ticket whose copies are known to have ended

    @property
    def has_copies(self) -> bool:
        return any(connector.has_copies for connector in self.connectors)

    @property
    def num_constrained(self) -> int:
        """The unfinished sequences that have a grammar."""
        return len(self._grammars.constrained)

    def add(
        self,
        request: Request,
        namespace: Hashable,
        matcher: GrammarMatcher | None = None,
        restart: Restart | None = None,
        prompt_logprobs: Collection[Logprob] = (),
        reasoning: ReasoningTracker | None = None,
    ) -> Sequence:
        """`prompt_logprobs` are those that another server has computed."""
        seq = self.sequences[request.rid] = Sequence(request, namespace, matcher, restart, reasoning)
        seq.arrival, seq.round = next(self._arrivals), request.index // self._call_share
        seq.prompt_logprobs += prompt_logprobs
        if not self.limits.caches_outputs:
            seq.max_cached = seq.num_prompt_tokens
        if matcher:
            self._grammars.constrained[seq] = None
        self.waiting.add(seq)
        if self._snapshots:
            for leader in self.running:
                if leader.num_planned < leader.num_prompt_tokens:
                    self._snapshots.expect(seq, leader)
        return seq

    def finish(self, seq: Sequence, finish: Finish) -> None:
        """End a waiting or running sequence. `free_stopped` frees its pages later, so that the reply need not wait."""
        seq.finish = finish
        del self.sequences[seq.request.rid]
        self._grammars.constrained.pop(seq, None)
        if seq in self.running:
            self._stop(seq)
        else:
            self.waiting.remove(seq)

    def plan(self, *, copies_only: bool = False) -> Plan | None:
        """The next step, or None if nothing can be done before a commit or a new request."""
        self.free_stopped()
        self.is_stalled = False
        if self.list_stopped_in_pipeline():
            return None
        decoding, chunks, admissions = ([], {}, []) if copies_only else self._choose_batch()
        if not (decoding or chunks or self.has_copies):
            return None

        self.is_stalled = False
        step = PlannedStep([(seq, self.running[seq]) for seq in (*decoding, *chunks)], len(decoding))
        self._in_flight.append(step)
        spans = []
        for seq, alloc in step.batch:
            start, length = seq.num_planned, chunks.get(seq, 1)
            seq.num_planned = end = start + length
            num_logits = min(max(end - seq.first_logit, 0), length) if seq in chunks else 1
            spans.append(Span(alloc.slot, start, length, num_logits))
        drafts = self._add_drafts(self.drafts, step, spans) if self.drafts and spans else []
        state_moves = copies = None
        if self._snapshots:
            state_moves, step.snapshots = self._snapshots.plan(spans, step.batch)

        writes = [cache.take_writes() for cache in self.caches]
        for connector in self.connectors:
            copies = connector.take_copies(writes) or copies
        num_tables = len(self.caches[0].paged_pools)
        page_writes = [write for write in chain.from_iterable(writes) if write.group < num_tables]
        sharing = step.batch[: step.num_decoding] if self.limits.share_prefixes else []
        shared = find_shared_prefixes(alloc for _, alloc in sharing)
        jumps, self._jumps = ([], self._jumps) if not spans else (list(self._jumps.values()), {})
        return Plan(admissions, page_writes, spans, shared, jumps, state_moves, drafts, copies)

    def commit(self, plan: Plan, result: Result) -> list[Sequence]:
        """Apply the oldest uncommitted plan. Returns the sequences that got a token or ended."""
        step, self._copied = self._in_flight.popleft(), result.copied
        for seq, alloc in step.batch if result.routed_experts else ():  # first, since a draft may end the sequence
            if seq.alloc is alloc and alloc.slot in result.routed_experts:
                seq.add_routed_experts(*result.routed_experts[alloc.slot])
        advanced = self._accept_drafts(self.drafts, step, result) if self.drafts and step.batch else []
        grammar_seconds, has_window = 0.0, self.caches[0].has_window
        for (slot, planned_start, length, _), (seq, alloc) in zip(plan.spans, step.batch, strict=True):
            if seq.alloc is not alloc:
                continue
            scores = result.prompt_logprobs.get(slot, ())
            if result.token_ids.get(slot) == NOT_FINITE or (scores and any(math.isnan(s.value) for s in scores)):
                self.finish(seq, OVERFLOW)
                advanced.append(seq)
                continue
            if seq.matcher and grammar_seconds > DEADLINE_SECONDS:
                self.postpone(seq)
                continue

            start, accepted = seq.num_computed, result.accepted.get(slot)
            seq.num_computed = end = start + (length if accepted is None else 1 + len(accepted))
            has_snapshots = slot in step.snapshots and start == planned_start
            if has_snapshots and self._snapshots:
                self._snapshots.commit(seq, step.snapshots.pop(slot))
            # Not after a jump: a node for each would make the path, which every step walks, as long as the output.
            is_chunk = start < seq.num_prompt_tokens or (length > 1 and end < len(seq.tokens) and accepted is None)
            if is_chunk:
                self._insert(seq, alloc)
                seq.prompt_logprobs += scores
            if has_window or has_snapshots or (is_chunk and self._snapshots):
                alloc.cache.free_unneeded(alloc, end)
            if slot in result.hidden_states:
                seq.add_hidden_states(result.hidden_states[slot])
            if slot not in result.token_ids or end != len(seq.tokens):
                continue

            advanced.append(seq)
            if slot in result.logprobs:
                seq.logprobs.append(result.logprobs[slot])
            began = time.thread_time() if seq.matcher else 0.0
            finish = seq.append(result.token_ids[slot])
            grammar_seconds += time.thread_time() - began if seq.matcher else 0.0
            if finish:
                self.finish(seq, finish)
            elif seq.restart and len(seq.tokens) > seq.restart[0]:
                self._retract(seq)  # which leaves what it has computed in the old namespace
                seq.namespace, seq.restart = seq.restart[1], None
            elif len(seq.tokens) > end + 1:
                self._jumps[seq] = Jump(slot, end + 1, seq.tokens[end + 1 :])
                self._void_drafts(seq, alloc)
        self._discard_snapshots(step)
        return advanced

    def find_constrained(self) -> dict[int, Sequence | None]:
        """By slot, the sequences whose tokens need masks in the oldest plan that has not been committed.

        They have a grammar, or reasoning that may have to be closed within their span. None stands for one whose
        drafts a jump has made useless.
        """
        step = self._in_flight[0]
        found: dict[int, Sequence | None] = {}
        for seq, alloc in step.batch:
            is_masked = seq.matcher or (seq.reasoning and seq.reasoning.num_free <= step.num_drafts.get(seq, 0))
            if is_masked and seq.alloc is alloc:
                if seq.num_planned - step.num_drafts.get(seq, 0) == len(seq.tokens):
                    found[alloc.slot] = seq
                elif seq in step.num_drafts:
                    found[alloc.slot] = None
        return found

    def list_stopped_in_pipeline(self) -> list[Sequence]:
        """The sequences that have ended or been retracted, while a pipeline stage may still compute their spans."""
        if self.limits.num_stages == 1:
            return []
        return [seq for step in self._in_flight for seq, alloc in step.batch if seq.alloc is not alloc]

    def postpone(self, seq: Sequence) -> None:
        """Retract a sequence whose grammar the step has no time left for."""
        assert seq.matcher is not None
        seq.matcher.seconds = DEADLINE_SECONDS
        self._retract(seq)

    def retract_all(self) -> None:
        for seq in list(reversed(self.running)):
            self._retract(seq)

    def change_namespaces(self, change: Callable[[Any], Hashable]) -> None:
        """For when the weights change. No sequence may be running."""
        for seq in self.sequences.values():
            seq.namespace = change(seq.namespace)
            seq.restart = seq.restart and (seq.restart[0], change(seq.restart[1]))

    def free_stopped(self) -> None:
        """Cache and free the pages of the sequences that have stopped running. Call it before looking at a cache."""
        for seq, alloc in self._stopped:
            if seq.finish is not OVERFLOW:
                self._insert(seq, alloc)
            if self.drafts:
                self.drafts.estimator.release(seq, alloc)
            alloc.cache.free(alloc)
            if seq.finish is OVERFLOW:
                alloc.cache.evict_prefix(alloc.namespace, seq.tokens)
                for connector in self.connectors:
                    connector.evict_prefix(seq.request, alloc.namespace, seq.tokens)
            self._free_slots.append(alloc.slot)
        self._stopped.clear()

    def flush(self) -> None:
        """Empty the prefix cache."""
        self.free_stopped()
        for cache in self.caches:
            cache.flush()
        for connector in self.connectors:
            connector.flush()
        if self.drafts:
            self.drafts.estimator.reset()

    def abandon(self) -> list[Sequence]:
        """Forget the uncommitted plans. Returns the running sequences, which the caller must finish."""
        while self._in_flight:
            self._discard_snapshots(self._in_flight.pop())
        for cache in self.caches:
            cache.take_writes()
        if self._snapshots:
            self._snapshots.abandon()
        if self.drafts:
            self.drafts.estimator.reset()
        return list(self.running)

    def _choose_batch(self) -> tuple[list[Sequence], Chunks, list[Admission]]:
        """The sequences that compute one position, the chunk lengths of the others, and those that start."""
        if self.waiting and not self.waiting.is_closed:
            self._preempt()
            if self.list_stopped_in_pipeline():
                return [], {}, []
        self._too_large, num_prompts = None, 1
        if len(self.caches) > 1:
            num_prompts = len(self.waiting) * bool(self._free_slots)
            num_prompts += sum(seq.num_planned < seq.num_prompt_tokens for seq in self.running)
        self._chunker = ChunkPlanner(self.limits, min(max(num_prompts, 1), len(self.caches)))
        skipped = self._grammars.choose_skipped(self.running)
        decoding, chunks, budget = self._continue_running(skipped)
        admissions = self._admit_waiting(chunks, budget, skipped) if self.waiting and self._free_slots else []
        share = -(-len(self.running) // self.limits.num_stages)
        return self._chunker.hold_back(decoding, chunks)[:share], chunks, admissions

    def _preempt(self) -> None:
        """Make room for the request that lacks pages or a slot, if it has a better claim than a running one."""
        head = self._too_large if self._free_slots else self.waiting.peek(1)[0]
        if head is None or head.finish:
            return
        threshold = self.limits.preemption_threshold
        lower = [] if threshold is None else list_for_priority(head, self.running, threshold)
        surplus = [] if head.round else list_for_call(head, self.running, self._call_share)
        if (lower or surplus) and (victim := self._choose_victim(head, lower + surplus)):
            victim.round = victim.round if victim in lower else max(victim.round, 1)
            self._retract(victim)

    def _choose_victim(self, head: Sequence, candidates: list[Sequence]) -> Sequence | None:
        """The first in the cache that `head` would use. None unless it waits only for room, and they hold enough."""
        control = self._admission
        control.begin(self.running, self.limits)
        if self._free_slots and (hit := control.match(head)) and control.fits(head, hit):
            return None
        control.begin(self.running, self.limits, leaving=set(candidates))
        if (hit := control.match(head)) is None or not control.fits(head, hit):
            return None
        if self._fetch(head, hit.cache) or self._awaits_prefix(head, hit, self._find_upcoming(())):
            return None
        victim = next((seq for seq in candidates if self.running[seq].cache is hit.cache), candidates[0])
        adapters = {seq.request.adapter for seq in self.running if seq is not victim}
        return victim if self.waiting.has_lora_slot(head.request.adapter, adapters) else None

    def _continue_running(self, skipped: set[Sequence]) -> tuple[list[Sequence], Chunks, int]:
        """Find pages for the running sequences' next spans. Also returns the budget that is left."""
        is_pipelined = self.limits.num_stages > 1
        while True:
            decoding, behind = [], []
            for seq in self.running:
                if seq in skipped:
                    continue
                if seq.num_planned < seq.num_prompt_tokens or seq.num_planned < len(seq.tokens) - 1:
                    behind.append(seq)
                elif seq.num_planned < seq.end and not (is_pipelined and seq.num_computed < seq.num_planned):
                    decoding.append(seq)
            chunks, budget = self._chunker.divide(behind, len(decoding))

            ends = [(self.running[seq], seq.num_planned + chunks.get(seq, 1)) for seq in (*decoding, *chunks)]
            growing = [(alloc, end) for alloc, end in ends if end > alloc.num_pages * self._page_size]
            if (victim := choose_for_pages(self.caches, self.running, growing)) is None:
                for alloc, end in growing:
                    alloc.cache.grow(alloc, end)
                return decoding, chunks, budget
            if is_pipelined and self._in_flight:  # their commits may free pages, and the victim may be among them
                return [], {}, 0
            self._retract(victim)

    def _admit_waiting(self, chunks: Chunks, budget: int, skipped: set[Sequence]) -> list[Admission]:
        """Start waiting sequences in the queue's order, and let short ones pass a prompt that holds up the queue."""
        self._fetch_ahead()
        admissions = []
        if budget:
            num_planned = sum(chunks.values())
            admissions += self._admit(self.waiting.offer_all(), chunks, budget, skipped)
            budget -= sum(chunks.values()) - num_planned
        if budget > 0 and (large := self._too_large):
            admissions += self._admit(self.waiting.offer_passing(large, large.num_uncached), chunks, budget, skipped)
        if budget > 0 or not self._free_slots or (long := self._chunker.find_long(chunks)) is None:
            return admissions

        # The budget is used up, so a long prompt's chunk shrinks for those that pass it.
        num_planned = sum(chunks.values())
        if (spare := self._chunker.count_spare(long, chunks)) > 0:
            admissions += self._admit(
                self.waiting.offer_passing(long, long.num_unplanned), chunks, spare, skipped, long
            )
        num_left = chunks[long] - (sum(chunks.values()) - num_planned)
        chunks[long] = self._chunker.cut(long, long.num_planned, num_left, must_advance=True)
        return admissions

    def _admit(
        self,
        offers: Iterator[Sequence],
        chunks: Chunks,
        budget: int,
        skipped: set[Sequence],
        passed: Sequence | None = None,
    ) -> list[Admission]:
        """Start sequences while slots, pages and the budget last, adding their first chunks to `chunks`."""
        if (first := next(offers, None)) is None:
            return []
        control, admissions = self._admission, []
        control.begin(self.running, self.limits)
        is_busy, num_loading = bool(self.running), 0
        upcoming = self._find_upcoming(skipped)
        for seq in chain([first], offers):
            if not control.open_ranks or num_loading == self._max_loading:
                break
            if seq in skipped or (hit := control.match(seq)) is None:
                continue
            if self._fetch(seq, hit.cache) and control.fits(seq, hit):  # others may pass it, but not take its room
                control.reserve(seq, hit.cache, 0)
                continue
            if self._look_up(seq, hit.cache) > hit.num_tokens and control.fits(seq, hit):
                for connector in self.connectors:
                    connector.load(hit.cache, seq.namespace, seq.tokens, seq.max_hit)
                hit = seq.match(hit.cache)
            # While others run, it keeps its place in the queue until its pages have arrived, so that no step waits.
            if num_loading or (is_busy and any(c.find_ticket(hit) > self._copied for c in self.connectors)):
                control.reserve(seq, hit.cache, 0)
                num_loading += 1
                continue
            if self._awaits_prefix(seq, hit, upcoming):
                continue
            if not control.fits(seq, hit):
                self._too_large = self._too_large or seq
                break
            if not (length := self._chunker.cut(seq, hit.num_tokens, budget, must_advance=not chunks)):
                break

            self.waiting.remove(seq, passed)
            admissions.append(self._start(seq, hit, length))
            chunks[seq], upcoming[self._next_block(seq, hit.num_tokens)] = length, seq
            budget -= length
            if budget <= 0 or not self._free_slots:
                break
        return admissions

    def _find_upcoming(self, skipped: Collection[Sequence]) -> dict[Hashable, Sequence]:
        """The running prompts, by the block that each computes next."""
        snapshots = self._snapshots
        return {
            self._next_block(seq, snapshots.count_cached(seq) if snapshots else alloc.node.end * self._page_size): seq
            for seq, alloc in self.running.items()
            if seq.num_computed < seq.num_prompt_tokens and seq not in skipped
        }

    def _awaits_prefix(self, seq: Sequence, hit: CacheHit, upcoming: dict[Hashable, Sequence]) -> bool:
        """A prefix is computed once: a sequence waits if a running one is about to compute its next tokens."""
        if (block := self._next_block(seq, hit.num_tokens)) is None or block not in upcoming:
            return False
        return not self._snapshots or self._snapshots.expect(seq, upcoming[block])

    def _fetch(self, seq: Sequence, cache: KVCache) -> bool:
        """Whether it waits for a slow tier."""
        waits = any(c.fetch(cache, seq.request, seq.namespace, seq.tokens, seq.max_hit) for c in self.connectors)
        self.is_stalled |= waits
        return waits

    def _fetch_ahead(self) -> None:
        """Fetch for the next few requests, as far as they fit. One whose prefix is found may pass a long prompt."""
        room = self.caches[0].count_available() * self._page_size
        for seq in self.waiting.peek(MAX_PASSING) if self.connectors else ():
            if (room := room - len(seq.tokens)) >= 0:
                self._fetch(seq, self.caches[(seq.request.replica or 0) % len(self.caches)])

    def _look_up(self, seq: Sequence, cache: KVCache) -> int:
        return max((c.look_up(cache, seq.namespace, seq.tokens, seq.max_hit) for c in self.connectors), default=0)

    def _start(self, seq: Sequence, hit: CacheHit, length: int) -> Admission:
        alloc = seq.alloc = self.running[seq] = hit.cache.allocate(self._free_slots.pop(), seq.namespace, hit, seq.end)
        seq.num_computed = seq.num_planned = hit.num_tokens
        seq.num_uncached = seq.num_unplanned
        if not seq.num_retractions:
            seq.num_cached_tokens, seq.admitted_at = hit.num_tokens, time.monotonic()
        if self._snapshots:
            self._snapshots.admit(seq, alloc, self.waiting.peek(MAX_PEEKS))
        if self.drafts:
            seq.num_accepted = seq.num_accepted or 0
            self.drafts.estimator.admit(seq, alloc)
        hit.cache.grow(alloc, hit.num_tokens + length)
        self._admission.admit(seq, alloc)
        return Admission(alloc.slot, seq.request, seq.tokens[:], hit.cache.dp_rank)

    def _next_block(self, seq: Sequence, num_cached: int) -> Hashable:
        """Equal for two sequences that would compute the same cacheable tokens next; None if there are none."""
        end = min(num_cached + max(MIN_AWAITED_TOKENS, self._page_size), seq.max_hit)
        end -= end % self._page_size
        if end <= num_cached or not self._reuse:
            return None
        return seq.namespace, num_cached, hash(seq.tokens[:end].tobytes())

    def _add_drafts(self, planner: DraftPlanner, step: PlannedStep, spans: list[Span]) -> list[Draft]:
        drafts = []
        for draft in planner.plan(step.batch, spans, step.num_decoding, len(self.running)):
            drafts.append(draft)
            if num_drafts := draft.num_tokens:
                seq, alloc = step.batch[draft.span]
                step.num_drafts[seq] = num_drafts
                seq.num_planned += num_drafts
                alloc.cache.grow(alloc, seq.num_planned)
                spans[draft.span] = spans[draft.span]._replace(length=1 + num_drafts, num_logits=1 + num_drafts)
        return drafts

    def _accept_drafts(self, planner: DraftPlanner, step: PlannedStep, result: Result) -> list[Sequence]:
        """Append the accepted drafts. Returns the sequences that end on one of them."""
        ended, outcomes, total = [], [], 0
        for seq, alloc in step.batch if step.num_drafts else ():
            if seq.alloc is alloc and (num_drafts := step.num_drafts.get(seq)):
                accepted = result.accepted[alloc.slot]
                outcomes.append(DraftOutcome(alloc, num_drafts, len(accepted)))
                self._rewind(seq, alloc, num_drafts - len(accepted))
                num_gained, finish = seq.accept(accepted, result.accepted_logprobs.get(alloc.slot, ()))
                total += num_gained
                if finish:
                    self.finish(seq, finish)
                    ended.append(seq)
        if step.num_drafts:
            planner.estimator.learn(outcomes, step.num_decoding)
        planner.stats.add(step.num_decoding, total)
        return ended

    def _void_drafts(self, seq: Sequence, alloc: Allocation) -> None:
        """After a jump, the span in flight will accept no draft, and the next plan has to know."""
        if self._in_flight and (num_drafts := self._in_flight[0].num_drafts.get(seq)):
            self._rewind(seq, alloc, num_drafts)
            self._in_flight[0].num_drafts[seq] = 0

    def _rewind(self, seq: Sequence, alloc: Allocation, num_tokens: int) -> None:
        assert self.drafts is not None
        seq.num_planned -= num_tokens
        self.drafts.estimator.rewind(alloc, num_tokens)

    def _discard_snapshots(self, step: PlannedStep) -> None:
        if self._snapshots:
            self._snapshots.discard(chain.from_iterable(step.snapshots.values()))

    def _insert(self, seq: Sequence, alloc: Allocation) -> None:
        num_tokens = min(seq.num_computed, seq.max_cached)
        alloc.cache.insert(alloc, seq.tokens, num_tokens)
        for connector in self.connectors:
            connector.store(seq.request, alloc, seq.tokens, num_tokens)

    def _retract(self, seq: Sequence) -> None:
        self._stop(seq)
        self.free_stopped()
        seq.num_retractions, seq.retracted_at = seq.num_retractions + 1, len(seq.tokens)
        self.waiting.add(seq)

    def _stop(self, seq: Sequence) -> None:
        self._stopped.append((seq, self.running.pop(seq)))
        self._jumps.pop(seq, None)
        seq.alloc = None
        if self._snapshots:
            self._snapshots.release(seq)
