import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from routes import ENGINE, ROUTES, Client
from serving import is_gone, serve, wait_for

ENDLESS = {"text": "Hi", "sampling_params": {"max_new_tokens": None, "ignore_eos": True}}
SMALL = "--max-total-tokens", "131072"


def failure(*arguments):
    """The one line that a server leaves when it cannot start."""
    command = [sys.executable, "-m", "radixlm", "serve", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def test_the_ready_line_gives_the_address(server):
    assert f"The server is fired up and ready to roll! Serving Org/Tiny at {server.url}" in server.log()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_the_worker_loads_torch(server):
    loaded = ["libtorch" in Path(f"/proc/{pid}/maps").read_text() for pid in (server.process.pid, server.worker.pid)]
    assert loaded == [False, True]


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in failure("any", "--port", port)


def test_a_missing_model_is_named(tmp_path):
    assert "missing' is not a folder" in failure(tmp_path / "missing", "--port", 0)


@pytest.mark.slow
def test_the_workers_refusal_is_passed_on(checkpoint, tmp_path):
    assert "config.json" in failure(tmp_path, "--tokenizer-path", checkpoint, "--port", 0)


def test_it_is_unhealthy_while_loading_and_leaves_no_orphan(checkpoint):
    with serve(checkpoint, *SMALL, wait=False) as server:
        assert wait_for(lambda: "radixlm.engine.core" in server.worker.cmdline())  # until then its parent waits too
        server.worker.suspend()
        assert server.health() == server.http.post("/generate", json=ENDLESS).status_code == 503
        server.process.kill()
        server.worker.resume()
        assert wait_for(lambda: is_gone(server.worker), seconds=20)


@pytest.mark.slow
def test_a_stuck_worker_is_a_503_then_an_error_and_an_exit(checkpoint):
    flags = "--health-check-timeout", "1", "--watchdog-timeout", "5"
    with serve(checkpoint, *SMALL, *flags) as server, server.stream(**ENDLESS) as events:
        server.worker.suspend()
        assert server.health() == 503
        *_, last = events
        assert "stuck" in last["error"]["message"]
        assert server.process.wait() == 1
        assert is_gone(server.worker)


@pytest.mark.slow
def test_a_stuck_worker_fails_those_who_wait_on_every_route(checkpoint):
    routes = [route for route in ROUTES if route.path != ENGINE and route.mode in ("whole", "stream")]
    with serve(checkpoint, *SMALL, "--watchdog-timeout", "10") as server, ThreadPoolExecutor(len(routes)) as threads:
        client = Client(server, None, lambda _: {"input_ids": [1]})
        asked = [
            threads.submit(client.ask, route, "Hi", {"max_new_tokens": 60_000, "ignore_eos": True}) for route in routes
        ]
        wait_for(lambda: server.num_requests() == len(routes))
        server.worker.suspend()
        assert ["the engine is stuck" in str(each.exception()) for each in asked] == [True] * len(routes)


@pytest.mark.slow
def test_killing_a_busy_server_ends_its_worker(checkpoint):
    with serve(checkpoint, *SMALL) as server, server.stream(**ENDLESS):
        server.process.kill()
        assert wait_for(lambda: is_gone(server.worker), seconds=20)


@pytest.mark.slow
def test_a_killed_worker_fails_its_streams_and_the_server(checkpoint):
    with (
        serve(checkpoint, *SMALL) as server,
        server.stream("/v1/completions", prompt="Hi", **exactly(60_000)) as events,
    ):
        server.worker.kill()
        *_, last = events
        assert last["error"]["code"] == 503
        assert server.process.wait() == 1
        assert "process was killed" in server.log().splitlines()[-1]


@pytest.mark.slow
def test_a_signal_lets_short_requests_finish_and_fails_the_rest(checkpoint):
    with (
        serve(checkpoint, *SMALL, "--shutdown-timeout", 4) as server,
        server.stream("/v1/completions", prompt="Hi", **exactly(60_000)) as long,
        server.stream("/v1/completions", prompt="Hi", **exactly(20)) as short,
    ):
        server.worker.terminate()
        server.process.terminate()
        wait_for(lambda: server.http.get("/ready").status_code == 503)
        assert (server.health(), server.http.post("/generate", json={"text": "Hi"}).status_code) == (200, 503)
        assert list(short)[-1]["choices"][0]["finish_reason"] == "length"
        assert "shutting down" in list(long)[-1]["error"]["message"]
        assert server.process.wait() == 0
        assert is_gone(server.worker)
        assert "POST '/v1/completions' 503" in server.log() and "or in 4 s" in server.log()


def test_deltas_request_logs_and_a_full_queue(checkpoint):
    flags = "--incremental-streaming-output --log-requests --max-running-requests 1 --max-queued-requests 1"
    body = {"text": "Hi", "sampling_params": {"temperature": 0, "max_new_tokens": 20, "ignore_eos": True}}
    with serve(checkpoint, *SMALL, *flags.split()) as server:
        whole = server.generate(**body, rid="two\nlines")
        with server.stream(**body) as events:
            deltas = list(events)
        assert "".join(delta["text"] for delta in deltas) == whole["text"]
        assert [token for delta in deltas for token in delta["output_ids"]] == whole["output_ids"]
        assert r"Request 'two\nlines' ended" in server.log()
        with server.stream(**ENDLESS):
            response = server.http.post("/generate", json={**body, "text": ["One", "Two"], "stream": True})
            assert (response.status_code, response.json()["object"]) == (503, "error")


def exactly(num_tokens):
    return {"max_tokens": num_tokens, "ignore_eos": True}
