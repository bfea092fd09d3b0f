"""What coding agents need from every chat protocol. `check_agents.py` runs the agents themselves."""

import json
import random
import re

import pytest
from serving import serve
from thinking import EOS, QUESTION, make_thinker, scripted, steered

from radixlm.server.serialization import decode_object

CHAT, RESPONSES, MESSAGES = ROUTES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
PICTURE = {"type": "image_url", "image_url": {"url": "data:,"}}


def body_of(route, text="Hi", **fields):
    messages = [{"role": "user", "content": text}]
    return {"input" if route == RESPONSES else "messages": messages, "max_tokens": 32_000, **fields}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """It pings often."""
    launcher = "import radixlm.server.http_flow as f, radixlm.cli as c; f.PING_SECONDS = 0.05; c.run_command('serve')"
    folder = make_thinker(tmp_path_factory.mktemp("small"))
    with serve(folder, "--context-length", 128, "--max-total-tokens", 1024, program=["-c", launcher]) as server:
        yield server


@pytest.mark.parametrize("route", ROUTES)
def test_the_token_limit_is_an_upper_bound(small, route):
    reply = small.http.post(route, json=body_of(route, ignore_eos=True)).json()
    usage = reply["usage"]
    if route == MESSAGES:
        assert reply["stop_reason"] == "model_context_window_exceeded"
        usage["total_tokens"] = usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["output_tokens"]
    assert usage["total_tokens"] == 128
    assert small.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 32_000}).status_code == 400


@pytest.mark.parametrize("route", ROUTES)
def test_an_overflow_has_the_words_that_agents_look_for(small, route):
    refusal = small.http.post(route, json=body_of(route, "a" * 200, stream=True))
    error = refusal.json()["error"]
    assert refusal.status_code == 400 and (route == MESSAGES or error["code"] == "context_length_exceeded")
    counts = re.search(r"prompt is too long: (\d+) tokens > (\d+).*maximum context length is 128", error["message"])
    assert int(counts[1]) > 200 and counts[2] == "127"


@pytest.mark.parametrize(
    ("route", "cached", "reasoning"),
    [
        (CHAT, "cached_tokens", "reasoning_tokens"),
        (RESPONSES, "cached_tokens", "reasoning_tokens"),
        (MESSAGES, "cache_read_input_tokens", "thinking_tokens"),
    ],
)
def test_usage_has_cached_and_reasoning_tokens(thinker, route, cached, reasoning):
    body = body_of(route, **steered(EOS), thinking={"type": "adaptive"}, cache_salt=route)
    body["stream_options"] = {"include_usage": True}
    first, second = (thinker.http.post(route, json=body | {"stream": stream}).text for stream in (False, True))

    def count(name, reply):
        return int(re.findall(rf'"{name}":(\d+)', reply)[-1])

    thought = re.search(r'"(?:reasoning_content|thinking|text)":"(a+)"', first)[1]
    assert count(cached, first) == 0 and count(cached, second) > 20
    assert count(reasoning, first) == count(reasoning, second) == len(thought)


def test_a_waiting_stream_has_its_headers_and_pings_and_then_its_reply(small):
    pings = {CHAT: "", RESPONSES: "event: response.in_progress", MESSAGES: "event: ping"}
    for route, ping in pings.items():
        small.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
        with small.http.stream("POST", route, json=body_of(route, stream=True, max_tokens=2)) as response:
            lines = response.iter_lines()
            for _ in range(3):
                assert ping in lines
            small.http.post("/continue_generation", json={}).raise_for_status()
            assert ("[DONE]" if route == CHAT else "output_tokens") in "".join(lines)

    extra = scripted("Yes")
    openai, anthropic = small.openai, small.anthropic
    for open_stream, read in (
        (
            lambda: openai.chat.completions.stream(model="m", messages=QUESTION, extra_body=extra),
            lambda stream: stream.get_final_completion().choices[0].message.content,
        ),
        (
            lambda: openai.responses.stream(model="m", input="Hi", extra_body=extra),
            lambda stream: stream.get_final_response().output_text,
        ),
        (
            lambda: anthropic.messages.stream(model="m", messages=QUESTION, max_tokens=9, extra_body=extra),
            lambda stream: stream.get_final_text(),
        ),
    ):
        small.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
        with open_stream() as stream:
            small.http.post("/continue_generation", json={}).raise_for_status()
            assert read(stream) == "Yes"


def test_a_text_model_is_told_of_a_picture_in_a_history(thinker):
    def prompt(*messages):
        reply = thinker.http.post("/tokenize", json={"messages": messages}).json()
        return reply.get("message") or thinker.http.post("/detokenize", json=reply).json()["text"]

    shown = {"role": "user", "content": [PICTURE]}
    assert "A picture was left out" in prompt(*QUESTION, shown | {"role": "tool"})
    assert "A picture was left out" in prompt(*QUESTION, {"role": "assistant", "content": "Yes"}, shown)
    assert "this model takes no images" in prompt(shown)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [image]}]}
    assert thinker.anthropic.messages.create(model="m", max_tokens=1, messages=[*QUESTION, result]).usage.output_tokens


def test_half_a_surrogate_pair_becomes_the_replacement_character(thinker):
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices(["\ud83d", "\ude00", "😀", "\\", "ud83d", "ude00", "a", "\ud7ff"], k=5))
        body = json.dumps({"a": text})
        body = re.sub(r"(?<=\\u)d[8-e]..", lambda code: code[0].upper(), body) if "ud" not in text else body
        assert decode_object(body.encode())["a"] == text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    for route in ROUTES:
        assert thinker.http.post(route, content=json.dumps(body_of(route, "\ud83d", max_tokens=1))).status_code == 200
