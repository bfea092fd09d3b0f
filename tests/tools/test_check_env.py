"""`radixlm check-env`."""

import re
from pathlib import Path

import pytest
import torch

from radixlm.tools import check_env, kernel_check
from radixlm.tools.kernel_cases import KernelCase


def test_check_env_names_what_is_wrong(radixlm, capsys, monkeypatch):
    monkeypatch.setattr(check_env.metadata, "requires", lambda _: ["numpy>=2", "absent; extra == 'dev'"])
    monkeypatch.setattr(check_env, "MIN_OPEN_FILES", 1)
    lines = dict(line.split(": ", 1) for line in radixlm("check-env").splitlines() if ": " in line)
    assert (lines["PyTorch"], lines["Problems"], lines["CPU kernels"][:5]) == (torch.__version__, "none", "tuned")

    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", "file")
    monkeypatch.setattr(check_env.metadata, "requires", lambda _: ["numpy<1"])
    monkeypatch.setattr("radixlm.config.gpus.SIGNS", ["file"])  # a card, and no nvidia-smi
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(SystemExit, match="1"):
        radixlm("check-env")
    problems = re.findall("Problem: (.*)", capsys.readouterr().out)
    causes = "pip install 'numpy<1'", "PyTorch cannot use it", "set XDG_CACHE_HOME"
    assert all(cause in problem for cause, problem in zip(causes, problems, strict=True))


def test_check_env_runs_the_kernels_on_request(radixlm, capsys, monkeypatch):
    def differs(given):
        yield given.floats(2, 8) + bool(given.kernels.backend)

    cases = {"attention": kernel_check.CASES["attention"], "nothing": KernelCase(differs)}
    monkeypatch.setattr(kernel_check, "CASES", cases)
    with pytest.raises(SystemExit, match="1"):
        radixlm("check-env --kernels")
    printed = capsys.readouterr().out
    assert "Kernels for attention: ok" in printed and "Kernels for nothing: FAILED" in printed
    assert re.findall("Problem: the kernels for (.*) fail", printed) == ["nothing"]
