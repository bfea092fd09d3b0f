"""When the host tier stores, evicts and loads."""

import pytest
from fake_device import Rig

from radixlm.kv_cache import CacheGroup
from radixlm.scheduler import SchedulerLimits


@pytest.mark.parametrize("windows", [[None], [4, None], [4]])
def test_an_evicted_prefix_comes_back_and_is_not_computed_again(windows):
    rig = Rig([CacheGroup(40, window) for window in windows], limits=SchedulerLimits(2, 8), host_ratio=4)
    assert rig.count_hits([token] * 30 for token in (1, 2, 3, 1, 2)) == [0, 0, 0, 29, 29]
    assert rig.device.num_computed == 3 * 30 + 2


def test_the_host_evicts_the_least_recently_used_prefix():
    rig = Rig([CacheGroup(10)], host_ratio=3)
    assert rig.count_hits([token] * 10 for token in (1, 2, 3, 1, 4, 1, 3, 2)) == [0, 0, 0, 9, 0, 9, 9, 0]


def test_running_requests_do_not_wait_for_a_restore():
    rig = Rig([CacheGroup(100)], limits=SchedulerLimits(4, 64, 0), host_ratio=4)
    rig.count_hits([token] * 30 for token in range(6))
    running = rig.add([9], 20)
    for _ in range(2):
        rig.step()
    while rig.device.queue:
        rig.device.copy()
    first, second, plain_one = rig.add([0] * 30), rig.add([1] * 30), rig.add([8])
    for _ in range(5):
        rig.step()
    assert len(rig.device.queue) == 1 and len(running.tokens) == 7 and rig.admitted[-1] is running
    rig.device.copy()
    rig.drain()
    assert rig.admitted[-3:] == [first, second, plain_one] and first.num_cached_tokens == second.num_cached_tokens == 29


def test_a_snapshot_that_the_device_has_evicted_comes_back():
    rig = Rig([CacheGroup(400)], num_snapshots=1, host_ratio=4)
    assert rig.count_hits([token] * 30 for token in (1, 2, 3, 1, 2)) == [0, 0, 0, 22, 22]
    assert [copy.group for plan in rig.plans for copy in plan.copies.copies if copy.is_load] == [1, 1]
