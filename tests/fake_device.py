"""The scheduler and its caches against a fake device, whose "KV" is a hash of everything a position depends on."""

import itertools
import random
from array import array
from collections import Counter, deque
from dataclasses import replace

from radixlm.kv_cache import CacheGroup, KVCache
from radixlm.kv_cache.host_connector import HostConnector
from radixlm.kv_cache.page_pool import HOLE
from radixlm.plan import DraftLimits, Result
from radixlm.scheduler import Scheduler, SchedulerLimits
from radixlm.scheduler.drafts import DraftEstimator, DraftPlanner
from radixlm.types import Finish, Logprob, Request, Stopping


def fingerprint(salt, tokens):
    return hash((len(salt), *tokens))


def next_token(salt, tokens):
    return fingerprint(salt, tokens) // 7 % 2


class FakeMatcher:
    """Forces a few tokens now and then, as a function of the tokens so far."""

    def __init__(self, prompt):
        self.tokens, self.seconds = list(prompt), 0.0

    def advance(self, token_id):
        self.tokens.append(token_id)
        forced = [1] * max(hash(tuple(self.tokens)) % 9 - 4, 0)
        self.tokens += forced
        return forced, None


class FakeEstimator(DraftEstimator):
    def estimate(self, seq, alloc, limit):
        return [] if seq.matcher else [1.0] * limit


class FakeDevice:
    """Fails if a position reads a page, or a recurrent state, that holds anything but its own sequence's past.

    Copies run as late as the plans allow, or sooner with the chance `eagerness`. A random number of drafts is right.
    """

    def __init__(self, scheduler, eagerness):
        self.cache, self.num_slots = scheduler.caches[0], scheduler.limits.num_slots
        self.rng, self.eagerness = random.Random(0), eagerness
        self.memory, self.host, self.tables, self.slots, self.states, self.dp_ranks = {}, {}, {}, {}, {}, {}
        self.queue, self.copied, self.counts, self.num_computed = deque(), 0, Counter(), 0

    def apply(self, plan):
        self.launch(plan)
        while self.queue and (self.copied < plan.copies.awaited or self.rng.random() < self.eagerness):
            self.counts["waits"] += self.copied < plan.copies.awaited
            self.copy()
        for slot, request, tokens, dp_rank in plan.admissions:
            self.slots[slot], self.dp_ranks[slot] = (request.cache_salt, list(tokens)), dp_rank
        for group, slot, first, pages in plan.page_writes:
            self.tables.update({(group, slot, first + i): page for i, page in enumerate(pages)})
        for slot, first, tokens in plan.jumps:
            self.slots[slot][1][first:] = tokens

    def run(self, plan):
        """As the last pipeline stage does, after later plans have been applied."""
        for num_tokens, members in plan.shared_prefixes:
            self.counts["shared"] += 1
            for group in (g for g, pool in enumerate(self.cache.paged_pools) if not pool.group.window):
                cells = {tuple(self.cell(group, plan.spans[i].slot, p) for p in range(num_tokens)) for i in members}
                assert len(cells) == 1
            assert all(
                (plan.drafts or plan.spans[i].length == 1) and plan.spans[i].start >= num_tokens for i in members
            )

        restores, saves = plan.state_moves or ({}, {})
        written = [self.snapshot(slot, state) for slot, some in saves.items() for _, state in some]
        assert len({*written} - {self.snapshot(*restore) for restore in restores.items()}) == len(written)
        assert {*restores, *saves} <= {span.slot for span in plan.spans}
        result = Result({}, {}, {}, {}, {}, {}, self.copied)
        drafted = {draft.span for draft in plan.drafts if draft.num_tokens}
        self.counts["mixed"] += bool(drafted) and any(span.length > 1 for span in plan.spans[max(drafted) + 1 :])
        for index, span in enumerate(plan.spans):
            self.compute(span, index in drafted, restores.get(span.slot), saves.get(span.slot, ()), result)
        return result

    def compute(self, span, has_drafts, restore, saves, result):
        slot, planned_start, length, num_logits = span
        salt, tokens = self.slots[slot]
        start = min(planned_start, len(tokens) - 1)
        if has_drafts:
            for _ in range(self.rng.randrange(length)):
                tokens.append(next_token(salt, tokens))
            result.accepted[slot] = tokens[start + 1 :]
            self.counts["accepted"] += len(result.accepted[slot])
        end = len(tokens) if has_drafts else start + length
        assert start < end <= len(tokens)
        self.num_computed += length

        def summarize(count):
            return fingerprint(salt, tokens[:count]) if count <= end else "a rejected draft"

        for group, pool in enumerate(self.cache.paged_pools):
            for position in range(start, start + length):
                self.memory[self.cell(group, slot, position)] = summarize(position + 1)
            for position in range(0 if pool.lookback is None else max(start - pool.lookback, 0), end):
                assert self.memory[self.cell(group, slot, position)] == summarize(position + 1)
        if self.cache.snapshot_pool:
            state = self.states.get(slot) if restore is None else self.memory[self.snapshot(slot, restore)]
            assert not start or state == summarize(start)
            self.states[slot] = summarize(end)
            for position, state in saves:
                assert 0 < position - planned_start <= length
                self.memory[self.snapshot(slot, state)] = summarize(position - planned_start + start)
        scored = [p for p in range(end - num_logits, end) if p + 1 < len(tokens) and not has_drafts]
        result.prompt_logprobs[slot] = [Logprob.of(tokens[p + 1], p, [], []) for p in scored]
        if end == len(tokens):
            assert num_logits
            tokens.append(next_token(salt, tokens))
            result.token_ids[slot] = tokens[-1]

    def cell(self, group, slot, position):
        index, within = divmod(position, self.cache.page_size)
        return self.dp_ranks[slot], group, self.tables[group, slot, index], within

    def snapshot(self, slot, state):
        assert 0 <= state - self.num_slots < self.cache.snapshot_pool.num_pages
        return self.dp_ranks[slot], len(self.cache.paged_pools), state - self.num_slots, 0

    def launch(self, plan):
        if plan.copies and plan.copies.copies:
            self.queue.append(plan.copies)

    def copy(self):
        self.copied, copies, _ = self.queue.popleft()
        for group, is_load, host_pages, device_pages, dp_rank in copies:
            self.counts["loads" if is_load else "stores"] += 1
            for host, device in zip(host_pages, device_pages, strict=True):
                for within in range(self.cache.page_size if group < len(self.cache.paged_pools) else 1):
                    if is_load:
                        self.memory[dp_rank, group, device, within] = self.host[dp_rank, group, host, within]
                    else:
                        self.host[dp_rank, group, host, within] = self.memory[dp_rank, group, device, within]


def audit_cache(cache, allocs, snapshots=()):
    """Every page is free, held by allocations or kept by the tree, and every count says so."""
    nodes, stack = [], list(cache.tree.root.children.values())
    while stack:
        nodes.append(stack.pop())
        stack += nodes[-1].children.values()
    locks = Counter(node for alloc in allocs for node in alloc.node.path())
    assert all(node.num_locks == locks[node] for node in nodes)
    assert set(cache.tree.idle) == set(nodes) - set(locks) and set(cache.tree.locked) == set(locks)
    for group, pool in enumerate(cache.pools):
        read = Counter(page for alloc in allocs for page in alloc.pages[group].tolist() if page != HOLE)
        read.update(snapshots if pool is cache.snapshot_pool else ())
        kept = [page for node in nodes for page in node.pages[group].tolist() if page != HOLE]
        free = pool._free[: pool.num_free].tolist()
        assert len(kept) == len(set(kept))
        assert sorted([*free, *(read.keys() | set(kept))]) == list(range(pool.num_pages))
        assert pool.num_evictable == len(set(kept) - read.keys())
        assert pool.num_readers.tolist() == [read[page] for page in range(pool.num_pages)]


class Rig:
    def __init__(
        self, groups, page_size=1, limits=SchedulerLimits(8, 64), policy="fcfs", *, overlap=True, reuse=True,  # noqa: B008
        num_snapshots=None, dp_size=1, host_ratio=None, eagerness=0, num_drafts=0, draft_costs=None, audits=True,
    ):  # fmt: skip
        """With `num_snapshots`, the model has recurrent layers. Audits after each step take most of the time."""
        groups = groups + ([] if num_snapshots is None else [CacheGroup(num_snapshots, is_recurrent=True)])
        caches = [KVCache(groups, page_size, reuse=reuse, dp_rank=rank) for rank in range(dp_size)]
        draft_limits = DraftLimits(num_drafts, 8, 32, 32, limits.chunk_tokens + limits.num_slots)
        drafts = DraftPlanner(FakeEstimator(), draft_limits, draft_costs) if num_drafts else None
        self.scheduler, self.host_tiers = Scheduler(caches, limits, policy, drafts), []
        if host_ratio:
            host = HostConnector(caches, [replace(g, num_pages=max(int(g.num_pages * host_ratio), 1)) for g in groups])
            self.scheduler.connectors, self.host_tiers = [host], host.tiers
        self.device, self.ids = FakeDevice(self.scheduler, eagerness), itertools.count()
        self.audits = audits
        self.overlap, self.in_flight, self.admitted, self.plans = overlap, None, [], []
        self.staged = deque([None] * (limits.num_stages - 1))

    def add(self, prompt, max_new_tokens=1, has_grammar=False, **fields):
        request = Request(str(next(self.ids)), array("i", prompt), stopping=Stopping(max_new_tokens), **fields)
        return self.scheduler.add(request, request.cache_salt, FakeMatcher(prompt) if has_grammar else None)

    def step(self):
        plan = self.scheduler.plan()
        if plan:
            self.device.apply(plan)
            self.plans.append(plan)
            self.admitted += [self.scheduler.sequences[admission.request.rid] for admission in plan.admissions]
            limits = self.scheduler.limits
            num_rows = sum(span.length for span in plan.spans)
            only_decodes = all(span.num_logits == span.length for span in plan.spans)
            assert (
                limits.whole_prompts
                or (plan.drafts and only_decodes)
                or num_rows <= limits.chunk_tokens + limits.num_slots
            )
        self.staged.appendleft(plan)
        leaving = self.staged.pop()
        launched = leaving and (leaving, self.device.run(leaving))
        if self.overlap:
            launched, self.in_flight = self.in_flight, launched
        if launched:
            self.scheduler.commit(*launched)
        if self.audits:
            self.audit()

    def audit(self):
        scheduler = self.scheduler
        scheduler.free_stopped()
        allocs = list(scheduler.running.values())
        snapshots = [each for step in scheduler._in_flight for some in step.snapshots.values() for each in some]
        for cache in scheduler.caches:
            pages = [snapshot.page for snapshot in snapshots if snapshot.alloc.cache is cache]
            audit_cache(cache, [alloc for alloc in allocs if alloc.cache is cache], pages)
        for tier in self.host_tiers:
            audit_cache(tier, [])
        assert all(seq.request.replica in (None, alloc.cache.dp_rank) for seq, alloc in scheduler.running.items())
        assert sorted(scheduler._free_slots + [alloc.slot for alloc in allocs]) == [*range(scheduler.limits.num_slots)]

    def fail(self):
        """A step raises once its copies are launched, having written garbage to its snapshots."""
        if plan := self.scheduler.plan():
            self.device.launch(plan)
            while plan.copies and self.device.copied < plan.copies.awaited:
                self.device.copy()
        for step in self.scheduler._in_flight:
            for alloc, _, page in itertools.chain(*step.snapshots.values()):
                self.device.memory[alloc.cache.dp_rank, len(alloc.cache.paged_pools), page, 0] = None
        self.in_flight, self.staged = None, deque([None] * len(self.staged))
        for seq in self.scheduler.abandon():
            self.scheduler.finish(seq, Finish("abort"))

    def drain(self):
        for _ in range(5000):
            if not (self.scheduler.sequences or self.in_flight or any(self.staged)):
                return
            self.step()
        raise AssertionError("the scheduler does not finish")

    def count_hits(self, prompts):
        hits = []
        for prompt in prompts:
            seq = self.add(prompt)
            self.drain()
            hits.append(seq.num_cached_tokens)
        return hits

    def list_dp_ranks(self):
        return [admission.dp_rank for plan in self.plans for admission in plan.admissions]
