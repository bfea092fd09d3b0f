"""The commands that run a model in their own process."""

import gzip
import json
import re
from array import array
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from standins import read_jsonl
from tiny import load_oracle

from radixlm import Engine, RequestError, utils
from radixlm.engine.core.tree_report import MAX_BRANCHES, describe_tree
from radixlm.kv_cache import CacheGroup, KVCache

SMALL = "--device cpu --max-total-tokens 256"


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


def test_a_large_tree_is_surveyed_in_part():
    def store(tokens):
        alloc = cache.allocate(0, None, cache.match(None, tokens := array("i", tokens), len(tokens)), len(tokens))
        cache.grow(alloc, len(tokens))
        cache.insert(alloc, tokens, len(tokens))
        return alloc

    cache = KVCache([CacheGroup(5000)], 2)
    store([7] * 10)  # which stays in use
    for n in range(1000):
        cache.free(store([1, n % 5, n, n]))
    branches = describe_tree([cache], SimpleNamespace(ticket=0), 0).branches
    assert MAX_BRANCHES - 2 < len(branches) <= MAX_BRANCHES
    assert all(branch.parent < index for index, branch in enumerate(branches))
    assert [(branch.parent, branch.num_tokens) for branch in branches if branch.num_readers] == [(-1, 10)]
