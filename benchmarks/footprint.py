"""Measure `radixlm serve` on a CPU: the time to its first token, its memory, and the processor time it uses at idle.

    python benchmarks/footprint.py [MODEL] [FLAG ...]

The server starts once with an empty cache folder, and then five times with the kernels that the first start left.
Download the model beforehand. Memory is the resident size of all the server's processes, after 16 requests of 128
tokens in and 32 out.
"""

import argparse
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import psutil
from huggingface_hub.constants import HF_HOME
from workloads import uniform

MB, GIB = 10**6, 1 << 30
IDLE_SECONDS = 5
NUM_WARM_STARTS = 5


def ask(port, path, body=None):
    request = Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    with build_opener(ProxyHandler({})).open(request) as response:
        return json.load(response)


@contextmanager
def serve(model, flags, cache):
    """A server that has given its first token: its processes, its port, and the seconds that took."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--device", "cpu", "--port", str(port), "--log-level", "error", *flags]
    env = os.environ | {"XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME}
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "radixlm", "serve", model, *options], env=env) as server:
        try:
            while not has_replied(port):
                if server.poll() is not None:
                    sys.exit("the server did not start")
                time.sleep(0.02)
            parent = psutil.Process(server.pid)
            yield [parent, *parent.children(recursive=True)], port, time.perf_counter() - start
        finally:
            server.terminate()


def has_replied(port):
    try:
        return ask(port, "/generate", {"text": "The capital of France is", "sampling_params": {"max_new_tokens": 1}})
    except (URLError, ConnectionError):
        return False


def measure_memory(processes, port):
    [(prompts, sampling)] = uniform(random.Random(0), 16, 128, 32)
    ask(port, "/generate", {"input_ids": prompts, "sampling_params": sampling})
    info = ask(port, "/server_info")
    usage = info["internal_states"][0]["memory_usage"]
    num_tokens = sum(len(prompt) + params["max_new_tokens"] for prompt, params in zip(prompts, sampling, strict=True))
    weights, cache = usage["weight"] * GIB, usage["kvcache"] * GIB * num_tokens / info["max_total_num_tokens"]
    resident = sum(process.memory_info().rss for process in processes)
    return {"resident": resident, "weights": weights, "KV in use": cache, "the rest": resident - weights - cache}


def measure_idling(processes):
    def count_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = count_seconds()
    time.sleep(IDLE_SECONDS)
    return (count_seconds() - before) / IDLE_SECONDS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="for the server")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as cache:
        with serve(args.model, args.flags, cache) as (_, _, seconds):
            print(f"no compiled kernels: first token after {seconds:.1f} s")
        times = []
        for _ in range(NUM_WARM_STARTS):
            with serve(args.model, args.flags, cache) as (_, _, seconds):
                times.append(seconds)
        print(f"kernels cached: first token after {statistics.median(times):.2f} s, and at most {max(times):.2f} s")
        with serve(args.model, args.flags, cache) as (processes, port, _):
            memory = ", ".join(f"{part} {size / MB:.0f}" for part, size in measure_memory(processes, port).items())
            print(f"MB: {memory}; {measure_idling(processes):.1%} of a core at idle")


if __name__ == "__main__":
    main()
