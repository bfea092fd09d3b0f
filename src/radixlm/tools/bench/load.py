"""The load generator, and the statistics of what it timed."""

from __future__ import annotations

import asyncio
import gc
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from radixlm.errors import EngineError
from radixlm.tools import reports
from radixlm.tools.bench.protocols import Exchange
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
    exchanges: Sequence[Exchange],
    arrivals: Sequence[float] | None = None,
    max_concurrency: int | None = None,
    *,
    hidden: bool = False,
) -> float:
    """Send each at its arrival time, or as soon after as there is room. Returns the seconds that it all took."""
    room = asyncio.Semaphore(max_concurrency or len(exchanges))

    async def send(exchange: Exchange) -> None:
        await exchange.send(client)
        room.release()
        bar.update()

    async def dispatch() -> float:
        began = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for exchange, arrival in zip(exchanges, arrivals or [0.0] * len(exchanges), strict=True):
                if (delay := began + arrival - time.perf_counter()) > 0:  # by the clock, so that delays do not add up
                    await asyncio.sleep(delay)
                await room.acquire()
                tasks.create_task(send(exchange))
        return time.perf_counter() - began

    gc.freeze()  # a collection that walked the data set would pass for the server's latency
    try:
        with reports.progress(len(exchanges), "Requests", hidden=hidden) as bar:
            return client.run(dispatch())
    finally:
        gc.unfreeze()


def require_success(exchanges: Sequence[Exchange], what: str) -> None:
    if all(exchange.error for exchange in exchanges):
        raise EngineError(f"{what} failed: {exchanges[0].error}")


def summarize(
    exchanges: Sequence[Exchange], seconds: float, tokenizer: Tokenizer
) -> tuple[reports.Result, reports.Result]:
    """The figures of those that succeeded, and the details of each."""
    texts = ["".join(exchange.pieces) for exchange in exchanges]
    recounts = list(map(len, tokenizer.encode(texts, add_special_tokens=False)))
    counts = list(map(_count_output, exchanges, recounts))
    done = [(exchange, count) for exchange, count in zip(exchanges, counts, strict=True) if not exchange.error]
    num_input = sum(exchange.prompt.num_tokens for exchange, _ in done)
    durations = {
        "e2e_latency": [exchange.latency for exchange, _ in done],
        "ttft": [exchange.ttft for exchange, _ in done],
        "tpot": [(exchange.latency - exchange.ttft) / (count - 1) for exchange, count in done if count > 1],
        "itl": [gap for exchange, _ in done for gap in exchange.gaps],
    }
    figures = {
        "duration": seconds,
        "completed": len(done),
        "failed": len(exchanges) - len(done),
        "total_input_tokens": num_input,
        "total_output_tokens": sum(counts),
        "total_output_tokens_retokenized": sum(
            n for n, each in zip(recounts, exchanges, strict=True) if not each.error
        ),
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
        "input_lens": [exchange.prompt.num_tokens for exchange in exchanges],
        "output_lens": counts,
        "ttfts": [exchange.ttft for exchange in exchanges],
        "itls": [exchange.gaps for exchange in exchanges],
        "generated_texts": texts,
        "errors": [exchange.error for exchange in exchanges],
    }
    return figures, details


def read_state(client: Client) -> reports.Result:
    """What an SGLang server says of its latest steps."""
    info = client.describe("/get_server_info")
    states = (info.get("decode") or [info])[0].get("internal_states")
    return dict(states[0]) if states else {}


def find_placeholder(client: Client) -> str | None:
    """What stands for a picture in the server's prompts, if it says."""
    found: str | None = client.describe("/tokenizer_info").get("placeholders", {}).get("image")
    return found


def _count_output(exchange: Exchange, recount: int) -> int:
    if exchange.error:
        return 0
    if exchange.num_tokens is not None:
        return exchange.num_tokens
    return exchange.prompt.num_output_tokens if exchange.settings.ignore_eos else recount
