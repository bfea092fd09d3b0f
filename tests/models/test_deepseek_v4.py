"""DeepSeek V4 as it is published, and its hash routing. `cases/latent.py` has its ordinary case."""

import json
import re

import pytest
import torch
from harness import ALL_LOGPROBS, Harness, random_tokens, request
from safetensors.torch import load_file, save_file
from tiny import DEEPSEEK_V4, load_oracle, make_checkpoint, oracle_logprobs

from radixlm import Engine
from radixlm.errors import RequestError, StartupError
from radixlm.kernels.quantized import FP4_VALUES
from radixlm.model_runner.sizing import WorkerSizes, divide_memory

SETTINGS = {"dtype": "float32", "max_total_tokens": 512, "max_running_requests": 2}
FP8 = r"layers\.\d+\.(attn\.(wq_a|wq_b|wkv|wo_a|wo_b|indexer\.wq_b)|ffn\.shared_experts\.w\d)\.weight"
TABLE = "model.layers.0.ffn.gate.tid2eid"


def publish(folder, block):
    """Give a checkpoint the published names and formats: FP8 in blocks, FP4 experts, and a multi-token head."""
    stored = {"mtp.0.e_proj.weight": torch.ones(2, 2)}
    for name, x in load_file(folder / "model.safetensors").items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        stored[name] = x = x.clone()
        is_expert = ".experts." in name
        if is_expert or re.fullmatch(FP8, name):
            blocks = x.unflatten(1, (-1, 32 if is_expert else block)).unflatten(0, (-1, 1 if is_expert else block))
            scales = (blocks.abs().amax(dim=(1, 3), keepdim=True) / (6 if is_expert else 448)).log2().ceil().exp2()
            scaled = (blocks / scales).view(x.shape)
            stored[name.replace("weight", "scale")] = scales[:, 0, :, 0].to(torch.float8_e8m0fnu)
            stored[name] = scaled.to(torch.float8_e4m3fn)
        if is_expert:
            codes = (torch.bucketize(scaled.abs(), torch.tensor(FP4_VALUES[:7])) + 8 * (scaled < 0)).byte()
            stored[name] = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [block, block]}
    config = json.loads((folder / "config.json").read_text()) | {"expert_dtype": "fp4", "quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(config))


def assert_matches(folder, prompt, **settings):
    with Harness(folder, **SETTINGS, **settings) as engine:
        (scored,) = engine.run(request(0, prompt[:-20], 1, logprobs=ALL_LOGPROBS))
        (reply,) = engine.run(request(1, prompt, 12))
    tokens, start = prompt + reply.token_ids, len(prompt) - 1
    logprobs = oracle_logprobs(load_oracle(folder), tokens)
    expected = logprobs[torch.arange(start - 20), prompt[1:-20]].tolist()
    assert [entry.value for entry in scored.prompt_logprobs] == pytest.approx(expected, abs=1e-4)
    assert reply.token_ids == logprobs[start:-1].argmax(dim=1).tolist() and reply.num_cached_tokens >= start - 40


@pytest.fixture
def published(tmp_path):
    """With the published window and ratios, whose blocks span pages and chunks."""
    shape = DEEPSEEK_V4 | {"compress_rate_hca": 128, "sliding_window": 128, "index_head_dim": 32, "index_topk": 16}
    publish(make_checkpoint(tmp_path, "deepseek_v4", **shape), 32)
    return tmp_path


def test_the_published_layout_matches_transformers(published, caplog):
    settings = {"attention_backend": "torch_native", "page_size": 16, "chunked_prefill_size": 100}
    assert_matches(published, random_tokens(0, 378), **settings)
    assert "no layer for" not in caplog.text


@pytest.mark.slow
def test_the_published_layout_stays_small_on_the_cpu_kernels(published):
    """They round the inputs of FP4 matrices to 16 bits, which now and then changes a selection."""
    prompt = random_tokens(0, 300)
    with Harness(published, device="cpu", **SETTINGS) as engine:
        (reply,) = engine.run(request(0, prompt, 1, logprobs=ALL_LOGPROBS))
        assert engine.core.ready.memory_bytes["weight"] < 1.5 * (published / "model.safetensors").stat().st_size
    expected = oracle_logprobs(load_oracle(published), prompt)[torch.arange(299), prompt[1:]]
    assert (torch.tensor([entry.value for entry in reply.prompt_logprobs]) - expected).abs().quantile(0.9) < 1e-3


@pytest.mark.parametrize(
    ("page_size", "backend"), [(1, None), pytest.param(6, None, marks=pytest.mark.slow), (7, "torch_native")]
)
def test_pages_need_not_hold_whole_blocks(page_size, backend, tmp_path):
    """The last layer has hash routing too, although it computes only the rows whose logits are wanted."""
    shape = DEEPSEEK_V4 | {"num_hidden_layers": 2, "compress_ratios": [128, 4], "num_hash_layers": 2, "hc_mult": 3}
    make_checkpoint(tmp_path, "deepseek_v4", **shape)
    chosen = {"attention_backend": backend} if backend else {}
    assert_matches(tmp_path, random_tokens(0, 63), page_size=page_size, chunked_prefill_size=13, **chosen)


@pytest.mark.parametrize("experts", [[0, 6], [-1, 2], [3, 3]])
def test_a_bad_hash_table_is_refused(experts, tmp_path):
    path = make_checkpoint(tmp_path, "deepseek_v4", **DEEPSEEK_V4 | {"num_hidden_layers": 1}) / "model.safetensors"
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    tensors[TABLE][7] = torch.tensor(experts)
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(StartupError, match="distinct experts, from 0 to 5"):
        Engine(model_path=tmp_path, **SETTINGS)


def test_a_trainer_updates_it_by_the_names_of_transformers(tmp_path):
    model, prompt = load_oracle(make_checkpoint(tmp_path, "deepseek_v4", **DEEPSEEK_V4)), random_tokens(0, 30)
    state = model.state_dict()
    for name, x in state.items():
        x.copy_(x.roll(1, 0) if name.endswith("tid2eid") else x if ".experts." in name else 1.1 * x)
    with Engine(model_path=tmp_path, **SETTINGS) as engine:
        for table, cause in (torch.full((258, 2), 9), "distinct experts"), (torch.ones(258, 2), "needs integers"):
            is_done, message = engine.update_weights_from_tensor({TABLE: table})
            assert not is_done and cause in message
        for pair in state.items():
            assert ".experts." in pair[0] or engine.update_weights_from_tensor([pair])[0]
        params = {"max_new_tokens": 1}
        reply = engine.generate(input_ids=prompt, sampling_params=params, return_logprob=True, logprob_start_len=0)
        with pytest.raises(RequestError, match="input_embeds"):
            engine.generate(input_embeds=[[0.0] * 64], sampling_params=params)
    expected = oracle_logprobs(model, prompt)[torch.arange(29), prompt[1:]].tolist()
    assert [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]] == pytest.approx(expected, abs=1e-4)


def test_random_weights_run(tmp_path):
    make_checkpoint(tmp_path, "deepseek_v4", **DEEPSEEK_V4)
    with Harness(tmp_path, load_format="dummy", **SETTINGS) as engine:
        assert len(engine.run(request(0, random_tokens(0, 30), 5))[0].token_ids) == 5


@pytest.mark.parametrize(("window_bytes", "num_pages"), [(10, [1000, 800]), (30, [900, 270])])
def test_windows_leave_a_tenth_of_the_memory_to_the_whole_context(window_bytes, num_pages):
    sizes = WorkerSizes(context_length=10**6, page_size=1, num_slots=2, chunk_tokens=16, graph_sizes=[])
    assert divide_memory(9000, None, [(1, None), (window_bytes, 8)], sizes) == num_pages


@pytest.mark.parametrize(("num_bytes", "windowed"), [(90_000, 800), (16_000, 500)])
def test_windows_get_the_memory_that_a_limit_on_tokens_leaves_over(num_bytes, windowed):
    """As in a model with only windows, beside the small cache of its draft head."""
    sizes = WorkerSizes(context_length=10**6, page_size=1, num_slots=2, chunk_tokens=16, graph_sizes=[])
    assert divide_memory(num_bytes, 1000, [(30, 8), (1, None)], sizes) == [windowed, 1000]
