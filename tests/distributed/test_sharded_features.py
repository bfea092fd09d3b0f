"""Other features on several ranks, and what ends or refuses a group."""

import json
import random
import runpy
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from adapting import SETTINGS, assert_matches, generate, make_adapter
from drafting import make_pair
from harness import Harness, random_tokens, request
from ranks import assert_alike, free_address, other_ranks
from seeing import Oracle, noise
from tiny import load_oracle, make_checkpoint
from weight_group import trainer_group

from radixlm import Engine
from radixlm.config import ServerArgs
from radixlm.distributed.partition import Partition
from radixlm.errors import EngineError, StartupError
from radixlm.types import LogprobQuery, Sampling
from radixlm.worker.worker import Worker

SETTINGS = SETTINGS | {"device": "cpu"}
PROMPT = random_tokens(0, 20)


@contextmanager
def start(folder, reasons=None, **options):
    with (
        other_ranks(folder, reasons, **SETTINGS | options) as settings,
        Engine(model_path=folder, **settings) as engine,
    ):
        yield engine


def test_shares_cover_everything_once():
    for count in range(1, 10):
        seats = [Partition(place, count) for place in range(count)]
        for total in (count, 96, 258, 1536, 11008, 128256):
            shares = [seat.take_features(total) for seat in seats]
            assert all(shares) and [share.start for share in shares] + [total] == [0] + [s.stop for s in shares]
        for num_query, num_kv in ((9, 3), (64, 8), (16, 1), (28, 4), (12, 12)):
            shares = [seat.take_heads(num_query, num_kv) for seat in seats]
            assert [head for share in shares for head in share.queries] == list(range(num_query))
            for queries, kv, num_copies in shares:
                assert {head * num_kv // num_query for head in queries} == set(kv)
                assert num_copies == sum(share.kv == kv for share in shares)


@pytest.mark.parametrize(
    ("algorithm", "target", "layout"),
    [
        ("NGRAM", "qwen3.5", {"tp_size": 2}),
        ("STANDALONE", "mistral", {"pp_size": 2}),
        ("EAGLE3", "deep", {"tp_size": 2}),
        ("NEXTN", "deepseek", {"tp_size": 2, "pp_size": 2}),
    ],
    ids=str,
)
def test_speculation(algorithm, target, layout, tmp_path):
    folder, drafter = make_pair(tmp_path, algorithm, target)
    samplings = [Sampling(0), Sampling(8.0, seed=3)]  # the noise decides, so even a random drafter is often right
    samplings.append(Sampling(0, logit_bias=((3, 9.0),)))  # and this repeats itself, as NGRAM needs
    requests = [request(i, PROMPT[:5] * 4, 20, each, logprobs=LogprobQuery()) for i, each in enumerate(samplings)]
    with Harness(folder, **SETTINGS, disable_auto_speculation=True) as engine:
        expected = engine.run(*requests)
    options = SETTINGS | drafter | layout | {"disable_adaptive_speculation": True}
    with other_ranks(folder, **options) as settings, Harness(folder, **settings) as engine:
        plans, advance = [], engine.core.worker.advance
        engine.core.worker.advance = lambda plan: plans.append(plan) or advance(plan)
        assert_alike(engine.run(*requests), expected)
    assert any(plan and plan.drafts for plan in plans)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("fused", {"tp_size": 2}),
        ("experts", {"tp_size": 4, "ep_size": 2}),
        ("shared-floats", {"tp_size": 2, "ep_size": 2}),
        ("latent", {"tp_size": 2}),
        ("gpt-oss", {"tp_size": 2}),
        ("modelopt", {"tp_size": 2}),
        (None, {"tp_size": 2, "torchao_config": "fp8wo", "kv_cache_dtype": "fp8_e4m3"}),
        (None, {"tp_size": 2, "quantization": "int4"}),
    ],
    ids=str,
)
def test_quantization(case, layout, tmp_path):
    if case:
        runpy.run_path(Path(__file__).parents[1] / "model_loader/quantized/test_models.py")["quantize_checkpoint"](
            tmp_path, case
        )
    else:
        make_checkpoint(tmp_path)
    asked = request(0, PROMPT, 2, logprobs=LogprobQuery(prompt_start=0))
    with Harness(tmp_path, **SETTINGS | layout | {"tp_size": 1, "ep_size": 1}) as engine:
        expected = engine.run(asked)
    with other_ranks(tmp_path, **SETTINGS | layout) as settings, Harness(tmp_path, **settings) as engine:
        assert_alike(engine.run(asked), expected)


def test_grammars_and_long_plans(tiny_llama):
    schema = {"type": "object", "properties": {"long_name": {"enum": ["a", "bc"]}}, "required": ["long_name"]}
    params = {"temperature": 0, "max_new_tokens": 40, "json_schema": json.dumps(schema)}
    prompt = random_tokens(0, 440)  # its admission takes several frames
    options = {"chunked_prefill_size": 512, "speculative_algorithm": "NGRAM", "disable_adaptive_speculation": True}
    with Engine(model_path=tiny_llama, **SETTINGS) as engine:
        expected = engine.generate(input_ids=prompt, sampling_params=params)["output_ids"]
    with start(tiny_llama, tp_size=2, **options) as engine:
        results = engine.generate(input_ids=[prompt, prompt[:400]], sampling_params=params)
    assert results[0]["output_ids"] == expected


@pytest.mark.parametrize("layout", [{"tp_size": 4}, {"pp_size": 2}], ids=str)
def test_adapters(layout, tiny_llama, tmp_path):
    first, second = (make_adapter(tiny_llama, tmp_path / str(seed), seed) for seed in (0, 1))
    with start(tiny_llama, **layout, lora_paths={"a": str(tmp_path / "0")}) as engine:
        assert engine.load_lora_adapter("b", tmp_path / "1").success
        results = generate(engine, [PROMPT] * 3, lora_path=["a", "b", None])
        for result, oracle in zip(results, (first, second, load_oracle(tiny_llama)), strict=True):
            assert_matches(result, PROMPT, oracle)
        assert engine.unload_lora_adapter("a").success
        assert_matches(generate(engine, PROMPT, lora_path="b"), PROMPT, second)


@pytest.mark.parametrize("layout", [{"tp_size": 2}, {"pp_size": 2}], ids=str)
def test_updates(layout, tiny_llama, tmp_path):
    oracle = load_oracle(make_checkpoint(tmp_path, initializer_range=0.1))
    with start(tiny_llama, **layout) as engine:
        assert engine.update_weights_from_disk(tmp_path)[0]
        assert_matches(generate(engine, PROMPT), PROMPT, oracle)

        names = ("model.layers.1.self_attn.k_proj.weight", "model.layers.0.mlp.down_proj.weight", "lm_head.weight")
        changed = [(name, oracle.get_parameter(name).data.mul_(-2)) for name in names]
        assert engine.update_weights_from_tensor(changed)[0]
        success, message = engine.update_weights_from_tensor([(names[0], changed[1][1])])
        assert not success and "shape" in message
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert_matches(generate(engine, PROMPT), PROMPT, oracle)

        assert engine.check_weights("snapshot").success and engine.check_weights("reset_tensors").success
        rest = {name: tensor for name, tensor in oracle.state_dict().items() if name != names[0]}
        with trainer_group(engine.init_weights_update_group, 3) as send:
            assert send(engine.update_weights_from_distributed, rest, load_format="flattened_bucket")[0]
            assert names[0] in engine.check_weights("compare").message
            with pytest.raises(EngineError, match=names[0]):  # which only the second stage knows of
                generate(engine, PROMPT)
            assert send(engine.update_weights_from_distributed, dict(changed[:1]))[0]
            assert engine.destroy_weights_update_group()[0]
        assert engine.check_weights("compare").success
        assert_matches(generate(engine, PROMPT), PROMPT, oracle)


@pytest.mark.parametrize("layout", [{"tp_size": 2}, {"pp_size": 2}], ids=str)
def test_pictures(layout, tmp_path):
    oracle = Oracle(tmp_path, "qwen3_vl")
    text, params = f"{oracle.case.image}What?", {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
    with start(tmp_path, **layout) as engine:
        for seed in (1, 2, 1):
            picture = noise(seed, 60, 34)
            tokens, logprobs = oracle.generate(oracle.process(text, [picture]), 4)
            result = engine.generate(text, params, image_data=picture, return_logprob=True)
            assert result["output_ids"] == tokens
            assert [e[0] for e in result["meta_info"]["output_token_logprobs"]] == pytest.approx(logprobs, abs=2e-3)
            engine.flush_cache()


@pytest.mark.parametrize("culprit", ["rank-2", "radixlm-core"])
def test_a_step_that_fails_on_one_rank_ends_all(culprit, tiny_llama, monkeypatch):
    reasons, forward = [], Worker.forward
    with start(tiny_llama, reasons, tp_size=3) as engine:
        monkeypatch.setattr(
            Worker, "forward", lambda *given: 1 / 0 if threading.current_thread().name == culprit else forward(*given)
        )
        with pytest.raises(EngineError, match="division by zero"):
            generate(engine, PROMPT)
    assert reasons == [f"rank {2 if culprit == 'rank-2' else 0} failed: ZeroDivisionError('division by zero')"] * 2


def test_ranks_must_come_and_agree(tiny_llama):
    with pytest.raises(StartupError, match="rank 1 did not come"):
        Engine(model_path=tiny_llama, tp_size=2, nnodes=2, dist_init_addr=free_address(), dist_timeout=0.2)
    with (
        other_ranks(tiny_llama, **SETTINGS, tp_size=2) as settings,
        pytest.raises(StartupError, match="--page-size is 2 on rank 0 and None on rank 1"),
    ):
        Engine(model_path=tiny_llama, **settings, page_size=2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tp_size": 5}, "4 attention heads"),
        ({"pp_size": 3}, "2 layers"),
        ({"tp_size": 2, "ep_size": 2}, "no experts"),
        ({"tp_size": 2, "model_impl": "transformers"}, "transformers' layers"),
    ],
    ids=str,
)
def test_refuses_what_the_model_does_not_allow(options, words, tiny_llama):
    with other_ranks(tiny_llama, **options) as settings, pytest.raises((StartupError, EngineError), match=words):
        Engine(model_path=tiny_llama, **settings)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tp_size": 3, "nnodes": 2}, "--nnodes 2 must divide"),
        ({"tp_size": 2, "nnodes": 2}, "needs --dist-init-addr"),
        ({"node_rank": 1}, "--node-rank must be less"),
        ({"dist_init_addr": "somewhere"}, "host:port"),
        ({"tp_size": 2, "ep_size": 4}, "--ep-size 4 must divide"),
        ({"tp_size": 4, "enable_deterministic_inference": True}, "--tp-size 2 at most"),
    ],
    ids=str,
)
def test_refuses_flags(options, words):
    with pytest.raises(StartupError, match=words):
        ServerArgs(model_path="any", **options)


@pytest.mark.slow
def test_steps_in_the_pipeline_survive_aborts_and_retractions(tmp_path):
    """With drafts on recurrent layers, whose states each step in the pipeline must be able to roll back."""
    folder, drafter = make_pair(tmp_path, "NGRAM", "qwen3.5")
    sampling, query = Sampling(0, logit_bias=((3, 2.0),)), LogprobQuery()
    requests = [request(i, PROMPT[: 3 + i] * 4, 20, sampling, logprobs=query) for i in range(6)]
    with Harness(folder, **SETTINGS) as engine:
        expected = engine.run(*requests)
    options = SETTINGS | drafter | {"pp_size": 2, "max_total_tokens": 112, "schedule_conservativeness": 0}
    options |= {"disable_adaptive_speculation": True}
    with other_ranks(folder, **options) as settings, Harness(folder, **settings) as engine:
        pairs = engine.run_among_victims(requests.copy, random.Random(0), num_victims=4, abort_chance=0.3)
        assert engine.status().accept_lengths[0] > 1
    kept = [(int(sent.rid), reply) for sent, reply in pairs if sent.rid.isdigit()]
    assert_alike([reply for _, reply in kept], [expected[index] for index, _ in kept])
    assert any(reply.num_retractions for _, reply in kept) and any(reply.finish.reason == "abort" for _, reply in pairs)


@pytest.mark.slow
def test_an_eagle3_head_reads_layers_of_every_pipeline_stage(tmp_path):
    folder, drafter = make_pair(tmp_path, "EAGLE3", "deep")
    options, lengths = SETTINGS | drafter | {"disable_adaptive_speculation": True}, []
    requests = [request(seed, PROMPT[:5], 40, Sampling(3.0, seed=seed)) for seed in range(3)]
    for pp_size in 1, 3:
        with other_ranks(folder, **options, pp_size=pp_size) as settings, Harness(folder, **settings) as engine:
            engine.run(*requests)
            lengths.append(engine.status().accept_lengths[0])
    assert lengths[0] == lengths[1] > 1
