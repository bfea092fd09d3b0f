"""Models break their own notation in small ways. Every case is parsed whole and cut at every point."""

import json

import pytest
from replies import CALLS, SAMPLES, TOOLS, outline, parse, summary

from radixlm.text.parsers import ReplyStart, Tool, texts_of

BERN = [("get_sky", {"city": "Bern", "days": 7})]
CALL = '<tool_call>{"name": "get", "arguments": {}}</tool_call>'
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def read(name, text, **fields):
    return summary(parse(outline(name, **fields), text))


@pytest.mark.parametrize(("name", "text"), SAMPLES, ids=[name for name, _ in SAMPLES])
class TestEachFormat:
    def test_without_the_trigger(self, name, text):
        text = text.removeprefix(outline(name).format.calls.trigger)
        if name == "mistral [ARGS]":  # no tag closes its calls, so the reply must end there
            assert read(name, "Wait.\n" + text.partition("[TOOL")[0]) == ("", "Wait.", CALLS[:1])
        else:
            assert read(name, f"Wait.\n{text}") == ("", "Wait.", CALLS)

    @pytest.mark.parametrize("ending", ["", "\n</think>\n"])
    def test_before_the_reasoning_is_closed(self, name, text, ending):
        assert read(name, f"<think>Hm.\n{text}{ending}") == ("Hm.", "", CALLS)

    def test_when_the_reply_ends_before_the_closing_tags(self, name, text):
        assert read(name, text[: text.index("7") + 1])[2] == CALLS[:1] or name == "granite"  # whose name comes last


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "qwen3_coder",
            "<tool_call><function=get_sky><parameter=city>\nBern\n<parameter=days>\n7\n</function></tool_call>",
        ),
        (
            "qwen3_coder",
            "<tool_call><function=get_sky><parameter=city\nBern</parameter></parameter><parameter=days>7</tool_call>",
        ),
        ("qwen3_coder", '<tool_call>{"name": "get_sky", "arguments": {"city": "Bern", "days": 7}}</tool_call>'),
        ("glm45", "<tool_call>get_sky<arg_key>city<arg_value>Bern<arg_key>days</arg_key><arg_value>7</tool_call>"),
        ("minimax-m2", '<invoke name="get_sky"><parameter name="city">Bern<parameter name="days">7</invoke>'),
        ("qwen25", "<tool_call>{'name': 'get_sky', 'arguments': {'city': 'Bern', days: '7',}</tool_call>"),
        ("qwen25", '<tool_call>{"name": "get_sky", "arguments": {"city": "Bern" "days": 7.0}, "why": 1}}</tool_call>'),
        ("qwen25", '<tool_call>{"arguments": "{\\"city\\": \\"Bern\\", \\"days\\": \\"7\\"}", "name": "get_sky"}'),
        ("gemma4", '<|tool_call>get_sky{city:Bern,days:<|"|>7<|"|><tool_call|>'),
        ("pythonic", '[get_sky(city="""Bern""", days="7", )]'),
    ],
)
def test_a_plain_intent_is_delivered(name, text):
    assert read(name, text) == ("", "", BERN)


def test_a_line_that_only_names_a_tool_is_no_call():
    assert read("glm45", "get_sky\n<tool_call>get</tool_call>") == ("", "get_sky", [("get", {})])


def test_channels_are_forgiven_too():
    call = '<|channel|>commentary to=functions.get_sky<|message|>{"city": "Bern", "days": "7"'
    assert read("gpt-oss", f"<|channel|>analysis<|message|>Hm.{call}", reasoning="gpt-oss") == ("Hm.", "", BERN)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('"a\nb\tc"', "a\nb\tc"),
        (r'"\d+ C:\Users \u00fc\ud83d\ude00 \ud83d \'"', "\\d+ C:\\Users ü😀 \ufffd '"),
        ('"say "hi" now"', 'say "hi" now'),
        ("1.10", "1.10"),
        ('{"a": true}', '{"a": true}'),
    ],
)
def test_strings_in_json(written, meant):
    text = f'<tool_call>{{"name": "get_sky", "arguments": {{"city": {written}, "days": null}}}}</tool_call>'
    assert read("qwen25", text)[2] == [("get_sky", {"city": meant})]


@pytest.mark.parametrize(
    "value", ["a</parameter>b", "<parameter=other>\n", "<parameter=city>", "</function> x </tool_call> y"]
)
def test_a_value_may_quote_the_tags(value):
    text = f"<tool_call><function=get_sky><parameter=city>\n{value}\n</parameter></function></tool_call>"
    assert read("qwen3_coder", text) == ("", "", [("get_sky", {"city": value})])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen25", '<tool_call>{"name": "get", "arguments": [1]}</tool_call>'),
        ("qwen25", 'Send\n```json\n{"name": "get", "arguments": {}}\n```'),
        ("qwen25", '{"name": "get"}'),
        ("qwen3_coder", "Write `<function=get>` or <function=get>"),
        ("glm45", "get\nget_sky is a tool"),
        ("pythonic", "[get(a=1, 'Bern')]"),
        ("pythonic", "Say [get()] to it"),
    ],
)
def test_an_unclear_intent_stays_content(name, text):
    assert parse(outline(name), text) == [("content", text)]


def test_a_call_that_breaks_after_it_began_to_stream_keeps_the_rest_in_valid_json():
    text = '<tool_call>{"name": "get_sky", "arguments": {"city": "Bern", for a week}}</tool_call>Done'
    assert read("qwen25", text) == ("", "Done", [("get_sky", {"city": "Bern", "INVALID_JSON": "for a week}}"})])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Maybe {CALL} or not.</think>No", (f"Maybe {CALL} or not.", "No", [])),
        (f"So {CALL}</think>\n{CALL}", (f"So {CALL}", "", [("get", {})])),
        (f"Maybe {CALL} Yes. {CALL}", (f"Maybe {CALL} Yes.", "", [("get", {})])),
        (f"So {CALL} I will wait.", ("So", "I will wait.", [("get", {})])),
        ("So <tool_call></think>" + CALL.removeprefix("<tool_call>"), ("So <tool_call>", "", [("get", {})])),
    ],
)
def test_a_call_that_is_only_drafted_in_the_reasoning_is_not_made(text, expected):
    assert read("qwen25", text, start=ReplyStart.REASONING) == expected


def test_a_near_miss_does_not_escape_what_a_grammar_promises():
    bare, strict = CALL.removeprefix("<tool_call>"), TOOLS | {"get": Tool("get", strict=True)}
    assert read("qwen25", bare, tools=strict) == ("", bare, [])
    assert read("qwen25", f"<think>{CALL}", tools=strict) == (CALL, "", [])
    assert read("qwen25", bare + CALL, one_call=True)[2] == [("get", {})]


def tagged_union(word):
    branches = (
        {"properties": {"kind": {"const": kind}, "a": schema}} for kind, schema in (("n", INTEGER), ("s", STRING))
    )
    return {word: list(branches)}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"allOf": [{"properties": {"kind": STRING}}, {"properties": {"a": STRING}}]}, "7", "7"),
        ({"$ref": "#/definitions/a~1b", "definitions": {"a/b": {"properties": {"a": STRING}}}}, "7", "7"),
        (tagged_union("oneOf"), "7", "7"),
        ({"if": {"properties": {"kind": {"const": "s"}}}, "then": {"properties": {"a": STRING}}}, "7", "7"),
        ({"patternProperties": {"(a+)+$": STRING}}, "7", "7"),
        ({"properties": {"a": {"allOf": [{"type": ["string", "integer"]}, STRING]}}}, "7", "7"),
        ({"properties": {"a": {"enum": ["1", 2]}}}, "1", "1"),
        ({"properties": {"a": {"type": ["string", "array"]}}}, "[WIP]", "[WIP]"),
        ({"properties": {"a": {"type": ["string", "integer"]}}}, "007", "007"),
        ({"properties": {"a": {"type": "int"}}}, '"7"', 7),
        ({"properties": {"a": STRING | {"nullable": True}}}, "null", None),
        ({"properties": {"a": {"items": STRING}}}, "x.py", ["x.py"]),
        ({"properties": {"a": {"prefixItems": [STRING], "items": INTEGER}}}, '[1, "2"]', ["1", 2]),
        ({"properties": {"a": {"type": "array", "items": {"$ref": "#"}}, "b": INTEGER}}, "[{'b': '1'}", [{"b": 1}]),
        ({"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}] * 9}}}, "7", 7),
    ],
)
def test_types_come_from_the_schema_however_it_is_composed(schema, text, value):
    reply = f"<tool_call><function=f><parameter=kind>s</parameter><parameter=a>{text}</parameter></function>"
    (arguments,) = texts_of(parse(outline("qwen3_coder", tools={"f": Tool("f", None, schema)}), reply), "arguments")
    assert json.dumps(json.loads(arguments)["a"]) == json.dumps(value)


def test_minimax_m3_nests_elements_and_may_skip_its_reasoning():
    schema = {"properties": {"a": {"items": {"properties": {"n": INTEGER, "s": STRING, "l": {"type": "array"}}}}}}
    text = '<tool_call><invoke name="f"><a><item><n>1</n><s>2</s><l></l></item></a></invoke></tool_call>'
    text = "</mm:think>" + text.replace("<", "]<]minimax[>[<")
    reply = read("minimax-m3", text, reasoning="minimax-m3", tools={"f": Tool("f", None, schema)})
    assert reply == ("", "", [("f", {"a": [{"n": 1, "s": "2", "l": []}]})])
