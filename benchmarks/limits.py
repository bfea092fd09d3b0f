"""Check that the largest requests fit at default settings, and that none of them has to compile a kernel.

python benchmarks/limits.py CHECKPOINT
"""

import logging
import random
import sys
import time

import torch
from workloads import GREEDY, SAMPLED, exactly, tokens

import radixlm


def check_limits(engine):
    rng, longest = random.Random(0), min(engine.get_server_info()["context_length"] - 32, 100_000)
    penalized = {**SAMPLED, "top_k": 50, "repetition_penalty": 1.1, "frequency_penalty": 0.1}
    logprobs = {"return_logprob": True, "top_logprobs_num": 5}
    cases = {
        f"a prompt of {longest} tokens": ([tokens(rng, longest)], exactly(16, GREEDY), {}),
        "1000 requests with penalties and logprobs": (
            [tokens(rng, 64) for _ in range(1000)],
            exactly(32, penalized),
            logprobs,
        ),
        "prompt logprobs of 4 x 16000 tokens": (
            [tokens(rng, min(longest, 16_000)) for _ in range(4)],
            exactly(1, GREEDY),
            {**logprobs, "logprob_start_len": 0},
        ),
    }
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = warnings.append
    logging.getLogger("radixlm").addHandler(handler)
    for name, (prompts, sampling, fields) in cases.items():
        began = time.perf_counter()
        results = engine.generate(input_ids=prompts, sampling_params=sampling, **fields)
        assert all(result["meta_info"]["completion_tokens"] == sampling["max_new_tokens"] for result in results)
        free = torch.cuda.mem_get_info()[0] / 2**30
        print(f"{name}: {time.perf_counter() - began:.1f} s, {free:.1f} GiB of the GPU still free", flush=True)
    assert not warnings, warnings


if __name__ == "__main__":
    with radixlm.Engine(model_path=sys.argv[1], log_level="warning") as engine:
        check_limits(engine)
