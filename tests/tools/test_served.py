"""The commands that talk to a real server, and the routes that they and the page read."""

import gzip
import io
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
from seeing import as_file, noise
from serving import wait_for
from standins import jsonl, read_jsonl, stand_in

from radixlm import utils

SHORT = {"max_new_tokens": 8, "ignore_eos": True}
LOAD = "--random-range-ratio 1 --random-input-len 12 --random-output-len 5 --num-prompts 3 --output-file out.jsonl"


def steps_in(path):
    names = [event.get("name", "") for event in json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"]]
    assert {"radixlm::Matmul", "commit", "sample"} <= set(names)
    return [name for name in names if name.startswith("forward ")]


@pytest.mark.parametrize(
    "flags",
    [
        "--dataset-name random-ids --tokenize-prompt --return-logprob --flush-cache",
        "--dataset-name random-ids --disable-stream",
        "--dataset-name random-ids --backend sglang-oai --return-logprob --request-rate 100",
        "--dataset-name random-ids --backend sglang-oai-chat --disable-stream",
        "--dataset-name random-image --random-image-resolution 20x30",
        "--dataset-name random-image --random-image-resolution 20x30 --backend sglang-oai-chat",
    ],
)
def test_bench_serving(radixlm, served, flags):
    assert re.search(r"Successful requests: +3", radixlm(f"bench serving --port {served.port} {LOAD} {flags}"))
    (result,) = read_jsonl("out.jsonl")
    assert result["total_output_tokens"] == 15
    assert 0 < result["median_ttft_ms"] <= result["median_e2e_latency_ms"]


def test_agents_send_their_replies_back_and_get_the_best_possible_hits(radixlm, served):
    agents = "--agent-count 2 --agent-turns 3 --agent-system-prompt-len 40 --agent-tool-result-len 8"
    load = "--agent-output-len 6 --agent-pause 0.01 --max-concurrency 1 --flush-cache --output-file out.jsonl"
    radixlm(f"bench serving --port {served.port} --dataset-name agents {agents} {load}")
    (result,) = read_jsonl("out.jsonl")
    assert (result["completed"], result["cached_turns"]) == (6, 5) and result["p99_cached_ttft_ms"] > 0
    assert result["cache_hit_rate"] == result["best_cache_hit_rate"] > 0.6


def test_bench_one_batch_server(radixlm, refusal, served, caplog):
    line = f"bench one-batch-server --base-url {served.url} --dataset-name random-ids --input-len 9 --output-len 6"
    report = radixlm(f"{line} --batch 3 1000 --show-report --output-path all.json --profile --profile-by-stage")
    (result,) = read_jsonl("result.jsonl")
    assert json.loads(Path("all.json").read_text()) == [result]
    assert "Skipped 1000 x (9 + 6)" in caplog.text
    assert result["input_throughput"] == pytest.approx(27 / result["ttft"])
    assert result["output_cost"] == pytest.approx(2 * (result["latency"] - result["ttft"]) / 3600 / 18 * 1e6)
    assert "output cost ($/1M)" in report and "acc length" in report
    assert steps_in(result["profile_links"]["decode"]) == ["forward DECODE: 3 sequences, 3 tokens"] * 3
    assert "remove --dtype" in refusal(f"{line} --dtype half")


def test_eval(radixlm, served):
    Path("own.jsonl").write_text(jsonl([{"question": "?", "answer": "#### 1"}] * 3))
    radixlm(
        f"eval gsm8k --host http://127.0.0.1 --port {served.port} --data-path own.jsonl --num-shots 1 --max-tokens 4"
    )
    reply = served.openai.completions.create(
        model="", prompt="Question: ?\nAnswer: #### 1\n\nQuestion: ?\nAnswer:", max_tokens=4, temperature=0
    )
    samples = json.loads(Path("gsm8k_Org_Tiny.json").read_text())["samples"]
    assert [sample["reply"] for sample in samples] == [reply.choices[0].text] * 2


def test_profile_waits_for_its_steps(radixlm, served):
    def load():
        wait_for(lambda: served.http.get("/profile_status").json()["active"])
        served.generate(input_ids=[201, 202, 203], sampling_params=SHORT, extra_key="profile")

    with ThreadPoolExecutor() as pool:
        pool.submit(load)
        said = radixlm(f"profile --url {served.url} --output-dir . --profile-name mine --num-steps 2 --mem")
    (folder,) = Path("mine").iterdir()
    (trace,) = folder.glob("*-TP-0.trace.json.gz")
    assert trace.name in said and json.loads((folder / "server_args.json").read_text())["dtype"] == "float32"
    assert steps_in(trace) == ["forward EXTEND: 1 sequences, 3 tokens", "forward DECODE: 1 sequences, 1 tokens"]


def test_a_profile_changes_no_output_and_survives_its_own_faults(served, tmp_path):
    def start(**body):
        return served.http.post("/start_profile", json={"output_dir": str(tmp_path / "own")} | body)

    def generate():
        return served.generate(text="Hi", sampling_params=SHORT | {"temperature": 0})["output_ids"]

    (tmp_path / "file").touch()
    faults = (
        {"num_steps": 10**6},
        {"num_steps": "x"},
        {"activities": ["RPD"]},
        {"activities": []},
        {"start_step": 2**64},
    )
    for fault in *faults, {"output_dir": str(tmp_path / "file/a")}, {"output_dir": "a\0"}:
        reply = start(**fault)
        assert (reply.status_code, reply.json()["param"]) == (400, *fault)
    plain = generate()
    assert (start(num_steps="50", with_stack=True).status_code, start().status_code) == (200, 400)
    assert generate() == plain
    assert len(steps_in(served.http.get("/stop_profile").text.split()[-1])) == 8

    start(start_step=10**9)
    generate()
    assert "No step ran" in served.http.post("/stop_profile").text
    assert served.http.post("/stop_profile").status_code == 400
    start(num_steps=1, output_dir=str(tmp_path / "gone"))
    (tmp_path / "gone").rmdir()
    assert generate() == plain
    assert "failed" in served.http.get("/profile_status").json()["error"]


def test_chat_keeps_the_conversation_and_shows_text_as_text(radixlm, refusal, monkeypatch):
    def answer(call):
        deltas = {"reasoning_content": "hm"}, {"content": "\x1b[2JHe"}, {"content": "llo"}
        return ({"choices": [{"delta": delta}]} for delta in deltas) if call.body else {"data": [{"id": "m"}]}

    Path("a b.png").write_bytes(as_file(noise(0, 4, 4)))
    with stand_in(answer) as server:
        monkeypatch.setattr(sys, "stdin", io.StringIO("a\\\nb\n\nc\n/clear\n/image a b.png\nd\n/exit\ne\n"))
        assert radixlm(f"chat {server.url} --system Be --max-tokens 5") == "[2JHello\n" * 3
        _, second, third = server.bodies("/v1/chat/completions")
        assert [message["content"] for message in second["messages"]] == ["Be", "a\nb", "\x1b[2JHello", "c"]
        assert [part["type"] for part in third["messages"][1]["content"]] == ["image_url", "text"]
        assert (third["model"], third["max_tokens"], len(third["messages"])) == ("m", 5, 2)
        monkeypatch.setattr(sys, "stdin", io.StringIO("/image none.png\n"))
        assert "No such file" in refusal("chat", server.url)


def test_live_needs_the_key_and_holds_only_sizes(served):
    assert [httpx.get(served.url + path).status_code for path in ("/", "/page/main.js", "/live")] == [200, 200, 401]
    assert {httpx.get(f"{served.url}/page/{name}").status_code for name in ("__init__.py", "..%2fapp.py")} == {404}

    def read(after):
        return wait_for(lambda: (reading := served.http.get("/live").json())["time"] > after["time"] and reading)

    served.http.post("/flush_cache")
    before = read(served.http.get("/live").json())
    for ending in [1, 2], [3, 4, 5]:
        served.generate(input_ids=[9] * 10 + ending, sampling_params={"max_new_tokens": 1})
    after = read(served.http.get("/live").json())
    assert (sorted(after["tree"]["branches"]), after["pool"]["cached"]) == ([[-1, 10, 0], [0, 2, 0], [0, 3, 0]], 15)
    assert after["num_generated"] - before["num_generated"] == 2
    grown = {
        key: after["totals"][key] - before["totals"][key]
        for key in ("prompt_tokens", "cached_tokens", "num_first_tokens")
    }
    assert grown == {"prompt_tokens": 25, "cached_tokens": 10, "num_first_tokens": 2}


def test_the_dashboard_asks_for_metrics_that_exist(served):
    dashboard = (Path(__file__).parents[2] / "deploy/grafana.json").read_text()
    assert json.loads(dashboard)["panels"]
    served_names = set(re.findall(r"^sglang:\w+", served.http.get("/metrics").text, re.MULTILINE))
    assert set() < set(re.findall(r"sglang:\w+", dashboard)) <= served_names


@pytest.mark.slow
def test_the_load_generator_does_not_load_pytorch(served):
    command = [sys.executable, "-X", "importtime", "-m", "radixlm.bench_serving", "--port", str(served.port)]
    done = subprocess.run([*command, *LOAD.split(), "--dataset-name", "random-ids"], capture_output=True, text=True)
    assert read_jsonl("out.jsonl")[0]["completed"] == 3
    assert not re.search(r"\| +torch\.\w+$", done.stderr, re.MULTILINE)


@pytest.mark.slow
def test_chat_starts_a_model_that_does_not_outlive_it(tiny_llama):
    command = [sys.executable, "-m", "radixlm", "chat", tiny_llama, "--max-total-tokens", "256", "--max-tokens", "3"]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=env) as chat:
        chat.stdin.write(b"Hi\n")
        assert chat.stdout.read(1)
        children = psutil.Process(chat.pid).children(recursive=True)
        chat.kill()
    assert len(children) == 2
    wait_for(lambda: all(not child.is_running() or child.status() == "zombie" for child in children))


@pytest.mark.slow
def test_the_helpers_of_sglangs_examples(tiny_llama):
    line = f"{sys.executable} -m radixlm.launch_server \\\n --model-path {tiny_llama} --max-total-tokens 64"
    process, port = utils.launch_server_cmd(line)
    try:
        utils.wait_for_server(url := f"http://127.0.0.1:{port}", timeout=180)
        assert httpx.post(f"{url}/generate", json={"text": "a", "sampling_params": SHORT}).status_code == 200
        # Without --enable-metrics, the page's counting is for the page alone.
        assert [httpx.get(url + path).status_code for path in ("/live", "/metrics")] == [200, 404]
    finally:
        utils.terminate_process(process)
    assert process.returncode is not None
