"""A field that changes the reply in SGLang, vLLM or llama.cpp either works, or gets a 400 that says what to send."""

import pytest

from radixlm import Engine, RequestError

HI = [{"role": "user", "content": "a"}]
CHAT = "/v1/chat/completions"
BODIES = {
    "/generate": {"text": "a", "sampling_params": {"max_new_tokens": 1}},
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    CHAT: {"messages": HI, "max_tokens": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
    "/v1/messages": {"messages": HI, "max_tokens": 1},
}
# Each field with a value that asks for something, one that asks for nothing, and words of the advice.
REFUSED = {
    "allowed_token_ids": ([1], None, "logit_bias"),
    "repeat_penalty": (1.1, 1.0, "repetition_penalty"),
    "n_predict": (5, -1, "max_tokens"),
    "typical_p": (0.9, 1.0, "top_p"),
    "mirostat": (2, 0, "top_p"),
    "dry_multiplier": (0.8, 0.0, "repetition_penalty"),
    "use_beam_search": (True, False, "use n"),
    "include_reasoning": (False, True, "separate_reasoning"),
    "chat_template": ("{{ 1 }}", "", "--chat-template"),
    "mm_processor_kwargs": ({"max_pixels": 1}, {}, "detail"),
    "return_indexer_topk": (True, False, "leave it out"),
    "use_audio_in_video": (True, False, "send text"),
    "custom_logit_processor": ("a", None, "--logit-processors"),
}
# What sglang-router, LiteLLM and vLLM's routers add to the bodies that they forward.
BOOKKEEPING = {"model": None, "stream": None, "top_k": -1, "no_logs": False, "return_bytes": False, "log_metrics": True}
BOOKKEEPING |= {"user": "ann", "request_id": "1", "session_id": "1", "cache_prompt": True, "custom_labels": {"a": "b"}}


def text_of(reply):
    if "choices" in reply:
        return reply["choices"][0].get("text") or reply["choices"][0]["message"]["content"]
    return (reply.get("content") or reply["output"][0]["content"])[0]["text"]


@pytest.mark.parametrize("route", BODIES)
def test_a_missing_feature_is_refused_only_if_it_is_asked_for(server, route):
    neutral = {field: value for field, (_, value, _) in REFUSED.items()}
    assert server.http.post(route, json=BODIES[route] | neutral | BOOKKEEPING).status_code == 200
    for field, (value, _, advice) in REFUSED.items():
        refused = server.http.post(route, json=BODIES[route] | {field: value})
        message = refused.json()["error"]["message"]
        assert refused.status_code == 400 and message.startswith(f"{field}: ") and advice in message


@pytest.mark.parametrize(
    ("route", "fields", "advice"),
    [
        ("/generate", {"temperature": 0}, "belongs in sampling_params, as temperature"),
        ("/generate", {"max_new_tokens": 3}, "belongs in sampling_params, as max_new_tokens"),
        ("/generate", {"max_tokens": 3}, "belongs in sampling_params, as max_new_tokens"),
        ("/generate", {"guided_json": {}}, "belongs in sampling_params, as json_schema"),
        ("/generate", {"skip_special_tokens": False}, "belongs in sampling_params"),
        ("/v1/rerank", {"use_activation": True, "query": "a", "documents": ["b"]}, "pooling configuration"),
        ("/generate", {"logprobs": 0}, "return_logprob"),
        ("/v1/completions", {"sampling_params": {"temperature": 0}}, "top level"),
        ("/v1/responses", {"return_hidden_states": True}, "/generate"),
        ("/v1/messages", {"logprobs": True}, "in chat"),
        (CHAT, {"echo": True}, "/v1/completions"),
        (CHAT, {"guided_regex": "a", "regex": "b"}, "choose one"),
        (CHAT, {"guided_choice": ["a"], "json_schema": {}}, "choose one"),
        (CHAT, {"structured_outputs": {"regex": "a", "disable_any_whitespace": True}}, "--constrained-json"),
        (CHAT, {"guided_regex": "("}, "regex"),
        ("/tokenize", {"with_pieces": True, "prompt": "a"}, "/detokenize"),
        ("/v1/score", {"instruction": "a", "items": ["a"], "label_token_ids": [1]}, "into the text"),
        ("/v1/messages", {"prompt_logprobs": 0}, "/v1/completions"),
        ("/generate", {"thinking_token_budget": 0}, "belongs in sampling_params, as max_thinking_tokens"),
        ("/v1/embeddings", {"normalize": False, "input": "a"}, "pooling configuration"),
    ],
)
def test_a_field_that_cannot_work_here_is_named_with_the_fix(server, route, fields, advice):
    error = server.http.post(route, json=BODIES.get(route, {}) | fields).json()["error"]
    assert error["message"].startswith(f"{next(iter(fields))}: ") and advice in error["message"]


@pytest.mark.parametrize("route", [route for route in BODIES if route != "/generate"])
def test_other_engines_structured_output_is_enforced(server, route):
    limit = {name: 20 for name in BODIES[route] if name.startswith("max_")}
    for fields, expected in [
        ({"guided_choice": ['a "b"\n.', "ü|c"]}, ('a "b"\n.', "ü|c")),
        ({"guided_json": {"const": 12}}, ["12"]),
        ({"guided_regex": "xy"}, ["xy"]),
        ({"guided_grammar": 'start: "lark"'}, ["lark"]),
        ({"grammar": 'root ::= "gbnf"'}, ["gbnf"]),
        ({"structured_outputs": {"choice": ["yes"], "json": None, "disable_fallback": False}}, ["yes"]),
        ({"structured_outputs": {"json": '{"const": 7}'}}, ["7"]),
        ({"response_format": {"type": "json_object", "schema": {"const": 8}}}, ["8"]),
        ({"regex": "abcd", "stop": "c", "include_stop_str_in_output": True}, ["abc"]),
    ]:
        assert text_of(server.http.post(route, json=BODIES[route] | limit | fields).json()) in expected


def test_sglangs_names_work_at_the_top_of_a_completion(server):
    body = {"prompt": "a", "max_new_tokens": 3, "ignore_eos": True, "add_special_tokens": False}
    usage = server.http.post("/v1/completions", json=body).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (1, 3)


@pytest.mark.parametrize("route", BODIES)
def test_routed_dp_rank_names_a_replica(server, route):
    assert server.http.post(route, json=BODIES[route] | {"routed_dp_rank": 0}).status_code == 200
    assert "--dp-size" in server.http.post(route, json=BODIES[route] | {"routed_dp_rank": 1}).json()["error"]["message"]


def test_a_chats_own_token_ids_are_not_passed_over(server):
    route = "/v1/chat/completions"
    assert server.http.post(route, json=BODIES[route] | {"input_ids": [-1]}).json()["param"] == "input_ids"


def test_the_weight_version_has_both_routes(server):
    assert server.http.get("/weight_version").json() == {"weight_version": "default"}


def test_the_engine_takes_routed_dp_rank_too(tiny_llama):
    with Engine(model_path=tiny_llama, max_total_tokens=64) as engine, pytest.raises(RequestError, match="--dp-size"):
        engine.generate("a", routed_dp_rank=1)
