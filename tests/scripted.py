"""Stand-ins for a model whose replies a test decides: a backend of the frontend language, and a loopback server."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from radixlm.lang.backend.base_backend import BackendReply, BaseBackend
from radixlm.lang.choices import ChoicesDecision


class Scripted(BaseBackend):
    """Answers a prompt with `answer(prompt)`, cut at the first stop. Selects the last choice."""

    has_cache = True

    def __init__(self, answer=lambda prompt: f"<{len(prompt)}>", *, is_chat_model=False, finish="stop"):
        self.answer, self.is_chat_model, self.finish = answer, is_chat_model, finish
        self.prompts, self.samplings, self.cached = [], [], []

    def generate(self, transcript, sampling):
        prompt = transcript.prompt(is_free=not sampling.is_constrained)
        self.prompts.append(prompt)
        self.samplings.append(sampling)
        text = self.answer(prompt)
        for stop in sampling.stop:
            text = text.partition(stop)[0]
        return BackendReply([text] * sampling.n, {"finish_reason": {"type": self.finish}})

    def stream(self, transcript, sampling):
        for count, character in enumerate(self.generate(transcript, sampling).texts[0], 1):
            yield BackendReply([character], {"completion_tokens": count})

    def select(self, transcript, choices, temperature, method):
        self.prompts.append(transcript.prompt())
        return ChoicesDecision(choices[-1], {})

    def warm_up(self, transcript):
        self.cached.append(transcript.text)


class Seen(NamedTuple):
    path: str
    headers: dict
    body: dict | None


@contextmanager
def mock_server(respond):
    """`respond(request)` gives a JSON value, the bytes of an event stream, or a status and one of those.

    Yields the server's URL and the list of its requests.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(request := Seen(self.path, self.headers, json.loads(data) if data else None))
            reply = respond(request)
            status, reply = reply if isinstance(reply, tuple) else (200, reply)
            self.send_response(status)
            self.send_header("Content-Type", "text/event-stream" if isinstance(reply, bytes) else "application/json")
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

        do_GET = do_POST

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def event_stream(*events):
    return "".join(f"data: {each if isinstance(each, str) else json.dumps(each)}\n\n" for each in events).encode()
