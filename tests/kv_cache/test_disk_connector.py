"""The disk tier against the fake device, with real files. Its jobs run on the test's thread, as late as it likes."""

import random
import shutil
from collections import Counter, deque
from concurrent.futures import Future

import numpy as np
import pytest
from fake_device import Rig, audit_cache, next_token

from radixlm.kv_cache import CacheGroup
from radixlm.kv_cache.disk_connector import DiskConnector
from radixlm.kv_cache.disk_io import DiskIO
from radixlm.kv_cache.file_store import FileStore
from radixlm.kv_cache.page_pool import HOLE
from radixlm.scheduler import SchedulerLimits
from radixlm.types import Finish, Media, Output, PlacedMedia


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, caplog):
    monkeypatch.setattr("radixlm.kv_cache.segments.BLOCK_TOKENS", 8)
    monkeypatch.setattr("radixlm.kv_cache.disk_connector.LOOK_UP_SECONDS", 0)
    yield
    assert not [record for record in caplog.get_records("call") if record.exc_info]


class FakeShards:
    def __init__(self, device):
        self.device, self.num_loaded = device, 0

    def list_cells(self, ticket, dp_rank, pages):
        while self.device.copied < ticket:
            self.device.copy()  # which fails unless a plan has taken them
        ((group, own),) = [(group, own) for group, own in enumerate(pages) if own]
        size = self.device.cache.page_size if group < len(self.device.cache.paged_pools) else 1
        return [(dp_rank, group, page, within) for page in own for within in range(size)]

    def list_sizes(self, pages):
        return [8 * len(self.list_cells(0, 0, pages))]

    def read(self, ticket, dp_rank, pages):
        values = [self.device.host[cell] for cell in self.list_cells(ticket, dp_rank, pages)]
        return [np.array(values, np.int64).view(np.uint8)]

    def write(self, ticket, dp_rank, pages, pieces):
        values = np.frombuffer(pieces[0].tobytes(), np.int64).tolist()
        cells = zip(self.list_cells(ticket, dp_rank, pages), values, strict=True)
        self.device.host.update((cell, value) for cell, value in cells if cell[2] != HOLE)
        self.num_loaded += 1


class LateThreads(deque):
    def submit(self, work, *arguments):
        self.append((future := Future(), work, arguments))
        return future

    def run_one(self):
        future, work, arguments = self.popleft()
        future.set_result(work(*arguments))


class PromptThreads(LateThreads):
    def submit(self, work, *arguments):
        future = super().submit(work, *arguments)
        self.run_one()
        return future


class DiskRig(Rig):
    def __init__(self, folder, *arguments, pace=1.0, max_bytes=10**9, host_ratio=2, **settings):
        """`pace` is the chance that a job runs before a step."""
        super().__init__(*arguments, host_ratio=host_ratio, **settings)
        self.shards, self.pace, self.rng, self.unreleased = FakeShards(self.device), pace, random.Random(0), []
        self.io = DiskIO(FileStore(folder, max_bytes), self.shards, lambda: None)
        self.queues = {name: LateThreads() for name in ("find", "read", "write")}
        self.io._threads = self.queues | {"file": PromptThreads()}
        self.disk = DiskConnector(self.scheduler.connectors[0], self.io, repr)
        self.scheduler.connectors.append(self.disk)
        self.tiers, self.host_tiers = self.host_tiers, []  # which can be audited only while nothing is pinned

    def add(self, *arguments, **fields):
        self.unreleased.append(super().add(*arguments, **fields))
        return self.unreleased[-1]

    def step(self):
        self.disk.poll()
        super().step()
        for seq in [seq for seq in self.unreleased if seq.finish]:
            self.unreleased.remove(seq)
            self.disk.release(Output(seq.request.rid, [], "", finish=seq.finish))
        for queue in self.queues.values():
            while queue and self.rng.random() < self.pace:
                queue.run_one()

    def drain(self):
        super().drain()
        while self.disk._unwritten or self.disk._num_pinned or self.in_flight or any(self.queues.values()):
            self.step()
        self.step()
        assert not (self.disk._reads or self.disk._writes or self.disk._found or self.disk._reading)
        for tier in self.tiers:
            audit_cache(tier, [])


def list_files(folder):
    return sorted(folder.glob("*/*/*.kv"))


def run_random_workload(folder, seed):
    """Three lives of a server, with the same prompts, and damage to the files meanwhile."""
    rng = random.Random(seed)
    page_size, num_tokens = rng.choice([1, 2, 3, 16]), rng.choice([64, 160])
    windows = rng.choice([[None], [None, None], [rng.choice([2, 7, 20]), None], [rng.choice([3, 20])]])
    limits = SchedulerLimits(rng.choice([1, 4]), rng.choice([3, 16]), 0, snapshot_interval=4)
    settings = {"num_snapshots": rng.choice([None, None, 2, 30]), "dp_size": rng.choice([1, 1, 2])}
    settings |= {"max_bytes": rng.choice([50_000, 10**9, 10**9]), "num_drafts": rng.choice([0, 3])}
    stems, counts = [[rng.randrange(2) for _ in range(40)] for _ in range(3)], Counter()
    for _ in range(3):
        groups = [CacheGroup(num_tokens // page_size, window) for window in windows]
        timing = {"pace": rng.choice([0.1, 0.6, 1]), "eagerness": rng.choice([0, 0.5]), "overlap": rng.random() < 0.7}
        rig = DiskRig(folder, groups, page_size, limits, host_ratio=rng.choice([0.4, 1, 3]), **settings, **timing)
        sequences = []
        for _ in range(16):
            for _ in range(rng.choice([0, 0, 1, 2])):
                prompt = rng.choice(stems)[: rng.choice([40, rng.randint(1, 40)])]
                sequences.append(rig.add(prompt, rng.randint(1, 6), cache_salt=rng.choice(["", "", "x"])))
            if rig.scheduler.sequences and rng.random() < 0.1:
                rig.scheduler.finish(rng.choice(list(rig.scheduler.sequences.values())), Finish("abort"))
            if rng.random() < 0.1 and (files := list_files(folder)):
                rng.choice(files).write_bytes(rng.choice([b"", rng.choice(files).read_bytes()]))
            if rng.random() < 0.05:
                rig.scheduler.retract_all()
                rig.scheduler.flush()
            rig.step()
        rig.drain()
        for seq in sequences:
            outputs = range(seq.num_prompt_tokens, len(seq.tokens))
            assert all(seq.tokens[i] == next_token(seq.namespace, seq.tokens[:i]) for i in outputs)
        counts[len(windows), windows[0] is None, settings["num_snapshots"] is None] += rig.shards.num_loaded
    return counts


@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 30), marks=pytest.mark.slow)], ids=str)
def test_whatever_is_read_is_right_and_pages_add_up(seeds, tmp_path, monkeypatch):
    monkeypatch.setattr("radixlm.scheduler.snapshots.MIN_GAIN_TOKENS", 3)
    loads = Counter()
    for seed in seeds:
        try:
            loads += run_random_workload(tmp_path / str(seed), seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert len(loads) >= len(seeds) ** 0.5 and loads.total() > 5 * len(seeds), loads


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize(
    ("windows", "num_snapshots"), [([None], None), ([5, None], None), ([13], None), ([None], 8)], ids=str
)
def test_after_a_restart_the_hits_are_those_of_memory(windows, num_snapshots, page_size, tmp_path):
    def start():
        groups = [CacheGroup(400, window) for window in windows]
        limits = SchedulerLimits(2, 16, snapshot_interval=4)
        return DiskRig(tmp_path, groups, page_size, limits, num_snapshots=num_snapshots)

    hits = []
    for restarts in False, True:
        rig = start()
        first = rig.add([int(restarts)] * 43, 28)
        rig.drain()
        prompts = [first.request.prompt, [*first.tokens, *[2] * 20], [3 + restarts] * 43]
        hits.append([(start() if restarts else rig).count_hits([prompt])[0] for prompt in prompts])
    assert hits[0] == hits[1] and hits[1][0] >= 32 and hits[1][1] >= 68 and hits[1][2] == 0


def test_a_damaged_file_costs_the_rest_of_its_prefix_and_is_written_again(tmp_path):
    DiskRig(tmp_path, [CacheGroup(100)]).count_hits([[1] * 41])
    second = sorted(list_files(tmp_path), key=lambda path: -path.stat().st_mtime_ns)[1]
    second.write_bytes(second.read_bytes()[:-1] + b"?")
    assert [DiskRig(tmp_path, [CacheGroup(100)]).count_hits([[1] * 41])[0] for _ in range(2)] == [8, 40]


def test_a_prefix_that_only_memory_still_has_is_written_again(tmp_path):
    rig = DiskRig(tmp_path, [CacheGroup(100)])
    rig.count_hits([[1] * 41])
    shutil.rmtree(tmp_path / "radixlm-kv")
    assert rig.count_hits([[1] * 60]) == [41]
    assert DiskRig(tmp_path, [CacheGroup(100)]).count_hits([[1] * 60]) == [59]


def test_pictures_are_known_by_their_digests(tmp_path):
    def count_hits(key, digest):
        rig = DiskRig(tmp_path, [CacheGroup(100)])
        rig.device.compute = lambda span, *rest, run=rig.device.compute: (hide_keys(rig, span.slot), run(span, *rest))
        media = (PlacedMedia(Media(digest, "image", b""), ((18, 30),), 0),)
        seq = rig.add([1] * 18 + [key] * 12 + [1] * 11, media=media)
        rig.drain()
        return seq.num_cached_tokens

    def hide_keys(rig, slot):
        tokens = rig.device.slots[slot][1]
        tokens[:] = [max(token, -1) for token in tokens]

    assert [count_hits(-2, b"a"), count_hits(-3, b"a"), count_hits(-2, b"b")] == [0, 40, 16]


def test_requests_with_one_prefix_read_it_once_and_others_pass_them(tmp_path):
    DiskRig(tmp_path, [CacheGroup(400)]).count_hits([[1] * 41])
    rig = DiskRig(tmp_path, [CacheGroup(400)], pace=0)
    waiting, short = [rig.add([1] * 40 + [own] * 9) for own in (2, 3, 4)], rig.add([5] * 4)
    for _ in range(4):
        rig.step()
    assert short.finish and rig.admitted == [short] and rig.scheduler.is_stalled
    rig.pace = 1
    rig.drain()
    assert [seq.num_cached_tokens for seq in waiting] == [40] * 3 and rig.shards.num_loaded == 5


def test_a_turn_that_is_on_disk_passes_a_long_prompt(tmp_path):
    DiskRig(tmp_path, [CacheGroup(100)]).count_hits([[1] * 81])
    rig = DiskRig(tmp_path, [CacheGroup(400)], limits=SchedulerLimits(4, 8), eagerness=1)
    long = rig.add([2] * 160)
    for _ in range(3):
        rig.step()
    turn = rig.add([1] * 82)
    for _ in range(6):
        rig.step()
    assert turn.finish and turn.num_cached_tokens == 80 and not long.finish


def test_no_request_waits_for_a_disk_that_hangs(tmp_path, caplog):
    rig = DiskRig(tmp_path, [CacheGroup(100)], pace=0)
    seq = rig.add([1] * 41)
    rig.step()
    assert not rig.admitted
    rig.io._busy_since[0] = -100.0
    Rig.drain(rig)
    assert seq.finish.reason == "length" and "has not answered" in caplog.text


def test_a_prefix_that_overflows_is_deleted(tmp_path):
    DiskRig(tmp_path, [CacheGroup(100)]).count_hits([[1] * 44])
    rig = DiskRig(tmp_path, [CacheGroup(100)])
    rig.device.compute = lambda span, *rest: rest[-1].token_ids.update({span.slot: -1})
    assert rig.count_hits([[1] * 44]) == [43] and not list_files(tmp_path)


def test_a_draft_models_marks_are_kept(tmp_path):
    groups = [CacheGroup(100), CacheGroup(100, is_draft=True)]
    rig = DiskRig(tmp_path, groups, overlap=False)
    seq = rig.add([1] * 41)
    rig.device.compute = lambda *given, run=rig.device.compute: (mark(seq.alloc), run(*given))

    def mark(alloc):
        alloc.cache.pools[1].flags[alloc.pages[1, :20]] = True

    rig.drain()
    rig = DiskRig(tmp_path, groups)
    rig.count_hits([[1] * 41])
    cache = rig.scheduler.caches[0]
    assert cache.pools[1].flags[seq.match(cache).pages[1]].tolist() == [True] * 20 + [False] * 21
