"""The rerank routes of a model that generates, and scores a document by answering "yes" or "no"."""

import pytest
from serving import serve
from tiny import load_oracle, make_checkpoint, oracle_logprobs
from transformers import AutoTokenizer

from radixlm import Engine

HEAD, TAIL = '<|im_start|>Say "yes" or "no". Task: {}\nQuery: {}\nDocument: ', "<|im_end|>\nAnswer:"
FIRST = "messages | selectattr('role', 'eq', '%s') | map(attribute='content') | first"
BY_ROLE = FIRST % "system" + " | default('search')", FIRST % "query", FIRST % "document"
BY_INDEX = "instruct | default('search')", "messages[0].content", "messages[1].content"
DOCUMENTS = ["A cat", "", "Berlin is a city on the Spree"]


def write_template(path, expressions):
    task, query, document = ("{{ " + expression + " }}" for expression in expressions)
    path.write_text(HEAD.format(task, query) + document + TAIL)
    return path


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The folder, and transformers' score for a document."""
    folder = make_checkpoint(tmp_path_factory.mktemp("reranker"), "qwen3", vocab_size=260)
    tokenizer, model = AutoTokenizer.from_pretrained(folder), load_oracle(folder)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    write_template(folder / "chat_template.jinja", BY_ROLE)

    def score(document, task="search", num_tokens=512):
        ids, tail = tokenizer.encode(HEAD.format(task, "Where?") + document), tokenizer.encode(TAIL)
        logprobs = oracle_logprobs(model, ids[: num_tokens - len(tail)] + tail)[-1]
        return logprobs[tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0].item()

    return folder, score


def test_routes(checkpoint):
    folder, score = checkpoint
    body = {"query": "Where?", "documents": DOCUMENTS}
    with serve(folder, "--dtype", "float32") as server:
        for fields, options in [
            ({}, {}),
            ({"instruct": "maps"}, {"task": "maps"}),
            ({"truncate_prompt_tokens": 72}, {"num_tokens": 72}),
        ]:
            expected = [score(document, **options) for document in DOCUMENTS]
            ranked = server.http.post("/v1/rerank", json=body | fields).json()
            assert [each["score"] for each in ranked] == pytest.approx(sorted(expected, reverse=True), abs=1e-4)
            results = server.http.post("/rerank", json=body | fields).json()["results"]
            scores = {each["index"]: each["relevance_score"] for each in results}
            assert scores == pytest.approx(dict(enumerate(expected)), abs=1e-4)
        assert max(each["meta_info"]["prompt_tokens"] for each in ranked) == 72
        assert all(each["meta_info"]["cached_tokens"] for each in ranked)

        for fields, field in [
            ({"documents": ["x" * 600]}, "documents"),
            ({"documents": [""] * 9000}, "documents"),
            ({"truncate_prompt_tokens": 20}, "documents"),
            ({"truncation_side": "left"}, "truncation_side"),
        ]:
            response = server.http.post("/v1/rerank", json=body | fields)
            assert (response.status_code, response.json()["error"]["param"]) == (400, field)


def test_the_engine_with_a_template_that_goes_by_index(checkpoint, tmp_path):
    folder, score = checkpoint
    template = write_template(tmp_path / "reranker.jinja", BY_INDEX)
    with Engine(model_path=folder, chat_template=str(template), dtype="float32", max_total_tokens=512) as engine:
        results = engine.rerank([["Where?", document] for document in DOCUMENTS])
    assert [result["embedding"] for result in results] == pytest.approx(list(map(score, DOCUMENTS)), abs=1e-4)
