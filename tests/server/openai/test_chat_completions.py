"""Reasoning, tools and structured output on the completion routes, through the `openai` client."""

import json
import re

import openai
import pytest
from thinking import BRACE, CALL, EOS, QUESTION, SCHEMA, Sky, call_text, scripted, steered

TOOL = {"type": "function", "function": {"name": "get_sky", "parameters": SCHEMA}}
OTHER = {"type": "function", "function": {"name": "get_time"}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "sky", "schema": SCHEMA}}


def chat(server, extra, messages=QUESTION, **fields):
    """The whole reply's choice, once the stream has been seen to add up to the same."""
    options = {"model": "m", "messages": messages, "max_tokens": 600, "seed": 1, "extra_body": extra, **fields}
    (whole,) = server.openai.chat.completions.create(**options).choices
    *chunks, last = (chunk.choices[0] for chunk in server.openai.chat.completions.create(**options, stream=True))
    assert last.finish_reason == whole.finish_reason
    for field in "content", "reasoning_content":
        assert "".join(getattr(chunk.delta, field, None) or "" for chunk in chunks) == (
            getattr(whole.message, field) or ""
        )
    parts = [part for chunk in chunks for part in chunk.delta.tool_calls or ()]
    calls = whole.message.tool_calls or []
    assert [(part.index, part.function.name) for part in parts if part.id] == [
        (i, call.function.name) for i, call in enumerate(calls)
    ]
    for index, call in enumerate(calls):
        assert "".join(part.function.arguments for part in parts if part.index == index) == call.function.arguments
    return whole


def test_calls_that_the_model_chooses_to_make(thinker):
    text = "Wait.\n" + call_text('{"n": 7}') + "\n" + call_text("{}")
    choice = chat(thinker, scripted(text), tools=[TOOL])
    assert (choice.message.content, choice.finish_reason) == ("Wait.", "tool_calls")
    assert [call.function.arguments for call in choice.message.tool_calls] == ['{"n": 7}', "{}"]
    assert len({re.fullmatch("call_[0-9a-f]{24}", call.id)[0] for call in choice.message.tool_calls}) == 2
    unparsed = chat(thinker, scripted(text) | {"skip_special_tokens": False}, tools=[TOOL], tool_choice="none")
    assert unparsed.message.content == text


def test_a_call_that_is_cut_short_finishes_for_length(thinker):
    choice = chat(thinker, scripted(call_text('{"n": "' + "x" * 99 + '"}')), tools=[TOOL], max_tokens=70)
    assert choice.finish_reason == "length"
    assert re.fullmatch('{"n": "x+', choice.message.tool_calls[0].function.arguments)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "get_sky"}}])
@pytest.mark.parametrize("name", ["server", "thinker"])
def test_a_call_is_forced_whether_or_not_the_template_knows_tools(request, name, choice):
    tools, extra = [TOOL] if choice == "required" else [OTHER, TOOL], steered(EOS) if name == "thinker" else {}
    reply = chat(request.getfixturevalue(name), extra, tools=tools, tool_choice=choice, parallel_tool_calls=False)
    (call,) = reply.message.tool_calls
    assert (call.function.name, reply.message.content, reply.finish_reason) == ("get_sky", None, "tool_calls")
    assert Sky.model_validate_json(call.function.arguments)
    assert bool(reply.message.reasoning_content) == (name == "thinker")


def test_tools_and_a_schema_together(thinker):
    calling = chat(
        thinker,
        steered(CALL),
        tools=[TOOL | {"function": TOOL["function"] | {"strict": True}}],
        response_format=FORMAT,
        parallel_tool_calls=False,
    )
    answering = chat(thinker, steered(BRACE), tools=[TOOL], response_format=FORMAT)
    assert Sky.model_validate_json(calling.message.tool_calls[0].function.arguments)
    assert Sky.model_validate_json(answering.message.content) and not answering.message.tool_calls


def test_a_schema_lets_the_model_think_first(thinker):
    reply = thinker.openai.chat.completions.parse(
        model="m", messages=QUESTION, response_format=Sky, extra_body=steered()
    )
    assert re.fullmatch("a+", reply.choices[0].message.reasoning_content)
    assert isinstance(reply.choices[0].message.parsed, Sky)


@pytest.mark.parametrize("switch", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}])
def test_thinking_can_be_switched_off(thinker, switch):
    message = chat(thinker, steered() | switch, response_format=FORMAT).message
    assert message.reasoning_content is None and Sky.model_validate_json(message.content)


def test_reasoning_can_stay_in_the_content_or_come_at_once(thinker):
    message = chat(thinker, steered() | {"separate_reasoning": False}, response_format=FORMAT).message
    assert message.reasoning_content is None and re.match(r"a+</think>\s*{", message.content)
    body = {**steered(), "messages": QUESTION, "max_tokens": 20, "stream_reasoning": False, "logprobs": True}
    with thinker.stream("/v1/chat/completions", **body) as events:
        choices = [event["choices"][0] for event in events]
    assert [len(c["delta"]["reasoning_content"]) > 1 for c in choices if "reasoning_content" in c["delta"]] == [True]
    assert sum(len(choice["logprobs"]["content"]) for choice in choices if choice["logprobs"]) == 20


def test_special_tokens_are_still_skipped(thinker):
    extra = {"logit_bias": {CALL: 100}, "chat_template_kwargs": {"enable_thinking": True}}
    assert chat(thinker, extra, max_tokens=2).message.reasoning_content is None
    shown = chat(thinker, extra | {"skip_special_tokens": False}, max_tokens=2)
    assert shown.message.reasoning_content == "<tool_call>" * 2


def test_a_continued_message_is_not_taken_for_reasoning(thinker):
    begun = [*QUESTION, {"role": "assistant", "content": "Well,"}]
    assert chat(thinker, steered() | {"continue_final_message": True}, begun, max_tokens=2).message.content == "aa"


TAG = {
    "type": "structural_tag",
    "structures": [{"begin": "<f>", "schema": {"const": 1}, "end": "</f>"}],
    "triggers": ["<f"],
}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": FORMAT}, r'{\s*"city".*}'),
        ({"json_schema": json.dumps({"enum": [12]})}, "12"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {92: 100}}, "{}"),
        ({"regex": "[ab]{3}"}, "[ab]{3}"),
        ({"ebnf": 'root ::= "x" | "y"'}, "[xy]"),
        (
            {
                "response_format": TAG | {"at_least_one": True},
                "logit_bias": {27: 60, 69: 59, EOS: 90},
                "frequency_penalty": 2,
            },
            ".*<f>1</f>",
        ),
    ],
)
def test_each_constraint_on_both_routes(server, fields, pattern):
    (choice,) = server.openai.completions.create(
        model="m", prompt="Hi", max_tokens=600, seed=1, extra_body=fields
    ).choices
    message = chat(server, fields).message
    assert choice.finish_reason == "stop"
    assert re.fullmatch(pattern, choice.text, re.DOTALL) and re.fullmatch(pattern, message.content, re.DOTALL)


def test_a_schema_that_cannot_be_compiled_is_blamed_on_its_field(thinker):
    broken = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "string", "pattern": "("}}}
    with pytest.raises(openai.BadRequestError) as failure:
        chat(thinker, {}, response_format=broken)
    assert failure.value.param == "response_format"


def test_the_parse_routes(thinker):
    def post(route, **body):
        return thinker.http.post(route, json=body).json()

    call = {"tool_index": 1, "name": "get_sky", "parameters": '{"n": 7}'}
    found = {"normal_text": "Wait.", "calls": [call]}
    assert post("/parse_function_call", text="Wait.\n" + call_text('{"n": 7}'), tools=[OTHER, TOOL]) == found
    named = {"text": "Wait.<|python_start|>[get_sky(n=7)]", "tool_call_parser": "pythonic"}
    assert post("/parse_function_call", **named, tools=[OTHER, TOOL]) == found
    separated = {"reasoning_text": "hm", "text": "Yes"}
    assert post("/separate_reasoning", text="hm</think>Yes") == separated
    assert post("/separate_reasoning", text="◁think▷hm◁/think▷Yes", reasoning_parser="kimi") == separated
    assert post("/separate_reasoning", text="", reasoning_parser="other")["param"] == "reasoning_parser"
