"""Walks the route table with keys, and as web pages and other machines: by headers and the scope's client address.

In a walk the model never loads, so a request that is let through does nothing, and gets any status but 403.
"""

import asyncio
import re
import select
import socket

import httpx
import pytest
from serving import serve

from radixlm import ServerArgs
from radixlm.server.admin import control, unloading, weights
from radixlm.server.app import ROUTERS, create_app

PUBLIC = {"/health", "/health_generate", "/ping", "/ready", "/metrics", "/", "/page/x"}
UNKNOWN = [("GET", "/docs"), ("GET", "/health/x"), ("OPTIONS", "/new_route")]


def calls(*routers):
    routes = [route for router in routers for route in router.routes]
    return [(method, re.sub("{.*?}", "x", route.path)) for route in routes for method in route.methods]


EVERY = {path for _, path in calls(*ROUTERS) + UNKNOWN}
ADMIN = {path for _, path in calls(control.routes, weights.routes, unloading.routes) + UNKNOWN}
CHROME = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0"}
EVERYWHERE = {"host": "0.0.0.0"}
REMOTE = "192.0.2.7"
# All that another machine may call on a server with no key. A route joins this list only if it reads no path, writes
# to no folder and connects to no address that the client chooses, and cannot stop other clients' requests.
OPEN_TO_ALL = PUBLIC | set(
    """
    /generate /encode /classify /open_session /close_session /tokenize /detokenize /tokenizer_info /openapi.json /live
    /parse_function_call /separate_reasoning /model_info /get_model_info /server_info /get_server_info /get_load
    /weight_version /get_weight_version /flush_cache /abort_request
    /v1/completions /v1/chat/completions /v1/models /v1/models/x /v1/loads /v1/tokenize /v1/detokenize
    /v1/embeddings /v1/classify /v1/rerank /rerank /v2/rerank /v1/score /v1/messages /v1/messages/count_tokens
    /v1/responses /v1/responses/input_tokens /v1/responses/x /v1/responses/x/cancel
    /v1/files /v1/files/x /v1/files/x/content /v1/batches /v1/batches/x /v1/batches/x/cancel
    /v1/audio/transcriptions /v1/audio/translations
    /api/chat /api/generate /api/embed /api/embeddings /api/tags /api/show /api/ps /api/version
    """.split()  # noqa: SIM905
)
LOCAL_ONLY = EVERY - OPEN_TO_ALL


@pytest.fixture(scope="module")
def decode_server(checkpoint):
    with serve(checkpoint, "--disaggregation-mode", "decode", "--max-total-tokens", 1024, key=None) as server:
        yield server


def send(settings, requests, headers, peer="127.0.0.1", **options):
    async def walk():
        transport = httpx.ASGITransport(create_app(ServerArgs(model_path="none", **settings)), client=(peer, 1))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:30000", headers=headers) as client:
            return [await client.request(*request, **options) for request in requests]

    return asyncio.run(walk())


def forbidden(settings, headers, flag, peer="127.0.0.1"):
    """The paths that answer 403. Each refusal must name the flag."""
    replies = [reply for reply in send(settings, calls(*ROUTERS) + UNKNOWN, headers, peer) if reply.status_code == 403]
    assert all(flag in str(reply.json()["error"]) for reply in replies)
    return {reply.url.path for reply in replies}


@pytest.mark.parametrize(
    ("keys", "offer", "refused", "status"),
    [
        ({}, "", set(), None),
        ({"api_key": "user"}, "", EVERY - PUBLIC, 401),
        ({"api_key": "user"}, "user", set(), None),
        ({"admin_api_key": "admin"}, "", ADMIN, 401),
        ({"admin_api_key": "admin"}, "admin", set(), None),
        ({"api_key": "user", "admin_api_key": "admin"}, "use", EVERY - PUBLIC, 401),
        ({"api_key": "user", "admin_api_key": "admin"}, "user", ADMIN, 403),
        ({"api_key": "user", "admin_api_key": "admin"}, "admin", set(), None),
    ],
)
def test_each_key_opens_its_own_routes(keys, offer, refused, status):
    requests = calls(*ROUTERS) + UNKNOWN
    for headers in {"Authorization": f"Bearer {offer}"}, {"x-api-key": offer}:
        found = {(reply.url.path, reply.status_code) for reply in send(keys, requests, headers)}
        assert {pair for pair in found if pair[1] in (401, 403)} == {(path, status) for path in refused}


def test_a_refusal_has_the_shape_that_its_clients_read():
    native, openai = send({"api_key": "user"}, [("POST", "/generate"), ("GET", "/v1/models")], {})
    assert native.json()["error"] == "Unauthorized"
    assert "Bearer KEY" in openai.json()["error"]["message"]


@pytest.mark.parametrize(
    ("settings", "peer", "headers", "paths"),
    [
        ({}, REMOTE, {}, LOCAL_ONLY),
        ({}, "2001:db8::1", {"Host": "gpu-7:30000"}, LOCAL_ONLY),
        ({}, REMOTE, {"X-Forwarded-For": "127.0.0.1", "Authorization": "Bearer "}, LOCAL_ONLY),
        ({}, "127.0.0.1", {"X-Forwarded-For": "127.0.0.1"}, LOCAL_ONLY),  # as uvicorn may have rewritten the last one
        ({}, "127.0.0.1", {"Forwarded": f"for={REMOTE}"}, LOCAL_ONLY),
        ({}, "127.0.0.1", {"Host": "llm.example"}, LOCAL_ONLY),  # a proxy on this machine
        ({}, "127.0.0.1", {}, set()),
        ({}, "::1", {"Host": "[::1]:30000"}, set()),
        ({"network_is_trusted": True}, REMOTE, {"Host": "gpu-7:30000"}, set()),
        ({"api_key": "k"}, REMOTE, {"x-api-key": "k"}, set()),
        ({"admin_api_key": "k"}, REMOTE, {"x-api-key": "k"}, set()),
    ],
)
def test_other_machines_cannot_control_a_server_with_no_key(settings, peer, headers, paths):
    assert {"/update_weights_from_disk", "/start_profile", "/init_weights_update_group", "/new_route"} <= LOCAL_ONLY
    assert forbidden(EVERYWHERE | settings, headers, "--network-is-trusted", peer) == paths


def test_a_trusted_network_does_not_replace_a_key():
    settings = {"network_is_trusted": True, "admin_api_key": "k"}
    assert send(settings, [("POST", "/start_profile")], {}, REMOTE)[0].status_code == 401


def test_another_machine_cannot_abort_everything():
    def status(peer, **body):
        return send(EVERYWHERE, [("POST", "/abort_request")], {}, peer, json=body)[0].status_code

    assert status(REMOTE, abort_all=True) == 403
    assert status(REMOTE, rid="own") == status("127.0.0.1", abort_all=True) == 503


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"text": "Hi"}),
        ("/v1/completions", {"prompt": "Hi", "stream": True}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/responses", {"input": "Hi", "background": True}),
    ],
)
def test_another_machine_cannot_make_a_decode_server_connect_to_its_own_ports(decode_server, path, body):
    with socket.create_server(("127.0.0.1", 0)) as target:
        body |= {"bootstrap_host": "localhost", "bootstrap_port": target.getsockname()[1], "bootstrap_room": 1}
        reply = httpx.post(decode_server.url + path, json=body, headers={"X-Forwarded-For": REMOTE})
        assert (reply.status_code, "--network-is-trusted" in reply.text) == (403, True)
        assert not select.select([target], [], [], 0.1)[0]


@pytest.mark.parametrize(
    ("settings", "headers", "paths"),
    [
        ({}, {"Origin": "https://other.example", "Content-Type": "text/plain"}, EVERY),  # a form, with no preflight
        ({}, {"Origin": "null"}, EVERY),
        ({}, {"Origin": "http://127.0.0.1:8888", "Sec-Fetch-Site": "same-site"}, EVERY),
        ({}, {"Origin": "http://127.0.0.1:30000.other.example"}, EVERY),
        ({"allowed_origins": ["https://app.example"]}, {"Origin": "http://app.example"}, EVERY),
        ({"network_is_trusted": True, **EVERYWHERE}, {"Origin": "https://other.example"}, EVERY),
        ({}, {"Sec-Fetch-Site": "cross-site"}, EVERY - PUBLIC),  # an image or a link
        # Browsers send no Sec-Fetch-Site to a plain HTTP address that is not loopback, such as 0.0.0.0.
        ({}, {"Host": "0.0.0.0:30000"}, ADMIN | {"/open_session", "/close_session"}),
        ({}, {"Sec-Fetch-Site": "none"}, set()),  # the address bar
        ({}, {"Origin": "http://127.0.0.1:30000"}, set()),  # the live page
        ({}, {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"}, set()),  # the same, behind a proxy
        ({"allowed_origins": ["https://App.example:443/"]}, {"Origin": "https://app.example"}, set()),
        ({"allowed_origins": ["*"]}, {"Origin": "null", "Sec-Fetch-Site": "cross-site"}, set()),
    ],
)
def test_only_listed_pages_can_call_the_server(settings, headers, paths):
    assert forbidden(settings, CHROME | headers, "--allowed-origins") == paths


def test_cors_answers_listed_origins_and_needs_no_key():
    def preflight(origin, **settings):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
        (reply,) = send({"api_key": "k", **settings}, [("OPTIONS", "/generate")], headers)
        return reply.status_code, reply.headers.get("access-control-allow-origin")

    listed = {"allowed_origins": ["http://localhost:3000"]}
    assert preflight("http://localhost:3000", **listed) == (200, "http://localhost:3000")
    assert preflight("http://localhost:3001", **listed) == preflight("http://localhost:3000") == (403, None)
    (reply,) = send({"api_key": "k", **listed}, [("POST", "/generate")], {"Origin": "http://localhost:3000"})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (401, "http://localhost:3000")


@pytest.mark.parametrize(
    ("settings", "served", "foreign"),
    [
        ({}, "localhost LOCALHOST:1 a.localhost 127.0.0.2 [::1]:8 0.0.0.0:1", f"a.example {REMOTE} a@localhost [ :"),
        ({"host": "localhost"}, "127.0.0.1", "localhost.example 127.0.0.1.example"),
        ({"host": "::1", "allowed_hosts": ["LLM.example:443"]}, "llm.example llm.example.:8 localhost", "a.example"),
        ({"allowed_hosts": ["*"]}, "a.example", ""),
        (EVERYWHERE, f"a.example {REMOTE}", ""),
        ({**EVERYWHERE, "allowed_hosts": ["llm.example"]}, f"llm.example {REMOTE} localhost", "a.example"),
    ],
)
def test_a_foreign_host_is_refused(settings, served, foreign):
    for host in served.split() + foreign.split():
        (reply,) = send(settings, [("GET", "/")], {"Host": host})
        assert reply.status_code == (403 if host in foreign.split() else 200), host


def test_a_page_that_rebinds_its_domain_is_refused():
    page = CHROME | {"Host": "other.example:30000", "Origin": "http://other.example:30000"}
    assert forbidden({}, page, "--allowed-hosts") == EVERY
    assert forbidden({"api_key": "EMPTY"}, page | {"x-api-key": "EMPTY"}, "--allowed-hosts") == EVERY
    assert forbidden({"network_is_trusted": True, **EVERYWHERE}, page, "--allowed-hosts") >= LOCAL_ONLY


def test_a_program_with_the_key_may_use_any_host_name():
    assert forbidden({"api_key": "k"}, {"Host": "llm.example", "x-api-key": "k"}, "") == set()
