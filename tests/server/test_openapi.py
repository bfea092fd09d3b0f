import pytest
from jsonschema import Draft202012Validator

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def document(server):
    return server.http.get("/openapi.json").json()


def test_every_route_that_reads_a_body_describes_it(document):
    posts = {path: methods["post"] for path, methods in document["paths"].items() if "post" in methods}
    bare = {path for path, post in posts.items() if "requestBody" not in post and not path.endswith("/cancel")}
    assert bare == {"/flush_cache", "/continue_generation", "/stop_profile", "/unload_model"}
    for schema in document["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)


@pytest.mark.parametrize(
    ("path", "body", "faults"),
    [
        ("/generate", {"input_ids": [[1]], "sampling_params": {"max_new_tokens": 1}}, {"sampling_params": {"n": 0}}),
        ("/v1/completions", {"prompt": ["Hi"], "max_tokens": 1}, {"prompt": {}, "top_p": 2, "seed": "x"}),
        ("/v1/chat/completions", {"messages": HI, "max_tokens": 1}, {"messages": [], "stop": 1, "rid": 1}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1}, {"input": 1}),
        ("/v1/messages", {"messages": HI, "max_tokens": 1}, {"max_tokens": -1}),
        ("/v1/score", {"items": ["Hi"], "label_token_ids": [1]}, {"label_token_ids": []}),
    ],
)
def test_the_schema_and_the_route_agree(server, document, path, body, faults):
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = Draft202012Validator({**schema, "components": document["components"]})
    assert (validator.is_valid(body), server.http.post(path, json=body).status_code) == (True, 200)
    for field, value in faults.items():
        bad = {**body, field: value}
        assert (validator.is_valid(bad), server.http.post(path, json=bad).status_code) == (False, 400)
