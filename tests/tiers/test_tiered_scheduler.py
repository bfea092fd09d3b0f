"""The scheduler's random workloads over a host tier, whose fake copies run as late or as early as the plans allow."""

import random
from collections import Counter, deque
from types import SimpleNamespace

import pytest
from msgspec import structs
from scheduler import test_scheduler as plain

from radixlm.kv_cache import PagePool
from radixlm.kv_cache.host_connector import TieredCache
from radixlm.scheduler import Limits, TieredScheduler


class CopyingDevice(plain.FakeDevice):
    def __init__(self, cache, eagerness):
        super().__init__(cache)
        self.rng, self.eagerness = random.Random(0), eagerness
        self.host, self.queue, self.copied, self.counts = {}, deque(), 0, Counter()

    def run(self, plan):
        self.launch(plan)
        while self.queue and (self.copied < plan.copies.awaited or self.rng.random() < self.eagerness):
            self.counts["waits"] += self.copied < plan.copies.awaited
            self.copy()
        return structs.replace(super().run(plan), copied=self.copied)

    def launch(self, plan):
        if plan.copies.copies:
            self.queue.append(plan.copies)

    def copy(self):
        self.copied, copies, _ = self.queue.popleft()
        for group, is_restore, host_pages, device_pages in copies:
            self.counts["restores" if is_restore else "stores"] += 1
            for host, device in zip(host_pages, device_pages, strict=True):
                for within in range(self.cache.page_size):
                    if is_restore:
                        self.memory[group, device, within] = self.host[group, host, within]
                    else:
                        self.host[group, host, within] = self.memory[group, device, within]


class Rig(plain.Rig):
    def __init__(
        self, pools, page_size=1, limits=Limits(8, 64), policy="fcfs", overlap=True, ratio=4, eagerness=0, **_  # noqa: B008
    ):  # fmt: skip
        super().__init__(pools, page_size, limits, policy, overlap)
        host_pools = [PagePool(max(int(pool.num_pages * ratio), 1), pool.window) for pool in pools]
        self.scheduler = TieredScheduler(TieredCache(pools, page_size, host_pools), limits, policy)
        self.device = CopyingDevice(self.scheduler.cache, eagerness)

    def step(self):
        super().step()
        idle = {"running": {}, "_free_slots": [], "limits": Limits(0, 1), "settle": lambda: None}
        plain.audit(SimpleNamespace(cache=self.scheduler.cache.host, **idle))

    def fail(self):
        """A step raises, after its copies were launched."""
        if plan := self.scheduler.plan():
            self.device.launch(plan)
        self.in_flight = None
        for seq in self.scheduler.abandon():
            self.scheduler.finish(seq, plain.Finish("abort"))


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 160), marks=pytest.mark.slow)])
def test_output_is_right_and_pages_add_up_in_both_tiers(seeds, monkeypatch):
    seen, rigs = Counter(), []

    def create(*args, **options):
        rigs.append(Rig(*args, **options, ratio=rng.choice([0.3, 1, 4, 4]), eagerness=rng.choice([0, 0.3, 1])))
        return rigs[-1]

    monkeypatch.setattr(plain, "Rig", create)
    for seed in seeds:
        rng = random.Random(-seed)
        try:
            plain.run_random_workload(seed, recurrent=False)
            host = rigs[-1].scheduler.cache.host  # it was flushed with the device's cache
            assert all(pool.num_free == pool.num_pages for pool in host.pools) and not host.tree.root.children
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        seen += rigs.pop().device.counts
    assert all(seen[kind] > 30 for kind in ("stores", "restores", "waits")), seen


@pytest.mark.parametrize("windows", [[None], [4, None], [4]])
def test_an_evicted_prefix_comes_back_and_is_not_computed_again(windows):
    rig = Rig([PagePool(40, window) for window in windows], limits=Limits(2, 8))
    assert plain.count_hits(rig, ([token] * 30 for token in (1, 2, 3, 1, 2))) == [0, 0, 0, 29, 29]
    assert rig.device.num_computed == 3 * 30 + 2


def test_the_host_evicts_the_least_recently_used_prefix():
    rig = Rig([PagePool(10)], ratio=3)
    assert plain.count_hits(rig, ([token] * 10 for token in (1, 2, 3, 1, 4, 1, 3, 2))) == [0, 0, 0, 9, 0, 9, 9, 0]


def test_running_requests_do_not_wait_for_a_restore():
    rig = Rig([PagePool(100)], limits=Limits(4, 64, 0))
    plain.count_hits(rig, ([token] * 30 for token in range(6)))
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
