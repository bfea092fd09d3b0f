"""Speculation through `Engine`: with other features, what it reports, when it holds back, and what it refuses."""

import json
import shutil

import pytest
import torch
from drafting import add_tensors, make_pair, make_target
from harness import Harness, random_tokens, request
from seeing import Oracle, noise
from tiny import make_checkpoint
from transformers import AutoTokenizer

from radixlm import Engine
from radixlm.config.compat import resolve
from radixlm.errors import StartupError
from radixlm.scheduler.draft_costs import DraftCosts, choose_counts
from radixlm.server.metrics import Metrics
from radixlm.speculative import speculation
from radixlm.speculative.verifier import DraftVerifier
from radixlm.types import Flush, Sampling
from radixlm.worker.worker import Worker

SMALL = {"dtype": "float32", "max_total_tokens": 2048, "max_running_requests": 8, "disable_auto_speculation": True}
ALWAYS = {"disable_adaptive_speculation": True, "speculative_num_steps": 5}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "kind": {"enum": ["pending approval", "rejected"]}},
    "required": ["name", "kind"],
    "additionalProperties": False,
}


def itself(folder):
    """A drafter that is always right, but for masks and penalties."""
    return {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": folder, **ALWAYS}


def outcome(result):
    meta = result["meta_info"]
    return result["text"], result["output_ids"], meta["finish_reason"], meta["output_token_logprobs"]


def generate(engine, prompts, params, **fields):
    return engine.generate(prompts, params, return_logprob=True, **fields)


@pytest.fixture(scope="module")
def plain(tiny_llama):
    with Engine(model_path=tiny_llama, device="cpu", **SMALL) as engine:
        yield engine


@pytest.fixture(scope="module")
def drafting(tiny_llama):
    with Engine(model_path=tiny_llama, device="cpu", **SMALL, **itself(tiny_llama)) as engine:
        yield engine


def test_a_stop_inside_an_accepted_run_ends_it(plain, drafting):
    params = {"temperature": 0, "max_new_tokens": 12, "logit_bias": {}}
    whole = generate(plain, "Hello", params)
    stops = [{"stop_token_ids": [token]} for token in whole["output_ids"][1:8]]
    stops += [{"stop": piece} for piece in whole["text"][1:8] if piece != "\ufffd"]
    stops += [stop | {"max_new_tokens": 5} for stop in stops]
    ours, theirs = ([generate(engine, "Hello", params | stop) for stop in stops] for engine in (drafting, plain))
    assert list(map(outcome, ours)) == list(map(outcome, theirs))
    assert any(isinstance(result["meta_info"]["finish_reason"].get("matched"), str) for result in ours)


def test_accept_length_is_reported(plain, drafting):
    params = {"temperature": 1, "max_new_tokens": 25, "ignore_eos": True}
    meta = drafting.generate("Hello", params)["meta_info"]
    assert (meta["spec_verify_ct"], meta["spec_accept_length"]) == (4, 25 / 4)
    assert 1 < drafting.get_server_info()["internal_states"][0]["avg_spec_accept_length"] <= 6
    assert "spec_verify_ct" not in plain.generate("Hello", params)["meta_info"]
    assert "avg_spec_accept_length" not in plain.get_server_info()["internal_states"][0]


@pytest.mark.parametrize(
    ("algorithm", "name", "jumps"),
    [("STANDALONE", "llama", True), ("NEXTN", "qwen3.5", True), ("NGRAM", "llama", False)],
)
def test_grammars_give_the_same_replies(tmp_path, monkeypatch, algorithm, name, jumps):
    folder, drafter = make_pair(tmp_path, algorithm, name)
    grammars = [{"json_schema": SCHEMA}, {"regex": r"(.{2,9} and then |[^a]{3}!){4}"}, {"regex": r"[^q]{30}"}, {}]
    params = [
        {"temperature": 6, "sampling_seed": seed, "max_new_tokens": 60, **grammars[seed % 4]} for seed in range(8)
    ]
    monkeypatch.setattr("radixlm.engine.core.startup._can_overlap", lambda device: True)
    runs = []
    for settings in ({}, drafter | ALWAYS):
        with Engine(model_path=folder, device="cpu", disable_jump_forward=not jumps, **SMALL, **settings) as engine:
            runs.append([generate(engine, "Hello", some) for some in params] + generate(engine, ["Hello"] * 8, params))
    assert list(map(outcome, runs[1])) == list(map(outcome, runs[0]))
    assert max(result["meta_info"]["spec_accept_length"] for result in runs[1][2::4]) > 1.2


@pytest.mark.parametrize("family", ["qwen2_5_vl", pytest.param("mllama", marks=pytest.mark.slow)])
@pytest.mark.parametrize("as_in_graphs", [False, True])
def test_pictures_give_the_same_replies(tmp_path, monkeypatch, family, as_in_graphs):
    mark = Oracle(tmp_path, family).case.image
    prompts, images = [f"<|im_start|>ab{mark}cd ab{mark} ab"] * 2, [[noise(1, 60, 34)] * 2] * 2
    params = [{"temperature": 0, "max_new_tokens": 20}, {"temperature": 1, "sampling_seed": 1, "max_new_tokens": 20}]
    monkeypatch.setattr(
        "radixlm.engine.core.startup._can_overlap", lambda device: not as_in_graphs
    )  # else no first step has drafts
    monkeypatch.setattr(
        speculation, "DraftVerifier", lambda *args, has_graphs: DraftVerifier(*args, has_graphs=as_in_graphs)
    )
    backend = {"attention_backend": "torch_native"} if as_in_graphs else {}
    with Engine(
        model_path=tmp_path, device="cpu", speculative_algorithm="NGRAM", **SMALL, **ALWAYS, **backend
    ) as engine:
        runs = [generate(engine, prompts, params, image_data=images) for _ in range(2)]
        # Here drafts follow right upon the step that computed the picture.
        (letter,) = AutoTokenizer.from_pretrained(tmp_path).encode("a", add_special_tokens=False)
        droning = generate(
            engine, mark + "a" * 20, params[0] | {"logit_bias": {str(letter): 100}}, image_data=noise(2, 60, 34)
        )
        assert droning["output_ids"] == [letter] * 20 and droning["meta_info"]["spec_accept_length"] > 3
    with Engine(model_path=tmp_path, device="cpu", **SMALL) as engine:
        expected = generate(engine, prompts, params, image_data=images)
    assert [[result["output_ids"] for result in run] for run in runs] == [[r["output_ids"] for r in expected]] * 2
    assert all(result["meta_info"]["spec_accept_length"] > 1.5 for result in runs[1])


def test_drafts_stop_where_rope_changes(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "original_max_position_embeddings": 32}
    rope = {"rope_type": "longrope", "rope_theta": 500.0, **factors}
    folder = make_checkpoint(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    replies = []
    for settings in ({}, itself(folder)):
        with Harness(folder, device="cpu", **SMALL, **settings) as engine:
            replies.append(
                [r.token_ids for r in engine.run(*(request(i, random_tokens(i, 22 + i), 20) for i in range(6)))]
            )
    assert replies[0] == replies[1]


def test_ngrams_come_from_earlier_requests_with_the_same_salt(tiny_llama):
    def count_accepted(salt):
        before = engine.core.scheduler.drafts.stats.num_accepted
        engine.run(request(0, random_tokens(0, 9), 40, Sampling(5.0, seed=1), cache_salt=salt))
        return engine.core.scheduler.drafts.stats.num_accepted - before

    with Harness(tiny_llama, device="cpu", speculative_algorithm="NGRAM", **SMALL) as engine:
        assert count_accepted("a") == count_accepted("b") == 0
        assert count_accepted("a") > 25
        assert engine.ask(Flush(0)).success and count_accepted("a") == 0
        metrics = Metrics("tiny", 1)
        metrics.status = engine.status()
        assert not engine.core.scheduler.drafts.estimator._matches  # an idle engine remembers no request
    (gauge,) = (metric for metric in metrics.collect() if metric.name == "sglang:spec_accept_length")
    assert gauge.samples[0].value > 1.1


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE", "EAGLE"])
def test_drafts_that_fail_are_soon_given_up(tmp_path, monkeypatch, algorithm):
    folder, drafter = make_pair(tmp_path, algorithm, "deep")
    if algorithm == "STANDALONE":
        make_target(tmp_path / "draft", "llama")
    steps, forward = [], Worker.forward
    monkeypatch.setattr(Worker, "forward", lambda self, plan: steps.append(bool(plan.drafts)) or forward(self, plan))
    with Harness(folder, device="cpu", **SMALL, **drafter) as engine:
        engine.run(request(0, random_tokens(0, 9), 400, Sampling(0, frequency_penalty=2.0)))
    assert sum(steps[100:]) <= 20 and (any(steps[100:]) or algorithm != "EAGLE")  # a head still gets trials


def test_the_number_of_drafts_follows_chances_and_load():
    def choose(chance, num_spans, costs):
        return sum(choose_counts([[chance**depth for depth in range(1, 6)]] * num_spans, costs, 100)) / num_spans

    dense = DraftCosts(row=0.08)
    assert choose(0.05, 1, dense) == 0 < choose(0.5, 1, dense) < choose(0.95, 1, dense) == 5
    assert choose(0.5, 16, dense) == 0
    assert choose(0.7, 1, DraftCosts(0.08, draft_pass=0.7)) == 0
    assert choose(0.7, 1, DraftCosts(0.08, expert_share=0.6, expert_odds=1 / 16)) < choose(0.7, 1, dense)
    assert choose(0.7, 1, DraftCosts(0.01, draft_pass=0.3)) < choose(0.7, 1, DraftCosts(0.01, 0.3, drafts_blocks=True))
    assert choose_counts([[0.7, 0.5]], DraftCosts(0.08, draft_pass=0.7), 9, guessed={0}) == [2]
    assert choose_counts([[0.9, 0.8], [], [0.5, 0.2]], None, 3) == [2, 0, 1]


def test_tree_flags_are_accepted_with_a_notice():
    options = {"model": "m", "speculative-algorithm": "eagle", "speculative-draft-model": "d"}
    args, (notice,) = resolve(options | {"speculative-eagle-topk": "4", "speculative-num-draft-tokens": "8"})
    assert args.speculative_algorithm == "EAGLE" and "chain" in notice


def test_what_cannot_work_is_refused(tmp_path):
    llama, eagle = make_pair(tmp_path / "eagle", "EAGLE", "llama")
    _, eagle3 = make_pair(tmp_path / "eagle3", "EAGLE3", "deep")
    hybrid, wide = make_target(tmp_path / "hybrid", "qwen3.5"), make_target(tmp_path / "wide", "llama", vocab_size=2000)
    for folder, settings, message in [
        (llama, {"speculative_algorithm": "STANDALONE"}, "needs --speculative-draft-model-path"),
        (llama, {"speculative_draft_model_path": llama}, "needs --speculative-algorithm"),
        (llama, {"speculative_algorithm": "NEXTN"}, "have heads of their own"),
        (llama, {"speculative_algorithm": "NGRAM", "is_embedding": True}, "generates nothing"),
        (llama, {"speculative_algorithm": "NGRAM", "model_impl": "transformers"}, "transformers' layers"),
        (llama, itself(hybrid), "recurrent layers"),
        (llama, itself(wide), "the model's tokenizer"),
        (llama, eagle | {"speculative_algorithm": "EAGLE3"}, "not a head for EAGLE3"),
        (llama, eagle3 | {"speculative_algorithm": "EAGLE"}, "is a head for EAGLE3"),
        (hybrid, {"speculative_algorithm": "EAGLE"}, "no multi-token head"),
    ]:
        with pytest.raises(StartupError, match=message):
            Harness(folder, **SMALL, **settings)


def test_another_model_s_head_is_refused_with_the_mismatch(tmp_path):
    llama, eagle = make_pair(tmp_path / "eagle", "EAGLE", "llama")
    _, eagle3 = make_pair(tmp_path / "eagle3", "EAGLE3", "deep")
    _, dflash = make_pair(tmp_path / "dflash", "DFLASH", "llama")
    _, assistant = make_pair(tmp_path / "assistant", "assistant", "gemma4")
    twin, gemma = make_target(tmp_path / "twin", "llama"), make_target(tmp_path / "gemma", "gemma4", global_head_dim=16)
    add_tensors(twin, {"model.embed_tokens.weight": torch.randn(258, 64)})
    for index, (folder, settings, changes, message) in enumerate(
        [
            (twin, eagle, {}, "trained for another model: its copy of the embedding"),
            (llama, eagle, {"vocab_size": 300}, "a vocabulary of 300, and the model has 258"),
            (llama, eagle3, {"target_hidden_size": 128}, "a hidden size of 128, and the model has 64"),
            (llama, eagle3, {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}, r"\[1, 2, 3\], .* a model with 2"),
            (llama, eagle3, {"speculators_model_type": "peagle"}, "'peagle' heads are not supported"),
            (llama, dflash, {"num_target_layers": 36}, "a model with 36 layers, and the model has 2"),
            (llama, dflash, {"dflash_config": {"target_layer_ids": [0, 1]}}, "its mask_token_id must be"),
            (llama, dflash, {"dflash_config": "none"}, "must be a JSON object"),
            (llama, dflash, {"markov_rank": 256}, "markov_rank is not supported"),
            (llama, dflash | {"speculative_algorithm": "EAGLE3"}, {}, "is a head for DFLASH"),
            (llama, assistant, {}, "an assistant for Gemma 4"),
            (gemma, assistant, {}, "1 KV heads of size 32 in full_attention layers, and the model has 1 .* 16"),
        ]
    ):
        head = shutil.copytree(settings["speculative_draft_model_path"], tmp_path / str(index))
        (head / "config.json").write_text(json.dumps(json.loads((head / "config.json").read_text()) | changes))
        with pytest.raises(StartupError, match=message):
            Harness(folder, **SMALL, **settings | {"speculative_draft_model_path": head})


def test_dflash_takes_sglang_s_flags():
    options = {"model": "m", "speculative-algorithm": "dflash", "speculative-draft-model": "d"}
    options |= {"speculative-dflash-block-size": "8", "speculative-num-draft-tokens": "8", "speculative-num-steps": "1"}
    assert resolve(options)[1] == []
    assert "no effect with DFLASH" in resolve(options | {"speculative-num-steps": "3"})[1][0]
    with pytest.raises(StartupError, match="differ"):
        resolve(options | {"speculative-num-draft-tokens": "16"})


@pytest.mark.parametrize("name", ["speculative_accept_threshold_single", "speculative_accept_threshold_acc"])
def test_a_threshold_is_accepted_only_if_it_changes_nothing(name):
    for value in 1, 1.0, "1", "1.00":
        assert resolve({"model_path": "m", name: value})[1] == []
    for value in 0.9, "0", "high", [1]:
        with pytest.raises(StartupError, match="accepting drafts"):
            resolve({"model_path": "m", name: value})
