"""States, forks, batches, streams and failures, on a backend whose replies the test decides."""

import asyncio
import json
import re
import subprocess
import sys
import threading
import time

import pydantic
import pytest
from scripted import Scripted

import radixlm as sgl
from radixlm.lang.thread_pool import CallPool, shared_pool

pytestmark = pytest.mark.filterwarnings("ignore:a program stopped")


def failing(prompt):
    if "bad" in prompt:
        raise OSError("no model")
    return "ok"


def test_importing_loads_nothing_heavy():
    script = (
        "import sys, radixlm as sgl\n"
        "[getattr(sgl, name) for name in sgl.__all__ if name not in ('Engine', 'ServerArgs')]\n"
        "from radixlm.global_config import global_config\n"
        "from radixlm.lang.backend.runtime_endpoint import Runtime\n"
        "assert sgl.global_config is global_config and sgl.Runtime is Runtime\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "radixlm.lang.program" in loaded
    assert not {"torch", "transformers", "numpy", "openai", "anthropic", "pydantic", "jinja2", "PIL"} & set(loaded)


def test_run_returns_at_once_and_a_variable_waits_only_for_itself(run):
    gate = threading.Event()
    backend = Scripted(lambda prompt: "1" if prompt == "a" else gate.wait() and "2")
    state = run("a" + sgl.gen("x") + "b" + sgl.gen("y"), backend)
    assert state["x"] == "1" and "y" in state and "z" not in state
    with pytest.raises(KeyError):
        state["z"]
    gate.set()
    assert (state.text(), state["y"], state.error()) == ("a1b2", "2", None)


@pytest.mark.parametrize("use_thread", [True, False])
def test_variables_scopes_and_the_return_value(use_thread):
    @sgl.function
    def program(s):
        s["given"] = 7
        with s.var_scope("outer"):
            s += "a" + sgl.gen("x")
            first = s["x"]
            with s.var_scope("inner"):
                s += sgl.gen("x") + sgl.gen() + sgl.gen("pick", choices=["p", "q"])
        return first

    state = program(backend=Scripted(), use_thread=use_thread)
    assert (state.ret_value, state["x"], state["given"]) == ("<1>", "<4>", 7)
    assert (state["inner"], state["outer"]) == ("<4><7>q", "a<1><4><7>q")


def test_a_gens_settings_beat_the_programs(run):
    backend = Scripted()
    state = run(sgl.gen("x", 5, n=2, stop=";", temperature=0) + sgl.gen(), backend, temperature=0.5, stop=["a", "b"])
    assert (state["x"], state.text()) == (["<0>", "<0>"], "<0><3>")
    found = [(each.max_new_tokens, each.temperature, each.stop) for each in backend.samplings]
    assert found == [(5, 0, (";",)), (128, 0.5, ("a", "b"))]


def test_a_schema_may_be_text_a_dict_or_a_class(run):
    class Point(pydantic.BaseModel):
        x: int

    backend, schema = Scripted(), Point.model_json_schema()
    for given in Point, schema, json.dumps(schema):
        run(sgl.gen(json_schema=given), backend).sync()
    assert [json.loads(each.json_schema) for each in backend.samplings] == [schema] * 3


def test_bound_arguments_beat_those_of_a_call():
    @sgl.function
    def program(s, a, b="-", **rest):
        s += a + b + "".join(rest.values())

    backend, bound = Scripted(), program.bind(b="B", c="C")
    assert bound.run("a", "b", c="c", backend=backend).text() == "aBC"
    assert bound.bind(a="A").run(a="a", backend=backend).text() == "ABC"
    assert program.run("a", backend=backend).text() == "a-"


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda s: s.__iadd__(None), ValueError, "None cannot"),
        (lambda s: s.__iadd__(3), TypeError, "`int`"),
        (lambda s: s.user(sgl.assistant("a")), ValueError, "do not nest"),
        (lambda s: s.__iadd__(sgl.user_begin() + sgl.system_end()), ValueError, "the user role is open"),
        (lambda s: sgl.gen(regex="(a"), re.error, "missing"),
        (lambda s: sgl.gen(dtype=list), ValueError, "dtype must"),
        (lambda s: sgl.gen(json_schema=3), TypeError, "json_schema takes"),
        (lambda s: sgl.select("x", "yes"), ValueError, "list of one or more"),
        (lambda s: sgl.separate_reasoning(sgl.gen(), "qwen3"), ValueError, "has a name"),
        (lambda s: sgl.separate_reasoning(sgl.gen("x"), "other"), ValueError, "qwen3"),
        (lambda s: s.fork(2).join("concatenate"), ValueError, "concate_and_append"),
        (lambda s: s.fork(2).__iadd__(["a"]), ValueError, "2 forks need 2"),
        (lambda s: sgl.function(lambda state: None), ValueError, "named s"),
        (lambda s: sgl.function(lambda s: None).run(), ValueError, "no backend"),
        (lambda s: sgl.function(lambda s: None).run(backend="http://x"), TypeError, "a backend is"),
        (lambda s: sgl.function(lambda s, a: None).run_batch([[1, 2]]), TypeError, "too many"),
        (lambda s: sgl.function(lambda s, a: None).run_batch([[1]], max_tokens=1), TypeError, "max_tokens"),
        (lambda s: 1 / 0, ZeroDivisionError, "zero"),
    ],
)
def test_a_mistake_in_the_body_is_raised_by_run(mistake, error, words):
    with pytest.raises(error, match=words):
        sgl.function(mistake).run(backend=Scripted())


def test_the_default_backend_and_verbosity(monkeypatch, capsys, run):
    assert (sgl.flush_cache(), sgl.get_server_info()) == (False, None)
    monkeypatch.setattr(sgl.global_config, "default_backend", None)
    monkeypatch.setattr(sgl.global_config, "verbosity", 2)
    sgl.set_default_backend(Scripted())
    run("a" + sgl.gen(), None)
    assert capsys.readouterr().out == "a<1>\n"


def test_forks_run_together_and_gather_their_variables():
    together = threading.Barrier(3, timeout=60)
    backend = Scripted(lambda prompt: "!" if prompt == "a" else str(together.wait() * 0) + prompt[-2:])

    @sgl.function
    def program(s):
        s += "a" + sgl.gen("old")
        forks = s.fork(3)
        forks += ["x", "y", "z"]
        forks += lambda index: str(index)
        forks += sgl.gen("new")
        forks[1] += sgl.select("only", ["q"])
        assert [fork["old"] for fork in forks] == ["!"] * 3
        forks.join()
        with s.copy() as aside:
            aside["note"] = "n"

    state = program.run(backend=backend)
    assert (state["new"], state["only"], state["note"]) == (["0x0", "0y1", "0z2"], ["q"], ["n"])
    assert (state["old"], state.text(), backend.cached) == ("!", "a!", ["a!"])


def test_joining_by_concatenation_keeps_the_roles():
    @sgl.function
    def program(s):
        s += sgl.user_begin() + "Q"
        inside = s.fork(2)
        inside += ["1", "2"]
        inside.join("concate_and_append")
        s += sgl.user_end()
        between = s.fork(2)
        between += [sgl.assistant("A"), sgl.user("R")]
        between.join("concate_and_append")

    state = program.run(backend=Scripted())
    assert state.text() == "USER:Q12\nASSISTANT:A\nUSER:R\n"
    assert [each["content"] for each in state.messages()] == ["Q12", "A", "R"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_is_raised_by_each_result_that_it_prevented(run, stream):
    backend = Scripted(failing)
    with pytest.warns(RuntimeWarning, match="no model"):
        state = run(sgl.gen("x") + "bad" + sgl.gen("y") + sgl.gen("z"), backend, stream=stream)
        assert isinstance(state.error(), OSError)
    assert (state["x"], len(backend.prompts), "z" in state) == ("ok", 2, False)
    reads = (lambda: state["y"], lambda: state.get_meta_info("z"), state.text, state.messages)
    for read in *reads, lambda: list(state.text_iter()), lambda: list(state.text_iter("z")):
        with pytest.raises(OSError, match="no model"):
            read()


def test_one_failure_does_not_cost_a_batch_its_other_results():
    @sgl.function
    def inner(s, text):
        s += text + sgl.gen("x")

    @sgl.function
    def program(s, forked, nested):
        forks = s.fork(2)
        forks += forked + sgl.gen("x")
        forks.join()
        return inner(nested, backend=backend)["x"]

    backend = Scripted(failing)
    good, *bad = program.run_batch([["a", "b"], ["bad", "b"], ["a", "bad"]], backend=backend)
    assert (good.ret_value, good.error()) == ("ok", None)
    for state in bad:
        assert isinstance(state.error(), OSError)
        with pytest.raises(OSError, match="no model"):
            _ = state.ret_value


@sgl.function
def two_steps(s, gate=None):
    s += "a" + sgl.gen("x")
    assert gate is None or gate.wait(60)
    s += s["x"].upper() + sgl.gen("y")


def test_a_stream_begins_before_the_body_has_ended():
    gate = threading.Event()
    state = two_steps.run(gate, stream=True, backend=Scripted(lambda prompt: "xyz"))
    assert "".join(state.text_iter("x")) == "xyz"
    pieces = state.text_iter()
    assert next(pieces) == "axyz"
    gate.set()
    assert (state["y"], "".join(pieces)) == ("xyz", "XYZxyz")
    with pytest.raises(KeyError):
        list(state.text_iter("never"))


def test_a_program_that_does_not_stream_gives_one_piece():
    state = two_steps.run(backend=Scripted(lambda prompt: "xyz"))
    assert (list(state.text_iter()), list(state.text_iter("y"))) == (["axyzXYZxyz"], ["xyz"])


def test_async_streams_leave_the_event_loop_free():
    async def read(pieces):
        return [piece async for piece in pieces]

    async def main():
        gate = threading.Event()
        state = two_steps.run(gate, stream=True, backend=Scripted(lambda prompt: "xyz"))
        asyncio.get_running_loop().call_soon(asyncio.get_running_loop().call_soon, gate.set)
        return await asyncio.gather(read(state.text_async_iter()), read(state.text_async_iter("y", True)))

    whole, pairs = asyncio.run(main())
    assert ("".join(whole), "".join(text for text, _ in pairs)) == ("axyzXYZxyz", "xyz")
    assert pairs[-1][1] == {"completion_tokens": 3}


def test_a_streaming_bodys_exception_reaches_the_reader():
    state = sgl.function(lambda s: 1 / 0).run(stream=True, backend=Scripted())
    with pytest.raises(ZeroDivisionError):
        list(state.text_iter())


@sgl.function
def forking(s, number):
    s += str(number)
    forks = s.fork(2)
    for fork in forks:
        inner = fork.fork(2)
        inner += sgl.gen("x")
        inner.join()
    forks.join()


@pytest.mark.slow
def test_ten_thousand_programs_with_forks_use_a_bounded_number_of_threads():
    counts, before = set(), threading.active_count()

    @sgl.function
    def program(s, number):
        s += str(number)
        forks = s.fork(2)
        forks += sgl.gen("x")
        forks.join()

    backend = Scripted(lambda prompt: counts.add(threading.active_count()) or prompt)
    states = program.run_batch([[number] for number in range(10_000)], backend=backend, num_threads=8)
    assert [state["x"] for state in states] == [[str(number)] * 2 for number in range(10_000)]
    assert max(counts) - before <= 8 + shared_pool.limit


def test_nested_forks_share_few_workers_without_deadlock(monkeypatch):
    def answer(prompt):
        if not seats.acquire(blocking=False):
            raise RuntimeError("too many calls at once")
        time.sleep(0.001)
        seats.release()
        return prompt

    seats = threading.Semaphore(2)
    monkeypatch.setattr("radixlm.lang.program.shared_pool", CallPool(2))
    states = forking.run_batch([[number] for number in range(50)], backend=Scripted(answer), num_threads=2)
    assert [state["x"] for state in states] == [[[str(number)] * 2] * 2 for number in range(50)]


def test_a_batch_can_be_lazy_and_show_its_progress(capsys):
    backend, items = Scripted(), [{"number": number} for number in range(100)]
    states = forking.run_batch(items, backend=backend, num_threads=2, generator_style=True, progress_bar=True)
    assert next(states).text() == "0" and len(backend.prompts) <= 4 * 16
    assert [state.text() for state in states] == [str(number) for number in range(1, 100)]
    assert "100/100" in capsys.readouterr().err
    assert forking.run_batch([], backend=backend) == []


@pytest.mark.parametrize(
    ("model_type", "reply"), [("qwen3", "<think>hm</think>\n\nYes"), ("deepseek-r1", "hm</think>Yes")]
)
def test_reasoning_is_taken_out_of_the_conversation(run, model_type, reply):
    expr = sgl.user("Q") + sgl.assistant(sgl.separate_reasoning(sgl.gen("x"), model_type=model_type))
    state = run(expr, Scripted(lambda prompt: reply))
    assert (state["x"], state["x_reasoning_content"]) == ("Yes", "hm")
    assert (state.text(), state.messages()[-1]["content"]) == ("USER:Q\nASSISTANT:Yes\n", "Yes")
    assert run(expr, Scripted(lambda prompt: reply), stream=True)["x"] == reply
