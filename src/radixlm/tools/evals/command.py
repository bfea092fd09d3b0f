"""`radixlm eval`: asks the questions, marks the replies, and writes a JSON result and an HTML report."""

import asyncio
import json
import random
import re
import statistics
import time
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from radixlm.errors import EngineError, StartupError
from radixlm.tools import flags, reports
from radixlm.tools.client import UNREACHABLE, Client, user_message
from radixlm.tools.data_files import read_records
from radixlm.tools.evals import answers
from radixlm.tools.evals.sandbox import run_program
from radixlm.tools.evals.tasks import GSM8K_SHOTS, GSM8K_STOPS, TASKS, Question, gsm8k_shot

RETRY_SECONDS = (1, 2, 4, 8, 16, 32)  # after a server has said that it is busy
ADVICE = "name a file with --data-path"


@dataclass
class Attempt:
    question: Question
    reply: str = ""
    num_tokens: int = 0
    was_cut: bool = False
    error: str | None = None  # of the request
    found: str | None = None
    is_right: bool = False
    note: str | None = None  # why its program failed


def add_flags(parser: ArgumentParser) -> None:
    parser.usage = f"{parser.prog} NAME [flags]"
    parser.add_argument("name", nargs="?", choices=TASKS, metavar="NAME", help=f"One of {', '.join(TASKS)}.")
    parser.add_argument("--eval-name", choices=TASKS, default="mmlu", metavar="NAME", help="Or NAME. Default: mmlu.")
    parser.add_argument("--data-path", nargs="+", metavar="FILE", help="Read this instead of downloading.")
    parser.add_argument("--model", help="The model's name in the API. Default: the server's first.")
    parser.add_argument("--output-dir", default=".", metavar="DIR", help="Where the JSON and HTML reports go.")
    flags.add_number(parser, "--num-examples --num-questions", None, "Default: all, but 200 of gsm8k.")
    flags.add_number(parser, "--num-threads --parallel", None, "Requests at a time. Default: 512; gsm8k: 128.")
    flags.add_number(parser, "--max-tokens --max-new-tokens", None, "Tokens in a reply. Default: 2048; gsm8k: 512.")
    flags.add_number(parser, "--temperature", 0.0, "The sampling temperature.", low=0.0)
    flags.add_number(parser, "--repeat", 1, "Ask each question this many times.")
    flags.add_number(parser, "--num-shots", 5, "gsm8k: worked examples before each question.", low=0)
    parser.add_argument("--shots-path", metavar="FILE", help="gsm8k: take them from here, and not from the data.")
    flags.add_switch(parser, "--allow-code-execution", "humaneval: run the model's code on this machine.")
    flags.add_number(parser, "--code-timeout", 5, "humaneval: seconds of processor time for each program.")
    flags.add_extra_body(parser)
    flags.add_address_flags(parser)


def run(options: Namespace) -> None:
    name = options.name = options.name or options.eval_name
    if name == "humaneval" and not options.allow_code_execution:
        raise StartupError("humaneval runs the model's code on this machine; allow it with --allow-code-execution")
    if name == "math":
        reports.import_extra("math_verify", "marking MATH")
    with Client.of(options) as client:
        model = options.model or client.find_model()
        stem = Path(options.output_dir, f"{name}_{re.sub(r'[^A-Za-z0-9.-]+', '_', model).strip('_')[-100:]}")
        reports.check_writable(f"{stem}.json", f"{stem}.html")
        shots, questions = load_questions(options)
        attempts = [Attempt(question) for _ in range(options.repeat) for question in questions]
        began = time.perf_counter()
        client.run(_ask_all(client, attempts, model, shots, options))
        seconds = time.perf_counter() - began
    with reports.progress(len(attempts), "Marking") as bar:
        for attempt in attempts:
            _mark(attempt, options.code_timeout)
            bar.update()

    result = {"eval_name": name, "model": model, **_summarize(attempts, len(questions), seconds, name)}
    reports.write_text(f"{stem}.json", json.dumps(result | {"samples": list(map(_sample, attempts))}, indent=1) + "\n")
    reports.write_text(f"{stem}.html", _render(result, shots, attempts))
    print(f"Score: {result['score']:.3f} \u00b1 {result['stderr']:.3f} on {len(questions)} questions")
    for key in ("accuracy", "strict_accuracy", "invalid", "truncated"):
        if key in result:
            print(f"{key.replace('_', ' ').capitalize()}: {result[key]:.3f}")
    print(f"Latency: {seconds:.3f} s\nOutput throughput: {result['output_throughput']:.3f} token/s")
    print(f"Wrote {stem}.json and {stem}.html")
    if errors := [attempt.error for attempt in attempts if attempt.error]:
        raise EngineError(
            f"{len(errors)} of {len(attempts)} requests failed, and count as wrong; the first: {errors[0]}"
        )


def load_questions(options: Namespace) -> tuple[str, list[Question]]:
    """The text that goes before each question, and the questions."""
    task = TASKS[options.name]
    records = read_records(options.data_path or task.source.fetch(ADVICE), task.columns)
    if options.name != "gsm8k":
        # Files are sorted by subject or language, so their beginning would not stand for them.
        questions = list(map(task.ask, records))
        chosen = random.Random(0).sample(range(len(records)), min(options.num_examples or len(records), len(records)))
        return "", [questions[index] for index in sorted(chosen)]
    count = options.num_shots
    if options.shots_path or (count and not options.data_path):
        shots = read_records([options.shots_path] if options.shots_path else GSM8K_SHOTS.fetch(ADVICE))[:count]
    else:
        shots, records = records[:count], records[count:]
    if len(shots) < count or not records:
        raise StartupError(f"there are too few records for {count} worked examples and a question; lower --num-shots")
    return "".join(map(gsm8k_shot, shots)), list(map(task.ask, records[: options.num_examples or 200]))


async def _ask_all(client: Client, attempts: list[Attempt], model: str, shots: str, options: Namespace) -> None:
    is_chat, queue = options.name != "gsm8k", iter(attempts)
    num_workers, max_tokens = (512, 2048) if is_chat else (128, 512)
    common = {"model": model, "max_tokens": options.max_tokens or max_tokens, "temperature": options.temperature}

    async def work() -> None:
        for attempt in queue:
            prompt, images = attempt.question.prompt, attempt.question.images
            own = (
                {"messages": [user_message(prompt, images)]}
                if is_chat
                else {"prompt": shots + prompt, "stop": GSM8K_STOPS}
            )
            await _ask(client, attempt, common | own | options.extra_request_body)
            bar.update()

    with reports.progress(len(attempts), options.name) as bar:
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(options.num_threads or num_workers, len(attempts))):
                    workers.create_task(work())
        except* EngineError as errors:
            raise errors.exceptions[0] from None


async def _ask(client: Client, attempt: Attempt, body: dict[str, Any]) -> None:
    """Ask one question, retrying while the server is busy. Raises on a failure that every question would meet."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    for pause in (*RETRY_SECONDS, None):
        try:
            reply = await client.fetch(path, body)
            break
        except EngineError as error:
            if error.status_code in (UNREACHABLE, 401, 403, 404):
                raise
            if pause is None or error.status_code not in (429, 503):
                attempt.error = str(error)
                return
            await asyncio.sleep(pause)
    try:
        choice = reply["choices"][0]
        attempt.reply = str((choice["message"]["content"] if "messages" in body else choice["text"]) or "")
        attempt.num_tokens = (reply.get("usage") or {}).get("completion_tokens", 0)
        attempt.was_cut = choice.get("finish_reason") == "length"
    except (LookupError, TypeError):
        raise EngineError(f"{client.url}{path} does not reply as OpenAI's API does; check the address") from None
    if choice.get("finish_reason") == "abort":
        attempt.error = "the server aborted the request"


def _mark(attempt: Attempt, seconds: int) -> None:
    question = attempt.question
    attempt.found = None if attempt.error else question.read(attempt.reply.rpartition("</think>")[2])
    if attempt.found is None:
        return
    if question.program:
        attempt.note = run_program(attempt.found.join(question.program), seconds)
        attempt.is_right = attempt.note is None
    else:
        attempt.is_right = question.is_right(attempt.found, question.expected)


def _summarize(attempts: list[Attempt], num_questions: int, seconds: float, name: str) -> reports.Result:
    marks = [attempt.is_right for attempt in attempts]
    by_question = [statistics.fmean(marks[index::num_questions]) for index in range(num_questions)]
    by_group = defaultdict(list)
    for attempt in attempts:
        by_group[attempt.question.group].append(attempt.is_right)
    result = {
        "score": statistics.fmean(marks),
        "stderr": statistics.stdev(by_question) / num_questions**0.5 if num_questions > 1 else 0.0,
        "num_examples": num_questions,
        "invalid": statistics.fmean(attempt.found is None for attempt in attempts),
        "truncated": statistics.fmean(attempt.was_cut for attempt in attempts),
        "num_errors": sum(attempt.error is not None for attempt in attempts),
        "latency": seconds,
        "output_throughput": sum(attempt.num_tokens for attempt in attempts) / seconds,
        "scores": [statistics.fmean(marks[start:][:num_questions]) for start in range(0, len(marks), num_questions)],
        "groups": {group: statistics.fmean(own) for group, own in sorted(by_group.items()) if group},
    }
    if name == "gsm8k":
        strict = statistics.fmean(answers.marked_number(each.reply) == each.question.expected for each in attempts)
        result |= {"accuracy": result["score"], "strict_accuracy": strict}
    return result


def _sample(attempt: Attempt) -> reports.Result:
    return {
        "prompt": attempt.question.prompt,
        "reply": attempt.reply,
        "found": attempt.found,
        "expected": attempt.question.expected,
        "correct": attempt.is_right,
        "error": attempt.error or attempt.note,
    }


def _render(result: reports.Result, shots: str, attempts: list[Attempt]) -> str:
    import jinja2

    template = jinja2.Template(files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True)
    return str(template.render(result, shots=shots, attempts=attempts))
