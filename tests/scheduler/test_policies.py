import pytest
from fake_device import Rig

from radixlm.kv_cache import CacheGroup
from radixlm.scheduler import SchedulerLimits
from radixlm.scheduler.policies import POLICIES
from radixlm.scheduler.waiting_queue import PATIENCE


def list_admitted(policy, requests):
    rig = Rig([CacheGroup(900)], limits=SchedulerLimits(1, 64), policy=policy)
    rig.count_hits([[5] * 20, [6] * 4 + [7] * 4, [6] * 4 + [8] * 4])
    sequences = [rig.add(prompt, num_new_tokens, priority=priority) for prompt, num_new_tokens, priority in requests]
    rig.drain()
    return [sequences.index(seq) for seq in rig.admitted[3:]]


@pytest.mark.parametrize(
    ("policy", "order"),
    [
        ("fcfs", [5, 0, 1, 2, 3, 4]),
        ("lpm", [5, 2, 1, 3, 4, 0]),
        ("dfs-weight", [5, 3, 1, 2, 4, 0]),
        ("lof", [5, 4, 0, 1, 2, 3]),
    ],
)
def test_a_policy_orders_the_requests_of_one_priority(policy, order):
    left, right = [6] * 4 + [7] * 4, [6] * 4 + [8] * 4
    prompts = [1] * 9, [*left, 1], [5] * 15, [*right, 1], [*right, 2], [2] * 9
    assert list_admitted(policy, zip(prompts, [3, 1, 1, 1, 5, 1], [0, 0, 0, 0, 0, 1], strict=True)) == order


def test_the_random_policy_mixes_the_queue():
    order = list_admitted("random", [([token] * 3, 1, 0) for token in range(10, 22)])
    assert sorted(order) == list(range(12)) != order


@pytest.mark.parametrize("policy", POLICIES)
def test_a_steady_flow_of_favoured_requests_starves_nobody(policy):
    rig = Rig([CacheGroup(200)], limits=SchedulerLimits(1, 64), policy=policy)
    unlucky = rig.add([1] * 9)
    for _ in range(60):
        rig.add([5] * 20, priority=1)
        rig.step()
    assert rig.admitted.index(unlucky) == PATIENCE
