"""Downloads: Hugging Face's own client against a hub on the loopback interface, and a mock of ModelScope's."""

import hashlib
import json
import shutil
import sys
import threading
import time
from dataclasses import replace
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import huggingface_hub.constants
import psutil
import pytest
import torch
from ggufs import convert
from harness import Harness, request
from safetensors.torch import load_file, save

from radixlm import Engine
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.hub import fetch, pin_revisions
from radixlm.model_loader.weight_files import open_weights
from radixlm.text.tokenizer import Tokenizer
from radixlm.tools.fingerprint import fingerprint

COMMIT, STATES = "c" * 40, "internal_states"
SETTINGS = {"attention_backend": "torch_native", "max_total_tokens": 64}


class Hub(BaseHTTPRequestHandler):
    """It has org/open and org/gated, each with the branch v2, which is at the last of `server.commits`."""

    def do_GET(self):
        path, commits = urlsplit(self.path).path.removeprefix("/api/models"), self.server.commits
        _, _, repository, action, revision, name = [*path.split("/", 5), "", "", "", ""][:6]
        if repository not in ("open", "gated"):
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        commit = list(commits)[-1] if revision == "v2" else revision
        if (files := commits.get(commit)) is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if action == "revision":
            body = {"id": f"org/{repository}", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        elif action == "tree":
            body = [{"type": "file", "path": n, "size": len(data), "oid": digest(data)} for n, data in files.items()]
        elif repository == "gated":  # anyone may list its files
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            return self.reply(200, {"X-Repo-Commit": commit, "ETag": digest(files[name])}, files[name])
        return self.reply(200, {}, json.dumps(body).encode())

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tiny_llama, tmp_path, monkeypatch):
    torch.save(load_file(tiny_llama / "model.safetensors"), weights := tmp_path / "pytorch_model.bin")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in (*tiny_llama.iterdir(), weights)}
        server.files["modeling.py"] = b""
        server.commits = {COMMIT: server.files}
        endpoint, layout = f"http://127.0.0.1:{server.server_port}", "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + layout)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("expected", ["model.safetensors", "pytorch_model.bin"])
def test_one_format_of_a_revision_goes_to_the_download_dir(hub, tmp_path, expected):
    if expected == "pytorch_model.bin":
        del hub.files["model.safetensors"]
    with Harness("org/open", revision="v2", download_dir=tmp_path, **SETTINGS) as engine:
        assert len(engine.run(request(0, [1]))[0].token_ids) == 8
    downloaded = {path.name for path in tmp_path.glob(f"*/snapshots/{COMMIT}/*")}
    assert downloaded == {"config.json", "generation_config.json", expected}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_act": "relu6"}, "the activation 'relu6'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"architectures": ["MambaForCausalLM"], "model_type": "mamba"}, "MambaForCausalLM"),
        ({"intermediate_size": 1 << 36}, "the weights need"),
    ],
)
def test_a_refusal_comes_before_the_weights_are_downloaded(hub, tmp_path, changes, reason):
    """The head of a tied model is looked for in the weights, earlier than they are loaded."""
    config = json.loads(hub.files["config.json"]) | changes | {"tie_word_embeddings": True}
    hub.files["config.json"] = json.dumps(config).encode()
    with pytest.raises(StartupError, match=reason):
        Harness("org/open", revision="v2", download_dir=tmp_path, **SETTINGS)
    assert {path.suffix for path in tmp_path.glob(f"*/snapshots/{COMMIT}/*")} == {".json"}


def test_a_lone_weight_file_may_have_any_name(hub, tmp_path):
    hub.files["gptq_model-4bit-128g.safetensors"] = hub.files.pop("model.safetensors")
    del hub.files["pytorch_model.bin"]
    assert "lm_head.weight" in open_weights(ServerArgs(model_path="org/open", revision="v2", download_dir=tmp_path))


def test_a_tag_downloads_only_its_gguf_files(hub, tiny_llama, tmp_path, capfd):
    convert(tiny_llama, tmp_path / "m-Q4_K_M.gguf", split_max_tensors=12)
    wanted = {f"Q4_K_M/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    hub.files.clear()
    hub.files |= wanted | dict.fromkeys((".gitattributes", "m-UD-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m-IQ4_K_M.gguf"), b"")
    hub.files |= dict.fromkeys(("mmproj-m-Q4_K_M.gguf", "m.MMPROJ-Q4_K_M.gguf", "MTP/mtp-m-Q4_K_M.gguf"), b"")
    args = pin_revisions(ServerArgs(model_path="org/open:q4_k_m", revision="v2", download_dir=tmp_path))
    assert json.loads(args.resolved_revisions) == {"org/open@v2": COMMIT}
    assert open_weights(args).tensors.keys() == load_file(tiny_llama / "model.safetensors").keys()
    assert len(wanted) == len(list(tmp_path.glob("*/snapshots/**/*.gguf"))) == 2
    assert Tokenizer(args).eos_token_id == 257
    assert "Fetching" not in capfd.readouterr().err
    with pytest.raises(StartupError, match="no GGUF file whose name ends in 'Q8_0'"):
        open_weights(replace(args, model_path="org/open:Q8_0"))
    with pytest.raises(StartupError, match="as in org/open:Q4_K_M"):
        Tokenizer(replace(args, model_path="org/open"))


def test_only_the_shards_of_an_index_are_downloaded(hub, tmp_path):
    hub.files["part.safetensors"] = hub.files["model.safetensors"]
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": {"x": "part.safetensors"}}).encode()
    assert "lm_head.weight" in open_weights(ServerArgs(model_path="org/open", revision="v2", download_dir=tmp_path))
    assert [path.name for path in tmp_path.glob("*/snapshots/*/*.safetensors")] == ["part.safetensors"]


@pytest.mark.parametrize("outage", ["HF_HUB_OFFLINE", "503"])
def test_without_the_hub_the_cache_serves(hub, tmp_path, monkeypatch, outage):
    def start(revision, cache):
        Tokenizer(ServerArgs(model_path="org/open", revision=revision, download_dir=cache))
        with Harness("org/open", revision=revision, download_dir=cache, **SETTINGS) as engine:
            return engine.run(request(0, [1]))[0].token_ids

    expected = start("v2", tmp_path)
    if outage == "503":
        monkeypatch.setattr(Hub, "do_GET", lambda handler: handler.reply(503, {}))
    else:
        monkeypatch.setattr(huggingface_hub.constants, outage, True)
    assert start("v2", tmp_path) == start(COMMIT, tmp_path) == expected
    with pytest.raises(StartupError, match="the network" if outage == "503" else outage):
        start("v2", tmp_path / "empty")


@pytest.mark.parametrize("outage", ["HF_HUB_OFFLINE", "503"])
def test_a_pinned_commit_is_served_from_a_cache_without_file_lists(hub, tmp_path, monkeypatch, outage):
    """Older clients write no trees/, and huggingface-hub 1.33 then asks the hub for a commit's files."""
    given = ServerArgs(model_path="org/open", revision="v2", download_dir=tmp_path)
    expected = fetch("org/open", ["*.json"], given)
    for trees in tmp_path.glob("*/trees"):
        shutil.rmtree(trees)
    if outage == "503":
        monkeypatch.setattr(Hub, "do_GET", lambda handler: handler.reply(503, {}))
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
    else:
        monkeypatch.setattr(huggingface_hub.constants, outage, True)
    download = huggingface_hub.snapshot_download

    def as_in_1_33(name, *, revision, local_files_only=False, **options):
        if revision == COMMIT and not local_files_only:
            list(huggingface_hub.HfApi().list_repo_tree(name, revision=revision))
        return download(name, revision=revision, local_files_only=local_files_only, **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", as_in_1_33)
    assert fetch("org/open", ["*.json"], pin_revisions(given)) == expected


def move_branch(hub, tiny_llama):
    weights = {name: -tensor for name, tensor in load_file(tiny_llama / "model.safetensors").items()}
    hub.commits["d" * 40] = hub.files | {"model.safetensors": save(weights, {"format": "pt"})}


def test_a_branch_is_resolved_once(hub, tiny_llama, tmp_path):
    def generate(engine):
        return engine.generate(input_ids=[1, 2, 3], sampling_params={"temperature": 0, "max_new_tokens": 6})["text"]

    given = ServerArgs(model_path="org/open", revision="v2", download_dir=tmp_path, **SETTINGS)
    with Engine(server_args=given) as engine:
        pinned, before = engine.server_args, generate(engine)
        assert json.loads(engine.get_server_info()["resolved_revisions"]) == {"org/open@v2": COMMIT}
    move_branch(hub, tiny_llama)
    with Engine(server_args=pinned) as engine:  # the settings from which every rank and replica starts
        assert generate(engine) == before
        assert engine.update_weights_from_disk("org/open", revision="v2")[0]  # which resolves the branch anew
        after = generate(engine)
    with Engine(server_args=given) as engine:
        assert generate(engine) == after != before
    assert fingerprint(pinned) != fingerprint(pin_revisions(given))
    assert fingerprint(pinned) == fingerprint(pin_revisions(replace(given, revision=COMMIT)))


@pytest.mark.slow
def test_a_replica_restarts_with_the_commit_of_its_peers(hub, tiny_llama, tmp_path, monkeypatch):
    def generate(rank):
        greedy = {"temperature": 0, "max_new_tokens": 6}
        return engine.generate(input_ids=[1, 2, 3], sampling_params=greedy, data_parallel_rank=rank)["output_ids"]

    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    others = set(psutil.Process().children())
    with Engine(model_path="org/open", revision="v2", download_dir=tmp_path, dp_size=2, **SETTINGS) as engine:
        before = generate(0)
        move_branch(hub, tiny_llama)
        replicas = set(psutil.Process().children()) - others
        next(iter(replicas)).kill()
        while set(psutil.Process().children()) - others <= replicas or len(engine.get_server_info()[STATES]) < 2:
            time.sleep(0.2)
        assert generate(0) == generate(1) == before


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("org/gated", "v2", "is gated; ask for access .* HF_TOKEN"),
        ("org/absent", "v2", "neither a folder nor a model"),
        ("org/open", "v3", "no revision 'v3'"),
    ],
)
def test_what_cannot_be_downloaded_gets_its_cause(hub, tmp_path, name, revision, message):
    with pytest.raises(StartupError, match=message):
        Harness(name, revision=revision, download_dir=tmp_path)


def test_modelscope(tiny_llama, tmp_path, monkeypatch):
    def snapshot_download(model_id, *, revision, cache_dir, allow_patterns, ignore_patterns):
        if (model_id, revision) != ("org/open", "v2"):
            raise RuntimeError("no such\nmodel")
        for path in tiny_llama.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache_dir)
        return cache_dir

    monkeypatch.setenv("SGLANG_USE_MODELSCOPE", "true")
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(StartupError, match=r"pip install 'radixlm\[modelscope\]'"):
        Harness("org/open")
    monkeypatch.setitem(sys.modules, "modelscope", SimpleNamespace(snapshot_download=snapshot_download))
    with pytest.raises(StartupError, match=r"from ModelScope; .*\(no such model\)"):
        Harness("org/absent")
    with Harness("org/open", revision="v2", download_dir=tmp_path, **SETTINGS) as engine:
        assert len(engine.run(request(0, [1]))[0].token_ids) == 8
