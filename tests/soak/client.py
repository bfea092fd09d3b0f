"""Sends one request as its client would, and reads any protocol's reply into one shape."""

import asyncio
import json
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from soak.mix import CHAT, COMPLETIONS, GENERATE, MESSAGES, RESPONSES


@dataclass
class Choice:
    text: str = ""
    finish: str | None = None
    token_ids: list = field(default_factory=list)  # where the protocol has them
    logprobs: list = field(default_factory=list)  # every number that is reported, in order

    def gap(self, other):
        """The largest difference between two logprobs; infinite if anything else differs."""
        ours, theirs = ((each.text, each.finish, each.token_ids, len(each.logprobs)) for each in (self, other))
        if ours != theirs:
            return float("inf")
        return max((abs(a - b) for a, b in zip(self.logprobs, other.logprobs, strict=True)), default=0.0)


@dataclass
class Reply:
    status: int = 0  # 0 if the client left before the end
    error: str = ""
    choices: dict = field(default_factory=lambda: defaultdict(Choice))  # by index
    counts: Counter = field(default_factory=Counter)  # of what happened to it


async def send(session, ask, rid, **fields):
    reply, data = Reply(), json.dumps(ask.body | {"rid": rid} | fields) if ask.raw is None else ask.raw

    async def abort(delay):
        await asyncio.sleep(delay)
        async with session.post("/abort_request", json={"rid": rid}) as response:
            response.raise_for_status()

    async def read_stream(response):
        number, rest = 0, b""
        async for chunk in response.content.iter_any():
            *frames, rest = (rest + chunk).split(b"\n\n")
            for frame in filter(lambda frame: b"data: " in frame, frames):  # the others are keep-alives
                number += 1
                if (event := frame.partition(b"data: ")[2]) != b"[DONE]":
                    read_event(ask.path, json.loads(event), reply)
                if number == 1 and ask.conduct == "disconnects":
                    reply.counts["disconnects in a stream"] += 1
                    return response.close()
                if number == 1 and ask.conduct == "aborts":
                    await abort(0)
                if number == 1 and ask.conduct == "reads slowly":
                    reply.counts["slow readers"] += 1
                    await asyncio.sleep(ask.delay)
        reply.status = reply.status or 200

    async def exchange():
        async with session.post(ask.path, data=data) as response:
            if response.status != 200 or ask.conduct == "is mangled":
                reply.error, reply.status = (await response.text())[:300], response.status
            elif ask.body["stream"]:
                await read_stream(response)
            else:
                whole = await response.json()
                for index, each in enumerate(whole if isinstance(whole, list) else [whole]):
                    read_event(ask.path, {"index": index} | each, reply)
                reply.status = 200

    if ask.conduct == "disconnects" and not ask.body["stream"]:
        with suppress(TimeoutError):
            await asyncio.wait_for(exchange(), ask.delay)
        reply.counts["disconnects while waiting"] += not reply.status
    elif ask.conduct == "aborts" and not ask.body["stream"]:
        await asyncio.gather(exchange(), abort(ask.delay))
    else:
        await exchange()
    return reply


def read_event(path, event, reply):
    """Add an event, or a whole reply."""
    if error := event.get("error"):
        reply.status, reply.error = error.get("code", 500), error["message"]
    else:
        READERS[path](event, reply)


def _read_generate(event, reply):
    meta = event["meta_info"]
    if finish := meta["finish_reason"]:
        triples = meta.get("input_token_logprobs", [])[1:] + meta.get("output_token_logprobs", [])
        triples += [triple for top in meta.get("output_top_logprobs", ()) for triple in top]
        values = [value for value, *_ in triples]
        reply.choices[event.get("index", 0)] = Choice(event["text"], finish["type"], event["output_ids"], values)
        reply.counts["retractions"] += meta["num_retractions"]
        reply.counts["cached tokens"] += meta["cached_tokens"]
        if "spec_verify_ct" in meta:
            reply.counts["accepted drafts"] += meta["completion_tokens"] - 1 - meta["spec_verify_ct"]


def _read_completion(event, reply):
    for each in event["choices"]:
        choice, said = reply.choices[each["index"]], each.get("message") or each.get("delta") or {}
        choice.text += each.get("text") or said.get("content") or ""
        choice.finish = each["finish_reason"]
        logprobs = each["logprobs"] or {}
        choice.logprobs += [value for value in logprobs.get("token_logprobs", ()) if value is not None]
        for entry in logprobs.get("content", ()):
            choice.logprobs += [entry["logprob"], *(top["logprob"] for top in entry["top_logprobs"])]


def _read_response(event, reply):
    choice, response = reply.choices[0], event.get("response", event)
    if event.get("type") == "response.output_text.delta":
        choice.text += event["delta"]
    elif response.get("status") in ("completed", "incomplete", "cancelled"):
        choice.finish = "abort" if response["status"] == "cancelled" else response["status"]
        if response is event:
            choice.text = "".join(part["text"] for item in response["output"] for part in item["content"])


def _read_message(event, reply):
    choice, delta = reply.choices[0], event.get("delta", event)
    choice.text += delta.get("text", "") + "".join(block["text"] for block in event.get("content", ()))
    choice.finish = delta.get("stop_reason", choice.finish)


READERS = {
    GENERATE: _read_generate,
    COMPLETIONS: _read_completion,
    CHAT: _read_completion,
    RESPONSES: _read_response,
    MESSAGES: _read_message,
}
