"""The scheduler's random workloads under data-parallel attention, where each team's pages are its own memory."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
from scheduler import test_scheduler as plain

from radixlm.kv_cache import Cache, PagePool
from radixlm.kv_cache.teams import TeamCaches
from radixlm.scheduler import Limits
from radixlm.scheduler.admission import TeamScheduler

audit_one = plain.audit


class TeamDevice(plain.FakeDevice):
    def __init__(self, cache, common_group):
        super().__init__(cache.parts[0])
        self.homes, self.common_group = {}, common_group

    def cell(self, group, slot, position):
        return None if group == self.common_group else self.homes[slot], *super().cell(group, slot, position)

    def run(self, plan):
        self.homes |= {slot: request.replica for slot, request, _ in plan.admissions}
        return super().run(plan)


def audit(scheduler):
    scheduler.settle()
    for team, cache in enumerate(scheduler.cache.parts):
        own = {seq: lease for seq, lease in scheduler.running.items() if scheduler.cache.homes[lease.slot] == team}
        assert all(seq.request.replica in (None, team) for seq in own)
        others = [*scheduler._free_slots, *(lease.slot for seq, lease in scheduler.running.items() if seq not in own)]
        part = SimpleNamespace(cache=cache, running=own, _free_slots=others, limits=scheduler.limits, settle=list)
        audit_one(part)


class Rig(plain.Rig):
    def __init__(
        self, pools, page_size=1, limits=Limits(8, 64), policy="fcfs", overlap=True, reuse=True,  # noqa: B008
        num_teams=2, common_group=None, **_,
    ):  # fmt: skip
        super().__init__(pools, page_size, limits, policy, overlap)
        copies = ([PagePool(pool.num_pages, pool.window) for pool in pools] for _ in range(num_teams))
        cache = TeamCaches([Cache(own, page_size, reuse=reuse) for own in copies], common_group)
        self.scheduler, self.device = TeamScheduler(cache, limits, policy), TeamDevice(cache, common_group)

    def list_homes(self):
        return [request.replica for plan in self.plans for _, request, _ in plan.admissions]


@pytest.fixture(autouse=True)
def audit_every_team(monkeypatch):
    monkeypatch.setattr(plain, "audit", audit)


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 100), marks=pytest.mark.slow)])
def test_output_is_right_and_every_teams_pages_add_up(seeds, monkeypatch):
    seen, rigs = Counter(), []

    class RandomRig(Rig):
        def __init__(self, *args, **options):
            super().__init__(*args, **options, num_teams=rng.choice([2, 2, 3]), common_group=rng.choice([None, 0]))
            rigs.append(self)

        def add(self, *args, **fields):
            return super().add(*args, **fields, replica=rng.choice([None, None, None, 1]))

    monkeypatch.setattr(plain, "Rig", RandomRig)
    for seed in seeds:
        rng = random.Random(-seed)
        try:
            seen += plain.run_random_workload(seed, recurrent=False)
            for cache in rigs.pop().scheduler.cache.parts:
                assert all(pool.num_free == pool.num_pages for pool in cache.pools) and not cache.tree.root.children
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert all(seen[kind] > 10 for kind in ("retractions", "hits", "aborts", "shared", "jumps")), seen


def test_the_teams_cache_different_prefixes_and_each_is_found_again():
    rig = Rig([PagePool(30)], num_teams=3)
    assert plain.count_hits(rig, ([token] * 30 for token in (1, 2, 3, 3, 1, 2))) == [0, 0, 0, 29, 29, 29]
    assert rig.list_homes() == [0, 1, 2, 2, 0, 1]


def test_a_popular_prefix_spreads_and_each_team_computes_it_once():
    rig = Rig([PagePool(400)], limits=Limits(32, 512, 0))
    for own in range(24):
        rig.add([7] * 96 + [own], 8)
    rig.drain()
    assert min(Counter(rig.list_homes()).values()) >= 8
    assert rig.device.num_computed == 2 * 96 + 24 * 8


def test_a_request_goes_where_there_is_room():
    rig = Rig([PagePool(60)])
    rig.add([1] * 20, 30)
    rig.step()
    rig.add([1] * 20 + [2] * 20, 2)
    for _ in range(3):
        rig.step()
    assert rig.list_homes() == [0, 1]


def test_prompts_of_different_teams_share_a_step():
    rig = Rig([PagePool(200)], limits=Limits(4, 16))
    rig.add([1] * 16)
    rig.add([2] * 40)
    rig.drain()
    assert [[span.length for span in plan.spans] for plan in rig.plans] == [[8, 8], [8, 8], [16], [8]]
    assert rig.list_homes() == [0, 1]


def test_a_full_team_retracts_only_its_own():
    rig = Rig([PagePool(40)], limits=Limits(4, 64, 0))
    sequences = [rig.add([token] * 5, 30, replica=team) for token, team in enumerate((0, 0, 1))]
    rig.drain()
    assert [seq.num_retractions > 0 for seq in sequences] == [False, True, False]


@pytest.mark.parametrize("policy", ["fcfs", "lpm", "priority"])
def test_a_request_for_a_full_team_holds_up_only_that_team(policy):
    rig = Rig([PagePool(100)], policy=policy)
    first = rig.add([1] * 10, 70, replica=0)
    rig.step()
    blocked = rig.add([2] * 80, replica=0)
    small = rig.add([3], replica=0)  # it would fit, but a stream of such would keep the team from ever having room
    others = [rig.add([4 + index] * 5, 2, replica=(None, 1)[index % 2]) for index in range(40)]
    rig.drain()
    assert rig.admitted == [first, *others, blocked, small]
    assert rig.list_homes() == [0, *[1] * 40, 0, 0]


def test_a_team_keeps_room_for_the_rest_of_a_prompt():
    rig = Rig([PagePool(100)], limits=Limits(4, 16))
    sequences = [rig.add([token] * 80, replica=0) for token in (1, 2)]
    rig.drain()
    assert [seq.num_retractions for seq in sequences] == [0, 0]
    assert rig.device.num_computed == 160
