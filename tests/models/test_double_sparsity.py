"""Double sparsity against transformers with a masked attention, and the channel config from `radixlm calibrate`."""

import json

import pytest
import torch
from harness import Harness, random_tokens, request
from tiny import load_oracle, make_checkpoint, oracle_logprobs
from transformers import AttentionInterface

from radixlm.cli import main
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.models.registry import open_model
from radixlm.types import LogprobQuery
from radixlm.worker.model_spec import build_model

TEXT = "It is a truth universally acknowledged, that a model in possession of a long context must be in want of memory."
SPARSE = {"ds_heavy_channel_num": 5, "ds_heavy_token_num": 6, "ds_sparse_decode_threshold": 14}
SETTINGS = {"dtype": "float32", "chunked_prefill_size": 16, "page_size": 2, "max_total_tokens": 96}
KEY = "model.layers.{}.self_attn.{}_proj"


@pytest.fixture(scope="module")
def config(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("channels")
    (folder / "text").write_text(TEXT, encoding="utf-16")
    flags = ["--max-total-tokens", "128", "--chunked-prefill-size", "64", "--dtype", "float32"]
    main(["calibrate", str(tiny_llama), "--text", str(folder / "text"), "--output", str(folder / "out.json"), *flags])
    return folder / "out.json"


def enable(config, **settings):
    return {"enable_double_sparsity": True, "ds_channel_config_path": config} | settings


def run_with_mask(folder, tokens, find_mask):
    """`find_mask(layer, q, k)` gets [KV head, query, position, dim] and [KV head, 1, position, dim], after RoPE."""

    def attend(module, q, k, v, _, scaling, **options):
        q, k, v = q[0].unflatten(0, (k.shape[1], -1)), k[0, :, None], v[0, :, None]
        is_seen = find_mask(module.layer_idx, q, k) & torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
        weights = (q @ k.mT * scaling).masked_fill(~is_seen, -torch.inf).softmax(dim=3)
        return (weights @ v).flatten(0, 1).transpose(0, 1)[None], None

    AttentionInterface.register("masked", attend)
    model = load_oracle(folder)
    model.set_attn_implementation("masked")
    return oracle_logprobs(model, tokens)


def assert_like_the_paper(folder, config, prompt, reply):
    entries, tokens = json.loads(config.read_text()), prompt + reply.token_ids[:-1]

    def find_mask(layer, q, k):
        is_seen = torch.ones(len(k), 1, len(tokens), len(tokens), dtype=torch.bool)
        for head, order in enumerate(entries[KEY.format(layer, "k")]):
            scores = (q[head, :, :, order[:5]] @ k[head, 0, :, order[:5]].T).sum(dim=0)
            for row in range(max(len(prompt), 13), len(tokens)):
                is_seen[head, 0, row] = False
                is_seen[head, 0, row, scores[row, : row + 1].topk(6).indices] = True
        return is_seen

    values, token_ids = run_with_mask(folder, tokens, find_mask)[len(prompt) - 1 :].max(dim=1)
    assert reply.token_ids == token_ids.tolist()
    assert [entry.value for entry in reply.logprobs] == pytest.approx(values.tolist(), abs=1e-4)


def test_calibration_orders_channels_by_their_size(tiny_llama, config):
    from transformers import AutoTokenizer

    entries = json.loads(config.read_text())

    def compare(layer, q, k):
        for kind, x in {"q": q, "k": k, "qk": q * k}.items():
            sizes = x.abs().sum(dim=2).flatten(0, 1)
            ordered = sizes.gather(1, torch.tensor(entries.pop(KEY.format(layer, kind))))
            assert torch.allclose(ordered, sizes.sort(descending=True).values, rtol=1e-4)
        return torch.tensor(True)

    run_with_mask(tiny_llama, AutoTokenizer.from_pretrained(tiny_llama).encode(TEXT), compare)
    assert list(entries) == ["radixlm"]


def test_outputs_are_sparse_and_prompts_dense_whatever_is_cached(tiny_llama, config, monkeypatch):
    monkeypatch.setattr("radixlm.layers.double_sparsity.MAX_ROWS", 3)
    prompts = [random_tokens(0, 9), random_tokens(1, 25), random_tokens(2, 20)]  # the first crosses the threshold
    settings = enable(config, ds_heavy_channel_type="k", schedule_conservativeness=0, **SPARSE, **SETTINGS)

    def ask(engine, prompts):
        replies = engine.run(*(request(i, prompt, 24, logprobs=LogprobQuery()) for i, prompt in enumerate(prompts)))
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_like_the_paper(tiny_llama, config, prompt, reply)
        return replies

    with Harness(tiny_llama, **settings) as engine:
        assert any(reply.num_retractions for reply in ask(engine, prompts))
        (first,) = ask(engine, [prompts[2]])
        (second,) = ask(engine, [prompts[2] + first.token_ids])  # the first turn's output is computed again, densely
    assert second.num_cached_tokens == len(prompts[2])


def test_selecting_the_whole_context_is_dense_attention(tiny_llama, config):
    prompt, everything = random_tokens(0, 30), SPARSE | {"ds_heavy_token_num": 40, "ds_sparse_decode_threshold": 0}
    with Harness(tiny_llama, **enable(config, **everything, **SETTINGS)) as engine:
        (reply,) = engine.run(request(0, prompt, 11, logprobs=LogprobQuery()))
    expected = oracle_logprobs(load_oracle(tiny_llama), prompt + reply.token_ids[:-1])[len(prompt) - 1 :].amax(dim=1)
    assert [entry.value for entry in reply.logprobs] == pytest.approx(expected.tolist(), abs=1e-4)


def build(folder, config, **settings):
    args = ServerArgs(model_path=folder, **enable(config, **SPARSE | settings))
    return build_model(args, open_model(args), None)


def test_a_published_config_has_a_list_for_each_query_head(tiny_llama, tmp_path):
    dim = open_model(ServerArgs(model_path=tiny_llama)).config.head_dim
    lists = [[*first, *range(3, dim)] for first in ([2, 0, 1], [1, 2, 0], [0, 1, 2], [0, 2, 1])]
    (path := tmp_path / "config").write_text(json.dumps({KEY.format(i, "qk"): lists for i in (0, 1)}), "utf-8-sig")
    assert build(tiny_llama, path, ds_heavy_channel_num=2).model.blocks[1].mixer.sparsity.channels.tolist() == [
        [2, 1],
        [0, 1],
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c | {"radixlm": c["radixlm"] | {"vocab_size": 5}}, "is for another model"),
        (lambda c: c | {"radixlm": {"version": 2}}, "another version"),
        (lambda c: c | {KEY.format(2, "qk"): []}, "has 3 layers, and the model has 2"),
        (lambda c: {key: value for key, value in c.items() if ".1." not in key}, "lacks model.layers.1"),
        (lambda c: c | {KEY.format(0, "qk"): c[KEY.format(0, "qk")] * 2}, "4 query heads or 2 KV heads"),
        (lambda c: c | {KEY.format(0, "qk"): [[0, 1]] * 4}, "does not order"),
        (lambda c: c | {KEY.format(0, "qk"): "heavy"}, "does not order"),
        (lambda c: [c], "not a JSON object"),
    ],
)
def test_a_config_for_another_model_is_refused(tiny_llama, config, tmp_path, change, message):
    (tmp_path / "config").write_text(json.dumps(change(json.loads(config.read_text()))))
    with pytest.raises(StartupError, match=message):
        build(tiny_llama, tmp_path / "config")


def test_settings_that_cannot_work_are_refused(tiny_llama, config, tmp_path):
    with pytest.raises(StartupError, match="lower --ds-heavy-channel-num"):
        build(tiny_llama, config, ds_heavy_channel_num=999)
    with pytest.raises(StartupError, match="cannot be read"):
        build(tiny_llama, tmp_path)
    with pytest.raises(StartupError, match="together"):
        build(tiny_llama, None)
    with pytest.raises(StartupError, match="no such layer"):
        build(make_checkpoint(tmp_path, "mistral", sliding_window=8), config)


@pytest.mark.slow
def test_pages_on_disk_serve_only_the_same_channels(tiny_llama, config, tmp_path, monkeypatch):
    monkeypatch.setattr("radixlm.kv_cache.segments.BLOCK_TOKENS", 16)
    disk = SETTINGS | {"hicache_storage_backend": "file", "hicache_storage_dir": tmp_path}

    def count_cached(**settings):
        with Harness(tiny_llama, **disk, **settings) as engine:
            return engine.run(request(0, random_tokens(0, 40), 2))[0].num_cached_tokens

    sparse = enable(config, **SPARSE)
    assert [count_cached(**each) for each in (sparse, {}, sparse | {"ds_heavy_channel_type": "k"})] == [0, 0, 0]
    assert count_cached(**sparse) >= 32
