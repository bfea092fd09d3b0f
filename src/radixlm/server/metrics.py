"""Prometheus metrics under SGLang's names, computed in the HTTP process from the outputs that it already receives.

Counts are kept as plain numbers and converted at each scrape. prometheus-client's own histograms would take a lock for
every observation, and cannot record several tokens in one call.
"""

import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from radixlm import types
from radixlm.types import Event, Output, Status

COUNTERS = {
    "prompt_tokens": "Prompt tokens of the requests that have started.",
    "cached_tokens": "Prompt tokens that came from the prefix cache.",
    "generation_tokens": "Generated tokens.",
    "num_requests": "Requests that have ended.",
    "num_aborted_requests": "Requests that were aborted, were rejected or failed.",
    "num_so_requests": "Ended requests that had structured output.",
}
HISTOGRAMS = {
    "queue_time_seconds": "Time from a request's arrival to its first step.",
    "time_to_first_token_seconds": "Time from a request's arrival to its first token.",
    "inter_token_latency_seconds": "Time between consecutive output tokens.",
    "e2e_request_latency_seconds": "Time from a request's arrival to its end.",
}
NUM_REPLICAS = "Replicas that are serving."
BUCKETS = [digits * 10**exponent / 10**4 for exponent in range(6) for digits in (10, 15, 20, 30, 50, 70)]  # seconds
NUM_RECENT = 1000  # the cache hit rate and the retraction count cover this many finished requests


class _Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS) + 1)
        self.sum = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        """Record `count` observations of `seconds / count` each."""
        self.counts[bisect_left(BUCKETS, seconds / count)] += count
        self.sum += seconds


@dataclass(slots=True)
class _RequestTimes:
    request: types.Request
    arrived_at: float
    last_token_at: float = 0.0


class Metrics:
    """Observes submitted requests and their outputs, and serves as a Prometheus collector."""

    status: Status | None = None  # the scheduler's state, set before each scrape; None if the model is not loaded

    def __init__(self, model_name: str, num_pool_tokens: int) -> None:
        self._model_name = model_name
        self._num_pool_tokens = num_pool_tokens
        self._started_at = time.monotonic()
        self._counts: Counter[str] = Counter()
        self._histograms = {name: _Histogram() for name in HISTOGRAMS}
        self._times: dict[str, _RequestTimes] = {}
        self._recent: deque[tuple[int, int, int]] = deque(maxlen=NUM_RECENT)  # prompt and cached tokens, retractions

    def restart(self, num_pool_tokens: int) -> None:
        """The model has been loaded, perhaps not for the first time. The counts go on."""
        self._num_pool_tokens = num_pool_tokens
        self._times.clear()

    def submitted(self, requests: Sequence[types.Request]) -> None:
        now = time.monotonic()
        self._times |= {request.rid: _RequestTimes(request, now) for request in requests}

    def received(self, events: list[Event]) -> None:
        now, num_tokens = time.monotonic(), 0
        add_gaps = self._histograms["inter_token_latency_seconds"].add
        for output in events:
            if isinstance(output, Output) and (times := self._times.get(output.rid)):
                num_gaps = len(output.token_ids)
                num_tokens += num_gaps
                if output.times:
                    self._start(times, output, *output.times)
                    num_gaps -= 1
                if num_gaps > 0:
                    add_gaps(now - times.last_token_at, num_gaps)
                times.last_token_at = now
                if output.finish:
                    self._end(self._times.pop(output.rid), output, output.finish.reason == "abort", now)
        self._counts["generation_tokens"] += num_tokens

    def read_totals(self) -> dict[str, float]:
        """Running totals, from which the live page computes rates and averages."""
        firsts, gaps = (self._histograms[f"{name}_seconds"] for name in ("time_to_first_token", "inter_token_latency"))
        return {
            "since": self._started_at,
            "prompt_tokens": self._counts["prompt_tokens"],
            "cached_tokens": self._counts["cached_tokens"],
            "first_token_seconds": firsts.sum,
            "num_first_tokens": sum(firsts.counts),
            "gap_seconds": gaps.sum,
            "num_gaps": sum(gaps.counts),
        }

    def collect(self) -> Iterator[Metric]:
        model_label = {"model_name": self._model_name}
        for name, description in COUNTERS.items():
            counter = CounterMetricFamily(f"sglang:{name}", description, labels=list(model_label))
            counter.add_metric([self._model_name], self._counts[name])
            yield counter
        for name, description in HISTOGRAMS.items():
            found = self._histograms[name]
            histogram = HistogramMetricFamily(f"sglang:{name}", description, labels=list(model_label))
            bounds = [*map(floatToGoString, BUCKETS), "+Inf"]
            histogram.add_metric(
                [self._model_name], list(zip(bounds, accumulate(found.counts), strict=True)), found.sum
            )
            yield histogram
        labels = {**model_label, "engine_type": "unified", "tp_rank": "0", "pp_rank": "0"}
        for name, value, description in self._gauges():
            gauge = GaugeMetricFamily(f"sglang:{name}", description, labels=list(labels))
            gauge.add_metric(list(labels.values()), value)
            yield gauge

    def _gauges(self) -> list[tuple[str, float, str]]:
        status = self.status
        if status is None:
            return [("num_replicas", 0, NUM_REPLICAS)]
        num_prompt, num_cached, num_retractions = map(sum, zip((0, 0, 0), *self._recent, strict=True))
        disk_bytes, max_disk_bytes = status.disk_bytes or (0, 0)
        return [
            ("num_replicas", len(status.shares) or 1, NUM_REPLICAS),
            ("num_running_reqs", status.num_running, "Running requests."),
            ("num_queue_reqs", status.num_waiting, "Requests in the waiting queue."),
            ("num_grammar_queue_reqs", status.num_compiling, "Requests whose grammar is compiling."),
            ("num_used_tokens", status.num_used_tokens, "Tokens of the KV pool that running requests hold."),
            ("max_total_num_tokens", self._num_pool_tokens, "Tokens that the KV pool can hold."),
            ("token_usage", status.num_used_tokens / self._num_pool_tokens, "The share of the KV pool in use."),
            ("hicache_host_used_tokens", status.num_host_tokens, "Tokens in the host tier."),
            ("hicache_host_total_tokens", status.num_host_pool_tokens, "Tokens that the host tier can hold."),
            ("hicache_disk_used_bytes", disk_bytes, "Bytes in the disk tier."),
            ("hicache_disk_total_bytes", max_disk_bytes, "Bytes that the disk tier may hold."),
            ("gen_throughput", status.tokens_per_second if status.num_running else 0, "Generated tokens per second."),
            ("cache_hit_rate", num_cached / max(num_prompt, 1), "The cached share of recent requests' prompts."),
            ("num_retracted_reqs", num_retractions, "Retractions of recent requests."),
            ("spec_accept_length", (status.accept_lengths or (0, 0))[1], "Mean accept length of recent steps."),
        ]

    def _start(self, times: _RequestTimes, output: Output, admitted_at: float, first_token_at: float) -> None:
        self._counts.update(prompt_tokens=len(times.request.prompt), cached_tokens=output.num_cached_tokens)
        self._histograms["queue_time_seconds"].add(admitted_at - times.arrived_at)
        if output.token_ids:
            self._histograms["time_to_first_token_seconds"].add(first_token_at - times.arrived_at)
        times.last_token_at = first_token_at

    def _end(self, times: _RequestTimes, output: Output, is_aborted: bool, now: float) -> None:
        request = times.request
        self._counts.update(num_requests=1, num_aborted_requests=is_aborted, num_so_requests=bool(request.grammar))
        if not is_aborted:
            self._histograms["e2e_request_latency_seconds"].add(now - times.arrived_at)
            self._recent.append((len(request.prompt), output.num_cached_tokens, output.num_retractions))


class MergedMetrics:
    """The metrics of several models as one collector. Prometheus wants each name once, with all its samples."""

    def __init__(self, parts: Sequence[Metrics]) -> None:
        self._parts = parts

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for family in (family for part in self._parts for family in part.collect()):
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        return iter(families.values())
