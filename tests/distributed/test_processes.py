"""Ranks as real processes: what they compute, where they listen, and how they end."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest
from families import list_cases
from harness import ALL_LOGPROBS, Harness, random_tokens, request
from ranks import assert_alike, free_address
from serving import serve, wait_for

from radixlm import Engine
from radixlm.errors import EngineError

pytestmark = pytest.mark.slow
SETTINGS = {"device": "cpu", "dtype": "float32", "max_total_tokens": 4096, "max_running_requests": 8}
FLAGS = [word for name, value in SETTINGS.items() for word in ("--" + name.replace("_", "-"), str(value))]
ENDLESS = {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 500, "ignore_eos": True}}


@pytest.fixture(autouse=True)
def one_thread_each(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def find_ranks(parent):
    return [child for child in parent.children(recursive=True) if "radixlm.engine.ranks" in " ".join(child.cmdline())]


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"tp_size": 2}),
        ("deepseek-v3", {"tp_size": 2, "pp_size": 2, "ep_size": 2}),
    ],
    ids=["SmolLM2", "deepseek-v3"],
)
def test_same_results_as_one_process(model, layout, tmp_path):
    if "/" not in model:
        list_cases()[model](tmp_path)
        model = tmp_path
    requests = [request(seed, random_tokens(seed, 30), 8, logprobs=ALL_LOGPROBS) for seed in range(2)]
    with Harness(model, **SETTINGS) as engine:
        expected = engine.run(*requests)
    with Harness(model, **SETTINGS, **layout) as engine:
        ranks = find_ranks(psutil.Process())
        print(f"largest difference of a logprob: {assert_alike(engine.run(*requests), expected):.1e}")
    assert ranks and all(map(has_ended, ranks))


def test_a_frozen_rank_ends_the_engine(tiny_llama):
    with Engine(model_path=tiny_llama, tp_size=2, rank_timeout=2, **SETTINGS) as engine:
        (rank,) = find_ranks(psutil.Process())
        rank.suspend()
        with pytest.raises(EngineError, match=r"rank 1 has not answered for 2 s \(--rank-timeout\)"):
            engine.generate(**ENDLESS)
        wait_for(lambda: has_ended(rank), 20)


def test_a_frozen_rank_0_ends_the_server(tiny_llama):
    with serve(tiny_llama, "--tp", 2, "--rank-timeout", 4, *FLAGS) as server:
        everyone = [server.worker, *find_ranks(server.worker)]
        time.sleep(5)  # an idle one is not taken for frozen
        assert server.health() == 200
        server.worker.suspend()
        answer = server.http.post("/generate", json=ENDLESS)
        assert answer.status_code == 503 and "rank 0 has not answered for 4 s" in answer.text
        assert server.process.wait(30) == 1
        wait_for(lambda: all(map(has_ended, everyone)), 20)


def test_a_killed_rank_ends_the_server_and_fails_every_request(tiny_llama):
    with serve(tiny_llama, "--tp", 2, *FLAGS) as server, ThreadPoolExecutor(12) as clients:
        (rank,) = find_ranks(server.worker)
        sockets = [each for process in (server.worker, rank) for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        answers = [clients.submit(server.http.post, "/generate", json=ENDLESS) for _ in range(12)]
        wait_for(lambda: server.num_requests() == 12)
        began = time.monotonic()
        rank.kill()
        for answer in answers:
            assert answer.result().status_code == 503 and "rank 1 ended unexpectedly" in answer.result().text
        print(f"12 requests failed within {time.monotonic() - began:.1f} s")
        assert server.process.wait(30) == 1
        assert "radixlm: error: rank 1 ended unexpectedly" in server.log() and "Traceback" not in server.log()
        wait_for(lambda: has_ended(server.worker), 20)


def test_no_rank_outlives_a_killed_server(tiny_llama):
    with serve(tiny_llama, "--tp", 2, *FLAGS, wait=False) as server:
        ranks = wait_for(lambda: find_ranks(server.worker))
        server.process.kill()
        wait_for(lambda: all(map(has_ended, [server.worker, *ranks])), 20)


def test_two_machines_end_together(tiny_llama):
    flags = [*FLAGS, "--tp", "2", "--nnodes", "2", "--dist-init-addr", free_address()]
    command = [sys.executable, "-m", "radixlm", "serve", tiny_llama, *flags, "--node-rank", "1"]
    with subprocess.Popen(command) as second:
        try:
            with serve(tiny_llama, *flags) as server:
                assert len(server.generate(text="Hi", sampling_params={"max_new_tokens": 1})["output_ids"]) == 1
                server.process.terminate()
                assert server.process.wait(30) == 0 and second.wait(30) == 0
        finally:
            second.kill()


def test_torchrun(tiny_llama, tmp_path):
    (_, master), (_, port) = free_address().split(":"), free_address().split(":")
    launcher = ["torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", master]
    command = [sys.executable, "-m", *launcher, "-m", "radixlm", "serve", tiny_llama, "--pp", "2", "--port", port]
    body = {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 4, "temperature": 0}}

    def ask():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return httpx.post(f"http://127.0.0.1:{port}/generate", json=body, timeout=120).json().get("output_ids")

    with subprocess.Popen([*command, *FLAGS], cwd=tmp_path) as process:
        try:
            with Engine(model_path=tiny_llama, **SETTINGS) as engine:
                assert wait_for(ask) == engine.generate(**body)["output_ids"]
            everyone = psutil.Process(process.pid).children(recursive=True)
        finally:
            os.kill(process.pid, signal.SIGTERM)
    wait_for(lambda: all(map(has_ended, everyone)), 30)
