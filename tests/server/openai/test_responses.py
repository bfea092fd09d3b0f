import re

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from serving import wait_for
from thinking import EOS, QUESTION, SCHEMA, Sky, call_text, scripted, steered

from radixlm.server.openai.responses.store import ResponseStore
from radixlm.text.messages import Message

TOOL = {"type": "function", "name": "get_sky", "parameters": SCHEMA, "strict": False}
ENDLESS = {"model": "m", "input": "Hi", "extra_body": {"ignore_eos": True}}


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
    assert (without_ids(narrowed), narrowed.usage) == (without_ids(alone), alone.usage)
    assert (narrowed.output[-1].name, narrowed.tool_choice.to_dict()) == ("get_sky", allowed)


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
        store.put({"id": name}, [Message("user", name * 1000)])
    assert store.history("a") == [Message("user", "a" * 1000)]
    store.put({"id": "c"}, [Message("user", "c" * 1000)])
    store.put({"id": "huge"}, [Message("user", "h" * 3000)])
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
        ("max_output_tokens", 40_000),
        ("tools", [{"type": "web_search"}]),
        ("tools", [{"type": "function"}]),
        ("tool_choice", "required"),
        ("text", {"format": {"type": "json_schema", "schema": {"type": "x"}}}),
        ("text", {"format": {"type": "grammar"}}),
        ("truncation", "auto"),
        ("conversation", "conv_1"),
        ("top_logprobs", 2),
        ("n", 2),
        ("reasoning", {"mode": "pro"}),
        ("prompt_cache_options", {"prewarm": True}),
        ("tools", [TOOL | {"allowed_callers": ["programmatic"]}]),
        ("tool_choice", {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]}),
    ],
)
def test_a_refusal_names_the_field(thinker, field, value):
    response = thinker.http.post("/v1/responses", json={"input": "Hi", field: value})
    assert response.status_code == 400
    assert re.match(rf"{field}\b", response.json()["error"]["param"])
