"""A newcomer's slips are answered with what to write instead."""

from types import SimpleNamespace

import pytest

from radixlm import ServerArgs, StartupError
from radixlm.server import service
from radixlm.server.served_models import ServedModels
from radixlm.text.tokenizer import Tokenizer


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "advice"),
    [
        ("POST", "/chat/completions", {}, 404, "did you mean /v1/chat/completions?"),
        ("POST", "/v1/v1/messages", {}, 404, "did you mean /v1/messages?"),
        ("POST", "/predict/now", {}, 404, "/openapi.json lists them"),
        ("GET", "/v1/chat/completions", None, 405, "does not take GET"),
        ("POST", "/v1/chat/completions", {"prompt": "a"}, 400, "messages: is required"),
        ("POST", "/generate", {"text": "a", "sampling_params": {"max_tokens": 1}}, 400, "mean max_new_tokens?"),
    ],
)
def test_the_message_names_the_fix(server, method, path, body, status, advice):
    response = server.http.request(method, path, json=body)
    assert response.status_code == status
    assert advice in response.json()["error"]["message"]


def test_a_folder_that_is_no_checkpoint_is_not_blamed_on_its_tokenizer(tmp_path):
    with pytest.raises(StartupError, match=r"has no config\.json"):
        Tokenizer(ServerArgs(model_path=tmp_path))


@pytest.mark.parametrize(
    ("host", "keys", "warning"),
    [
        ("0.0.0.0", {"network_is_trusted": True}, "can use and control this server"),
        ("0.0.0.0", {}, "can use this server"),
        ("::", {"admin_api_key": "k"}, "can use this server"),
        ("0.0.0.0", {"api_key": "k"}, None),
        ("127.0.0.1", {}, None),
    ],
)
def test_a_server_that_anyone_can_use_says_so(host, keys, warning, monkeypatch):
    """Nothing listens here."""
    warnings = []
    monkeypatch.setattr(service.logger, "warning", lambda text, *values: warnings.append(text % values))
    frontend = SimpleNamespace(tokenizer=None, ready=SimpleNamespace(pooling=None, speech=None))
    unstarted = SimpleNamespace(_args=ServerArgs(model_path="m", **keys), config=SimpleNamespace(is_ssl=False))
    unstarted._models = ServedModels(unstarted._args)
    service.Service._announce(unstarted, frontend, host, 1)
    assert [warning in each for each in warnings] == ([True] if warning else [])
