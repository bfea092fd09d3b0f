import pytest

GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
ECHO = {"sampling_params": GREEDY, "return_logprob": True, "logprob_start_len": 0}


@pytest.fixture
def session(server):
    name = server.http.post("/open_session", json={"capacity_of_str_len": 1000}).json()
    yield name
    assert server.http.post("/close_session", json={"session_id": name}).status_code == 200


def prompt_of(reply):
    return [token for _, token, _ in reply["meta_info"]["input_token_logprobs"]]


def refusal(server, path="/generate", **body):
    response = server.http.post(path, json={"text": "Hi", **body})
    assert response.status_code == 400
    return response.json()["message"]


def test_a_turn_continues_the_tokens_of_an_earlier_one(server, tokenizer, session):
    first = server.generate(text="Hello", rid="first", session_params={"id": session}, **ECHO)
    hello, more = tokenizer.encode("Hello"), tokenizer.encode("More")
    assert prompt_of(first) == hello
    whole = hello + first["output_ids"]
    for options, kept in [
        ({"offset": 0, "replace": None}, whole),
        ({"offset": 3}, whole[:3]),
        ({"offset": -1}, whole[:-1]),
        ({"offset": 10**30, "drop_previous_output": True}, hello),
    ]:
        params = {"id": session, "rid": "first", **options}
        for new in {"text": "More"}, {"input_ids": more}, {"input_ids": more[1:]}:
            assert prompt_of(server.generate(**new, session_params=params, **ECHO)) == kept + more[1:]


def test_streamed_samples_are_turns_too(server, tokenizer, session):
    params = {**GREEDY, "temperature": 1, "n": 2}
    with server.stream(text="Hi", rid="s", sampling_params=params, session_params={"id": session}) as events:
        last = {event["meta_info"]["id"]: event["output_ids"] for event in events}
    assert len(last) == 2
    for rid, output_ids in last.items():
        reply = server.generate(text="", session_params={"id": session, "rid": rid}, **ECHO)
        assert prompt_of(reply) == tokenizer.encode("Hi") + output_ids


def test_replace_discards_descendants_unless_the_request_is_refused(server, session):
    def turn(rid, parent, **options):
        return server.generate(text=rid, rid=rid, session_params={"id": session, "rid": parent, **options}, **ECHO)

    for rid, parent in ("a", None), ("b", "a"), ("c", "b"), ("other", None):
        turn(rid, parent)
    replacing = {"id": session, "rid": "a", "replace": True}
    assert "top_p" in refusal(server, session_params=replacing, sampling_params={"top_p": 2})
    turn("d", "c")
    turn("e", "a", replace=True)
    for rid in "bcd":
        assert "no finished turn" in refusal(server, session_params={"id": session, "rid": rid})
    turn("f", "e")
    turn("g", "other")


def test_what_cannot_work_is_refused(server, session):
    assert "already open" in refusal(server, "/open_session", session_id=session)
    assert "never opened" in refusal(server, session_params={"id": "unknown"})
    assert "not a batch" in refusal(server, text=["a", "b"], session_params={"id": session})
    assert "not a batch" in refusal(server, text=None, input_ids=[[1]], session_params={"id": session})
    assert "/generate only" in refusal(server, "/v1/completions", prompt="Hi", session_params={"id": session})
    server.http.post("/close_session", json={"session_id": session})
    assert "has closed" in refusal(server, session_params={"id": session})
