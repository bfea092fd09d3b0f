"""The backends for hosted APIs, with the real SDKs, against our own server or a mock."""

import json

import pytest
import tiktoken
from PIL import Image
from scripted import mock_server
from serving import KEY
from transformers.convert_slow_tokenizer import bytes_to_unicode

import radixlm as sgl
from radixlm.lang.backend import openai

pytestmark = pytest.mark.filterwarnings("ignore:a program stopped")

CHAT = sgl.system("S") + sgl.user("Q") + sgl.assistant(sgl.gen("x", 12, stop="zz"))
USAGE = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}


def chat_completion(text):
    return {"choices": [{"index": 0, "message": {"content": text}, "finish_reason": "stop"}], "usage": USAGE}


@pytest.fixture
def completer(server, tokenizer):
    backend = sgl.OpenAI("gpt-3.5-turbo-instruct", base_url=f"{server.url}/v1", api_key=KEY)
    ranks = {bytes([byte]): tokenizer.convert_tokens_to_ids(piece) for byte, piece in bytes_to_unicode().items()}
    backend.tokenizer = tiktoken.Encoding(
        "tiny", pat_str=r"[\s\S]", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 257}
    )
    return backend


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["OpenAI", "Anthropic"])
def test_a_chat_provider_gives_what_the_endpoint_gives(server, endpoint, run, name, stream):
    backend = getattr(sgl, name)("m", base_url=server.url + "/v1" * (name == "OpenAI"), api_key=KEY)
    state, expected = run(CHAT, backend, temperature=0, stream=stream), run(CHAT, endpoint, temperature=0)
    assert ("".join(state.text_iter("x")), state.messages()) == (expected["x"], expected.messages())
    assert state.get_meta_info("x")["completion_tokens"] == expected.get_meta_info("x")["completion_tokens"]
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    assert list(
        json.loads(run(sgl.user("Q") + sgl.assistant(sgl.gen("x", temperature=0, json_schema=schema)), backend)["x"])
    ) == ["a"]
    assert "no logprobs" in str(run(sgl.user("Q") + sgl.assistant(sgl.select("x", ["a"])), backend).error())
    assert "dtype" in str(run(sgl.user("Q") + sgl.assistant(sgl.gen_int()), backend).error())


@pytest.mark.parametrize("stream", [False, True])
def test_a_completion_model(completer, endpoint, run, stream):
    expected = run("Once" + sgl.gen("x", 12), endpoint, temperature=0)
    assert run("Once" + sgl.gen("x", 12), completer, temperature=0, stream=stream).text() == expected.text()
    usage = completer.token_usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (5, expected.get_meta_info("x")["completion_tokens"])
    state = run("A" + sgl.gen_int("n", 4) + sgl.gen_string("s", 4) + sgl.gen("x", 2, n=2), completer, stream=stream)
    assert set(state["n"]) <= set("0123456789") and state["s"][0] == state["s"][-1] == '"' and len(state["x"]) == 2


def test_a_completion_model_selects_token_by_token(completer, server, run, tokenizer):
    choices = ["abc", "abd", "axe", "b"]
    state, chosen = run("Pick:" + sgl.select("x", choices), completer), ""
    while len(left := [choice for choice in choices if choice.startswith(chosen)]) > 1:
        prompt, offered = "Pick:" + chosen, "".join(choice[len(chosen)] for choice in left)
        prompt, offered = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, offered))
        params = {"max_new_tokens": 0}
        reply = server.generate(
            input_ids=prompt, sampling_params=params, return_logprob=True, token_ids_logprob=offered
        )
        chosen += tokenizer.decode(max(reply["meta_info"]["output_token_ids_logprobs"][0])[1])
    assert [state["x"]] == left and max(state.get_meta_info("x")["scores"]) == len(chosen)


def test_azure_and_speculation():
    @sgl.function(num_api_spec_tokens=50)
    def program(s):
        s += sgl.user("Q") + sgl.assistant("a=" + sgl.gen("a", stop=",") + ", b=" + sgl.gen("b"))

    with mock_server(lambda seen: chat_completion("a=1, b=2")) as (url, requests):
        backend = sgl.OpenAI("mine", is_azure=True, azure_endpoint=url, api_key="k", api_version="2024-10-21")
        state = program.run(backend=backend)
        assert (state["a"], state["b"]) == ("1", "2")
    ((path, headers, body),) = requests
    assert (path, headers["api-key"]) == ("/openai/deployments/mine/chat/completions?api-version=2024-10-21", "k")
    messages = [{"role": "user", "content": "Q"}]
    assert body == {"model": "mine", "messages": messages, "max_tokens": 50, "temperature": 1, "top_p": 1}


def test_openai_retries_and_learns_the_name_of_the_token_limit(run, monkeypatch):
    def respond(seen):
        if "max_tokens" in seen.body:
            return 400, {"error": {"message": "no", "param": "max_tokens", "code": "unsupported_parameter"}}
        return (429, {"error": {"message": "slow down"}}) if len(requests) != 4 else chat_completion("ok")

    monkeypatch.setattr(openai, "RETRY_SECONDS", 0)
    with mock_server(respond) as (url, requests):
        backend = sgl.OpenAI("m", base_url=url, api_key="k", max_retries=0)
        with pytest.warns(UserWarning, match="does not support regex, top_k"):
            assert run(sgl.user("Q") + sgl.assistant(sgl.gen("x", regex="a", top_k=2)), backend)["x"] == "ok"
        assert "slow down" in str(run(CHAT, backend).error()) and len(requests) == 7
        assert "must open" in str(run(sgl.user("Q") + sgl.assistant("A" + sgl.gen()), backend).error())


def test_what_anthropic_is_sent(run):
    usage = {"input_tokens": 1, "output_tokens": 1}
    reply = {"content": [{"type": "text", "text": "ok"}], "stop_reason": "end_turn", "usage": usage}
    with mock_server(lambda seen: reply) as (url, requests):
        backend = sgl.Anthropic("m", base_url=url, api_key="k")
        assert run("Plain" + sgl.gen(), backend).text() == "Plainok"
        question = sgl.user(sgl.image(Image.new("L", (1, 1))) + "Q")
        run(sgl.system("S") + question + sgl.assistant("A: " + sgl.gen(stop=".")), backend, top_k=2).sync()
    plain, full = (seen.body for seen in requests)
    assert plain == {"model": "m", "max_tokens": 128, "messages": [{"role": "user", "content": "Plain"}]}
    assert (full["system"], full["stop_sequences"], full["top_k"]) == ("S", ["."], 2)
    (text, image), begun = (message["content"] for message in full["messages"])
    assert (text["text"], image["source"]["media_type"], begun) == ("Q", "image/png", "A:")
