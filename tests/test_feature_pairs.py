"""Every pair of features gives the plain answer, and each feature is seen to do its work.

The plain answer comes from the same weights, one request at a time and without a prefix cache. Unless they are
quantized, the reference kernels compute it on a CPU. With a GPU, the pairs that need one device run on it.
"""

import base64
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from itertools import combinations, count, product
from pathlib import Path
from tempfile import mkdtemp

import hearing
import peft
import pytest
import seeing
import torch
from drafting import EXPERTS, HYBRID, INDEXER, LATENT, NEMOTRON, make_random_head
from ggufs import convert
from msgspec import msgpack
from ranks import other_ranks
from safetensors.torch import load_file, save_file
from tiny import DEEPSEEK_V4, GEMMA4_E, GEMMA4_EXPERTS, LLAMA4, NGRAMS, QWEN4, enlarge_keys, make_checkpoint

from radixlm import Engine
from radixlm.config import ServerArgs
from radixlm.engine.core.event_publisher import EventPublisher
from radixlm.errors import StartupError
from radixlm.tools.channel_statistics import calibrate
from radixlm.worker.host_pools import HostPools

HAS_GPU = torch.cuda.is_available()
MODEL = ("recurrent", "windows", "latent", "experts", "pictures", "shared_kv", "chunks", "mamba", "short_conv")
SPARSE = ("indexer", "double_sparsity")
DRAFTERS = ("NGRAM", "STANDALONE", "EAGLE", "EAGLE3", "NEXTN", "DFLASH")
RANKS = ("tp", "pp", "dp_attention")
OTHERS = ("lora", "quantization", "grammars", "host_tier", "disaggregation", "deterministic", "memory_release")
OTHERS += ("disk_tier", "thinking_budget", "routed_experts")

# There is nothing to run: no supported family has both, or the two are values of one flag.
ABSENT = [
    *({"recurrent", "windows"}, {"recurrent", "latent"}, {"windows", "latent"}, {"windows", "NEXTN"}),
    *({kind, other} for kind in ("shared_kv", "chunks") for other in ("recurrent", "latent")),
    *({"chunks", "NEXTN"}, {"short_conv", "NEXTN"}),
    *({"chunks", other} for other in ("windows", "pictures", "shared_kv")),
    {"routed_experts", "experts"},  # the first brings the second
    {"recurrent", "EAGLE"},  # for the families with recurrent layers, EAGLE means NEXTN
    *({own, other} for own in ("mamba", "short_conv") for other in set(MODEL) - {"experts"}),
    *map(set, combinations(DRAFTERS, 2)),
    {"indexer", "EAGLE"},  # EAGLE means NEXTN here too
    {"double_sparsity", "NEXTN"},  # it needs a hybrid, as below
]
NOT_DETERMINISTIC_ON_GPUS = {"pictures", *SPARSE}
CHANGE_THE_ANSWER = {"quantization", "lora", "grammars", "thinking_budget", "logit_processors", "fp8_cache"}
CHANGE_THE_ANSWER |= {"double_sparsity"}
PAIRS = [pair for pair in combinations(MODEL + DRAFTERS + RANKS + OTHERS, 2) if set(pair) not in ABSENT]
PAIRS += [pair for pair in product(SPARSE, DRAFTERS + RANKS + OTHERS) if set(pair) not in ABSENT]
MANY_AT_ONCE = [
    ("shared_kv", "routed_experts", "NGRAM", "lora", "quantization", "host_tier"),
    ("mamba", "experts", "NGRAM", "quantization", "lora", "host_tier"),
    ("short_conv", "EAGLE3", "lora", "disk_tier", "logit_processors"),
    ("recurrent", "NEXTN", "host_tier", "thinking_budget"),
    ("tp", "host_tier", "disaggregation", "thinking_budget"),
    ("recurrent", "routed_experts", "NEXTN", "quantization", "lora", "grammars", "host_tier", "disaggregation"),
    ("recurrent", "pictures", "STANDALONE", "dp_attention", "pp", "host_tier", "disaggregation", "memory_release"),
]
OUTSIDE_THE_PAIRS = [
    ("dp_attention", "host_tier", "kv_events"),
    ("gguf", "recurrent", "NEXTN", "disk_tier", "grammars"),
    ("recurrent", "pictures", "STANDALONE", "dp_attention", "pp", "disk_tier", "disaggregation"),
    ("offload", "EAGLE3", "tp"),
    ("offload", "NEXTN", "pp"),
    ("shared_kv", "NEXTN", "lora", "host_tier", "disaggregation", "memory_release"),  # Gemma 4's assistant
    ("recurrent", "no_reuse", "disaggregation"),
    ("fp8_cache", "pp", "STANDALONE", "host_tier", "disaggregation", "lora", "memory_release"),
    ("fp8_cache", "latent", "NEXTN", "host_tier"),
    ("logit_processors", "tp", "grammars"),
    ("qwen4", "NEXTN", "lora", "quantization", "host_tier", "disaggregation", "memory_release"),
    ("mamba", "latent_moe", "NEXTN", "routed_experts", "lora", "tp"),
    ("qwen4", "EAGLE3", "pp", "disk_tier"),
    ("compressed", "NGRAM", "lora", "quantization", "fp8_cache", "host_tier", "disaggregation", "memory_release"),
    ("compressed", "EAGLE3", "pp", "dp_attention", "disk_tier", "routed_experts", "deterministic"),
    ("indexer", "NEXTN", "dp_attention", "host_tier", "disaggregation", "memory_release"),
    ("indexer", "NGRAM", "pp", "quantization", "fp8_cache", "lora", "disk_tier"),
    ("indexer", "NGRAM", "dp_attention", "quantization", "lora", "disk_tier"),
    ("double_sparsity", "EAGLE3", "tp", "grammars", "host_tier", "disaggregation"),
    ("double_sparsity", "recurrent", "pictures", "NEXTN", "dp_attention", "disk_tier"),
]

DEPTH = {"num_hidden_layers": 4}
RECURRENT = HYBRID | DEPTH | {"layer_types": ["linear_attention", "full_attention"] * 2}
WINDOWS = DEPTH | {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"] * 2}
# Every row takes all experts, so that rounding breaks no tie.
MIXTRAL = DEPTH | {"num_local_experts": 4, "num_experts_per_tok": 4 if HAS_GPU else 2}
DEEPSEEK = LATENT | DEPTH | {"num_experts_per_tok": MIXTRAL["num_experts_per_tok"]}
DEEPSEEK |= {"kv_lora_rank": 512, "q_lora_rank": 32, "head_dim": 64, "qk_rope_head_dim": 64} if HAS_GPU else {}
DEEPSEEK |= {"qk_nope_head_dim": 32, "v_head_dim": 32} if HAS_GPU else {}
LFM2 = DEPTH | {"layer_types": ["conv", "full_attention"] * 2, "num_experts": 4, "moe_intermediate_size": 32}
SIZES = {"max_total_tokens": 112, "context_length": 112, "page_size": 4, "max_running_requests": 4}
SIZES |= {"chunked_prefill_size": 24, "mamba_track_interval": 4, "max_mamba_cache_size": 9}
SIZES |= {"disable_auto_speculation": True}  # a case with NEXTN leaves its head in the checkpoint
TOLERANCES = {"float32": 1e-3 if HAS_GPU else 1e-4, "float16": 0.01, "bfloat16": 0.12}  # of a logprob
DOCUMENTS = [f"{name} wrote this. " * 3 for name in ("Ann", "Bob", "Cem", "Dua")]
ROOMS = count(step=100)


def choose_family(features):
    """The model type and its shape. With pictures, the shape is that of the language model."""
    features |= {"experts"} if "routed_experts" in features else set()
    if "shared_kv" in features:  # with per-layer embeddings
        experts = GEMMA4_EXPERTS | {"top_k_experts": 6 if HAS_GPU else 2} if "experts" in features else {}
        return ("gemma4-e", {}) if "pictures" in features else ("gemma4_text", experts | GEMMA4_E)
    if "qwen4" in features:
        return "qwen4_exp_text", RECURRENT | EXPERTS | QWEN4 | NGRAMS | {"ple_layer_ids": [3]}
    if "compressed" in features:
        return "deepseek_v4", DEEPSEEK_V4 | {"num_experts_per_tok": 6 if HAS_GPU else 2}
    if "indexer" in features:
        shape = DEEPSEEK | INDEXER | {"indexer_types": ["full", "shared"] * 2, "index_head_dim": 64}
        # A CPU's int8 has a scale for every 32 inputs of a shard, so half of an expert must be whole groups.
        return "glm_moe_dsa", shape | (
            {"moe_intermediate_size": 64} if {"quantization", "dp_attention"} <= features else {}
        )
    if "chunks" in features:
        return "llama4_text", LLAMA4 | {"num_experts_per_tok": MIXTRAL["num_experts_per_tok"]}
    if "pictures" in features:
        if features & {"recurrent", "NEXTN"}:
            return "qwen3_5", seeing.HYBRID | RECURRENT
        if features & {"latent", "experts"}:
            text = {"model_type": "deepseek_v2", **DEEPSEEK} if "latent" in features else {"model_type": "mixtral"}
            return "llava", MIXTRAL | text
        return ("gemma3", WINDOWS) if "windows" in features else ("qwen3_vl", DEPTH)
    picks = {"num_experts_per_tok": MIXTRAL["num_experts_per_tok"]}
    if "mamba" in features:
        picks |= {"moe_latent_size": 32} if "latent_moe" in features else {}
        return "nemotron_h", NEMOTRON | picks | {"hybrid_override_pattern": "ME*M" if "experts" in features else "M-*M"}
    if "short_conv" in features:
        return "lfm2_moe", LFM2 | picks | {"num_dense_layers": 1 if "experts" in features else 4}
    if "recurrent" in features:
        experts = EXPERTS | picks
        return ("qwen3_next", RECURRENT | experts) if "experts" in features else ("qwen3_5_text", RECURRENT)
    if features & {"latent", "NEXTN"}:
        return "deepseek_v2" if "EAGLE" in features else "deepseek_v3", DEEPSEEK
    if "experts" in features:
        return "mixtral", MIXTRAL | ({"sliding_window": 20} if "windows" in features else {})
    if "fp8_cache" in features:  # with a layer that keeps an unquantized cache
        return "qwen2", DEPTH
    return ("qwen2", WINDOWS | {"use_sliding_window": True}) if "windows" in features else ("llama", DEPTH)


class Model:
    """A tiny checkpoint, with an adapter for it, and a drafter of each kind."""

    def __init__(self, folder, family, shape):
        self.folder, self.path, self.family, self.shape, self.mark = folder, folder / "model", family, shape, ""
        if family in seeing.CASES:
            self.mark = seeing.Oracle(self.path, family, **shape).case.image
        else:
            make_checkpoint(self.path, family, **shape)
        if (family, shape) == ("qwen2", DEPTH):
            enlarge_keys(self.path)
        self.write_adapter(folder / "lora")
        self.drafters, self.answers = {}, {}

    def write_adapter(self, folder):
        generator, tensors = torch.Generator().manual_seed(0), {}
        for name, weight in load_file(self.path / "model.safetensors").items():
            if name.endswith(("o_proj.weight", "wo_b.weight", ".in_proj.weight", "conv.out_proj.weight")):
                stem = "base_model.model." + name.removesuffix("weight")
                tensors[stem + "lora_A.weight"] = 0.3 * torch.randn(8, weight.shape[1], generator=generator)
                tensors[stem + "lora_B.weight"] = 0.1 * torch.randn(len(weight), 8, generator=generator)
        folder.mkdir()
        save_file(tensors, folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
        (folder / "adapter_config.json").write_text(json.dumps(config))

    def find_drafter(self, algorithm):
        if algorithm not in self.drafters:
            self.drafters[algorithm] = self.write_drafter(algorithm, self.folder / algorithm)
        return self.drafters[algorithm] | {"disable_adaptive_speculation": True, "speculative_num_draft_tokens": 4}

    def write_drafter(self, algorithm, folder):
        """An untrained one, for a text model of the same size. Only NEXTN must be of the model's own family."""
        vocabulary = {"vocab_size": seeing.CASES[self.family].config["text_config"]["vocab_size"]} if self.mark else {}
        if algorithm == "NGRAM":
            return {"speculative_algorithm": algorithm}
        if algorithm == "NEXTN" and self.family == "gemma4_text":
            return make_random_head("assistant", self.path).save(folder, self.path)
        if algorithm == "NEXTN":
            family = "qwen3_5_text" if self.mark else self.family
            twin = make_checkpoint(folder / "twin", family, **self.shape, **vocabulary)
            return make_random_head(algorithm, twin).save(folder, self.path)
        twin = make_checkpoint(folder / "twin", **vocabulary)
        if algorithm == "STANDALONE":
            return {"speculative_algorithm": algorithm, "speculative_draft_model_path": twin}
        layers = {"layer_ids": [0, 1, 2]} if algorithm == "EAGLE3" else {}
        return make_random_head(algorithm, twin, **layers).save(folder, self.path)

    def find_channels(self):
        if not (path := self.folder / "channels.json").exists():
            path.write_text(json.dumps(calibrate(ServerArgs(model_path=self.path, **SIZES), list(range(64)))))
        return {"enable_double_sparsity": True, "ds_channel_config_path": path}

    def choose_dtype(self, features):
        """Gemma never runs in float16, and bfloat16 is too coarse to test in unless a feature needs 16 bits."""
        if not HAS_GPU or not self.family.startswith("gemma"):
            return "float16" if HAS_GPU else "float32"
        return "bfloat16" if features & {"quantization", "deterministic"} else "float32"

    def list_settings(self, features):
        """Those that change the answer."""
        settings = {"model_path": self.path, **SIZES} | ({"quantization": "int8"} if "quantization" in features else {})
        settings |= {"kv_cache_dtype": "fp8_e4m3"} if "fp8_cache" in features else {}
        if "double_sparsity" in features:
            settings |= self.find_channels() | {"ds_heavy_channel_num": 4, "ds_heavy_token_num": 12}
            settings |= {"ds_sparse_decode_threshold": 0}
        settings |= {"reasoning_parser": "qwen3"} if "thinking_budget" in features else {}
        settings |= {"enable_return_routed_experts": "routed_experts" in features}
        settings |= {"logit_processors": ["fresh=transformers:NoRepeatNGramLogitsProcessor"]}
        return settings | ({"lora_paths": {"a": str(self.folder / "lora")}} if "lora" in features else {})

    def list_calls(self, features):
        """Four documents, which overflow the device's cache, and then a question about each."""
        # The noise decides at a high temperature, so even an untrained drafter is often right. The bias suits NGRAM.
        params = [{"temperature": 8, "sampling_seed": seed} for seed in range(3)]
        params.append({"temperature": 0, "logit_bias": {"70": 30}})
        if "grammars" in features:
            params[1] = params[1] | {"regex": r"[a-z]{3} and then [^q]{4} or [0-9]+"}
        if "logit_processors" in features:
            params[:3] = [each | {"custom_params": {"fresh": {"ngram_size": 1}}} for each in params[:3]]
        opener = "<think>" if "thinking_budget" in features else ""
        if opener:
            params = [each | {"max_thinking_tokens": budget} for each, budget in zip(params, (0, 2, 3, 5), strict=True)]
            params[1] |= {"regex": r"[a-z]+</think> and [^q]+"} if "grammars" in features else {}
        fields = {
            "sampling_params": [each | {"max_new_tokens": 14 + len(opener), "ignore_eos": True} for each in params]
        }
        fields["return_routed_experts"] = "routed_experts" in features
        if self.mark:
            size = (180, 10) if self.family == "gemma4-e" else (24, 24)  # which it gives the fewest features
            fields["image_data"] = [seeing.noise(seed, *size) for seed in range(4)]
        if "lora" in features:
            fields["lora_path"] = ["a", None, None, "a"]
        prompts = [[self.mark + text + question + opener for text in DOCUMENTS] for question in ("", "Who did?")]
        return [fields | {"prompt": each, "return_logprob": True} for each in prompts]

    def answer_plainly(self, features):
        key = features & {*CHANGE_THE_ANSWER, "routed_experts"}
        if key not in self.answers:
            reference = {"device": "cpu", "dtype": "float32", "attention_backend": "torch_native"}
            plain = {"dtype": self.choose_dtype(key)} if key & {"quantization", "fp8_cache"} else reference
            plain |= {"max_running_requests": 1, "disable_radix_cache": True, "chunked_prefill_size": 112}
            with Engine(**self.list_settings(key) | plain) as engine:
                self.answers[key] = [reply for call in self.list_calls(key) for reply in engine.generate(**call)]
        return self.answers[key]


@pytest.fixture(scope="module")
def find_model(tmp_path_factory):
    root = tmp_path_factory.mktemp("pairs")
    make = cache(lambda family, shape: Model(Path(mkdtemp(dir=root)), family, json.loads(shape)))
    return lambda family, shape: make(family, json.dumps(shape))


def start(stack, model, features, folder, **settings):
    settings |= model.list_settings(features) | {"dtype": model.choose_dtype(features)}
    settings |= {"enable_deterministic_inference": "deterministic" in features}
    settings |= {"cpu_offload_gb": int("offload" in features), "disable_radix_cache": "no_reuse" in features}
    for algorithm in features.intersection(DRAFTERS):
        settings |= model.find_drafter(algorithm)
    if "gguf" in features:  # with the multi-token head, which has just been added to the checkpoint
        path = folder / "model.gguf"
        settings["model_path"] = path if path.exists() else convert(model.path, path)
    if "host_tier" in features:
        settings |= {"enable_hierarchical_cache": True, "hicache_ratio": 8}
    if "disk_tier" in features:
        settings |= {"hicache_storage_backend": "file", "hicache_storage_dir": folder}
    if "kv_events" in features:
        settings |= {"kv_events_config": {"publisher": "zmq", "endpoint": f"ipc://{folder}/kv"}}
    if "dp_attention" in features:
        settings |= {"enable_dp_attention": True, "dp_size": 2}
    if features.intersection(RANKS):
        settings |= {"tp_size": 2 ** len(features & {"tp", "dp_attention"}), "pp_size": 1 + ("pp" in features)}
        path = settings.pop("model_path")
        settings = stack.enter_context(other_ranks(path, **settings)) | {"model_path": path}
    return stack.enter_context(Engine(**settings))


def serve(model, features, folder):
    """The replies, and the server info of the engine that decoded them."""
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        if "disaggregation" in features:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            shared = {"disaggregation_bootstrap_port": port, "hicache_ratio": 8}
            modes = "prefill", "decode"
            engines = [start(stack, model, features, folder, disaggregation_mode=mode, **shared) for mode in modes]
        else:
            engines = [start(stack, model, features, folder)]

        def generate(call):
            """As the router does, it sends the same call to both servers."""
            call = call | ({"bootstrap_host": "127.0.0.1", "bootstrap_room": next(ROOMS)} if engines[1:] else {})
            return list(threads.map(lambda engine: engine.generate(**call), engines))[-1]

        documents, questions = model.list_calls(features)
        if "memory_release" in features:
            generate(questions)
            for engine in engines:
                engine.release_memory_occupation()
                worker = engine._frontend._transport._core.worker
                assert not any(pool.untyped_storage().nbytes() for pool in worker.pools)
                engine.resume_memory_occupation()
        return generate(documents) + generate(questions), engines[-1].get_server_info()


def count_agreeing(reply, expected, tolerance):
    """The tokens that are the same, with about the same logprobs. On a GPU, rounding may tip one, and so the rest."""
    ours, theirs = (each["meta_info"]["output_token_logprobs"] for each in (reply, expected))
    num_same = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a[1] != b[1]), len(theirs))
    assert HAS_GPU or reply["output_ids"] == expected["output_ids"]
    assert HAS_GPU or reply["meta_info"].get("routed_experts") == expected["meta_info"].get("routed_experts")
    assert [a[0] for a in ours[:num_same]] == pytest.approx([b[0] for b in theirs[:num_same]], abs=tolerance)
    return num_same


@pytest.mark.parametrize(
    "features",
    [*MANY_AT_ONCE, *(pytest.param(pair, marks=pytest.mark.slow) for pair in PAIRS + OUTSIDE_THE_PAIRS)],
    ids="+".join,
)
def test_features_compose(features, find_model, monkeypatch, tmp_path):
    features = frozenset(features)
    if HAS_GPU and features.intersection(RANKS):
        pytest.skip("it needs several GPUs")
    # The tiny DeepSeek, which is also NEXTN's own family, has widths that 16 does not divide.
    is_refused = HAS_GPU and "deterministic" in features and features & {*NOT_DETERMINISTIC_ON_GPUS, "latent", "NEXTN"}
    model = find_model(*choose_family(features))
    if is_refused:
        with pytest.raises(StartupError, match="--enable-deterministic-inference"):
            serve(model, features, tmp_path)
        return

    loads, launch = [], HostPools.launch
    monkeypatch.setattr(HostPools, "launch", lambda *given: loads.extend(given[1].copies) or launch(*given))
    monkeypatch.setattr("radixlm.engine.core.startup._can_overlap", lambda device: True)
    batches = []
    monkeypatch.setattr(EventPublisher, "send", lambda _, batch: batches.append(msgpack.decode(batch)))
    if "disk_tier" in features:  # the replies that count are those after a restart
        monkeypatch.setattr("radixlm.kv_cache.segments.BLOCK_TOKENS", 16)
        serve(model, features, tmp_path)
    expected, (replies, info) = model.answer_plainly(features), serve(model, features, tmp_path)

    tolerance = TOLERANCES[model.choose_dtype(features)]
    num_agreeing = sum(count_agreeing(*both, tolerance) for both in zip(replies, expected, strict=True))
    assert num_agreeing >= 0.75 * sum(len(reply["output_ids"]) for reply in expected)
    num_cached = [reply["meta_info"]["cached_tokens"] for reply in replies]
    if features & {"disaggregation", "disk_tier"}:
        assert min(num_cached) >= 32
    if "host_tier" in features:
        assert min(num_cached[4:]) >= 32 and any(copy.is_load for copy in loads)
    if features.intersection(DRAFTERS):
        assert info["internal_states"][0]["avg_spec_accept_length"] > 1.05
    if "routed_experts" in features:
        assert all(any(base64.b64decode(reply["meta_info"]["routed_experts"])) for reply in replies)
    if "kv_events" in features:
        stored = {(rank, event[-1]) for _, events, rank in batches for event in events if event[0] == "BlockStored"}
        assert stored == {(rank, medium) for rank in (0, 1) for medium in ("GPU", "CPU_PINNED")}
    if "thinking_budget" in features:
        assert all("</think>" in reply["text"] for reply in replies)
    for feature in features & CHANGE_THE_ANSWER:
        without = model.answer_plainly(features - {feature})
        assert [each["meta_info"]["output_token_logprobs"] for each in expected] != [
            each["meta_info"]["output_token_logprobs"] for each in without
        ]


@pytest.mark.slow
@pytest.mark.parametrize("feature", ["NGRAM", "lora", "quantization", "host_tier", "deterministic", "memory_release"])
def test_speech_composes(feature, tmp_path, monkeypatch):
    """A speech model takes other calls than the rest. An adapter is held against the weights that it is merged into."""
    monkeypatch.setattr("radixlm.engine.core.startup._can_overlap", lambda device: True)
    model, files = hearing.make_whisper(tmp_path), [hearing.record(hearing.tones(seed, 6)) for seed in range(3)]
    shared = {"model_path": tmp_path, "device": "cpu", "max_total_tokens": 64, "page_size": 2}
    shared |= {"quantization": "int8"} if feature == "quantization" else {}
    settings = {
        "NGRAM": {"speculative_algorithm": "NGRAM", "disable_adaptive_speculation": True},
        "lora": {"lora_paths": {"a": tmp_path / "a"}},
        "host_tier": {"enable_hierarchical_cache": True, "hicache_ratio": 8},
        "deterministic": {"enable_deterministic_inference": True},
    }.get(feature, {})
    if feature == "lora":
        config = peft.LoraConfig(target_modules=r".*decoder.*(q_proj|out_proj|fc1)", init_lora_weights=False)
        (model := peft.get_peft_model(model, config)).save_pretrained(tmp_path / "a")

    def hear(engine, file, **fields):
        segments = engine.transcribe(file, temperature=0.5, **fields)["segments"]
        return [(each["start"], each["end"], each["tokens"]) for each in segments]

    with Engine(**shared, **settings) as engine, ThreadPoolExecutor() as threads:
        ask = partial(hear, engine, lora_path="a" if feature == "lora" else None)
        found = list(threads.map(ask, files))
        if feature == "memory_release":
            engine.release_memory_occupation()
            engine.resume_memory_occupation()
        assert list(threads.map(ask, files)) == found and all(found)
        if feature == "NGRAM":
            assert engine.get_server_info()["internal_states"][0]["avg_spec_accept_length"] > 1.05
        if feature == "lora":
            assert hear(engine, files[0]) != found[0]
            model.merge_and_unload().save_pretrained(tmp_path)
    with Engine(**shared, max_running_requests=1, disable_radix_cache=True) as engine:
        assert [hear(engine, file) for file in files] == found
