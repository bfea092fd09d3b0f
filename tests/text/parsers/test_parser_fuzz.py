"""Whatever a model writes, the parser takes it in linear time, loses none of it, and does not care how it is cut up."""

import json
import re

import pytest
from fuzzing import count_calls, rounds
from replies import COMPLETE, JSON, SAMPLES, TOOLS, outline, summary

from radixlm.text.parsers import ReplyParser, ReplyStart, Tool, joined, texts_of
from radixlm.text.parsers.formats import REASONING_FORMATS
from radixlm.text.parsers.scanner import MAX_SPACE

CHANNELS = (
    "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes<|end|>"
    f"<|start|>assistant to=functions.get_sky<|channel|>commentary json<|message|>{JSON}<|call|>"
)
FORMATS = dict([*SAMPLES, ("gpt-oss", CHANNELS)])
ODDITIES = [*" \n\t\0\ud800\u2028😀\"'\\<>{}[](),:=`", "\\ud800", '"""', "1e999", "-0", "NaN", "None", "<pad>"]
EXTREMES = ["[" * 1100, '{"a":' * 300, "9" * 4400, "-" * 400 + "1", " " * (MAX_SPACE + 1)]
FIRST_MARK = 0x4E00


def write_anything(rng, name, reasoning):
    """A sample, damaged in a few places. Each of its Chinese characters occurs once, to be looked for afterwards."""
    sample = FORMATS[name]
    if reasoning and name != "gpt-oss" and rng.random() < 0.5:
        sample = f"{reasoning.opener}\nhm\n{reasoning.closer} Wait. {sample}"
    words = re.findall(r"<[^<>\s]+>|\w+|.", sample, re.DOTALL)
    for number in range(rng.randrange(7)):
        at, kind = rng.randrange(len(words) + 1), rng.random()
        new = rng.choice(EXTREMES if kind < 0.02 else ODDITIES if kind < 0.3 else re.split(r"(?=[<\[])", sample))
        new = [chr(FIRST_MARK + number)] if kind > 0.7 else [] if kind > 0.55 else [new]
        words[at : at + rng.choice([0, 0, 1, 1, 2, 8, 99])] = new
    return "".join(words)


def feed_in_chunks(rng, parser, text, ending=COMPLETE):
    pieces, at, most = [], 0, rng.choice([1, 3, 20]) + len(text) // 300
    while at < len(text):
        pieces += parser.feed(text[at : (at := at + rng.randint(1, most))])
    return joined(pieces + parser.feed("", **ending))


def check_any_reply(rng, name):
    reasoning = name if name == "gpt-oss" else rng.choice([each for each in REASONING_FORMATS if each != "gpt-oss"])
    tools, schema = rng.choice([TOOLS, TOOLS, TOOLS, {}]), rng.choice([None, None, None, {}])
    shape = outline(
        name, reasoning, rng.choice([*ReplyStart, ReplyStart.UNDECIDED, ReplyStart.UNDECIDED]), tools, schema=schema
    )
    text = write_anything(rng, name, shape.format.reasoning)
    hidden, separates = rng.choice([(), ("<pad>", shape.format.calls.trigger)]), rng.random() < 0.8

    for ending in {"is_last": True}, COMPLETE:
        whole = ReplyParser(shape, hidden, separate_reasoning=separates).feed(text, **ending)
        assert feed_in_chunks(rng, ReplyParser(shape, hidden, separate_reasoning=separates), text, ending) == whole, (
            text
        )
    for arguments in texts_of(whole, "arguments"):
        assert isinstance(json.loads(arguments, parse_constant=pytest.fail), dict), text
    assert re.fullmatch("(re|co|caar)*", "".join(piece.kind[:2] for piece in whole)), text
    assert all(piece.text for piece in whole) and set(texts_of(whole, "call")) <= set(tools), text
    # Headers, and a call's fields other than its arguments, are markup whatever they hold.
    markup = r"(?:<\|(?:start|channel|constrain)\|>|t\s*o\s*=).*?(?:<\|message\|>|$)" if name == "gpt-oss" else "(?!)"
    markup += r'|"(?:id|type)"\s*[:=].*' + (r"|\}.*" if shape.format.calls.key else "")
    shown = "".join(piece.text for piece in whole)
    for mark in re.findall("[\u4e00-\u4eff]", re.sub(markup, "", text, flags=re.DOTALL)):
        assert shown.count(mark) == 1, text


@pytest.mark.parametrize("name", FORMATS)
def test_any_reply(name):
    for rng in rounds(150):
        check_any_reply(rng, name)


def make_value(rng, depth=2):
    kind = rng.randrange(5 if depth else 3)
    if kind < 2:
        return "".join(rng.choices([each for each in ODDITIES if each != "\ud800"] + ["7", "a"], k=rng.randrange(5)))
    if kind == 2:
        return rng.choice([None, True, False, 0, -7, 2**70, 0.5, -1e-7, 1e300])
    values = [make_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return values if kind == 3 else dict(zip("kl", values, strict=False))


def write_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{write_gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(write_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def write_natively(name, arguments):
    tags = {
        "qwen3_coder": "<parameter={}>\n{}\n</parameter>\n",
        "glm45": "\n<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>",
        "minimax-m2": '<parameter name="{}">{}</parameter>\n',
        "step3": '<steptml:parameter name="{}">{}</steptml:parameter>',
    }
    if name in tags:
        return "".join(tags[name].format(k, v if isinstance(v, str) else json.dumps(v)) for k, v in arguments.items())
    if name == "pythonic":
        return ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    return write_gemma(arguments) if name == "gemma4" else json.dumps(arguments, indent=1)


def check_any_arguments(rng, name):
    arguments = {key: make_value(rng) for key in "abc"[: rng.randrange(4)]}
    types = {key: {"type": "string"} for key, value in arguments.items() if isinstance(value, str)}
    shape = outline(name, name if name == "gpt-oss" else "qwen3", tools={"f": Tool("f", None, {"properties": types})})
    as_json = json.dumps(arguments, ensure_ascii=rng.random() < 0.5)  # which a grammar makes any model write
    text = shape.format.calls.write([("f", rng.choice([as_json, write_natively(name, arguments)]))])
    assert summary(feed_in_chunks(rng, ReplyParser(shape), text)) == ("", "", [("f", arguments)]), text


@pytest.mark.parametrize("name", FORMATS)
def test_any_arguments_come_out_as_their_json(name):
    for rng in rounds(60):
        check_any_arguments(rng, name)


@pytest.mark.parametrize("name", FORMATS)
def test_a_model_that_repeats_itself_costs_linear_time_and_no_growing_look_ahead(name):
    shape = outline(name, name if name == "gpt-oss" else "qwen3")

    def read(start, unit, length):
        parser = ReplyParser(shape)
        for chunk in (start, *[unit * -(-8 // len(unit))] * (length // max(len(unit), 8))):
            parser.feed(chunk)
        assert len(parser._scanner._text) < 2 * MAX_SPACE + 100, (start, unit)
        parser.feed("", is_last=True)

    for rng in rounds(3):
        sample = FORMATS[name]
        start = sample[: rng.randrange(len(sample))]
        for unit in " ", rng.choice(ODDITIES), start[-rng.randint(1, 60) :] or "a":
            short, long = (count_calls(lambda: read(start, unit, n)) for n in (600, 1800))  # noqa: B023
            assert long < 4 * short, (start, unit)


def test_a_call_costs_the_same_among_many_tools():
    many = TOOLS | {f"get_{number}": Tool(f"get_{number}") for number in range(1000)}
    parsers = [ReplyParser(outline("glm45", tools=tools)) for tools in (TOOLS, many)]
    few, lots = (count_calls(lambda: parser.feed(FORMATS["glm45"] * 20)) for parser in parsers)  # noqa: B023
    assert lots < 1.5 * few
