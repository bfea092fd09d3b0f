import json
import re

import anthropic
import pytest
from anthropic.types import Message
from thinking import EOS, QUESTION, SCHEMA, Sky, call_text, scripted, steered

from radixlm.engine.frontend.validation import parse
from radixlm.server.anthropic.body import CountTokensBody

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


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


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
    assert prompt_tokens(thinker.anthropic.messages.create(**options, max_tokens=1)) == expected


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


def as_text(content, role="user", **fields):
    """The roles and texts that a message becomes."""
    body = parse({"messages": [{"role": role, "content": content}], **fields}, CountTokensBody)
    return [(message.role, message.text) for message in body.conversation().messages]


def test_documents_search_results_and_hosted_calls_become_text(thinker):
    text, note = (
        {"type": "text", "text": "Rain"},
        "[A PDF or an uploaded file was left out here, because you cannot read it.]",
    )
    attached = [
        {"type": "document", "title": "Sky", "source": {"type": "text", "media_type": "text/plain", "data": "Fog"}},
        {"type": "document", "source": {"type": "content", "content": [text]}},
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBE"}},
        {"type": "search_result", "source": "wiki", "title": "Bern", "content": [text]},
    ]
    expected = f"title: Sky\n\nFog\n\nRain\n\n{note}\n\nsource: wiki\ntitle: Bern\n\nRain"
    assert as_text(attached) == [("user", expected)]
    assert as_text([{"type": "tool_result", "tool_use_id": "1", "content": attached}]) == [("tool", expected)]
    hit = {"type": "web_search_result", "title": "Sky", "url": "u", "encrypted_content": "x"}
    ran = {"type": "code_execution_result", "stdout": "7", "stderr": "", "return_code": 0, "content": []}
    hosted = [
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "sky"}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": [hit]},
        {"type": "server_tool_use", "id": "2", "name": "code_execution", "input": {}},
        {"type": "code_execution_tool_result", "tool_use_id": "2", "content": ran},
        text,
    ]
    results = [("tool", "title: Sky\nurl: u"), ("tool", "stdout: 7\nreturn_code: 0"), ("assistant", "Rain")]
    assert [each for each in as_text(hosted, "assistant") if each[1]] == results
    messages = [{"role": "user", "content": attached}, {"role": "assistant", "content": hosted}, *QUESTION]
    assert create(thinker, scripted("Yes"), messages=messages).content[0].text == "Yes"


def test_a_deferred_tool_is_defined_where_it_is_loaded(thinker):
    tools = [TOOL | {"name": "search"}, TOOL | {"defer_loading": True}]
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "get_sky"}]}
    ((_, first), (_, again)) = as_text([found, found], tools=tools)
    assert json.dumps(SCHEMA, ensure_ascii=False) in first and "get_sky" in again and "city" not in again
    before = create(thinker, scripted("Yes"), tools=tools[:1])
    messages = [*QUESTION, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": [found]}]
    after = thinker.anthropic.messages.create(
        **BASE | {"messages": messages}, tools=tools, extra_body=scripted(call_text("{}"))
    )
    assert after.content[0].name == "get_sky"
    assert after.usage.cache_read_input_tokens >= prompt_tokens(before) - 2


def test_a_system_message_changes_the_tools_and_the_effort():
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    messages = [*QUESTION, change("tool_addition", definition=TOOL), change("tool_removal", name="old")]
    messages += [{"role": "system", "output_config": {"effort": "low"}}]
    fields = {"messages": messages, "tools": [TOOL | {"name": "old"}], "output_config": {"effort": "high"}}
    conversation = parse(fields, CountTokensBody).conversation()
    assert [tool["function"]["name"] for tool in conversation.tools] == ["get_sky"]
    assert "city" in conversation.messages[-1].text and conversation.reasoning_effort == "low"


def test_hosted_tools_are_not_offered_and_typed_ones_get_their_schemas(thinker):
    def count(*tools):
        return thinker.anthropic.messages.count_tokens(model="m", messages=QUESTION, tools=tools).input_tokens

    search = {"type": "web_search_20250305", "name": "web_search"}
    assert count(search, TOOL | {"allowed_callers": ["code_execution_20250825"]}) == count()
    assert count({"type": "tool_search_tool_regex_20251119", "name": "s"}, TOOL | {"defer_loading": True}) == count(
        TOOL
    )
    with pytest.raises(anthropic.BadRequestError, match="tool_choice: this server cannot run"):
        create(thinker, {}, tools=[search], tool_choice={"type": "tool", "name": "web_search"})
    typed = {
        "bash_20250124": "bash",
        "text_editor_20250728": "edit",
        "memory_20250818": "memory",
        "computer_20251124": "pc",
    }
    tools = [{"type": kind, "name": name} for kind, name in typed.items()]
    (use,) = create(thinker, scripted(call_text('{"command": "ls"}').replace("get_sky", "bash")), tools=tools).content
    assert (use.name, use.input) == ("bash", {"command": "ls"})
    assert all(count(tool) > count() + 200 for tool in tools)


def test_the_billing_header_is_dropped():
    header, rule = "x-anthropic-billing-header: cc_version=2.1; cch=7;", {"type": "text", "text": "Be brief"}
    for system in [{"type": "text", "text": header}, rule], f"{header}\nBe brief":
        assert as_text("Hi", system=system) == [("system", "Be brief"), ("user", "Hi")]
    assert as_text(header, system=header) == [("user", header)]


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
    assert asked[0] == "Bern" and prompt_tokens(second) > prompt_tokens(first)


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
        ("messages", []),
        ("messages", [{"role": "user", "content": [{"type": "image"}]}]),
        ("tools", [{"type": "browser_toolset_20260801"}]),
        ("messages", [{"role": "user", "content": [{"type": "txet"}]}]),
        ("tool_choice", {"type": "tool", "name": "other"}),
        ("stop_sequences", ["x" * 300]),
        ("output_config", {"format": {"type": "json_schema", "schema": {"type": "x"}}}),
        ("thread", {"type": "create"}),
        ("compaction", {}),
        ("resumption", {"type": "enabled"}),
        ("context_management", {"edits": [{"type": "clear_tool_uses_20250919"}]}),
        ("output_config", {"task_budget": {"type": "tokens", "total": 9}}),
        ("tools", [TOOL, TOOL]),
    ],
)
def test_a_refusal_has_anthropics_shape_and_names_the_field(thinker, field, value):
    response = thinker.http.post("/v1/messages", json={**BASE, field: value})
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert response.json()["error"]["message"].startswith(field)
