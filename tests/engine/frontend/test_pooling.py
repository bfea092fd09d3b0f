"""Pooling through `Engine`: whatever the scheduler does with a prompt, its vector is the same."""

import asyncio
import random

import pytest
import torch
from harness import Harness, random_tokens, request
from pooled import CASES, edit_config, write_tokenizer
from tiny import make_checkpoint

from radixlm import Engine, RequestError
from radixlm.server.pooling import ClassifyBody, ClassifyWriter
from radixlm.types import Abort, Pause, Resume


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    oracle = CASES["Qwen3Model"][0](folder)
    write_tokenizer(folder)
    with Engine(model_path=folder, dtype="float32", max_total_tokens=256, page_size=1) as engine:
        yield engine, oracle


def test_a_text_gives_what_its_tokens_do(embedder):
    engine, oracle = embedder
    result = engine.encode("AB", rid="mine")
    assert result["embedding"] == pytest.approx(oracle([2, 37, 38, 3]).tolist(), abs=1e-5)
    assert (result["meta_info"]["id"], result["meta_info"]["prompt_tokens"]) == ("mine", 4)
    (salted,) = asyncio.run(engine.async_encode(["AB"], cache_salt="other", image_data=None))
    assert salted["embedding"] == pytest.approx(result["embedding"], abs=1e-6)
    assert (salted["meta_info"]["cached_tokens"], engine.encode("AB")["meta_info"]["cached_tokens"] > 0) == (0, True)


@pytest.mark.parametrize(
    ("field", "call"),
    [
        ("model", lambda engine: engine.generate("Hi")),
        ("model", lambda engine: engine.score("Hi", ["!"], [1])),
        ("model", lambda engine: engine.rerank([["a", "b"]])),
        ("prompt", lambda engine: engine.rerank(["a", "b"])),
        ("text", lambda engine: engine.encode([])),
        ("text", lambda engine: engine.encode("\ud800")),
        ("input_ids", lambda engine: engine.encode(input_ids=[258])),
        ("input_ids", lambda engine: engine.encode(input_ids=[1] * 257)),  # more than the pool
        ("dimensions", lambda engine: engine.encode("Hi", dimensions=65)),
        ("image_data", lambda engine: engine.encode("Hi", image_data=b"x")),
        ("stream", lambda engine: engine.encode("Hi", stream=True)),
    ],
)
def test_bad_calls_name_their_field(embedder, field, call):
    with pytest.raises(RequestError) as caught:
        call(embedder[0])
    assert caught.value.field == field


def test_a_large_batch_is_judged_by_its_longest_text_first(embedder):
    with pytest.raises(RequestError, match="402 tokens"):
        embedder[0].encode(["A" * 300] * 2000 + ["A" * 400])


def test_a_model_that_generates_does_not_pool(tmp_path):
    with Engine(model_path=make_checkpoint(tmp_path), max_total_tokens=64) as engine:
        with pytest.raises(RequestError, match="--is-embedding"):
            engine.encode("Hi")
        with pytest.raises(RequestError, match="serve a cross-encoder"):
            engine.rerank([["a", "b"]])


def test_labels_compete_unless_the_config_says_that_they_do_not(tmp_path):
    logits = CASES["Qwen2ForSequenceClassification"][0](tmp_path)([7, 8])
    for problem_type, expected in (None, logits.softmax(0)), ("multi_label_classification", logits.sigmoid()):
        edit_config(tmp_path, problem_type=problem_type, id2label={0: "a", 1: "b", 2: "c"}, label2id=None)
        with Engine(model_path=tmp_path, dtype="float32", skip_tokenizer_init=True, max_total_tokens=64) as engine:
            reply = ClassifyWriter(engine._frontend, ClassifyBody([7, 8]))
            (item,) = reply.whole(engine._frontend.client.submit("", reply.group.requests).take())["data"]
        assert item["probs"] == pytest.approx(expected.tolist(), abs=1e-5)
        assert (item["label"], item["num_classes"]) == ("abc"[logits.argmax()], 3)


@pytest.mark.parametrize("name", ["Qwen3Model-every-mode", "Qwen2Model-two-way", "MistralModel"])
def test_vectors_survive_retraction_and_the_aborts_of_others(name, tmp_path):
    oracle, rng = CASES[name][0](tmp_path), random.Random(0)
    prompts = [random_tokens(i % 3, rng.randrange(1, 60)) for i in range(40)]
    outputs = {}
    settings = {"chunked_prefill_size": 24, "page_size": 2, "max_total_tokens": 80, "max_running_requests": 3}
    with Harness(tmp_path, dtype="float32", context_length=64, **settings) as engine:

        def disturb(output):
            outputs[int(output.rid)] = output
            engine.core.send(rng.choice([[Pause("retract"), Resume()], [Abort(str(len(outputs) + 1))], []]))

        engine.on_output = disturb
        engine.run(*(request(i, prompt, 0, hidden_states="last") for i, prompt in enumerate(prompts)))
        assert engine.status().num_used_tokens == 0

    finished = {i: output for i, output in outputs.items() if output.finish.reason == "length"}
    assert 10 < len(finished) < 40 and any(output.num_retractions for output in finished.values())
    for i, output in finished.items():
        ours = torch.frombuffer(bytearray(output.hidden_states), dtype=torch.float32)
        torch.testing.assert_close(ours, oracle(prompts[i]), atol=1e-4, rtol=1e-4)
