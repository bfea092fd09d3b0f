import pytest
import torch
from tiny import oracle_logprobs

LABELS = [9, 3, 200]


@pytest.mark.parametrize("item_first", [False, True])
@pytest.mark.parametrize("apply_softmax", [False, True])
def test_scores_match_a_plain_forward_pass(server, oracle, tokenizer, item_first, apply_softmax):
    options = {"label_token_ids": LABELS, "item_first": item_first, "apply_softmax": apply_softmax}
    for query, items, encode in ("Is it", [" red", ""], tokenizer.encode), ([5, 6], [[7], [8, 9]], list):
        reply = server.http.post("/v1/score", json={"query": query, "items": items, **options}).json()
        prompts = [encode(item + query if item_first else query + item) for item in items]
        logprobs = torch.stack([oracle_logprobs(oracle, prompt)[-1, LABELS] for prompt in prompts])
        expected = logprobs.softmax(-1) if apply_softmax else logprobs.exp()
        torch.testing.assert_close(torch.tensor(reply["scores"]), expected, rtol=2e-3, atol=0)
        assert (reply["object"], reply["usage"]["prompt_tokens"]) == ("scoring", sum(map(len, prompts)))


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("items", [None, [], [[1]], ["a", [1]], ["a"] * 9000, "x" * 70_000]),
        ("label_token_ids", [None, [], [258], [-1]]),
    ],
)
def test_bad_input_names_its_field(server, field, values):
    for value in values:
        response = server.http.post(
            "/v1/score", json={"query": "a", "items": "b", "label_token_ids": [1], field: value}
        )
        assert (response.status_code, response.json()["param"]) == (400, field)
