"""The caller's side of a profile, for `Engine` and the routes alike."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from radixlm.engine.frontend.engine_client import EngineClient
from radixlm.engine.frontend.validation import parse
from radixlm.errors import EngineError, RequestError
from radixlm.types import Profile, Profiled, Tracing


def ask_to_start(client: EngineClient, fields: Mapping[str, Any]) -> Future[Profiled]:
    num_steps = fields.get("num_steps")
    if isinstance(num_steps, str) and num_steps.isdecimal() and len(num_steps) < 10:  # as SGLang's tools send it
        fields = {**fields, "num_steps": int(num_steps)}
    return client.ask(partial(Profile, tracing=parse(fields, Tracing)))


def ask_to_stop(client: EngineClient) -> Future[Profiled]:
    return client.ask(partial(Profile, stop=True))


def check_answer(answer: Profiled) -> list[str]:
    """The traces that have been written."""
    if answer.refusal:
        raise RequestError(*answer.refusal)
    if answer.failure:
        raise EngineError(answer.failure)
    return answer.traces
