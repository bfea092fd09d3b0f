"""Adapters in an `Engine`, against PEFT."""

import json
import shutil
from dataclasses import asdict

import pytest
import torch
from adapting import SETTINGS, assert_matches, generate, make_adapter
from families import list_cases
from harness import random_tokens
from peft import get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from tiny import load_oracle

from radixlm import Engine
from radixlm.config import ServerArgs
from radixlm.errors import RequestError, StartupError

OPTIONS = {
    "all": {"r": 8, "lora_alpha": 16},
    "qv": {"r": 3, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "up": {"r": 20, "target_modules": ["up_proj", "o_proj"], "layers_to_transform": [1]},
    "patterns": {"r": 4, "rank_pattern": {"k_proj": 17}, "alpha_pattern": {r"layers\.0\.mlp\..*": 2}},
}
PROMPT = random_tokens(0, 40)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def oracles(tiny_llama, folder):
    made = {name: make_adapter(tiny_llama, folder / name, i, **OPTIONS[name]) for i, name in enumerate(OPTIONS)}
    return made | {None: load_oracle(tiny_llama)}


@pytest.fixture(scope="module")
def engine(tiny_llama, folder, oracles):
    paths = {name: folder / name for name in OPTIONS}
    with Engine(model_path=tiny_llama, lora_paths=paths, max_loras_per_batch=2, page_size=1, **SETTINGS) as engine:
        yield engine


def assert_batch_matches(engine, oracles, names, **fields):
    prompts = [PROMPT[: 40 - 3 * index] for index in range(len(names))]
    results = generate(engine, prompts, lora_path=names, **fields)
    for result, prompt, name in zip(results, prompts, names, strict=True):
        assert_matches(result, prompt, oracles[name])
    return results


def test_more_adapters_than_slots_share_batches_with_the_base_model(engine, oracles):
    assert_batch_matches(engine, oracles, [*oracles] * 2)
    results = assert_batch_matches(engine, oracles, [*oracles] * 2, logprob_start_len=-1)
    assert all(result["meta_info"]["cached_tokens"] for result in results)


def test_an_adapter_from_a_trainers_tensors(engine, oracles):
    tensors, config = get_peft_model_state_dict(oracles["patterns"]), asdict(oracles["patterns"].peft_config["default"])
    assert engine.load_lora_adapter_from_tensors("trained", tensors, config).success
    assert "use_dora" in engine.load_lora_adapter_from_tensors("trained", tensors, {"use_dora": True}).error_message
    assert_matches(generate(engine, PROMPT, lora_path="trained"), PROMPT, oracles["patterns"])
    assert engine.unload_lora_adapter("trained").success


def test_a_name_loaded_again_shares_no_cache(engine, folder, oracles):
    for name in "all", "qv":
        assert engine.load_lora_adapter("x", folder / name).loaded_adapters["x"] == str(folder / name)
        result = generate(engine, PROMPT, lora_path="x", logprob_start_len=-1)
        assert result["meta_info"]["cached_tokens"] == 0
        assert_matches(result, PROMPT, oracles[name])
    assert engine.unload_lora_adapter("x").loaded_adapters.keys() == OPTIONS.keys()
    assert not engine.unload_lora_adapter("x").success
    with pytest.raises(RequestError, match="lora_path: no adapter is called 'x'"):
        generate(engine, PROMPT, lora_path="x")


def test_requests_keep_an_adapter_that_is_unloaded_under_them(engine, folder, oracles):
    assert engine.load_lora_adapter("x", folder / "up").success
    names, prompts = ["all", "qv", "x"], [PROMPT] * 3
    stream = generate(engine, prompts, 150, lora_path=names, stream=True, logprob_start_len=-1)
    next(stream)
    assert engine.unload_lora_adapter("x").success
    last = {event["index"]: event for event in stream}
    assert len(last[2]["output_ids"]) == 150
    assert_matches(last[2], PROMPT, oracles["up"])
    slots = engine._frontend._transport._core.worker.runner.lora
    engine.get_server_info()  # the loop has finished its turn when it answers
    assert len(slots.adapters) == len(OPTIONS)  # it went with its last request


def test_a_pinned_adapter_leaves_a_slot_for_the_others(engine, folder, oracles):
    assert engine.load_lora_adapter("x", folder / "up", pinned=True).success
    assert "leave one" in engine.load_lora_adapter("y", folder / "qv", pinned=True).error_message
    assert_batch_matches(engine, oracles | {"x": oracles["up"]}, ["all", "x", "qv", None, "patterns", "x"])
    assert engine.unload_lora_adapter("x").success


def test_adapters_outlast_an_update_and_a_release(engine, tiny_llama, oracles):
    assert engine.update_weights_from_disk(tiny_llama)[0]
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    assert_batch_matches(engine, oracles, [*oracles])
    name = "model.layers.0.mlp.up_proj.weight"
    assert engine.get_weights_by_name(name) == oracles[None].state_dict()[name].tolist()


def change_config(**changes):
    def damage(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return damage


def change_tensor(name, tensor):
    def damage(folder):
        path = folder / "adapter_model.safetensors"
        tensors = load_file(path) | {f"base_model.model.{name}": tensor}
        save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path)

    return damage


def save_as_pickle(folder):
    torch.save(load_file(folder / "adapter_model.safetensors"), folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()


QUERY = "model.layers.0.self_attn.q_proj"
DAMAGE = {
    "use_dora": change_config(use_dora=True),
    "bias": change_config(bias="all"),
    "modules_to_save": change_config(modules_to_save=["lm_head"]),
    "init_lora_weights": change_config(init_lora_weights="pissa"),
    "peft_type": change_config(peft_type="IA3"),
    "option_from_the_future": change_config(option_from_the_future=1),
    "as PEFT writes it": change_config(r="eight"),
    "bad pattern": change_config(alpha_pattern={"(": 1}),
    "trained for this model": change_tensor(f"{QUERY}.lora_A.weight", torch.zeros(3, 32)),
    "lacks the tensor": change_tensor(f"{QUERY}.lora_B.weight", None),
    "q_proj.lora_B.weight cannot be applied": change_tensor(f"{QUERY}.lora_A.weight", None),
    "lm_head.lora_A.weight cannot be applied": change_tensor("lm_head.lora_A.weight", torch.zeros(3, 64)),
    "not finite": change_tensor(f"{QUERY}.lora_A.weight", torch.full((3, 64), torch.nan)),
    "cannot be read": lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"junk"),
    "is a pickle": save_as_pickle,
    "no adapter_config.json": lambda folder: (folder / "adapter_config.json").unlink(),
    "not a folder": shutil.rmtree,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_adapter_is_refused_and_replaces_nothing(engine, folder, oracles, tmp_path, cause):
    DAMAGE[cause](shutil.copytree(folder / "qv", tmp_path / "bad"))
    result = engine.load_lora_adapter("all", tmp_path / "bad")
    assert not result.success and cause in result.error_message
    assert_batch_matches(engine, oracles, ["all"])


def test_the_flags_bound_what_can_be_loaded(tiny_llama, folder, oracles):
    flags = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["qkv_proj"]}
    with Engine(model_path=tiny_llama, attention_backend="torch_native", **flags, **SETTINGS) as engine:
        assert "--max-lora-rank 20" in engine.load_lora_adapter("up", folder / "up").error_message
        assert "--lora-target-modules" in engine.load_lora_adapter("all", folder / "all").error_message
        assert engine.load_lora_adapter("qv", folder / "qv").success
        assert_batch_matches(engine, oracles, ["qv", None, "qv"])
    with pytest.raises(StartupError, match=r"--lora-target-modules takes .*; not 'lm_head'"):
        Engine(model_path=tiny_llama, **flags | {"lora_target_modules": ["lm_head"]})


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["a=x", "a=y"], "same name"),
        (["{"], "takes path"),
        (["=x"], "takes path"),
        ([{"pinned": 1}], "takes path"),
    ],
)
def test_bad_paths_stop_the_start(paths, cause):
    with pytest.raises(StartupError, match=cause):
        ServerArgs(model_path="m", lora_paths=paths)


FAMILIES = {
    "gpt2": "all-linear",  # transposed, fused, biased, and with an activation
    "phi3": "all-linear",
    "olmo2": "all-linear",
    "command-r-plus": "all-linear",
    "qwen3.5-text": "all-linear",
    "qwen4-exp": r".*(index_qk_proj|ple\.(key|value)_proj|input_mix_weight_\w+|block_inject_weight)",
    "gemma4-experts": ["q_proj", "k_proj", "v_proj", "up_proj"],  # a global layer's values are its keys
    "gemma4-e": ["q_proj", "v_proj", "per_layer_input_gate", "per_layer_projection"],
    "qwen3-moe": ["q_proj", "o_proj"],
    "deepseek-v4": r".*(q_a_proj|q_b_proj|kv_proj|o_b_proj|compressor\.gate_proj|weights_proj)",
    "deepseek-v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"],
}


@pytest.mark.parametrize("case", [pytest.param(c, marks=pytest.mark.slow) if c != "gpt2" else c for c in FAMILIES])
def test_other_families(case, tmp_path):
    list_cases()[case](tmp_path)
    oracles = {"a": make_adapter(tmp_path, tmp_path / "a", target_modules=FAMILIES[case]), None: load_oracle(tmp_path)}
    with Engine(model_path=tmp_path, lora_paths=[f"a={tmp_path / 'a'}"], **SETTINGS) as engine:
        for result, name in zip(generate(engine, [PROMPT[:20]] * 2, lora_path=["a", None]), oracles, strict=True):
            assert_matches(result, PROMPT[:20], oracles[name])


@pytest.mark.slow
def test_drafts_are_verified_with_the_adapter_and_the_latest_weights(tiny_llama, folder, oracles):
    drafts = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": tiny_llama}
    flags = {"lora_paths": {name: folder / name for name in OPTIONS}, "max_loras_per_batch": 2}
    with Engine(model_path=tiny_llama, disable_adaptive_speculation=True, **drafts, **flags, **SETTINGS) as engine:
        results = assert_batch_matches(engine, oracles, [*oracles], count=20)
        assert results[-1]["meta_info"]["spec_verify_ct"] < 19
        base = load_oracle(tiny_llama)
        base.model.norm.weight.data.neg_()
        assert engine.update_weights_from_tensor({"model.norm.weight": base.model.norm.weight})[0]
        assert_batch_matches(engine, {None: base}, [None], count=20)


@pytest.mark.slow
def test_a_draft_head_reads_the_adapted_model(tmp_path):
    from drafting import make_pair

    target, flags = make_pair(tmp_path, "EAGLE3", "deep")
    oracles = {"a": make_adapter(target, tmp_path / "a"), None: load_oracle(target)}
    with Engine(model_path=target, lora_paths={"a": tmp_path / "a"}, **flags, **SETTINGS) as engine:
        assert_batch_matches(engine, oracles, ["a", None, "a"])


@pytest.mark.slow
def test_a_quantized_base(tiny_llama, folder, oracles):
    with Engine(model_path=tiny_llama, quantization="int8", lora_paths={"all": folder / "all"}, **SETTINGS) as engine:
        result = generate(engine, PROMPT, lora_path="all")
    assert_matches(result, PROMPT, oracles["all"], tolerance=0.2)
    with pytest.raises(AssertionError):
        assert_matches(result, PROMPT, oracles[None], tolerance=1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nothing_is_compiled_after_the_start(engine, oracles, monkeypatch):
    from radixlm.kernels.cuda.launcher import Launcher

    monkeypatch.delattr(Launcher, "compile")
    engine.flush_cache()
    assert_batch_matches(engine, oracles, [*oracles] * 2, logprob_start_len=-1)


def test_a_request_on_its_way_takes_the_adapter_that_replaces_its_own(engine, folder, oracles):
    assert engine.load_lora_adapter("x", folder / "all").success
    early, late = (generate(engine, PROMPT, lora_path="x", stream=True) for _ in range(2))  # checked, and not yet sent
    for name in "up", "qv":
        assert engine.load_lora_adapter("x", folder / name).success
    assert_matches(list(early)[-1], PROMPT, oracles["qv"])
    assert engine.unload_lora_adapter("x").success
    with pytest.raises(RequestError, match="has been unloaded"):
        list(late)
