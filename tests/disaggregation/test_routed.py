"""Real servers behind the real sglang-router, against one server alone.

`make test-slow` installs it in the folder `router` of the virtual environment; RADIXLM_ROUTER may name another.
`RADIXLM_ROUTED_MODELS=smollm2,qwen3-moe,deepseek-v3` chooses the models, each of which starts two servers.
"""

import os
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import httpx
import pytest
from disaggregation.test_disaggregation import GREEDY, assert_same, free_port, prompt
from families import list_cases
from huggingface_hub import snapshot_download
from serving import KEY, events, serve, wait_for

FOLDER = os.environ.get("RADIXLM_ROUTER", str(Path(sys.prefix, "router")))
IS_INSTALLED = Path(FOLDER, "sglang_router").is_dir() or find_spec("sglang_router")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not IS_INSTALLED, reason="run `make test-slow`")]

MODELS = os.environ.get("RADIXLM_ROUTED_MODELS", "deepseek-v3").split(",")
FLAGS = ("--dtype", "float32", "--max-total-tokens", 2048, "--max-running-requests", 8)
FLAGS += ("--disaggregation-timeout", 5)


@contextmanager
def deploy(folder, num_prefills=1, key=KEY):
    """The router's client, the prefill servers and the decode server."""
    with ExitStack() as stack:
        ports = [free_port() for _ in range(num_prefills)]
        roles = [("prefill", "--disaggregation-bootstrap-port", port) for port in ports] + [("decode",)]
        starts = [serve(folder, *FLAGS, "--disaggregation-mode", *role, wait=False, key=key) for role in roles]
        servers = [stack.enter_context(start) for start in starts]
        *prefills, decode = servers
        for server in servers:
            wait_for(lambda server=server: server.health() == 200)

        command = ["--pd-disaggregation", "--decode", decode.url, "--policy", "round_robin"]
        command += ["--api-key", key] if key else []
        command += [
            part for server, port in zip(prefills, ports, strict=True) for part in ("--prefill", server.url, port)
        ]
        command += ["--host", "127.0.0.1", "--port", port := free_port(), "--log-level", "error"]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        command = [sys.executable, "-m", "sglang_router.launch_router", *map(str, command)]
        env = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONPATH": FOLDER}
        router = stack.enter_context(subprocess.Popen(command, env=env))
        stack.callback(router.kill)
        headers = {"Authorization": f"Bearer {KEY}"}
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120))

        def is_ready():
            assert router.poll() is None
            with suppress(httpx.TransportError):
                return sum(worker["is_healthy"] for worker in http.get("/workers").json()["workers"]) == len(servers)

        wait_for(is_ready)
        yield http, prefills, decode


def post(http, path, **body):
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("model", MODELS)
def test_a_routed_request_gets_what_one_server_gives(model, tmp_path):
    if model == "smollm2":
        tmp_path = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    else:
        list_cases()[model](tmp_path)
    with deploy(tmp_path, key=None) as (http, (alone,), decode):
        call = {"sampling_params": GREEDY | {"max_new_tokens": 16}, "return_logprob": True, "logprob_start_len": 0}
        text = "The capital of France is Paris, and the capital of Italy is"
        reply, expected = post(http, "/generate", text=text, **call), alone.generate(text=text, cache_salt="x", **call)
        assert_same(reply, expected)
        page_size = decode.http.get("/get_server_info").json()["page_size"]
        assert reply["meta_info"]["cached_tokens"] == (reply["meta_info"]["prompt_tokens"] - 1) // page_size * page_size

        prompts = [prompt(seed, 40 + seed) for seed in range(3)]
        together = post(http, "/generate", input_ids=prompts, **call)
        for reply, expected in zip(together, alone.generate(input_ids=prompts, cache_salt="x", **call), strict=True):
            assert_same(reply, expected)
        with http.stream("POST", "/generate", json={"input_ids": prompts[-1], "stream": True, **call}) as response:
            assert_same(list(events(response))[-1], expected)

        common = {"model": str(tmp_path), "temperature": 0, "max_tokens": 8, "n": 2}
        for path, body in (
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Name three colours, please."}]}),
            ("/v1/completions", {"prompt": "Once upon a time, far away", "echo": True}),
        ):
            reply, expected = (
                post(http, path, **body, **common),
                post(alone.http, path, **body, **common, cache_salt="x"),
            )
            assert reply["choices"] == expected["choices"] and reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_prefill_server_is_killed_under_load_and_another_hangs(tiny_llama):
    """The router retries on the other one, and the decode server keeps nothing of the requests that failed."""
    with deploy(tiny_llama, num_prefills=2) as (http, (victim, survivor), decode), ThreadPoolExecutor(16) as clients:

        def ask(seed):
            body = {"input_ids": prompt(seed, random.Random(seed).randrange(50, 200)), "sampling_params": GREEDY}
            began = time.monotonic()
            return body, http.post("/generate", json=body), time.monotonic() - began

        pending = [clients.submit(ask, seed) for seed in range(200)]
        pending[60].result()
        victim.worker.suspend()  # so that more requests fail together than the router's circuit breaker allows
        time.sleep(2)
        victim.worker.kill()
        victim.process.kill()
        bodies, responses, seconds = zip(*(one.result() for one in pending), strict=True)
        statuses = Counter(response.status_code for response in responses)
        print(f"statuses {statuses}; slowest {max(seconds):.1f} s")

        expected = survivor.generate(input_ids=[b["input_ids"] for b in bodies], sampling_params=GREEDY, cache_salt="x")
        for response, reply in zip(responses, expected, strict=True):
            assert response.status_code >= 500 or response.json()["output_ids"] == reply["output_ids"]
        assert statuses[200] >= 200 - 16 and "Lost the prefill server" in decode.log()

        port = survivor.http.get("/get_server_info").json()["disaggregation_bootstrap_port"]
        survivor.worker.suspend()
        fields = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": 1}
        assert decode.http.post("/generate", json={"input_ids": prompt(0), **fields}).status_code in (502, 504)
        wait_for(lambda: not decode.num_requests())
        assert decode.http.get("/get_load").json()[0]["num_tokens"] == 0
