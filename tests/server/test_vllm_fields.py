"""vLLM's `bad_words`, `prompt_logprobs`, `return_token_ids` and `truncate_prompt_tokens`."""

import pytest
from tiny import oracle_logprobs

from radixlm import Engine

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BODIES = {CHAT: {"messages": [{"role": "user", "content": "Hello"}]}, COMPLETIONS: {"prompt": "Hello"}}
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}


def post(server, route, **fields):
    response = server.http.post(route, json=BODIES[route] | GREEDY | fields)
    assert response.status_code == 200, response.text
    return response.json()


def about_prompt(route, reply):
    return reply if route == CHAT else reply["choices"][0]


@pytest.mark.parametrize("drafts", [{}, {"speculative_algorithm": "NGRAM", "disable_adaptive_speculation": True}])
def test_the_last_token_of_a_bad_word_is_ruled_out_where_the_output_leads_up_to_it(tiny_llama, drafts):
    params = {"temperature": 0, "max_new_tokens": 12, "logit_bias": {64: 90, 65: 60, 66: 30}}  # a, then b, then c
    expected = {(): "a" * 12, ("a",): "b" * 12, ("aaaa", "ca"): "aaab" * 3, (" aa", "ab", "xa"): "ac" * 6}
    with Engine(model_path=tiny_llama, max_total_tokens=256, **drafts) as engine:
        replies = engine.generate(["a" * 9] * 4, [params | {"bad_words": list(words)} for words in expected])
    assert [reply["text"] for reply in replies] == list(expected.values())


@pytest.mark.parametrize("route", BODIES)
def test_prompt_logprobs_and_token_ids(server, oracle, tokenizer, route):
    fields = {"prompt_logprobs": 2, "return_token_ids": True}
    reply = post(server, route, **fields)
    prompt, (first, *scored) = (about_prompt(route, reply)[name] for name in ("prompt_token_ids", "prompt_logprobs"))
    assert first is None and len(prompt) == reply["usage"]["prompt_tokens"] and reply["choices"][0]["logprobs"] is None
    for token, entries, row in zip(prompt[1:], scored, oracle_logprobs(oracle, prompt)[:-1], strict=True):
        order = row.argsort(descending=True).tolist()
        assert list(map(int, entries)) == list(dict.fromkeys([token, *order[:2]]))
        for key, entry in entries.items():
            assert entry["logprob"] == pytest.approx(row[int(key)].item(), abs=1e-4)
            assert (entry["rank"], entry["decoded_token"]) == (order.index(int(key)) + 1, tokenizer.decode(int(key)))
    output = server.generate(input_ids=prompt, sampling_params={"temperature": 0, "max_new_tokens": 6})["output_ids"]
    assert reply["choices"][0]["token_ids"] == output

    with server.stream(route, **BODIES[route] | GREEDY | fields) as events:
        chunks = list(events)
    assert [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", ())] == output
    assert [about_prompt(route, chunk).get("prompt_token_ids") for chunk in chunks[:2]] == [prompt, None]
    assert len(about_prompt(route, chunks[0])["prompt_logprobs"]) == len(prompt)


def test_prompt_logprobs_do_not_change_the_outputs_logprobs(server):
    (plain,), (both,) = (post(server, COMPLETIONS, logprobs=1, prompt_logprobs=n)["choices"] for n in (None, 3))
    assert list(map(list, both["logprobs"]["top_logprobs"])) == list(map(list, plain["logprobs"]["top_logprobs"]))
    content = post(server, CHAT, logprobs=True, top_logprobs=1, prompt_logprobs=3)["choices"][0]["logprobs"]["content"]
    assert {len(entry["top_logprobs"]) for entry in content} == {1}
    for route, body in BODIES.items():
        assert server.http.post(route, json=body | {"prompt_logprobs": 300}).json()["param"] == "prompt_logprobs"


@pytest.mark.parametrize("route", BODIES)
def test_truncation_keeps_the_end_unless_it_is_told_otherwise(server, route):
    def read_prompt(**fields):
        return about_prompt(route, post(server, route, return_token_ids=True, **fields))["prompt_token_ids"]

    whole = read_prompt()
    assert read_prompt(truncate_prompt_tokens=3) == whole[-3:]
    assert read_prompt(truncate_prompt_tokens=3, truncation_side="right") == whole[:3]
    assert read_prompt(truncate_prompt_tokens=-1) == read_prompt(truncate_prompt_tokens=10**9) == whole
    refused = server.http.post(route, json=BODIES[route] | {"truncate_prompt_tokens": 0})
    assert refused.json()["param"] == "truncate_prompt_tokens"


def test_a_text_far_past_the_context_is_truncated(server, tokenizer):
    reply = post(server, COMPLETIONS, prompt="x" * 400_000 + "end", truncate_prompt_tokens=4, echo=True, max_tokens=0)
    assert reply["choices"][0]["text"] == "xend"
