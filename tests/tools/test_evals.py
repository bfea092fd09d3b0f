"""The evals, on made-up questions in the layouts of the real files, against a server whose replies are written here."""

import json
from pathlib import Path

import pytest
from seeing import as_file, noise
from standins import jsonl, parquet, stand_in

from radixlm.tools.evals import answers, command, sandbox
from radixlm.tools.evals.sandbox import run_program

SUMS = [{"question": f"What is {n} + 1000?", "answer": f"Add them.\n#### 1,00{n}"} for n in range(5)]
FUNCTION = {"prompt": 'def double(x):\n    """Twice x."""\n', "entry_point": "double", "task_id": "Own/0"}
FUNCTION["test"] = "def check(candidate):\n    assert candidate(3) == 6\n"
SHARD = "-00000-of-00001.parquet"


@pytest.fixture
def server():
    def answer(call):
        if call.path == "/v1/models":
            return {"data": [{"id": "org/model"}]}
        reply = server.reply(call.body.get("prompt") or call.body["messages"][0]["content"])
        choice = {"text": reply} if "prompt" in call.body else {"message": {"content": reply}}
        return reply if isinstance(reply, tuple) else {"choices": [choice], "usage": {"completion_tokens": 3}}

    with stand_in(answer) as server:
        yield server


@pytest.fixture
def score(radixlm, server):
    def run(line, reply):
        server.reply = reply
        radixlm(f"eval {line} --base-url {server.url}")
        return json.loads(Path(f"{line.split()[0]}_org_model.json").read_text())

    return run


@pytest.mark.parametrize(
    ("read", "cases"),
    [
        (
            answers.last_number,
            {"is $1,250.50.": "1250.5", "3-5": "5", "so -$7": "-7", "1,2": "2", "১০০": "100", "a": None},
        ),
        (answers.marked_number, {"#### 4 or 5": "4", "4": None, "#### a 4": None}),
        (answers.whole_number, {"Answer: 1.000 €": "1000", "70 000": "70000", "Answer: 2.5\nof 3": "2.5"}),
        (answers.letter, {"Answer: A\n**Answer:** (C)": "C", "the answer is B.": "B", r"\boxed{\text{D}}": "D"}),
        (answers.letter, {"B. Because": "B", "A cat": None, "Answer: Both": None, "the answer is a cat": None}),
        (
            answers.formula,
            {r"\boxed{1} \boxed{\frac{1}{\{2}}.": r"\frac{1}{\{2}", "Answer: $x$.": "$x$", r"\boxed{1": None},
        ),
        (
            answers.code,
            {"```sh\nls\n```\n```python\ndef f(): 1\n```": "def f(): 1\n", "    pass": "    pass", " ": None},
        ),
    ],
)
def test_answers_are_found_in_replies(read, cases):
    assert {text: read(text) for text in cases} == cases


def test_gsm8k_never_asks_its_worked_examples(score, server, hub):
    hub["openai/gsm8k"] = {f"main/train{SHARD}": parquet(SUMS[:2]), f"main/test{SHARD}": parquet(SUMS[2:])}
    hub["openai/gsm8k"][f"socratic/test{SHARD}"] = None
    Path("own.jsonl").write_text(jsonl(SUMS))
    replies = {"2": " #### 1002", "3": " It is 1,003.", "4": " <b>No idea</b>"}
    for source in "", "--data-path own.jsonl":
        result = score(f"gsm8k --num-shots 2 {source}", lambda prompt: replies[prompt.split()[-4]])
        figures = [result[key] for key in ("score", "accuracy", "strict_accuracy", "invalid", "stderr")]
        assert figures == pytest.approx([2 / 3, 2 / 3, 1 / 3, 1 / 3, 1 / 3])
    shots = "".join(f"Question: What is {n} + 1000?\nAnswer: Add them.\n#### 1,00{n}\n\n" for n in range(2))
    prompts = {body["prompt"] for body in server.bodies("/v1/completions")}
    assert prompts == {f"{shots}Question: What is {n} + 1000?\nAnswer:" for n in range(2, 5)}
    report = Path("gsm8k_org_model.html").read_text()
    assert "66.7%" in report and "&lt;b&gt;No idea" in report and "<b>No idea" not in report


def test_mmlu_in_each_of_its_forms(score, hub):
    rows = [{"question": s, "subject": s, "choices": list("wxyz"), "answer": n} for n, s in enumerate(("art", "law"))]
    hub["cais/mmlu"] = {f"all/test{SHARD}": parquet(rows)}
    Path("named.csv").write_text(",Question,A,B,C,D,Answer,Subject\n0,art,w,x,y,z,A,art\n1,law,w,x,y,z,B,law\n")
    Path("bare.csv").write_text("art,w,x,y,z,A\nlaw,w,x,y,z,B\n")
    results = [
        score(f"mmlu {path}", lambda _: "Answer: B") for path in ("", "--data-path named.csv", "--data-path bare.csv")
    ]
    assert results[0]["samples"] == results[1]["samples"] == results[2]["samples"]
    assert results[0]["groups"] == results[1]["groups"] == {"art": 0, "law": 1}
    assert "law\n\nA. w\nB. x\nC. y\nD. z\n" in results[0]["samples"][1]["prompt"]
    replies = iter("AB")
    result = score("mmlu --num-examples 1 --repeat 2", lambda _: f"<think>Answer: C</think>{next(replies)}")
    assert (result["score"], sorted(result["scores"])) == (0.5, [0, 1])


def test_gpqa_moves_its_right_answer_about(score, refusal, server, hub):
    hub["Idavidrein/gpqa"] = {"gpqa_diamond.csv": None}
    assert "set HF_TOKEN" in refusal("eval gpqa --base-url", server.url)
    header = "Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3\n"
    hub["Idavidrein/gpqa"]["gpqa_diamond.csv"] = (header + "".join(f"q{n},yes,no,no,no\n" for n in range(20))).encode()
    result = score("gpqa", lambda prompt: f"Answer: {prompt.partition('. yes')[0][-1]}")
    assert (result["score"], {sample["expected"] for sample in result["samples"]}) == (1, set("ABCD"))


def test_mgsm_scores_each_language(score, hub):
    languages = {"de": "Wie viele?", "en": "How many?"}
    rows = {code: [{"question": text, "answer": None, "answer_number": 2125}] for code, text in languages.items()}
    hub["juletxara/mgsm"] = {f"{code}/test{SHARD}": parquet(own) for code, own in rows.items()}
    for code, text in languages.items():
        Path(f"mgsm_{code}.tsv").write_text(f"{text}\t2,125\n")
    for line, groups in [
        ("mgsm", {"de": 1, "en": 0}),
        ("mgsm --data-path mgsm_de.tsv mgsm_en.tsv", {"de": 1, "en": 0}),
        ("mgsm_en", {"en": 0}),
    ]:
        assert score(line, lambda prompt: "Answer: 2.125" if "Wie" in prompt else "Answer: 3")["groups"] == groups


@pytest.mark.slow
def test_math_compares_values(score, hub):
    pairs = [(r"\frac{1}{2}", "0.5"), (r"2\sqrt{2}", r"\sqrt{8}"), ("x+1", "1 + x"), ("(1, 2)", "(2, 1)"), ("3", "30")]
    rows = [{"problem": found, "answer": expected, "solution": "", "subject": "Algebra"} for expected, found in pairs]
    hub["HuggingFaceH4/MATH-500"] = {"test.jsonl": jsonl(rows).encode()}
    result = score("math", lambda prompt: f"So \\boxed{{{prompt.splitlines()[0]}}}.")
    assert [sample["correct"] for sample in result["samples"]] == [True, True, True, False, False]


def test_mmmu_shows_its_pictures(score, hub):
    common = {"question": "What is <image 1>?", "image_1": {"bytes": as_file(noise(0, 4, 4)), "path": "a.png"}}
    rows = [("Art_Theory", "['x', 'y']", "B"), ("Math", "[]", "['0.5', '1/2']"), ("Music", "[]", "C major")]
    hub["MMMU/MMMU"] = {
        f"{subject}/validation{SHARD}": parquet([common | {"id": f"validation_{subject}_1", "options": o, "answer": a}])
        for subject, o, a in rows
    }

    def reply(parts):
        assert parts[0]["image_url"]["url"].startswith("data:image/png;base64,")
        return "Answer: B" if "B. y" in parts[1]["text"] else "Answer: 0.50"

    assert score("mmmu", reply)["groups"] == {"Art_Theory": 1, "Math": 1, "Music": 0}


def test_humaneval_runs_code_only_when_told_to(score, refusal, server, hub):
    assert "--allow-code-execution" in refusal("eval humaneval --base-url", server.url)
    assert not server.calls
    hub["openai/openai_humaneval"] = {f"openai_humaneval/test{SHARD}": parquet([FUNCTION] * 3)}
    replies = iter(["```python\ndef double(x):\n    return 2 * x\n```", "    return x + x", "    return x"])
    result = score("humaneval --allow-code-execution --num-threads 1", lambda _: next(replies))
    assert [sample["error"] for sample in result["samples"]] == [None, None, "AssertionError"]


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("import os, re, typing; print('x' * 10**6); assert 'OPENAI_API_KEY' not in os.environ", None),
        ("raise SystemExit(0)", "SystemExit: 0"),
        ("import os; os._exit(0)", "ended early"),
        ("bytes(3 << 30)", "MemoryError"),
        ("open('note.txt', 'w')", "PermissionError: open is not allowed"),
        ("import os; os.system('true')", "PermissionError: os.system is not allowed"),
        ("import socket; socket.socket()", "PermissionError: socket.__new__ is not allowed"),
        pytest.param("while True: pass", "timed out", marks=pytest.mark.slow),
    ],
)
def test_the_limits_of_a_program(program, cause):
    assert run_program(program, 1 if cause == "timed out" else 20) == cause


def test_a_program_that_only_waits_is_ended_too(monkeypatch):
    monkeypatch.setattr(sandbox, "WALL_FACTOR", 0.2)
    assert run_program("import time; time.sleep(600)", 1) == "timed out"


def test_a_busy_server_is_asked_again_and_a_failure_is_not_hidden(refusal, server, monkeypatch):
    monkeypatch.setattr(command, "RETRY_SECONDS", [0, 0])
    Path("own.jsonl").write_text(jsonl(SUMS[:2]))
    replies = iter([(429, {}, {}), (503, {}, {}), "1000", (400, {"message": "too long"}, {})])
    server.reply = lambda _: next(replies)
    line = f"eval gsm8k --data-path own.jsonl --num-shots 0 --parallel 1 --base-url {server.url}"
    assert "1 of 2 requests failed" in refusal(line)
    result = json.loads(Path("gsm8k_org_model.json").read_text())
    assert (result["score"], result["num_errors"]) == (0.5, 1)
    server.reply = lambda _: (401, {"error": "Unauthorized"}, {})
    assert "give --api-key" in refusal(line)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gsm8k --num-shots 0", jsonl([SUMS[0], {"prompt": "?"}]), "line 2: Object missing required field `question`"),
        ("gsm8k --num-shots 0", jsonl([{"question": "?", "answer": "none"}]), "line 1: its answer must be a number"),
        ("mgsm", "a\t1\t\nb\t2.125E+03\t", "line 2: its answer must be a number"),
        ("gsm8k", jsonl(SUMS), "lower --num-shots"),
        ("mmlu", "q,w,x,y,z,E", "line 1: its answer must be the letter of a choice"),
    ],
)
def test_a_bad_record_is_named(refusal, server, name, content, message):
    Path("own").write_text(content)
    assert message in refusal(f"eval {name} --data-path own --base-url {server.url}")
