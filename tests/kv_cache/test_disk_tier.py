"""The disk tier with real models, on a GPU if there is one: what is found after a restart, and what must not be."""

import errno
import shutil
import subprocess
from contextlib import ExitStack

import pytest
import torch
from families import list_cases
from harness import random_tokens
from ranks import free_address
from safetensors.torch import load_file, save_file
from serving import wait_for

from radixlm import Engine
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.kv_cache.file_store import FileStore

COMMON = {"dtype": "float32", "max_running_requests": 2, "chunked_prefill_size": 64, "max_total_tokens": 256}
COMMON |= {"page_size": 4, "context_length": 200, "skip_tokenizer_init": True}
PROMPT = random_tokens(0, 141)
NAME = "model.layers.0.self_attn.v_proj.weight"


def start(model, folder, **settings):
    tier = {"hicache_storage_backend": "file", "hicache_storage_dir": folder}
    return Engine(model_path=str(model), **tier | COMMON | settings)


def ask(engine, **fields):
    """The number of cached tokens, and the logprobs."""
    params = {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}
    meta = engine.generate(input_ids=PROMPT, sampling_params=params, return_logprob=True, **fields)["meta_info"]
    return meta["cached_tokens"], pytest.approx([entry[0] for entry in meta["output_token_logprobs"]], abs=1e-3)


def ask_anew(model, folder, **settings):
    with start(model, folder, **settings) as engine:
        return ask(engine)


def test_the_key_follows_the_weights_contents(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(tmp_path / "kv"))
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    with start(tiny_llama, None) as engine:
        cold = ask(engine)
        assert engine.update_weights_from_tensor([(NAME, -weights[NAME])])[0]
        updated = ask(engine)
    assert cold[0] == updated[0] == 0 and cold[1].expected != updated[1]

    save_file(weights | {NAME: -weights[NAME]}, model / "model.safetensors")
    with start(model, tmp_path / "kv") as engine:
        assert ask(engine) == (140, updated[1].expected)
        assert ask(engine, cache_salt="other")[0] == 0
        assert engine.update_weights_from_tensor([(NAME, weights[NAME])])[0]
        assert ask(engine) == (140, cold[1].expected)


@pytest.mark.slow
def test_the_key_covers_the_settings(tiny_llama, tmp_path):
    others = [{"page_size": 2}, {"kv_cache_dtype": "fp8_e4m3"}, {"kv_cache_dtype": "fp8_e5m2"}]
    others += [{"json_model_override_args": {"rms_norm_eps": 0.01}}, {"load_format": "dummy"}]
    others += [] if torch.cuda.is_available() else [{"quantization": "int8"}]
    assert [ask_anew(tiny_llama, tmp_path, **settings)[0] for settings in ({}, *others)] == [0] * (1 + len(others))
    same = {"max_total_tokens": 400, "context_length": 180, "chunked_prefill_size": 32, "cpu_offload_gb": 1}
    assert ask_anew(tiny_llama, tmp_path, **same)[0] == 140


@pytest.mark.slow
def test_the_key_covers_an_adapters_contents(tiny_llama, tmp_path):
    pytest.importorskip("peft")
    from adapting import make_adapter

    hits = []
    for seed in 0, 1, 0:
        make_adapter(tiny_llama, tmp_path / "adapter", seed)
        with start(tiny_llama, tmp_path, lora_paths=[f"x={tmp_path / 'adapter'}"]) as engine:
            hits += [ask(engine, lora_path="x")[0], ask(engine)[0]]
    assert hits == [0, 0, 0, 140, 140, 140]


@pytest.mark.slow
def test_the_key_covers_the_weights_of_transformers_layers(tmp_path):
    list_cases()["llama"](model := tmp_path / "model")
    weights, hits = load_file(model / "model.safetensors"), []
    for sign in 1, -1, 1:
        save_file(weights | {NAME: sign * weights[NAME]}, model / "model.safetensors", {"format": "pt"})
        hits.append(ask_anew(model, tmp_path, model_impl="transformers")[0])
    assert hits == [0, 0, 140]


def test_a_full_disk_stops_nothing(tiny_llama, tmp_path, monkeypatch, caplog):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(FileStore, "_reserve", fail)
    with start(tiny_llama, tmp_path, log_level="warning") as engine:
        cold = ask(engine)
        assert ask(engine) == (140, cold[1].expected)
    assert caplog.text.count("No space left on device") == 1


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("valkey-server"), reason="it needs valkey-server")
def test_valkey_holds_the_tier_and_its_faults_are_misses(tiny_llama, tmp_path):
    valkey, address = pytest.importorskip("valkey"), free_address()
    flags = f"--bind 127.0.0.1 --port {address.partition(':')[2]} --requirepass hush --logfile log"
    tier = {"hicache_storage_backend": "valkey", "hicache_storage_url": (url := f"valkey://:hush@{address}")}
    with subprocess.Popen(["valkey-server", *flags.split()], cwd=tmp_path) as server, ExitStack() as stack:
        stack.callback(server.kill)
        wait_for(lambda: (tmp_path / "log").exists() and "Ready to accept" in (tmp_path / "log").read_text())
        for wrong, cause in (
            (url, "maxmemory"),
            (url.replace("hush", "hushed"), "cannot be used"),
            ("hush", "not valid"),
        ):
            with pytest.raises(StartupError, match=cause) as caught:
                start(tiny_llama, None, **tier | {"hicache_storage_url": wrong})
            assert "hush" not in str(caught.value)
        client = stack.enter_context(valkey.Valkey.from_url(url))
        client.config_set("maxmemory", "50mb", "maxmemory-policy", "allkeys-lru")

        cold = ask_anew(tiny_llama, None, **tier)
        with start(tiny_llama, None, **tier) as engine:
            assert cold[0] == 0 and ask(engine) == (140, cold[1].expected)
            assert "hush" not in repr(engine.get_server_info())
        for key in client.scan_iter():
            client.setrange(key, 200, b"damage")
        with start(tiny_llama, None, **tier) as engine:
            assert ask(engine) == (0, cold[1].expected)
            server.kill()
            assert ask(engine, cache_salt="other") == (0, cold[1].expected)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"disable_radix_cache": True}, "nothing to keep"),
        ({"hicache_storage_size": 0}, "least"),
        ({"hicache_storage_url": "valkey://x"}, "together"),
    ],
)
def test_what_cannot_work_is_refused(settings, cause):
    with pytest.raises(StartupError, match=cause):
        ServerArgs(model_path="any", hicache_storage_backend="file", **settings)
