"""A newcomer's slips are answered with what to write instead."""

import pytest


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "advice"),
    [
        ("POST", "/chat/completions", {}, 404, "did you mean /v1/chat/completions?"),
        ("POST", "/v1/v1/messages", {}, 404, "did you mean /v1/messages?"),
        ("POST", "/api/tags", {}, 404, "/openapi.json lists them"),
        ("GET", "/v1/chat/completions", None, 405, "does not take GET"),
        ("POST", "/v1/chat/completions", {"prompt": "a"}, 400, "messages: is required"),
        ("POST", "/generate", {"text": "a", "sampling_params": {"max_tokens": 1}}, 400, "mean max_new_tokens?"),
    ],
)
def test_the_message_names_the_fix(server, method, path, body, status, advice):
    response = server.http.request(method, path, json=body)
    assert response.status_code == status
    assert advice in response.json()["error"]["message"]
