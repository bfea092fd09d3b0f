"""Prometheus metrics under SGLang's names. They are counted in the HTTP process, from the outputs that it gets anyway.

The counts are plain numbers, which prometheus-client reads at each scrape: its own histograms take a lock for every
observation, and cannot count several tokens in one.
"""

from __future__ import annotations

import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString
from starlette.exceptions import HTTPException

from radixlm import types
from radixlm.server.exchange import frontend_of, status_of
from radixlm.types import Event, Output, Status

COUNTERS = {
    "prompt_tokens": "Prompt tokens of the requests that have started.",
    "cached_tokens": "Those of them that came from the prefix cache.",
    "generation_tokens": "Generated tokens.",
    "num_requests": "Requests that have ended.",
    "num_aborted_requests": "Those of them that were aborted, turned away or failed.",
    "num_so_requests": "Those of them that had structured output.",
}
HISTOGRAMS = {
    "queue_time_seconds": "From a request's arrival to its first step.",
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "From one token to the next.",
    "e2e_request_latency_seconds": "From a request's arrival to its end.",
}
BOUNDS = [digits * 10**exponent / 10**4 for exponent in range(6) for digits in (10, 15, 20, 30, 50, 70)]  # 1 ms up
NUM_RECENT = 1000  # requests that the hit rate and the retractions are taken over

routes = APIRouter()


@routes.get("/metrics")
async def scrape(request: Request) -> Response:
    frontend = frontend_of(request)
    if not frontend.args.enable_metrics or not isinstance(metrics := frontend.router.observer, Metrics):
        raise HTTPException(404, "metrics are off; start the server with --enable-metrics")
    metrics.status = await status_of(frontend)
    return Response(generate_latest(metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.sum = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        """`count` equal observations that took this long together."""
        self.counts[bisect_left(BOUNDS, seconds / count)] += count
        self.sum += seconds


@dataclass(slots=True)
class _Progress:
    request: types.Request
    arrived_at: float
    last_token_at: float = 0.0


class Metrics:
    """The router's observer, and a Prometheus collector."""

    status: Status  # for the gauges

    def __init__(self, model_name: str, num_pool_tokens: int) -> None:
        self._model_name = model_name
        self._num_pool_tokens = num_pool_tokens
        self._began = time.monotonic()
        self._counts: Counter[str] = Counter()
        self._histograms = {name: _Histogram() for name in HISTOGRAMS}
        self._progress: dict[str, _Progress] = {}
        self._recent: deque[tuple[int, int, int]] = deque(maxlen=NUM_RECENT)  # prompt and cached tokens, retractions

    def submitted(self, requests: Sequence[types.Request]) -> None:
        now = time.monotonic()
        self._progress |= {request.rid: _Progress(request, now) for request in requests}

    def received(self, events: list[Event]) -> None:
        now, num_tokens = time.monotonic(), 0
        add_gaps = self._histograms["inter_token_latency_seconds"].add
        for output in events:
            if isinstance(output, Output) and (progress := self._progress.get(output.rid)):
                num_gaps = len(output.token_ids)
                num_tokens += num_gaps
                if output.times:
                    self._start(progress, output, *output.times)
                    num_gaps -= 1
                if num_gaps > 0:
                    add_gaps(now - progress.last_token_at, num_gaps)
                progress.last_token_at = now
                if output.finish:
                    self._end(self._progress.pop(output.rid), output, output.finish.reason == "abort", now)
        self._counts["generation_tokens"] += num_tokens

    def read_totals(self) -> dict[str, float]:
        """For the live page, which takes their differences."""
        firsts, gaps = (self._histograms[f"{name}_seconds"] for name in ("time_to_first_token", "inter_token_latency"))
        return {
            "since": self._began,
            "prompt_tokens": self._counts["prompt_tokens"],
            "cached_tokens": self._counts["cached_tokens"],
            "first_token_seconds": firsts.sum,
            "num_first_tokens": sum(firsts.counts),
            "gap_seconds": gaps.sum,
            "num_gaps": sum(gaps.counts),
        }

    def collect(self) -> Iterator[Metric]:
        own = {"model_name": self._model_name}
        for name, meaning in COUNTERS.items():
            counter = CounterMetricFamily(f"sglang:{name}", meaning, labels=list(own))
            counter.add_metric([self._model_name], self._counts[name])
            yield counter
        for name, meaning in HISTOGRAMS.items():
            found, histogram = (
                self._histograms[name],
                HistogramMetricFamily(f"sglang:{name}", meaning, labels=list(own)),
            )
            bounds = [*map(floatToGoString, BOUNDS), "+Inf"]
            histogram.add_metric(
                [self._model_name], list(zip(bounds, accumulate(found.counts), strict=True)), found.sum
            )
            yield histogram
        labels = {**own, "engine_type": "unified", "tp_rank": "0", "pp_rank": "0"}
        for name, value, meaning in self._gauges():
            gauge = GaugeMetricFamily(f"sglang:{name}", meaning, labels=list(labels))
            gauge.add_metric(list(labels.values()), value)
            yield gauge

    def _gauges(self) -> list[tuple[str, float, str]]:
        status = self.status
        num_prompt, num_cached, num_retractions = map(sum, zip((0, 0, 0), *self._recent, strict=True))
        return [
            ("num_replicas", len(status.shares) or 1, "Replicas that are serving."),
            ("num_running_reqs", status.num_running, "Running requests."),
            ("num_queue_reqs", status.num_waiting, "Requests that wait for room."),
            ("num_grammar_queue_reqs", status.num_compiling, "Requests that wait for their grammar."),
            ("num_used_tokens", status.num_used_tokens, "Tokens of the KV pool that running requests hold."),
            ("max_total_num_tokens", self._num_pool_tokens, "Tokens that the KV pool can hold."),
            ("token_usage", status.num_used_tokens / self._num_pool_tokens, "The share of the KV pool in use."),
            ("gen_throughput", status.tokens_per_second if status.num_running else 0, "Tokens generated a second."),
            ("cache_hit_rate", num_cached / max(num_prompt, 1), "The cached share of recent requests' prompts."),
            ("num_retracted_reqs", num_retractions, "Retractions of recent requests."),
            ("spec_accept_length", (status.accept_lengths or (0, 0))[1], "Tokens a request got from a recent step."),
        ]

    def _start(self, progress: _Progress, output: Output, admitted_at: float, first_token_at: float) -> None:
        self._counts.update(prompt_tokens=len(progress.request.prompt), cached_tokens=output.num_cached_tokens)
        self._histograms["queue_time_seconds"].add(admitted_at - progress.arrived_at)
        if output.token_ids:
            self._histograms["time_to_first_token_seconds"].add(first_token_at - progress.arrived_at)
        progress.last_token_at = first_token_at

    def _end(self, progress: _Progress, output: Output, is_aborted: bool, now: float) -> None:
        request = progress.request
        self._counts.update(num_requests=1, num_aborted_requests=is_aborted, num_so_requests=bool(request.grammar))
        if not is_aborted:
            self._histograms["e2e_request_latency_seconds"].add(now - progress.arrived_at)
            self._recent.append((len(request.prompt), output.num_cached_tokens, output.num_retractions))
