"""The choice of device, precision and kernels. What cannot work is refused in one line, never quietly replaced."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from harness import ALL_LOGPROBS, Harness, request
from safetensors.torch import load_file, save_file
from tiny import load_oracle, make_checkpoint, oracle_logprobs

from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.hardware import choose_device, choose_dtype
from radixlm.kernels import choose_kernels
from radixlm.models.registry import open_model


@pytest.mark.parametrize(("hip", "message"), [("7.0", "for NVIDIA's cards"), (None, "need Triton")])
def test_without_nvidia_or_triton(monkeypatch, hip, message):
    monkeypatch.setattr(torch.version, "hip", hip)
    for name in [name for name in sys.modules if name.startswith("radixlm.kernels.cuda")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(StartupError, match=f"{message}.*--attention-backend torch_native"):
        choose_kernels(torch.device("cuda", 0), torch.float16, ServerArgs(model_path="m"))


def test_broken_cpu_kernels_stop_the_start(monkeypatch):
    def fail(variants):
        raise RuntimeError("LLVM is broken\nin many ways")

    monkeypatch.setattr("radixlm.kernels.cpu.backend.load_kernels", fail)
    with pytest.raises(StartupError, match=r"\(LLVM is broken\).*--attention-backend torch_native"):
        choose_kernels(torch.device("cpu"), torch.float32, ServerArgs(model_path="m"))


def test_a_gpu_that_pytorch_cannot_use_stops_the_start(tmp_path, monkeypatch):
    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr("radixlm.config.gpus.SIGNS", [f"{tmp_path}/nvidia[0-9]*"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "init", fail)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvidiactl").touch()  # a driver without a card
    assert choose_device(ServerArgs(model_path="m")).type == "cpu"

    (tmp_path / "nvidia3").touch()
    with pytest.raises(StartupError, match=r"driver on your system is too old.*--device cpu"):
        choose_device(ServerArgs(model_path="m"))
    assert choose_device(ServerArgs(model_path="m", device="cpu")).type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device(ServerArgs(model_path="m")).type == "cpu"


@pytest.mark.parametrize(
    ("fields", "overflows"),
    [
        *(({"model_type": kind}, True) for kind in ("gemma2", "gemma3_text", "gemma3", "paligemma", "glm", "glm4")),
        ({"model_type": "chatglm", "padded_vocab_size": 151552}, True),
        ({"model_type": "chatglm", "padded_vocab_size": 65024}, False),
        ({"model_type": "gemma"}, False),
        ({"model_type": "llama"}, False),
    ],
)
def test_float16_is_only_for_models_that_survive_it(tmp_path, monkeypatch, fields, overflows):
    text = {"text_config": {"model_type": "gemma2"}} if fields["model_type"] == "paligemma" else {}

    def choose(capability, stored, asked):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        (tmp_path / "config.json").write_text(json.dumps(fields | text | {"dtype": stored}))
        args = ServerArgs(model_path=tmp_path, dtype=asked)
        return choose_dtype(args, open_model(args).config, torch.device("cuda", 0))

    on_new_card, on_old_card = (torch.bfloat16, torch.float32) if overflows else (torch.float16, torch.float16)
    assert choose((9, 0), "float16", "auto") == choose((9, 0), "bfloat16", "half") == on_new_card
    assert choose((7, 5), "bfloat16", "auto") == choose((7, 5), "float16", "float16") == on_old_card


def test_a_model_that_overflows_answers_when_float16_is_asked_for(tmp_path):
    folder = make_checkpoint(tmp_path, "gemma3_text", tie_word_embeddings=False)
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.post_feedforward_layernorm.weight"][0] = 1e6  # as in the trained ones, one huge channel
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with Harness(folder, dtype="float16", attention_backend="torch_native", max_total_tokens=64) as engine:
        (reply,) = engine.run(request(0, [1, 2, 3], 1, logprobs=ALL_LOGPROBS))
    expected = oracle_logprobs(load_oracle(folder), [1, 2, 3])[[0, 1], [2, 3]].tolist()
    assert [entry.value for entry in reply.prompt_logprobs] == pytest.approx(expected, abs=0.1)


@pytest.mark.skipif(not hasattr(torch.backends, "python_native"), reason="this PyTorch has no Triton overrides")
def test_on_a_gpu_pytorch_is_kept_from_kernels_that_need_a_c_compiler(monkeypatch):
    overrides = SimpleNamespace(triton=SimpleNamespace(enabled=True))
    assert hasattr(torch.backends.python_native.triton, "enabled")
    monkeypatch.setattr(torch.backends, "python_native", overrides)
    choose_kernels(torch.device("cuda"), torch.float16, ServerArgs(model_path="m", attention_backend="torch_native"))
    assert not overrides.triton.enabled


@pytest.mark.parametrize(
    ("stored", "settings", "expected"),
    [
        (torch.bfloat16, {}, torch.float16),
        (torch.float32, {"quantization": "int8"}, torch.float16),
        (torch.float32, {}, torch.float32),
        (torch.bfloat16, {"dtype": "float32"}, torch.float32),
    ],
)
def test_a_cpu_keeps_its_cache_in_16_bits_unless_the_weights_or_the_user_ask_for_32(stored, settings, expected):
    args = ServerArgs(model_path="m", **settings)
    assert choose_kernels(torch.device("cpu"), torch.float32, args, None, stored).cache_dtype == expected
