"""Weight files of each format, and the tensors in them that are missing, extra or under another prefix."""

import json
import logging
import shutil
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from harness import ALL_LOGPROBS, Harness, request
from safetensors.torch import load_file, save_file
from tiny import make_checkpoint

from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.model_loader import weight_files
from radixlm.model_loader.weight_names import PrefixedSource, WeightNames

SETTINGS = {"attention_backend": "torch_native", "max_total_tokens": 64}


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture
def weights(tiny_llama):
    return load_file(tiny_llama / "model.safetensors")


def answer(folder, **settings):
    with Harness(folder, **SETTINGS, **settings) as engine:
        return engine.run(request(0, [1, 2, 3], 3, logprobs=ALL_LOGPROBS))[0]


def save_shards(weights, folder):
    homes = {name: f"part-{index % 3}.bin" for index, name in enumerate(weights)}
    for home in set(homes.values()):
        torch.save({name: weights[name] for name in weights if homes[name] == home}, folder / home)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))


@pytest.mark.parametrize(
    "save",
    [
        lambda weights, folder: torch.save(weights, folder / "pytorch_model.bin"),
        save_shards,
    ],
)
def test_bin_files_give_what_safetensors_do(tiny_llama, folder, weights, save):
    save(weights, folder)
    assert answer(folder) == answer(tiny_llama)
    with pytest.raises(StartupError, match=r"no \.safetensors weights"):
        answer(folder, load_format="safetensors")


def test_the_oldest_bin_files_load_if_pytorch_can_do_so_safely(tiny_llama, folder, weights):
    torch.save(weights, path := folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except Exception:
        with pytest.raises(StartupError, match=r"before PyTorch 1\.6"):
            answer(folder)
    else:
        assert answer(folder) == answer(tiny_llama)


def test_a_variant_does_not_replace_the_usual_files_tensors(folder):
    save_file({"x": torch.zeros(1)}, folder / "model.safetensors")
    save_file({"x": torch.ones(1), "y": torch.ones(1)}, folder / "model_ema.safetensors")
    source = weight_files.open_weights(ServerArgs(model_path=folder))
    assert (source.read("x", (1,)), source.read("y", (1,))) == (0, 1)


def test_one_file_saved_over_shards_is_found(tiny_llama, tmp_path):
    make_checkpoint(tmp_path, max_shard_size="100KB")
    make_checkpoint(tmp_path)
    assert answer(tmp_path) == answer(tiny_llama)


def test_the_load_format_chooses_among_both(folder):
    save_file({"x": torch.zeros(1)}, folder / "model.safetensors")
    torch.save({"x": torch.ones(1)}, folder / "pytorch_model.bin")
    for load_format, expected in (("auto", 0), ("safetensors", 0), ("pt", 1)):
        assert (
            weight_files.open_weights(ServerArgs(model_path=folder, load_format=load_format)).read("x", (1,))
            == expected
        )


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda w, f: torch.save(w | {"step": Fraction(1, 3)}, f / "pytorch_model.bin"), "objects other than tensors"),
        (lambda w, f: torch.save([1], f / "pytorch_model.bin"), "not a table of tensors"),
        (lambda w, f: (f / "pytorch_model.bin").write_bytes(b""), "cannot be read"),
        (lambda w, f: (save_shards(w, f), (f / "part-1.bin").unlink()), "part-1.bin is missing"),
        (lambda w, f: (f / "model.safetensors.index.json").write_text('{"weight_map": [1]}'), "weight_map"),
        (lambda w, f: save_shards(w | {"model.norm.weight": torch.ones(64).int()}, f), "norm.weight is torch.int32"),
        (lambda w, f: save_shards({k.removeprefix("model."): v for k, v in w.items()}, f), "add --is-embedding"),
    ],
)
def test_bad_weights_get_one_line(folder, weights, write, message):
    write(weights, folder)
    with pytest.raises(StartupError, match=message) as caught:
        answer(folder)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
@pytest.mark.parametrize("extra", ["model.layers.1.self_attn.q_proj.bias", "model.norm.bias", "lm_head.bias"])
def test_an_unused_tensor_in_a_layer_stops_the_start(folder, weights, extra, model_impl):
    save_shards(weights | {extra: torch.ones(64)}, folder)
    with pytest.raises(StartupError, match=f"no place for '{extra}'"):
        answer(folder, model_impl=model_impl)


@pytest.mark.parametrize("names", [("model-1-of-2", "model-1-of-3"), ("step100", "step200")])
def test_two_checkpoints_in_one_folder_stop_the_start(tmp_path, names):
    for index, name in enumerate(names):
        save_file({f"own{index}": torch.ones(1)}, tmp_path / f"{name}.safetensors")
    assert weight_files.open_weights(ServerArgs(model_path=tmp_path)).tensors.keys() == {"own0", "own1"}
    save_file({"own0": torch.zeros(1)}, tmp_path / f"{names[1]}.safetensors")
    with pytest.raises(StartupError, match="own0 is in both"):
        weight_files.open_weights(ServerArgs(model_path=tmp_path))


def test_harmless_tensors_are_left_out_in_silence(tiny_llama, folder, weights, caplog):
    harmless = dict.fromkeys(("k_scale", "rotary_emb.inv_freq", "rotary_emb.cos_cached", "masked_bias"), 1.0)
    harmless["q_proj.bias"] = 0.0
    extra = {f"model.layers.1.self_attn.{name}": torch.full((64,), value) for name, value in harmless.items()}
    save_shards(weights | extra, folder)
    assert answer(folder) == answer(tiny_llama)
    assert not caplog.text


def test_layers_that_are_cut_off_get_a_warning(tiny_llama, caplog):
    caplog.set_level(logging.WARNING, "radixlm")  # an earlier engine may have raised it
    assert len(answer(tiny_llama, json_model_override_args='{"num_hidden_layers": 1}').token_ids) == 3
    assert "no layer for 'model.layers.1." in caplog.text and "4 more tensors" in caplog.text


def test_a_family_may_name_other_prefixes_and_unread_tensors(tmp_path):
    tensors = {name: torch.ones(2) for name in ("language_model.norm.weight", "mtp.0.weight", "other.weight")}
    (tmp_path / "part").mkdir()
    save_file(tensors, tmp_path / "part/model.safetensors")
    source = weight_files.open_weights(ServerArgs(model_path=tmp_path), "part")
    naming = WeightNames({}, prefixes={"model.": ("", "language_model.")}, unread=("mtp.*",))
    assert PrefixedSource(source, naming.prefixes).read("model.norm.weight", (2,)).tolist() == [1, 1]
    assert naming.find_unexpected(source.unread) == ["other.weight"]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mappings")
def test_a_header_is_parsed_once_and_each_mapping_goes_with_its_tensor(tmp_path, monkeypatch):
    tensors = {f"expert.{index}": torch.full((3,), index, dtype=torch.float16) for index in range(1500)}
    save_file(tensors, path := tmp_path / "model.safetensors")
    source = weight_files.WeightFiles([path])
    monkeypatch.setattr(weight_files, "safe_open", None)
    monkeypatch.setattr(weight_files, "json", None)
    held = {name: source.read(name, (3,)) for name in tensors}  # more than a process may have open files
    assert all(torch.equal(held[name], tensors[name]) for name in tensors)
    held = held["expert.7"]
    assert Path("/proc/self/maps").read_text().count(str(path)) == 1


def test_a_tensor_may_begin_at_any_byte(tmp_path):
    header = json.dumps({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode().ljust(101)
    content = len(header).to_bytes(8, "little") + header + torch.tensor([1.5, -2]).numpy().tobytes()
    (path := tmp_path / "model.safetensors").write_bytes(content)
    assert weight_files.WeightFiles([path]).read("x", (2,)).tolist() == [1.5, -2]
