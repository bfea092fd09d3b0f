"""Programs on a real server and a real engine, with a tiny model."""

import asyncio
import gc
import json
import re
import runpy
import socket
import subprocess
import sys
import weakref
from pathlib import Path

import psutil
import pytest
from serving import wait_for
from tiny import load_oracle, oracle_logprobs
from tokenizers.pre_tokenizers import ByteLevel, Metaspace, Sequence
from transformers import AutoTokenizer

import radixlm as sgl
from radixlm.lang.chat_template import ChatTemplate

pytestmark = pytest.mark.filterwarnings("ignore:a program stopped")

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {"dtype": "float32", "max_total_tokens": 4096}


@sgl.function
def tour(s, topic):
    s += sgl.user("Tell me of " + topic) + sgl.assistant(sgl.gen("free", 12))
    forks = s.fork(2)
    forks += [sgl.user("More?"), sgl.user("Less?")]
    forks += sgl.assistant(sgl.select("pick", ["yes", "no"]) + sgl.gen("word", regex="[a-z]{4}"))
    forks.join("concate_and_append")


def test_a_reply_is_that_of_the_chat_route(server, endpoint, tokenizer, run):
    state = run(sgl.system("S") + sgl.user("Q") + sgl.assistant(sgl.gen("x", 16)), endpoint, temperature=0)
    messages = state.messages()[:2]
    reply = server.openai.chat.completions.create(model="m", messages=messages, temperature=0, max_tokens=16)
    assert state["x"] == reply.choices[0].message.content
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert state.get_meta_info("x")["prompt_tokens"] == len(prompt)  # one first token, not two


@pytest.mark.parametrize("first", ["", "<|im_start|>"])
def test_roles_give_the_ids_of_the_template(checkpoint, tmp_path, run, first):
    """The tokenizer adds a first token whatever the template does, and marks the first word of a text only."""
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    backend = tokenizer.backend_tokenizer
    backend.pre_tokenizer = Sequence([Metaspace("_", prepend_scheme="first"), ByteLevel(add_prefix_space=False)])
    tokenizer.chat_template = first + "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    tokenizer.chat_template += "{{ '[assistant]' if add_generation_prompt }}"
    tokenizer.save_pretrained(tmp_path)
    question = "Q" * 80
    messages = [{"role": "user", "content": question}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def prompt_of(state):
        return [token for _, token, _ in state.get_meta_info("x")["input_token_logprobs"]]

    with sgl.Engine(model_path=checkpoint, tokenizer_path=tmp_path, **SMALL) as engine:
        program = sgl.function(lambda s: s.__iadd__(sgl.user(question) + sgl.assistant(sgl.gen("x", 1))))
        program.cache(engine)
        assert program.run(backend=engine).get_meta_info("x")["cached_tokens"] == len(expected) - 1
        scored = {"return_logprob": True, "logprob_start_len": 0}
        assert prompt_of(program.run(backend=engine, **scored)) == expected
        chosen = run(sgl.user(question) + sgl.assistant(sgl.select("x", ["a", "b"])), engine)
        assert [[text for _, _, text in row] for row in chosen.get_meta_info("x")["input_token_logprobs"]] == [
            ["a"],
            ["b"],
        ]
        assert prompt_of(run("plain" + sgl.gen("x", 1), engine, **scored)) == tokenizer.encode("plain")


def test_an_engine_a_server_and_a_stream_agree(checkpoint, endpoint):
    expected = tour.run("tea", backend=endpoint, temperature=0).text()
    assert "".join(tour.run("tea", backend=endpoint, temperature=0, stream=True).text_iter()) == expected
    engine = sgl.Engine(model_path=checkpoint, **SMALL)
    assert tour.run("tea", backend=engine, temperature=0).text() == expected
    assert "".join(tour.run("tea", backend=engine, temperature=0, stream=True).text_iter()) == expected
    assert sgl.flush_cache(engine) and sgl.get_server_info(engine)["max_total_num_tokens"] == 4096
    alive = weakref.ref(engine)
    del engine
    wait_for(lambda: gc.collect() is not None and alive() is None, 30)


@pytest.mark.parametrize("prompt", ["The answer is", "答え"])
def test_select_scores_only_the_choices(checkpoint, tokenizer, endpoint, run, prompt):
    oracle, choices = load_oracle(checkpoint), [" yes", " never", "é"]

    def logprobs(tokens, start):
        rows = oracle_logprobs(oracle, tokens)
        return [rows[i - 1, tokens[i]].item() for i in range(start, len(tokens))]

    context, means, gains = tokenizer.encode(prompt), [], []
    for tokens in (tokenizer.encode(choice, add_special_tokens=False) for choice in choices):
        means.append(sum(logprobs(context + tokens, len(context))) / len(tokens))
        gains.append(means[-1] - sum(logprobs(tokens, 1)) / len(tokens))
    state = run(prompt + sgl.select("x", choices, choices_method=sgl.unconditional_likelihood_normalized), endpoint)
    assert state.get_meta_info("x")["normalized_prompt_logprobs"] == pytest.approx(means, abs=1e-3)
    assert state.get_meta_info("x")["normalized_unconditional_prompt_logprobs"] == pytest.approx(gains, abs=1e-3)
    assert state["x"] == choices[gains.index(max(gains))]
    assert run(sgl.select("x", choices), endpoint)["x"] in choices


@pytest.mark.parametrize(
    ("dtype", "pattern"),
    [(int, r"[-+]?\d+"), ("float", r"[-+]?[\d.]+"), (str, r'"[\w\s]*["\ufffd]?'), (bool, "True|False")],
)
def test_dtypes_and_several_samples(endpoint, run, dtype, pattern):
    state = run("Value: " + sgl.gen("x", 12, n=3, dtype=dtype), endpoint)
    assert len(state["x"]) == 3 and all(re.fullmatch(pattern, value) for value in state["x"])
    assert state.text() == "Value: " + state["x"][0]


def test_a_named_templates_stop_ends_a_reply_although_it_is_a_special_token(endpoint, run, monkeypatch):
    monkeypatch.setattr(endpoint, "chat_template", ChatTemplate("own", None, {}, ("<|im_start|>",)))
    states = sgl.function(lambda s: s.__iadd__("a" + sgl.gen("x", 200))).run_batch(
        [{}] * 40, backend=endpoint, temperature=100
    )
    assert 256 in {state.get_meta_info("x")["finish_reason"].get("matched") for state in states}


def test_a_batch_finds_its_prefix_in_the_cache(endpoint):
    @sgl.function
    def program(s, number):
        s += "shared " * 20 + number + sgl.gen("x", 1)

    assert sgl.flush_cache(endpoint)
    states = program.run_batch([["1"], ["2"], ["3"]], backend=endpoint)
    assert [state.get_meta_info("x")["cached_tokens"] for state in states] == [141] * 3


def test_what_the_server_refuses_is_said(server, endpoint, run):
    assert "top_p" in str(run("a" + sgl.gen(top_p=2), endpoint).error())
    assert "temperature must be 0" in str(run("a" + sgl.select("x", ["b"], temperature=1), endpoint).error())
    with pytest.raises(RuntimeError, match="Unauthorized"):
        sgl.RuntimeEndpoint(server.url, api_key="wrong")


def run_example(name, backend):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](backend)


CHECKS = {
    "agent": lambda state: int(re.search(r"Action: finish\((.*)\)\Z", state.text())[1]) == state.ret_value,
    "chat": lambda state: [each["role"] for each in state.messages()] == ["system", *["user", "assistant"] * 2],
    "classify": lambda labels: len(labels) == 3 and set(labels) <= {"positive", "negative"},
    "extract": lambda city: city.population >= 0,
    "judge": lambda state: len(state["judgement"]) == 3 and state.messages()[-1]["content"][-1] in "ABCD",
    "tree_of_thought": lambda best: "Step 2:" in best.text() and "useful" not in best.text(),
}


@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("*.py")} - {"backend"}))
def test_the_examples_run(endpoint, name):
    assert CHECKS[name](run_example(name, endpoint))


@pytest.mark.slow
def test_the_examples_get_a_trained_model_to_answer():
    with sgl.Engine(model_path="HuggingFaceTB/SmolLM2-135M-Instruct", max_total_tokens=4096) as engine:
        assert "Paris" in run_example("chat", engine)["answer_0"]
        assert run_example("classify", engine) == ["positive", "negative", "positive"]
        assert dict(run_example("extract", engine)) == {"name": "Lyon", "country": "France", "population": 520774}
        assert "height(Everest) = 8849\nAction: height(Fuji) = 3776" in run_example("agent", engine).text()


@pytest.mark.slow
def test_a_runtime_is_a_server_of_ones_own(checkpoint, endpoint, tmp_path):
    async def pieces(runtime):
        return [piece async for piece in runtime.async_generate("Hi", params)], await runtime.get_server_info()

    params = {"temperature": 0, "max_new_tokens": 8}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with sgl.Runtime(model_path=checkpoint, port=port, api_key="k", file_storage_path=tmp_path, **SMALL) as runtime:
            texts = [tour.run("tea", backend=each, temperature=0).text() for each in (runtime, endpoint)]
            streamed, info = asyncio.run(pieces(runtime))
            assert texts[0] == texts[1] and info["port"] > port
            assert json.loads(runtime.generate("Hi", params))["text"] == "".join(streamed)
            assert runtime.get_tokenizer().eos_token == "<|im_end|>"
    assert not psutil.pid_exists(runtime.pid)
    with pytest.raises(sgl.StartupError, match="nothing"):
        sgl.Runtime(model_path=checkpoint, chat_template=str(tmp_path / "nothing"), port=0)


@pytest.mark.slow
def test_a_runtime_does_not_outlive_its_owner(checkpoint, tmp_path):
    script = f"import radixlm\nr = radixlm.Runtime(model_path='{checkpoint}', port=0, **{SMALL})\nprint(r.pid)\ninput()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", script], cwd=tmp_path, **pipes) as owner:
        child = psutil.Process(int(owner.stdout.readline()))
        owner.kill()
    wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, 60)
