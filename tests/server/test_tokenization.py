import pytest

TEXTS = ["Hé <|im_end|>", "", "x" * 70_000]  # the last is longer than the context


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_tokenize_and_detokenize_agree_with_the_tokenizer(server, tokenizer, prefix):
    def post(path, **body):
        return server.http.post(prefix + path, json=body).json()

    rows = [tokenizer.encode(text) for text in TEXTS]
    assert post("/tokenize", prompt=TEXTS[0]) == {"tokens": rows[0], "count": len(rows[0]), "max_model_len": 65536}
    assert post("/tokenize", prompt=TEXTS)["count"] == [len(row) for row in rows]
    assert post("/tokenize", prompt=TEXTS, add_special_tokens=False)["tokens"] == [row[1:] for row in rows]
    assert post("/detokenize", tokens=rows[0][1:]) == {"text": "Hé ", "prompt": TEXTS[0]}
    assert post("/detokenize", tokens=[row[1:] for row in rows], skip_special_tokens=False)["text"] == TEXTS
    assert post("/detokenize", tokens=[])["text"] == ""


def test_messages_are_tokenized_as_the_chat_route_would(server, tokenizer):
    messages = [{"role": "user", "content": "Hi"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert server.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == expected


def test_tokenizer_info(server, tokenizer):
    info = server.http.get("/tokenizer_info").json()
    assert (info["prompt_prefix"], info["stop"], info["chat_template_kwargs"]) == ("<|im_start|>", [], {})
    assert (info["eos_token"], info["bos_token"]) == ("<|im_end|>", None)
    assert info["chat_template"] == tokenizer.chat_template


@pytest.mark.parametrize(
    ("path", "field", "values"),
    [
        ("/tokenize", "prompt", [None, 1, [1], "x" * (2**23 + 1), [""] * 70_000]),
        ("/detokenize", "tokens", [None, "a", [-1], [258], [[2**40]], [1, [2]], [True]]),
    ],
)
def test_bad_input_names_its_field(server, path, field, values):
    for value in values:
        response = server.http.post(path, json={field: value})
        assert (response.status_code, response.json()["param"]) == (400, field)
