"""Stand-ins on the loopback interface: a server whose replies a test writes, and a hub of data sets."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import GeneratorType, SimpleNamespace
from urllib.parse import urlsplit

COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        call = SimpleNamespace(path=urlsplit(self.path).path, headers=self.headers, body=json.loads(content or "null"))
        self.server.calls.append(call)
        reply = self.server.answer(call)
        status, reply, headers = reply if isinstance(reply, tuple) else (404 if reply is None else 200, reply, {})
        self.send_response(status)
        if isinstance(reply, GeneratorType):
            self.send_header("content-type", "text/event-stream")
            parts = (
                part if isinstance(part, bytes) else f"data: {json.dumps(part)}\r\n\r\n".encode() for part in reply
            )
        else:
            parts = [reply if isinstance(reply, bytes) else json.dumps(reply).encode()]
            headers = {"content-type": "application/json", "content-length": len(parts[0])} | headers
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        for part in parts if self.command != "HEAD" else ():
            self.wfile.write(part)

    do_POST = do_HEAD = do_GET

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def bodies(self, path):
        return [call.body for call in self.calls if call.path == path]


@contextmanager
def stand_in(answer):
    """`answer(call)` returns JSON, bytes, a generator of events, (status, body, headers), or None for a 404."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.calls, server.url = answer, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def answer_as_hub(repositories, call):
    """`repositories` hold bytes by file name. A file that is None is gated."""
    owner, name, action, *rest = call.path.partition("datasets/")[2].split("/") + [""] * 2
    if (files := repositories.get(f"{owner}/{name}")) is None:
        return 404, b"", {"X-Error-Code": "RepoNotFound"}
    digests = {file: hashlib.sha1(data or b"").hexdigest() for file, data in files.items()}
    if action == "tree":
        return [{"type": "file", "path": f, "size": len(data or b""), "oid": digests[f]} for f, data in files.items()]
    if action != "resolve":
        return {"id": f"{owner}/{name}", "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
    if files[file := "/".join(filter(None, rest[1:]))] is None:
        return 401, b"", {"X-Error-Code": "GatedRepo"}
    return 200, files[file], {"X-Repo-Commit": COMMIT, "ETag": digests[file]}


def parquet(rows):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink := pyarrow.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read_jsonl(path):
    with open(path) as lines:
        return list(map(json.loads, lines))
