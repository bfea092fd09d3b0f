"""The commands that run a model in their own process."""

import fcntl
import gzip
import json
import os
import re
import shutil
from array import array
from pathlib import Path

import pytest
import torch
from standins import jsonl, read_jsonl
from tiny import load_oracle

from radixlm import Engine, RequestError, utils
from radixlm.engine.core.tree_report import MAX_BRANCHES, list_branches
from radixlm.kv_cache import Cache, PagePool
from radixlm.tools import batch, check_env

SMALL = "--device cpu --max-total-tokens 256"
REQUESTS = [{"custom_id": f"é{n}", "body": {"prompt": f"Hi {n}", "max_tokens": 4, "temperature": 0}} for n in range(5)]


def steps_in(path):
    return re.findall(r'"forward (\w+): (\d+) sequences', gzip.decompress(Path(path).read_bytes()).decode())


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with Engine(model_path=tiny_llama, device="cpu", max_total_tokens=256) as engine:
        yield engine


@pytest.mark.parametrize("backend", ["engine", pytest.param("runtime", marks=pytest.mark.slow)])
def test_bench_offline(radixlm, tiny_llama, backend):
    flags = "--dataset-name random-ids --tokenize-prompt --random-range-ratio 1 --random-input 7 --random-output 5"
    radixlm(f"bench offline {tiny_llama} {SMALL} {flags} --num-prompt 3 --backend {backend} --result-file a --profile")
    (result,) = read_jsonl("a")
    assert (result["successful_requests"], result["total_input_tokens"], result["total_output_tokens"]) == (3, 21, 15)
    assert result["total_throughput"] == pytest.approx(36 / result["total_latency"])
    assert len(steps_in(*Path("traces").iterdir())) >= 5


def test_one_batch_decodes_the_whole_batch_at_every_step(radixlm, tiny_llama, caplog):
    flags = "--batch 3 9 --input-len 40 --output-len 5 --chunked-prefill-size 2 --profile"
    radixlm(f"bench one-batch --model-path {tiny_llama} {SMALL} {flags}")
    (result,) = read_jsonl("result.jsonl")
    assert "Skipped 9 x (40 + 5): the KV pool holds only 256 tokens" in caplog.text
    assert result["prefill_throughput"] == pytest.approx(120 / result["prefill_latency"])
    assert result["median_decode_throughput"] == pytest.approx(3 / result["median_decode_latency"])
    decoding, prefill = map(steps_in, sorted(Path("traces").iterdir()))
    assert (decoding, {stage for stage, _ in prefill}) == ([("DECODE", "3")] * 4, {"EXTEND"})


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--speculative-algorithm NGRAM", "use `radixlm bench one-batch-server`"), ("--graph-sql x", "bench plot")],
)
def test_one_batch_ignores_no_flag(refusal, flags, message):
    assert message in refusal(f"bench one-batch ./none {flags}")


def test_the_correctness_test_prints_the_logits_of_transformers(radixlm, tiny_llama):
    said = radixlm(f"bench one-batch {tiny_llama} {SMALL} --correct --cut-len 5 --output-len 2")
    ids = json.loads(re.search(r"input_ids: (.*)", said)[1])
    with torch.no_grad():
        logits = load_oracle(tiny_llama)(torch.tensor([ids])).logits[0]
    for label, row in ("first half", logits[4]), ("final", logits[-1]):
        shown = re.search(rf"\({label}\): \[(.*)\]", said)[1].replace("...", "").split()
        assert list(map(float, shown)) == pytest.approx([*row[:3].tolist(), *row[-3:].tolist()], abs=2e-4)


def test_an_engine_is_profiled_by_stage(engine):
    with pytest.raises(RequestError, match="no such argument"):
        engine.start_profile(steps=1)
    engine.start_profile(num_steps=2, profile_by_stage=True)
    params = {"max_new_tokens": 6, "ignore_eos": True, "temperature": 0}
    assert utils.stream_and_merge(engine, "Hello", params) == engine.generate("Hello", params)["text"]
    assert list(map(steps_in, engine.stop_profile())) == [[("EXTEND", "1")], [("DECODE", "1")] * 2]


def test_a_batch_resumes_where_it_stopped(radixlm, refusal, tiny_llama, engine, monkeypatch):
    line, output = f"batch {tiny_llama} {SMALL} -i in.jsonl -o out.jsonl", Path("out.jsonl")
    too_long = {"custom_id": "long", "body": {"prompt": "a" * 300}}
    Path("in.jsonl").write_text(jsonl([*REQUESTS, too_long]))
    assert "in.jsonl, line 6: prompt" in refusal(line)
    first = read_jsonl(output)
    assert [result["response"]["status_code"] for result in first] == [200] * 5 + [400]

    # As a kill would leave it: out of order, and with half a line. The input is saved again, as Windows would.
    lines = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(lines[3] + lines[5] + lines[0] + lines[1][:50])
    Path("in.jsonl").write_text(jsonl(REQUESTS).replace("\n", "\r\n\r\n"), encoding="utf-16")
    assert "3 answered, 2 done before, 0 failed" in radixlm(line)
    results = read_jsonl(output)
    assert [result in first for result in results] == [True, False, False, True, False]
    expected = engine.generate([own["body"]["prompt"] for own in REQUESTS], {"max_new_tokens": 4, "temperature": 0})
    texts = [(result["custom_id"], result["response"]["body"]["choices"][0]["text"]) for result in results]
    assert texts == [(own["custom_id"], reply["text"]) for own, reply in zip(REQUESTS, expected, strict=True)]

    monkeypatch.delattr(batch, "_start")  # nothing below needs the model
    kept = output.read_bytes()
    assert "0 answered, 5 done before" in radixlm(line)
    assert "is not a result of this input" in refusal(line.replace(str(tiny_llama), "./another"))
    Path("in.jsonl").write_text(jsonl(REQUESTS).replace("Hi 2", "Bye"))
    assert "out.jsonl, line 3, is not a result" in refusal(line)
    assert "is not a result" in refusal(f"{line} -o in.jsonl")
    with output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run" in refusal(line)
    assert output.read_bytes() == kept


def test_a_batch_keeps_no_answer_of_other_weights_templates_or_flags(radixlm, refusal, tiny_llama, monkeypatch):
    folder, template = shutil.copytree(tiny_llama, Path("model")), Path("template.jinja")
    template.write_text("{{ messages[0].content }}")
    Path("in.jsonl").write_text(jsonl(REQUESTS[:1]))
    line = f"batch model {SMALL} --chat-template {template} -i in.jsonl -o model/out.json"
    assert "1 answered" in radixlm(line)
    monkeypatch.delattr(batch, "_start")

    for path in template, *(folder / name for name in ("model.safetensors", "config.json", "tokenizer.json")):
        content, times = path.read_bytes(), path.stat()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert "is not a result" in refusal(line), path
        path.write_bytes(content)
    for flag in "--chat-template chatml", "--dtype bfloat16", "--kv-cache-dtype fp8_e4m3", "--context-length 50":
        assert "is not a result" in refusal(f"{line} {flag}"), flag

    (folder / "README.md").write_text("Notes")
    assert "1 done before" in radixlm(f"{line} --tp-size 2 --mem-fraction-static 0.5 --disable-radix-cache")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (jsonl(REQUESTS[:1]).encode() + b"\n{", "line 3: expected a JSON object"),
        (jsonl(REQUESTS).encode("cp1252"), "line 1: expected a JSON object in UTF-8"),
        (jsonl(REQUESTS[:1] * 2).encode(), "line 2: custom_id: line 1 has the same one"),
        (b"\n", "the file is empty"),
    ],
    ids=range(4),
)
def test_a_batch_that_cannot_be_read_loads_no_model(refusal, content, message):
    Path("in.jsonl").write_bytes(content)
    assert message in refusal("batch ./none -i in.jsonl -o out.jsonl")
    assert not Path("out.jsonl").exists()


def test_a_large_tree_is_surveyed_in_part():
    def store(tokens):
        lease = cache.acquire(0, None, cache.match(None, tokens := array("i", tokens), len(tokens)), len(tokens))
        cache.grow(lease, len(tokens))
        cache.publish(lease, tokens, len(tokens))
        return lease

    cache = Cache([PagePool(5000, None)], 2)
    store([7] * 10)  # which stays in use
    for n in range(1000):
        cache.release(store([1, n % 5, n, n]))
    branches = list_branches(cache)
    assert MAX_BRANCHES - 2 < len(branches) <= MAX_BRANCHES
    assert all(branch.parent < index for index, branch in enumerate(branches))
    assert [(branch.parent, branch.num_tokens) for branch in branches if branch.num_readers] == [(-1, 10)]


def test_check_env_names_what_is_wrong(radixlm, capsys, monkeypatch):
    monkeypatch.setattr(check_env.metadata, "requires", lambda _: ["numpy>=2", "absent; extra == 'dev'"])
    monkeypatch.setattr(check_env, "MIN_OPEN_FILES", 1)
    lines = dict(line.split(": ", 1) for line in radixlm("check-env").splitlines() if ": " in line)
    assert (lines["PyTorch"], lines["Problems"], lines["CPU kernels"][:5]) == (torch.__version__, "none", "tuned")

    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", "file")
    monkeypatch.setattr(check_env.metadata, "requires", lambda _: ["numpy<1"])
    monkeypatch.setattr("radixlm.config.gpus.SIGNS", ["file"])  # a card, and no nvidia-smi
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(SystemExit, match="1"):
        radixlm("check-env")
    problems = re.findall("Problem: (.*)", capsys.readouterr().out)
    causes = "pip install 'numpy<1'", "PyTorch cannot use it", "set XDG_CACHE_HOME"
    assert all(cause in problem for cause, problem in zip(causes, problems, strict=True))
