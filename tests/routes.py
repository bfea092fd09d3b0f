"""Every way to ask a model for a reply, behind one function, so that a test can try them all.

A question is a chat's messages and `/generate`'s sampling parameters. Each route gets them in its own words, and the
routes without a template get the prompt that transformers renders. So all of them owe the same answer.
"""

import json
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from typing import NamedTuple

from anyio.from_thread import start_blocking_portal
from serving import KEY, wait_for

from radixlm import EngineError, RequestError


class Route(NamedTuple):
    path: str
    mode: str  # whole, stream, session, background or batch

    def __str__(self):
        return f"{self.path.rpartition('/v1')[2].strip('/').partition('/')[0]}-{self.mode}"


ENGINE, NATIVE, COMPLETIONS = "Engine", "/generate", "/v1/completions"
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
MODES = {
    ENGINE: [],
    NATIVE: ["session"],
    COMPLETIONS: ["batch"],
    CHAT: ["batch"],
    RESPONSES: ["background"],
    MESSAGES: [],
}
ROUTES = [Route(path, mode) for path, more in MODES.items() for mode in ("whole", "stream", *more)]
CHATS = [route for route in ROUTES if route.path in (CHAT, RESPONSES, MESSAGES)]
# The routes that count a conversation's tokens, and whose bodies they take.
COUNTERS = {"/tokenize": CHAT, f"{RESPONSES}/input_tokens": RESPONSES, f"{MESSAGES}/count_tokens": MESSAGES}
REASONS = {"tool_calls": "stop", "completed": "stop", "incomplete": "length", "max_tokens": "length"}
REASONS |= {"model_context_window_exceeded": "length"}
REASONS |= dict.fromkeys(("end_turn", "stop_sequence", "tool_use"), "stop")


class Refused(Exception):
    """Its text is the status, then the message."""


@dataclass
class Answer:
    text: str = ""
    reason: str | None = None
    num_prompt_tokens: int = 0
    num_new_tokens: int = 0
    reasoning: str = ""
    calls: list = field(default_factory=list)  # each a name and its arguments as text


class Client:
    """A server and an `Engine` of one model. `render` gives a conversation's prompt, as fields of `/generate`."""

    def __init__(self, server, engine, render):
        self.server, self.engine, self._render = server, engine, render

    def ask(self, route, messages, params, **fields):
        body = self.write(route, messages, params, **fields)
        try:
            reply = self._call_engine(body) if route.path == ENGINE else self._send(route, body)
        except (RequestError, EngineError) as error:
            raise Refused(f"{getattr(error, 'status_code', 400)} {error}") from None
        answer = Answer()
        for event in reply if route.mode == "stream" else [reply]:
            READERS[route.path](answer, event)
        answer.reason = REASONS.get(answer.reason, answer.reason)
        return answer

    def write(self, route, messages, params, **fields):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        params = {name: value for name, value in params.items() if value is not None}
        fields |= {"stream": True} if route.mode == "stream" else {}
        if route.path in (ENGINE, NATIVE):
            return {**self._render(messages), "sampling_params": params, **fields}
        names = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}
        body = {names.get(name, name): value for name, value in params.items()} | fields
        if route.mode == "stream":
            body["stream_options"] = {"include_usage": True}
        if route.path == COMPLETIONS:
            return _as_chat(body) | {"prompt": self._render(messages)["input_ids"]}
        return WRITERS[route.path](body | {"messages": messages})

    def count_tokens(self, path, messages, **fields):
        body = self.write(Route(COUNTERS[path], "whole"), messages, {}, **fields)
        reply = _checked(self.server.http.post(path, json=body))
        return reply.get("count") or reply["input_tokens"]

    def count_requests(self):
        return sum(state["num_running_reqs"] + state["num_waiting_reqs"] for state in self._list_states())

    def wait_until_idle(self):
        wait_for(lambda: not self.count_requests(), seconds=60)
        assert [state["num_used_tokens"] for state in self._list_states()] == [0, 0]

    def _list_states(self):
        infos = self.server.http.get("/server_info").json(), self.engine.get_server_info()
        return [info["internal_states"][0] for info in infos]

    @contextmanager
    def leave(self, route, messages, params):
        """Begins a request, and walks away from it at the end of the block, in the way that its route has."""
        body, http = self.write(route, messages, params), self.server.http
        if route.path == ENGINE:
            with _running(self.engine, body):
                yield
        elif route.mode in ("batch", "background"):
            url = self._begin_batch(route, body) if route.mode == "batch" else self._begin_background(body)
            yield
            _checked(http.post(f"{url}/cancel"))
        else:
            with self._in_session(route, body), closing(HTTPConnection("127.0.0.1", self.server.port)) as connection:
                connection.request("POST", route.path, json.dumps(body), {"x-api-key": KEY})
                yield

    def _call_engine(self, body):
        reply = self.engine.generate(body.pop("text", None), **body)
        return list(reply) if body.get("stream") else reply

    def _send(self, route, body):
        http = self.server.http
        if route.mode == "batch":
            batch = self._wait(self._begin_batch(route, body))
            name = batch["error_file_id"] if batch["request_counts"]["failed"] else batch["output_file_id"]
            response = http.get(f"/v1/files/{name}/content").json()["response"]
            _check(response["body"], response["status_code"])
            return response["body"]
        if route.mode == "background":
            return _check(self._wait(self._begin_background(body)))
        with self._in_session(route, body):
            response = http.post(route.path, json=body)
        if route.mode != "stream" or response.status_code != 200:
            return _checked(response)
        lines = (line.removeprefix(b"data: ") for line in response.content.split(b"\n") if line.startswith(b"data: {"))
        return [_check(json.loads(line)) for line in lines]

    @contextmanager
    def _in_session(self, route, body):
        if route.mode == "session":
            body["session_params"] = {"id": _checked(self.server.http.post("/open_session"))}
        try:
            yield
        finally:
            if route.mode == "session":
                self.server.http.post("/close_session", json={"session_id": body["session_params"]["id"]})

    def _begin_batch(self, route, body):
        http, line = self.server.http, json.dumps({"custom_id": "only", "body": body}).encode()
        file = _checked(http.post("/v1/files", files={"file": ("in.jsonl", line)}, data={"purpose": "batch"}))
        batch = _checked(http.post("/v1/batches", json={"input_file_id": file["id"], "endpoint": route.path}))
        return f"/v1/batches/{batch['id']}"

    def _begin_background(self, body):
        return f"{RESPONSES}/{_checked(self.server.http.post(RESPONSES, json=body | {'background': True}))['id']}"

    def _wait(self, url):
        wait_for(lambda: self.server.http.get(url).json()["status"] != "in_progress")
        return self.server.http.get(url).json()


@contextmanager
def _running(engine, body):
    """A task of an event loop on another thread, which is cancelled."""

    async def run():
        reply = await engine.async_generate(body.pop("text", None), **body)
        async for _ in reply if body.get("stream") else ():
            pass

    with start_blocking_portal() as portal:
        task = portal.start_task_soon(run)
        try:
            yield
        finally:
            task.cancel()


def _checked(response):
    return _check(response.json(), response.status_code)


def _check(reply, status=None):
    """An error that comes after the status has been sent tells its own."""
    if isinstance(reply, dict) and (error := reply.get("error")):
        known = {"invalid_prompt": 400, "invalid_request_error": 400, "overloaded_error": 503}
        code = error.get("code") or error["type"]
        raise Refused(f"{status or known.get(code, code)} {error['message']}")
    return reply


def _as_chat(body):
    if schema := body.pop("json_schema", None):
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    return body


def _as_response(body):
    def spell(part):
        if part["type"] == "text":
            return {"type": "input_text", "text": part["text"]}
        return {"type": "input_image", "image_url": part["image_url"]["url"]}

    items = []
    for message in body.pop("messages"):
        content = message["content"]
        if message["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": content})
        elif content:
            items.append(message | {"content": content if isinstance(content, str) else list(map(spell, content))})
        for call in message.get("tool_calls", ()):
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    if schema := body.pop("json_schema", None):
        body["text"] = {"format": {"type": "json_schema", "name": "reply", "schema": schema}}
    body["tools"] = [{"type": "function", **tool["function"]} for tool in body.get("tools", ())]
    return body | {"input": items, "max_output_tokens": body.pop("max_tokens", None)}


def _as_message(body):
    def spell(part):
        return part if part["type"] == "text" else {"type": "image", "source": {"type": "url", **part["image_url"]}}

    def translate(message):
        content = message["content"]
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}
            return {"role": "user", "content": [result]}
        uses = [
            {"type": "tool_use", "id": call["id"], "name": own["name"], "input": json.loads(own["arguments"])}
            for call in message.get("tool_calls", ())
            for own in [call["function"]]
        ]
        content = content if isinstance(content, str) else [*map(spell, content or ()), *uses]
        return {"role": message["role"], "content": content}

    if schema := body.pop("json_schema", None):
        body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    if body.pop("tool_choice", None) == "required":
        body["tool_choice"] = {"type": "any"}
    functions = [tool["function"] for tool in body.get("tools", ())]
    body["tools"] = [{"name": each["name"], "input_schema": each["parameters"]} for each in functions]
    return body | {"messages": list(map(translate, body["messages"])), "stop_sequences": body.pop("stop", None)}


def _read_native(answer, event):
    meta = event["meta_info"]
    assert event["text"].startswith(answer.text)  # nothing that was shown is taken back
    answer.text, answer.reason = event["text"], (meta["finish_reason"] or {}).get("type")
    answer.num_prompt_tokens, answer.num_new_tokens = meta["prompt_tokens"], meta["completion_tokens"]


def _read_openai(answer, event):
    if usage := event["usage"]:
        answer.num_prompt_tokens, answer.num_new_tokens = usage["prompt_tokens"], usage["completion_tokens"]
    for choice in event["choices"]:
        part = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
        answer.text += part.get("content") or ""
        answer.reasoning += part.get("reasoning_content") or ""
        answer.reason = choice["finish_reason"]
        for call in part.get("tool_calls") or ():
            answer.calls += [[call["function"]["name"], ""]] if "name" in call["function"] else []
            answer.calls[-1][1] += call["function"]["arguments"]


def _read_response(answer, event):
    kind = event.get("type", "").removeprefix("response.")
    for item in [event["item"]] if kind == "output_item.added" else event.get("output", ()):
        text = "".join(part["text"] for part in item.get("content", ()))
        answer.text += text * (item["type"] == "message")
        answer.reasoning += text * (item["type"] == "reasoning")
        answer.calls += [[item["name"], item["arguments"]]] if item["type"] == "function_call" else []
    answer.text += event["delta"] if kind == "output_text.delta" else ""
    answer.reasoning += event["delta"] if kind == "reasoning_text.delta" else ""
    if kind == "function_call_arguments.delta":
        answer.calls[-1][1] += event["delta"]
    if usage := (response := event.get("response", event)).get("usage"):
        answer.reason = response["status"]
        answer.num_prompt_tokens, answer.num_new_tokens = usage["input_tokens"], usage["output_tokens"]


def _read_message(answer, event):
    for part in event.get("content") or [event.get("content_block") or event.get("delta") or {}]:
        answer.text += part.get("text", "")
        answer.reasoning += part.get("thinking", "")
        if "name" in part:
            answer.calls.append([part["name"], json.dumps(part["input"]) if part["input"] else ""])
        if "partial_json" in part:
            answer.calls[-1][1] += part["partial_json"]
    if usage := event.get("usage"):
        answer.reason = event.get("delta", event)["stop_reason"]
        answer.num_prompt_tokens = usage["input_tokens"] + usage["cache_read_input_tokens"]
        answer.num_new_tokens = usage["output_tokens"]


WRITERS = {CHAT: _as_chat, RESPONSES: _as_response, MESSAGES: _as_message}
READERS = {ENGINE: _read_native, NATIVE: _read_native, COMPLETIONS: _read_openai, CHAT: _read_openai}
READERS |= {RESPONSES: _read_response, MESSAGES: _read_message}
