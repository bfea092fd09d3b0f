"""Measure the CPU time that the HTTP process spends on a streamed token.

    python benchmarks/streaming.py [MODEL] [--streams 256] [--events 128] [--tokens 1]

The server is the real one, with the model's tokenizer and chat template. This script plays the engine core and all the
clients: it sends one token for every stream, reads every stream's event, and repeats. So no two tokens share an event,
as they do when the server falls behind; --tokens imitates that. Each request's start and end are left out.
"""

import argparse
import json
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import psutil

from radixlm.config import ServerArgs
from radixlm.engine.channel import Channel, ToCore
from radixlm.types import EngineInfo, Finish, GetStatus, Logprob, Output, Request, Status

CHAT = {"messages": [{"role": "user", "content": "Tell a story."}], "max_tokens": 4096, "model": "any"}
TOOL = {"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}
STREAMS = {
    "`/generate`": ("/generate", {"text": "Once", "sampling_params": {"max_new_tokens": 4096}}),
    "Completions": ("/v1/completions", {"prompt": "Once", "max_tokens": 4096}),
    "Chat completions": ("/v1/chat/completions", CHAT),
    "Chat completions, with a tool": ("/v1/chat/completions", CHAT | {"tools": [TOOL]}),
    "Chat completions, with 5 top logprobs": ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 5}),
    "Messages": ("/v1/messages", CHAT),
}
TOKEN_ID, TEXT = 12345, " word"
ROUNDS = 3


def serve(model, listener, core):
    """The server's process. Its arguments are descriptors."""
    from radixlm.engine.core_process import CoreProcess
    from radixlm.server.launch import allow_many_connections, hide_torch

    hide_torch()
    from radixlm.server.served_models import ServedModels
    from radixlm.server.service import Service

    def hand_over(connection):
        socket.send_fds(socket.socket(fileno=core), [b"."], [connection.fileno()])
        return SimpleNamespace(kill=lambda: None, wait=lambda: 0)

    allow_many_connections()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    args = ServerArgs(model_path=model, tool_call_parser="qwen25", shutdown_timeout=0)
    Service(ServedModels(args), CoreProcess(args, hand_over), {}).run_on(socket.socket(fileno=listener))


@contextmanager
def start_server(model, profile):
    """Yields its process, its address, and the engine core's end of its channel."""
    ours, theirs = socket.socketpair()
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener, ours, theirs:
        descriptors = [listener.fileno(), theirs.fileno()]
        python = [sys.executable, *(["-m", "cProfile", "-o", profile] if profile else [])]
        command = [*python, __file__, model, "--serve", *map(str, descriptors)]
        with subprocess.Popen(command, pass_fds=descriptors) as server:
            try:
                core = Channel(socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0]), ToCore)
                core.receive()
                core.send(EngineInfo("llama", [], 1 << 18, 1, [], {}, 8192, 8192, 1 << 24, {}, {"device": "cpu"}))
                while b" 200 " not in (
                    reply := send_request(listener.getsockname(), "/tokenize", {"prompt": "a"}).recv(99)
                ):
                    assert b" 503 " in reply, reply
                    time.sleep(0.2)
                yield psutil.Process(server.pid), listener.getsockname(), core
            finally:
                server.terminate()


def send_request(address, path, body):
    client, data = socket.create_connection(address), json.dumps(body).encode()
    client.sendall(
        b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (path.encode(), len(data), data)
    )
    return client


def receive_requests(core, count):
    requests = []
    while len(requests) < count:
        for command in core.receive():
            if isinstance(command, GetStatus):
                core.send([Status(command.ticket, 0, 0, 0, 0, 0, 0, 0)])
            requests += [command] * isinstance(command, Request)
    return requests


def read_until(client, text, ending):
    received = b""
    while text not in received or not received.endswith(ending):
        received += (data := client.recv(1 << 16))
        assert data, received


def measure(server, address, core, path, body, num_streams, num_events, tokens_per_event):
    """Microseconds a token, in the process and in the system."""
    with ExitStack() as stack:
        bodies = (body | {"stream": True, "rid": f"{index:06}"} for index in range(num_streams))
        clients = [stack.enter_context(send_request(address, path, each)) for each in bodies]
        requests = sorted(receive_requests(core, num_streams), key=lambda request: request.rid)
        logprobs = [Logprob.of(TOKEN_ID, -0.1, [(-0.1 - i, TOKEN_ID + i) for i in range(5)], [])]
        step = [Output(each.rid, [TOKEN_ID], TEXT, logprobs=each.logprobs and logprobs) for each in requests]

        def advance(num_tokens):
            core.send(step * num_tokens)
            for client in reversed(clients):  # so that this process sleeps until the server has written to all
                read_until(client, TEXT.encode(), b"\n\n\r\n")

        advance(1)
        before = server.cpu_times()
        for _ in range(num_events):
            advance(tokens_per_event)
        after = server.cpu_times()
        core.send([Output(each.rid, [], "", finish=Finish("length")) for each in requests])
        for client in clients:
            read_until(client, b"", b"0\r\n\r\n")
    num_millions = num_streams * num_events * tokens_per_event / 1e6
    return (after.user - before.user) / num_millions, (after.system - before.system) / num_millions


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--events", type=int, default=128, help="of each stream")
    parser.add_argument("--tokens", type=int, default=1, help="in each event")
    parser.add_argument("--only", default="", help="a regular expression for the names of the streams to measure")
    parser.add_argument("--profile", help="write cProfile's statistics of the event loop to this file")
    parser.add_argument("--serve", type=int, nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(args.model, *args.serve)
        return
    print("| Stream | µs a token | Of which in the system |\n|---|--:|--:|")
    with start_server(args.model, args.profile) as started:
        for name in (name for name in STREAMS if re.search(args.only, name)):
            costs = [measure(*started, *STREAMS[name], args.streams, args.events, args.tokens) for _ in range(ROUNDS)]
            user, system = sorted(costs, key=sum)[ROUNDS // 2]
            print(f"| {name} | {user + system:.0f} | {system:.0f} |", flush=True)


if __name__ == "__main__":
    main()
