"""How much one heavy or careless client costs the others, on trained models with default settings.

    python benchmarks/isolation.py [CASE ...]

While each case runs, another client asks for one token ten times a second. The table gives that client's worst latency,
how far the resident memory of all the server's processes rose, and how soon the server was idle once the heavy client
had left. The exit status is 1 if a latency was over 2 s. It needs aiohttp.
"""

import asyncio
import base64
import io
import itertools
import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory
from typing import NamedTuple

import aiohttp
import numpy as np
import psutil
from PIL import Image

TEXT_MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
MAX_LATENCY = 2.0
MAX_SECONDS_TO_IDLE = 30
IDLE_CORES = 0.1
MIB = 1 << 20


class Case(NamedTuple):
    title: str
    seconds: float  # after which the heavy clients leave, if they have not been answered
    make_bodies: Callable  # each is sent by a client of its own, all at once
    path: str = "/generate"
    model: str = TEXT_MODEL
    stalls: bool = False  # the clients never send the last byte


def generation(**params):
    return [{"text": "Once upon a time", "sampling_params": {"max_new_tokens": 200, "ignore_eos": True, **params}}]


def logprobs():
    """Of 1,024 chosen tokens, at each of 2,000 positions."""
    wanted = {"return_logprob": True, "logprob_start_len": 0, "token_ids_logprob": list(range(1024))}
    return [{"input_ids": list(range(1000, 3000)), "sampling_params": {"max_new_tokens": 1}, **wanted}]


def picture(image):
    image.save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    return {"text": "<image>What is this?", "image_data": data, "sampling_params": {"max_new_tokens": 1}}


def palette_pictures():
    """Each is 10 KiB as a file, and 183 MiB as RGB."""
    image = Image.new("P", (8000, 8000))
    return [image.putpalette([shade] * 3) or picture(image) for shade in range(9)]


def noise_picture():
    return [picture(Image.fromarray(np.random.default_rng(0).integers(0, 256, (1024, 1024, 3), np.uint8)))]


CASES = {
    "nothing": Case("No other client", 0, list),
    "tokenize": Case(
        "Two `/tokenize` calls of 2 million CJK characters, abandoned",
        0.5,
        lambda: [{"prompt": text * 500_000} for text in ("水車小屋", "山川草木")],
        "/tokenize",
    ),
    "uploads": Case("Twenty bodies of 31 MiB that stall", 30, lambda: [b" " * (31 * MIB)] * 20, stalls=True),
    "batch": Case(
        "A batch of 30 MiB whose last and shortest text is too long",
        20,
        lambda: [{"text": ["information " * 2500] * 1040 + ["水車" * 4000]}],
    ),
    "logprobs": Case("2 million logprobs", 40, logprobs),
    "grammar": Case(
        "`root ::= root root \\| [a-z ]` with `n: 64`",
        15,
        lambda: generation(n=64, ebnf="root ::= root root | [a-z ]", ignore_eos=False),
    ),
    "samples": Case("`n: 128`", 15, lambda: generation(n=128)),
    "pictures": Case("Nine palette PNGs of 8000x8000", 20, palette_pictures, model=VISION_MODEL),
    "encode": Case("A picture of 17 tiles, abandoned in the encoder", 4, noise_picture, model=VISION_MODEL),
}


@contextmanager
def serve(model):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", "radixlm.launch_server", "--model-path", model, "--port", str(port)]
    with TemporaryDirectory() as folder, psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        try:
            yield process, port
        finally:
            process.terminate()


def measure_processes(server):
    """The resident bytes and the CPU seconds of the server and its children."""
    num_bytes = seconds = 0
    for process in server, *server.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            num_bytes, seconds = num_bytes + process.memory_info().rss, seconds + sum(process.cpu_times()[:2])
    return num_bytes, seconds


async def send_heavy(port, case, body):
    """The reply's status. The reply is read and dropped, so that this process stays free to time the other client."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        head = f"POST {case.path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        writer.write(f"{head}Content-Length: {len(body) + case.stalls}\r\n\r\n".encode())
        for at in range(0, len(body), MIB):
            writer.write(body[at : at + MIB])
            await writer.drain()
        status = (await reader.readline()).split()[1].decode()
        while await reader.read(MIB):
            pass
        return status
    finally:
        writer.transport.abort()


async def ask_for_one_token(session):
    began = time.perf_counter()
    body = {"text": "The capital of France is", "sampling_params": {"max_new_tokens": 1}}
    async with session.post("/generate", json=body, raise_for_status=True) as response:
        await response.read()
    return time.perf_counter() - began


async def wait_until_idle(server):
    for _ in range(2 * MAX_SECONDS_TO_IDLE):
        before = measure_processes(server)[1]
        await asyncio.sleep(0.5)
        if measure_processes(server)[1] - before < 0.5 * IDLE_CORES:
            break


async def run_case(case, server, port, session):
    """Prints its row, and returns the worst latency."""
    bodies = [
        body if isinstance(body, bytes) else json.dumps(body, ensure_ascii=False).encode()
        for body in case.make_bodies()
    ]
    sizes, latencies, is_over = [measure_processes(server)[0]], [], asyncio.Event()

    async def watch_memory():
        while True:
            sizes.append(await asyncio.to_thread(lambda: measure_processes(server)[0]))
            await asyncio.sleep(0.05)

    async def be_other_client():
        while not is_over.is_set():
            await asyncio.sleep(0.1)
            latencies.append(await ask_for_one_token(session))

    watcher, other_client = asyncio.create_task(watch_memory()), asyncio.create_task(be_other_client())
    began, clients = time.perf_counter(), [asyncio.create_task(send_heavy(port, case, body)) for body in bodies]
    if clients:
        await asyncio.wait(clients, timeout=case.seconds)
    seconds = time.perf_counter() - began
    outcomes = Counter("left" if client.cancel() else client.result() for client in clients)
    await asyncio.sleep(2)  # whatever the heavy clients leave behind may still hold the other up
    is_over.set()
    await other_client
    await wait_until_idle(server)
    idle_after = time.perf_counter() - began - seconds - 0.5
    watcher.cancel()

    outcome = ", ".join(name if len(clients) == 1 else f"{name} x {count}" for name, count in outcomes.items())
    cells = (
        f"{max(latencies):.2f}",
        f"{(max(sizes) - sizes[0]) / MIB:,.0f}",
        outcome and f"{outcome} after {seconds:.1f} s",
    )
    print(f"| {case.title} | {' | '.join(cells)} | {idle_after:.0f} |", flush=True)
    return max(latencies)


async def run_cases(cases, server, port):
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
        while True:
            if server.poll() is not None:
                sys.exit("the server did not start")
            with suppress(aiohttp.ClientError):
                await ask_for_one_token(session)
                break
            await asyncio.sleep(0.2)
        return [await run_case(case, server, port, session) for case in cases]


def main(names):
    if unknown := set(names) - CASES.keys():
        sys.exit(f"no case is called {unknown.pop()}; choose from: {' '.join(CASES)}")
    print(f"{os.cpu_count()} cores, with a load of {os.getloadavg()[0]:.1f} before the run\n")
    print("| Heavy client | Worst latency, s | Memory growth, MiB | Outcome | Idle within, s |\n|---|--:|--:|---|--:|")
    latencies = []
    for model, cases in itertools.groupby((CASES[name] for name in names or CASES), lambda case: case.model):
        with serve(model) as (server, port):
            latencies += asyncio.run(run_cases(list(cases), server, port))
    return max(latencies) > MAX_LATENCY


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
