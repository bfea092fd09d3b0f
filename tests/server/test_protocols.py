"""Raw replies and events against the clients' types, which are generated from the specifications.

The clients themselves check nothing, so here no value is coerced, and no field that the types require may be missing.
"""

import json

import anthropic.types
import httpx
import openai.types
import pytest
from pydantic import TypeAdapter
from serving import wait_for
from thinking import EOS, QUESTION, SCHEMA, call_text, scripted, steered

FUNCTION = {"name": "get_sky", "parameters": SCHEMA}
CHAT = {"messages": QUESTION, "logprobs": True, "top_logprobs": 1, "stream_options": {"include_usage": True}}
# By route: the types of a reply and of an event, a body, and the field that limits tokens and the choice that forces.
PROTOCOLS = {
    "/v1/chat/completions": (
        openai.types.chat.ChatCompletion,
        openai.types.chat.ChatCompletionChunk,
        CHAT | {"tools": [{"type": "function", "function": FUNCTION}]},
        ("max_tokens", "required"),
    ),
    "/v1/responses": (
        openai.types.responses.Response,
        openai.types.responses.ResponseStreamEvent,
        {"input": "Hi", "tools": [{"type": "function", **FUNCTION}], "reasoning": {"effort": "low"}},
        ("max_output_tokens", {"type": "function", "name": "get_sky"}),
    ),
    "/v1/messages": (
        anthropic.types.Message,
        anthropic.types.RawMessageStreamEvent,
        {
            "messages": QUESTION,
            "tools": [{"name": "get_sky", "input_schema": SCHEMA}],
            "thinking": {"type": "adaptive"},
        },
        ("max_tokens", {"type": "any"}),
    ),
}


def strictly(kind, response):
    return TypeAdapter(kind).validate_json(response.content, strict=True)


@pytest.mark.parametrize("route", PROTOCOLS)
def test_reasoning_text_and_calls_whole_and_cut_short(thinker, route):
    whole, event, body, (limit, forcing) = PROTOCOLS[route]
    events = TypeAdapter(event)
    for fields in steered(EOS) | {"tool_choice": forcing}, scripted("Zü" + call_text('{"n": 7}')):
        for num_tokens in 600, 45, 2:
            request = body | fields | {limit: num_tokens}
            strictly(whole, thinker.http.post(route, json=request))
            lines = thinker.http.post(route, json=request | {"stream": True}).content.split(b"\n")
            found = [line.removeprefix(b"data: ") for line in lines if line.startswith(b"data: {")]
            assert len([events.validate_json(each, strict=True) for each in found]) > 2


def test_logprobs_give_the_bytes_of_a_part_of_a_character(thinker):
    (choice,) = thinker.http.post("/v1/chat/completions", json=CHAT | scripted("ü😀")).json()["choices"]
    assert bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"]).decode() == "ü😀"


def test_completions_and_models(thinker):
    body = {"prompt": "Hi", "logprobs": 1, "n": 2}
    assert len(strictly(openai.types.Completion, thinker.http.post("/v1/completions", json=body)).choices) == 2
    (card,) = thinker.openai.models.list()
    assert strictly(openai.types.Model, thinker.http.get(f"/v1/models/{card.id}")).id == card.id
    (listed,) = thinker.anthropic.models.list()
    response = thinker.http.get(f"/v1/models/{card.id}", headers={"anthropic-version": "2023-06-01"})
    assert strictly(anthropic.types.ModelInfo, response).display_name == listed.display_name == card.id


def test_files_and_batches(thinker):
    files = {"file": json.dumps({"custom_id": "a", "body": {"prompt": "Hi"}}).encode()}
    file = strictly(openai.types.FileObject, thinker.http.post("/v1/files", files=files, data={"purpose": "batch"}))
    body = {"input_file_id": file.id, "endpoint": "/v1/completions"}
    batch = strictly(openai.types.Batch, thinker.http.post("/v1/batches", json=body))
    name = wait_for(lambda: strictly(openai.types.Batch, thinker.http.get(f"/v1/batches/{batch.id}")).output_file_id)
    assert strictly(openai.types.FileObject, thinker.http.get(f"/v1/files/{name}")).purpose == "batch_output"
    assert strictly(openai.types.FileDeleted, thinker.http.delete(f"/v1/files/{name}")).deleted


def test_anthropics_errors(thinker):
    responses = [
        httpx.post(f"{thinker.url}/v1/messages", json={}),
        thinker.http.post("/v1/messages", json={}),
        thinker.http.post("/v1/messages/batches", json={}),
    ]
    kinds = [strictly(anthropic.types.ErrorResponse, response).error.type for response in responses]
    assert kinds == ["authentication_error", "invalid_request_error", "not_found_error"]
