"""Walks the route table of an application whose model never loads, so that no route does anything."""

import asyncio
import re

import httpx
import pytest

from radixlm import ServerArgs
from radixlm.server import control, profile, weights
from radixlm.server.app import ROUTERS, create_app

PUBLIC = {"/health", "/health_generate", "/ping", "/ready", "/metrics", "/", "/page/x"}
UNKNOWN = [("GET", "/docs"), ("GET", "/health/x"), ("OPTIONS", "/new_route")]


def calls(*routers):
    routes = [route for router in routers for route in router.routes]
    return [(method, re.sub("{.*?}", "x", route.path)) for route in routes for method in route.methods]


EVERY = {path for _, path in calls(*ROUTERS) + UNKNOWN}
ADMIN = {path for _, path in calls(control.routes, profile.routes, weights.routes) + UNKNOWN}


def send(keys, requests, headers):
    async def walk():
        transport = httpx.ASGITransport(create_app(ServerArgs(model_path="none", **keys)))
        async with httpx.AsyncClient(transport=transport, base_url="http://test", headers=headers) as client:
            return [await client.request(*request) for request in requests]

    return asyncio.run(walk())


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


def test_a_preflight_needs_no_key():
    headers = {"Origin": "http://localhost", "Access-Control-Request-Method": "POST"}
    (reply,) = send({"api_key": "user"}, [("OPTIONS", "/generate")], headers)
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, "*")
