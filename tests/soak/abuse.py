"""Clients that run beside each round's traffic, and that must be refused or cut off without harm to it.

Each is a coroutine that takes the `Soak` and the round's number, and reports through `expect`.
"""

import asyncio
import json
import struct
import zlib
from contextlib import asynccontextmanager
from functools import cache

from PIL import Image
from seeing import as_file, as_uri
from serving import KEY

from radixlm.server.bodies import MAX_STALL_SECONDS
from soak.mix import CHAT, GENERATE

PICTURE_EVENTS = (
    "large pictures",
    "pictures past the pixel limit",
    "pictures that are slow to parse",
    "abandoned pictures",
)
EVENTS = (
    *("abandoned tokenizing", "stalled uploads", "uploads past their deadline", "foreign origins"),
    "fields of other engines",
)
QUESTION = {"messages": [{"role": "user", "content": "Well?"}], "max_tokens": 8}
FORM = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.jsonl"\r\n\r\n'


def expect(soak, event, is_right, got):
    soak.counts[event] += 1
    if not is_right:
        soak.fail("status", f"{event}: {got}")


async def post(soak, path, body, **headers):
    async with soak.session.post(path, json=body, headers=headers) as response:
        return response.status, await response.text()


@asynccontextmanager
async def send_raw(soak, path, body, num_missing=0):
    """Sends a body that is `num_missing` bytes short of its declared length, and disconnects when the block ends."""
    reader, writer = await asyncio.open_connection("127.0.0.1", soak.server.port)
    kind = "multipart/form-data; boundary=x" if body.startswith(FORM) else "application/json"
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Type: {kind}\r\n"
    try:
        writer.write(f"{head}Content-Length: {len(body) + num_missing}\r\n\r\n".encode() + body)
        await writer.drain()
        yield reader
    finally:
        writer.close()


def _chunk(kind, data=b""):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


@cache
def _large_picture():
    return as_file(Image.new("1", (4100, 4100)))


async def send_picture_bomb(soak, number):
    """One of four kinds in turn. A comment makes each file new to the caches."""
    png = _large_picture()
    start, header, rest = png[:8], png[8:33], _chunk(b"tEXt", b"Comment\0%d" % number) + png[33:]
    if number % 4 == 1:
        header = _chunk(b"IHDR", struct.pack(">II", 60_000, 60_000) + png[24:29])
    elif number % 4 == 2:
        header += _chunk(b"abCd") * 600_000
    body = {"text": "<image>", "image_data": as_uri(start + header + rest), "sampling_params": {"max_new_tokens": 1}}
    if number % 4 == 3:
        async with send_raw(soak, GENERATE, json.dumps(body).encode()):
            await asyncio.sleep(0.1)
        soak.counts["abandoned pictures"] += 1
        return
    status, text = await post(soak, GENERATE, body)
    is_right = status == 200, status == 400 and "pixels" in text, status == 200 or "CPU time" in text
    expect(soak, PICTURE_EVENTS[number % 4], is_right[number % 4], f"{status} {text[:300]}")


async def abandon_tokenizing(soak, number):
    async def leave(delay):
        async with send_raw(soak, "/tokenize", json.dumps({"prompt": "水車" * 15_000}).encode()):
            await asyncio.sleep(delay)
        soak.counts["abandoned tokenizing"] += 1

    await asyncio.gather(*map(leave, (0, 0.005, 0.02, 0.05)))


async def stall_uploads(soak, number):
    async def stall(path, body):
        async with send_raw(soak, path, body + b" " * 300_000, num_missing=1):
            await asyncio.sleep(0.5)
        soak.counts["stalled uploads"] += 1

    await asyncio.gather(*(stall(*each) for each in [(GENERATE, b"{"), (CHAT, b"{"), ("/v1/files", FORM)]))


async def stall_past_the_deadline(soak):
    """This one outlasts several rounds, and runs once."""

    async def stall(path, body):
        async with send_raw(soak, path, body, num_missing=1) as reader:
            reply = await asyncio.wait_for(reader.read(), MAX_STALL_SECONDS + soak.settings.patience)
        expect(soak, "uploads past their deadline", reply.startswith(b"HTTP/1.1 408"), reply[:300])

    await asyncio.gather(stall(GENERATE, b"{"), stall("/v1/files", FORM + b"{"))


async def call_from_other_sites(soak, number):
    """With the key, even. Should the abort get through, the round's other requests report that too."""
    for headers in {"Origin": "https://example.com"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}:
        for path, body in (CHAT, QUESTION), ("/abort_request", {"abort_all": True}):
            status, text = await post(soak, path, body, **headers)
            expect(soak, "foreign origins", status == 403, f"{status} {text[:300]} for {headers}")


async def send_fields_of_other_engines(soak, number):
    """Each field must shape the reply, or be refused by name."""
    for name, value in {
        "guided_choice": ["yes"],
        "guided_regex": "yes",
        "structured_outputs": {"choice": ["yes"]},
        "grammar": 'root ::= "yes"',
    }.items():
        status, text = await post(soak, CHAT, QUESTION | {name: value})
        is_obeyed = status == 200 and json.loads(text)["choices"][0]["message"]["content"] == "yes"
        expect(soak, "fields of other engines", is_obeyed or (status == 400 and name in text), f"{name}: {text[:300]}")
    status, text = await post(
        soak, GENERATE, {"text": "a", "max_new_tokens": 2, "sampling_params": {"ignore_eos": True}}
    )
    is_obeyed = status == 200 and json.loads(text)["meta_info"]["completion_tokens"] == 2
    expect(soak, "fields of other engines", is_obeyed or (status == 400 and "max_new_tokens" in text), text[:300])


CLIENTS = abandon_tokenizing, stall_uploads, call_from_other_sites, send_fields_of_other_engines
