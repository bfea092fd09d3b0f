"""Trainers' fields on the OpenAI routes."""

import pytest
from serving import serve
from tiny import make_checkpoint
from transformers import AutoTokenizer

pytestmark = pytest.mark.slow
CHAT, HI = "/v1/chat/completions", [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "max_tokens": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("moe"), "mixtral", num_local_experts=4, num_experts_per_tok=2)


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--dtype", "float32", "--max-total-tokens", 4096, "--enable-return-routed-experts") as server:
        yield server


def test_chat_takes_ids_and_returns_them_with_the_experts(server, folder):
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(HI, add_generation_prompt=True, return_dict=False)
    asked = {"return_routed_experts": True, "routed_experts_start_len": 2, "return_prompt_token_ids": True}
    plain = server.generate(text=None, input_ids=ids, sampling_params={"temperature": 0, "max_new_tokens": 5}, **asked)
    assert plain["prompt_token_ids"] == ids
    extension = {"routed_experts": plain["meta_info"]["routed_experts"]}

    other = [{"role": "user", "content": "Not this"}]
    for fields in {"messages": HI}, {"messages": [], "input_ids": ids}, {"messages": other, "input_ids": ids}:
        reply = server.http.post(CHAT, json=GREEDY | asked | fields).json()
        (choice,) = reply["choices"]
        assert (choice["prompt_token_ids"], choice["message"]["content"]) == (ids, plain["text"])
        assert reply["sglext"] == extension
    with server.stream("/v1/completions", prompt=ids, **GREEDY, **asked | {"return_prompt_token_ids": None}) as chunks:
        assert list(chunks)[-1]["sglext"] == extension


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input_ids": [258]}, "input_ids: "),
        ({"input_ids": []}, "input_ids: "),
        ({"return_routed_experts": True, "n": 2}, "use /generate"),
        ({"custom_params": {"return_top_p_token_ids": True}}, "only /generate"),
        ({"return_entropy": True}, "is a field of /generate"),
    ],
)
def test_what_chat_cannot_return_is_refused(server, fields, message):
    refusal = server.http.post(CHAT, json=GREEDY | {"messages": HI} | fields)
    assert refusal.status_code == 400 and message in refusal.json()["message"]
