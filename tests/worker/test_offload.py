"""Blocks that pass through two buffers give the output of blocks that stay, on a GPU if there is one."""

import pytest
import torch
from harness import ALL_LOGPROBS, Harness, random_tokens, request
from tiny import make_checkpoint

from radixlm import Engine
from radixlm.errors import StartupError

SETTINGS = {"dtype": "float32", "max_total_tokens": 256, "max_running_requests": 4, "chunked_prefill_size": 32}


def run(folder, **settings):
    with Harness(folder, disable_cuda_graph=True, **SETTINGS | settings) as engine:
        replies = engine.run(*(request(i, random_tokens(i, 20 + 9 * i), 4, logprobs=ALL_LOGPROBS) for i in range(3)))
        values = [entry.value for reply in replies for entry in reply.prompt_logprobs + reply.logprobs]
        return values, engine.core.ready.memory_bytes["weight"]


def test_any_share_of_the_blocks_gives_the_same_output(tmp_path, monkeypatch):
    monkeypatch.setattr("radixlm.worker.offload.BLOCK_BYTES", 1 << 15)  # smaller than a matrix
    folder = make_checkpoint(tmp_path, num_hidden_layers=6, dtype=torch.bfloat16)
    expected, all_bytes = run(folder, dtype="bfloat16")
    block_bytes = 2 * 64 * (128 + 64 + 3 * 96)
    for asked, num_saved in (0.5, 0), (2.5, 1), (99, 4):  # blocks, of which two fit in the buffers
        values, num_bytes = run(folder, dtype="bfloat16", cpu_offload_gb=asked * block_bytes / 1e9)
        assert values == pytest.approx(expected, abs=1e-4)
        assert all_bytes - num_bytes == pytest.approx(num_saved * block_bytes, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        ("mixtral", {"num_local_experts": 4}, {"dtype": "bfloat16"}),
        ("qwen2", {}, {"dtype": "bfloat16", "quantization": "int8"}),
        ("minicpm3", {"num_key_value_heads": 4, "head_dim": 32, "kv_lora_rank": 32, "q_lora_rank": 32}, {}),
    ],
)
def test_experts_quantized_matrices_and_latents_are_offloaded(family, shape, settings, tmp_path):
    folder = make_checkpoint(tmp_path, family, num_hidden_layers=5, **shape)
    (expected, all_bytes), (values, num_bytes) = run(folder, **settings), run(folder, cpu_offload_gb=1, **settings)
    assert values == pytest.approx(expected, abs=1e-4) and num_bytes < 0.6 * all_bytes


@pytest.mark.slow
def test_adapters_apply_to_offloaded_matrices_and_updates_are_refused(tmp_path):
    pytest.importorskip("peft")
    from adapting import assert_matches, generate, make_adapter

    folder, prompt = make_checkpoint(tmp_path / "base", num_hidden_layers=4), random_tokens(0, 20)
    oracle = make_adapter(folder, tmp_path / "x")
    with Engine(model_path=str(folder), lora_paths=[f"x={tmp_path / 'x'}"], cpu_offload_gb=1, **SETTINGS) as engine:
        assert_matches(generate(engine, prompt, lora_path="x"), prompt, oracle, 1e-3)
        success, message, _ = engine.update_weights_from_disk(str(folder))
    assert not success and "--cpu-offload-gb" in message


def test_hosted_layers_are_refused(tiny_llama):
    with pytest.raises(StartupError, match="--cpu-offload-gb"):
        run(tiny_llama, cpu_offload_gb=1, model_impl="transformers")
