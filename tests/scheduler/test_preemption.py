import pytest
from fake_device import Rig

from radixlm.kv_cache import CacheGroup
from radixlm.kv_cache.connector import KVConnector
from radixlm.scheduler import SchedulerLimits
from radixlm.types import Finish


def run_steps(rig, count):
    for _ in range(count):
        rig.step()


@pytest.mark.parametrize(("num_slots", "num_pages"), [(3, 900), (8, 330)], ids=["slots", "pages"])
@pytest.mark.parametrize(("priority", "threshold", "preempts"), [(11, 10, True), (10, 10, False), (99, None, False)])
def test_a_higher_priority_preempts_the_lowest(num_slots, num_pages, priority, threshold, preempts):
    rig = Rig([CacheGroup(num_pages)], limits=SchedulerLimits(num_slots, 256, preemption_threshold=threshold))
    running = [rig.add([token] * 50, 50, priority=own) for token, own in enumerate([1, 0, 1])]
    run_steps(rig, 5)
    urgent = rig.add([9] * 90, priority=priority)
    run_steps(rig, 4)
    assert bool(urgent.finish) == preempts
    rig.drain()
    assert [seq.num_retractions for seq in running] == [0, preempts, 0]
    assert all(len(seq.tokens) == 100 for seq in running)


def test_nobody_is_preempted_for_a_request_that_fits():
    rig = Rig([CacheGroup(200)], limits=SchedulerLimits(8, 256, preemption_threshold=0))
    running, too_large = rig.add([1] * 50, 50), rig.add([2] * 150)
    run_steps(rig, 5)
    urgent = rig.add([9] * 10, priority=1)
    run_steps(rig, 2)
    assert urgent.finish and not too_large.admitted_at and not running.num_retractions


def test_nobody_is_preempted_for_a_request_whose_pages_have_just_been_freed():
    rig = Rig([CacheGroup(330)], limits=SchedulerLimits(8, 256, preemption_threshold=0))
    peer, low = rig.add([1] * 100, 50, priority=1), rig.add([2] * 50, 50)
    run_steps(rig, 3)
    urgent = rig.add([9] * 150, priority=1)
    rig.step()
    rig.scheduler.finish(peer, Finish("abort"))
    run_steps(rig, 2)
    assert urgent.finish and not low.num_retractions


def test_nobody_is_preempted_if_that_cannot_free_enough_pages():
    rig = Rig([CacheGroup(1000)], limits=SchedulerLimits(8, 1024, preemption_threshold=0), audits=False)
    _, low = rig.add([1] * 400, 200, priority=1), rig.add([2] * 10, 20)
    run_steps(rig, 3)
    urgent = rig.add([9] * 600, priority=1)
    run_steps(rig, 20)
    assert low.finish and not low.num_retractions and not urgent.admitted_at


class StalledConnector(KVConnector):
    def fetch(self, cache, request, namespace, tokens, limit):
        return request.cache_salt == "on disk"


@pytest.mark.parametrize(("call", "priority"), [("", 1), ("large", 0)])
@pytest.mark.parametrize("fields", [{"adapter": 2}, {"cache_salt": "on disk"}], ids=str)
def test_nobody_is_preempted_for_a_request_that_waits_for_more_than_a_slot(call, priority, fields):
    rig = Rig([CacheGroup(900)], limits=SchedulerLimits(4, 64, preemption_threshold=0, num_lora_slots=1))
    rig.scheduler.connectors = [StalledConnector()]
    running = [rig.add([index] * 10, 50, adapter=1, call=call, index=index) for index in range(4)]
    run_steps(rig, 3)
    rig.add([9] * 10, priority=priority, **fields)
    run_steps(rig, 5)
    assert not any(seq.num_retractions for seq in running)


def test_requests_that_share_a_prompt_preempt_one_each():
    rig = Rig([CacheGroup(900)], limits=SchedulerLimits(4, 256, preemption_threshold=0))
    running = [rig.add([index] * 10, 50) for index in range(4)]
    run_steps(rig, 3)
    urgent = [rig.add([9] * 100, 50, priority=1) for _ in range(2)]
    run_steps(rig, 6)
    assert all(seq.admitted_at for seq in urgent) and sum(seq.num_retractions for seq in running) == 2


def test_a_full_pool_retracts_the_lowest_priority():
    rig = Rig([CacheGroup(150)], limits=SchedulerLimits(8, 256, conservativeness=0))
    sequences = []
    for token, priority in enumerate([1, 0, 1]):
        sequences.append(rig.add([token] * 10, 50, priority=priority))
        rig.step()
    rig.drain()
    assert [bool(seq.num_retractions) for seq in sequences] == [False, True, False]


def test_a_preempted_request_finishes_under_a_steady_flow_of_higher_priorities():
    rig = Rig([CacheGroup(900)], limits=SchedulerLimits(1, 64, preemption_threshold=0))
    unlucky = rig.add([1] * 100, 40)
    for step in range(400):
        rig.step()
        if len(rig.scheduler.waiting) < 3:
            rig.add([2] * 4, priority=1 + step)
    assert unlucky.finish and unlucky.num_retractions > 1


@pytest.mark.parametrize("policy", ["fcfs", "lpm", "random"])
@pytest.mark.parametrize(("num_pages", "num_new_tokens"), [(9000, 60), (1500, 60), (9000, 1)], ids=str)
def test_a_large_call_gives_way_to_another(policy, num_pages, num_new_tokens):
    """It is short of slots, of pages, or of the step's budget."""
    rig = Rig([CacheGroup(num_pages)], limits=SchedulerLimits(32, 64), policy=policy, audits=False)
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
