"""Ollama's routes through its own client, held against the same request on OpenAI's; and fill-in-the-middle."""

import asyncio
import json
import shutil

import crowds
import httpx
import ollama
import pytest
from thinking import EOS, QUESTION, SCHEMA, Sky, call_text, scripted, steered
from transformers import AutoTokenizer

from radixlm import ServerArgs
from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.validation import parse
from radixlm.server.app import create_app
from radixlm.server.ollama.body import ModelChoice, OllamaChatBody
from radixlm.server.served_models import LIMITS
from radixlm.types import Finish, Output

TOOLS = [{"type": "function", "function": {"name": "get_sky", "parameters": SCHEMA}}]
SAMPLED = {"temperature": 0.9, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 7, "frequency_penalty": 0.5}


@pytest.fixture(scope="module")
def client(thinker):
    return thinker.ollama


def join(chunks, *fields):
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    return ["".join(getattr(chunk, "message", chunk).get(field) or "" for chunk in chunks) for field in fields]


def test_a_chat_gets_what_it_gets_from_openais_route(thinker, client):
    messages = [{"role": "system", "content": "Be brief"}, *QUESTION]
    extra = {"top_k": 20, "min_p": 0.01, "repetition_penalty": 1.3, "chat_template_kwargs": {"enable_thinking": False}}
    body = SAMPLED | extra | {"messages": messages, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    expected = thinker.http.post("/v1/chat/completions", json=body).json()
    choice, options = expected["choices"][0], SAMPLED | {"num_predict": 12, "repeat_penalty": 1.3, "num_gpu": 9}
    ask = {"model": "any:latest", "options": options, "think": False, "logprobs": True, "top_logprobs": 2}

    whole, chunks = client.chat(messages=messages, **ask), list(client.chat(messages=messages, stream=True, **ask))
    generated = client.generate(prompt="Hi", system="Be brief", **ask)
    assert {whole.message.content, *join(chunks, "content"), generated.response} == {choice["message"]["content"]}
    for reply in whole, chunks[-1], generated:
        assert (reply.model, reply.done_reason, reply.eval_count) == ("any:latest", "length", 12)
        assert reply.prompt_eval_count == expected["usage"]["prompt_tokens"]
        assert 0 < reply.prompt_eval_duration + reply.eval_duration <= reply.total_duration
    seconds = [each["top_logprobs"][1]["logprob"] for each in choice["logprobs"]["content"]]
    for entries in whole.logprobs, [each for chunk in chunks for each in chunk.logprobs or ()]:
        assert [each.top_logprobs[1].logprob for each in entries] == pytest.approx(seconds, abs=1e-4)


def test_thinking_comes_before_an_answer_in_the_format(client):
    ask = {"model": "m", "messages": QUESTION, "format": SCHEMA, "options": steered(EOS), "think": True}
    whole = client.chat(**ask).message
    assert [whole.thinking, whole.content] == join(list(client.chat(stream=True, **ask)), "thinking", "content")
    assert whole.thinking.startswith("a") and Sky.model_validate_json(whole.content)


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls_are_whole_objects_and_can_be_sent_back(client, stream):
    arguments = [{"city": "Bern", "is_clear": True}, {"city": "Zürich", "is_clear": False}]
    script = scripted("One\u2028" + "\n".join(call_text(json.dumps(each)) for each in arguments))
    reply = client.chat("m", QUESTION, tools=TOOLS, options=script, stream=stream)
    messages = [chunk.message for chunk in (reply if stream else [reply])]
    (asked,) = [message for message in messages if message.tool_calls]
    assert [(call.function.name, call.function.arguments) for call in asked.tool_calls] == [
        ("get_sky", each) for each in arguments
    ]
    result = {"role": "tool", "tool_name": "get_sky", "content": "Clear"}
    body = parse({"messages": [*QUESTION, asked.model_dump(exclude_none=True), result, result]}, OllamaChatBody)
    assert [len(each.tool_calls or ()) for each in body.conversation().messages] == [0, 2, 0, 0]
    assert client.chat("m", [*QUESTION, asked, result, result], tools=TOOLS, options={"num_predict": 1}).done


def test_a_line_separator_in_the_text_does_not_break_the_stream(client):
    chunks = list(client.generate("m", "Hi", raw=True, stream=True, options={"regex": "a\u2028b\x85c"}))
    assert join(chunks, "response") == ["a\u2028b\x85c"]


def test_raw_and_context_give_the_prompts_that_they_promise(thinker, client):
    options = {"temperature": 0, "num_predict": 5, "logit_bias": {"64": 100}}
    raw = client.generate("m", "Hi", raw=True, options=options)
    assert (raw.response, raw.prompt_eval_count, raw.context) == ("aaaaa", 2, None)
    first = client.generate("m", "Hi", options=options, think=False)
    second = client.generate("m", "So?", options=options, think=False, context=first.context)
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<think></think>aaaaa"
    text = thinker.http.post("/detokenize", json={"tokens": second.context}).json()["prompt"]
    assert text == turn.format("Hi") + turn.format("So?")


def test_old_messages_make_room_unless_truncation_is_off(thinker, client):
    system, options = {"role": "system", "content": "S"}, {"num_predict": 1, "num_ctx": 80}
    history = [system, {"role": "user", "content": "x" * 70}, {"role": "assistant", "content": "y"}, *QUESTION]
    counts = [client.chat("m", each, options=options).prompt_eval_count for each in (history, [system, *QUESTION])]
    assert counts[0] == counts[1] < 80
    refusal = thinker.http.post("/api/chat", json={"messages": history, "options": options, "truncate": False})
    assert refusal.status_code == 400 and "num_ctx" in refusal.json()["error"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"options": {"mirostat": 2}}, "options.mirostat"),
        ({"options": {"typical_p": 0.5}}, "options.typical_p"),
        ({"options": {"repeat_penalty": 1.1, "repeat_last_n": 32}}, "options.repeat_last_n"),
        ({"options": {"repeat_penalty": 9}}, "options.repeat_penalty"),
        ({"options": {"temperature": "hot"}}, "options.temperature"),
        ({"options": {"num_ctx": 4}}, "options.num_ctx"),
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"suffix": "end"}, "suffix"),
        ({"raw": True, "system": "S"}, "system"),
        ({"context": [10**6]}, "context"),
        ({"images": ["aGk="]}, "prompt"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"format": {"type": "nothing"}}, "format"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(client, fields, named):
    with pytest.raises(ollama.ResponseError) as caught:
        client.generate("m", "Hi", **fields)
    assert (caught.value.status_code, caught.value.error.partition(":")[0]) == (400, named)


def test_a_chats_fields_are_not_ignored_by_generate(thinker):
    reply = thinker.http.post("/api/generate", json={"messages": [{"role": "user", "content": "Hi"}]})
    assert (reply.status_code, reply.json()["error"]) == (400, "messages: is not supported; use /api/chat")


def test_ollamas_words_for_off_are_understood(client):
    off = {"top_k": 0, "seed": -1, "num_predict": -1, "mirostat": 0, "tfs_z": 1, "repeat_last_n": 64, "stop": ["a"]}
    reply = client.generate(
        "m", "Hi", raw=True, format="", options=off | {"repeat_penalty": 1.1, "logit_bias": {"64": 100}}
    )
    assert (reply.response, reply.done_reason) == ("", "stop")
    given = ["5m", "1h0.5s", "300ms", "-1", "-1m", "0", 2.5, 1e300]
    assert [ModelChoice(keep_alive=each).keep_alive_seconds for each in given] == [
        300,
        3600.5,
        0.3,
        -1,
        -60,
        0,
        2.5,
        -1,
    ]


def test_the_model_is_listed_and_described(thinker, client):
    ((listed,), (loaded,)), shown = (client.list().models, client.ps().models), client.show("any")
    assert listed.model == loaded.model and listed.size > 0 and listed.details.family == "llama"
    assert loaded.context_length == shown.modelinfo["llama.context_length"] == 32768
    assert shown.capabilities == ["completion", "tools", "thinking"] and "<think>" in shown.template
    assert client.generate("any").done_reason == client.chat("any", keep_alive=0).done_reason == "load"
    assert thinker.http.get("/api/version").json()["version"].count(".") == 2


@pytest.mark.parametrize(
    ("markers", "prompt"),
    [
        ("<|fim_prefix|> <|fim_suffix|> <|fim_middle|>", "<|fim_prefix|>f({}<|fim_suffix|>)\n<|fim_middle|>"),
        ("[PREFIX] [SUFFIX]", "[SUFFIX])\n[PREFIX]f({}"),
    ],
)
def test_a_suffix_is_written_with_the_models_markers(tiny_llama, tmp_path, markers, prompt):
    tokenizer = AutoTokenizer.from_pretrained(shutil.copytree(tiny_llama, tmp_path / "coder"))
    tokenizer.add_tokens([*markers.split(), "<|endoftext|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "coder")
    app, puppet = create_app(args := ServerArgs(model_path=tmp_path / "coder")), crowds.Puppet(64, len(tokenizer))
    app.state.models.only.attach(frontend := Frontend(args, puppet, LIMITS))

    async def ask(path):
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        reply = asyncio.create_task(http.post(path, json={"prompt": "f({}", "suffix": ")\n", "stream": False}))
        while not (puppet.commands or reply.done()):
            await asyncio.sleep(0.002)
        request = puppet.commands.pop()
        frontend.client.dispatch([Output(request.rid, [64], "a", finish=Finish("stop"))])
        return request, (await reply).json()

    (ours, generated), (theirs, completed) = asyncio.run(ask("/api/generate")), asyncio.run(ask("/v1/completions"))
    frontend.close()
    assert tokenizer.decode(ours.prompt) == tokenizer.decode(theirs.prompt) == prompt
    assert ours.stopping.token_ids == theirs.stopping.token_ids == set(range(257, len(tokenizer)))
    assert generated["response"] == completed["choices"][0]["text"] == "a"
