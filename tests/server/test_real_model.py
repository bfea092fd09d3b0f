"""A published model, through the `openai` client, against transformers."""

import pytest
import torch
from serving import serve
from tiny import load_oracle, oracle_logprobs
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with serve(MODEL, "--dtype", "float32", "--max-total-tokens", "8192") as server:
        yield server


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def oracle():
    return load_oracle(MODEL)


def greedy(oracle, prompt, num_tokens):
    """transformers' new tokens, and the logprob of every token after the prompt's first."""
    tokens = oracle.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=num_tokens)[0].tolist()
    rows = oracle_logprobs(oracle, tokens)
    return tokens[len(prompt) :], [rows[i, token].item() for i, token in enumerate(tokens[1:])]


def test_completions_match(server, tokenizer, oracle):
    prompts = ["The capital of France is", "def fibonacci(n):\n", "Zürich, 東京 and 😀 have this in common:"]
    reply = server.openai.completions.create(
        model=MODEL, prompt=prompts, temperature=0, max_tokens=24, echo=True, logprobs=1
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        ids = tokenizer.encode(prompt)
        tokens, logprobs = greedy(oracle, ids, 24)
        assert choice.logprobs.tokens == [tokenizer.decode(token) for token in ids + tokens]
        assert choice.text == prompt + tokenizer.decode(tokens, skip_special_tokens=True)
        assert choice.logprobs.token_logprobs == pytest.approx([None, *logprobs], abs=1e-3)


def test_streamed_chat_matches_and_stops_by_itself(server, tokenizer, oracle):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    tokens, logprobs = greedy(oracle, prompt, 200)
    with server.openai.chat.completions.stream(model=MODEL, messages=messages, temperature=0, logprobs=True) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.message.content, choice.finish_reason) == (tokenizer.decode(tokens[:-1]), "stop")
    assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(logprobs[len(prompt) - 1 :], abs=1e-3)
