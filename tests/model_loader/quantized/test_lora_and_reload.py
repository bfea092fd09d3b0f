"""Adapters and updates on checkpoints that come quantized."""

import json
import runpy
import shutil
from itertools import groupby
from pathlib import Path

import pytest
import torch
from adapting import SETTINGS, assert_matches, generate, make_adapter
from harness import random_tokens
from safetensors.torch import load_file, save_file
from tiny import make_checkpoint

from radixlm import Engine

QUANTIZING = runpy.run_path(str(Path(__file__).with_name("test_models.py")))
PROMPT = random_tokens(0, 20)
FLAGS = SETTINGS | {"device": "cpu"}


def score(engine):
    return generate(engine, PROMPT)["meta_info"]["input_token_logprobs"]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["fused", "shared-floats", "latent", "gpt-oss"])
def test_an_update_from_a_checkpoint_that_is_quantized_alike(tmp_path, case):
    old, new = tmp_path / "old", tmp_path / "new"
    QUANTIZING["quantize_checkpoint"](old, case)
    tensors = load_file(shutil.copytree(old, new) / "model.safetensors")
    (new / "model.safetensors").unlink()
    changed = {name: t.flip(-1) if "scale" in name or "norm" in name else t for name, t in tensors.items()}
    save_file(changed | {n: t.flip(-2) for n, t in tensors.items() if "scale_inv" in n}, new / "model.safetensors")
    family, overrides, *_ = QUANTIZING["CASES"][case]
    with Engine(model_path=old, **FLAGS) as engine, Engine(model_path=new, **FLAGS) as fresh:
        before = score(engine)
        success, message, _ = engine.update_weights_from_disk(make_checkpoint(tmp_path / "floats", family, **overrides))
        assert not success and "quantized alike" in message and score(engine) == before
        assert engine.update_weights_from_disk(new)[0]
        assert before != score(engine) == score(fresh)

        engine.pause_generation()
        for _, module in groupby(sorted(tensors), lambda name: name.rpartition(".")[0]):  # a matrix and its scales
            success, message = engine.update_weights_from_tensor({name: tensors[name] for name in module})
            assert success, message
        engine.continue_generation()
        assert score(engine) == before


@pytest.mark.slow
def test_an_adapter_on_gptq(tmp_path):
    floats = make_checkpoint(tmp_path / "floats")
    base = shutil.copytree(floats, tmp_path / "base")
    widened, stored = {}, {}
    for name, tensor in load_file(floats / "model.safetensors").items():
        parts, widened[name] = QUANTIZING["gptq"](name, tensor) if "_proj" in name else ({name: tensor}, tensor)
        stored |= parts
    for folder, tensors in (floats, widened), (base, stored):
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        (folder / "model.safetensors").unlink()
        save_file(copies, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((base / "config.json").read_text())
    scheme = QUANTIZING["CONFIGS"][QUANTIZING["gptq"]]
    (base / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))

    oracle = make_adapter(floats, tmp_path / "a")
    with Engine(model_path=base, lora_paths={"a": tmp_path / "a"}, **FLAGS) as engine:
        assert_matches(generate(engine, PROMPT, lora_path="a"), PROMPT, oracle, tolerance=5e-3)
