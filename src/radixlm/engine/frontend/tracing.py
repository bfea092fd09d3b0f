"""Exports an OpenTelemetry span for each request, with one child each for its queueing, prefill and decoding.

The spans are built from the times in a request's outputs, so the scheduler's process does nothing for them.
"""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from radixlm.errors import StartupError
from radixlm.types import Event, Finish, Output, Request

try:
    from opentelemetry import context, propagate, trace
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
    from opentelemetry.sdk.resources import SERVICE_NAME, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
except ImportError:
    raise StartupError("--enable-trace needs OpenTelemetry; pip install 'radixlm[tracing]'") from None

PHASES = "queue", "prefill", "decode"


@dataclass(slots=True)
class TracedRequest:
    span: trace.Span
    times: list[int]  # at which each phase began, in nanoseconds of Unix time
    num_output_tokens: int = 0


class RequestTracer:
    """An `Observer` of the engine client. A request's span is a child of the one that is current when it is sent."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        self._tracer, self._model_name = _create_provider(endpoint).get_tracer("radixlm"), model_name
        self._requests: dict[str, TracedRequest] = {}

    def submitted(self, requests: Sequence[Request]) -> None:
        for request in requests:
            span = self._tracer.start_span("request", kind=trace.SpanKind.SERVER, start_time=(now := time.time_ns()))
            if span.is_recording():
                span.set_attribute("gen_ai.request.id", request.rid)
                span.set_attribute("gen_ai.request.model", self._model_name)
                span.set_attribute("gen_ai.usage.input_tokens", len(request.prompt))
                self._requests[request.rid] = TracedRequest(span, [now])

    def received(self, events: list[Event]) -> None:
        for output in events:
            if isinstance(output, Output) and (traced := self._requests.get(output.rid)):
                traced.num_output_tokens += len(output.token_ids)
                if output.times:
                    now, clock = time.time_ns(), time.monotonic()
                    traced.times += [max(now - int((clock - each) * 1e9), traced.times[0]) for each in output.times]
                    traced.span.set_attribute("gen_ai.usage.cache_read.input_tokens", output.num_cached_tokens)
                if output.finish:
                    self._end(self._requests.pop(output.rid), output.finish)

    def _end(self, traced: TracedRequest, finish: Finish) -> None:
        span, times = traced.span, [*traced.times, time.time_ns()]
        for name, start, end in zip(PHASES, times, times[1:], strict=False):
            self._tracer.start_span(name, trace.set_span_in_context(span), start_time=start).end(end)
        span.set_attribute("gen_ai.usage.output_tokens", traced.num_output_tokens)
        span.set_attribute("gen_ai.response.finish_reasons", [finish.reason])
        if finish.status_code:
            span.set_attribute("error.type", str(finish.status_code))
            span.set_status(trace.StatusCode.ERROR)
        span.end(times[-1])


@contextmanager
def continue_trace(headers: Mapping[str, str]) -> Iterator[None]:
    """Makes the span that a `traceparent` header names the current one."""
    token = context.attach(propagate.extract(headers))
    try:
        yield
    finally:
        context.detach(token)


@cache
def _create_provider(endpoint: str) -> TracerProvider:
    """It exports on a thread of its own, and once more when the process exits."""
    exporter: SpanExporter
    url = endpoint if "://" in endpoint else f"http://{endpoint}"
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol == "http/protobuf":
        exporter = over_http.OTLPSpanExporter(url.removesuffix("/v1/traces").rstrip("/") + "/v1/traces")
    else:
        exporter = over_grpc.OTLPSpanExporter(url)
    provider = TracerProvider(resource=Resource.create({SERVICE_NAME: os.environ.get("OTEL_SERVICE_NAME", "radixlm")}))
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider
