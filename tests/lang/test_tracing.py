"""Tracing, pre-caching, compiling and API speculative execution."""

import threading

import pytest
from scripted import Scripted

import radixlm as sgl

pytestmark = pytest.mark.filterwarnings("ignore:a program stopped")

LONG = "x" * 60


@pytest.mark.parametrize(
    ("rest", "more"),
    [
        (lambda s, arg: s.user("Q: " + arg + "later"), "USER:Q: "),
        (lambda s, arg: s.user(f"Q: {arg}"), ""),
        (lambda s, arg: s.user({"a": "b", "c": "d"}[arg]), ""),
        (lambda s, arg: s.user("a" if arg == "a" else "b"), ""),
        (lambda s, arg: s.assistant(sgl.gen() + "later"), "ASSISTANT:"),
        (lambda s, arg: s.fork(1).__iadd__("later"), ""),
    ],
)
def test_a_batch_caches_its_constant_prefix_once(rest, more):
    @sgl.function
    def program(s, lesson, arg):
        s += sgl.system(lesson)
        rest(s, arg)

    backend, items = Scripted(), [{"arg": "a"}, {"arg": "c"}]
    program.bind(lesson=LONG).run_batch(items, backend=backend)
    assert backend.cached == [f"SYSTEM:{LONG}\n{more}"]
    program.bind(lesson=LONG).run_batch(items[:1], backend=backend)
    program.bind(lesson="short").run_batch(items, backend=backend)
    assert len(backend.cached) == 1


def test_precaching_can_be_switched_off(monkeypatch):
    monkeypatch.setattr(sgl.global_config, "enable_precache_with_tracing", False)
    backend, program = Scripted(), sgl.function(lambda s: s.user(LONG))
    program.run_batch([{}, {}], backend=backend)
    assert backend.cached == []
    program.cache(backend)
    assert backend.cached == [f"USER:{LONG}\n"]


def test_a_trace_records_steps_and_refuses_to_read_a_placeholder():
    @sgl.function
    def program(s, a, b):
        s += a + b + sgl.gen("x")
        s += s["x"]

    kinds = [type(node.step).__name__ for node in program.trace(a="known").flatten_nodes()]
    assert kinds == ["ProgramStart", "Text", "Argument", "Gen", "Variable"]
    with pytest.raises(TypeError, match="'a' has no value while tracing"):
        sgl.function(lambda s, a: f"{a}").trace()


@sgl.function
def expand(s, tip):
    s += "Expand " + tip + sgl.gen("detail")
    return s["detail"] + "."


@sgl.function
def advise(s, topic, limit=9):
    s += sgl.user("Tips on " + topic)
    s += sgl.assistant_begin()
    forks = s.fork(2)
    forks += ["1.", "22."]
    forks += sgl.gen("tip", max_tokens=limit)
    forks.join()
    with s.var_scope("all"):
        for tip in s["tip"]:
            s += expand(tip + "!").ret_value
    s["first"] = forks[0]["tip"]
    forks.join("concate_and_append")
    s += sgl.select("pick", ["a", topic]) + sgl.assistant_end()
    return {"picked": s["pick"]}


def test_a_compiled_program_does_what_its_body_does(monkeypatch):
    def results(state):
        return state.text(), state.ret_value, [state[name] for name in ("tip", "all", "first", "pick")]

    monkeypatch.setattr(sgl.global_config, "default_backend", backend := Scripted())
    compiled = advise.compile()
    assert backend.prompts == []
    states = [compiled.run(topic="tea"), *compiled.run_batch([{"topic": "sleep"}, {"topic": "rest", "limit": 3}])]
    assert sorted({each.max_new_tokens for each in backend.samplings}) == [3, 9, 128]
    assert list(map(results, states)) == [results(advise.run(topic)) for topic in ("tea", "sleep", "rest")]


def test_a_compiled_step_waits_only_for_what_it_reads(capsys):
    @sgl.function
    def program(s):
        slow, quick = s.fork(2)
        slow += "slow" + sgl.gen("x")
        s += slow["x"]  # as a plain function, the body would wait here for ever
        quick += "quick" + sgl.gen("y")

    gate = threading.Event()
    compiled = program.compile(backend=Scripted(lambda prompt: str(gate.wait(60) if prompt == "slow" else gate.set())))
    assert compiled.run().text() == "True"
    compiled.print_graph()
    assert "%6 = Variable(%5.x)  <- %1, %5\n" in capsys.readouterr().out


def test_a_failure_reaches_the_compiled_steps_that_depend_on_it():
    state = advise.compile(backend=Scripted(lambda prompt: 1 / (not prompt.startswith("Expand")) and "ok")).run("tea")
    assert isinstance(state.error(), ZeroDivisionError)


FORM = sgl.gen("name", 8, stop="\n") + "\nJob: " + sgl.gen("job", 8, stop="\n")


def speculate(expr, backend, **settings):
    return sgl.function(lambda s: s.__iadd__(expr), num_api_spec_tokens=64).run(backend=backend, **settings)


@pytest.mark.parametrize(
    ("first", "finish", "job", "num_calls"),
    [
        ("Ada\nJob: poet\nAge", "length", "poet", 1),
        ("Ada\nJob: poet", "stop", "poet", 1),
        ("Ada\nJob: po", "length", "fresh", 2),
        ("Ada\nAge: 36\n", "length", "fresh", 2),
    ],
)
def test_a_completions_leftover_serves_the_next_gen(first, finish, job, num_calls):
    backend = Scripted(lambda prompt: first if prompt == "Name: " else "fresh\n", finish=finish)
    assert speculate("Name: " + FORM, backend).text() == f"Name: Ada\nJob: {job}"
    assert [(each.max_new_tokens, each.stop) for each in backend.samplings] == [(64, ())] * num_calls


def test_a_speculated_gen_without_a_stop_takes_characters_and_one_with_other_settings_asks_again():
    backend = Scripted(lambda prompt: "abcdefgh")
    state = speculate(sgl.gen("x", 2) + sgl.gen("y", 3) + sgl.gen("z", 1, temperature=0), backend)
    assert (state["x"], state["y"], state["z"], backend.prompts) == ("ab", "cde", "a", ["", "abcde"])


@pytest.mark.parametrize("num_misses", [0, 2, 3])
def test_a_chat_reply_is_matched_against_its_pattern(num_misses):
    replies = iter(["I cannot"] * num_misses + ["Name: Ada\nJob: poet"])
    backend = Scripted(lambda prompt: next(replies), is_chat_model=True)
    state = speculate(
        sgl.user("Q") + sgl.assistant("constant") + sgl.user("R") + sgl.assistant("Name: " + FORM), backend
    )
    if num_misses == 3:
        assert "did not fit" in str(state.error())
    else:
        assert (state["name"], state["job"], state.messages()[-1]["content"]) == ("Ada", "poet", "Name: Ada\nJob: poet")
    assert backend.prompts == ["USER:Q\nASSISTANT:constant\nUSER:R\nASSISTANT:"] * min(num_misses + 1, 3)


def test_what_speculation_cannot_do_is_refused():
    chat = Scripted(is_chat_model=True)
    with pytest.raises(ValueError, match="cannot stream"):
        speculate("a", chat, stream=True)
    with pytest.raises(RuntimeError, match="after its assistant role ends"):
        speculate(sgl.assistant_begin() + sgl.gen("x"), chat)["x"]
    assert "share their settings" in str(speculate(sgl.assistant(sgl.gen() + sgl.gen(top_p=0.5)), chat).error())
