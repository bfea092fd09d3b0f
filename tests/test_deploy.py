"""The files in deploy/ must go on agreeing with the server."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from radixlm.cli import parse
from radixlm.config import resolve
from radixlm.server import status
from radixlm.server.keys import PUBLIC_PATHS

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


@pytest.mark.parametrize("name", COMMANDS)
def test_the_server_accepts_the_flags(name, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text("api-key: secret")
    line = re.sub(r"[~/][\w/-]*keys\.yaml", str(keys), re.sub(r"\$(\{.*?\}|\w+)", "2", COMMANDS[name]))
    command, options = parse(shlex.split(line)[1:])
    args, notices = resolve(options)
    assert (command, args.host, notices) == ("serve", "0.0.0.0", [])
    assert f"EXPOSE {args.port}" in DOCKERFILE
    assert args.api_key or name == "compose"


@pytest.mark.parametrize("probe", ["startupProbe", "readinessProbe", "livenessProbe"])
def test_a_probe_needs_no_key_and_waits_for_the_answer(probe):
    assert CONTAINER[probe]["httpGet"]["path"] in {route.path for route in status.routes.routes} & PUBLIC_PATHS
    assert CONTAINER[probe]["timeoutSeconds"] > resolve({"model": "m"})[0].health_check_timeout
