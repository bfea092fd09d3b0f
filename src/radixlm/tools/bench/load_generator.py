"""Sends requests at their arrival times, and computes throughput and latency statistics (TTFT, TPOT, ITL)."""

from __future__ import annotations

import asyncio
import gc
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from radixlm.errors import EngineError
from radixlm.tools import reports
from radixlm.tools.bench.backends import TimedRequest
from radixlm.tools.client import Client

if TYPE_CHECKING:
    from radixlm.text.tokenizer import Tokenizer

STATISTICS: dict[str, Callable[[Any], Any]] = {
    "mean": np.mean,
    "median": np.median,
    "std": np.std,
    "p95": lambda values: np.percentile(values, 95),
    "p99": lambda values: np.percentile(values, 99),
    "max": np.max,
}


def send_all(
    client: Client,
    requests: Sequence[TimedRequest],
    arrivals: Sequence[float] | None = None,
    max_concurrency: int | None = None,
    *,
    hidden: bool = False,
) -> float:
    """Send each request at its arrival time, or once concurrency allows. Returns the run's duration in seconds.

    An agent's first request stands for all its turns, and counts against the concurrency until the last has ended.
    """
    room = asyncio.Semaphore(max_concurrency or len(requests))

    async def send(request: TimedRequest) -> None:
        await request.send(client)
        last = request
        for turn in request.prompt.later_turns:
            if last.error:
                break
            await asyncio.sleep(turn.pause)
            request.later_turns.append(last := last.follow(turn))
            await last.send(client)
        room.release()
        bar.update()

    async def dispatch() -> float:
        began = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for request, arrival in zip(requests, arrivals or [0.0] * len(requests), strict=True):
                if (delay := began + arrival - time.perf_counter()) > 0:  # by the clock, so that delays do not add up
                    await asyncio.sleep(delay)
                await room.acquire()
                tasks.create_task(send(request))
        return time.perf_counter() - began

    gc.freeze()  # a collection that walked the data set would pass for the server's latency
    try:
        with reports.progress(len(requests), "Requests", hidden=hidden) as bar:
            return client.run(dispatch())
    finally:
        gc.unfreeze()


def require_success(requests: Sequence[TimedRequest], what: str) -> None:
    if all(request.error for request in requests):
        raise EngineError(f"{what} failed: {requests[0].error}")


def summarize(
    requests: Sequence[TimedRequest], seconds: float, tokenizer: Tokenizer
) -> tuple[reports.Result, reports.Result]:
    """The statistics of the requests that succeeded, and the details of every request."""
    texts = ["".join(request.pieces) for request in requests]
    recounts = list(map(len, tokenizer.encode(texts, add_special_tokens=False)))
    counts = list(map(_count_output, requests, recounts))
    done = [(request, count) for request, count in zip(requests, counts, strict=True) if not request.error]
    num_input = sum(request.prompt.num_tokens for request, _ in done)
    durations = {
        "e2e_latency": [request.latency for request, _ in done],
        "ttft": [request.ttft for request, _ in done],
        "tpot": [(request.latency - request.ttft) / (count - 1) for request, count in done if count > 1],
        "itl": [gap for request, _ in done for gap in request.gaps],
    }
    figures = {
        "duration": seconds,
        "completed": len(done),
        "failed": len(requests) - len(done),
        "total_input_tokens": num_input,
        "total_output_tokens": sum(counts),
        "total_output_tokens_retokenized": sum(n for n, each in zip(recounts, requests, strict=True) if not each.error),
        "request_throughput": len(done) / seconds,
        "input_throughput": num_input / seconds,
        "output_throughput": sum(counts) / seconds,
        "total_throughput": (num_input + sum(counts)) / seconds,
        "concurrency": sum(durations["e2e_latency"]) / seconds,
    }
    for name, values in durations.items():
        milliseconds = 1000 * np.array(values or [0.0])
        figures |= {f"{kind}_{name}_ms": float(compute(milliseconds)) for kind, compute in STATISTICS.items()}
    details = {
        "input_lens": [request.prompt.num_tokens for request in requests],
        "output_lens": counts,
        "ttfts": [request.ttft for request in requests],
        "itls": [request.gaps for request in requests],
        "generated_texts": texts,
        "errors": [request.error for request in requests],
    }
    return figures, details


def read_state(client: Client) -> reports.Result:
    """The first of `/get_server_info`'s internal states, which has recent throughput and accept length."""
    info = client.describe("/get_server_info")
    states = (info.get("decode") or [info])[0].get("internal_states")
    return dict(states[0]) if states else {}


def find_placeholder(client: Client) -> str | None:
    """The server's image placeholder, if it reports one."""
    found: str | None = client.describe("/tokenizer_info").get("placeholders", {}).get("image")
    return found


def _count_output(request: TimedRequest, recount: int) -> int:
    if request.error:
        return 0
    if request.num_tokens is not None:
        return request.num_tokens
    return request.prompt.num_output_tokens if request.settings.ignore_eos else recount
