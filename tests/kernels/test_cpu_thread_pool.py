"""The CPU backend's threads: how many there are, that they sleep, and that recorded steps skip Python."""

import gc
import math
import os
import threading

import psutil
import pytest
import torch
from harness import Harness, random_tokens, request
from serving import wait_for

from radixlm import cgroups
from radixlm.kernels.cpu import CpuKernels
from radixlm.kernels.cpu.cores import count_cores

on_linux = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
V1_QUOTA, V1_PERIOD = "cpu/pod/cpu.cfs_quota_us", "cpu/pod/cpu.cfs_period_us"


def make_root(root, membership, files):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("membership", "files", "quota", "num_cores"),
    [
        ("0::/", {}, math.inf, 8),
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000"}, math.inf, 8),
        ("0::/pod/app", {"pod/app/cpu.max": "600000 100000", "pod/cpu.max": "350000 100000"}, 3.5, 3),
        ("0::/not/mounted", {"cpu.max": "50000 100000"}, 0.5, 1),
        ("4:cpu,cpuacct:/pod", {V1_QUOTA: "200000", V1_PERIOD: "100000"}, 2, 2),
        ("4:cpu,cpuacct:/pod", {V1_QUOTA: "-1", V1_PERIOD: "100000"}, math.inf, 8),
    ],
)
def test_a_containers_quota_limits_the_threads(tmp_path, monkeypatch, membership, files, quota, num_cores):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    root = make_root(tmp_path, membership, files)
    assert (cgroups.cpu_quota(root), count_cores(root)) == (quota, num_cores)


@on_linux
def test_affinity_limits_the_threads():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert count_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_any_number_of_threads_gives_the_same_bits():
    weight, x, results = torch.randn(300, 70).bfloat16(), torch.randn(90, 70), []
    for num_threads in (1, 2, 7, 40):  # the last has more threads than tasks
        kernels = CpuKernels(torch.float32, num_threads=num_threads)
        results.append(kernels.linear(x, kernels.pack([weight])))
    assert all(torch.equal(result, results[0]) for result in results)


@on_linux
def test_helpers_sleep_when_idle_and_end_with_their_kernels():
    before = set(threading.enumerate())
    kernels = CpuKernels(torch.float32, num_threads=4)
    helpers = set(threading.enumerate()) - before
    assert len(helpers) == 3
    kernels.linear(torch.ones(50, 64), kernels.pack([torch.ones(640, 64).bfloat16()]))
    asleep = kernels.thread_pool._asleep
    wait_for(lambda: len(asleep) == 3)
    wait_for(lambda: all(psutil.Process(helper.native_id).status() == psutil.STATUS_SLEEPING for helper in helpers))
    del kernels
    gc.collect()
    wait_for(lambda: not any(helper.is_alive() for helper in helpers))


def test_decoding_replays_a_recording(tiny_llama, monkeypatch):
    heights, attend = [], CpuKernels.attend
    monkeypatch.setattr(CpuKernels, "attend", lambda *given: heights.append(len(given[1])) or attend(*given))
    with Harness(tiny_llama, device="cpu") as engine:
        (reply,) = engine.run(request(0, random_tokens(0, 9), 40))
    assert len(reply.token_ids) == 40
    assert heights == [9, 9, 1, 1]  # each of two layers, for the prompt and for the first step after it
