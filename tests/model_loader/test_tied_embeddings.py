"""A config that ties the embeddings, beside a stored head. The head is used if it differs, as in transformers."""

import json
import shutil

import pytest
import torch
from harness import ALL_LOGPROBS, Harness, random_tokens, request
from ranks import other_ranks
from safetensors.torch import load_file, save_file
from tiny import load_oracle, oracle_logprobs

from radixlm import Engine
from radixlm.config import ServerArgs
from radixlm.models.registry import choose_family, open_model
from radixlm.speculative.algorithms import read_draft_checkpoint

SETTINGS = {"attention_backend": "torch_native", "max_total_tokens": 64, "dtype": "float32"}
PROMPT = random_tokens(0, 12)
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def claim_tied(source, folder, tensors=None, **fields):
    """A copy of an untied checkpoint whose config says that it is tied."""
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True} | fields))
    save_file(load_file(source / "model.safetensors") | (tensors or {}), folder / "model.safetensors", {"format": "pt"})
    return folder


def score(folder, **settings):
    with Harness(folder, **SETTINGS | settings) as engine:
        (reply,) = engine.run(request(0, PROMPT, 1, logprobs=ALL_LOGPROBS))
    return pytest.approx([entry.value for entry in reply.prompt_logprobs], abs=1e-4)


def score_in_transformers(folder):
    return oracle_logprobs(load_oracle(folder), PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]].tolist()


def build(folder):
    checkpoint = open_model(args := ServerArgs(model_path=folder))
    return choose_family(args, checkpoint).build(checkpoint.config)


@pytest.fixture(scope="module")
def weights(tiny_llama):
    return load_file(tiny_llama / "model.safetensors")


@pytest.fixture(scope="module")
def differing(tiny_llama, tmp_path_factory):
    return claim_tied(tiny_llama, tmp_path_factory.mktemp("tied") / "model")


@pytest.fixture(scope="module")
def copied(tiny_llama, weights, tmp_path_factory):
    return claim_tied(tiny_llama, tmp_path_factory.mktemp("tied") / "model", {HEAD: weights[EMBEDDING].clone()})


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
def test_the_stored_head_is_used(tiny_llama, differing, model_impl):
    assert score_in_transformers(differing) == score(differing, model_impl=model_impl)
    assert score_in_transformers(differing) == score_in_transformers(tiny_llama)


def test_a_copy_takes_no_memory_but_one_changed_value_counts(tiny_llama, weights, copied, tmp_path):
    assert build(copied).head is None
    head = weights[EMBEDDING].clone()
    head[-1, -1] += 1e-3
    assert build(claim_tied(tiny_llama, tmp_path / "model", {HEAD: head})).head is not None


def test_ranks_divide_the_stored_head(differing):
    with other_ranks(differing, tp_size=2, device="cpu", **SETTINGS) as settings:
        assert score_in_transformers(differing) == score(differing, **settings)


def test_a_quantized_head_is_used(tiny_llama, weights, tmp_path):
    codes = (weights[HEAD] * 100).to(torch.float8_e4m3fn)
    stored = {HEAD: codes, f"{HEAD}_scale": torch.tensor(0.01)}
    folder = claim_tied(tiny_llama, tmp_path / "fp8", stored, quantization_config={"quant_method": "fp8"})
    widened = claim_tied(tiny_llama, tmp_path / "floats", {HEAD: codes.float() * 0.01})
    assert score_in_transformers(widened) == score(folder)


def test_a_drafter_uses_its_stored_head(tiny_llama, differing):
    drafter = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": differing}
    args = ServerArgs(model_path=tiny_llama, **drafter)
    checkpoint = open_model(args)
    _, draft = read_draft_checkpoint(
        args, checkpoint, build(tiny_llama), choose_family(args, checkpoint).find_names(checkpoint.config)
    )
    assert draft.body.head is not None


@pytest.mark.slow
def test_a_vision_model_uses_its_stored_head(tmp_path):
    from seeing import Oracle

    Oracle(untied := tmp_path / "untied", "llava")
    assert build(untied).head is not None
    assert score(untied).expected == score(claim_tied(untied, tmp_path / "tied"))


def test_an_update_may_bring_a_tied_head_only_as_a_copy(weights, differing, copied):
    def generate():
        return engine.generate(input_ids=PROMPT, sampling_params={"temperature": 0, "max_new_tokens": 4})["output_ids"]

    new = weights[HEAD]
    with Engine(model_path=copied, **SETTINGS) as engine:
        before = generate()
        for done, message, *_ in (
            engine.update_weights_from_disk(differing),
            engine.update_weights_from_tensor(weights),
            engine.update_weights_from_tensor({HEAD: new}),
        ):
            assert not done and "lm_head.weight is not a copy" in message
        assert engine.update_weights_from_disk(copied)[0] and generate() == before
        assert engine.update_weights_from_tensor({EMBEDDING: new})[0]
        assert engine.update_weights_from_tensor({HEAD: new})[0]  # in a later bucket
        assert not engine.update_weights_from_tensor({HEAD: new.flip(1)})[0]
