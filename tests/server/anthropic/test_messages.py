import re

import anthropic
import pytest
from anthropic.types import Message
from thinking import EOS, QUESTION, SCHEMA, Sky, call_text, scripted, steered

TOOL = {"name": "get_sky", "description": "The sky.", "input_schema": SCHEMA}
BASE = {"model": "m", "max_tokens": 600, "messages": QUESTION}
THINKING = {"type": "enabled", "budget_tokens": 1024}


def create(server, extra, **fields):
    """The whole message, once the stream has been seen to add up to the same."""
    options = {**BASE, "extra_body": extra, **fields}
    whole = Message.model_validate(server.anthropic.messages.create(**options).to_dict())
    with server.anthropic.messages.stream(**options) as stream:
        streamed = stream.get_final_message()

    def essence(message):
        blocks = [block.model_dump(include={"type", "text", "thinking", "name", "input"}) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert essence(streamed) == essence(whole)
    return whole


def test_text_and_the_reasons_to_stop(thinker):
    message = create(thinker, scripted("one END two"))
    assert ([block.text for block in message.content], message.stop_reason) == (["one END two"], "end_turn")
    message = create(thinker, scripted("one END two"), stop_sequences=["END"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one ", "stop_sequence", "END")
    message = create(thinker, steered(), max_tokens=2)
    assert (message.content[0].text, message.stop_reason) == ("aa", "max_tokens")


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "get_sky"}])
def test_thinking_and_a_forced_tool(thinker, choice):
    message = create(thinker, steered(EOS), thinking=THINKING, tools=[TOOL], tool_choice=choice)
    thought, use = message.content
    assert re.fullmatch("a+", thought.thinking) and Sky.model_validate(use.input)
    assert (use.name, message.stop_reason) == ("get_sky", "tool_use")


def test_an_output_format(thinker):
    message = thinker.anthropic.messages.parse(**BASE, output_format=Sky, thinking=THINKING, extra_body=steered())
    assert message.content[0].type == "thinking" and isinstance(message.parsed_output, Sky)


def test_a_conversation_counts_as_its_chat_completion_does(thinker):
    first = create(thinker, scripted("Wait." + call_text('{"n": 7}') * 2), tools=[TOOL])
    text, *uses = first.content
    assert (text.text, [use.input for use in uses]) == ("Wait.", [{"n": 7}] * 2)
    thought = {"type": "thinking", "thinking": "hm", "signature": ""}
    results = [
        {"type": "tool_result", "tool_use_id": uses[0].id, "content": [{"type": "text", "text": "Rain"}]},
        {"type": "tool_result", "tool_use_id": uses[1].id, "content": "down", "is_error": True},
    ]
    turns = [{"role": "assistant", "content": [thought, *first.content]}, {"role": "user", "content": results}]
    system = [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}]
    options = {"model": "m", "system": system, "tools": [TOOL], "messages": [*QUESTION, *turns, *QUESTION]}

    calls = [{"function": {"name": "get_sky", "arguments": {"n": 7}}}] * 2
    messages = [{"role": "system", "content": "Be brief"}, *QUESTION]
    messages += [{"role": "assistant", "reasoning_content": "hm", "content": "Wait.", "tool_calls": calls}]
    messages += [{"role": "tool", "content": "Rain"}, {"role": "tool", "content": "Error: down"}, *QUESTION]
    tool = {"type": "function", "function": {"name": "get_sky", "description": "The sky.", "parameters": SCHEMA}}
    chat = {"messages": messages, "tools": [tool], "reasoning_effort": "none"}
    expected = thinker.http.post("/tokenize", json=chat).json()["count"]
    assert thinker.anthropic.messages.count_tokens(**options).input_tokens == expected
    assert thinker.anthropic.messages.create(**options, max_tokens=1).usage.input_tokens == expected


def test_a_last_assistant_message_is_continued_and_any_length_is_counted(thinker):
    def count(*messages):
        return thinker.anthropic.messages.count_tokens(model="m", messages=messages).input_tokens

    assert count(*QUESTION, {"role": "assistant", "content": "So"}) == count(*QUESTION)  # in place of two markers
    assert count({"role": "user", "content": "x" * 40_000}) > 40_000


def test_fields_that_change_the_prompt(thinker):
    def count(*messages, **fields):
        return thinker.http.post("/v1/messages/count_tokens", json={"messages": messages, **fields}).json()[
            "input_tokens"
        ]

    def result(**fields):
        return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "down", **fields}]}

    assert count(result(status="failed")) == count(result(is_error=True)) > count(result(status="completed"))
    note, answer = {"role": "system", "content": "Now"}, {"role": "assistant", "content": "Yes"}
    passing = note | {"clear_at": "next_user_message"}
    assert count(*QUESTION, passing) == count(*QUESTION, note)
    assert count(*QUESTION, passing, answer, *QUESTION) == count(*QUESTION, answer, *QUESTION)
    described = TOOL | {"description": 'The sky.\nExample input: {"city": "Bern"}'}
    assert count(*QUESTION, tools=[TOOL | {"input_examples": [{"city": "Bern"}]}]) == count(
        *QUESTION, tools=[described]
    )


def test_the_tool_runner_is_told_to_send_its_whole_history(thinker):
    asked = []

    @anthropic.beta_tool
    def get_sky(city: str) -> str:
        """The sky."""
        asked.append(city)
        return "Rain"

    extra = scripted(call_text('{"city": "Bern"}'))
    first, second = thinker.anthropic.beta.messages.tool_runner(
        **BASE, tools=[get_sky], max_iterations=2, extra_body=extra
    )
    assert asked[0] == "Bern" and second.usage.input_tokens > first.usage.input_tokens


def test_an_aborted_stream_ends_in_an_error(thinker):
    stream = thinker.anthropic.messages.create(
        **BASE | {"max_tokens": 20_000}, stream=True, extra_body={"ignore_eos": True}
    )
    assert next(stream).type == "message_start"
    thinker.http.post("/abort_request", json={"abort_all": True})
    with pytest.raises(anthropic.APIStatusError, match="aborted"):
        list(stream)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("max_tokens", None),
        ("max_tokens", 40_000),
        ("messages", []),
        ("messages", [{"role": "user", "content": [{"type": "image"}]}]),
        ("tools", [{"type": "web_search_20250305", "name": "web_search"}]),
        ("tool_choice", {"type": "tool", "name": "other"}),
        ("stop_sequences", ["x" * 300]),
        ("output_config", {"format": {"type": "json_schema", "schema": {"type": "x"}}}),
        ("thread", {"type": "create"}),
        ("compaction", {}),
        ("resumption", {"type": "enabled"}),
        ("context_management", {"edits": [{"type": "clear_tool_uses_20250919"}]}),
        ("output_config", {"task_budget": {"type": "tokens", "total": 9}}),
        ("tools", [TOOL | {"allowed_callers": ["code_execution_20250825"]}]),
    ],
)
def test_a_refusal_has_anthropics_shape_and_names_the_field(thinker, field, value):
    response = thinker.http.post("/v1/messages", json={**BASE, field: value})
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert response.json()["error"]["message"].startswith(field)
