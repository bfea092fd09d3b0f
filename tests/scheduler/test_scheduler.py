"""The scheduler with every mix of its features. Two-token vocabularies and tiny pools make shared prefixes, evictions
and retractions the common case."""

import random
from collections import Counter

import pytest
from fake_device import FakeMatcher, Rig, next_token

from radixlm.kv_cache import CacheGroup
from radixlm.model_runner.sizing import count_window_tokens
from radixlm.scheduler import SchedulerLimits
from radixlm.scheduler.draft_costs import DraftCosts
from radixlm.scheduler.policies import POLICIES
from radixlm.types import Finish, LogprobQuery


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr("radixlm.scheduler.grammar_budget.MAX_SHARE", float("inf"))


def run_random_workload(seed):
    rng = random.Random(seed)
    page_size, chunk = rng.choice([1, 2, 4, 16]), rng.choice([1, 3, 8, 64])
    num_pages = rng.choice([48, 64, 160]) // page_size
    window = rng.choice([1, 3, 7])
    small = min(count_window_tokens(window, chunk, page_size) // page_size, num_pages)
    shapes = rng.choice([[(num_pages, None)], [(small, window), (num_pages, None)], [(num_pages, window)]])
    rig = Rig(
        [CacheGroup(*shape) for shape in shapes],
        page_size,
        SchedulerLimits(
            rng.choice([1, 3, 8]),
            chunk,
            rng.choice([0, 0, 1]),
            rng.choice([0, 16]),
            preemption_threshold=rng.choice([None, 0, 1]),
            snapshot_interval=rng.choice([1, 3, 8]),
            num_stages=(1, 2, 1, 4, 1)[seed % 5],
        ),
        rng.choice(list(POLICIES)),
        overlap=rng.random() < 0.7,
        reuse=rng.random() < 0.85,
        num_snapshots=rng.choice([None, None, None, 1, 2, 4, 30]),
        dp_size=(dp_size := rng.choice([1, 1, 1, 2, 3])),
        host_ratio=rng.choice([None, None, None, 0.3, 1, 4]),
        eagerness=rng.choice([0, 0.3, 1]),
        num_drafts=rng.choice([0, 0, 3]),
    )
    sequences, stems = [], [[rng.randrange(2) for _ in range(32)] for _ in range(2)]
    for _ in range(70):
        for _ in range(rng.choice([0, 0, 0, 1, 3]) if len(sequences) < 24 else 0):
            source = rng.choice([*stems, *(list(seq.tokens[:32]) for seq in sequences[-2:])])
            prompt = source[: rng.randint(0, 32)] + [rng.randrange(2) for _ in range(rng.randint(1, 4))]
            query = LogprobQuery(rng.randrange(len(prompt))) if rng.random() < 0.25 else None
            fields = {"priority": rng.randrange(3), "cache_salt": rng.choice(["", "", "x"]), "logprobs": query}
            fields |= {"call": rng.choice(["", "a", "a"]), "index": rng.choice([0, 0, 1, 5])}
            fields["branch_points"] = (rng.randrange(len(prompt)),)
            fields["replica"] = rng.choice([None, None, None, dp_size - 1])
            sequences.append(rig.add(prompt, rng.randint(0, 48 - len(prompt)), rng.random() < 0.3, **fields))
        if rig.scheduler.sequences and rng.random() < 0.08:
            rig.scheduler.finish(rng.choice(list(rig.scheduler.sequences.values())), Finish("abort"))
        if rng.random() < 0.01:
            rig.scheduler.retract_all()
        for seq in rig.scheduler.sequences.values():
            if seq.matcher and rng.random() < 0.1:
                seq.matcher.seconds = rng.choice([0, 0, 0.03])
        if rng.random() < 0.01:
            rig.fail()
        if not rig.scheduler.running and rng.random() < 0.05:
            rig.scheduler.flush()
        rig.step()
    rig.drain()

    for seq in sequences:
        request, expected = seq.request, list(seq.request.prompt)
        matcher, length = FakeMatcher(expected), len(expected) + request.stopping.max_new_tokens
        while len(expected) < length:
            expected.append(next_token(request.cache_salt, expected))
            expected += matcher.advance(expected[-1])[0] if seq.matcher else []
        del expected[length:]
        is_whole = seq.finish.reason == "length"
        assert list(seq.tokens) == (expected if is_whole else expected[: len(seq.tokens)])
        if request.logprobs and is_whole:
            positions = range(request.logprobs.prompt_start, len(request.prompt) - 1)
            assert [entry.value for entry in seq.prompt_logprobs] == list(positions)
    rig.scheduler.flush()
    for cache in rig.scheduler.caches + rig.host_tiers:
        assert all(pool.num_free == pool.num_pages for pool in cache.pools) and not cache.tree.root.children
    assert not rig.scheduler.waiting
    rig.audit()
    return rig.device.counts + Counter(
        retractions=sum(seq.num_retractions for seq in sequences),
        hits=sum(seq.num_cached_tokens > 0 for seq in sequences),
        aborts=sum(seq.finish.reason == "abort" for seq in sequences),
        jumps=sum(len(plan.jumps) for plan in rig.plans),
    )


@pytest.mark.parametrize("seeds", [range(50), pytest.param(range(50, 250), marks=pytest.mark.slow)], ids=str)
def test_output_is_right_and_pages_add_up_after_every_step(seeds, monkeypatch):
    scaled = {"MIN_GAIN_TOKENS": 3, "TAIL_TOKENS": 2, "MAX_MARKS": 3, "FALLBACK_TAILS": [6], "TOKENS_PER_FALLBACK": 8}
    for name, value in scaled.items():
        monkeypatch.setattr(f"radixlm.scheduler.snapshots.{name}", value)  # in proportion to the short prompts
    seen = Counter()
    for seed in seeds:
        try:
            seen += run_random_workload(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    kinds = "retractions", "hits", "aborts", "shared", "jumps", "accepted", "mixed", "stores", "loads", "waits"
    assert all(seen[kind] > len(seeds) // 5 for kind in kinds), seen


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("chunk", [32, 4096])
def test_requests_that_arrive_together_compute_their_prefix_once(page_size, chunk):
    rig = Rig([CacheGroup(2048 // page_size)], page_size, SchedulerLimits(8, chunk))
    sequences = [rig.add([7] * 96 + [own, own]) for own in range(6)]
    rig.drain()
    assert rig.device.num_computed == 96 + 6 * 2
    assert [seq.num_cached_tokens for seq in sequences] == [0] + [96] * 5


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("chunk", [32, 4096])
@pytest.mark.parametrize("num_early", [1, 6])
def test_a_recurrent_model_computes_a_common_prefix_once(page_size, chunk, num_early):
    rig = Rig([CacheGroup(2048 // page_size)], page_size, SchedulerLimits(8, chunk), num_snapshots=16)
    sequences = [rig.add([7] * 96 + [own] * 40) for own in range(num_early)]
    if chunk < 96:
        rig.step()
    sequences += [rig.add([7] * 96 + [own] * 40) for own in range(num_early, 6)]
    rig.drain()
    assert rig.device.num_computed == 96 + 6 * 40
    assert [seq.num_cached_tokens for seq in sequences] == [0] + [96] * 5


@pytest.mark.parametrize("page_size", [1, 16])
def test_snapshots_are_where_later_requests_resume(page_size):
    rig = Rig([CacheGroup(4096 // page_size)], page_size, SchedulerLimits(2, 512), num_snapshots=16)
    samples = [rig.add([1] * 104, 100) for _ in range(3)]  # n = 3
    rig.drain()
    assert [seq.num_cached_tokens for seq in samples] == [0, 96, 96]
    next_turn, without_reasoning = [*samples[0].tokens, *[2] * 30], [1] * 100 + [3] * 30
    assert rig.count_hits([next_turn, without_reasoning]) == [192, 96]
    assert rig.count_hits([4] * 64 + [question] * 50 for question in (5, 6, 7)) == [0, 0, 64]
    assert rig.count_hits([8] * 1488 + [question] * 48 for question in (5, 6, 7)) == [0, 1408, 1488]


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("num_shared", [520, 1000, 1400, 1700, 1950, 2020])
def test_the_second_request_hits_a_prefix_that_nothing_marks(page_size, num_shared):
    rig = Rig([CacheGroup(8192 // page_size)], page_size, SchedulerLimits(2, 2048), num_snapshots=24, audits=False)
    hits = rig.count_hits([1] * num_shared + [own] * (2048 - num_shared) for own in (2, 3))
    assert 0 <= num_shared - hits[1] <= min(2048 // 4, 3 * (2048 - num_shared))


@pytest.mark.parametrize("is_edited", [False, True])
def test_only_turns_that_edit_their_past_keep_taking_fallback_snapshots(is_edited):
    rig = Rig([CacheGroup(400)], num_snapshots=6, host_ratio=20, audits=False)
    for turn in range(3, 7):
        rig.plans.clear()
        (hit,) = rig.count_hits([[1] * (50 * turn - 20) + [turn if is_edited else 1] * 20])
        assert hit == (turn > 3) * (50 * (turn - 1) - (32 if is_edited else 8))
        num_saved = sum(len(saves) for plan in rig.plans for saves in plan.state_moves.saves.values())
        assert turn == 3 or num_saved == 1 + is_edited
        rig.scheduler.free_stopped()
        rig.scheduler.caches[0].flush()  # the next turn comes from the host tier


@pytest.mark.parametrize("host_ratio", [None, 1])
def test_fallback_snapshots_leave_most_of_the_pool_to_the_others(host_ratio):
    rig = Rig([CacheGroup(9999)], limits=SchedulerLimits(2, 512), num_snapshots=30, host_ratio=host_ratio, audits=False)
    prompts = [[token] * 400 for token in range(24)]
    rig.count_hits(prompts)
    if host_ratio:
        rig.scheduler.free_stopped()
        rig.scheduler.caches[0].flush()
    assert rig.count_hits(prompts[-16:]) == [392] * 16


def test_a_branch_point_is_hit_by_the_second_request_and_outlasts_a_loop_of_tool_calls():
    rig = Rig([CacheGroup(4096)], num_snapshots=4)
    prompts = [[1] * 64 + [2] * 40 * turn for turn in range(1, 12)] + [[1] * 64 + [3] * 40]
    for prompt in prompts:
        last = rig.add(prompt, branch_points=(64,))
        rig.drain()
    assert last.num_cached_tokens == 64


def test_a_retracted_sequence_resumes_from_its_latest_snapshot():
    rig = Rig([CacheGroup(400)], num_snapshots=4)
    rig.add([1] * 30, 100)
    for _ in range(80):
        rig.step()
    rig.scheduler.retract_all()
    rig.step()
    assert rig.plans[-1].spans[0].start == 96


def test_the_least_recently_used_snapshot_is_evicted_first():
    rig = Rig([CacheGroup(400)], num_snapshots=3)
    assert rig.count_hits([token] * 30 for token in (1, 2, 3, 1, 4, 1, 3, 2)) == [0, 0, 0, 22, 0, 22, 22, 0]


def test_the_least_recently_used_prefix_is_evicted_first():
    rig = Rig([CacheGroup(30)])
    assert rig.count_hits([token] * 10 for token in (1, 2, 3, 1, 4, 1, 3, 2)) == [0, 0, 0, 9, 0, 9, 9, 0]


def test_a_window_frees_the_pages_behind_it():
    rig = Rig([CacheGroup(12, window=4), CacheGroup(200)], limits=SchedulerLimits(1, 4))
    seq = rig.add(range(100), 60)
    rig.drain()
    follow_up = rig.add([*seq.tokens, 0])
    rig.drain()
    assert not seq.num_retractions and follow_up.num_cached_tokens == 159


def test_decodes_share_a_step_with_chunks():
    rig = Rig([CacheGroup(200)], limits=SchedulerLimits(4, 16))
    rig.add([1], 30)
    for _ in range(3):
        rig.step()
    rig.add([2] * 40)
    rig.drain()
    assert [[span.length for span in plan.spans] for plan in rig.plans[3:6]] == [[1, 15], [1, 15], [1, 10]]


def test_drafts_share_a_step_with_a_chunk_until_nearly_every_step_has_one(monkeypatch):
    monkeypatch.setattr("radixlm.scheduler.drafts.REPLY_STEPS", 16)
    rig = Rig([CacheGroup(800)], limits=SchedulerLimits(4, 4), num_drafts=3, draft_costs=DraftCosts(0.08), audits=False)
    rig.add([1], 400)
    for _ in range(3):
        rig.step()
    rig.add([2] * 240)
    rig.drain()
    lengths = [plan.spans[0].length for plan in rig.plans if len(plan.spans) == 2]
    assert lengths[:20] == [4] * 20 and lengths[-20:] == [1] * 20
    assert rig.plans[3 + len(lengths)].spans[0].length == 4


@pytest.mark.parametrize("num_stages", [2, 3])
def test_every_pipeline_stage_has_a_step(num_stages):
    rig = Rig([CacheGroup(400)], limits=SchedulerLimits(8, 12, num_stages=num_stages), overlap=False)
    rig.add([9] * 60)
    for _ in range(5):
        rig.step()
    assert [plan.spans[0].start for plan in rig.plans] == [0, 12, 24, 36, 48]
    rig.drain()
    for token in range(6):
        rig.add([token], 30)
    for _ in range(num_stages):
        rig.step()
    rig.plans.clear()
    for _ in range(20):
        rig.step()
    assert [len(plan.spans) for plan in rig.plans] == [6 // num_stages] * 20


def test_no_chunk_ends_inside_an_unbroken_run():
    rig = Rig([CacheGroup(200)], limits=SchedulerLimits(4, 16))
    rig.add([1] * 40, unbroken=((10, 26), (30, 36)))
    rig.add([2] * 12, unbroken=((0, 9),))
    rig.drain()
    assert [[span.length for span in plan.spans] for plan in rig.plans] == [[10], [16], [14], [12]]


def test_whole_prompts_are_never_split():
    rig = Rig([CacheGroup(200)], limits=SchedulerLimits(4, 16, whole_prompts=True), reuse=False)
    for length in (6, 7, 5, 30, 3):
        rig.add([1] * length, 0)
    rig.drain()
    assert [[span.length for span in plan.spans] for plan in rig.plans] == [[6, 7], [5], [30], [3]]


def test_jumps_of_others_hold_nobody_back():
    rig = Rig([CacheGroup(4000)], limits=SchedulerLimits(32, 512))
    for token in range(20):
        rig.add([token], 150, has_grammar=True)
    rig.step()
    plain = rig.add([99], 10)
    for _ in range(11):
        rig.step()
    assert plain.finish and sum(len(plan.jumps) for plan in rig.plans) > 20


def test_slow_grammars_share_a_bounded_part_of_each_step():
    rig = Rig([CacheGroup(9000)], limits=SchedulerLimits(64, 512))
    slow = [rig.add([index], 20, has_grammar=True, call=f"call{index % 2}") for index in range(16)]
    rig.step()
    for seq in slow:
        seq.matcher.seconds = 0.02
    plain = rig.add([99], 10)
    rig.drain()
    assert max(len(plan.spans) for plan in rig.plans[1:]) <= 3
    assert all(seq.finish.reason == "length" for seq in [*slow, plain])
