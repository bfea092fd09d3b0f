"""The routes of a server whose model pools, through the real client."""

import json

import httpx
import pytest
import torch
from pooled import write_model, write_modules, write_tokenizer
from serving import serve, wait_for
from transformers import AutoModel, AutoModelForSequenceClassification

TEXTS = ["Hello", "A longer text", ""]
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """The server, the ids of `TEXTS`, and their embeddings."""
    folder = tmp_path_factory.mktemp("embedder")
    model, ids = write_model(folder, AutoModel, "bert"), write_tokenizer(folder)(TEXTS).input_ids
    write_modules(folder, "Normalize", pooling_mode_mean_tokens=True)
    means = torch.cat([model(torch.tensor([row])).last_hidden_state.mean(dim=1) for row in ids])
    with serve(folder, "--dtype", "float32", "--enable-metrics", "--admin-api-key", "other") as server:
        yield server, ids, torch.nn.functional.normalize(means)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    """The server, and a function from texts or pairs to their logits."""
    folder = tmp_path_factory.mktemp("reranker")
    model = write_model(folder, AutoModelForSequenceClassification, "bert", id2label={0: "relevant"})
    tokenizer = write_tokenizer(folder)
    with serve(folder, "--dtype", "float32") as server:
        yield server, lambda rows: model(**tokenizer(rows, padding=True, return_tensors="pt")).logits[:, 0]


def assert_near(rows, expected):
    torch.testing.assert_close(torch.tensor(rows), expected, atol=1e-5, rtol=0)


def refused(server, path, body):
    response = server.http.post(path, json=body)
    assert response.status_code == 400, response.text
    return response.json()["error"]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings(embedder, options):
    server, ids, expected = embedder
    for given in TEXTS, ids, [{"text": text} for text in TEXTS], TEXTS[0], ids[0]:
        reply = server.openai.embeddings.create(model="any", input=given, **options)
        count = 1 if given in (TEXTS[0], ids[0]) else 3
        assert_near([item.embedding for item in reply.data], expected[:count])
        assert (reply.model, [item.index for item in reply.data]) == ("any", list(range(count)))
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids[:count]))
    reply = server.openai.embeddings.create(model="any", input=TEXTS, dimensions=8, **options)
    assert_near([item.embedding for item in reply.data], torch.nn.functional.normalize(expected[:, :8]))


def test_encode(embedder):
    server, ids, expected = embedder
    one = server.http.post("/encode", json={"text": TEXTS[0], "rid": "mine"}).json()
    assert (one["meta_info"]["id"], one["meta_info"]["prompt_tokens"]) == ("mine", len(ids[0]))
    many = server.http.post("/encode", json={"input_ids": ids}).json()
    assert_near([result["embedding"] for result in (one, *many)], expected[[0, 0, 1, 2]])


def test_a_batch_of_embeddings(embedder):
    server, _, expected = embedder
    lines = [json.dumps({"custom_id": str(i), "body": {"input": given}}) for i, given in enumerate([TEXTS, []])]
    file = server.openai.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch")
    name = server.openai.batches.create(input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h").id
    wait_for(lambda: server.openai.batches.retrieve(name).status == "completed")
    batch = server.openai.batches.retrieve(name)
    reply = json.loads(server.openai.files.content(batch.output_file_id).text)["response"]["body"]
    assert_near([item["embedding"] for item in reply["data"]], expected)
    assert json.loads(server.openai.files.content(batch.error_file_id).text)["error"]["param"] == "input"


def test_the_server_reports_on_itself_and_wants_its_key(embedder):
    server, ids, _ = embedder

    def count(name):
        lines = server.http.get("/metrics").text.splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"sglang:{name}_total"))

    names = "prompt_tokens", "num_requests", "generation_tokens"
    before = [count(name) for name in names]
    server.http.post("/encode", json={"text": TEXTS})
    assert [count(name) - was for name, was in zip(names, before, strict=True)] == [sum(map(len, ids)), 3, 0]
    assert server.http.get("/health_generate").status_code == 200
    assert server.http.get("/model_info").json()["is_generation"] is False
    assert server.http.get("/server_info").json()["max_req_input_len"] == 66
    for path in "/encode", "/classify", "/v1/embeddings":
        assert httpx.post(server.url + path, json={}).status_code == 401


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("input", [None, 5, {}, [], [[]], ["a", 1], [1, "a"], [-1], [1.5], "x" * 65, [""] * 8193, [{"image": "x"}]]),
        ("dimensions", [0, 65, "8"]),
        ("encoding_format", ["int8"]),
        ("lora_path", ["x"]),
        ("rid", [["one", "too many"]]),
    ],
)
def test_bad_embedding_requests(embedder, field, values):
    for value in values:
        assert refused(embedder[0], "/v1/embeddings", {"input": "Hi", field: value})["param"] == field


def test_ids_of_another_vocabulary_get_a_hint(embedder):
    assert "check_embedding_ctx_length" in refused(embedder[0], "/v1/embeddings", {"input": [[9906]]})["message"]


def test_each_model_refuses_the_work_of_the_others(embedder, server):
    body = {"text": "Hi", "prompt": "Hi", "input": "Hi", "messages": HI, "query": "a", "documents": ["b"]}
    for path in "/generate", "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/score":
        assert "cannot generate" in refused(embedder[0], path, body)["message"]
    del body["messages"]
    for path in "/v1/classify", "/v1/rerank":
        assert "gives embeddings" in refused(embedder[0], path, body)["message"]
    for path in "/encode", "/classify", "/v1/embeddings", "/v1/classify":
        assert "--is-embedding" in refused(server, path, body)["message"]
    assert "serve a cross-encoder" in refused(server, "/v1/rerank", body)["message"]


@pytest.mark.slow
def test_rerank(reranker):
    server, logits = reranker
    body = {"query": "Who?", "documents": [*TEXTS[:2], {"text": "Nobody"}, "Somebody else"]}
    documents = [*TEXTS[:2], "Nobody", "Somebody else"]
    scores, order = logits([("Who?", document) for document in documents]).sort(descending=True)
    ranked = server.http.post("/v1/rerank", json=body).json()
    assert_near([item["score"] for item in ranked], scores)
    assert [(item["index"], item["document"]) for item in ranked] == [(i, documents[i]) for i in order.tolist()]
    (best,) = server.http.post("/v1/rerank", json={**body, "top_n": 1, "return_documents": False}).json()
    assert (best["index"], best.keys()) == (order[0], {"score", "index", "meta_info"})
    for field, value in ("documents", []), ("documents", ["x" * 66]), ("documents", [1]), ("query", 1), ("top_n", 0):
        assert refused(server, "/v1/rerank", {**body, field: value})["param"] == field


@pytest.mark.slow
@pytest.mark.parametrize("route", ["/rerank", "/v2/rerank"])
def test_rerank_as_open_webui_asks_for_it(reranker, route):
    server, logits = reranker
    body = {"model": "reranker", "query": "Who?", "documents": TEXTS[:2], "top_n": 2}
    scores, order = logits([("Who?", document) for document in TEXTS[:2]]).sigmoid().sort(descending=True)
    results = server.http.post(route, json=body).json()["results"]
    assert_near([item["relevance_score"] for item in results], scores)
    assert [(item["index"], item["document"]["text"]) for item in results] == [(i, TEXTS[i]) for i in order.tolist()]
    for side, pair in ("right", ("Who?", "abcdefg")), ("left", ("Who?", "tuvwxyz")):
        cut = {"documents": ["abcdefg" + "-" * 99 + "tuvwxyz"], "truncate_prompt_tokens": 14, "truncation_side": side}
        (result,) = server.http.post(route, json=body | cut).json()["results"]
        assert_near([result["relevance_score"]], logits([pair]).sigmoid())


@pytest.mark.slow
def test_classify_with_one_label(reranker):
    server, logits = reranker
    raw = server.http.post("/classify", json={"text": TEXTS}).json()
    assert_near([item["embedding"] for item in raw], logits(TEXTS)[:, None])
    data = server.http.post("/v1/classify", json={"input": TEXTS}).json()["data"]
    assert_near([item.pop("probs") for item in data], logits(TEXTS)[:, None].sigmoid())
    assert data == [{"index": index, "label": "relevant", "num_classes": 1} for index in range(3)]
    assert refused(server, "/classify", {"text": "Hi", "dimensions": 1})["param"] == "dimensions"


def test_ollamas_client_gets_the_same_embeddings(embedder):
    server, ids, expected = embedder
    reply = server.ollama.embed("m", TEXTS)
    assert_near(reply.embeddings, expected)
    assert_near([server.ollama.embeddings("m", TEXTS[0]).embedding], expected[:1])
    assert_near(
        server.ollama.embed("m", TEXTS, dimensions=4).embeddings, torch.nn.functional.normalize(expected[:, :4])
    )
    assert reply.prompt_eval_count == sum(map(len, ids))
    assert server.ollama.embed("m", "a" * 500).prompt_eval_count == server.ollama.ps().models[0].context_length
    assert server.http.post("/api/embed", json={"input": "a" * 500, "truncate": False}).status_code == 400
    assert server.http.post("/api/embeddings", json={"input": ["a", "b"]}).json()["error"].startswith("input: ")
    assert server.ollama.show("m").capabilities == ["embedding"]
