import ctypes
import gc
import os
import subprocess
import sys

import pytest

from radixlm import Engine, StartupError
from radixlm.engine.preload import importing


class Driver:
    """Stands in for libcuda, with two GPUs."""

    def __init__(self):
        self.calls = []

    def cuInit(self, flags):
        return 0

    def cuDeviceGet(self, device, index):
        device._obj.value = index
        return int(index >= 2)

    def cuDevicePrimaryCtxRetain(self, context, device):
        self.calls.append(("retain", device.value))
        return 0

    def cuDevicePrimaryCtxRelease_v2(self, device):
        self.calls.append(("release", device.value))


@pytest.mark.parametrize("skip_tokenizer_init", [False, True])
@pytest.mark.parametrize(
    ("options", "gpu"),
    [({"base_gpu_id": 1}, 1), ({"device": "cuda:1"}, 1), ({"device": "cuda:2"}, None), ({"device": "cpu"}, None)],
)
def test_a_failed_start_keeps_no_context(monkeypatch, tmp_path, options, gpu, skip_tokenizer_init):
    driver, load = Driver(), ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name, *a, **k: driver if name == "libcuda.so.1" else load(name, *a, **k))
    with pytest.raises(StartupError):
        Engine(model_path=tmp_path, skip_tokenizer_init=skip_tokenizer_init, **options)
    assert driver.calls == ([] if gpu is None else [("retain", gpu), ("release", gpu)])
    assert gc.isenabled()


@pytest.mark.slow
def test_transformers_reads_its_models_once_and_still_finds_them(tmp_path):
    script = """
import sys
sys.modules["torch"], opened = None, []
sys.addaudithook(lambda event, given: event == "open" and opened.append(str(given[0])))
from radixlm.engine.transformers_index import import_transformers
import_transformers()
import transformers
from transformers.models import LlamaConfig, bert
assert (LlamaConfig.model_type, bert.BertConfig.model_type) == ("llama", "bert")
print(sum(path.endswith("/modeling_albert.py") for path in opened), sorted(dir(transformers)))
"""

    def run():
        env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split(" ", 1)

    num_reads, names = run()
    assert num_reads == "1" and run() == ["0", names]
    (path,) = tmp_path.glob("radixlm/*")
    for damaged in path.read_bytes()[:-9], bytes(16) + path.read_bytes()[16:]:  # cut off, or from other files
        path.write_bytes(damaged)
        assert run() == ["1", names]


def test_a_collector_that_was_off_stays_off():
    gc.disable()
    try:
        with importing():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
