"""Which cache a request gets under data-parallel attention."""

from collections import Counter

import pytest
from fake_device import Rig

from radixlm.kv_cache import CacheGroup
from radixlm.scheduler import SchedulerLimits


def test_the_ranks_cache_different_prefixes_and_each_is_found_again():
    rig = Rig([CacheGroup(30)], dp_size=3)
    assert rig.count_hits([token] * 30 for token in (1, 2, 3, 3, 1, 2)) == [0, 0, 0, 29, 29, 29]
    assert rig.list_dp_ranks() == [0, 1, 2, 2, 0, 1]


def test_a_popular_prefix_spreads_and_each_rank_computes_it_once():
    rig = Rig([CacheGroup(400)], limits=SchedulerLimits(32, 512, 0), dp_size=2)
    for own in range(24):
        rig.add([7] * 96 + [own], 8)
    rig.drain()
    assert min(Counter(rig.list_dp_ranks()).values()) >= 8
    assert rig.device.num_computed == 2 * 96 + 24 * 8


def test_a_request_goes_where_there_is_room():
    rig = Rig([CacheGroup(60)], dp_size=2)
    rig.add([1] * 20, 30)
    rig.step()
    rig.add([1] * 20 + [2] * 20, 2)
    for _ in range(3):
        rig.step()
    assert rig.list_dp_ranks() == [0, 1]


def test_prompts_of_different_ranks_share_a_step():
    rig = Rig([CacheGroup(200)], limits=SchedulerLimits(4, 16), dp_size=2)
    rig.add([1] * 16)
    rig.add([2] * 40)
    rig.drain()
    assert [[span.length for span in plan.spans] for plan in rig.plans] == [[8, 8], [8, 8], [16], [8]]
    assert rig.list_dp_ranks() == [0, 1]


def test_a_full_rank_retracts_only_its_own():
    rig = Rig([CacheGroup(40)], limits=SchedulerLimits(4, 64, 0), dp_size=2)
    sequences = [rig.add([token] * 5, 30, replica=rank) for token, rank in enumerate((0, 0, 1))]
    rig.drain()
    assert [seq.num_retractions > 0 for seq in sequences] == [False, True, False]


@pytest.mark.parametrize("policy", ["fcfs", "lpm", "priority"])
def test_a_request_for_a_full_rank_holds_up_only_that_rank(policy):
    rig = Rig([CacheGroup(100)], policy=policy, dp_size=2)
    first = rig.add([1] * 10, 70, replica=0)
    rig.step()
    blocked = rig.add([2] * 80, replica=0)
    small = rig.add([3], replica=0)  # it would fit, but a stream of such would keep the rank from ever having room
    others = [rig.add([4 + index] * 5, 2, replica=(None, 1)[index % 2]) for index in range(40)]
    rig.drain()
    assert rig.admitted == [first, *others, blocked, small]
    assert rig.list_dp_ranks() == [0, *[1] * 40, 0, 0]


def test_a_rank_keeps_room_for_the_rest_of_a_prompt():
    rig = Rig([CacheGroup(100)], limits=SchedulerLimits(4, 16), dp_size=2)
    sequences = [rig.add([token] * 80, replica=0) for token in (1, 2)]
    rig.drain()
    assert [seq.num_retractions for seq in sequences] == [0, 0]
    assert rig.device.num_computed == 160
