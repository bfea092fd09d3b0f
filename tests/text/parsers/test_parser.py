import pytest
from replies import CALLS, JSON, SAMPLES, TOOLS, outline, parse, summary

from radixlm.text.parsers import ReplyParser, ReplyStart, Tool, choose_format, texts_of
from radixlm.text.parsers.formats import CALL_FORMATS


def test_every_format_has_a_sample():
    sampled = {outline(name).format.calls for name, _ in SAMPLES} | set(CALL_FORMATS["gpt-oss"])
    assert sampled == {each for formats in CALL_FORMATS.values() for each in formats}


@pytest.mark.parametrize(("name", "text"), SAMPLES, ids=[name for name, _ in SAMPLES])
class TestEachFormat:
    def test_reasoning_content_and_calls(self, name, text):
        pieces = parse(outline(name), f"\n<think>\nHm, a < b.\n</think>\n\nWait. \n{text}\n")
        assert summary(pieces) == ("Hm, a < b.", "Wait.", CALLS)

    def test_what_it_writes_it_reads(self, name, text):
        written = outline(name).format.calls.write([("get_sky", JSON), ("get", "{}")])
        assert summary(parse(outline(name), written)) == ("", "", CALLS)

    def test_a_call_of_another_tool_stays_content(self, name, text):
        assert parse(outline(name, tools={"ge": Tool("ge")}), text) == [("content", text)]

    def test_arguments_that_are_cut_short_are_never_other_valid_ones(self, name, text):
        for length in range(len(text)):
            pieces = ReplyParser(outline(name)).feed(text[:length], is_last=True)
            for arguments, whole in zip(texts_of(pieces, "arguments"), (JSON, "{}"), strict=False):
                assert arguments == whole or not arguments.endswith("}") or arguments.count('"') % 2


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
        ({"const": "7"}, "7", "7"),
        ({"type": "number"}, "1e999", "1e999"),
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
        ("qwen3", ReplyStart.UNDECIDED, "<think>hm</think>Yes", "hm", "Yes"),
        ("qwen3", ReplyStart.UNDECIDED, " Say <think>. ", "", " Say <think>. "),
        ("qwen3", ReplyStart.UNDECIDED, "<thi", "", "<thi"),
        ("qwen3", ReplyStart.REASONING, "a\n\nb </thi", "a\n\nb </thi", ""),
        ("qwen3", ReplyStart.AFTER_REASONING, "\nYes\n", "", "Yes\n"),
        ("qwen3", ReplyStart.ANSWER, " <think>", "", " <think>"),
        ("deepseek-r1", ReplyStart.REASONING, "<think>\nhm\n</think>\n\nYes", "hm", "Yes"),
        ("kimi", ReplyStart.UNDECIDED, "◁think▷hm◁/think▷Yes", "hm", "Yes"),
        ("mistral", ReplyStart.UNDECIDED, "[THINK]hm[/THINK]Yes", "hm", "Yes"),
        ("gemma4", ReplyStart.UNDECIDED, "<|channel>thought\nhm\n<channel|>Yes", "hm", "Yes"),
        ("granite", ReplyStart.UNDECIDED, "<think>hm</think><response>Yes</response>", "hm", "Yes"),
    ],
)
@pytest.mark.parametrize("tools", [{}, TOOLS], ids=["plain", "tools"])
def test_reasoning(name, start, text, reasoning, content, tools):
    assert summary(parse(outline("qwen25", name, start, tools), text)) == (reasoning, content, [])


@pytest.mark.parametrize(
    ("name", "prompt", "begun", "start"),
    [
        ("qwen3", "<think> user", None, ReplyStart.UNDECIDED),
        ("qwen3", "<think>\n", None, ReplyStart.REASONING),
        ("qwen3", "<think>\n\n</think>\n\n", None, ReplyStart.AFTER_REASONING),
        ("deepseek-r1", "assistant", None, ReplyStart.REASONING),
        ("deepseek-r1", "Well", "Well", ReplyStart.ANSWER),
        ("qwen3", "<think>Well", "<think>Well", ReplyStart.REASONING),
    ],
)
def test_the_prompt_says_where_the_reply_starts(name, prompt, begun, start):
    assert ReplyStart.after(prompt, choose_format("", None, name), begun) is start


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


def test_text_outside_the_channels_streams_and_is_kept():
    channels = outline("gpt-oss", "gpt-oss")
    assert ReplyParser(channels).feed("No header") == [("content", "No header")]
    assert summary(parse(channels, "Well, <|channel|>final<|message|>yes<|end|>!")) == ("", "Well, yes!", [])
    assert parse(channels, "<|channel|>commentary to=functions.analysis<|message|>{}") == [("content", "{}")]


@pytest.mark.parametrize(("tool", "mark", "value"), [("get", "true", "7"), ("get", "false", 7), ("get_sky", "true", 7)])
def test_dsml_says_what_is_a_string_unless_the_schema_does(tool, mark, value):
    spec = outline("deepseekv4")
    argument = f'<\uff5cDSML\uff5cparameter name="days" string="{mark}">7</\uff5cDSML\uff5cparameter>'
    assert summary(parse(spec, spec.format.calls.write([(tool, argument)]))) == ("", "", [(tool, {"days": value})])
