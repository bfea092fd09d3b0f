import json
import re

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from serving import wait_for
from thinking import CALL, EOS, QUESTION, SCHEMA, Sky, call_text, scripted, steered

from radixlm.server.openai.responses.items import InputItem
from radixlm.server.openai.responses.store import ResponseStore

TOOL = {"type": "function", "name": "get_sky", "parameters": SCHEMA, "strict": False}
QUOTE, BRACKET, CLOSE = 1, 60, 92  # the tokens that end a string, an array and an object
ENDLESS = {"model": "m", "input": "Hi", "extra_body": {"ignore_eos": True}}


def custom(definition, syntax="lark"):
    return {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": syntax, "definition": definition},
    }


def count_input(server, *items, **fields):
    return server.openai.responses.input_tokens.count(input=list(items), **fields).input_tokens


def called(server, name, arguments, **fields):
    """The output item of a scripted call, once its stream has been seen to be well formed and to add up to it."""
    options = {"model": "m", "input": "Hi", "extra_body": scripted(call_text(arguments).replace("get_sky", name))}
    events = [event.to_dict() for event in server.openai.responses.create(**options, **fields, stream=True)]
    (item,) = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)[-1].response.output
    assert [event["item"]["id"] for event in events if "item" in event] == [item.id] * 2
    return item


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


def test_a_stream_is_well_formed_and_adds_up_to_the_whole_reply(thinker):
    options = {"model": "m", "input": "Hi", "tools": [TOOL], "tool_choice": "required", "extra_body": steered(EOS)}
    whole = Response.model_validate(thinker.openai.responses.create(**options).to_dict())
    events = list(thinker.openai.responses.create(**options, stream=True))
    TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in events])
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert without_ids(events[-1].response) == without_ids(whole)
    reasoning, call = whole.output
    for kind, text in ("reasoning_text", reasoning.content[0].text), ("function_call_arguments", call.arguments):
        assert "".join(event.delta for event in events if event.type == f"response.{kind}.delta") == text
    assert whole.status == "completed" and Sky.model_validate_json(call.arguments)
    assert whole.usage.output_tokens_details.reasoning_tokens == len(reasoning.content[0].text)


def test_the_clients_stream_helper_with_a_format(thinker):
    with thinker.openai.responses.stream(model="m", input="Hi", text_format=Sky, extra_body=steered()) as stream:
        final = stream.get_final_response()
    assert [item.type for item in final.output] == ["reasoning", "message"]
    assert isinstance(final.output_parsed, Sky)


def test_a_stored_conversation_is_the_replayed_one_and_the_chat_one(thinker):
    def create(**fields):
        return thinker.openai.responses.create(model="m", tools=[TOOL], **fields)

    first = create(input="Hi", instructions="Not kept", extra_body=scripted("Wait." + call_text("{}") * 2))
    message, *calls = first.output
    assert (message.content[0].text, [call.name for call in calls]) == ("Wait.", ["get_sky"] * 2)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain"} for call in calls]
    fixed = {"instructions": "Be brief", "temperature": 0, "max_output_tokens": 8}
    stored = create(input=results, previous_response_id=first.id, **fixed)
    replayed = create(input=[*QUESTION, *first.output, *results], **fixed)
    assert (stored.status, stored.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert without_ids(stored) == without_ids(replayed)

    asked = [{"id": "1", "function": {"name": "get_sky", "arguments": "{}"}}] * 2
    messages = [{"role": "system", "content": "Be brief"}, *QUESTION]
    messages += [
        {"role": "assistant", "content": "Wait.", "tool_calls": asked},
        *[{"role": "tool", "content": "Rain"}] * 2,
    ]
    tools = [{"type": "function", "function": {key: value for key, value in TOOL.items() if key != "type"}}]
    counted = thinker.http.post("/tokenize", json={"messages": messages, "tools": tools}).json()["count"]
    assert stored.usage.input_tokens == replayed.usage.input_tokens == counted


def test_earlier_reasoning_can_be_left_out(thinker):
    def count(*items, **fields):
        return thinker.openai.responses.input_tokens.count(input=[*QUESTION, *items], **fields).input_tokens

    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}
    answer, current = {"role": "assistant", "content": "Yes"}, {"reasoning": {"context": "current_turn"}}
    assert count(thought, answer, *QUESTION, **current) == count(answer, *QUESTION) < count(thought, answer, *QUESTION)
    assert count(thought, answer, **current) == count(thought, answer)
    assert count() == thinker.openai.responses.create(**ENDLESS, max_output_tokens=1).usage.input_tokens


def test_only_the_allowed_tools_are_shown_and_called(thinker):
    def create(tools, choice):
        return thinker.openai.responses.create(input="Hi", tools=tools, tool_choice=choice, extra_body=steered(EOS))

    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "get_sky"}]}
    narrowed, alone = create([TOOL | {"name": "a"}, TOOL], allowed), create([TOOL], "required")
    assert (without_ids(narrowed), narrowed.usage.total_tokens) == (without_ids(alone), alone.usage.total_tokens)
    assert (narrowed.output[-1].name, narrowed.tool_choice.to_dict()) == ("get_sky", allowed)


@pytest.mark.parametrize(
    ("tool", "pattern"),
    [
        (
            custom('start: "Begin" LF line~2 "End"\nline: "+" /["a\\\\]{2,4}/ LF\n%import common.LF'),
            r'Begin\n(\+["a\\]{2,4}\n){2}End',
        ),
        (custom(r'^\d{3}\t"/"$', "regex"), r'[0-9]{3}\t"/"'),
    ],
)
def test_a_custom_tools_input_follows_its_grammar(thinker, tool, pattern):
    options = {"model": "m", "input": "Hi", "tools": [TOOL, tool], "tool_choice": {"type": "custom", "name": "patch"}}
    with thinker.openai.responses.stream(**options, extra_body=steered(EOS)) as stream:
        deltas = [event.delta for event in stream if event.type == "response.custom_tool_call_input.delta"]
        call = stream.get_final_response().output[-1]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", "".join(deltas))
    assert re.fullmatch(pattern, call.input)


def test_a_grammar_also_holds_when_the_model_chooses_the_tool(thinker):
    options = {"input": "Hi", "tools": [custom("yes|no", "regex")], "reasoning": {"effort": "none"}}
    extra = {"logit_bias": {CALL: 100}, "temperature": 0}
    call = thinker.openai.responses.create(**options, max_output_tokens=90, extra_body=extra).output[0]
    assert call.input in ("yes", "no")


def test_namespaces_and_added_tools_are_called_and_replayed(thinker):
    space = {"type": "namespace", "name": "sky", "description": "", "tools": [TOOL, {"type": "custom", "name": "say"}]}
    call = called(thinker, "sky.get_sky", "{}", tools=[TOOL, space, {"type": "web_search"}])
    assert (call.type, call.namespace, call.name) == ("function_call", "sky", "get_sky")
    said = called(thinker, "sky.say", r'{"input": "a\n\"b\""}', tools=[space])
    assert (said.type, said.namespace, said.name, said.input) == ("custom_tool_call", "sky", "say", 'a\n"b"')

    added = {"type": "additional_tools", "role": "developer", "tools": [space]}
    output = {"type": "custom_tool_call_output", "call_id": said.call_id, "output": "Done"}
    as_function = {"type": "function_call", "name": "sky.say", "arguments": json.dumps({"input": said.input})}
    expected = count_input(thinker, *QUESTION, as_function, output | {"type": "function_call_output"}, tools=[space])
    assert count_input(thinker, added, *QUESTION, said.to_dict(), output) == expected
    first = thinker.openai.responses.create(input=[added, *QUESTION], max_output_tokens=1)
    assert called(thinker, "sky.get_sky", "{}", previous_response_id=first.id).namespace == "sky"


def test_tools_that_the_client_finds_are_defined_where_they_are_found(thinker):
    search = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
    call = called(thinker, "tool_search", '{"city": "Bern"}', tools=[search])
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"city": "Bern"})
    items = [*QUESTION, call, {"type": "tool_search_output", "call_id": call.call_id, "tools": [TOOL]}]
    first = thinker.openai.responses.create(input=QUESTION, tools=[search], max_output_tokens=1)
    second = thinker.openai.responses.create(input=items, tools=[search], extra_body=scripted(call_text("{}")))
    assert second.output[0].name == "get_sky"
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 1


@pytest.mark.parametrize("kind", ["shell", "apply_patch", "local_shell"])
def test_the_built_in_tools_that_a_client_runs(thinker, kind):
    body = {"input": "Hi", "tools": [{"type": kind}], "tool_choice": "required", **steered(EOS, QUOTE, BRACKET, CLOSE)}
    call = Response.model_validate(thinker.http.post("/v1/responses", json=body).json()).output[-1]
    assert (call.type, call.status) == (f"{kind}_call", "completed")


def test_hosted_tools_are_not_offered_and_every_item_of_a_history_is_read(thinker):
    hosted = [{"type": kind} for kind in ("web_search", "file_search", "mcp", "code_interpreter", "tool_search")]
    assert count_input(thinker, *QUESTION, tools=hosted) == (least := count_input(thinker, *QUESTION))
    ended = {"stdout": "a", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
    for item in [
        {"type": "web_search_call", "id": "1", "status": "completed", "action": {"type": "search", "query": "sky"}},
        {"type": "image_generation_call", "id": "1", "result": None, "status": "completed", "action": "auto"},
        {"type": "mcp_call", "id": "1", "name": "f", "arguments": "{}", "server_label": "s", "output": "Rain"},
        {"type": "shell_call_output", "call_id": "1", "output": [ended]},
        {"type": "apply_patch_call_output", "call_id": "1", "status": "failed"},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "image_url": "data:,"}]},
        {"role": "user", "content": [{"type": "input_file", "file_id": "1"}, {"type": "input_image", "file_id": "2"}]},
        {"type": "computer_call_output", "call_id": "1", "output": {"type": "computer_screenshot", "file_id": "1"}},
        {"type": "compaction", "encrypted_content": "x"},
        {"type": "agent_message", "author": "a", "content": [{"type": "input_text", "text": "Done"}]},
    ]:
        assert count_input(thinker, *QUESTION, item) > least
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    assert (
        count_input(thinker, update, *QUESTION) == count_input(thinker, *QUESTION, reasoning={"effort": "none"}) > least
    )


def test_a_reference_stands_for_a_stored_item(thinker):
    first = thinker.openai.responses.create(input="Hi", tools=[TOOL], extra_body=scripted("So." + call_text("{}")))
    text, call = ({"id": item.id} for item in first.output)
    referred = count_input(thinker, *QUESTION, text | {"type": "item_reference"}, call)
    assert referred == count_input(thinker, *QUESTION, *first.output) > count_input(thinker, *QUESTION, text)
    with pytest.raises(openai.BadRequestError, match="twice"):
        count_input(thinker, text, text)


def test_truncation_drops_the_oldest_turns_and_steps(thinker):
    def turn(text):
        return [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes"}]

    def step(text):
        return [{"type": "function_call", "name": "f"}, {"type": "function_call_output", "output": text}]

    rule, auto = {"role": "developer", "content": "Be brief"}, {"truncation": "auto"}
    for before, old, kept in (
        ([], turn("a" * 20_000), [*turn("b" * 15_000), *QUESTION]),
        (QUESTION, step("a" * 20_000), step("b" * 15_000)),
    ):
        expected = count_input(thinker, rule, *before, *kept)
        assert count_input(thinker, rule, *before, *old, *kept, **auto) == expected
        assert count_input(thinker, rule, *before, *kept, **auto) == expected
    reply = thinker.openai.responses.create(input=[*turn("a" * 40_000), *QUESTION], max_output_tokens=1, **auto)
    assert (reply.truncation, reply.usage.input_tokens) == ("auto", count_input(thinker, *QUESTION))
    with pytest.raises(openai.BadRequestError) as refusal:
        thinker.openai.responses.create(input="a" * 40_000, **auto)
    assert refusal.value.code == "context_length_exceeded"


def test_verbosity_is_asked_for_in_the_prompt(thinker):
    low, medium, high = (
        count_input(thinker, *QUESTION, text={"verbosity": each}) for each in ("low", "medium", "high")
    )
    assert count_input(thinker, *QUESTION) == medium < low < high
    assert thinker.http.post("/tokenize", json={"messages": QUESTION, "verbosity": "low"}).json()["count"] == low


def test_storing_getting_and_deleting(thinker):
    responses = thinker.openai.responses
    kept, passing = (responses.create(**ENDLESS, max_output_tokens=2, store=store) for store in (True, False))
    assert responses.retrieve(kept.id) == kept
    responses.delete(kept.id)
    for gone in kept, passing:
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            responses.create(**ENDLESS, previous_response_id=gone.id)


def test_the_store_drops_what_was_used_longest_ago():
    store = ResponseStore(max_bytes=3000)
    for name in "ab":
        store.put({"id": name}, [InputItem(content=name * 1000)])
    assert store.history("a") == [InputItem(content="a" * 1000)]
    store.put({"id": "c"}, [InputItem(content="c" * 1000)])
    store.put({"id": "huge"}, [InputItem(content="h" * 3000)])
    assert [name for name in ("a", "b", "c", "huge") if store.response(name)] == ["a", "c"]


def test_background_responses_finish_fail_or_are_cancelled(thinker):
    responses = thinker.openai.responses

    def ended(response):
        wait_for(lambda: responses.retrieve(response.id).status != "in_progress")
        return responses.retrieve(response.id)

    assert (
        ended(responses.create(model="m", input="Hi", background=True, extra_body=scripted("Yes"))).output_text == "Yes"
    )
    failed = ended(responses.create(model="m", input="Hi", background=True, extra_body={"regex": "("}))
    assert (failed.status, failed.error.message[:6]) == ("failed", "regex:")
    endless = responses.create(**ENDLESS, background=True)
    assert (endless.status, responses.retrieve(endless.id).status) == ("queued", "in_progress")
    assert responses.cancel(endless.id).status == responses.retrieve(endless.id).status == "cancelled"
    assert thinker.num_requests() == 0


def test_an_aborted_stream_does_not_pass_for_a_complete_one(thinker):
    stream = thinker.openai.responses.create(**ENDLESS, stream=True)
    assert next(stream).type == "response.created"
    thinker.http.post("/abort_request", json={"abort_all": True})
    *_, last = stream
    assert (last.type, last.response.status) == ("response.incomplete", "cancelled")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("input", []),
        ("input", [{"type": "item_reference", "id": "1"}]),
        ("input", [{"role": "user", "content": [{"type": "input_image"}]}]),
        ("tools", [{"type": "computer"}]),
        ("tool_choice", {"type": "web_search"}),
        ("input", [{"type": "mesage", "role": "user", "content": "Hi"}]),
        ("tools", [{"type": "function"}]),
        ("tool_choice", "required"),
        ("text", {"format": {"type": "json_schema", "schema": {"type": "x"}}}),
        ("text", {"format": {"type": "grammar"}}),
        ("truncation", "middle"),
        ("conversation", "conv_1"),
        ("top_logprobs", 2),
        ("n", 2),
        ("reasoning", {"mode": "pro"}),
        ("prompt_cache_options", {"prewarm": True}),
        ("tools", [custom("start: undefined")]),
        ("tools", [custom("start: %json {}")]),
        ("tools", [custom("(", "regex")]),
        ("tools", [custom("a" * 70_000, "regex")]),
        ("tool_choice", {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]}),
    ],
)
def test_a_refusal_names_the_field(thinker, field, value):
    response = thinker.http.post("/v1/responses", json={"input": "Hi", field: value})
    assert response.status_code == 400
    assert re.match(rf"{field}\b", response.json()["error"]["param"])
