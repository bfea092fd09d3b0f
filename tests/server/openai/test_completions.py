import openai
import pytest
import torch

HI = [{"role": "user", "content": "Hi"}]
FIXED = {"model": "Org/Tiny", "seed": 5, "max_tokens": 24, "extra_body": {"ignore_eos": True}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {}}}
UNENFORCEABLE = {"function": {"name": "f", "parameters": {"properties": {"a": {"$ref": "#/nowhere"}}}}}


def test_models(server):
    (card,) = server.openai.models.list()
    assert (card.id, card.max_model_len) == ("Org/Tiny", 65536)
    assert server.openai.models.retrieve("Org/Tiny").id == "Org/Tiny"
    with pytest.raises(openai.NotFoundError, match="other") as failure:
        server.openai.models.retrieve("other")
    assert failure.value.code == "model_not_found"


def test_without_lora_a_colon_in_the_model_names_no_adapter(server):
    assert server.openai.completions.create(model="Org/Tiny:latest", prompt="a").model == "Org/Tiny:latest"
    with pytest.raises(openai.BadRequestError, match="LoRA is not enabled"):
        server.openai.completions.create(model="Org/Tiny", prompt="a", extra_body={"lora_path": "latest"})


def test_the_chat_prompt_is_the_templates_with_no_second_bos(server, tokenizer):
    prompt = tokenizer.apply_chat_template(HI, add_generation_prompt=True, return_dict=False)
    assert prompt[0] == tokenizer.encode("")[0]
    chat = server.openai.chat.completions.create(messages=HI, **FIXED)
    completion = server.openai.completions.create(prompt=prompt, **FIXED)
    assert chat.usage.prompt_tokens == len(prompt)
    assert chat.choices[0].message.content == completion.choices[0].text


def test_a_chat_stream_adds_up_to_the_whole_reply(server):
    options = {**FIXED, "messages": HI, "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = server.openai.chat.completions.create(**options)
    *chunks, last = server.openai.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert {(chunk.id, chunk.object, chunk.usage) for chunk in chunks} == {(last.id, "chat.completion.chunk", None)}
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        entries = [entry for part in parts if part.logprobs for entry in part.logprobs.content]
        assert [e.logprob for e in entries] == pytest.approx([e.logprob for e in choice.logprobs.content], abs=1e-3)
        assert [len(entry.top_logprobs) for entry in entries] == [2] * 24


def test_the_clients_stream_helper_and_a_stop_token(server, tokenizer):
    bias = {str(tokenizer.eos_token_id): 100}
    options = {"model": "m", "messages": HI, "logit_bias": bias, "extra_body": {"min_tokens": 3}}
    with server.openai.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        final = stream.get_final_completion()
    assert (final.choices[0].message.role, final.choices[0].finish_reason) == ("assistant", "stop")
    assert final.usage.completion_tokens == 4


def test_an_echoed_batch_streams_as_it_reads_whole(server):
    options = {**FIXED, "prompt": ["One", "Three"], "n": 2, "echo": True, "logprobs": 0}
    whole = server.openai.completions.create(**options)
    usage = {"continuous_usage_stats": True}
    chunks = list(server.openai.completions.create(**options, stream=True, stream_options=usage))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (10, 96)
    assert chunks[0].usage.completion_tokens < chunks[-1].usage.completion_tokens == 96
    for choice, prompt in zip(whole.choices, ["One", "One", "Three", "Three"], strict=True):
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert choice.text.startswith(prompt)
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.logprobs.tokens] == choice.logprobs.tokens


@pytest.mark.parametrize("num_new", [0, 1])
def test_scoring_as_an_evaluation_harness_does(server, num_new):
    options = {"prompt": [[5, 6, 7], [5, 6]], "echo": True, "logprobs": 1, "max_tokens": num_new, "temperature": 0}
    for _ in "cold", "cached":
        choices = server.openai.completions.create(model="m", **options).choices
        for choice, length in zip(choices, (3, 2), strict=True):
            values, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
            assert [value is None for value in values] == [True] + [False] * (length - 1 + num_new)
            assert values[length:] == [max(top.values()) for top in tops[length:]]


def test_defaults_nulls_and_the_cache_report(server):
    body = {"model": None, "prompt": "A prompt to be cached " * 2, "stream": None, "seed": None, "ignore_eos": True}
    server.http.post("/flush_cache")
    first, second = (server.http.post("/v1/completions", json=body).json()["usage"] for _ in range(2))
    assert (first["completion_tokens"], first["prompt_tokens_details"]) == (16, {"cached_tokens": 0})
    assert second["prompt_tokens_details"]["cached_tokens"] > 0


def test_the_second_turn_of_a_tool_loop(server):
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "1"}]
    reply = server.openai.chat.completions.create(messages=HI + turns, tools=[TOOL], max_completion_tokens=2, **FIXED)
    assert reply.usage.completion_tokens == 2


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("chat/completions", {"messages": []}),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
        ("chat/completions", {"top_logprobs": 1_000_000, "logprobs": True}),
        ("chat/completions", {"max_completion_tokens": -1}),
        ("chat/completions", {"tool_choice": "required"}),
        ("chat/completions", {"tool_choice": {"type": "function", "function": {"name": "g"}}, "tools": [TOOL]}),
        ("chat/completions", {"tools": [TOOL, TOOL]}),
        ("chat/completions", {"tools": [{"type": "web_search"}]}),
        ("chat/completions", {"tools": [UNENFORCEABLE], "tool_choice": "required", "stream": True}),
        ("chat/completions", {"response_format": {"type": "json_schema"}}),
        ("chat/completions", {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}),
        ("chat/completions", {"response_format": {"type": "json_object"}, "regex": "a"}),
        ("chat/completions", {"regex": "a", "tools": [TOOL], "tool_choice": "required"}),
        ("chat/completions", {"json_schema": "{"}),
        ("completions", {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}),
        ("completions", {"regex": "("}),
        ("chat/completions", {"seed": "x"}),
        ("chat/completions", {"verbosity": "none"}),
        ("chat/completions", {"moderation": {"model": "m"}}),
        ("chat/completions", {"tool_choice": {"type": "allowed_tools"}, "tools": [TOOL]}),
        ("chat/completions", {"messages": [*HI, {"role": "assistant", "function_call": {"name": "f"}}]}),
        ("chat/completions", {"messages": [*HI, {"role": "assistant", "audio": {"id": "1"}}]}),
        ("completions", {"prompt": [100_000]}),
        ("completions", {"prompt": None}),
        ("completions", {"prompt": ["a", 1]}),
        ("completions", {"max_tokens": -1}),
        ("completions", {"temperature": -1, "stream": True}),
        ("completions", {"best_of": 2}),
        ("completions", {"suffix": "end"}),
    ],
)
def test_a_refusal_is_a_flat_400_in_the_callers_words(server, route, body):
    error = server.http.post(f"/v1/{route}", json={"messages": HI, "prompt": "Hi", **body}).json()
    assert (error["object"], error["code"]) == ("error", 400)
    assert error["param"] == next(iter(body))


def test_the_last_hidden_state_comes_with_the_choice(server, oracle):
    options = {"model": "m", "prompt": [1, 2, 3], "max_tokens": 1, "extra_body": {"return_hidden_states": True}}
    expected = oracle.model(torch.tensor([[1, 2, 3]])).last_hidden_state[0, -1].tolist()
    *_, last = server.openai.completions.create(**options, stream=True)
    for reply in (last, server.openai.completions.create(**options)):
        assert reply.choices[0].hidden_states == pytest.approx(expected, abs=1e-4)
