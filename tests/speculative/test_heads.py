"""Each drafter that is a model, against the same in plain PyTorch."""

import json
import re
from pathlib import Path

import pytest
import torch
from drafting import HEADS, add_tensors, make_lookalike, make_pair, make_random_head, make_target
from harness import Harness, random_tokens, request
from ranks import other_ranks
from safetensors.torch import load_file
from tiny import load_oracle

from radixlm import Engine
from radixlm.scheduler.draft_costs import DraftCosts
from radixlm.types import LogprobQuery, Sampling
from radixlm.worker.worker import Worker

SMALL = {"dtype": "float32", "max_total_tokens": 1024, "context_length": 128, "max_running_requests": 4}
ALWAYS = {"disable_adaptive_speculation": True, "speculative_num_steps": 3}


@pytest.fixture
def proposals(monkeypatch):
    """Each step's drafts, as (the tokens before them, the drafts)."""
    seen, sample = [], Worker.sample

    def record(self, launched, masks=None):
        if launched.drafts:
            layout, tables = launched.drafts.layout, self._tables
            for slot, length in zip(layout.slots, layout.lengths, strict=True):
                tokens, count = tables.tokens[slot].tolist(), int(tables.num_tokens[slot])
                seen.extend([(tokens[:count], tokens[count : count + length - 1])] * int(length > 1))
        return sample(self, launched, masks)

    monkeypatch.setattr(Worker, "sample", record)
    monkeypatch.setattr("radixlm.engine.core.startup._can_overlap", lambda device: True)
    return seen


def run_with_gaps(engine):
    """Chunks, decoding beside another's prompt, and then a prefix from the cache."""
    prompt = random_tokens(0, 25)
    first, _ = engine.run(request(0, prompt, 9), request(1, random_tokens(1, 40), 5))
    (again,) = engine.run(request(2, [*prompt, *first.token_ids, 7], 5))
    assert again.num_cached_tokens >= 17


@pytest.mark.parametrize(
    ("algorithm", "name", "options"),
    [
        ("EAGLE", "llama", {}),
        ("EAGLE3", "deep", {}),
        ("EAGLE3", "deep", {"layer_ids": [0, 2, 6]}),
        ("EAGLE3", "deep", {"layer_ids": [0, 2, 6], "speculators": {"norm_before_residual": True, "fc_norm": True}}),
        ("EAGLE3", "llama", {"layer_ids": [1, 2], "speculators": {"norm_before_fc": True, "norm_output": True}}),
        ("DFLASH", "llama", {}),
        pytest.param("DFLASH", "qwen3.5", {"version": 1, "speculators": True}, marks=pytest.mark.slow),
        ("assistant", "gemma4", {"clusters": True}),
        pytest.param("assistant", "gemma4-e", {}, marks=pytest.mark.slow),
        ("NEXTN", "nemotron", {}),
        ("NEXTN", "deepseek", {}),
        pytest.param("NEXTN", "deepseek-v4", {}, marks=pytest.mark.slow),
        ("NEXTN", "glm", {}),
        pytest.param("NEXTN", "glm-flash", {}, marks=pytest.mark.slow),
        pytest.param("NEXTN", "glm-5", {}, marks=pytest.mark.slow),
        ("NEXTN", "qwen3.5", {}),
        pytest.param("NEXTN", "qwen3-next", {}, marks=pytest.mark.slow),
        pytest.param("NEXTN", "qwen4", {}, marks=pytest.mark.slow),
    ],
)
def test_a_head_drafts_what_its_plain_version_does(tmp_path, proposals, algorithm, name, options):
    target = make_target(tmp_path / "target", name)
    head = make_random_head(algorithm, target, **options)
    settings = head.save(tmp_path / "head", target) | {"chunked_prefill_size": 16, "enable_mixed_chunk": True}
    with Harness(target, **SMALL, **ALWAYS, **settings, page_size=1, mamba_track_interval=4) as engine:
        run_with_gaps(engine)
    assert len(proposals) >= 4
    assert [drafts for _, drafts in proposals] == [head.draft(tokens, len(drafts)) for tokens, drafts in proposals]


@pytest.mark.slow
def test_an_assistant_reads_a_cache_that_ranks_divide(tmp_path, proposals):
    target = make_target(tmp_path / "target", "gemma4")
    head = make_random_head("assistant", target)
    settings = SMALL | ALWAYS | head.save(tmp_path / "head", target) | {"device": "cpu", "tp_size": 2}
    with other_ranks(target, **settings) as own, Engine(model_path=target, **own) as engine:
        engine.generate(["A prompt that is longer than the window", "Hi"], {"temperature": 0, "max_new_tokens": 6})
    assert len(proposals) >= 4
    assert [drafts for _, drafts in proposals] == [head.draft(tokens, len(drafts)) for tokens, drafts in proposals]


@pytest.mark.parametrize("vocab_size", [258, 264])
def test_a_draft_model_drafts_what_it_would_generate(tmp_path, proposals, vocab_size):
    target = make_target(tmp_path / "target", "llama")
    draft = make_lookalike(tmp_path / "draft", target)
    oracle, tensors = load_oracle(draft), load_file(draft / "model.safetensors")
    tables = ("lm_head.weight", "model.embed_tokens.weight")
    add_tensors(draft, {name: torch.cat([tensors[name], torch.ones(vocab_size - 258, 64)]) for name in tables})
    config = json.loads((draft / "config.json").read_text())
    (draft / "config.json").write_text(json.dumps(config | {"vocab_size": vocab_size}))
    settings = {
        "speculative_algorithm": "standalone",
        "speculative_draft_model_path": draft,
        "chunked_prefill_size": 16,
    }
    with Harness(target, **SMALL, **ALWAYS, **settings, page_size=2) as engine:
        engine.run(request("no drafts, so only the model's keys are cached", random_tokens(0, 21), 1))
        run_with_gaps(engine)
    assert len(proposals) >= 3
    for tokens, drafts in proposals:
        assert oracle(torch.tensor([tokens + drafts])).logits[0, len(tokens) - 1 : -1].argmax(dim=1).tolist() == drafts


@pytest.mark.parametrize(("algorithm", "name"), [("STANDALONE", "llama"), ("NEXTN", "deepseek"), ("EAGLE3", "deep")])
def test_a_quantized_drafter_drafts_what_its_widened_weights_do(tmp_path, proposals, algorithm, name):
    target, settings = make_pair(tmp_path, algorithm, name)
    folder, runs = Path(settings.get("speculative_draft_model_path", target)), []
    stored = load_file(folder / "model.safetensors").items()
    floats = {n: w for n, w in stored if re.search("(([oe]h?|up)_proj|fc|midlayer.*_proj).w", n)}
    codes = {n: (64 * w).to(torch.float8_e4m3fn) for n, w in floats.items()}
    scales = {f"{n}_scale": torch.tensor(1 / 64) for n in codes}
    for tensors in {n: w.float() / 64 for n, w in codes.items()}, codes | scales:
        add_tensors(folder, tensors)
        if runs:
            config = json.loads((folder / "config.json").read_text())
            (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
        with Harness(target, device="cpu", attention_backend="torch_native", **SMALL, **ALWAYS, **settings) as engine:
            engine.run(request(0, random_tokens(0, 9), 8))
        runs.append(proposals[:])
        proposals.clear()
    assert runs[0] == runs[1] != []


@pytest.mark.parametrize("algorithm", ["STANDALONE", "DFLASH"])
def test_a_drafter_and_ngrams_take_turns(tmp_path, proposals, monkeypatch, algorithm):
    """A second request repeats the first one's reply, and goes on past its end."""
    target, is_guess, forward = make_target(tmp_path / "target", "llama"), [], Worker.forward
    head = make_random_head("DFLASH", target)
    itself = {"speculative_algorithm": algorithm, "speculative_draft_model_path": target}
    settings = head.save(tmp_path / "head", target) if algorithm == "DFLASH" else itself
    costs = DraftCosts(row=0.01, draft_pass=0.01)  # so that even a random head gets to draft
    monkeypatch.setattr("radixlm.speculative.speculation._estimate_costs", lambda *_: costs)
    with Harness(target, device="cpu", **SMALL) as engine:
        (expected,) = engine.run(request(0, random_tokens(0, 9), 70, logprobs=LogprobQuery()))

    def record(self, plan):
        is_guess.extend(bool(draft.guess) for draft in plan.drafts if draft.num_tokens)
        return forward(self, plan)

    with Harness(target, device="cpu", **SMALL, **settings) as engine:
        monkeypatch.setattr(Worker, "forward", record)
        engine.run(request(0, random_tokens(0, 9), 40))
        (reply,) = engine.run(request(1, random_tokens(0, 9), 70, logprobs=LogprobQuery()))
    assert (reply.token_ids, reply.logprobs) == (expected.token_ids, expected.logprobs)
    turns = list(zip(is_guess, proposals, strict=True))
    whole = [*random_tokens(0, 9), *expected.token_ids]
    assert any(guess and len(drafts) > 5 and whole[len(seen) :][:5] == drafts[:5] for guess, (seen, drafts) in turns)
    after_a_guess = [proposal for guess, proposal in turns[is_guess.index(True) :] if not guess]
    assert after_a_guess
    for seen, drafts in after_a_guess:  # the drafter has missed nothing
        assert drafts == (head.draft(seen, len(drafts)) if algorithm == "DFLASH" else whole[len(seen) :][: len(drafts)])


def train(head, num_steps=300):
    """To predict the target's distribution one token further on."""
    torch.manual_seed(3)
    tokens = torch.randint(256, (1024, 12))
    with torch.no_grad():
        for _ in range(8):
            tokens = torch.cat([tokens, head.read(tokens)[1][:, -1:].argmax(dim=2)], dim=1)
        taken, logits = head.read(tokens)
    wanted = (4 * logits).softmax(dim=2)
    optimizer = torch.optim.Adam(head.parameters(), 1e-2)
    for step in range(num_steps):
        rows = torch.randint(len(tokens), (16,))
        _, guessed = head(head.fuse(taken[rows, :-1]), tokens[rows, 1:])
        loss = -(wanted[rows, 1:] * guessed.log_softmax(dim=2).clamp(min=-30)).sum(dim=2).mean()
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / num_steps)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def measure_acceptance(target, settings):
    """The share of first drafts that are right, on prompts that training has not seen."""
    with Harness(target, **SMALL, **ALWAYS | {"speculative_num_steps": 1}, **settings) as engine:
        engine.run(*(request(seed, random_tokens(seed, 10), 14, Sampling(0)) for seed in range(32)))
        return engine.status().accept_lengths[0] - 1


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "name"), [("EAGLE", "llama"), ("EAGLE3", "deep"), ("NEXTN", "deepseek")])
def test_a_trained_head_is_accepted_and_a_miswired_one_is_not(tmp_path, algorithm, name):
    target = make_target(tmp_path / "target", name, initializer_range=0.05)
    torch.manual_seed(2)
    head = HEADS[algorithm](load_oracle(target))
    train(head)
    trained = measure_acceptance(target, head.save(tmp_path / "head", target))
    for name, weight in head.named_parameters():
        if weight.shape[1:] == (128,) and "down_proj" not in name:  # it reads the token and the features
            weight.data = weight.data.roll(64, dims=1)
    miswired = measure_acceptance(target, head.save(tmp_path / "head", target))
    print(f"{algorithm}: {trained:.3f} trained, {miswired:.3f} miswired")
    assert trained > 0.25 and miswired < trained / 2
