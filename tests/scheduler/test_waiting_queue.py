"""The limit on adapters in a batch, under a stream of requests that never dries up."""

import random
from array import array

import pytest

from radixlm.kv_cache import CacheGroup, KVCache
from radixlm.plan import Result
from radixlm.scheduler import Scheduler, SchedulerLimits
from radixlm.types import Request, Stopping


@pytest.mark.parametrize("policy", ["fcfs", "lpm"])
@pytest.mark.parametrize(("num_slots", "pinned"), [(1, set()), (2, set()), (2, {3}), (3, {1, 4})])
def test_the_limit_holds_and_nobody_starves(policy, num_slots, pinned):
    rng = random.Random(num_slots)
    scheduler = Scheduler([KVCache([CacheGroup(48)], 1)], SchedulerLimits(6, 8, 0, num_lora_slots=num_slots), policy)
    scheduler.waiting.pinned_adapters = pinned
    arrivals, num_finished, fullest = {}, 0, 0
    for step in range(1500):
        while len(scheduler.sequences) < 10:
            adapter = rng.choices(range(6), [20, 60, 20, 1, 1, 1])[0]
            prompt = array("i", rng.choices(range(2), k=rng.randrange(1, 8)))
            rid, stopping = str(len(arrivals)), Stopping(rng.randrange(1, 12))
            request = Request(rid, prompt, stopping=stopping, priority=-adapter, adapter=adapter)
            arrivals[scheduler.add(request, adapter)] = step
        plan = scheduler.plan()
        fullest = max(fullest, len({seq.request.adapter for seq in scheduler.running} - {0} | pinned))
        advanced = scheduler.commit(plan, Result({span.slot: 0 for span in plan.spans}))
        num_finished += sum(seq.finish is not None for seq in advanced)
        assert all(step - arrivals[seq] < 300 for seq in scheduler.sequences.values())
    assert fullest == num_slots and num_finished > 300
