"""Walks the route table with bad bodies. A route that reads a body fails here until it has an example."""

import json
import random
import re
import socket
from contextlib import closing
from http.client import HTTPConnection

import pytest
from jsonschema import Draft202012Validator
from pooled import write_model, write_tokenizer
from routes import COUNTERS, MODES
from serving import KEY, serve, wait_for
from transformers import AutoModel, AutoModelForSequenceClassification

from radixlm import Engine, RequestError
from radixlm.server import batches, openapi
from radixlm.server.app import ROUTERS
from radixlm.server.http_flow import BODY_TYPES

TABLE = [route for router in ROUTERS for route in router.routes]
READERS = {route.path: route.endpoint for route in TABLE if route.endpoint in BODY_TYPES}

HI = [{"role": "user", "content": "Hi"}]
ENDS = {"logit_bias": {"257": 100}}  # at once, should its limit be taken away
OBJECT = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"], "additionalProperties": False}
FUNCTION = {"name": "f", "description": "F", "parameters": OBJECT, "strict": False}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TEXT = [{"type": "text", "text": "Hi"}]
CHAT = {
    "messages": [
        {"role": "user", "content": TEXT, "name": "Ann"},
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "1"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
}
RESPONSE = {
    "input": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "1"},
    ],
    "tools": [{"type": "function", **FUNCTION}],
    "text": {"format": {"type": "text"}},
    "reasoning": {"effort": "low"},
}
MESSAGE = {
    "system": TEXT,
    "messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": TEXT}]},
    ],
    "tools": [{"name": "f", "input_schema": OBJECT}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "disabled"},
}
OPENAI = {"max_tokens": 1, "stop": ["a"], "stop_token_ids": [1], "stream_options": {"include_usage": True}, **ENDS}
SAMPLING = {"max_new_tokens": 1, "stop": ["a"], "stop_token_ids": [1], **ENDS}
OLLAMA = {"stream": False, "options": {"num_predict": 1, "stop": ["a"], "temperature": 0}}
POOLING = {
    "/v1/embeddings": {"input": [[1, 2]]},
    "/v1/classify": {"input": [{"text": "Hi"}]},
    "/encode": {"input_ids": [[1, 2]]},
    "/v1/rerank": {"query": "Hi", "documents": ["One", {"text": "Two"}]},
    "/rerank": {"query": "Hi", "documents": ["One", {"text": "Two"}]},
    "/api/embed": {"input": ["Hi"]},
    "/api/embeddings": {"prompt": "Hi"},
}
EXAMPLES = POOLING | {
    "/generate": {"input_ids": [[1, 2]], "sampling_params": SAMPLING, "return_logprob": True, "token_ids_logprob": [1]},
    "/v1/score": {"query": [1], "items": [[2]], "label_token_ids": [1]},
    "/v1/completions": {"prompt": [[1, 2]], "echo": True, "logprobs": 1, **OPENAI},
    "/v1/chat/completions": CHAT | OPENAI | {"logprobs": True, "chat_template_kwargs": {"a": 1}},
    "/v1/responses": RESPONSE | ENDS | {"max_output_tokens": 1},
    "/v1/responses/input_tokens": RESPONSE,
    "/v1/messages": MESSAGE | ENDS | {"max_tokens": 1},
    "/v1/messages/count_tokens": MESSAGE,
    "/api/chat": OLLAMA | {"messages": HI, "tools": CHAT["tools"]},
    "/api/generate": OLLAMA | {"prompt": "Hi", "system": "Hi"},
    "/api/show": {},
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [[1, 2]]},
    "/parse_function_call": {"text": '<tool_call>{"name": "f"}</tool_call>', "tools": CHAT["tools"]},
    "/separate_reasoning": {"text": "<think>Hm</think>Yes"},
    "/open_session": {},
}
# These name something that does not exist, or would change the server. They get only values of the wrong shape.
UNSENT = {
    "/close_session": {"session_id": "a"},
    "/v1/batches": {"input_file_id": "a", "endpoint": "/v1/completions"},
    "/abort_request": {},
    "/pause_generation": {},
    "/load_lora_adapter": {"lora_name": "a", "lora_path": "./absent"},
    "/load_lora_adapter_from_tensors": {"lora_name": "a", "config_dict": {}, "serialized_named_tensors": [""]},
    "/weights_checker": {},
    "/post_process_weights": {},
    "/unload_lora_adapter": {"lora_name": "a"},
    "/update_weights_from_disk": {"model_path": "./absent"},
    "/update_weights_from_distributed": {"names": ["a"], "dtypes": ["float32"], "shapes": [[1]]},
    "/update_weights_from_tensor": {"serialized_named_tensors": [""]},
    "/init_weights_update_group": {"master_address": "127.0.0.1", "rank_offset": 1, "world_size": 2},
    "/destroy_weights_update_group": {},
    "/update_weight_version": {"new_version": "a"},
    "/get_weights_by_name": {"name": "a"},
    "/release_memory_occupation": {},
    "/resume_memory_occupation": {},
    "/start_profile": {},
}
ODD = [None, True, -1, 0, 2**31, 2**64, 0.5, 1e308, "", "\0é", "x" * 300, [], [None], [[]], [-1], ["a"], {}, {"a": []}]


def marked(paths):
    return [pytest.param(path, marks=[pytest.mark.slow] * (path in POOLING)) for path in paths]


@pytest.fixture(scope="module")
def ranking_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranker")
    write_model(folder, AutoModelForSequenceClassification, "bert", id2label={0: "relevant"})
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def ranker(ranking_folder):
    with serve(ranking_folder, "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("embedder"), AutoModel, "bert")
    write_tokenizer(folder)
    with serve(folder, "--dtype", "float32") as server:
        yield server


@pytest.fixture
def served(request, path):
    """The server that has `path`. It goes on as before, whatever it was sent."""
    server = request.getfixturevalue("server" if path not in POOLING else "embedder" if "api" in path else "ranker")

    def ask():
        if path in POOLING:
            return server.http.post("/encode", json={"text": "Hi"}).json()["embedding"]
        return server.generate(text="Hi", sampling_params={"temperature": 0, "max_new_tokens": 4})["output_ids"]

    usual, logged = ask(), len(server.log())
    yield server
    assert ask() == usual
    wait_for(lambda: not server.num_requests())
    assert "Traceback" not in server.log()[logged:]


@pytest.fixture(scope="module")
def document():
    return openapi.describe_routes(ROUTERS)


def describe(document, path):
    return document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]


def list_fields(document, reference):
    return document["components"]["schemas"][reference["$ref"].rpartition("/")[2]]["properties"]


def list_places(value, above=()):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*above, key)
        yield from list_places(inner, (*above, key))


def changed(body, place, value):
    if not place:
        return value
    copy = body.copy()
    copy[place[0]] = changed(body[place[0]] if place[1:] else None, place[1:], value)
    return copy


def test_the_tables_leave_no_route_out(document):
    assert {READERS[path] for path in EXAMPLES | UNSENT} == set(READERS.values())
    streaming = {path for path in READERS if "stream" in list_fields(document, describe(document, path))}
    assert streaming - {*COUNTERS, "/v1/tokenize", "/api/chat", "/api/generate"} <= MODES.keys()  # see test_ollama
    assert batches.runner.ENDPOINTS.keys() - POOLING.keys() == {path for path in MODES if "batch" in MODES[path]}


@pytest.mark.parametrize("path", marked(EXAMPLES | UNSENT))
def test_a_body_that_is_no_json_object_is_a_400(served, path):
    for content in b"[]", b"null", b"{", b'{"a": "\xff"}', b'{"a": NaN}', b'{"a":' + b"[" * 10**5:
        assert served.http.post(path, content=content).status_code == 400, content[:20]


@pytest.mark.parametrize("path", marked(EXAMPLES))
@pytest.mark.parametrize("num_values", [1, pytest.param(len(ODD), marks=pytest.mark.slow)])
def test_no_value_in_any_place_makes_a_route_fail(served, document, path, num_values):
    example, rng, failures = EXAMPLES[path], random.Random(0), []
    assert served.http.post(path, json=example).status_code == 200
    places = [*list_places(example), *((name,) for name in list_fields(document, describe(document, path)))]
    if "sampling_params" in example:
        places += [("sampling_params", name) for name in list_fields(document, {"$ref": "SamplingParams"})]
    for place in dict.fromkeys(places):
        for value in rng.sample(ODD, num_values):
            response = served.http.post(path, json=changed(example, place, value))
            if response.status_code not in (200, 400):
                failures.append((place, value, response.text))
    assert not failures


@pytest.mark.parametrize("path", UNSENT)
def test_a_value_of_the_wrong_shape_changes_nothing_and_is_named(served, document, path):
    with socket.create_server(("127.0.0.1", 0)) as trainer:
        example, reference = UNSENT[path] | {"master_port": trainer.getsockname()[1]}, describe(document, path)
        validator = Draft202012Validator({**reference, "components": document["components"]})
        assert validator.is_valid(example)
        for name in list_fields(document, reference):
            for value in -1, 0.5, "x" * 5000, [[None]], {"a": []}:
                if not validator.is_valid(body := example | {name: value}):
                    reply = served.http.post(path, json=body).json()
                    assert (reply["code"], reply["param"]) == (400, name)


@pytest.mark.parametrize("route", [route for route in TABLE if route.param_convertors], ids=lambda route: route.name)
@pytest.mark.parametrize("path", [None], ids=[""])
def test_an_unknown_name_in_a_path_is_a_404(served, route):
    for name in "absent", "%00", "%ff", "..%2F..%2Fa", "x" * 5000:
        for method in route.methods:
            assert served.http.request(method, re.sub("{.*}", name, route.path)).status_code == 404, name[:20]


@pytest.mark.parametrize(("path", "field"), [("/update_weights", "model_path"), ("/start_profile", "output_dir")])
def test_a_folder_that_cannot_exist_is_a_400(served, tmp_path, path, field):
    (tmp_path / "file").touch()
    for name in "\0", "x" * 300, "file/below":
        reply = served.http.post(path, json={field: f"{tmp_path}/{name}"})
        assert reply.status_code == 400, (name, reply.text)


IDS = {  # where token ids go
    "/generate": [("input_ids", 0, 1), ("token_ids_logprob", 0), ("sampling_params", "stop_token_ids", 0)],
    "/v1/score": [("query", 0), ("items", 0, 0), ("label_token_ids", 0)],
    "/v1/completions": [("prompt", 0, 1)],
    "/detokenize": [("tokens", 0, 1)],
    "/v1/embeddings": [("input", 0, 1)],
    "/encode": [("input_ids", 0, 1)],
}


def list_bad_ids(folder):
    return -1, json.loads((folder / "config.json").read_text())["vocab_size"], 2**32 + 1, 1 - 2**32, 1.5, True


@pytest.mark.parametrize("path", marked(IDS))
def test_a_token_id_outside_the_vocabulary_never_wraps_round(served, request, path):
    for place in IDS[path]:
        for token in list_bad_ids(request.getfixturevalue("ranking_folder" if path in POOLING else "checkpoint")):
            reply = served.http.post(path, json=changed(EXAMPLES[path], place, token)).json()
            assert reply["code"] == 400 and reply["param"] in place, (place, token, reply)


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/generate", "top_logprobs_num"),
        ("/v1/completions", "logprobs"),
        *((path, "top_logprobs") for path in ("/v1/chat/completions", "/v1/responses")),
    ],
)
def test_a_million_alternatives_are_refused_by_name(served, path, field):
    reply = served.http.post(path, json=EXAMPLES[path] | {field: 1_000_000}).json()
    assert (reply["code"], reply["param"]) == (400, field)


@pytest.mark.slow
def test_an_engine_refuses_the_same(checkpoint, ranking_folder):
    with (
        Engine(model_path=checkpoint, max_total_tokens=256) as engine,
        Engine(model_path=ranking_folder) as pooler,
    ):
        calls = {
            "input_ids": lambda token: engine.generate(input_ids=[1, token]),
            "token_ids_logprob": lambda token: engine.generate("Hi", return_logprob=True, token_ids_logprob=[token]),
            "query": lambda token: engine.score([token], [[1]], [1]),
            "items": lambda token: engine.score([1], [[token]], [1]),
            "label_token_ids": lambda token: engine.score([1], [[1]], [token]),
        }
        for field, call in calls.items():
            for token in list_bad_ids(checkpoint):
                with pytest.raises(RequestError, match=f"^{field}"):
                    call(token)
        for token in list_bad_ids(ranking_folder):
            with pytest.raises(RequestError, match=r"^input_ids"):
                pooler.encode(input_ids=[1, token])
        with pytest.raises(RequestError, match=r"^top_logprobs_num"):
            engine.generate("Hi", return_logprob=True, top_logprobs_num=1_000_000)
        for name in "temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty":
            for value in float("nan"), float("inf"):  # which JSON cannot carry
                with pytest.raises(RequestError, match=f"^{name}"):
                    engine.generate("Hi", {name: value})
        with pytest.raises(RequestError, match=r"^logit_bias"):
            engine.generate("Hi", {"logit_bias": {1: float("nan")}})
        assert engine.generate("Hi")["output_ids"] and pooler.encode("Hi")["embedding"]


@pytest.mark.parametrize("path", marked(["/v1/score", *POOLING]))
def test_a_caller_who_does_not_wait_for_its_numbers_is_forgotten(served, path):
    served.http.post("/pause_generation")
    try:
        with closing(HTTPConnection("127.0.0.1", served.port)) as connection:
            connection.request("POST", path, json.dumps(EXAMPLES[path]), {"x-api-key": KEY})
            wait_for(served.num_requests)
        wait_for(lambda: not served.num_requests(), seconds=60)
    finally:
        served.http.post("/continue_generation")
