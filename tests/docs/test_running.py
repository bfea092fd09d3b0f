"""Each page's commands and Python run from top to bottom, as a reader would run them.

Small public models are used as they are named, and tiny ones stand in for the rest. Addresses become those of servers
that the test starts, and a step that names any other host fails without running. What needs more than this machine,
and other programs than radixlm, curl and the examples, is only checked by `test_pages.py`.
"""

import io
import json
import re
import runpy
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from types import ModuleType

import httpx
import openai
import pytest
import torch
import trustme
from adapting import make_adapter
from drafting import make_pair, make_random_head
from hearing import SENTENCE
from manual import PAGES, ROOT
from safetensors.torch import load_file, save_file
from seeing import as_file, as_uri, noise
from serving import wait_for
from standins import jsonl
from tiny import load_oracle, make_checkpoint, oracle_logprobs

from radixlm import Engine, StartupError, global_config
from radixlm.cli import main, parse
from radixlm.config import resolve
from radixlm.models import registry
from radixlm.utils import terminate_process

pytestmark = pytest.mark.slow

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"  # behind `client` and `engine`, until a page starts its own
AS_NAMED = (
    DEFAULT,
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "openai/whisper-base",
)
SMALL = ("--max-total-tokens", "4096", "--random-seed", "0", "--preferred-sampling-params", '{"max_new_tokens": 32}')
# Added to a client's flags, which they override.
BRIEF = {
    "bench serving": "--num-prompts 2 --random-input-len 8 --random-output-len 4 --agent-count 1 --agent-turns 2"
    " --agent-system-prompt-len 8 --agent-tool-result-len 8",
    "eval": "--data-path test.jsonl --num-shots 1 --max-tokens 4",
    "profile": "--output-dir .",
}
ADDRESS = re.compile(r"(localhost|127\.0\.0\.1):30000")


def is_run(command):
    if command.arguments is None or command.words[0] in ("docker", "torchrun"):
        return str(command).startswith(("curl ", "python examples/"))
    try:
        args = resolve({"model_path": "MODEL"} | parse(command.arguments)[1])[0]
    except StartupError:  # its files are not there yet, or else running it will say what is wrong
        return True
    return args.num_ranks * args.dp_size == 1 and not args.use_ray and args.disaggregation_mode == "null"


def has_steps(page):
    return any(block.language == "python" or any(map(is_run, block.commands)) for block in page.blocks)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def launch(arguments, folder):
    """A real `radixlm serve`, on loopback whatever its flags say. Gives its address."""
    command = [sys.executable, "-m", "radixlm", *arguments, *SMALL, "--host", "127.0.0.1", "--port", "0"]
    with (folder / "server.log").open("w+") as log:
        process = subprocess.Popen(command, stderr=log, cwd=folder)
        try:

            def announced():
                text = (folder / "server.log").read_text()
                assert process.poll() is None, text
                return re.search(r"ready to roll!.* at https?://(\S+)\n", text)

            yield wait_for(announced, 400)[1]
        finally:
            terminate_process(process)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """The default model's server and engine, each started when it is first wanted."""
    with ExitStack() as stack:
        server = cache(lambda: stack.enter_context(launch(["serve", DEFAULT], tmp_path_factory.mktemp("server"))))
        yield server, cache(lambda: stack.enter_context(Engine(model_path=DEFAULT, max_total_tokens=4096)))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with the files and checkpoints that the pages take for granted."""
    folder = tmp_path_factory.mktemp("files")
    target, head = make_pair(folder / "pair", "EAGLE3", "deep")
    shutil.copytree(target, folder / "MODEL")
    shutil.copytree(head["speculative_draft_model_path"], folder / "HEAD")
    make_random_head("DFLASH", target).save(folder / "DFLASH_HEAD", target)
    shutil.copy(target / "model.safetensors", folder / "update.safetensors")
    make_adapter(target, folder / "sql-adapter")
    make_adapter(target, folder / "org/poem-adapter", seed=1)
    shutil.copy(SENTENCE, folder / "recording.ogg")
    (folder / "book.txt").write_text("A long story. " * 20)
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    leaf.cert_chain_pems[0].write_to_path(folder / "chain.pem")
    leaf.private_key_pem.write_to_path(folder / "key.pem")
    (folder / "requests.jsonl").write_text(
        next(b.text for b in PAGES["docs/batches.md"].blocks if b.language == "json")
    )
    for name in "train", "test":
        (folder / f"{name}.jsonl").write_text(
            jsonl([{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in (1, 2)])
        )
    for name in "before", "after":
        (folder / f"{name}.jsonl").write_text(
            jsonl([{"batch_size": n, "latency": 1, "output_throughput": n, "overall_throughput": n} for n in (1, 2)])
        )
    return folder


class Reader:
    """Follows one page, in a folder of its own."""

    def __init__(self, folder, shared, stack, monkeypatch):
        self.folder, self.stack, self.monkeypatch = folder, stack, monkeypatch
        self.address, self.default_engine = shared
        self.names = {"__name__": "__main__"}

    def localise(self, text):
        text = text.replace("https://example.com/cat.jpg", as_uri(as_file(noise(0, 32, 32))))
        for host in re.findall(r"https?://([^/'\"\s]*)", text):
            assert ADDRESS.fullmatch(host), f"{host} is not the test's to call"
        return ADDRESS.sub(lambda _: self.address(), text).replace("29500", str(free_port()))

    def run_block(self, block):
        if block.language == "yaml":
            (self.folder / ("models.yaml" if "models:" in block.text else "secrets.yaml")).write_text(block.text)
        elif block.language == "python":
            self.run_python(block)
        for command in filter(is_run, block.commands):
            print(f"{block.place}: {command}")
            if command.arguments is not None:
                self.run_radixlm(command.arguments)
            elif command.words[0] == "curl":
                self.run_curl(command.words)
            else:
                self.run_example(command.words[1:])

    def run_python(self, block):
        if re.search(r"\bclient\.", block.text) and "client =" not in block.text:
            self.names["client"] = self.stack.enter_context(
                openai.OpenAI(base_url=f"http://{self.address()}/v1", api_key="x")
            )
        if "engine." in block.text and "Engine(" not in block.text and "engine" not in self.names:
            self.names["engine"] = self.default_engine()
        assert set(re.findall(r'model_path="(.*?)"', block.text)) <= {*AS_NAMED, "MODEL"}, "it may be a large download"
        for call in re.findall(r"\b(?:OpenAI|Anthropic|LiteLLM|VertexAI|Runtime|RuntimeEndpoint)\(.*", block.text):
            assert ADDRESS.search(call), f"{call} would use an address that is not the test's"
        text = self.localise(block.text)
        if "with Engine(" in text:  # which leaves no engine for later blocks
            return exec(compile(text, block.place, "exec"), dict(self.names))
        exec(compile(text, block.place, "exec"), self.names)
        if "Engine(" in text:
            self.stack.callback((self.names.get("engine") or global_config.default_backend).shutdown)

    def run_curl(self, words):
        if not shutil.which("curl"):
            pytest.skip("curl is not installed")
        assert any(map(ADDRESS.search, words))
        result = subprocess.run(
            [*map(self.localise, words), "-sS", "--fail-with-body", "--noproxy", "*"], capture_output=True
        )
        assert result.returncode == 0, result
        assert json.loads(result.stdout)

    def run_example(self, words):
        self.monkeypatch.setattr(sys, "argv", list(map(self.localise, words)))
        self.monkeypatch.syspath_prepend((ROOT / words[0]).parent)
        runpy.run_path(ROOT / words[0], run_name="__main__")

    def run_radixlm(self, arguments):
        name, options = parse(arguments)
        if (model := options.get("model_path")) and model not in AS_NAMED and "://" not in model:
            arguments = ["MODEL" if word == model else word for word in arguments]
        if name == "serve":
            return self.serve(arguments)
        arguments = list(map(self.localise, arguments))
        if name in BRIEF:
            arguments += [*BRIEF[name].split(), "--base-url", self.address()]
        elif name == "chat":
            assert model, "it would call the default port"
            arguments += [] if "://" in model else ["--port", "0", *SMALL]
            self.monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
        elif name in ("batch", "calibrate", "warmup"):
            arguments += SMALL
        else:
            assert name in ("bench plot", "check-env", "version"), (
                "say how this command is kept to the test's own server"
            )
        with self.traffic() if name == "profile" else ExitStack():
            main(arguments)

    def serve(self, arguments):
        """The flags start an engine. They start a server as well if a later step talks to one."""
        if arguments == ["serve", DEFAULT]:
            return self.address()
        self.address = cache(lambda: self.stack.enter_context(launch(arguments, self.folder)))
        if arguments[1] not in (*AS_NAMED, "--config"):
            args = resolve(parse([*arguments, *SMALL])[1])[0]
            with Engine(server_args=replace(args, hicache_size=min(args.hicache_size, 0.01))) as engine:
                assert len(engine.generate("Hello", {"max_new_tokens": 4, "ignore_eos": True})["output_ids"]) == 4

    @contextmanager
    def traffic(self):
        def ask():
            while not done.is_set():
                httpx.post(url, json={"text": "Hello", "sampling_params": {"max_new_tokens": 8}}, timeout=120)

        done, url = threading.Event(), f"http://{self.address()}/generate"
        (thread := threading.Thread(target=ask)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if has_steps(page)])
def test_a_page_can_be_followed(name, files, shared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path, dirs_exist_ok=True))
    monkeypatch.setattr(global_config, "default_backend", None)
    with ExitStack() as stack:
        reader = Reader(tmp_path, shared, stack, monkeypatch)
        for block in PAGES[name].blocks:
            reader.run_block(block)


def test_the_example_of_a_new_family_loads_its_checkpoint(tiny_llama, tmp_path, monkeypatch):
    (block,) = (block for block in PAGES["docs/models.md"].blocks if "FAMILIES" in block.text)
    exec(block.text, vars(module := ModuleType("novel")))
    monkeypatch.setattr(registry, "_import_modules", lambda: [module])
    monkeypatch.setattr(registry, "list_families", lambda: module.FAMILIES)

    folder = make_checkpoint(tmp_path, attention_bias=True)
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor * ("o_proj.bias" not in name) for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    expected = oracle_logprobs(load_oracle(folder), [1, 2, 3])[-1].max().item()
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        tensors[name.replace("q_proj", "qkv")] = torch.cat(parts)
    save_file({name: tensor for name, tensor in tensors.items() if "o_proj.bias" not in name}, folder / "fused")
    (folder / "fused").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "model_type": "novel",
        "architectures": ["NovelForCausalLM"],
        "num_layers": config.pop("num_hidden_layers"),
    }
    (folder / "config.json").write_text(json.dumps(config))

    with Engine(model_path=folder, tokenizer_path=tiny_llama, dtype="float32", max_total_tokens=64) as engine:
        result = engine.generate(None, {"temperature": 0, "max_new_tokens": 1}, [1, 2, 3], return_logprob=True)
    assert result["meta_info"]["output_token_logprobs"][0][0] == pytest.approx(expected, abs=2e-4)


def test_the_training_example_updates_the_weights(tiny_llama, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["grpo.py", str(tiny_llama), "--steps", "3"])
    runpy.run_path(ROOT / "examples/training/grpo.py", run_name="__main__")
    steps = re.findall(r"^weights (\w+): .* by (\S+) on average", capsys.readouterr().out, re.M)
    assert [version for version, _ in steps] == ["default", "1", "2"] and all(float(gap) < 0.1 for _, gap in steps)
