"""Finding and reading GGUF files, and what is said about those that cannot be served."""

import random

import gguf
import pytest
import torch
from ggufs import convert, translate, write_gguf

from radixlm import Engine
from radixlm.checkpoint.gguf_config import read_generation_config
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.gguf_file import open_gguf
from radixlm.model_loader.weight_files import open_weights
from radixlm.models.registry import open_model
from radixlm.text.tokenizer import Tokenizer
from radixlm.tools.fingerprint import fingerprint


def open_all(path):
    args = ServerArgs(model_path=path)
    return open_model(args), open_weights(args), Tokenizer(args)


def test_the_metadata_is_what_the_packages_own_reader_finds(tiny_llama, tmp_path):
    path = convert(tiny_llama, tmp_path / "m.gguf", {"flags": [True, False], "scores": [0.5], "names": ["", "é\n"]})
    file = open_gguf(str(path), ServerArgs(model_path=path))
    for key, field in gguf.GGUFReader(path).fields.items():
        assert file.get(key, object) == pytest.approx(field.contents())


def test_stop_tokens_and_sampling_defaults_come_from_the_file(tiny_llama, tmp_path):
    edits = {"tokenizer.ggml.eos_token_id": 3, "general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    checkpoint, _, _ = open_all(convert(tiny_llama, tmp_path / "m.gguf", edits))
    assert checkpoint.eos_token_ids == [3, 257]
    assert checkpoint.sampling_defaults == {"temperature": 0.6, "top_k": 20}


@pytest.mark.parametrize(("kind", "stops"), [(gguf.TokenType.CONTROL, [0, 1]), (gguf.TokenType.USER_DEFINED, [1])])
def test_gemmas_html_tag_does_not_end_a_reply(tmp_path, kind, stops):
    metadata = {"tokenizer.ggml.tokens": ["</s>", "<end_of_turn>"], "tokenizer.ggml.token_type": [int(kind)] * 2}
    path = write_gguf(tmp_path / "m.gguf", {"general.architecture": "gemma3"} | metadata)
    assert read_generation_config(open_gguf(str(path), ServerArgs(model_path=path)))["eos_token_id"][3:] == stops


def test_any_split_file_or_their_folder_opens_the_whole_model(tiny_llama, tmp_path):
    convert(tiny_llama, tmp_path / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    (tmp_path / "mmproj-f16.gguf").touch()
    expected = open_weights(ServerArgs(model_path=tiny_llama)).tensors
    for path in first, third, tmp_path:
        tensors = open_weights(ServerArgs(model_path=path)).tensors
        assert all(torch.equal(tensors[name].read(), stored.read()) for name, stored in expected.items())

    before = fingerprint(ServerArgs(model_path=first))
    second.write_bytes(second.read_bytes()[:-1] + b"\1")
    assert fingerprint(ServerArgs(model_path=first)) != before
    second.unlink()
    with pytest.raises(StartupError, match=f"{second.name} is missing"):
        open_all(first)
    with pytest.raises(StartupError, match="one of several split files"):
        open_all(first.rename(tmp_path / "renamed.gguf"))
    with pytest.raises(StartupError, match="several GGUF models"):
        open_all(tmp_path)


def test_a_config_beside_the_file_does_not_hide_it(tiny_llama, tmp_path):
    """As in many GGUF repositories."""
    convert(tiny_llama, tmp_path / "m.gguf")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert open_all(tmp_path)[0].text_config.vocab_size == 258


def test_a_file_that_is_cut_anywhere_is_refused(tiny_llama, tmp_path):
    whole = convert(tiny_llama, path := tmp_path / "blob-without-a-suffix").read_bytes()
    for size in *range(8, 6000, 97), len(whole) // 2, len(whole) - 1:
        path.write_bytes(whole[:size])
        with pytest.raises(StartupError, match=f"cut off after {size:,} bytes"):
            open_all(path)


def test_a_damaged_header_gives_a_message(tiny_llama, tmp_path):
    whole, rng, num_refused = convert(tiny_llama, tmp_path / "m.gguf").read_bytes(), random.Random(0), 0
    for index in range(60):
        at = rng.randrange(6000)
        (path := tmp_path / f"{index}.gguf").write_bytes(whole[:at] + rng.randbytes(1) + whole[at + 1 :])
        try:
            open_all(path)
        except StartupError:
            num_refused += 1
    assert num_refused > 20


@pytest.mark.parametrize("offset", [1, 64, 2**64 - 32])
def test_a_tensor_is_never_read_from_other_bytes(tiny_llama, tmp_path, offset):
    reader = gguf.GGUFReader(path := convert(tiny_llama, tmp_path / "m.gguf"), "r+")
    reader.tensors[1].field.parts[-1][0] = offset
    reader.data.flush()
    with pytest.raises(StartupError, match="is damaged"):
        open_all(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "not a GGUF file"),
        (b"version https://git-lfs", r"\(23 bytes\).*Git LFS pointer"),
        (b"GGUF\0\0\0\3" + bytes(16), "big-endian"),
        (b"GGUF\x09\0\0\0" + bytes(16), "version 9"),
    ],
)
def test_what_is_not_a_model_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        open_all(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("edits", "added", "cause"),
    [
        ({"general.architecture": "rwkv7"}, None, "architecture 'rwkv7'"),
        ({"general.type": "adapter"}, None, "type 'adapter'"),
        ({"llama.block_count": None}, None, "lacks llama.block_count"),
        ({"llama.attention.head_count": [4, 2]}, None, "unfit llama.attention.head_count"),
        ({"llama.nextn_predict_layers": -(2**31)}, None, "unfit llama.nextn_predict_layers"),
        ({"llama.rope.freq_base": 0.0}, None, "unfit llama.rope.freq_base"),
        ({"llama.rope.scaling.factor": float("inf")}, None, "unfit llama.rope.scaling.factor"),
        ({"llama.rope.scaling.type": "longrope"}, None, "RoPE scaling 'longrope'"),
        ({"llama.attention.scale": 0.1}, None, "attention.scale to 0.1"),
        ({"tokenizer.ggml.pre": "new"}, None, "pre-tokenizer 'new'.*--tokenizer-path"),
        ({}, "blk.0.attn_q.scale", "blk.0.attn_q.scale"),
    ],
)
def test_what_would_change_the_answers_is_refused(tiny_llama, tmp_path, edits, added, cause):
    metadata, tensors = translate(tiny_llama)
    with pytest.raises(StartupError, match=cause):
        open_all(write_gguf(tmp_path / "m.gguf", metadata | edits, tensors | ({added: torch.ones(1)} if added else {})))


def test_a_context_too_long_for_memory_is_refused_until_it_is_lowered(tiny_llama, tmp_path):
    edits = {"llama.context_length": 1 << 24, "llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4096.0}
    settings = {"model_path": convert(tiny_llama, tmp_path / "m.gguf", edits), "attention_backend": "torch_native"}
    with pytest.raises(StartupError, match="lower --context-length"):
        Engine(**settings)
    with Engine(**settings, context_length=64) as engine:
        assert engine.generate("Hi", {"max_new_tokens": 1})["output_ids"]
