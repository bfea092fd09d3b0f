import shlex
from functools import partial

import huggingface_hub.constants
import pytest
from seeing import Oracle
from serving import KEY, serve
from standins import answer_as_hub, stand_in

from radixlm.cli import main


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SGLANG_TORCH_PROFILER_DIR", str(tmp_path / "traces"))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


@pytest.fixture
def radixlm(capsys):
    """Runs a command line, and returns what it printed."""

    def run(line, *more):
        capsys.readouterr()
        main([*shlex.split(line), *map(str, more)])
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(radixlm):
    """Runs a command line that must fail, and returns its one line."""

    def run(*line):
        with pytest.raises(SystemExit) as exit:
            radixlm(*line)
        assert "\n" not in exit.value.code
        return exit.value.code

    return run


@pytest.fixture(scope="package")
def seer(tmp_path_factory):
    """A tiny model that takes pictures too."""
    return Oracle(tmp_path_factory.mktemp("seer"), "llava", adds_bos=True).folder


@pytest.fixture(scope="package")
def served(seer):
    flags = "--served-model-name Org/Tiny --device cpu --max-total-tokens 4096 --enable-metrics"
    with serve(seer, *flags.split()) as server:
        yield server


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The data sets that Hugging Face's client finds, to be filled in."""
    repositories = {}
    with stand_in(partial(answer_as_hub, repositories)) as server:
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield repositories
