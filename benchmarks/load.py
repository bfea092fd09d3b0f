"""How the server bears size: costs at ten times the usual, refusals, stalled clients and a thousand streams.

    python benchmarks/load.py [growth] [collection] [routes] [refusals] [stalls] [streams]

It serves a tiny random model, so that the model's own cost hides nothing. It needs the tests' dependencies.
"""

import asyncio
import gc
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import crowds
import scaling
from serving import serve, wait_for
from tiny import make_checkpoint

import radixlm

CONTEXT = 131072


def table(*header):
    print("\n| " + " | ".join(header) + " |\n|---|" + "--:|" * (len(header) - 1))
    return lambda *cells: print("| " + " | ".join(cells) + " |", flush=True)


def cpu_seconds(server):
    """Of the HTTP process."""
    return sum(psutil.Process(server.process.pid).cpu_times()[:2])


def measure_growth():
    def cost(case, size):
        work, num_units = case(size)
        began = time.process_time()
        work()
        return 1e6 * (time.process_time() - began) / num_units

    row = table("What grows", "Usual size", "Unit", "µs a unit", "At ten times", "Ratio")
    gc.collect()
    gc.freeze()  # as the server does
    for name, (case, size, unit) in scaling.CASES.items():
        usual, large = (min(cost(case, each) for _ in range(2)) for each in (size, 10 * size))
        row(name, f"{size:,}", unit, f"{usual:.3g}", f"{large:.3g}", f"{large / usual:.2f}")
    gc.unfreeze()


def measure_collection(model):
    def collect():
        gc.collect()
        began = time.process_time()
        gc.collect()
        return f"{1000 * (time.process_time() - began):.0f}"

    row = table("Nodes in the tree", "A full collection in `Engine`, ms", "After `gc.freeze()`")
    with radixlm.Engine(model_path=model, max_total_tokens=1024):
        for size in 5000, 50_000:
            gc.freeze()
            scheduler = scaling.grow_tree(size)
            frozen = collect()
            gc.unfreeze()
            row(f"{len(scheduler.cache.tree.idle):,}", collect(), frozen)
            del scheduler


def measure_routes(server):
    """The HTTP process's CPU time, which is all that differs between the routes."""

    def cost(path, num_prompt_tokens, num_tokens, count, **fields):
        before = cpu_seconds(server)
        for _ in range(count):
            body = crowds.make_body(path, "a" * num_prompt_tokens, num_tokens, **fields)
            with server.http.stream("POST", path, json=body) as response:
                response.raise_for_status()
                sum(map(len, response.iter_raw()))
        return 1e6 * (cpu_seconds(server) - before) / count

    row = table("Stream", "µs a token, of 1,000", "Of 10,000", "µs a prompt token, of 1,000", "Of 10,000")
    for path, num_top in [*((path, 0) for path in crowds.ROUTES), ("/generate", 5), ("/v1/chat/completions", 5)]:
        outputs = [cost(path, 1, size, 10_000 // size // 3 or 1, num_top=num_top) / size for size in (1000, 10_000)]
        prompts = [cost(path, size, 1, 50) / size for size in (1000, 10_000)]
        row(f"`{path}`" + ", top 5" * bool(num_top), *(f"{each:.3g}" for each in outputs + prompts))


async def measure_refusals(server):
    row = table("Beyond the limit on", "MiB", "Refused in, s", "CPU time, s", "Another stream's longest pause, s")
    async with crowds.connect(server) as session:
        for name, (path, make, _) in crowds.list_excesses(CONTEXT).items():
            body, times, before = make(), [], cpu_seconds(server)
            async with session.post("/v1/completions", json=crowds.make_body("/v1/completions", "a", 100_000)) as other:

                async def listen(stream=other.content, times=times):
                    async for _ in stream.iter_any():
                        times.append(time.perf_counter())

                listener, began = asyncio.create_task(listen()), time.perf_counter()
                status, _ = await crowds.post(session, path, body)
                ended, spent = time.perf_counter(), cpu_seconds(server) - before
                await asyncio.sleep(0.1)
                listener.cancel()
            assert status in (400, 413), (name, status)
            pause = max(b - a for a, b in zip([began, *times], [*times, time.perf_counter()], strict=True))
            row(name, f"{len(body) / 2**20:.1f}", f"{ended - began:.2f}", f"{spent:.2f}", f"{pause:.2f}")


def measure_stalls(server):
    row = table("A client stops reading 16 x 8,000 tokens", "The HTTP process grows by, MiB")
    process = psutil.Process(server.process.pid)
    for path in crowds.ROUTES:
        before = process.memory_info().rss
        clients = [crowds.stall(server, path, crowds.make_body(path, "a", 8000)) for _ in range(16)]
        wait_for(lambda: time.sleep(0.5) or not server.num_requests(), 600)
        row(f"`{path}`", f"{(process.memory_info().rss - before) / 2**20:.1f}")
        for client in clients:
            client.close()


async def measure_streams(server):
    row = table("Streams of 32 tokens, open at once", "All finish in, s", "ms a stream")
    for count in 100, 1000:
        began = time.perf_counter()
        assert await crowds.open_streams(server, count, 32) == count
        seconds = time.perf_counter() - began
        row(f"{count:,}", f"{seconds:.2f}", f"{1000 * seconds / count:.1f}")


if __name__ == "__main__":
    served = {
        "routes": measure_routes,
        "refusals": measure_refusals,
        "stalls": measure_stalls,
        "streams": measure_streams,
    }
    with TemporaryDirectory() as folder:
        model = make_checkpoint(folder, max_position_embeddings=CONTEXT)
        local = {"growth": measure_growth, "collection": partial(measure_collection, model)}
        for name in sys.argv[1:] or [*local, *served]:
            if name in local:
                local[name]()
                continue
            with serve(model, "--device", "cpu", "--max-total-tokens", 2 * CONTEXT) as server:
                if coroutine := served[name](server):
                    asyncio.run(coroutine)
