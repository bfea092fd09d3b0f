"""Downloads: Hugging Face's own client against a hub on the loopback interface, and a mock of ModelScope's."""

import hashlib
import json
import shutil
import sys
import threading
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import huggingface_hub.constants
import pytest
import torch
from harness import Harness, request
from safetensors.torch import load_file

from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.model_loader.weight_files import open_weights
from radixlm.text.tokenizer import Tokenizer

COMMIT = "c" * 40
SETTINGS = {"attention_backend": "torch_native", "max_total_tokens": 64}


class Hub(BaseHTTPRequestHandler):
    """It has org/open and org/gated, each with the revision v2."""

    def do_GET(self):
        path, files = urlsplit(self.path).path.removeprefix("/api/models"), self.server.files
        _, _, repository, action, revision, name = [*path.split("/"), "", "", "", ""][:6]
        if repository not in ("open", "gated"):
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if revision not in ("v2", COMMIT):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if action == "revision":
            body = {"id": f"org/{repository}", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        elif action == "tree":
            body = [{"type": "file", "path": n, "size": len(data), "oid": digest(data)} for n, data in files.items()]
        elif repository == "gated":  # anyone may list its files
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            return self.reply(200, {"X-Repo-Commit": COMMIT, "ETag": digest(files[name])}, files[name])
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
    def snapshot_download(model_id, *, revision, cache_dir, allow_patterns):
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
