"""Updates from a trainer's GPU memory. Without a GPU, host memory stands in for the driver's allocations."""

from contextlib import contextmanager

import msgspec
import pytest
import torch
from adapting import SETTINGS, assert_matches, generate
from serving import serve
from tiny import load_oracle

from radixlm import Engine, cuda_ipc
from radixlm.admin_tasks import FromGpus
from radixlm.engine.frontend.admin import UpdateOptions

PROMPT, NAME, HANDLE = [5, 6, 7, 8], "model.layers.0.self_attn.v_proj.weight", "ab" * 64
SHARED = {"name": NAME, "dtype": "torch.float32", "shape": [32, 64], "handle": HANDLE, "offset": 16}


def test_a_rank_reads_only_inside_the_allocations_of_its_own_gpu(tiny_llama, monkeypatch):
    allocation, mapped = torch.randn(4 + 32 * 64, generator=torch.Generator().manual_seed(0)) / 16, []

    @contextmanager
    def map_allocation(handle, device):
        mapped.append(handle)
        yield allocation.view(torch.uint8)
        mapped.remove(handle)

    def update(*entries):
        given = {"cuda_tensors": [{"gpu": gpu, "tensors": [SHARED | change]} for gpu, change in entries]}
        result = engine._admin.update(msgspec.convert(given, FromGpus), UpdateOptions())
        assert not mapped
        return result

    monkeypatch.setattr(cuda_ipc, "map_allocation", map_allocation)
    monkeypatch.setattr(cuda_ipc, "name_gpu", lambda device: "own")
    oracle = load_oracle(tiny_llama)
    with Engine(model_path=tiny_llama, **SETTINGS) as engine:
        for change in {"offset": 20}, {"offset": 2}, {"shape": [2**31 - 1] * 8}, {"shape": [0]}, {"dtype": "float64"}:
            assert "its allocation" in update(("own", change)).message
        assert "the model needs" in update(("own", {"shape": [64, 32]})).message
        assert "0 entries for own" in update(("other", {})).message
        assert "2 entries for own" in update(("own", {}), ("own", {})).message
        assert "differ in their names" in update(("own", {}), ("other", {"name": "x"})).message
        assert_matches(generate(engine, PROMPT), PROMPT, oracle)

        assert update(("other", {"offset": 0}), ("own", {})).success
        oracle.state_dict()[NAME].copy_(allocation[4:].view(32, 64))
        allocation.zero_()
        assert_matches(generate(engine, PROMPT), PROMPT, oracle)


def test_host_tensors_cannot_be_shared():
    with pytest.raises(ValueError, match="serialize_tensors"):
        cuda_ipc.share_tensors({NAME: torch.ones(2)})


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_server_reads_another_processs_gpu_memory(tiny_llama):
    def update(entry):
        return server.http.post("/update_weights_from_tensor", json={"cuda_tensors": [entry]})

    def assert_serves():
        sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        assert_matches(server.generate(input_ids=PROMPT, sampling_params=sampling, return_logprob=True), PROMPT, oracle)

    oracle = load_oracle(tiny_llama)
    with serve(tiny_llama, "--dtype", "float32", "--max-total-tokens", 1024) as server:
        for scale in 0.5, 1.5:
            tensors = {name: each.data.mul_(scale).cuda() for name, each in oracle.named_parameters()}
            entry = cuda_ipc.share_tensors(tensors)
            assert update(entry).json()["success"]
            assert_serves()
        for change, cause in ({"offset": 1 << 40}, "its allocation"), ({"handle": "00" * 64}, "cannot be opened"):
            refusal = update(entry | {"tensors": [entry["tensors"][0] | change]})
            assert refusal.status_code == 400 and cause in refusal.text
        assert_serves()
        with pytest.raises(ValueError, match="contiguous"):
            cuda_ipc.share_tensors({NAME: tensors[NAME].t()})
