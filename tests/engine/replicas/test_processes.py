"""Real replicas. Each takes seconds to start, so each test goes through many things."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from adapting import assert_matches, generate, make_adapter
from harness import random_tokens
from replicated import FLAGS, PROMPTS, assert_same_as_alone
from serving import is_gone, serve, wait_for
from tiny import load_oracle, make_checkpoint

from radixlm import Engine, cgroups

pytestmark = pytest.mark.slow

LONGER = '--json-model-override-args={"max_position_embeddings": 4096}'


def test_a_server_outlives_a_replica_and_no_replica_outlives_it(tiny_llama, tmp_path):
    with serve(tiny_llama, *FLAGS, "--enable-metrics", LONGER) as server:
        workers = psutil.Process(server.process.pid).children()
        assert server.http.post("/start_profile", json={"output_dir": str(tmp_path)}).is_success
        assert_same_as_alone(server, tiny_llama)
        assert server.http.post("/stop_profile").is_success
        assert sorted(Path(path).name.split("-DP-")[1][0] for path in tmp_path.iterdir()) == ["0", "1"]
        refused = server.http.post("/generate", json={"text": "a", "data_parallel_rank": 2})
        assert (refused.status_code, "--dp-size" in refused.text) == (400, True)

        def find_loads():
            return {each["dp_rank"]: each["num_reqs"] for each in server.http.get("/get_load").json()}

        short = {"input_ids": PROMPTS, "sampling_params": {"temperature": 0, "max_new_tokens": 4}}
        expected = [each["output_ids"] for each in server.generate(**short)]
        endless = {"max_new_tokens": 4000, "ignore_eos": True}
        with server.stream(text="a", sampling_params=endless, data_parallel_rank=0) as stream:
            next(stream)
            server.http.post("/pause_generation", json={"mode": "in_place"})
            with ThreadPoolExecutor() as threads:
                held = threads.submit(server.generate, **short)
                wait_for(lambda: sum(find_loads().values()) == len(PROMPTS) + 1)
                assert find_loads()[0] > 1
                min(workers, key=lambda worker: (worker.create_time(), worker.pid)).kill()
                wait_for(lambda: find_loads() == {1: len(PROMPTS)})
                assert "sglang:num_replicas" in server.http.get("/metrics").text
                server.http.post("/continue_generation")
                assert [each["output_ids"] for each in held.result()] == expected
            assert "replica 0 failed" in list(stream)[-1]["error"]["message"]
        wait_for(lambda: find_loads() == {0: 0, 1: 0})
        assert [each["output_ids"] for each in server.generate(**short, data_parallel_rank=0)] == expected
        workers = psutil.Process(server.process.pid).children()
        assert len(workers) == 2
        server.process.kill()
        wait_for(lambda: all(map(is_gone, workers)))


def test_an_engines_new_replica_gets_the_weights_and_the_adapters(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    other = make_checkpoint(tmp_path / "other", initializer_range=0.1)
    adapted, prompt = make_adapter(other, tmp_path / "adapter"), random_tokens(0, 20)
    before = set(psutil.Process().children())
    settings = {"max_total_tokens": 512, "device": "cpu", "attention_backend": "torch_native"}
    settings |= {"enable_lora": True, "max_lora_rank": 16, "lora_target_modules": ["all"]}
    with Engine(model_path=tiny_llama, dp_size=2, **settings) as engine:
        workers = set(psutil.Process().children()) - before

        def check(oracle, **fields):
            for rank in 0, 1:
                (result,) = generate(engine, [prompt], data_parallel_rank=rank, **fields)
                assert_matches(result, prompt, oracle)
                assert result["meta_info"]["weight_version"] == "second"

        def count_replicas():
            return len(engine.get_server_info()["internal_states"])

        oracle = load_oracle(other)
        assert engine.update_weights_from_tensor(oracle.state_dict(), weight_version="second")[0]
        check(oracle)
        workers.pop().kill()
        wait_for(lambda: count_replicas() == 1)
        assert engine.load_lora_adapter("a", tmp_path / "adapter").success
        assert engine.update_weights_from_disk(other)[0]
        wait_for(lambda: count_replicas() == 2)
        check(adapted, lora_path="a")
    assert set(psutil.Process().children()) <= before


def test_a_replica_on_a_cpu_gets_its_pool_back_although_the_others_have_taken_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv(cgroups.SHARE_VARIABLE, "0.01")
    folder, before = make_checkpoint(tmp_path, max_position_embeddings=1 << 22), set(psutil.Process().children())
    settings = {"device": "cpu", "attention_backend": "torch_native", "max_running_requests": 1}
    with Engine(model_path=folder, dp_size=2, **settings) as engine:

        def list_pools():
            return [each["memory_usage"]["token_capacity"] for each in engine.get_server_info()["internal_states"]]

        pools = list_pools()
        assert max(pools) < 1 << 22  # so they limit a request's length
        monkeypatch.setenv(cgroups.SHARE_VARIABLE, "0.008")
        (set(psutil.Process().children()) - before).pop().kill()
        wait_for(lambda: len(list_pools()) == 1)
        wait_for(lambda: list_pools() == pools)
