"""Short work passes long work, and the long work loses nothing but that time."""

import pytest
from fake_device import Rig

from radixlm.kv_cache import CacheGroup
from radixlm.scheduler import SchedulerLimits
from radixlm.scheduler.waiting_queue import PATIENCE


def count_steps(rig, seq):
    for count in range(1000):
        if seq.finish:
            return count
        rig.step()
    raise AssertionError("it does not finish")


@pytest.mark.parametrize("features", [{}, {"num_snapshots": 16}, {"host_ratio": 2, "eagerness": 1}], ids=str)
@pytest.mark.parametrize(("num_cached", "num_new", "num_steps"), [(0, 5, 2), (0, 75, 8), (400, 25, 6)])
@pytest.mark.parametrize("num_long", [1, 40])
def test_a_short_or_mostly_cached_request_passes_long_prompts(features, num_cached, num_new, num_steps, num_long):
    rig = Rig([CacheGroup(100)], 16, SchedulerLimits(8, 16), audits=False, **features)
    rig.count_hits([[0] * (num_cached + 8)])
    if rig.host_tiers:
        rig.scheduler.caches[0].flush()
    long = [rig.add([10 + index] * 400) for index in range(num_long)]
    rig.step()
    first = len(rig.plans)
    assert count_steps(rig, rig.add([0] * num_cached + [1] * num_new)) <= num_steps
    count_steps(rig, long[0])
    assert all(sum(span.length for span in plan.spans) == 16 for plan in rig.plans[first:-2])


@pytest.mark.parametrize("length", [55, 70])
def test_a_short_request_passes_a_queue_of_prompts_that_take_about_one_step_each(length):
    rig = Rig([CacheGroup(100)], 16, SchedulerLimits(8, 64))
    for index in range(40):
        rig.add([10 + index] * length)
    rig.step()
    assert count_steps(rig, rig.add([1] * 2)) <= 3


def test_a_short_request_decodes_beside_a_long_prompt():
    rig = Rig([CacheGroup(200)], 16, SchedulerLimits(8, 64))
    early, _ = rig.add([1] * 10, 10), rig.add([2] * 2000)
    rig.step()
    late = rig.add([3] * 10, 10)
    assert count_steps(rig, late) == 11 and early.finish


def test_short_requests_keep_passing_while_a_second_long_prompt_waits_for_the_first():
    rig = Rig([CacheGroup(100)], 16, SchedulerLimits(8, 16))
    first, second = rig.add([1] * 1200), rig.add([2] * 1200)
    rig.step()
    assert max(count_steps(rig, rig.add([10 + index] * 2)) for index in range(2 * PATIENCE)) == 2
    assert not first.finish and not second.admitted_at


def test_short_requests_pass_a_prompt_that_waits_for_pages_but_do_not_starve_it():
    rig = Rig([CacheGroup(40)], 16, SchedulerLimits(8, 64))
    rig.add([1] * 10, 200)
    large = rig.add([2] * 600)
    for index in range(2 * PATIENCE):
        count_steps(rig, rig.add([10 + index] * 10))
    assert rig.admitted.index(large) == 1 + PATIENCE


@pytest.mark.parametrize("lengths", [[60], [70, 20, 20]], ids=str)
def test_a_long_prompt_keeps_a_quarter_of_each_step(lengths):
    rig = Rig([CacheGroup(200)], 16, SchedulerLimits(8, 64))
    long = rig.add([1] * 1000)
    for _ in range(1000 // 16):
        rig.step()
        for length in lengths:
            rig.add([next(rig.ids) + 10] * length)
    assert long.finish and len(rig.admitted) > 40
    assert all(span.length >= 16 for plan in rig.plans[:20] for span in plan.spans if span.slot == 0)


@pytest.mark.parametrize(("priority", "length", "passes"), [(1, 1500, True), (0, 1500, False), (-1, 10, False)])
def test_priority_counts_before_length(priority, length, passes):
    rig = Rig([CacheGroup(400)], 16, SchedulerLimits(8, 64))
    long = rig.add([1] * 2000)
    rig.step()
    other = rig.add([2] * length, priority=priority)
    rig.step()
    assert bool(other.admitted_at) == passes and not long.finish
