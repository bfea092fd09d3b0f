"""The access log, its counter and the traces of one server, whose collector is a gRPC server in this process."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from serving import serve, wait_for

from radixlm.errors import RequestError
from radixlm.server.access_log import find_cause

SECRET = "my diary"
CHAT = {"model": "any", "messages": [{"role": "user", "content": SECRET}], "max_tokens": 4}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        self.spans += [span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def observed(checkpoint):
    receiver, collector = grpc.server(ThreadPoolExecutor(1)), Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, receiver)
    endpoint = f"127.0.0.1:{receiver.add_insecure_port('127.0.0.1:0')}"
    receiver.start()
    flags = "--max-total-tokens 512 --log-format json --enable-metrics --enable-trace --otlp-traces-endpoint"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        with serve(checkpoint, *flags.split(), endpoint) as server:
            server.spans = collector.spans
            yield server
    receiver.stop(None).wait()


def find_entry(server, request_id):
    entries = [json.loads(line) for line in server.log().splitlines() if line.startswith("{")]
    return next((entry for entry in entries if entry.get("request_id") == request_id), None)


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        ("/v1/chat/completions", CHAT | {"temperature": SECRET}, {}, 400, "temperature"),
        ("/v1/messages", CHAT | {"messages": [{"role": SECRET, "content": SECRET}]}, {}, 400, "messages"),
        ("/generate", {"text": SECRET, "sampling_params": {"regex": f"({SECRET}"}}, {}, 400, "regex"),
        ("/generate", {"text": SECRET * 200}, {}, 400, "text"),
        ("/generate", {"text": SECRET}, {"Authorization": "Bearer wrong"}, 401, "the key is missing"),
        ("/v1/nowhere", {}, {}, 404, "there is no route"),
    ],
)
def test_a_refusal_is_logged_under_its_id_without_the_prompt(observed, path, body, headers, status, cause):
    response = observed.http.post(path, json=body, headers=headers)
    entry = wait_for(lambda: find_entry(observed, response.headers["x-request-id"]), 10)
    assert (response.status_code, entry["status"], entry["path"]) == (status, status, path)
    assert entry["cause"].startswith(cause) and SECRET not in observed.log()
    endpoint = path if status == 400 else "other"
    labels = f'endpoint="{endpoint}",method="POST",status_code="{status}"'
    assert f"sglang:http_responses_total{{{labels}}}" in observed.http.get("/metrics").text


@pytest.mark.parametrize(
    "problem", ["{!r} is not among the tools", "it is `{}`", "the chat template failed: {}", "no good ({})", "'{}"]
)
def test_a_cause_leaves_out_what_the_message_quotes(problem):
    assert "diary" not in find_cause(RequestError("messages", problem.format("it's 'my' \"own\" diary")))


def test_a_valid_request_id_is_echoed_and_a_success_is_not_logged(observed):
    def echo(given):
        return observed.http.post("/v1/chat/completions", json=CHAT, headers={"x-request-id": given}).headers

    assert echo("trip-7")["x-request-id"] == "trip-7" and echo("x" * 200)["x-request-id"].startswith("req_")
    assert find_entry(observed, "trip-7") is None


def test_a_request_has_spans_for_its_phases_in_the_callers_trace(observed):
    trace_id, parent_id = "1f" * 16, "2e" * 8
    headers = {"traceparent": f"00-{trace_id}-{parent_id}-01"}
    reply = observed.http.post("/v1/chat/completions", json=CHAT | {"ignore_eos": True}, headers=headers).json()
    wait_for(lambda: sum(span.trace_id.hex() == trace_id for span in observed.spans) == 4, 30)
    *phases, whole = (span for span in observed.spans if span.trace_id.hex() == trace_id)
    assert [span.name for span in phases] == ["queue", "prefill", "decode"]
    assert whole.parent_span_id.hex() == parent_id and {span.parent_span_id for span in phases} == {whole.span_id}
    times = [whole.start_time_unix_nano, *(span.end_time_unix_nano for span in phases)]
    assert times == sorted(set(times)) and times[-1] == whole.end_time_unix_nano
    counts = {each.key.removeprefix("gen_ai.usage."): each.value.int_value for each in whole.attributes}
    assert (counts["input_tokens"], counts["output_tokens"]) == (reply["usage"]["prompt_tokens"], 4)
    assert SECRET not in str(observed.spans)
