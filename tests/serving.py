"""A real `radixlm serve`, on a port of its own."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cached_property

import httpx
import psutil

KEY = "secret"
LAUNCHER = ("-m", "radixlm.launch_server")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def events(response):
    """The JSON events of a stream, which must end properly."""
    rest = b""
    for chunk in response.iter_bytes():  # `iter_lines` would also split at a U+0085 or U+2028 in the text
        *lines, rest = (rest + chunk).split(b"\n")
        for line in filter(None, lines):
            if line == b"data: [DONE]":
                return
            yield json.loads(line.removeprefix(b"data: "))
    raise AssertionError("the stream just ended")


class Server:
    def __init__(self, process, port, log, authority, has_children):
        self.process = process
        self.port = port
        self.url = f"{'https' if authority else 'http'}://127.0.0.1:{port}"
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, verify=authority or True)
        self.worker = wait_for(psutil.Process(process.pid).children)[0] if has_children else None
        self._log = log

    @cached_property
    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    @cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=KEY, max_retries=0)

    @cached_property
    def ollama(self):
        import ollama

        return ollama.Client(self.url, headers={"Authorization": f"Bearer {KEY}"}, trust_env=False)

    def close(self):
        for name in vars(self).keys() & {"http", "openai", "anthropic", "ollama"}:
            getattr(self, name).close()

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def health(self):
        assert self.process.poll() is None, self.log()
        return self.http.get("/health").status_code

    def generate(self, **body):
        response = self.http.post("/generate", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    @contextmanager
    def stream(self, path="/generate", **body):
        with self.http.stream("POST", path, json={**body, "stream": True}) as response:
            assert response.status_code == 200, response.read()
            yield events(response)

    def num_requests(self):
        return self.http.get("/get_load").json()[0]["num_reqs"]


@contextmanager
def serve(model, *flags, wait=True, authority=None, has_children=True, key=KEY, program=LAUNCHER):
    """`authority` is the SSL context that trusts the server, if its flags turn TLS on."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, *program, *(["--model-path", model] if model else []), "--port", port]
    command += ["--api-key", key] if key else []
    env = {**os.environ, "OMP_NUM_THREADS": "1"}  # threads that spin on each other crawl when the cores are shared
    with (
        tempfile.TemporaryFile("a+") as log,
        tempfile.TemporaryDirectory() as home,  # for the default storage folder
        subprocess.Popen(map(str, [*command, *flags]), stderr=log, env=env, cwd=home) as process,
    ):
        server = None
        try:
            server = Server(process, port, log, authority, has_children)
            if wait:
                wait_for(lambda: server.health() == 200)
            yield server
        finally:
            process.kill()
            if server:
                server.close()
            if server and server.worker:
                with suppress(psutil.NoSuchProcess):
                    server.worker.kill()
