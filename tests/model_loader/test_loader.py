"""Configs in either spelling, overrides, random weights, memory limits, and checkpoints that cannot work."""

import json
import shutil
from contextlib import nullcontext

import pytest
import torch
from harness import Harness, request
from tiny import make_checkpoint

from radixlm.checkpoint import open_checkpoint
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.hardware import measure_host_memory

OLD = {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}, "torch_dtype": "float32"}
NEW = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}, "dtype": "float32"}


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def edit_config(folder, **fields):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in (*OLD, *NEW)}
    (folder / "config.json").write_text(json.dumps(kept | fields))


@pytest.mark.parametrize("stored", [OLD, NEW])
@pytest.mark.parametrize(
    ("overrides", "expected", "context_length"),
    [
        ({}, {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}, 2048),
        ({"rope_theta": 9.0}, {"rope_type": "linear", "factor": 4.0, "rope_theta": 9.0}, 2048),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 500.0}, 512),
        (
            {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
            {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0},
            1024,
        ),
    ],
)
def test_both_spellings_mean_the_same(folder, stored, overrides, expected, context_length):
    edit_config(folder, **stored)
    checkpoint = open_checkpoint(ServerArgs(model_path=str(folder), json_model_override_args=json.dumps(overrides)))
    assert checkpoint.config.rope_parameters == expected
    assert checkpoint.context_length == context_length


def test_dummy_weights_need_only_a_config(folder):
    (folder / "model.safetensors").unlink()
    with Harness(folder, load_format="dummy", json_model_override_args='{"vocab_size": 1000}') as engine:
        assert engine.core.ready.vocab_size == 1000
        assert len(engine.run(request(0, [999]))[0].token_ids) == 8


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").unlink(), "no .safetensors"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut short"), "download it again"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "cannot be read as JSON"),
        (lambda f: edit_config(f, num_hidden_layers=3), "lacks the tensor model.layers.2"),
        (lambda f: edit_config(f, intermediate_size=32), "shape"),
        (lambda f: edit_config(f, hidden_size="wide"), "config is invalid"),
        (lambda f: edit_config(f, rope_parameters={"rope_theta": "1e4"}), "rope_theta must be a number"),
        (lambda f: edit_config(f, num_key_value_heads=0), "num_key_value_heads"),
        (lambda f: edit_config(f, architectures=["MambaForCausalLM"]), "docs/models.md lists"),
        (lambda f: edit_config(f, quantization_config={"quant_method": "hqq"}), "hqq"),
        (lambda f: edit_config(f, hidden_act="relu"), "activation"),
        (lambda f: edit_config(f, vocab_size=10**12), "weights need"),
    ],
)
def test_a_bad_checkpoint_gets_one_line(folder, damage, message):
    damage(folder)
    with pytest.raises(StartupError, match=message) as caught:
        Harness(folder)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"context_length": 513}, "more than the model's 512"),
        ({"device": "cuda:99"}, "cannot be used"),
        ({"max_total_tokens": 8, "page_size": 16}, "--max-total-tokens"),
    ],
)
def test_impossible_settings_get_one_line(tiny_llama, settings, message):
    with pytest.raises(StartupError, match=message):
        Harness(tiny_llama, **settings)


@pytest.mark.parametrize(("dtype", "fits"), [(torch.float32, False), (torch.bfloat16, True)])
def test_weights_are_counted_in_the_type_that_a_cpu_keeps(tiny_llama, tmp_path, monkeypatch, dtype, fits):
    free = iter([(tiny_llama / "model.safetensors").stat().st_size * 3 // 4])
    monkeypatch.setattr("radixlm.worker.startup.measure_memory", lambda _: (next(free, 1 << 30), 1 << 34))
    with nullcontext() if fits else pytest.raises(StartupError, match="the weights need"):
        Harness(make_checkpoint(tmp_path, dtype=dtype), device="cpu").__exit__()


def test_the_pool_is_sized_by_the_memory_there_is(tiny_llama, monkeypatch):
    monkeypatch.setattr("radixlm.hardware.measure_host_memory", lambda: (4 << 20, 8 << 20))
    with Harness(tiny_llama, device="cpu") as engine:
        assert engine.core.ready.memory_bytes["kvcache"] == 2 << 20
    with pytest.raises(StartupError, match="no memory is left"):
        Harness(tiny_llama, device="cpu", mem_fraction_static=0.01)


@pytest.mark.parametrize(
    ("membership", "top", "files"),
    [
        ("0::/pod/app", "", ("memory.max", "memory.current", "inactive_file")),
        ("4:cpu,memory:/pod/app", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_a_containers_memory_limit_counts(tmp_path, membership, top, files):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership + "\n")
    for path, limit in (("pod/app", "max"), ("pod", "9000")):
        group = tmp_path / "sys/fs/cgroup" / top / path
        group.mkdir(parents=True, exist_ok=True)
        (group / files[0]).write_text(limit)
        (group / files[1]).write_text("5000")
        (group / "memory.stat").write_text(f"anon 1\n{files[2]} 700\n")
    assert measure_host_memory(tmp_path) == (4700, 9000)
