"""Clients that are too many, too slow or too large, for the tests and for benchmarks/load.py."""

import asyncio
import io
import json
import socket

import aiohttp
from serving import KEY
from soak.client import send
from soak.mix import CHAT, COMPLETIONS, GENERATE, MESSAGES, RESPONSES, ROUTES, Ask, make_prompt

from radixlm.server.launch import allow_many_connections
from radixlm.types import EngineInfo

LETTER = "64"  # the id of "a"
FULL = (32 << 20) - 1000  # bytes that just fit a body


class Puppet:
    """A transport to no model: the test gives the outputs."""

    def __init__(self, context, vocab_size=258):
        self.context, self.vocab_size, self.commands = context, vocab_size, []

    def start(self, tokenizer, router):
        return EngineInfo("llama", [], self.vocab_size, 8, [257], {}, *[self.context] * 3, {}, {})

    def send(self, commands):
        self.commands += commands

    def close(self):
        pass


def make_body(path, text, num_tokens, num_top=0):
    """Of a stream in which every token is an event."""
    params = {"logit_bias": {LETTER: 100}}
    if path == GENERATE:
        logprobs = {"return_logprob": bool(num_top), "top_logprobs_num": num_top}
        return {"text": text, "stream": True, "sampling_params": params | {"max_new_tokens": num_tokens}, **logprobs}
    if num_top:
        params |= {"logprobs": True, "top_logprobs": num_top} if path == CHAT else {"logprobs": num_top}
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    return make_prompt(path, text) | params | {"stream": True, limit: num_tokens}


def connect(server):
    headers, timeout = {"Authorization": f"Bearer {KEY}"}, aiohttp.ClientTimeout(total=500)
    return aiohttp.ClientSession(server.url, headers=headers, timeout=timeout, connector=aiohttp.TCPConnector(limit=0))


async def post(session, path, body):
    async with session.post(path, data=io.BytesIO(body)) as response:
        return response.status, await response.text()


async def open_streams(server, count, num_tokens):
    """The server is paused until it holds them all. Returns how many then give all their tokens."""
    allow_many_connections()
    async with connect(server) as session:
        await post(session, "/pause_generation", b"")
        paths = [ROUTES[number % len(ROUTES)] for number in range(count)]
        asks = [Ask(path, make_body(path, f"{number}", num_tokens)) for number, path in enumerate(paths)]
        replies = asyncio.gather(*(send(session, ask, f"crowd-{number}") for number, ask in enumerate(asks)))
        while not replies.done() and await asyncio.to_thread(server.num_requests) < count:
            await asyncio.sleep(0.05)
        await post(session, "/continue_generation", b"")
        choices = [reply.choices[0] for reply in await replies]
    return sum(choice.text == "a" * num_tokens and choice.finish is not None for choice in choices)


def stall(server, path, body):
    """A connection that has read only the start of its reply."""
    client, data = socket.socket(), json.dumps(body)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", server.port))
    head = f"POST {path} HTTP/1.1\r\nHost: here\r\nx-api-key: {KEY}\r\nContent-Length: {len(data)}\r\n\r\n"
    client.sendall((head + data).encode())
    assert client.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
    return client


def list_excesses(context, size=FULL):
    """For each limit, a route, what makes a body past it, and words of the refusal. Most bodies have `size` bytes."""

    def filled(opening, item, closing):
        return lambda: (opening + item * (size // len(item)) + closing).encode()

    def given(**fields):
        return lambda: json.dumps(fields).encode()

    def sampled(**params):
        return given(text="a", sampling_params=params)

    def batch(last):
        fitting = ["a " * (context // 4)] * (2 * size // context - 3)
        return lambda: json.dumps({"text": [*fitting, last]}).encode()

    def many_samples():
        texts = ["a " * (context // 4)] * (2 * size // context - 3)
        return json.dumps({"text": texts, "sampling_params": {"n": 2 + (48 << 20) // size}}).encode()

    def keys():
        return b'{"text":"a",%b"z":0}' % b"".join(b'"%x":0,' % number for number in range(max(size // 11, 1 << 20)))

    said, too_long = '{"role":"user","content":"a"}', "context_length_exceeded"
    ids, scored = [1] * 4000, {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 128}
    return {
        "The body": (GENERATE, lambda: b" " * (33 << 20), "32 MiB"),
        "Nesting": (GENERATE, filled('{"x":[', "1,", "[" * 128 + "]" * 129 + "}"), "128 deep"),
        "Arrays": (GENERATE, filled('{"input_ids":[', "[],", "[]]}"), "arrays, objects and strings"),
        "Keys": (GENERATE, keys, "arrays, objects and strings"),
        "The context, in text": (GENERATE, given(text="word " * (32 * context // 5 - 1)), too_long),
        "The context, by one token": (GENERATE, given(text="a " * (context // 2)), too_long),
        "The context, late in a batch": (GENERATE, batch("a " * (context // 2)), too_long),
        "The context, in a batch's shortest text": (GENERATE, batch("水" * (context // 3 + 1)), too_long),
        "Values in a batch of texts": (GENERATE, many_samples, "a call may hold"),
        "The context, in ids": (COMPLETIONS, filled('{"prompt":[', "1,", "1]}"), too_long),
        "The context, in a chat": (
            MESSAGES,
            filled('{"max_tokens":1,"system":"', '[\\"', f'","messages":[{said}]}}'),
            too_long,
        ),
        "Messages": (CHAT, lambda: f'{{"messages":[{",".join([said] * 200_000)}]}}'.encode(), "16384"),
        "Messages, as input": (RESPONSES, lambda: f'{{"input":[{",".join([said] * 200_000)}]}}'.encode(), "16384"),
        "Completions": (GENERATE, given(text=["a"] * 1_000_000), "8192 completions"),
        "`n`": (GENERATE, sampled(n=1025), "1024"),
        "Values in a call": (GENERATE, given(input_ids=ids * 10, sampling_params={"n": 1024}), "a call may hold"),
        "Logprobs": (GENERATE, given(input_ids=ids * 10, **scored), "logprobs are asked for"),
        "Logprobs, in a batch": (GENERATE, given(input_ids=[ids] * 100, **scored), "logprobs are asked for"),
        "Stop strings": (GENERATE, sampled(stop=["a"] * 1_000_000), "64"),
        "Stop tokens": (GENERATE, filled('{"text":"a","sampling_params":{"stop_token_ids":[', "1,", "1]}}"), "1024"),
        "Chosen logprobs": (
            GENERATE,
            filled('{"text":"a","return_logprob":true,"token_ids_logprob":[', "1,", "1]}"),
            "token_ids_logprob",
        ),
        "Logit biases": (GENERATE, sampled(logit_bias=dict.fromkeys(range(4097), 1)), "4096"),
        "A regex": (GENERATE, filled('{"text":"a","sampling_params":{"regex":"', "a", '"}}'), "characters"),
        "A schema": (CHAT, filled(f'{{"messages":[{said}],"json_schema":{{"enum":[', "1,", "1]}}"), "characters"),
        "Text to tokenize": ("/tokenize", given(prompt=["a" * 25] * 1_000_000), "split it"),
        "One text to tokenize": ("/tokenize", given(prompt="水" * 3_000_000), "split it"),
        "Ids to detokenize": (
            "/detokenize",
            lambda: b'{"tokens":[%b1]}' % (b"1," * max(size // 2, 1 << 23)),
            "split it",
        ),
    }
