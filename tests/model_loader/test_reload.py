"""Live updates in an `Engine`. Afterwards it must answer as a fresh model with those weights would."""

import json
import random
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from adapting import SETTINGS, assert_matches, generate
from families import list_cases
from harness import random_tokens
from safetensors.torch import load_file, save_file
from serving import wait_for
from tiny import load_oracle, make_checkpoint
from weight_group import flatten

from radixlm import Engine
from radixlm.errors import EngineError, RequestError
from radixlm.model_loader.reload import WeightUpdater

PROMPT = random_tokens(0, 40)
KEY, UP = "model.layers.0.self_attn.k_proj.weight", "model.layers.1.mlp.up_proj.weight"


def perturb(tensors):
    generator = torch.Generator().manual_seed(1)
    return {name: t + (0.05 * torch.randn(t.shape, generator=generator)).to(t.dtype) for name, t in tensors.items()}


def holding(folder, tensors):
    oracle = load_oracle(folder)
    assert not oracle.load_state_dict(tensors, strict=False).unexpected_keys
    return oracle


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("trained"), use_cache=False)
    save_file(perturb(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def new(trained):
    return load_file(trained / "model.safetensors")


@pytest.fixture(scope="module")
def shared_engine(tiny_llama):
    with Engine(model_path=tiny_llama, watchdog_timeout=60, **SETTINGS) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine, tiny_llama):
    """With the first weights, and with the prompt in its cache."""
    assert shared_engine.update_weights_from_disk(tiny_llama, weight_version="old")[0]
    generate(shared_engine, PROMPT)
    return shared_engine


def assert_serves(engine, oracle, version="old"):
    result = generate(engine, PROMPT, logprob_start_len=-1)
    assert_matches(result, PROMPT, oracle)
    assert result["meta_info"]["weight_version"] == engine.get_weight_version() == version


def test_from_disk(engine, trained):
    assert engine.update_weights_from_disk(trained, weight_version="new")[::2] == (True, 0)
    assert_serves(engine, load_oracle(trained), "new")
    assert engine.update_weight_version("newer")[0]
    assert_serves(engine, load_oracle(trained), "newer")


@pytest.mark.parametrize("load_format", ["auto", "pt", "safetensors"])
def test_a_pickle_on_disk_needs_the_operators_consent(engine, trained, tmp_path, load_format):
    weights = load_file(trained / "model.safetensors")
    shutil.copytree(trained, tmp_path, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    torch.save(weights, tmp_path / "pytorch_model.bin")
    if load_format == "safetensors":  # whose index can name any file
        index = {"weight_map": dict.fromkeys(weights, "pytorch_model.bin")}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    success, message, _ = engine.update_weights_from_disk(tmp_path, load_format)
    assert not success and "is a pickle" in message
    if load_format == "pt":
        with Engine(model_path=tmp_path, load_format="pt", **SETTINGS) as willing:
            assert willing.update_weights_from_disk(tmp_path)[0]


def test_made_up_weights_give_way_to_real_ones_in_full_precision(tiny_llama):
    oracle = load_oracle(tiny_llama)
    with Engine(model_path=tiny_llama, load_format="dummy", **SETTINGS) as engine:
        assert engine.update_weights_from_tensor(oracle.named_parameters())[0]
        assert_matches(generate(engine, PROMPT), PROMPT, oracle)


def test_a_partial_update_keeps_the_rest_and_no_stale_cache(engine, tiny_llama, new):
    some = {name: new[name].clone() for name in (KEY, UP, "model.norm.weight")}
    oracle = holding(tiny_llama, some)
    assert engine.update_weights_from_tensor(some.items(), flush_cache=False)[0]
    for tensor in some.values():
        tensor.zero_()
    assert_serves(engine, oracle)
    for name, tensor in oracle.state_dict().items():
        assert engine.get_weights_by_name(name, 70) == tensor[:70].tolist()


@pytest.mark.parametrize(
    ("cause", "name", "tensor"),
    [
        ("has no tensor", "model.layers.2.mlp.up_proj.weight", torch.zeros(96, 64)),
        ("needs floats of shape", UP, torch.zeros(64, 96)),
        ("needs floats of shape", UP, torch.zeros(96, 64, dtype=torch.int32)),
        ("NaN", UP, torch.zeros(96, 64).fill_diagonal_(torch.nan)),
        ("too large", UP, torch.full((96, 64), 1e300, dtype=torch.float64)),
        ("not a plain tensor", UP, [1.0]),
        ("not a plain tensor", UP, torch.zeros(96, 64, device="meta")),
        ("twice", KEY, torch.zeros(32, 64)),
    ],
)
def test_a_bad_update_changes_nothing(engine, tiny_llama, new, cause, name, tensor):
    success, message = engine.update_weights_from_tensor([(KEY, new[KEY]), (name, tensor)], weight_version="bad")
    assert not success and cause in message
    assert_serves(engine, load_oracle(tiny_llama))


def test_a_bad_checkpoint_changes_nothing(engine, tiny_llama, new, tmp_path):
    other = make_checkpoint(tmp_path / "other", rms_norm_eps=0.1)
    short = make_checkpoint(tmp_path / "short")
    save_file({name: tensor for name, tensor in new.items() if name != UP}, short / "model.safetensors")
    for folder, cause in (
        (other, "rms_norm_eps=0.1"),
        (short, f"lacks the tensor {UP}"),
        (tmp_path / "x", "not a folder"),
    ):
        success, message, _ = engine.update_weights_from_disk(folder, weight_version="bad")
        assert not success and cause in message
    assert_serves(engine, load_oracle(tiny_llama))


def test_an_update_that_breaks_off_serves_nothing_until_it_is_sent_again(engine, trained, new, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(WeightUpdater, "apply", fail)
        assert "out of memory" in engine.update_weights_from_tensor(new)[1]
    with pytest.raises(EngineError, match="broke off"):
        generate(engine, PROMPT)
    assert engine.update_weights_from_tensor(new)[0]
    assert_serves(engine, load_oracle(trained))


def test_a_flattened_bucket(engine, tiny_llama, new):
    some = {"model.rotary_emb.inv_freq": torch.ones(3, dtype=torch.uint8), KEY: new[KEY], UP: new[UP].bfloat16()}
    bucket = flatten(some)  # whose second tensor is not aligned
    assert engine.update_weights_from_tensor(bucket, "flattened_bucket")[0]
    assert_serves(engine, holding(tiny_llama, {KEY: some[KEY], UP: some[UP]}))
    with pytest.raises(RequestError, match="a flattened bucket needs"):
        engine.update_weights_from_tensor(bucket | {"flattened_tensor": torch.ones(5)}, "flattened_bucket")


@pytest.mark.parametrize("order", [1, -1])
def test_a_refused_bucket_beside_a_good_one_serves_nothing_until_it_is_sent_again(engine, tiny_llama, new, order):
    engine.pause_generation()
    for bucket in [{KEY: new[KEY]}, {UP: new[UP] * torch.nan, "typo": new[UP]}][::order]:
        assert engine.update_weights_from_tensor(bucket)[0] == (KEY in bucket)
    engine.continue_generation()
    with pytest.raises(EngineError, match=f"1 missing tensors, such as {UP}"):
        generate(engine, PROMPT)
    assert engine.update_weights_from_tensor({UP: new[UP]})[0]
    assert_serves(engine, holding(tiny_llama, {KEY: new[KEY], UP: new[UP]}))


def test_the_checker_finds_what_an_update_left_out(engine, tiny_llama, new):
    old, checksum = load_file(tiny_llama / "model.safetensors"), engine.check_weights().per_engine_checksum
    assert "no snapshot" in engine.check_weights("compare").message
    assert engine.check_weights("snapshot").success and engine.check_weights("reset_tensors").success
    assert engine.update_weights_from_tensor({name: tensor for name, tensor in old.items() if name != KEY})[0]
    assert KEY in engine.check_weights("compare").message and engine.check_weights().per_engine_checksum != checksum
    with pytest.raises(EngineError, match=KEY):
        generate(engine, PROMPT)
    assert engine.update_weights_from_tensor({KEY: old[KEY]})[0]
    assert engine.check_weights("compare").success and engine.check_weights().per_engine_checksum == checksum
    assert_serves(engine, load_oracle(tiny_llama))


def test_under_load_each_reply_comes_from_one_version(engine, tiny_llama, trained):
    folders = {"old": tiny_llama, "new": trained}
    with ThreadPoolExecutor(4) as threads:
        replies = [threads.submit(generate, engine, PROMPT, 20 + i, logprob_start_len=-1) for i in range(40)]
        replies[2].result()
        assert engine.update_weights_from_disk(trained, weight_version="new")[0]
    results = [reply.result() for reply in replies] + [generate(engine, PROMPT)]
    oracles = {version: load_oracle(folder) for version, folder in folders.items()}
    assert {result["meta_info"]["weight_version"] for result in results} == oracles.keys()
    for result in results:
        assert_matches(result, PROMPT, oracles[result["meta_info"]["weight_version"]])


@pytest.mark.parametrize("aborts", [False, True])
def test_a_paused_request_ends_or_goes_on_with_the_new_weights(engine, trained, aborts):
    router = engine._frontend.client
    stream = generate(engine, PROMPT, 400, stream=True, logprob_start_len=-1)
    next(stream)
    router.pause("in_place")
    assert engine.update_weights_from_disk(trained, abort_all_requests=aborts)[::2] == (True, int(not aborts))
    router.resume()
    *_, last = stream
    assert last["meta_info"]["finish_reason"]["type"] == ("abort" if aborts else "length")
    if not aborts:
        del last["meta_info"]["output_token_logprobs"][:-10]
        assert_matches(last, PROMPT, load_oracle(trained))


def test_release_and_resume(engine, tiny_llama, trained, new):
    on_gpu = torch.cuda.is_available()
    held = torch.cuda.memory_allocated() if on_gpu else 0
    for _ in range(2):
        engine.release_memory_occupation()
    pool, *_ = engine._frontend._transport._core.worker.runner.pools
    num_bytes = pool.untyped_storage().nbytes()
    assert num_bytes == 0
    assert not on_gpu or torch.cuda.memory_allocated() < held - (1 << 19)
    with pytest.raises(EngineError, match="resume_memory_occupation"):
        generate(engine, PROMPT)
    assert "released" in engine.update_weights_from_tensor(new)[1]
    for _ in range(2):
        engine.resume_memory_occupation()
    assert_serves(engine, load_oracle(tiny_llama))

    engine.release_memory_occupation()
    engine.resume_memory_occupation(["weights"])
    assert engine.update_weights_from_tensor(new)[0]
    engine.resume_memory_occupation(["kv_cache"])
    assert_serves(engine, load_oracle(trained))
    with pytest.raises(RequestError, match="tags"):
        engine.release_memory_occupation(["everything"])


def test_parked_tensors_hold_no_memory_and_come_back():
    from radixlm.worker.sleep import FreedStorages

    whole, freed = torch.arange(12.0), FreedStorages(keeps_contents=True)
    view = whole.view(3, 4)[1]
    freed.free([view, whole])
    assert whole.untyped_storage().nbytes() == 0
    freed.restore()
    assert view.tolist() == [4, 5, 6, 7]


@pytest.mark.slow
def test_from_a_group(engine, tiny_llama, trained, new, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        command = [sys.executable, Path(__file__).with_name("trainer.py"), str(port), str(descriptor), trained]
        trainer = subprocess.Popen(command, pass_fds=[descriptor])
    try:
        assert engine.init_weights_update_group("127.0.0.1", port, 1, 2, "g", "gloo")[0]
        assert "exists already" in engine.init_weights_update_group("127.0.0.1", port, 1, 2, "g", "gloo")[1]
        names = sorted(new)
        kinds = [torch.float32] * len(names), [new[name].shape for name in names]
        assert "no tensor" in engine.update_weights_from_distributed(["wrong", *names[1:]], *kinds, "g")[1]
        assert_serves(engine, load_oracle(tiny_llama))
        assert engine.update_weights_from_distributed(names, *kinds, "g", weight_version="new")[0]
        assert engine.init_weights_update_group("127.0.0.1", port, 1, 2, "spare", "gloo")[0]
        assert engine.destroy_weights_update_group("spare")[0]
        wait_for(lambda: trainer.poll() is not None)
        assert "a broadcast failed" in engine.update_weights_from_distributed(names, *kinds, "g")[1]
        assert "no group" in engine.destroy_weights_update_group("g")[1]
        assert_serves(engine, load_oracle(trained), "new")
    finally:
        trainer.kill()
        trainer.wait()


CASES = ["llama-biased-tied", "gpt2", "phi3", "gemma2", "command-r-plus", "qwen2-moe", "gpt-oss", "deepseek-v3"]


@pytest.mark.slow
@pytest.mark.parametrize("case", [*CASES, "gemma4-experts", "llama4-scout", "qwen3-next", "llama-sharded-bf16"])
def test_any_family_can_be_updated_a_few_tensors_at_a_time(case, tmp_path):
    list_cases()[case](tmp_path)
    shards = {path: perturb(load_file(path)) for path in tmp_path.glob("*.safetensors")}
    pairs = [pair for shard in shards.values() for pair in shard.items()]
    random.Random(0).shuffle(pairs)
    with Engine(model_path=tmp_path, **SETTINGS) as engine:
        before = generate(engine, PROMPT)
        for first in range(0, len(pairs), 5):
            assert engine.update_weights_from_tensor([(n, t.float()) for n, t in pairs[first : first + 5]])[0]
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        after = generate(engine, PROMPT)
        for name, tensor in pairs:
            if re.fullmatch(r"(model|transformer)\.\w+\.1\.(.*(_proj|c_attn)|input_layernorm|ln_1)\.\w+", name):
                if "experts" in name or "shared_expert" in name or "kv_b" in name:
                    with pytest.raises(RequestError, match="cannot be read back"):
                        engine.get_weights_by_name(name)
                else:
                    found = torch.tensor(engine.get_weights_by_name(name, 150))
                    torch.testing.assert_close(found, tensor[:150].float())
    for path, shard in shards.items():
        path.unlink()
        save_file(shard, path)
    with Engine(model_path=tmp_path, **SETTINGS) as fresh:
        expected = generate(fresh, PROMPT)
    scores = [result["meta_info"]["input_token_logprobs"] for result in (before, after, expected)]
    assert scores[0] != scores[1] == scores[2] and after["output_ids"] == expected["output_ids"]


@pytest.mark.slow
def test_quantized_matrices_are_updated_whole_or_in_a_pause(tiny_llama, trained, new):
    with Engine(model_path=tiny_llama, quantization="int8", **SETTINGS) as engine:
        assert "send them in one update" in engine.update_weights_from_tensor([(UP, new[UP])])[1]
        engine.pause_generation()
        for name, tensor in new.items():
            if name != KEY:
                reused = tensor.clone()
                assert engine.update_weights_from_tensor({name: reused})[0]
                reused.zero_()
        engine.continue_generation()
        with pytest.raises(EngineError, match=KEY):
            generate(engine, PROMPT)
        assert engine.update_weights_from_tensor({KEY: new[KEY]})[0]
        after = generate(engine, PROMPT)["meta_info"]
    with Engine(model_path=trained, quantization="int8", **SETTINGS) as fresh:
        assert after["input_token_logprobs"] == generate(fresh, PROMPT)["meta_info"]["input_token_logprobs"]


@pytest.mark.slow
def test_a_vision_tower_may_come_along_unchanged(tmp_path):
    from seeing import Oracle

    Oracle(tmp_path, "qwen2_5_vl")
    tensors = load_file(tmp_path / "model.safetensors")
    with Engine(model_path=tmp_path, **SETTINGS) as engine:
        before = generate(engine, PROMPT)["meta_info"]["input_token_logprobs"]
        assert "vision tower cannot be updated" in engine.update_weights_from_tensor(perturb(tensors))[1]
        assert engine.update_weights_from_disk(tmp_path)[0]
        assert generate(engine, PROMPT)["meta_info"]["input_token_logprobs"] == before
        assert engine.update_weights_from_tensor(tensors | perturb({UP: tensors[UP]}))[0]
        assert generate(engine, PROMPT)["meta_info"]["input_token_logprobs"] != before
