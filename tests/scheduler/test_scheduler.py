"""The scheduler and cache against a fake device, whose "KV" is a hash of everything a position depends on.

Two-token vocabularies and tiny pools make shared prefixes, evictions and retractions the common case.
"""

import itertools
import random
from array import array
from collections import Counter

import pytest

from radixlm.kv_cache import Cache, PagePool, SnapshotCache
from radixlm.kv_cache.page_pool import HOLE
from radixlm.model_runner.sizing import count_window_tokens
from radixlm.plan import Result
from radixlm.scheduler import Limits, RecurrentScheduler, Scheduler
from radixlm.scheduler.waiting_queue import PATIENCE
from radixlm.types import Finish, Logprob, LogprobQuery, Request, Stopping


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr("radixlm.scheduler.grammar_budget.MAX_SHARE", float("inf"))


def fingerprint(salt, tokens):
    return hash((len(salt), *tokens))


def next_token(salt, tokens):
    return fingerprint(salt, tokens) // 7 % 2


class FakeGuide:
    """Forces a few tokens now and then, as a function of the tokens so far."""

    def __init__(self, prompt):
        self.tokens, self.seconds = list(prompt), 0.0

    def advance(self, token_id):
        self.tokens.append(token_id)
        forced = [1] * max(hash(tuple(self.tokens)) % 9 - 4, 0)
        self.tokens += forced
        return forced, None


class FakeDevice:
    """Fails if a position reads a page, or a recurrent state, that holds anything but its own sequence's past."""

    def __init__(self, cache):
        self.cache = cache
        self.memory, self.tables, self.slots, self.states = {}, {}, {}, {}
        self.num_computed = self.num_shared = 0

    def cell(self, group, slot, position):
        index, within = divmod(position, self.cache.page_size)
        return group, self.tables[group, slot, index], within

    def recur(self, plan):
        restores, saves = plan.state_moves or ({}, {})
        written = [state for some in saves.values() for _, state in some]
        assert len({*written} - {*restores.values()}) == len(written) and {*written} <= {*self.cache.states}
        assert {*restores, *saves} <= {span.slot for span in plan.spans}
        for slot, start, length, _ in plan.spans:
            salt, tokens = self.slots[slot]
            assert not start or self.states[restores.get(slot, slot)] == fingerprint(salt, tokens[:start])
            for end, state in [*saves.get(slot, ()), (start + length, slot)]:
                assert start < end <= start + length
                self.states[state] = fingerprint(salt, tokens[:end])

    def run(self, plan):
        for slot, request, tokens in plan.admissions:
            self.slots[slot] = request.cache_salt, list(tokens)
        for group, slot, first, pages in plan.page_writes:
            self.tables.update({(group, slot, first + i): page for i, page in enumerate(pages)})
        for slot, first, tokens in plan.jumps:
            self.slots[slot][1][first:] = tokens
        for num_tokens, members in plan.shared_prefixes:
            self.num_shared += 1
            for group in (g for g, pool in enumerate(self.cache.pools) if not pool.window):
                cells = {tuple(self.cell(group, plan.spans[i].slot, p) for p in range(num_tokens)) for i in members}
                assert len(cells) == 1
            assert all(plan.spans[i].length == 1 and plan.spans[i].start >= num_tokens for i in members)

        if isinstance(self.cache, SnapshotCache):
            self.recur(plan)
        result = Result({}, {}, {})
        for slot, start, length, num_logits in plan.spans:
            salt, tokens = self.slots[slot]
            end = start + length
            assert length > 0 and end <= len(tokens)
            self.num_computed += length
            for group, pool in enumerate(self.cache.pools):
                for position in range(start, end):
                    self.memory[self.cell(group, slot, position)] = fingerprint(salt, tokens[: position + 1])
                for position in range(max(start - pool.window + 1, 0) if pool.window else 0, end):
                    assert self.memory[self.cell(group, slot, position)] == fingerprint(salt, tokens[: position + 1])
            scored = [p for p in range(end - num_logits, end) if p + 1 < len(tokens)]
            result.prompt_logprobs[slot] = [Logprob.of(tokens[p + 1], p, [], []) for p in scored]
            if end == len(tokens):
                assert num_logits
                tokens.append(next_token(salt, tokens))
                result.token_ids[slot] = tokens[-1]
        return result


def audit(scheduler):
    """Every page is free, read by leases or kept by the tree, and every count says so."""
    scheduler.settle()
    cache, leases = scheduler.cache, list(scheduler.running.values())
    nodes, stack = [], list(cache.tree.root.children.values())
    while stack:
        nodes.append(stack.pop())
        stack += nodes[-1].children.values()
    locks = Counter(node for lease in leases for node in lease.node.path())
    assert all(node.num_locks == locks[node] for node in nodes)
    assert set(cache.tree.idle) == set(nodes) - set(locks) and set(cache.tree.locked) == set(locks)
    for group, pool in enumerate(cache.pools):
        read = Counter(int(page) for lease in leases for page in lease.pages[group] if page != HOLE)
        kept = [int(page) for node in nodes for page in node.pages[group] if page != HOLE]
        free = pool._free[: pool.num_free].tolist()
        assert len(kept) == len(set(kept))
        assert sorted([*free, *(read.keys() | set(kept))]) == list(range(pool.num_pages))
        assert pool.num_evictable == len(set(kept) - read.keys())
        assert pool.num_readers.tolist() == [read[page] for page in range(pool.num_pages)]
    assert sorted([*scheduler._free_slots, *(lease.slot for lease in leases)]) == list(
        range(scheduler.limits.num_slots)
    )
    if isinstance(cache, SnapshotCache):
        assert {*cache.kept} <= {*nodes} and {*cache.latest} <= {*leases} == {*scheduler._tracks}
        latest = [snapshot.state for snapshot in cache.latest.values() if snapshot]
        in_flight = [save.snapshot.state for saves in scheduler._saves for save in saves]
        assert sorted([*cache.free, *cache.kept.values(), *latest, *in_flight]) == [*cache.states]


class Rig:
    def __init__(
        self, pools, page_size=1, limits=Limits(8, 64), policy="fcfs", overlap=True, reuse=True,  # noqa: B008
        num_snapshots=None, interval=32,
    ):  # fmt: skip
        """With `num_snapshots`, the model has recurrent layers."""
        if num_snapshots is None:
            self.scheduler = Scheduler(Cache(pools, page_size, reuse=reuse), limits, policy)
        else:
            cache = SnapshotCache(pools, page_size, range(limits.num_slots, limits.num_slots + num_snapshots * reuse))
            self.scheduler = RecurrentScheduler(cache, limits, policy, interval)
        self.device, self.ids = FakeDevice(self.scheduler.cache), itertools.count()
        self.overlap, self.in_flight, self.admitted, self.plans = overlap, None, [], []

    def add(self, prompt, max_new_tokens=1, guided=False, **fields):
        request = Request(str(next(self.ids)), array("i", prompt), stopping=Stopping(max_new_tokens), **fields)
        return self.scheduler.add(request, request.cache_salt, FakeGuide(prompt) if guided else None)

    def step(self):
        plan = self.scheduler.plan()
        launched = plan and (plan, self.device.run(plan))
        if plan:
            self.plans.append(plan)
            self.admitted += [self.scheduler.sequences[admission.request.rid] for admission in plan.admissions]
            limits = self.scheduler.limits
            num_rows = sum(span.length for span in plan.spans)
            assert limits.whole_prompts or num_rows <= limits.chunk_tokens + limits.num_slots
        if self.overlap:
            launched, self.in_flight = self.in_flight, launched
        if launched:
            self.scheduler.commit(*launched)
        audit(self.scheduler)

    def fail(self):
        """A step raises, having written garbage to the snapshots of every uncommitted plan."""
        for plan in (self.scheduler.plan(), self.in_flight and self.in_flight[0]):
            for saves in plan.state_moves.saves.values() if plan and plan.state_moves else ():
                self.device.states.update((state, None) for _, state in saves)
        self.in_flight = None
        for seq in self.scheduler.abandon():
            self.scheduler.finish(seq, Finish("abort"))

    def drain(self):
        for _ in range(5000):
            if not self.scheduler.sequences and not self.in_flight:
                return
            self.step()
        raise AssertionError("the scheduler does not finish")


def run_random_workload(seed, recurrent):
    rng = random.Random(seed)
    page_size, chunk = rng.choice([1, 2, 4, 16]), rng.choice([1, 3, 8, 64])
    num_pages = rng.choice([48, 64, 160]) // page_size
    window = rng.choice([1, 3, 7])
    small = min(count_window_tokens(window, chunk, page_size) // page_size, num_pages)
    shapes = rng.choice([[(num_pages, None)], [(small, window), (num_pages, None)], [(num_pages, window)]])
    rig = Rig(
        [PagePool(*shape) for shape in shapes],
        page_size,
        Limits(rng.choice([1, 3, 8]), chunk, rng.choice([0, 0, 1]), rng.choice([0, 16])),
        rng.choice(["fcfs", "lpm", "priority"]),
        overlap=rng.random() < 0.7,
        reuse=rng.random() < 0.85,
        num_snapshots=rng.choice([1, 2, 4, 30]) if recurrent else None,
        interval=rng.choice([1, 3, 8]),
    )
    sequences, stems = [], [[rng.randrange(2) for _ in range(32)] for _ in range(2)]
    for _ in range(70):
        for _ in range(rng.choice([0, 0, 0, 1, 3]) if len(sequences) < 24 else 0):
            source = rng.choice([*stems, *(list(seq.tokens[:32]) for seq in sequences[-2:])])
            prompt = source[: rng.randint(0, 32)] + [rng.randrange(2) for _ in range(rng.randint(1, 4))]
            query = LogprobQuery(rng.randrange(len(prompt))) if rng.random() < 0.25 else None
            fields = {"priority": rng.randrange(3), "cache_salt": rng.choice(["", "", "x"]), "logprobs": query}
            fields |= {"call": rng.choice(["", "a", "a"]), "index": rng.choice([0, 0, 1, 5])}
            sequences.append(rig.add(prompt, rng.randint(0, 48 - len(prompt)), rng.random() < 0.3, **fields))
        if rig.scheduler.sequences and rng.random() < 0.08:
            rig.scheduler.finish(rng.choice(list(rig.scheduler.sequences.values())), Finish("abort"))
        if rng.random() < 0.01:
            rig.scheduler.retract_all()
        for seq in rig.scheduler.sequences.values():
            if seq.guide and rng.random() < 0.1:
                seq.guide.seconds = rng.choice([0, 0, 0.03])
        if rng.random() < 0.01:
            rig.fail()
        if not rig.scheduler.running and rng.random() < 0.05:
            rig.scheduler.cache.flush()
        rig.step()
    rig.drain()

    for seq in sequences:
        request, expected = seq.request, list(seq.request.prompt)
        guide, length = FakeGuide(expected), len(expected) + request.stopping.max_new_tokens
        while len(expected) < length:
            expected.append(next_token(request.cache_salt, expected))
            expected += guide.advance(expected[-1])[0] if seq.guide else []
        del expected[length:]
        is_whole = seq.finish.reason == "length"
        assert list(seq.tokens) == (expected if is_whole else expected[: len(seq.tokens)])
        if request.logprobs and is_whole:
            positions = range(request.logprobs.prompt_start, len(request.prompt) - 1)
            assert [entry.value for entry in seq.prompt_logprobs] == list(positions)
    rig.scheduler.cache.flush()
    assert all(pool.num_free == pool.num_pages for pool in rig.scheduler.cache.pools)
    assert not rig.scheduler.cache.tree.root.children and not rig.scheduler.waiting
    audit(rig.scheduler)
    return Counter(
        retractions=sum(seq.num_retractions for seq in sequences),
        hits=sum(seq.num_cached_tokens > 0 for seq in sequences),
        aborts=sum(seq.finish.reason == "abort" for seq in sequences),
        shared=rig.device.num_shared,
        jumps=sum(len(plan.jumps) for plan in rig.plans),
    )


@pytest.mark.parametrize(
    ("seeds", "recurrent"),
    [
        pytest.param(range(150), False, id="quick"),
        pytest.param(range(100), True, id="quick-recurrent"),
        pytest.param(range(150, 700), False, id="long", marks=pytest.mark.slow),
        pytest.param(range(100, 220), True, id="long-recurrent", marks=pytest.mark.slow),
    ],
)
def test_output_is_right_and_pages_add_up_after_every_step(seeds, recurrent, monkeypatch):
    for name, value in {"MIN_GAIN_TOKENS": 3, "TAIL_TOKENS": 2, "QUESTION_TOKENS": 12, "MAX_MARKS": 3}.items():
        monkeypatch.setattr(f"radixlm.scheduler.snapshots.{name}", value)  # in proportion to the short prompts
    seen = Counter()
    for seed in seeds:
        try:
            seen += run_random_workload(seed, recurrent)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert all(seen[kind] > 100 for kind in ("retractions", "hits", "aborts", "shared", "jumps")), seen


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("chunk", [32, 4096])
def test_requests_that_arrive_together_compute_their_prefix_once(page_size, chunk):
    rig = Rig([PagePool(2048 // page_size)], page_size, Limits(8, chunk))
    sequences = [rig.add([7] * 96 + [own, own]) for own in range(6)]
    rig.drain()
    assert rig.device.num_computed == 96 + 6 * 2
    assert [seq.num_cached_tokens for seq in sequences] == [0] + [96] * 5


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("chunk", [32, 4096])
@pytest.mark.parametrize("num_early", [1, 6])
def test_a_recurrent_model_computes_a_common_prefix_once(page_size, chunk, num_early):
    rig = Rig([PagePool(2048 // page_size)], page_size, Limits(8, chunk), num_snapshots=16)
    sequences = [rig.add([7] * 96 + [own] * 40) for own in range(num_early)]
    if chunk < 96:
        rig.step()
    sequences += [rig.add([7] * 96 + [own] * 40) for own in range(num_early, 6)]
    rig.drain()
    assert rig.device.num_computed == 96 + 6 * 40
    assert [seq.num_cached_tokens for seq in sequences] == [0] + [96] * 5


def count_hits(rig, prompts):
    hits = []
    for prompt in prompts:
        seq = rig.add(prompt)
        rig.drain()
        hits.append(seq.num_cached_tokens)
    return hits


@pytest.mark.parametrize("page_size", [1, 16])
def test_snapshots_are_where_later_requests_resume(page_size):
    rig = Rig([PagePool(4096 // page_size)], page_size, Limits(2, 512), num_snapshots=16)
    samples = [rig.add([1] * 104, 100) for _ in range(3)]  # n = 3
    rig.drain()
    assert [seq.num_cached_tokens for seq in samples] == [0, 96, 96]
    next_turn, without_reasoning = [*samples[0].tokens, *[2] * 30], [1] * 100 + [3] * 30
    assert count_hits(rig, [next_turn, without_reasoning]) == [192, 96]
    assert count_hits(rig, ([4] * 64 + [question] * 50 for question in (5, 6, 7))) == [0, 0, 64]
    assert count_hits(rig, ([8] * 1500 + [question] * 36 for question in (5, 6, 7))) == [
        0,
        1024,
        1500 - 1500 % page_size,
    ]


def test_a_retracted_sequence_resumes_from_its_latest_snapshot():
    rig = Rig([PagePool(400)], num_snapshots=4)
    rig.add([1] * 30, 100)
    for _ in range(80):
        rig.step()
    rig.scheduler.retract_all()
    rig.step()
    assert rig.plans[-1].spans[0].start == 96


def test_the_least_recently_used_snapshot_is_evicted_first():
    rig = Rig([PagePool(400)], num_snapshots=3)
    assert count_hits(rig, ([token] * 30 for token in (1, 2, 3, 1, 4, 1, 3, 2))) == [0, 0, 0, 22, 0, 22, 22, 0]


def test_the_least_recently_used_prefix_is_evicted_first():
    rig = Rig([PagePool(30)])
    assert count_hits(rig, ([token] * 10 for token in (1, 2, 3, 1, 4, 1, 3, 2))) == [0, 0, 0, 9, 0, 9, 9, 0]


def test_a_window_frees_the_pages_behind_it():
    rig = Rig([PagePool(12, window=4), PagePool(200)], limits=Limits(1, 4))
    seq = rig.add(range(100), 60)
    rig.drain()
    follow_up = rig.add([*seq.tokens, 0])
    rig.drain()
    assert not seq.num_retractions and follow_up.num_cached_tokens == 159


def test_decodes_share_a_step_with_chunks():
    rig = Rig([PagePool(200)], limits=Limits(4, 16))
    rig.add([1], 30)
    for _ in range(3):
        rig.step()
    rig.add([2] * 40)
    rig.drain()
    assert [[span.length for span in plan.spans] for plan in rig.plans[3:6]] == [[1, 15], [1, 15], [1, 10]]


def test_no_chunk_ends_inside_an_unbroken_run():
    rig = Rig([PagePool(200)], limits=Limits(4, 16))
    rig.add([1] * 40, unbroken=((10, 26), (30, 36)))
    rig.add([2] * 12, unbroken=((0, 9),))
    rig.drain()
    assert [[span.length for span in plan.spans] for plan in rig.plans] == [[10], [16], [14], [12]]


def test_whole_prompts_are_never_split():
    rig = Rig([PagePool(200)], limits=Limits(4, 16, whole_prompts=True), reuse=False)
    for length in (6, 7, 5, 30, 3):
        rig.add([1] * length, 0)
    rig.drain()
    assert [[span.length for span in plan.spans] for plan in rig.plans] == [[6, 7], [5], [30], [3]]


def test_jumps_of_others_hold_nobody_back():
    rig = Rig([PagePool(4000)], limits=Limits(32, 512))
    for token in range(20):
        rig.add([token], 150, guided=True)
    rig.step()
    plain = rig.add([99], 10)
    for _ in range(11):
        rig.step()
    assert plain.finish and sum(len(plan.jumps) for plan in rig.plans) > 20


def test_policies_order_the_queue():
    orders = {}
    for policy in ("fcfs", "lpm", "priority"):
        rig = Rig([PagePool(200)], limits=Limits(1, 64), policy=policy)
        rig.add([5] * 20)
        rig.drain()
        sequences = [rig.add([1] * 9), rig.add([5] * 9), rig.add([2] * 9, priority=1)]
        rig.drain()
        orders[policy] = [sequences.index(seq) for seq in rig.admitted[1:]]
    assert orders == {"fcfs": [0, 1, 2], "lpm": [1, 0, 2], "priority": [2, 0, 1]}


@pytest.mark.parametrize("policy", ["lpm", "priority"])
def test_a_steady_flow_of_favoured_requests_starves_nobody(policy):
    rig = Rig([PagePool(200)], limits=Limits(1, 64), policy=policy)
    rig.add([5] * 20)
    rig.drain()
    unlucky = rig.add([1] * 9)
    for _ in range(60):
        rig.add([5] * 20, priority=1)
        rig.step()
    assert rig.admitted.index(unlucky) == 1 + PATIENCE


@pytest.mark.parametrize("policy", ["fcfs", "lpm", "priority"])
@pytest.mark.parametrize(("num_pages", "num_new_tokens"), [(9000, 60), (1500, 60), (9000, 1)], ids=str)
def test_a_large_call_gives_way_to_another(policy, num_pages, num_new_tokens):
    """It is short of slots, of pages, or of the step's budget."""
    rig = Rig([PagePool(num_pages)], limits=Limits(32, 64), policy=policy)
    large = [rig.add([index] * 20, num_new_tokens, call="large", index=index) for index in range(128)]
    for _ in range(20):
        rig.step()
    small = rig.add([999] * 20)
    for _ in range(4):
        rig.step()
    assert small.finish and not large[-1].admitted_at
    rig.drain()
    assert all(len(seq.tokens) == 20 + num_new_tokens for seq in large)
    assert sum(seq.num_retractions for seq in large) <= 2


def test_slow_grammars_share_a_bounded_part_of_each_step():
    rig = Rig([PagePool(9000)], limits=Limits(64, 512))
    slow = [rig.add([index], 20, guided=True, call=f"call{index % 2}") for index in range(16)]
    rig.step()
    for seq in slow:
        seq.guide.seconds = 0.02
    plain = rig.add([99], 10)
    rig.drain()
    assert max(len(plan.spans) for plan in rig.plans[1:]) <= 3
    assert all(seq.finish.reason == "length" for seq in [*slow, plain])
