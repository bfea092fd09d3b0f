"""A model that would think for ever is made to answer, on every route."""

import json

import pytest
from thinking import END_THINK, EOS, LETTER_A, QUESTION, SCHEMA, Sky

from radixlm import Engine

CHAT = "/v1/chat/completions"
ENDLESS = {"logit_bias": {LETTER_A: 70}, "temperature": 0}
TOOL = {"type": "function", "function": {"name": "get_sky", "parameters": SCHEMA}}


def chat(server, **fields):
    response = server.http.post(CHAT, json={"messages": QUESTION, "max_tokens": 9} | ENDLESS | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]


@pytest.mark.parametrize(
    "fields",
    [{name: 5} for name in ("max_thinking_tokens", "thinking_budget", "thinking_token_budget")]
    + [{"reasoning": {"max_tokens": 5}}, {"thinking": {"type": "enabled", "budget_tokens": 5}}],
    ids=str,
)
def test_each_spelling_in_chat(thinker, fields):
    message = chat(thinker, **fields)
    assert (message["reasoning_content"], message["content"]) == ("aaaaa", "aaa")


def test_the_other_routes(thinker):
    thinking = {"type": "enabled", "budget_tokens": 5}
    with thinker.anthropic.messages.stream(
        model="m", max_tokens=9, messages=QUESTION, thinking=thinking, extra_body=ENDLESS
    ) as stream:
        thought, answer = stream.get_final_message().content
    assert (thought.thinking, answer.text) == ("aaaaa", "aaa")
    fields = ENDLESS | {"max_thinking_tokens": 5}
    response = thinker.openai.responses.create(model="m", input="Hi", max_output_tokens=9, extra_body=fields)
    assert (response.output[0].content[0].text, response.output_text) == ("aaaaa", "aaa")
    replies = thinker.generate(text=["<think>So", "<think></think>"], sampling_params=fields | {"max_new_tokens": 7})
    assert [reply["output_ids"] for reply in replies] == [[LETTER_A] * 5 + [END_THINK, LETTER_A], [LETTER_A] * 7]


def test_no_budget_a_budget_without_reasoning_and_one_that_leaves_no_room(thinker):
    assert chat(thinker, thinking_token_budget=-1)["content"] is None
    assert chat(thinker, thinking_budget=0, reasoning_effort="none")["content"] == "a" * 9
    assert chat(thinker, thinking_budget=8)["content"] == "aa"
    refused = thinker.http.post(CHAT, json={"messages": QUESTION, "thinking": {"budget_tokens": "many"}})
    assert refused.json()["param"] == "thinking.budget_tokens"


def test_a_schema_or_a_forced_call_follows(thinker):
    fields = {"thinking_budget": 3, "max_tokens": 200, "logit_bias": {LETTER_A: 70, EOS: 40}}
    answer = chat(thinker, json_schema=SCHEMA, **fields)
    assert answer["reasoning_content"] == "aaa" and Sky.model_validate_json(answer["content"])
    called = chat(thinker, tools=[TOOL], tool_choice="required", **fields)
    assert called["reasoning_content"] == "aaa"
    assert Sky.model_validate_json(called["tool_calls"][0]["function"]["arguments"])


def test_a_loop_is_closed_for_the_operator_at_the_same_token_under_speculation(tiny_llama):
    settings = {"reasoning_parser": "qwen3", "preferred_sampling_params": json.dumps({"close_thinking_loops": True})}
    settings |= {"speculative_algorithm": "NGRAM", "disable_adaptive_speculation": True, "speculative_num_steps": 6}
    params = ENDLESS | {"max_new_tokens": 270}
    variants = [{}, {"regex": "a*</think>a*"}, {"max_thinking_tokens": 100}, {"close_thinking_loops": False}]
    with Engine(model_path=tiny_llama, max_total_tokens=2048, context_length=512, **settings) as engine:
        replies = engine.generate(["<think>"] * 4, [params | each for each in variants])
        assert engine.get_server_info()["internal_states"][0]["avg_spec_accept_length"] > 3
    assert [reply["text"].find("</think>") for reply in replies] == [256, 256, 100, -1]
