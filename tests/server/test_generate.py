import json
import socket

import pytest
from serving import KEY, wait_for
from tiny import oracle_logprobs

GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
ENDLESS = {"max_new_tokens": None, "ignore_eos": True}
PROMPT = list(range(40, 80))


def close_to(values):
    return pytest.approx(values, abs=1e-3)


def test_a_reply_has_sglangs_shape(server, tokenizer):
    reply = server.generate(text="Hello", sampling_params=GREEDY, rid="mine", model=None, no_logs=False)
    assert reply["text"] == tokenizer.decode(reply["output_ids"], skip_special_tokens=True)
    expected = {"id": "mine", "finish_reason": {"type": "length", "length": 12}, "completion_tokens": 12}
    assert reply["meta_info"].items() >= {**expected, "prompt_tokens": len(tokenizer.encode("Hello"))}.items()


def test_a_streamed_batch_ends_as_the_whole_one(server):
    params = {**GREEDY, "temperature": 1, "sampling_seed": 3, "n": 2}
    body = {"text": ["One", "Two"], "sampling_params": params, "return_logprob": True, "logprob_start_len": 0}
    with server.stream(**body) as events:
        last = {event["index"]: event for event in events}
    replies = server.generate(**body)
    assert len(replies) == len(last) == 4
    for index, reply in enumerate(replies):
        assert (last[index]["text"], last[index]["output_ids"]) == (reply["text"], reply["output_ids"])
        for key in "input_token_logprobs", "output_token_logprobs":
            streamed, whole = ([entry[0] for entry in each["meta_info"][key]] for each in (last[index], reply))
            assert streamed == close_to(whole)


def test_every_logprob_form_matches_a_plain_forward_pass(server, oracle, tokenizer):
    server.generate(input_ids=PROMPT, sampling_params=GREEDY)  # so that the cache could skip positions
    query = {
        "return_logprob": True,
        "top_logprobs_num": 2,
        "token_ids_logprob": [9, 3],
        "return_text_in_logprobs": True,
    }
    replies = server.generate(input_ids=[PROMPT] * 2, sampling_params=GREEDY, logprob_start_len=[0, 30], **query)
    for start, reply in zip((0, 30), replies, strict=True):
        meta, tokens = reply["meta_info"], PROMPT + reply["output_ids"]
        own, top, chosen = (
            meta[f"input_{k}_logprobs"] + meta[f"output_{k}_logprobs"] for k in ("token", "top", "token_ids")
        )
        assert (own[0], top[0], chosen[0]) == ([None, tokens[start], tokenizer.decode(tokens[start])], None, None)
        rows = oracle_logprobs(oracle, tokens)[start:-1]
        for row, token, *found in zip(rows, tokens[start + 1 :], own[1:], top[1:], chosen[1:], strict=True):
            triples = [found[0], *found[1], *found[2]]
            ids = [token, *row.topk(2).indices.tolist(), 9, 3]
            assert [triple[1] for triple in triples] == ids
            assert [triple[0] for triple in triples] == close_to(row[ids].tolist())


def test_no_new_tokens_describes_the_next_position(server, oracle):
    params = {"max_new_tokens": 0}
    reply = server.generate(input_ids=PROMPT, sampling_params=params, return_logprob=True, token_ids_logprob=[5])
    meta = reply["meta_info"]
    assert (reply["text"], reply["output_ids"], meta["finish_reason"]) == ("", [], {"type": "length", "length": 0})
    assert meta["input_token_logprobs"] == meta["output_token_logprobs"] == []
    assert meta["output_token_ids_logprobs"] == [[[close_to(oracle_logprobs(oracle, PROMPT)[-1, 5].item()), 5, None]]]


def test_stop_strings_and_tokens_are_cut_unless_kept(server, tokenizer):
    x = tokenizer.convert_tokens_to_ids("x")

    def run(**params):
        reply = server.generate(text="Hi", sampling_params={"max_new_tokens": 5, "logit_bias": {x: 100}, **params})
        return (
            reply["text"],
            reply["meta_info"]["completion_tokens"],
            reply["meta_info"]["finish_reason"].get("matched"),
        )

    assert run(stop="xxx") == ("", 3, "xxx")
    assert run(stop=["y", "xxx"], no_stop_trim=True) == ("xxx", 3, "xxx")
    assert run(stop="xxxxxx") == ("xxxxx", 5, None)
    assert run(stop_token_ids=[x]) == ("", 1, x)
    assert run(stop_token_ids=[x], min_new_tokens=2)[1:] == (3, x)


@pytest.mark.parametrize(
    "edge", [{"temperature": 1e-4}, {"temperature": 1e-30}, {"top_p": 1e-300}, {"top_k": 1}, {"min_p": 1}]
)
def test_edge_values_give_the_greedy_answer(server, edge):
    greedy, reply = server.generate(text=["Hi", "Hi"], sampling_params=[GREEDY, {**GREEDY, "temperature": 1, **edge}])
    assert reply["output_ids"] == greedy["output_ids"]


def test_the_most_extreme_accepted_values_still_give_a_distribution(server):
    params = {**GREEDY, "temperature": 1e-6, "repetition_penalty": 1e-6, "logit_bias": {"7": 1e20, "8": -1e20}}
    reply = server.generate(text="Hi", sampling_params=params, return_logprob=True)
    assert reply["meta_info"]["output_token_logprobs"] == [[0, 7, None]] * 12


BAD_FIELDS = {
    "input_ids": [[-1], [258], [2**40], [1.5], [True], ["1"], [], [[]], [[1], 2], [[[1]]], "1", 1, [2] * 65536],
    "text": ["x" * 70_000, "x" * 20_000_000, [], 1, ["a", None]],
    "token_ids_logprob": [[-1], [258], [1] * 2000, [[1], [2]], [1, [2]]],
    "top_logprobs_num": [1_000_000, -1, [1, 2]],
    "logprob_start_len": [2, -2],
    "rid": [1, "x" * 1000],
    "priority": [2**70, "high"],
    "stream": ["yes"],
    "sampling_params": [[{}, {}], "hot"],
    "image_data": ["cat.png"],
    "lora_path": ["adapter"],
}
BAD_PARAMS = {
    "temperature": [-1, 1e300, "hot"],
    "top_p": [0, 1.5],
    "top_k": [0, -2, 1.5],
    "n": [0, 10**6],
    "max_new_tokens": [-1, 65535, 2**70],
    "min_new_tokens": [129],
    "repetition_penalty": [0, 1e-300],
    "frequency_penalty": [3],
    "logit_bias": [{"258": 1}, {"-1": 1}, {"a": 1}, {"1": 1e39}, [1]],
    "stop": [[1], ["x"] * 65, "x" * 1000],
    "stop_token_ids": [[-1], [258]],
    "json_schema": ["{", 5, {"uniqueItems": True}],
    "regex": ["("],
    "temprature": [1],
}


@pytest.mark.parametrize("field", [*BAD_FIELDS, *BAD_PARAMS])
def test_a_bad_field_is_a_400_that_names_it(server, field):
    bodies = [{field: value} for value in BAD_FIELDS.get(field, ())]
    bodies += [{"sampling_params": {field: value}} for value in BAD_PARAMS.get(field, ())]
    for body in bodies:
        response = server.http.post("/generate", json={"input_ids": [1, 2], "return_logprob": True, **body})
        assert response.status_code == 400, str(body)[:100]
        assert response.json()["error"]["message"].startswith(field)
    assert len(server.generate(text="Hi", sampling_params=GREEDY)["output_ids"]) == 12


@pytest.mark.parametrize(
    "content",
    [b"", b"{}", b"[]", b'{"text": "\xff"}', b'{"text": 1e999}', b'{"a":' + b"[" * 100_000],
    ids=range(6),
)
def test_a_bad_body_is_a_400(server, content):
    for path in "/generate", "/v1/completions", "/v1/chat/completions":
        assert server.http.post(path, content=content).status_code == 400


@pytest.mark.parametrize(("depth", "status"), [(128, 200), (129, 400), (100_000, 400)])
def test_nesting_has_a_stated_limit(server, depth, status):
    body = (
        '{"text": "[[[", "sampling_params": {"max_new_tokens": 0}, "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
    )
    response = server.http.post("/generate", content=body)
    assert (response.status_code, "at most 128 deep" in response.text) == (status, status == 400)


@pytest.mark.parametrize(("num_prompts", "n"), [(8193, 1), (9, 1024)])
def test_a_call_has_a_stated_limit_on_completions(server, num_prompts, n):
    response = server.http.post("/generate", json={"text": ["Hi"] * num_prompts, "sampling_params": {"n": n}})
    assert (response.status_code, "8192 completions" in response.text) == (400, True)


@pytest.mark.parametrize(("method", "path", "status"), [("POST", "/v1/completions", 400), ("GET", "/v1/score", 405)])
def test_an_error_is_both_nested_and_flat(server, method, path, status):
    response = server.http.request(method, path, json={"prompt": "Hi", "top_p": 2})
    flat = response.json()
    assert flat.pop("error") == flat
    assert (response.status_code, flat["code"], flat["object"]) == (status, status, "error")


def test_a_huge_body_is_a_413(server):
    assert server.http.post("/generate", content=iter([b" " * 34_000_000])).status_code == 413  # of no stated length
    head = f"POST /generate HTTP/1.1\r\nHost: here\r\nx-api-key: {KEY}\r\nContent-Length: 34000000\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(head.encode())
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert server.health() == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_and_frees_the_pool(server, stream):
    body = json.dumps({"text": ["One", "Two"], "sampling_params": ENDLESS, "stream": stream})
    head = f"POST /generate HTTP/1.1\r\nHost: here\r\nx-api-key: {KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall((head + body).encode())
        wait_for(lambda: server.num_requests() == 2)
        assert server.http.post("/flush_cache").status_code == 400
        (load,) = server.http.get("/v1/loads").json()["loads"]
        assert load["num_running_reqs"] + load["num_waiting_reqs"] == 2
        assert load["token_usage"] == load["num_used_tokens"] / 131072 > 0
    wait_for(lambda: server.num_requests() == 0, seconds=20)
    assert server.http.get("/get_load").json()[0]["num_tokens"] == 0
    assert server.http.get("/flush_cache").status_code == 200


@pytest.mark.parametrize("target", [{"rid": "long"}, {"abort_all": True}])
def test_abort_request_ends_every_sample(server, target):
    with server.stream(text="Hi", sampling_params={**ENDLESS, "n": 2}, rid="long") as events:
        assert server.http.post("/abort_request", json={"rid": "lon"}).status_code == 200
        assert server.num_requests() == 2
        server.http.post("/abort_request", json=target)
        reasons = [event["meta_info"]["finish_reason"] for event in events]
    assert [reason["type"] for reason in reasons if reason] == ["abort", "abort"]


@pytest.mark.parametrize("prefix", ["/", "/get_"])
def test_information_routes(server, checkpoint, prefix):
    model = server.http.get(f"{prefix}model_info").json()
    assert (model["tokenizer_path"], model["model_type"], model["is_generation"]) == (str(checkpoint), "llama", True)
    response = server.http.get(f"{prefix}server_info")
    info = response.json()
    assert (info["dp_size"], info["chunked_prefill_size"], info["max_req_input_len"]) == (1, 16, 65535)
    assert info["internal_states"][0]["memory_usage"]["token_capacity"] == info["max_total_num_tokens"]
    assert KEY not in response.text
    assert server.http.get("/get_weight_version").json() == {"weight_version": model["weight_version"]}


def test_one_token_is_served_while_a_call_has_more_samples_than_there_are_slots(server):
    num_samples = max(128, 2 * server.http.get("/server_info").json()["max_running_requests"])
    endless = {"n": num_samples, "max_new_tokens": 60_000, "ignore_eos": True, "stream_interval": 8}
    with server.stream(text="a", sampling_params=endless) as events:
        next(events)
        assert len(server.generate(text="b", sampling_params={"max_new_tokens": 1})["output_ids"]) == 1
        assert server.num_requests() == num_samples
    wait_for(lambda: not server.num_requests())
