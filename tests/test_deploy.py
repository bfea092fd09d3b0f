"""The files in deploy/ must go on agreeing with the server."""

import asyncio
import json
import re
import shlex
from pathlib import Path

import httpx
import pytest
import yaml

from radixlm.cli import parse
from radixlm.config import resolve
from radixlm.server import status
from radixlm.server.app import create_app
from radixlm.server.auth.middleware import PUBLIC_PATHS

ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.M)[1])


def read(name):
    return next(yaml.safe_load_all((ROOT / "deploy" / name).read_text()))


CONTAINER = read("kubernetes.yaml")["spec"]["template"]["spec"]["containers"][0]
COMMANDS = {
    "compose": shlex.join(ENTRYPOINT + read("compose.yaml")["services"]["gpu"]["command"]),
    "kubernetes": shlex.join(ENTRYPOINT + CONTAINER["args"]),
    "skypilot": read("skypilot.yaml")["run"].rpartition("/bin/")[2].replace("\\\n", ""),
}


def read_settings(name, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text("api-key: secret")
    line = re.sub(r"[~/][\w/-]*keys\.yaml", str(keys), re.sub(r"\$(\{.*?\}|\w+)", "2", COMMANDS[name]))
    command, options = parse(shlex.split(line)[1:])
    return command, *resolve(options)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_server_accepts_the_flags(name, tmp_path):
    command, args, notices = read_settings(name, tmp_path)
    assert (command, args.host, notices) == ("serve", "0.0.0.0", [])
    assert f"EXPOSE {args.port}" in DOCKERFILE
    assert args.api_key or name == "compose"


@pytest.mark.parametrize("probe", ["startupProbe", "readinessProbe", "livenessProbe"])
def test_a_probe_needs_no_key_and_waits_for_the_answer(probe):
    assert CONTAINER[probe]["httpGet"]["path"] in {route.path for route in status.routes.routes} & PUBLIC_PATHS
    assert CONTAINER[probe]["timeoutSeconds"] > resolve({"model": "m"})[0].health_check_timeout


@pytest.mark.parametrize(
    ("name", "host", "path", "is_served"),
    [
        *((name, "192.0.2.1:30000", path, True) for name in COMMANDS for path in ("/health", "/metrics", "/")),
        ("compose", "localhost:8000", "/v1/models", True),
        ("compose", "gpu:30000", "/v1/models", True),
        ("compose", "rebound.example:30000", "/v1/models", False),
        ("compose", "localhost:30000", "/start_profile", False),
        ("kubernetes", "radixlm.default.svc:30000", "/start_profile", True),
    ],
)
def test_probes_and_clients_from_outside_the_container(name, host, path, is_served, tmp_path):
    _, args, _ = read_settings(name, tmp_path)
    transport = httpx.ASGITransport(create_app(args), client=("192.0.2.7", 1))
    headers = {} if path in PUBLIC_PATHS else {"Authorization": "Bearer secret"}
    reply = asyncio.run(httpx.AsyncClient(transport=transport).get(f"http://{host}{path}", headers=headers))
    assert reply.status_code in ((200, 503) if is_served else (403,))  # 503, since no model is loaded
