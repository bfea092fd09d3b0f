"""A GPU that our kernels cannot use is refused in one line."""

import sys

import pytest
import torch

from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.kernels import choose_kernels


@pytest.mark.parametrize(("hip", "message"), [("7.0", "for NVIDIA's cards"), (None, "need Triton 3.6")])
def test_without_nvidia_or_triton(monkeypatch, hip, message):
    monkeypatch.setattr(torch.version, "hip", hip)
    for name in [name for name in sys.modules if name.startswith("radixlm.kernels.cuda")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(StartupError, match=f"{message}.*--attention-backend torch_native"):
        choose_kernels(torch.device("cuda", 0), torch.float16, ServerArgs(model_path="m"))
