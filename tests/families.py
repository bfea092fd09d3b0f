"""The cases that hold each family to an oracle. Every module in models/cases has some in `CASES`.

A case is a function that writes a tiny checkpoint into a folder and returns the oracle for it. An oracle takes a prompt
and a count, and returns the logprobs of the prompt's tokens after the first, that many greedy tokens, and the
distribution [count, vocabulary] from which each was chosen.
"""

import runpy
from pathlib import Path

import torch
from tiny import load_oracle, make_checkpoint, oracle_logprobs


def list_cases():
    paths = sorted((Path(__file__).parent / "models" / "cases").glob("*.py"))
    return {name: case for path in paths for name, case in runpy.run_path(str(path))["CASES"].items()}


def like_transformers(family, **overrides):
    """A checkpoint as transformers saves it."""

    def case(folder):
        return generating(make_checkpoint(folder, family, **overrides))

    return case


def generating(folder):
    """The oracle that is transformers' `generate` on the checkpoint in `folder`."""

    def oracle(prompt, count):
        model = load_oracle(folder)  # a fresh one: dynamic RoPE remembers the longest sequence it has seen
        scores = oracle_logprobs(model, prompt)[torch.arange(len(prompt) - 1), prompt[1:]]
        out = model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return scores.tolist(), out.sequences[0, len(prompt) :].tolist(), torch.cat(out.logits).log_softmax(-1)

    return oracle


def recomputing(logprobs_of):
    """The oracle for a function from tokens to logprobs [position, vocabulary]."""

    def oracle(prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            logprobs = logprobs_of(tokens)
            tokens.append(int(logprobs[-1].argmax()))
        scores = logprobs[torch.arange(len(prompt) - 1), prompt[1:]]
        return scores.tolist(), tokens[len(prompt) :], logprobs[len(prompt) - 1 :]

    return oracle
