"""Random PEFT adapters, with PEFT as their oracle."""

import copy
import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import load_oracle, oracle_logprobs

SETTINGS = {"dtype": "float32", "max_total_tokens": 1024, "max_running_requests": 8, "chunked_prefill_size": 16}


def make_adapter(base, folder, seed=0, **options):
    """`base` is a checkpoint or a model. Returns the adapted model."""
    model = copy.deepcopy(base) if isinstance(base, torch.nn.Module) else load_oracle(base)
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(model, LoraConfig(**{"target_modules": "all-linear", **options}))
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.data.normal_(0, 0.1)
        adapted.save_pretrained(folder)
    return adapted.eval()


def generate(engine, prompts, count=5, **fields):
    """Greedily, with the logprobs of the prompts too unless `logprob_start_len` says otherwise."""
    sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
    fields = {"return_logprob": True, "logprob_start_len": 0, **fields}
    return engine.generate(input_ids=prompts, sampling_params=sampling, **fields)


def assert_matches(result, prompt, oracle, tolerance=2e-4):
    tokens, meta = prompt + result["output_ids"], result["meta_info"]
    found = [value for value, *_ in meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]]
    expected = oracle_logprobs(oracle, tokens)[torch.arange(len(tokens) - 1), tokens[1:]]
    assert found and found == pytest.approx(expected[-len(found) :].tolist(), abs=tolerance)
