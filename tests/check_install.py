"""`make test-install`: what a user gets from the wheel, from a git URL and from `make serve`.

It needs a clone and the network, so pytest collects it only by name. The git URL holds what is committed.
"""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest
from huggingface_hub.constants import HF_HOME
from packaging.metadata import Metadata
from packaging.requirements import Requirement
from serving import wait_for

from radixlm import __version__
from radixlm.cli import COMMANDS

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEM = f"radixlm-{__version__}"
SMALL = "--max-total-tokens 512"
LOAD = "--dataset-name random-ids --num-prompts 2 --random-range-ratio 1 --random-input-len 8 --random-output-len 2"
SHAPE = "--batch-size 1 --input-len 8 --output-len 2"
LINE = {"custom_id": "a", "body": {"prompt": "Hi", "max_tokens": 2}}
# Each command's arguments, and what it prints. `bench plot` and `serve` have tests of their own.
USES = {
    "version": ("", __version__),
    "check-env": ("", "Problems: none"),
    "chat": ("{url} --temperature 0 --max-tokens 16", "Paris"),
    "bench serving": (f"--base-url {{url}} {LOAD}", "Successful requests"),
    "bench one-batch-server": (f"--base-url {{url}} --dataset-name random-ids {SHAPE} --show-report", "output cost"),
    "eval": ("gsm8k --base-url {url} --data-path sums.jsonl --num-shots 1 --max-tokens 2", "gsm8k"),
    "profile": ("--base-url {url} --num-steps 1 --output-dir .", "trace.json.gz"),
    "bench offline": (f"{{tiny}} {SMALL} {LOAD}", "Successful requests"),
    "bench one-batch": (f"{{tiny}} {SMALL} {SHAPE}", "decode (tok/s)"),
    "batch": (f"{{tiny}} {SMALL} -i in.jsonl -o out.jsonl", "1 answered"),
    "calibrate": ("{tiny} --text sums.jsonl --output channels.json", "--ds-channel-config-path"),
    "warmup": (f"{{tiny}} {SMALL}", "are cached"),
}


def run(*command, status=0, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == status, done.stdout
    return done.stdout


def uv(*arguments):
    links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]  # where pip would look
    return run(sys.executable, "-m", "uv", *arguments, *links)


def list_files(*paths):
    """Those that git does not ignore."""
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", *paths, cwd=ROOT).splitlines()
    return {name for name in names if (ROOT / name).exists()}


class Installation:
    """A new environment with no extras, whose commands find no compiler and nothing of the clone."""

    def __init__(self, folder, source, cache):
        self.prefix, self.home = folder / "environment", folder / "home"
        self.home.mkdir()
        uv("venv", "--python", sys.executable, self.prefix)
        torch = f"torch=={version('torch').partition('+')[0]}"
        uv("pip", "install", "--python", self.prefix, "-r", ROOT / "pyproject.toml", torch)  # as pip would, but sooner
        run(sys.executable, "-m", "uv", "pip", "uninstall", "--python", self.prefix, "triton")
        outside = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        run(sys.executable, "-m", "pip", "--python", self.prefix, "install", source, env=outside, cwd=self.home)
        own = {"PATH": self.prefix / "bin", "HF_HOME": HF_HOME, "XDG_CACHE_HOME": cache, "PYTHONPYCACHEPREFIX": cache}
        env = outside | {name: str(value) for name, value in own.items()} | {"OMP_NUM_THREADS": "1"}
        self.options = {"cwd": self.home, "env": env}
        self.installed = self.list_stamps()

    def list_stamps(self):
        return {path: path.lstat().st_mtime_ns for path in self.prefix.rglob("*")}

    def run(self, line, **options):
        return run(*shlex.split(line), **self.options, **options)


@contextmanager
def serving(line, log, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = shlex.split(line.format(flags=f"--port {port} {SMALL}"))
    with (
        log.open("w") as output,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as http,
        subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, **options) as process,
    ):

        def is_up():
            assert process.poll() is None, log.read_text()
            with suppress(httpx.ConnectError):
                return http.get("/health").is_success

        try:
            wait_for(is_up, 500)
            yield http
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert "cannot be loaded" not in log.read_text()  # of the tuned kernels


def assert_serves(http):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 16}
    assert "Paris" in http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]
    page = ROOT / "src/radixlm/server/live_page"
    assert http.get("/").content == (page / "index.html").read_bytes()
    for path in page.glob("*.*"):
        assert path.suffix == ".py" or http.get(f"/page/{path.name}").content == path.read_bytes(), path.name
    assert http.get("/live").json()["model"] == MODEL


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--python", sys.executable, "--out-dir", folder, ROOT)  # the sdist, and from that the wheel
    return folder / f"{STEM}-py3-none-any.whl"


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def base(wheel, cache, tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("wheel"), wheel, cache)


@pytest.fixture(scope="module")
def http(base):
    with serving(f"radixlm serve {MODEL} {{flags}}", base.home / "log", **base.options) as http:
        yield http


def test_the_sdist_holds_the_project_and_nothing_else(wheel):
    with tarfile.open(wheel.with_name(f"{STEM}.tar.gz")) as archive:
        names = {name.removeprefix(f"{STEM}/") for name in archive.getnames()}
    assert names == list_files(":!.*") | {".gitignore", "PKG-INFO"}


def test_the_wheel_holds_the_package_and_its_metadata(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names, facts = set(archive.namelist()), Metadata.from_email(archive.read(f"{STEM}.dist-info/METADATA"))
    info = ("METADATA", "RECORD", "WHEEL", "entry_points.txt", "licenses/LICENSE")
    assert names == {name.removeprefix("src/") for name in list_files("src")} | {f"{STEM}.dist-info/{n}" for n in info}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {each for each in facts.requires_dist if "extra" not in str(each.marker)}
    assert needed == set(map(Requirement, project["dependencies"]))
    assert all(each.specifier for each in needed)  # for `make test-oldest` to test
    assert (facts.license_expression, facts.requires_python) == ("Apache-2.0", ">=3.11")


def test_the_wheel_serves(http):
    assert_serves(http)


@pytest.mark.parametrize("command", [name for name in COMMANDS if name not in ("serve", "bench", "bench plot")])
def test_a_command_needs_no_extra(base, http, tiny_llama, command):
    (base.home / "sums.jsonl").write_text('{"question": "1 + 1?", "answer": "#### 2"}\n' * 2)
    (base.home / "in.jsonl").write_text(json.dumps(LINE))
    arguments, expected = USES[command]
    line = f"radixlm {command} {arguments.format(url=http.base_url, tiny=tiny_llama)}"
    with ThreadPoolExecutor() as pool:
        output = pool.submit(base.run, line, input="What is the capital of France?\n", timeout=500)
        if command == "profile":  # it waits for a step
            wait_for(lambda: output.done() or http.get("/profile_status").json()["active"])
            http.post("/generate", json={"text": "Hi", "sampling_params": {"max_new_tokens": 2}})
        assert expected in output.result()


@pytest.mark.parametrize(
    "line", ["bench plot sums.jsonl", "eval math --data-path sums.jsonl", "eval gsm8k --data-path sums.parquet"]
)
def test_a_missing_extra_is_named(base, http, line):
    (base.home / "sums.jsonl").write_text('{"question": "1 + 1?", "answer": "2"}\n')
    (base.home / "sums.parquet").write_bytes(b"PAR1")
    flags = f"--base-url {http.base_url}" if line.startswith("eval") else ""
    (complaint,) = base.run(f"radixlm {line} {flags}", status=1).splitlines()
    assert complaint.endswith("pip install 'radixlm[tools]'")


def test_every_module_imports_but_those_for_triton_and_extras(base):
    script = """
import importlib, pkgutil, radixlm
for module in pkgutil.walk_packages(radixlm.__path__, "radixlm."):
    try:
        module.name.endswith("__main__") or importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        print(error.name)
    except radixlm.StartupError as error:
        print(error.__context__.name.partition(".")[0])
"""
    assert set(base.run(f"python -c {shlex.quote(script)}").split()) - {"av", "opentelemetry", "ray"} == {"triton"}


def test_nothing_was_written_to_the_environment(base, http):
    """So it may be read-only. Taking away the permission would not show that, since it does not stop root."""
    assert base.list_stamps() == base.installed


def test_a_git_url_serves(cache, tmp_path):
    installation = Installation(tmp_path, f"git+{ROOT.as_uri()}", cache)
    line = f"python -m radixlm.launch_server --model-path {MODEL} {{flags}}"
    with serving(line, tmp_path / "log", **installation.options) as http:
        assert_serves(http)


def test_make_serve(tmp_path):
    line = f"make serve 'FLAGS={{flags}} --file-storage-path {tmp_path}/storage'"
    with serving(line, tmp_path / "log", cwd=ROOT) as http:
        assert_serves(http)
