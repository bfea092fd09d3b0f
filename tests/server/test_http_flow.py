"""Many clients, clients that stop reading, and input past the limits. benchmarks/load.py times the same."""

import asyncio
import gc
import json
import random
import resource
import tempfile
import tracemalloc
from collections import Counter
from unittest import mock

import crowds
import pytest
from serving import serve, wait_for
from soak.client import Reply, read_event
from soak.mix import CHAT, COMPLETIONS, GENERATE, ROUTES
from starlette.testclient import TestClient

from radixlm.config import ServerArgs
from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.prompts import PromptProcessor
from radixlm.errors import RequestError
from radixlm.server import http_flow, serialization
from radixlm.server.app import create_app
from radixlm.server.served_models import LIMITS
from radixlm.types import Abort, Finish, Logprob, Output, Request

CONTEXT = 50_000
SIZE = 3 << 20
EXCESSES = crowds.list_excesses(CONTEXT, SIZE)


@pytest.fixture(scope="module")
def app(tiny_llama):
    app = create_app(args := ServerArgs(model_path=tiny_llama))
    app.state.models.only.frontend = Frontend(args, puppet := crowds.Puppet(CONTEXT), LIMITS)
    app.state.puppet = puppet
    yield app
    app.state.models.only.frontend.close()


class Stream:
    """One call of the application, whose writes block unless `is_reading` is set."""

    def __init__(self, app, path, num_tokens, num_top=0):
        self.is_reading, self.bodies = asyncio.Event(), []
        self._path, self._router, self.commands = path, app.state.models.only.frontend.client, app.state.puppet.commands
        self._incoming = asyncio.Queue()
        body = json.dumps(crowds.make_body(path, "a", num_tokens, num_top)).encode()
        self._incoming.put_nowait({"type": "http.request", "body": body})
        self.commands.clear()
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
        self._task = asyncio.create_task(app(scope, self._incoming.get, self._write))

    async def generate(self, count, finish=None):
        while not (request := next((each for each in self.commands if isinstance(each, Request)), None)):
            assert not self._task.done()
            await asyncio.sleep(0.001)
        for number in range(1, count + 1):
            logprobs = request.logprobs and [Logprob.of(64, -1.0, [(-1.0, 64)] * request.logprobs.num_top, [])]
            ending = finish if number == count else None
            self._router.dispatch([Output(request.rid, [64], "a", logprobs=logprobs, finish=ending)])
            await asyncio.sleep(0)

    async def read(self):
        self.is_reading.set()
        await self._task
        reply = Reply()
        for frame in b"".join(self.bodies).split(b"\n\n")[:-1]:
            if (event := frame.partition(b"data: ")[2]) != b"[DONE]":
                read_event(self._path, json.loads(event), reply)
        return reply

    async def _write(self, message):
        if "body" in message:
            await self.is_reading.wait()
            self.bodies.append(message["body"])


@pytest.mark.parametrize("path", ROUTES)
def test_a_client_that_stops_reading_holds_only_its_tokens_and_loses_none(app, path):
    async def main():
        stream = Stream(app, path, 2020)
        await stream.generate(10)
        gc.collect()
        tracemalloc.start()
        await stream.generate(2000)
        num_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        await stream.generate(10, Finish("length"))
        assert (await stream.read()).choices[0].text == "a" * 2020
        assert num_bytes < 32 * 2000

    asyncio.run(main())


@pytest.mark.parametrize(("path", "num_top"), [*((path, 0) for path in ROUTES), (CHAT, 9)])
def test_a_stream_that_is_too_far_behind_ends_with_an_error(app, path, num_top, monkeypatch):
    async def main():
        stream, num_allowed = Stream(app, path, 1000, num_top), 200 // (1 + num_top)
        await stream.generate(num_allowed)
        assert not any(isinstance(command, Abort) for command in stream.commands)
        await stream.generate(10)
        assert stream.commands[1:] == [Abort(stream.commands[0].rid)]
        await stream.generate(1, Finish("abort"))
        assert "left unread" in (await stream.read()).error
        assert app.state.models.only.frontend.client.is_idle

    monkeypatch.setattr(http_flow, "MAX_UNREAD", 200)
    asyncio.run(main())


def test_a_cumulative_stream_rests_after_large_events(app, monkeypatch):
    """Its rests are made endless, so one large event is all that goes out while the tokens come."""

    async def rest(seconds):
        await (has_ended.wait() if 0.001 < seconds < 1 else sleep(seconds))

    async def main():
        stream = Stream(app, GENERATE, 300, num_top=128)
        stream.is_reading.set()
        await stream.generate(300, Finish("length"))
        assert sum(len(body) > http_flow.LARGE_EVENT_BYTES for body in stream.bodies) == 1
        has_ended.set()
        assert len((await stream.read()).choices[0].logprobs) == 300 * 129

    sleep, has_ended = asyncio.sleep, asyncio.Event()
    monkeypatch.setattr(asyncio, "sleep", rest)
    asyncio.run(main())


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (GENERATE, {"text": "a", "return_logprob": True, "top_logprobs_num": 128}),
        (COMPLETIONS, {"prompt": "a", "logprobs": 128}),
        (CHAT, {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 128}),
    ],
)
def test_logprobs_are_held_packed_and_rendered_a_chunk_at_a_time(app, path, fields, monkeypatch):
    """As Python objects, each would take over 100 bytes."""

    async def receive():
        return incoming.pop() if incoming else await asyncio.Future()

    async def send(message):
        reply.write(message.get("body", b""))

    async def main():
        task = asyncio.create_task(app(scope, receive, send))
        while not commands:
            await asyncio.sleep(0.001)
        tracemalloc.start()
        logprobs = [Logprob.of(64, -1.0, [(-1.0 - token, token) for token in range(128)], []) for _ in range(count)]
        output = Output(commands[0].rid, [64] * count, "a" * count, logprobs=logprobs, finish=Finish("length"))
        app.state.models.only.frontend.client.dispatch([output])
        await task
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    count, commands = 600, app.state.puppet.commands
    commands.clear()
    monkeypatch.setattr(http_flow, "CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(serialization, "ITEMS_PER_SLICE", 4)
    limit = {"sampling_params": {"max_new_tokens": count}} if path == GENERATE else {"max_tokens": count}
    incoming = [{"type": "http.request", "body": json.dumps(fields | limit).encode()}]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
    with tempfile.TemporaryFile() as reply:
        assert asyncio.run(main()) < 24 * 129 * count
        reply.seek(0)
        assert json.dumps(json.load(reply)).count("-41.0") == count


@pytest.mark.parametrize(
    "name", [name if "batch" in name else pytest.param(name, marks=pytest.mark.slow) for name in EXCESSES]
)
def test_input_past_a_limit_is_refused_having_cost_little(app, name):
    path, make, words = EXCESSES[name]
    tokenizer, app.state.puppet.commands[:] = app.state.models.only.frontend.tokenizer, []
    with mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
        response = TestClient(app, base_url="http://localhost").post(path, content=make())
    assert response.status_code in (400, 413) and words in response.text
    assert sum(len(text) for call in encode.call_args_list for text in call.args[0]) < 2 * CONTEXT + SIZE // 16
    assert not app.state.puppet.commands


def test_a_long_text_of_few_tokens_fits(app):
    """Even if it is counted in parts that cut its tokens."""
    (ids,) = app.state.models.only.frontend.input_processor.prompts.encode(["<|im_start|>" * (CONTEXT - 1)], False)
    assert len(ids) == CONTEXT - 1


def test_a_text_is_tokenised_little_further_than_truncation_keeps(app):
    frontend, text = app.state.models.only.frontend, "水車" * 400_000
    prompts = PromptProcessor(frontend.ready, frontend.tokenizer, None, truncates=True)
    (ids,) = prompts.encode([text], True)
    assert (
        CONTEXT < len(ids) < 3 * CONTEXT
        and ids[:CONTEXT] == frontend.tokenizer.backend.encode(text[:20_000]).ids[:CONTEXT]
    )


def test_a_batch_is_tokenised_a_bounded_part_at_a_time(app, monkeypatch):
    rng, tokenizer = random.Random(0), app.state.models.only.frontend.tokenizer
    texts = ["a" * rng.choice([0, 1, 2, 30, 99, 101]) for _ in range(300)] + ["b"] * 200
    expected = [tokenizer.backend.encode(text).ids for text in texts]
    monkeypatch.setattr("radixlm.text.tokenizer.BYTES_PER_CALL", 100)
    monkeypatch.setattr(tokenizer, "backend", mock.Mock(wraps=tokenizer.backend))
    assert list(tokenizer.encode(texts)) == expected
    parts = [call.args[0] for call in tokenizer.backend.encode_batch_fast.call_args_list]
    assert max(map(len, parts)) == 64
    assert all(len(part) == 1 or len("".join(part)) <= 100 for part in parts)


def test_a_body_is_judged_by_its_structure_and_not_by_its_strings(monkeypatch):
    rng, outcomes = random.Random(0), Counter()

    def make(depth):
        """A value, how deep it is, and its number of arrays, objects and strings."""
        word = lambda: "".join(rng.choices('"\\[]{}:a', k=rng.randrange(6)))  # noqa: E731
        if depth and rng.random() < 0.2 * depth:
            return word(), 0, 1
        inner = {word(): make(depth + 1) for _ in range(rng.randrange(6))}
        values, depths, counts = zip((0, 0, 0), *inner.values(), strict=True)
        if depth and rng.random() < 0.5:
            return values, 1 + max(depths), 1 + sum(counts)
        return dict(zip(inner, values[1:], strict=True)), 1 + max(depths), 1 + len(inner) + sum(counts)

    monkeypatch.setattr(serialization, "MAX_DEPTH", 3)
    monkeypatch.setattr(serialization, "MAX_STRUCTURES", 70)
    for value, depth, count in (make(0) for _ in range(1000)):
        expected = "strings" if count > 70 else "deep" if depth > 3 else None
        outcomes[expected] += 1
        if expected:
            with pytest.raises(RequestError, match=expected):
                serialization.decode_object(json.dumps(value).encode())
        else:
            assert serialization.decode_object(json.dumps(value).encode()).keys() == value.keys()
    assert len(outcomes) == 3


@pytest.mark.slow
def test_a_thousand_streams_finish_beside_clients_that_read_nothing(checkpoint):
    """The server starts with the limit on open files that macOS gives."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        with serve(checkpoint, "--max-total-tokens", 32768) as server:
            stalled = [crowds.stall(server, path, crowds.make_body(path, "a", 4000)) for path in ROUTES]
            wait_for(lambda: not server.num_requests())
            assert asyncio.run(crowds.open_streams(server, 1000, 8)) == 1000
            for client in stalled:
                with client, client.makefile("rb") as lines:
                    # An event for each token would add up to 32 MB on /generate.
                    assert sum(map(len, iter(lines.readline, b"0\r\n"))) < 12_000_000
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
