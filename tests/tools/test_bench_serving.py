"""The load generator and its datasets, against stand-ins for each kind of server."""

import base64
import io
import json
import threading
import time
from pathlib import Path

import pytest
from PIL import Image
from seeing import as_file, noise
from standins import jsonl, parquet, read_jsonl, stand_in

from radixlm.tools.bench import backends
from radixlm.tools.bench.datasets import BenchPrompt, load_tokenizer
from radixlm.tools.bench.load_generator import summarize

FIXED = "--dataset-name random-ids --random-range-ratio 1 --random-input 6 --random-output 3 --num-prompt 4"
TALKS = [
    {"conversations": [{"from": "human", "value": "q" * size}, {"from": "gpt", "value": "r" * (size + 1)}]}
    for size in (1, 3, 5, 40)
] + [{"conversations": []}]


def answer(call):
    """Three tokens, in the form that the path asks for."""
    if call.path == "/generate":
        metas = [{"completion_tokens": 1}, {"completion_tokens": 3, "finish_reason": {"type": "length"}}]
        return ({"text": text, "meta_info": meta} for text, meta in zip(("a", "abc"), metas, strict=True))
    if call.path.endswith("generate_stream"):
        return ({"text_output": text} for text in "abc")
    if call.path.endswith(("completions", ":predict")):
        choices = [{"delta": {"content": text}} if "chat" in call.path else {"text": text} for text in ("", *"abc")]
        return ({"choices": [choice]} for choice in [*choices, {"finish_reason": "length"}])


@pytest.fixture
def server():
    with stand_in(answer) as server:
        yield server


@pytest.fixture
def command(server, tiny_llama):
    return f"bench serving --base-url {server.url}/v1/ --model {tiny_llama} --output-file out.jsonl --warmup-requests 0"


@pytest.fixture
def sent(radixlm, command, server):
    def run(flags):
        server.calls.clear()
        radixlm(f"{command} --max-concurrency 1 {flags}")
        return server.bodies("/generate")

    return run


@pytest.mark.parametrize(
    ("backend", "path", "fields"),
    [
        ("sglang", "/generate", {"sampling_params": {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}}),
        ("vllm", "/v1/completions", {"max_tokens": 3, "temperature": 0, "ignore_eos": True}),
        ("lmdeploy-chat", "/v1/chat/completions", {"max_tokens": 3, "ignore_eos": True}),
        ("trt", "/v2/models/ensemble/generate_stream", {"max_tokens": 3, "min_length": 3, "end_id": 1048576}),
        ("truss", "/v1/models/model:predict", {"max_tokens": 3, "ignore_eos": True}),
    ],
)
def test_each_backend(radixlm, command, server, backend, path, fields):
    radixlm(
        f"{command} {FIXED} --backend {backend} --output-details --header X-Team=a=b --extra-request-body", '{"x":1}'
    )
    calls = [call for call in server.calls if call.path == path]
    assert [call.body.items() >= (fields | {"stream": True, "x": 1}).items() for call in calls] == [True] * 4
    assert {(call.headers["authorization"], call.headers["x-team"]) for call in calls} == {("Bearer secret", "a=b")}
    (result,) = read_jsonl("out.jsonl")
    assert (result["completed"], result["total_input_tokens"], result["total_output_tokens"]) == (4, 24, 12)
    assert (result["generated_texts"], list(map(len, result["itls"]))) == (["abc"] * 4, [2] * 4)
    contract = "backend dataset_name request_rate max_concurrency sharegpt_output_len random_input_len duration "
    contract += "random_output_len random_range_ratio total_output_tokens_retokenized request_throughput concurrency "
    contract += "input_throughput output_throughput accept_length p95_itl_ms input_lens output_lens ttfts errors"
    times = (f"{a}_{b}_ms" for a in ("mean", "median", "std", "p99") for b in ("e2e_latency", "ttft", "tpot", "itl"))
    assert result.keys() >= {*contract.split(), *times}


def test_the_figures_follow_from_the_times_of_the_events(monkeypatch, tiny_llama):
    monkeypatch.setattr(backends, "perf_counter", iter([2.0, 5.0, 6.0]).__next__)
    exchange, failed = (backends.Generate(BenchPrompt("p", 7, 9), backends.RunSettings()) for _ in range(2))
    for text, count in ("", 1), ("a", 2), ("abcd", 5), ("abcde", 6):  # the first token is half a character
        exchange.take(json.dumps({"text": text, "meta_info": {"completion_tokens": count}}).encode())
    exchange.latency, failed.error = 7.0, "refused"
    figures, _ = summarize([exchange, failed], 10.0, load_tokenizer(str(tiny_llama)))
    assert exchange.gaps == [1.0] * 4
    expected = {"mean_ttft_ms": 2000, "mean_tpot_ms": 1000, "p99_e2e_latency_ms": 7000, "concurrency": 0.7, "failed": 1}
    expected |= {"input_throughput": 0.7, "output_throughput": 0.6, "total_output_tokens_retokenized": 5}
    assert {key: figures[key] for key in expected} == pytest.approx(expected)


def test_failures_are_counted_and_left_out(radixlm, refusal, command, server):
    started = {"text": "a", "meta_info": {"completion_tokens": 1}}
    aborted = {"meta_info": {"finish_reason": {"type": "abort"}}}
    streams = [started], [started, {"error": {"message": "boom"}}], [started, aborted], [b"data: {oops\n"]
    faults = iter([(503, {"error": {"message": "full\x1b[2J"}}, {}), *((event for event in own) for own in streams)])
    server.answer = lambda call: next(faults, None) or answer(call) if call.path == "/generate" else None
    radixlm(f"{command} {FIXED} --num-prompts 6 --max-concurrency 1 --output-details")
    (result,) = read_jsonl("out.jsonl")
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (1, 5, 3)
    causes = "503: full[2J", "ended before", "boom", "aborted", "another form", ""
    assert all(cause in error for cause, error in zip(causes, result["errors"], strict=True))
    server.answer = lambda call: (400, {"message": "too long"}, {}) if call.path == "/generate" else None
    assert "the warm-up failed" in refusal(f"{command} {FIXED} --warmup-requests 1")
    assert "too long" in refusal(f"{command} {FIXED}")


def test_concurrency_reaches_its_cap_and_no_further(radixlm, command, server):
    together, running, peaks = threading.Barrier(3, timeout=60), set(), []

    def hold(call):
        if call.path == "/generate":
            running.add(id(call))
            together.wait()
            time.sleep(0.01)
            peaks.append(len(running))
            together.wait()
            running.remove(id(call))
        return answer(call)

    server.answer = hold
    radixlm(f"{command} {FIXED} --num-prompts 9 --max-concurrency 3")
    assert peaks == [3] * 9


def test_arrivals_are_a_poisson_process_or_the_traces(radixlm, command, monkeypatch):
    from radixlm.tools.bench import serving

    def record(client, exchanges, arrivals, *_, **__):
        runs.append((arrivals, [exchange.prompt.content for exchange in exchanges]))
        return 1.0

    runs = []
    monkeypatch.setattr(serving, "send_all", record)
    radixlm(f"{command} {FIXED} --num-prompts 2000 --request-rate 50")
    arrivals = runs[0][0]
    gaps = [b - a for a, b in zip(arrivals, arrivals[1:], strict=False)]  # noqa: RUF007
    assert arrivals[-1] == pytest.approx(40, rel=0.1)
    assert sum(gap < 1 / 50 for gap in gaps) / len(gaps) == pytest.approx(1 - 1 / 2.718, abs=0.04)

    calls = (1500, 600, [1, 3]), (1000, 520, [1, 2])
    rows = [{"timestamp": t, "input_length": n, "output_length": 3, "hash_ids": ids} for t, n, ids in calls]
    Path("trace").write_text(jsonl(rows))
    flags = "--dataset-path trace --use-trace-timestamps --mooncake-slowdown-factor 2 --tokenize-prompt"
    radixlm(f"{command} --dataset-name mooncake {flags}")
    arrivals, (first, second) = runs[1]
    assert (arrivals, len(first), len(second)) == ([0, 1], 520, 600)
    assert first[:512] == second[:512] and first[512:] != second[512:520]


def test_the_best_hit_rate_of_a_trace(radixlm, command):
    calls = [([1, 2], 1024), ([3], 100), ([1, 4], 640), ([1, 2, 5], 1280), ([1, 2], 1024)]
    lines = [{"timestamp": 0, "input_length": size, "output_length": 9, "hash_ids": ids} for ids, size in calls]
    Path("trace").write_text(jsonl(lines))
    radixlm(f"{command} --dataset-name mooncake --dataset-path trace --tokenize-prompt --mooncake-scale 0.125")
    (result,) = read_jsonl("out.jsonl")
    assert result["best_cache_hit_rate"] == (64 + 128 + 127) / (128 + 13 + 80 + 160 + 128)
    assert (result["cached_turns"], result["cache_hit_rate"]) == (3, None)


def test_a_sweep_flushes_between_its_runs_and_is_drawn(radixlm, refusal, command, server):
    server.answer = lambda call: answer(call) or {}
    radixlm(f"{command} {FIXED} --max-concurrency 1 4 --lora-name x y --plot sweep.svg")
    assert [result["max_concurrency"] for result in read_jsonl("out.jsonl")] == [1, 4]
    assert len(server.bodies("/flush_cache")) == 2
    assert {body["lora_path"] for body in server.bodies("/generate")} == {"x", "y"}
    assert "output throughput (tokens/s)" in Path("sweep.svg").read_text()
    Path("other.jsonl").write_text(jsonl([{"batch_size": 1, "latency": 2.0}]))
    assert "numbers that every result has" in refusal("bench plot out.jsonl other.jsonl")
    radixlm("bench plot other.jsonl --x batch_size --y latency --output other.svg")
    assert "latency (s)" in Path("other.svg").read_text()


def test_sharegpt_and_the_text_that_is_cut_from_it(sent, hub):
    def lengths(flags):
        return sorted((len(body["text"]), body["sampling_params"]["max_new_tokens"]) for body in sent(flags))

    files = {"ShareGPT_V3_unfiltered_cleaned_split.json": json.dumps(TALKS).encode(), "other.json": None}
    hub["anon8231489123/ShareGPT_Vicuna_unfiltered"] = files
    assert lengths("") == [(3, 4), (5, 6), (40, 41)]
    Path("own.jsonl").write_text(jsonl(TALKS[:3]))
    assert lengths("--dataset-path own.jsonl --sharegpt-output-len 4 --sharegpt-context-len 8") == [(3, 4)]
    assert {body["text"] for body in sent(f"{FIXED} --dataset-name random --num-prompts 9")} == {"qqqqqq"}
    (body,) = sent(f"{FIXED} --dataset-name random --num-prompts 1 --apply-chat-template")
    assert body["text"] == "<|im_start|>user\nqqqqqq<|im_end|>\n<|im_start|>assistant\n"


def test_the_datasets_that_need_no_download(sent, hub):
    flags = "--dataset-name random-ids --tokenize-prompt --random-input 4 --num-prompts 30"
    ids = [body["input_ids"] for body in sent(flags)]
    assert set(map(len, ids)) == {1, 2, 3, 4}
    assert all(own == [(own[0] + step) % 256 for step in range(len(own))] for own in ids)
    assert (
        ids == [body["input_ids"] for body in sent(flags)] != [body["input_ids"] for body in sent(f"{flags} --seed 2")]
    )

    flags = "--gsp-num-groups 3 --gsp-prompts-per-group 4 --gsp-system-prompt-len 40 --gsp-question-len 20"
    texts = [body["text"] for body in sent(f"--dataset-name generated-shared-prefix {flags}")]
    starts = [text[:20] for text in texts]
    assert (len(set(texts)), sorted(map(starts.count, set(starts)))) == (12, [4, 4, 4])
    assert len(set(starts[:4])) > 1


def test_pictures(sent, hub):
    def size(uri):
        return Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).size

    flags = "--random-image-num-images 2 --random-image-resolution 8x12 --num-prompts 1"
    (body,) = sent(f"{FIXED} --dataset-name random-image {flags}")
    assert (list(map(size, body["image_data"])), body["text"].count("<image>")) == ([(12, 8)] * 2, 2)
    picture = {"bytes": as_file(noise(0, 5, 7)), "path": "a.png"}
    row = {"question": "What is <image 1>?", "options": "[]", "image_1": picture, "image_2": None, "answer": "?"}
    hub["MMMU/MMMU"] = {"Math/test-00000-of-00001.parquet": parquet([row]), "Art/test-00000-of-00001.parquet": None}
    (body,) = sent("--dataset-name mmmu")
    assert (size(body["image_data"][0]), "What is image 1?" in body["text"]) == ((5, 7), True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset-name sharegpt", "use --dataset-name random-ids"),
        ("--dataset-name sharegpt --dataset-path none.json", "none.json cannot be read"),
        ("--backend vllm-chat --tokenize-prompt", "no field for --tokenize-prompt"),
        ("--backend trt --lora-name a", "no field for --lora-name"),
        ("--backend vllm --dataset-name mmmu", "no field for images"),
        ("--use-trace-timestamps", "needs --dataset-name mooncake"),
        ("--dataset-name agents --backend vllm", "use one of sglang"),
        ("--request-rate 0", "--request-rate: must be a number"),
        ("--random-range-ratio nan", "must be a number"),
        ("--sharegpt-output-len 3", "at least 4"),
        ("--extra-request-body []", "a JSON object"),
        ("--output-file .", "cannot be written"),
        ("--plot a.txt", "must end in"),
        ("--tokenizer ./none", "--tokenizer"),
        ("--flush-cache", "answered 404"),
    ],
)
def test_what_cannot_work_is_refused_before_any_load(refusal, command, server, hub, flags, message):
    assert message in refusal(f"{command} {FIXED} {flags}")
    assert not server.bodies("/generate")
