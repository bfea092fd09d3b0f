"""Trained weights on a GPU, through `Engine` in bfloat16, against transformers in float32.

On average, the logprobs of each position's likeliest tokens must be as close as transformers' own bfloat16 gets them.
"""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from radixlm import Engine

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())  # about 2,000 tokens
TOPICS = ["tides", "sourdough", "binary search", "the Roman senate", "vaccines", "chess", "inflation", "jazz"]
TASKS = ["Explain {} to a child.", "Write a poem about {}.", "List five facts on {}.", "Why does anyone study {}?"]
QUESTIONS = [task.format(topic) for task in TASKS for topic in TOPICS]
SETTINGS = {"model_path": MODEL, "max_total_tokens": 32768, "max_running_requests": 32, "chunked_prefill_size": 1024}
NUM_TOP = 5


@pytest.fixture(scope="module")
def engine():
    with Engine(**SETTINGS) as engine:
        yield engine


@pytest.fixture(scope="module")
def oracles():
    return [AutoModelForCausalLM.from_pretrained(MODEL, dtype=kind).cuda() for kind in (torch.bfloat16, torch.float32)]


def encode(questions):
    tokenizer, chats = AutoTokenizer.from_pretrained(MODEL), [[{"role": "user", "content": q}] for q in questions]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def generate(engine, prompts, num_tokens, temperature=1.0, **fields):
    """The replies differ in length, so that the batch shrinks through each size."""
    sampling = [
        {"temperature": temperature, "sampling_seed": i, "max_new_tokens": num_tokens + 2 * i, "ignore_eos": True}
        for i in range(len(prompts))
    ]
    return engine.generate(None, sampling, prompts, return_logprob=True, top_logprobs_num=NUM_TOP, **fields)


@torch.inference_mode()
def check(name, oracles, prompts, results):
    errors = []
    for prompt, result in zip(prompts, results, strict=True):
        meta = result["meta_info"]
        rows = [row for row in (meta.get("input_top_logprobs") or []) + meta["output_top_logprobs"] if row]
        ours, ids = (torch.tensor([[entry[field] for entry in row] for row in rows]).cuda() for field in (0, 1))
        tokens = torch.tensor([prompt + result["output_ids"][:-1]]).cuda()
        theirs, exact = (
            oracle(tokens, logits_to_keep=len(rows)).logits[0].float().log_softmax(1).gather(1, ids)
            for oracle in oracles
        )
        errors.append((torch.stack([ours, theirs]) - exact).abs().flatten(1))
    errors = torch.cat(errors, 1)
    means, peaks, num_positions = errors.mean(1).tolist(), errors.amax(1).tolist(), errors.shape[1] // NUM_TOP
    print(f"{name}, {num_positions} positions: mean error {means[0]:.4f} ({means[1]:.4f}), ", end="")
    print(f"largest {peaks[0]:.3f} ({peaks[1]:.3f})")
    assert means[0] <= means[1]
    assert peaks[0] <= 3 * peaks[1]  # catches a single wrong position; rounding alone gives ratios from 0.3 to 2
    return num_positions


def test_prompts(engine, oracles):
    prompts = encode([DOCUMENT, " ".join(QUESTIONS), QUESTIONS[0]])
    results = generate(engine, prompts, 1, logprob_start_len=0)
    assert check("prompts", oracles, prompts, results) >= sum(map(len, prompts))


@pytest.mark.parametrize(("count", "num_tokens"), [(1, 400), (32, 32)])
def test_decoding(engine, oracles, count, num_tokens):
    prompts = encode(QUESTIONS[:count])
    check(f"{count} at once", oracles, prompts, generate(engine, prompts, num_tokens))


def test_shared_prefixes(engine, oracles):
    prompts = encode([f"{DOCUMENT[:5000]}\n\n{question}" for question in QUESTIONS[:17]])
    generate(engine, [prompts.pop()], 1)
    results = generate(engine, prompts, 32)
    assert all(result["meta_info"]["cached_tokens"] > 800 for result in results)
    check("shared prefix", oracles, prompts, results)


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE"])
def test_speculation(oracles, algorithm):
    drafter = {"speculative_draft_model_path": MODEL} if algorithm == "STANDALONE" else {}
    prompts = encode([f"Repeat this text exactly: {DOCUMENT[start : start + 600]}" for start in range(0, 8000, 1000)])
    with Engine(**SETTINGS, **drafter, speculative_algorithm=algorithm, disable_adaptive_speculation=True) as engine:
        results = generate(engine, prompts, 96, temperature=0.0)
    num_steps = sum(result["meta_info"]["spec_verify_ct"] for result in results)
    accept_length = sum(len(result["output_ids"]) for result in results) / num_steps
    assert accept_length > 1.5, "too few drafts were accepted to check them"
    check(f"{algorithm} at {accept_length:.1f} tokens a step", oracles, prompts, results)
