"""A client that stalls, leaves or sends much holds up nobody else. benchmarks/isolation.py times the same."""

import asyncio
import json
import socket
import threading
from collections import Counter

import crowds
import pytest
import uvicorn
from uvicorn.server import ServerState

from radixlm.cancellation import Budget
from radixlm.config import ServerArgs
from radixlm.engine.frontend import Frontend
from radixlm.server import bodies, connections, tokenization
from radixlm.server.app import create_app
from radixlm.server.connections import BoundedProtocol
from radixlm.server.served_models import LIMITS

HUGE = "水" * 400_000
MIB = 1 << 20


@pytest.fixture(scope="module")
def app(tiny_llama):
    app = create_app(args := ServerArgs(model_path=tiny_llama))
    app.state.puppet = crowds.Puppet(1 << 21)
    app.state.models.only.frontend = Frontend(args, app.state.puppet, LIMITS)
    yield app
    app.state.models.only.frontend.close()


class Client:
    """One call of the application, whose body comes when the test says."""

    def __init__(self, app, path="/tokenize", **fields):
        self._incoming, self._sent = asyncio.Queue(), []
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
        scope["client"] = "127.0.0.1", 1  # admin routes serve only this machine
        self.task = asyncio.create_task(app(scope, self._incoming.get, self._write))
        if fields:
            self.send(json.dumps(fields, ensure_ascii=False).encode(), is_last=True)

    def send(self, data, is_last=False):
        self._incoming.put_nowait({"type": "http.request", "body": data, "more_body": not is_last})

    def leave(self):
        self._incoming.put_nowait({"type": "http.disconnect"})

    async def reply(self):
        await asyncio.wait_for(self.task, 60)
        return self._sent[0]["status"], json.loads(b"".join(message.get("body", b"") for message in self._sent))

    async def _write(self, message):
        self._sent.append(message)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


class Gate:
    """Stands in for the tokenizers library. It notes each long text, and holds it until it is opened."""

    def __init__(self, backend):
        self._backend, self.opened, self.seen = backend, threading.Event(), []

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def encode_batch_fast(self, texts, **options):
        if len(texts[0]) > 50_000:
            self.seen.append(texts[0])
            assert self.opened.wait(120)
        return self._backend.encode_batch_fast([text[:9] for text in texts], **options)


@pytest.fixture
def gate(app, monkeypatch):
    tokenizer = app.state.models.only.frontend.tokenizer
    monkeypatch.setattr(tokenizer, "backend", gate := Gate(tokenizer.backend))
    yield gate
    gate.opened.set()


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/tokenize", {"prompt": HUGE}),
        ("/generate", {"text": HUGE}),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": HUGE}]}),
        ("/v1/score", {"query": HUGE[:20_000] + "a" * 40_000, "items": ["a"] * 99, "label_token_ids": [1]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_long_texts_hold_up_no_other_and_are_dropped_with_their_clients(app, gate, path, fields):
    async def main():
        clients = [Client(app, path, **fields) for _ in range(6)]
        await until(lambda: gate.seen)
        assert (await Client(app, prompt="Hi").reply())[1]["count"] == 2
        for client in clients:
            client.leave()
        assert [(await client.reply())[0] for client in clients] == [503] * 6  # while the library is still busy
        gate.opened.set()
        assert (await Client(app, prompt="a" + HUGE).reply())[0] == 200

    asyncio.run(main())
    assert len(gate.seen) <= 5 if path == "/v1/score" else len(gate.seen) == 2


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/generate", {"text": ["a", "b"], "sampling_params": {"n": 2}}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "n": 4}),
        ("/v1/score", {"query": "a", "items": list("bcde"), "label_token_ids": [1]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_scheduler_is_told_which_requests_are_of_one_call(app, path, fields):
    async def main():
        clients = [Client(app, path, **fields) for _ in range(2)]
        await until(lambda: len(commands) == 8)
        requests = commands[:]
        for client in clients:
            client.task.cancel()
        return requests

    (commands := app.state.puppet.commands).clear()
    requests = asyncio.run(main())
    assert [request.index for request in requests] == [0, 1, 2, 3] * 2
    assert list(Counter(request.call for request in requests).values()) == [4, 4]


def test_a_few_long_tokens_cannot_ask_for_a_huge_text(app, monkeypatch):
    async def status(tokens):
        return (await Client(app, "/detokenize", tokens=tokens).reply())[0]

    monkeypatch.setattr(tokenization, "MAX_DECODED_CHARS", 100)
    rows = [64] * 100, [257] * 10, [[257] * 10, [64]]  # token 257 has ten characters
    assert [asyncio.run(status(tokens)) for tokens in rows] == [200, 200, 400]


def test_stalled_bodies_share_a_budget_that_spares_small_ones(app, monkeypatch):
    monkeypatch.setattr(bodies, "_memory_budget", Budget(MIB, "bodies in memory"))
    monkeypatch.setattr(bodies, "_total_budget", Budget(3 * MIB, "bodies"))
    spilled, rollover = set(), bodies.SpooledTemporaryFile.rollover
    monkeypatch.setattr(bodies.SpooledTemporaryFile, "rollover", lambda file: spilled.add(file) or rollover(file))

    async def stall():
        client = Client(app)
        for part in b'{"prompt": "Hi"', b" " * (MIB // 2), b" " * (MIB // 2), b" ":
            client.send(part)
        await until(lambda: client.task.done() or client._incoming.empty())
        return client

    async def main():
        for _ in range(2):  # the second time shows that all was given back
            spilled.clear()
            first, second, third, refused = [await stall() for _ in range(4)]
            status, error = await refused.reply()
            assert (status, len(spilled)) == (503, 2) and "3 MiB of bodies" in error["message"]
            assert (await Client(app, prompt="Hi").reply())[0] == 200
            third.leave()
            assert (await third.reply())[0] == 400
            for client in first, second:
                client.send(b"}", is_last=True)
                assert (await client.reply())[1]["count"] == 2

    asyncio.run(main())


@pytest.mark.parametrize("path", ["/generate", "/open_session", "/start_profile"])
def test_a_body_that_stalls_or_trickles_is_cut_off(app, monkeypatch, path):
    monkeypatch.setattr(bodies, "MAX_STALL_SECONDS", 0.02)

    async def main():
        stalled, trickling = Client(app, path), Client(app, path)
        for client in stalled, trickling:
            client.send(b" " * MIB)  # which buys no more time than a little would
        async with asyncio.timeout(60):
            while not trickling.task.done():
                trickling.send(b" ")
                await asyncio.sleep(0.002)
        assert [(await client.reply())[0] for client in (stalled, trickling)] == [408, 408]

    asyncio.run(main())


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (b"", b""),
        (b"GET / HTTP/1.1\r\nHost: local", b""),
        (b"GET / HTTP/1.1\r\nX: " + b"a" * 70_000, b"over 64 KiB"),
        (b"POST / HTTP/1.1\r\nContent-Length: 80000\r\n\r\n" + b"a" * 70_000, b"done"),
    ],
    ids=["silent", "stalled headers", "endless headers", "a slow answer"],
)
def test_a_connection_with_no_request_to_answer_is_closed(sent, expected):
    async def answer(scope, receive, send):
        await asyncio.sleep(0.05)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"4")]})
        await send({"type": "http.response.body", "body": b"done"})

    async def main():
        config = uvicorn.Config(answer, log_config=None, timeout_keep_alive=60 if b"X:" in sent else 0.02)
        ours, theirs = socket.socketpair()
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MIB)
        reader, writer = await asyncio.open_connection(sock=theirs)
        writer.write(sent)
        protocol = BoundedProtocol(config, ServerState(), {})
        await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, ours)
        reply = await asyncio.wait_for(reader.read(), 30)
        writer.close()
        return reply

    reply = asyncio.run(main())
    assert reply.endswith(expected) and bool(reply) == bool(expected)


@pytest.mark.parametrize("reads", [False, True])
def test_a_reply_is_dropped_only_if_its_client_stops_reading(monkeypatch, reads):
    async def answer(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % size)]})
        await send({"type": "http.response.body", "body": bytes(size)})

    async def main():
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=theirs)
        writer.write(b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n")
        protocol = BoundedProtocol(uvicorn.Config(answer, log_config=None), state := ServerState(), {})
        await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, ours)
        await until(lambda: reads or not state.connections)
        reply = await asyncio.wait_for(reader.read(), 30)
        writer.close()
        return len(reply)

    size = 32 * MIB
    monkeypatch.setattr(connections, "MAX_UNREAD_SECONDS", 2 if reads else 0.02)
    assert (asyncio.run(main()) > size) == reads
