"""The evals: where each one's data is, how a record becomes a question, and how a reply is marked."""

import operator
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from radixlm.tools import mmmu
from radixlm.tools.data_files import DataRecord, HubFiles
from radixlm.tools.evals import answers

Text = Annotated[str, Meta(min_length=1)]
Cell = str | int | float  # a spreadsheet or a data frame may have made a number of it

THINK = "Reason step by step, then end with a line of the form `Answer: {}`."
GSM8K_SHOTS = HubFiles("openai/gsm8k", "main/train-*.parquet")
GSM8K_STOPS = ["Question:", "</s>", "<|im_end|>"]


class Question(NamedTuple):
    prompt: str
    expected: str
    group: str = ""  # a subject or a language, which gets a score of its own
    images: Sequence[str] = ()
    read: Callable[[str], str | None] = answers.letter  # finds the answer in a reply
    is_right: Callable[[str, str], bool] = operator.eq
    program: tuple[str, str] | None = None  # what goes before and after an answer that is marked by running it


@dataclass(frozen=True)
class EvalTask:
    source: HubFiles
    ask: Callable[[DataRecord], Question]
    columns: tuple[str, ...] = ()  # of its original files, if they have no header


def _number(record: DataRecord, text: str) -> str:
    if not answers.NUMBER.fullmatch(text := text.strip()):
        raise record.fault(f"its answer must be a number in plain digits, alone or after ####, not {text[:40]!r}")
    return answers.last_number(text) or ""


class _Gsm8kRow(Struct):
    question: Text
    answer: Cell


def gsm8k(record: DataRecord) -> Question:
    row = record.read(_Gsm8kRow)
    expected = _number(record, str(row.answer).rpartition("####")[2])
    return Question(f"Question: {row.question}\nAnswer:", expected, read=answers.last_number)


def gsm8k_shot(record: DataRecord) -> str:
    return f"{gsm8k(record).prompt} {record.read(_Gsm8kRow).answer}\n\n"


class _MgsmRow(Struct):
    question: Text
    answer_number: Cell


def mgsm(record: DataRecord) -> Question:
    row = record.read(_MgsmRow)
    expected = _number(record, answers.GROUPING.sub("", str(row.answer_number)))
    language = re.search(r"mgsm_([a-z]{2})\b[^/]*$|\b([a-z]{2})/test[^/]*$", record.path.as_posix())
    prompt = f"{row.question}\n\nWork in the language of the question. {THINK.format('NUMBER')}"
    return Question(prompt, expected, language[1] or language[2] if language else "", read=answers.whole_number)


def _choice(question: str, choices: Sequence[Cell], index: int, group: str) -> Question:
    options = "\n".join(
        f"{letter}. {str(choice).strip()}" for letter, choice in zip(ascii_uppercase, choices, strict=False)
    )
    return Question(f"{question.strip()}\n\n{options}\n\n{THINK.format('LETTER')}", ascii_uppercase[index], group)


class _MmluRow(Struct):
    question: Text
    choices: Annotated[list[Cell], Meta(min_length=2, max_length=10)]
    answer: int | str
    subject: str = ""


def mmlu(record: DataRecord) -> Question:
    if columns := [record.fields[name] for name in "abcd" if name in record.fields]:
        record = record._replace(fields={"choices": columns, **record.fields})
    row = record.read(_MmluRow)
    indices = {name: index for index in range(len(row.choices)) for name in (str(index), ascii_uppercase[index])}
    if (index := indices.get(str(row.answer).upper())) is None:
        raise record.fault(f"its answer must be the letter of a choice, or its index from 0, not {row.answer!r}")
    return _choice(row.question, row.choices, index, row.subject)


class _GpqaRow(Struct):
    question: Text
    correct_answer: Cell
    incorrect_answer_1: Cell
    incorrect_answer_2: Cell
    incorrect_answer_3: Cell


def gpqa(record: DataRecord) -> Question:
    row = record.read(_GpqaRow)
    choices = [row.incorrect_answer_1, row.incorrect_answer_2, row.incorrect_answer_3]
    index = random.Random(row.question.strip()).randrange(4)  # the same in every run
    choices.insert(index, row.correct_answer)
    return _choice(row.question, choices, index, str(record.fields.get("high-level_domain", "")))


class _MathRow(Struct):
    problem: Text
    answer: Cell | None = None
    solution: str = ""
    subject: str = ""


def math(record: DataRecord) -> Question:
    if "question" in record.fields:
        record = record._replace(fields={"problem": record.fields["question"], **record.fields})
    row = record.read(_MathRow)
    if not (expected := answers.formula(row.solution) if row.answer is None else str(row.answer)):
        raise record.fault("it has neither an answer nor a solution with \\boxed{}")
    prompt = f"{row.problem}\n\nReason step by step, then put the final answer in \\boxed{{}}."
    return Question(prompt, expected, row.subject, read=answers.formula, is_right=answers.is_same_formula)


class _HumanEvalRow(Struct):
    prompt: Text
    test: Text
    entry_point: Text


def humaneval(record: DataRecord) -> Question:
    """The answer follows the prompt, so it may be the body alone, or a whole function that replaces the prompt's."""
    row = record.read(_HumanEvalRow)
    prompt = f"Complete this Python function. Reply with all of it in one code block.\n\n```python\n{row.prompt}\n```"
    program = f"{row.prompt}\n", f"\n{row.test}\ncheck({row.entry_point})\n"
    return Question(prompt, "code that passes the tests", read=answers.code, program=program)


def mmmu_question(record: DataRecord) -> Question:
    problem = mmmu.read_problem(record)
    subject = "_".join(str(record.fields.get("id", "")).split("_")[1:-1])
    if problem.options:
        if problem.answers[0] not in list(ascii_uppercase[: len(problem.options)]):
            raise record.fault(f"its answer must be the letter of an option, not {problem.answers[0]!r}")
        index = ascii_uppercase.index(problem.answers[0])
        return _choice(problem.question, problem.options, index, subject)._replace(images=problem.images)

    def is_right(found: str, _: str) -> bool:
        number = answers.last_number(found)
        numbers = (answers.last_number(answer) for answer in problem.answers if answers.NUMBER.fullmatch(answer))
        return found.casefold() in map(str.casefold, problem.answers) or number in numbers

    prompt = f"{problem.question}\n\n{THINK.format('ANSWER')}"
    return Question(prompt, " or ".join(problem.answers), subject, problem.images, answers.labelled, is_right)


TASKS = {
    "gsm8k": EvalTask(HubFiles("openai/gsm8k", "main/test-*.parquet"), gsm8k),
    "mmlu": EvalTask(HubFiles("cais/mmlu", "all/test-*.parquet"), mmlu, ("question", "a", "b", "c", "d", "answer")),
    "gpqa": EvalTask(HubFiles("Idavidrein/gpqa", "gpqa_diamond.csv"), gpqa),
    "math": EvalTask(HubFiles("HuggingFaceH4/MATH-500", "test.jsonl"), math),
    "mgsm": EvalTask(HubFiles("juletxara/mgsm", "??/test-*.parquet"), mgsm, ("question", "answer_number")),
    "mgsm_en": EvalTask(HubFiles("juletxara/mgsm", "en/test-*.parquet"), mgsm, ("question", "answer_number")),
    "humaneval": EvalTask(HubFiles("openai/openai_humaneval", "openai_humaneval/test-*.parquet"), humaneval),
    "mmmu": EvalTask(HubFiles(mmmu.REPOSITORY, "*/validation-*.parquet"), mmmu_question),
}
