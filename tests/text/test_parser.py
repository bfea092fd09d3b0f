import random

import pytest
from replies import parse, summary

from radixlm.text.replies import Outline, ReplyParser, Start, Tool, choose_dialect, joined, texts_of
from radixlm.text.replies.formats import CALL_FORMATS

TYPES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = {"get": Tool("get"), "get_sky": Tool("get_sky", parameters={"properties": TYPES})}
CITY = 'Zü "<b>" \\ {1}'
CALLS = [("get_sky", {"city": CITY, "days": 7}), ("get", {})]
JSON = r'{"city": "Zü \"<b>\" \\ {1}", "days": 7}'

# The two calls as each family writes them. ¦ stands for a full-width bar.
SAMPLES = [
    (
        "qwen25",
        f'<tool_call>\n{{"name": "get_sky", "arguments": {JSON}}}\n</tool_call>\n'
        '<tool_call>{"arguments":"{}","name":"get"}</tool_call>',
    ),
    ("llama3", f'<|python_tag|>{{"name": "get_sky", "parameters": {JSON}}}; {{"type": "function", "name": "get"}}'),
    (
        "mistral",
        f'[TOOL_CALLS][{{"name": "get_sky", "arguments": {JSON}, "id": "a"}}, {{"name": "get", "arguments": {{}}}}]',
    ),
    ("mistral [ARGS]", f"[TOOL_CALLS]get_sky[ARGS]{JSON}[TOOL_CALLS]get[ARGS]{{}}"),
    ("granite", f'<|tool_call|>[{{"arguments": {JSON}, "name": "get_sky"}},{{"name": "get", "arguments": {{}}}}]'),
    (
        "deepseekv3",
        f"<¦tool▁calls▁begin¦><¦tool▁call▁begin¦>function<¦tool▁sep¦>get_sky\n```json\n{JSON}\n```<¦tool▁call▁end¦>\n"
        "<¦tool▁call▁begin¦>function<¦tool▁sep¦>get\n```json\n{}\n```<¦tool▁call▁end¦><¦tool▁calls▁end¦>",
    ),
    (
        "deepseekv31",
        f"<¦tool▁calls▁begin¦><¦tool▁call▁begin¦>get_sky<¦tool▁sep¦>{JSON}<¦tool▁call▁end¦>"
        "<¦tool▁call▁begin¦>get<¦tool▁sep¦>{}<¦tool▁call▁end¦><¦tool▁calls▁end¦>",
    ),
    (
        "kimi_k2",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.get_sky:0<|tool_call_argument_begin|>{JSON}"
        "<|tool_call_end|> <|tool_call_begin|> functions.get:12 <|tool_call_argument_begin|> {}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    (
        "qwen3_coder",
        f"<tool_call>\n<function=get_sky>\n<parameter=city>\n{CITY}\n</parameter>\n<parameter=days>\n7\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=get>\n</function>\n</tool_call>",
    ),
    (
        "glm45",
        f"<tool_call>get_sky\n<arg_key>city</arg_key>\n<arg_value>{CITY}</arg_value>\n<arg_key>days</arg_key>"
        "<arg_value>7</arg_value>\n</tool_call><tool_call>get</tool_call>",
    ),
    (
        "step3",
        '<¦tool_calls_begin¦><¦tool_call_begin¦>function<¦tool_sep¦><steptml:invoke name="get_sky">'
        f'<steptml:parameter name="city">{CITY}</steptml:parameter>\n'
        '<steptml:parameter name="days">7</steptml:parameter></steptml:invoke><¦tool_call_end¦>'
        '<¦tool_call_begin¦>function<¦tool_sep¦><steptml:invoke name="get"></steptml:invoke><¦tool_call_end¦>'
        "<¦tool_calls_end¦>",
    ),
    (
        "gemma4",
        f'<|tool_call>call:get_sky{{city:<|"|>{CITY}<|"|>,days:7}}<tool_call|><|tool_call>call:get{{}}<tool_call|>',
    ),
    ("pythonic", f"<|python_start|>[get_sky(city={CITY!r}, days=7), get()]<|python_end|>"),
]
SAMPLES = [(name, text.replace("¦", "\uff5c")) for name, text in SAMPLES]


def outline(calls="qwen25", reasoning="qwen3", start=Start.UNDECIDED, tools=TOOLS, **fields):
    name, _, template = calls.partition(" ")
    return Outline(choose_dialect(template, name, reasoning), start, tools, **fields)


def test_every_format_has_a_sample():
    sampled = {outline(name).dialect.calls for name, _ in SAMPLES} | set(CALL_FORMATS["gpt-oss"])
    assert sampled == {each for formats in CALL_FORMATS.values() for each in formats}


@pytest.mark.parametrize(("name", "text"), SAMPLES, ids=[name for name, _ in SAMPLES])
class TestEachFormat:
    def test_reasoning_content_and_calls(self, name, text):
        pieces = parse(outline(name), f"\n<think>\nHm, a < b.\n</think>\n\nWait. \n{text}\n")
        assert summary(pieces) == ("Hm, a < b.", "Wait.", CALLS)

    def test_what_it_writes_it_reads(self, name, text):
        written = outline(name).dialect.calls.write([("get_sky", JSON), ("get", "{}")])
        assert summary(parse(outline(name), written)) == ("", "", CALLS)

    def test_a_call_of_another_tool_stays_content(self, name, text):
        assert parse(outline(name, tools={"ge": Tool("ge")}), text) == [("content", text)]

    def test_arguments_that_are_cut_short_are_never_other_valid_ones(self, name, text):
        for length in range(len(text)):
            pieces = ReplyParser(outline(name)).feed(text[:length], is_last=True)
            for arguments, whole in zip(texts_of(pieces, "arguments"), (JSON, "{}"), strict=False):
                assert arguments == whole or not arguments.endswith("}") or arguments.count('"') % 2

    def test_damaged_text_streams_as_it_reads_whole(self, name, text):
        chance = random.Random(name)
        for _ in range(150):
            start, end, other = sorted(chance.choices(range(len(text)), k=3))
            damaged = chance.choice([text[:start] + text[end:], text[:other] + text[start:], text[:end] + text[start]])
            parser = ReplyParser(outline(name))
            pieces = [piece for char in damaged for piece in parser.feed(char)] + parser.feed("", is_last=True)
            assert joined(pieces) == ReplyParser(outline(name)).feed(damaged, is_last=True), damaged
            assert len(texts_of(joined(pieces), "call")) == len(texts_of(joined(pieces), "arguments"))


@pytest.mark.parametrize(("name", "text"), [sample for sample in SAMPLES if sample[0] not in ("granite", "pythonic")])
def test_a_string_streams_before_it_ends(name, text):
    pieces = ReplyParser(outline(name)).feed(text[: text.index("Zü") + 2])
    assert pieces == [("call", "get_sky"), ("arguments", '{"city": "Zü')]


@pytest.mark.parametrize(
    ("name", "call", "answer"),
    [("llama3", ' {"name": "get", "parameters": {}}', '{"name": "Ada", "age": 3}'), ("pythonic", "[get()]", "[1, 2]")],
)
def test_a_bare_call_and_an_answer_that_looks_like_one(name, call, answer):
    assert summary(parse(outline(name), call)) == ("", "", [("get", {})])
    assert parse(outline(name), answer) == [("content", answer)]
    assert parse(outline(name, schema={}), call) == [("content", call)]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " 7\n", " 7\n"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"$ref": "#/$defs/size"}, "1", "1"),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({}, "{'b': [1.5]}", {"b": [1.5]}),
    ],
)
def test_the_schema_gives_an_unquoted_value_its_type(schema, text, value):
    tools = {"f": Tool("f", parameters={"properties": {"a": schema}, "$defs": {"size": {"enum": ["1", "2"]}}})}
    reply = f"<tool_call><function=f><parameter=a>\n{text}\n</parameter></function></tool_call>"
    assert summary(parse(outline("qwen3_coder", tools=tools), reply))[2] == [("f", {"a": value})]


def test_gemma_nests():
    reply = '<|tool_call>call:get{a:[1,<|"|>x,}<|"|>,{b:true}],c:None}<tool_call|>'
    assert summary(parse(outline("gemma4"), reply))[2] == [("get", {"a": [1, "x,}", {"b": True}], "c": None})]


@pytest.mark.parametrize(
    ("name", "start", "text", "reasoning", "content"),
    [
        ("qwen3", Start.UNDECIDED, "<think>hm</think>Yes", "hm", "Yes"),
        ("qwen3", Start.UNDECIDED, " Say <think>. ", "", " Say <think>. "),
        ("qwen3", Start.UNDECIDED, "<thi", "", "<thi"),
        ("qwen3", Start.REASONING, "a\n\nb </thi", "a\n\nb </thi", ""),
        ("qwen3", Start.AFTER_REASONING, "\nYes\n", "", "Yes\n"),
        ("qwen3", Start.ANSWER, " <think>", "", " <think>"),
        ("deepseek-r1", Start.REASONING, "<think>\nhm\n</think>\n\nYes", "hm", "Yes"),
        ("kimi", Start.UNDECIDED, "◁think▷hm◁/think▷Yes", "hm", "Yes"),
        ("mistral", Start.UNDECIDED, "[THINK]hm[/THINK]Yes", "hm", "Yes"),
        ("gemma4", Start.UNDECIDED, "<|channel>thought\nhm\n<channel|>Yes", "hm", "Yes"),
        ("granite", Start.UNDECIDED, "<think>hm</think><response>Yes</response>", "hm", "Yes"),
    ],
)
@pytest.mark.parametrize("tools", [{}, TOOLS], ids=["plain", "tools"])
def test_reasoning(name, start, text, reasoning, content, tools):
    assert summary(parse(outline("qwen25", name, start, tools), text)) == (reasoning, content, [])


@pytest.mark.parametrize(
    ("name", "prompt", "begun", "start"),
    [
        ("qwen3", "<think> user", None, Start.UNDECIDED),
        ("qwen3", "<think>\n", None, Start.REASONING),
        ("qwen3", "<think>\n\n</think>\n\n", None, Start.AFTER_REASONING),
        ("deepseek-r1", "assistant", None, Start.REASONING),
        ("deepseek-r1", "Well", "Well", Start.ANSWER),
        ("qwen3", "<think>Well", "<think>Well", Start.REASONING),
    ],
)
def test_the_prompt_says_where_the_reply_starts(name, prompt, begun, start):
    assert Start.after(prompt, choose_dialect("", None, name), begun) is start


@pytest.mark.parametrize(
    "header", ["<|channel|>commentary to=functions.get_sky <|constrain|>json", " to=functions.get_sky<|channel|>json"]
)
def test_channels(header):
    channels = outline("gpt-oss", "gpt-oss")
    thought = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
    assert summary(parse(channels, f"{thought}{header}<|message|>{JSON}<|call|>")) == ("hm", "", CALLS[:1])
    assert summary(parse(channels, f"{thought}<|channel|>final<|message|>Yes")) == ("hm", "Yes", [])
    assert summary(parse(channels, f"{thought}<|channel|>fin")) == ("hm", "", [])
    assert parse(channels, "No header") == [("content", "No header")]


def test_special_tokens_are_hidden_unless_they_are_markers():
    text, hidden = "<think>h<pad>m</think>Y<pad>es<pa", ("<pad>", "<think>", "</think>")
    assert summary(parse(outline(), text, hidden)) == ("hm", "Yes<pa", [])
    assert parse(outline(), text, hidden, separate_reasoning=False) == [("content", "<think>hm</think>Yes<pa")]


def test_text_around_a_call_is_kept():
    pieces = parse(outline(), 'Use <tool_call> so: <tool_call>{"name": "get"}</tool_call>\nDone')
    assert summary(pieces) == ("", "Use <tool_call> so: Done", [("get", {})])


def test_a_json_answer_may_quote_a_call():
    answer = '["<tool_call>get</tool_call>"]'
    assert parse(outline("glm45", schema={}), answer) == [("content", answer)]
