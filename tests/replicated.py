"""What the tests of real replicas share."""

import pytest
from harness import random_tokens

from radixlm import Engine

SETTINGS = {"max_total_tokens": 4096, "device": "cpu", "attention_backend": "torch_native"}
FLAGS = ["--dp-size=2", *(f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items())]
PROMPTS = [random_tokens(index % 2, 64) + random_tokens(10 + index, 5) for index in range(6)]


def assert_same_as_alone(server, model):
    sampling = [{"temperature": index // 3, "sampling_seed": index, "max_new_tokens": 8} for index in range(6)]
    call = {"input_ids": PROMPTS, "sampling_params": sampling, "return_logprob": True}
    with Engine(model_path=model, **SETTINGS) as engine:
        expected = engine.generate(**call)
    for found, alone in zip(server.generate(**call), expected, strict=True):
        assert found["output_ids"] == alone["output_ids"]
        ours, theirs = ([value for value, *_ in each["meta_info"]["output_token_logprobs"]] for each in (found, alone))
        assert ours == pytest.approx(theirs, abs=1e-3)
    states = server.http.get("/server_info").json()["internal_states"]
    assert [state["num_cached_tokens"] > 64 for state in states] == [True, True]
