"""Each vision family against transformers, on a GPU too if there is one."""

import pytest
import torch
from seeing import CASES, Oracle, noise

from radixlm import Engine

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
COUNT = 6
GREEDY = {"temperature": 0, "max_new_tokens": COUNT, "ignore_eos": True}


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def start(folder, device="cpu", **settings):
    sizes = {"max_total_tokens": 2048, "max_running_requests": 4, "chunked_prefill_size": 12, "cuda_graph_bs": [4]}
    return Engine(model_path=folder, device=device, dtype="float32", **sizes | settings)


def check(result, oracle, inputs):
    tokens, logprobs = oracle.generate(inputs, COUNT)
    assert result["meta_info"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    assert result["output_ids"] == tokens
    assert [entry[0] for entry in result["meta_info"]["output_token_logprobs"]] == pytest.approx(logprobs, abs=2e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", CASES)
def test_pictures_match_transformers(tmp_path, family, device):
    oracle = Oracle(tmp_path, family)
    mark, wide, tall, small = oracle.case.image, noise(1, 60, 34), noise(2, 34, 60), noise(3, 15, 13)
    opening = f"<|im_start|>Look: {mark} Here is a question that fills a page: "
    batch = [
        (opening + "what is it?", [wide]),
        ("<|im_start|>No picture at all", []),
        (f"<|im_start|>{mark}{mark} and{mark}", [small, tall, wide]),
        (opening + "what is it?", [tall]),
    ]
    with start(tmp_path, device) as engine:
        texts, images = map(list, zip(*batch, strict=True))
        results = engine.generate(texts, GREEDY, image_data=images, return_logprob=True)
        for result, prompt in zip(results, batch, strict=True):
            check(result, oracle, oracle.process(*prompt))

        inputs = oracle.process(opening + "why?", [wide])
        again = engine.generate(opening + "why?", GREEDY, image_data=wide, return_logprob=True)
        check(again, oracle, inputs)
        assert again["meta_info"]["cached_tokens"] >= inputs["input_ids"].shape[1] - 18
        for ids in inputs["input_ids"][0].tolist(), oracle.tokenizer.encode(opening + "why?"):
            check(engine.generate(None, GREEDY, ids, image_data=wide, return_logprob=True), oracle, inputs)
