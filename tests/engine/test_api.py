import asyncio
import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
from serving import wait_for

from radixlm import Engine, EngineError, RequestError, ServerArgs, StartupError
from radixlm.config.compat import resolve
from radixlm.engine.core.core import EngineCore

GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
ENDLESS = {"max_new_tokens": None, "ignore_eos": True}


def start(folder, **options):
    return Engine(model_path=folder, context_length=512, max_total_tokens=4096, **options)


@pytest.fixture(scope="module")
def engine(tiny_llama):
    args = ServerArgs(model=tiny_llama, enable_memory_saver=True, nccl_port=1234, custom_weight_loader=None)
    with start(tiny_llama, server_args=args, constrained_json_disable_any_whitespace=True, gpu_id_step=2) as engine:
        yield engine


@pytest.fixture
def gate(monkeypatch):
    """Steps run only while this is set."""
    gate, step = threading.Event(), EngineCore._step
    gate.set()
    monkeypatch.setattr(EngineCore, "_step", lambda core, **options: gate.wait() and step(core, **options))
    yield gate
    gate.set()


def tokens(results):
    return [result["output_ids"] for result in results]


def test_default_server_args_give_no_notice():
    assert resolve(asdict(ServerArgs(model_path="MODEL")))[1] == []


def test_server_args_take_what_the_command_line_takes(engine):
    expected = {"enable_memory_saver": True, "nccl_port": 1234, "gpu_id_step": 2}
    assert expected.items() <= engine.get_server_info().items()
    for name, message in (
        ("enable_custom_logit_processor", "logit-processors"),
        ("page_sise", "did you mean --page-size"),
    ):
        with pytest.raises(StartupError, match=message):
            ServerArgs(model_path="MODEL", **{name: True})


def test_requests_wait_while_generation_is_paused(engine):
    engine.pause_generation()
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(engine.generate, "Hi", GREEDY)
        wait_for(lambda: engine.get_server_info()["internal_states"][0]["num_waiting_reqs"])
        assert not reply.done()
        engine.continue_generation()
        assert len(reply.result()["output_ids"]) == 8


def test_every_form_of_input_gives_the_same_tokens(engine):
    prompts = [[5, 6, 7], [8, 9, 10]]
    alone = tokens(engine.generate(input_ids=prompt, sampling_params=GREEDY) for prompt in prompts)
    assert tokens(engine.generate(input_ids=prompts, sampling_params=[GREEDY, GREEDY])) == alone
    assert tokens(engine.generate(input_ids=np.array(prompts), sampling_params=GREEDY)) == alone
    assert tokens(engine.generate(["&'(", ")*+"], {**GREEDY, "max_new_tokens": np.int64(8)})) == alone


def test_a_stream_is_cumulative_and_ends_as_the_whole_reply(engine):
    whole = engine.generate("Hello", GREEDY)
    events = list(engine.generate("Hello", GREEDY, stream=True))
    assert events[0]["meta_info"]["completion_tokens"] == 1
    assert all(whole["text"].startswith(event["text"]) for event in events)
    assert (events[-1]["text"], events[-1]["output_ids"]) == (whole["text"], whole["output_ids"])


def test_it_works_inside_a_running_event_loop(engine):
    async def notebook():
        blocking = engine.generate("Hello", GREEDY)
        together = await asyncio.gather(*(engine.async_generate("Hello", GREEDY) for _ in range(3)))
        events = [event async for event in await engine.async_generate("Hello", GREEDY, stream=True)]
        return [blocking, *together, events[-1]]

    assert tokens(asyncio.run(notebook())) == tokens([engine.generate("Hello", GREEDY)]) * 5


def test_threads_share_one_engine(engine):
    prompts = [f"Prompt {i}" for i in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda prompt: engine.generate(prompt, GREEDY), prompts))
    assert tokens(results) == tokens(engine.generate(prompts, GREEDY))


def test_a_seed_fixes_each_of_several_different_samples(engine):
    params = {**GREEDY, "temperature": 1, "sampling_seed": 7, "n": 3}
    samples = tokens(engine.generate("Hello", params))
    assert len(set(map(tuple, samples))) == 3
    assert tokens(engine.generate("Hello", params)) == samples
    assert engine.generate("Hello", {**params, "n": 1})["output_ids"] == samples[0]


def test_the_cache_is_reused_until_it_is_flushed(engine):
    def num_cached(**fields):
        return engine.generate("A shared prefix " * 4, GREEDY, **fields)["meta_info"]["cached_tokens"]

    assert (num_cached(), num_cached() > 0, num_cached(extra_key="other")) == (0, True, 0)
    assert engine.flush_cache().success
    assert num_cached() == 0


def test_leaving_a_stream_or_cancelling_a_task_aborts(engine, gate):
    async def cancel():
        stream = await engine.async_generate("Hello", ENDLESS, stream=True)
        await anext(stream)
        gate.clear()
        await stream.aclose()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.async_generate("Hello", ENDLESS), 0.2)

    asyncio.run(cancel())
    gate.set()
    assert engine.flush_cache().success


def test_an_aborted_request_returns_what_it_had(engine, gate):
    stream = engine.generate("Hello", ENDLESS, stream=True, rid="mine")
    next(stream)
    gate.clear()
    with pytest.raises(RequestError, match="rid"):
        engine.generate("Hello", rid="mine")
    engine.abort_request("mine")
    gate.set()
    *_, last = stream
    assert last["meta_info"]["finish_reason"]["type"] == "abort"
    assert last["output_ids"]


def test_bad_input_is_a_value_error(engine):
    with pytest.raises(ValueError, match="retrun_logprob"):
        engine.generate("Hello", retrun_logprob=True)
    with pytest.raises(ValueError, match="surrogate"):
        engine.generate("\ud800")
    with pytest.raises(ValueError, match=r"rid.*surrogate"):  # no frame to a replica or a rank could hold these
        engine.generate("Hello", rid="file\udcff")
    assert "surrogate" in engine.destroy_weights_update_group("group\udcff")[1]
    assert engine.update_weights_from_disk("folder\udcff")[0] is False
    with pytest.raises(ValueError, match="temperature"):
        engine.generate("Hello", {"temperature": float("nan")}, stream=True)


def test_the_random_seed_fixes_a_run(tiny_llama):
    def run(seed):
        with start(tiny_llama, random_seed=seed) as engine:
            return tokens(engine.generate(["Hello", "Hello"], {**GREEDY, "temperature": 1}))

    first = run(1)
    assert first[0] != first[1]
    assert run(1) == first != run(2)


def test_without_a_tokenizer_ids_go_in_and_out(tiny_llama):
    with start(tiny_llama, skip_tokenizer_init=True) as engine:
        assert set(engine.generate(input_ids=[1, 2], sampling_params=GREEDY)) == {"output_ids", "meta_info"}
        with pytest.raises(RequestError, match="send input_ids"):
            engine.generate("Hello")


def test_a_full_queue_fails_the_call_and_no_other(tiny_llama):
    with start(tiny_llama, max_running_requests=1, max_queued_requests=2) as engine:
        with pytest.raises(EngineError, match="queue is full") as failure:
            engine.generate(["Hello"] * 4, GREEDY)
        assert failure.value.status_code == 503
        assert len(engine.generate("Hello", GREEDY)["output_ids"]) == 8


def test_the_watchdog_frees_those_who_wait_on_a_stuck_loop(tiny_llama, gate):
    with start(tiny_llama, watchdog_timeout=0.2) as engine:
        gate.clear()
        with pytest.raises(EngineError, match="stuck"):
            engine.generate("Hello", GREEDY)
        gate.set()


def test_shutdown_frees_the_loop(tiny_llama):
    engine = start(tiny_llama)
    loop = weakref.ref(engine._frontend._transport._core)
    engine.shutdown()
    engine.shutdown()
    gc.collect()
    assert loop() is None
    with pytest.raises(EngineError, match="shut down"):
        engine.generate("Hello")


def test_start_up_errors_reach_the_caller(tiny_llama, tmp_path):
    with pytest.raises(StartupError, match=r"config\.json"):
        start(tmp_path, tokenizer_path=tiny_llama)
    with pytest.raises(StartupError, match="temperature"):
        start(tiny_llama, preferred_sampling_params={"temperature": -1})


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_no_shutdown(tiny_llama):
    script = f"import radixlm\ne = radixlm.Engine(model_path='{tiny_llama}')\nprint(len(e.generate('Hi', {GREEDY})))"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "3\n", "")


def test_scores_are_the_models_own_whatever_sampling_is_preferred(engine, tiny_llama):
    result = engine.generate("ab", {"max_new_tokens": 0}, return_logprob=True, token_ids_logprob=[3, 4])
    expected = np.exp([[logprob for logprob, *_ in result["meta_info"]["output_token_ids_logprobs"][0]]])
    with start(tiny_llama, preferred_sampling_params={"temperature": 0.3, "n": 2, "logit_bias": {"3": 5}}) as biased:
        assert biased.score("a", ["b"], [3, 4]) == pytest.approx(expected, rel=1e-3)
    assert asyncio.run(engine.async_score("b", "a", [3, 4], item_first=True)) == pytest.approx(expected, rel=1e-3)


def test_a_session_continues_as_the_whole_prompt_would(engine):
    session = engine.open_session(1000)
    first = engine.generate(input_ids=[5, 6], sampling_params=GREEDY, session_params={"id": session})
    params = {"id": session, "rid": first["meta_info"]["id"]}
    second = engine.generate(input_ids=np.array([7]), sampling_params=GREEDY, session_params=params)
    assert second["output_ids"] == engine.generate(None, GREEDY, [5, 6, *first["output_ids"], 7])["output_ids"]
    engine.close_session(session)
    with pytest.raises(RequestError, match="has closed"):
        engine.generate("Hi", session_params=params)
