"""Scores items by the probability of each label as the next token, for `Engine.score` and `/v1/score` alike."""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from radixlm.engine.frontend.engine_client import IndexedOutput
from radixlm.engine.frontend.input_processor import InputProcessor
from radixlm.engine.frontend.inputs import GenerateInput, Label
from radixlm.errors import EngineError, RequestError

MAX_REPEATED = 2**25  # characters or ids of the query, over all items

# The model's own distribution, whatever --preferred-sampling-params says.
UNADJUSTED = {
    "max_new_tokens": 0,
    "min_new_tokens": 0,
    "n": 1,
    "temperature": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
}


class ScoreCall(Struct, frozen=True):
    items: str | Annotated[list[str | list[int]], Meta(min_length=1)]
    label_token_ids: Annotated[list[int], Meta(min_length=1)]
    query: str | list[int] = ""
    apply_softmax: bool = False
    item_first: bool = False
    model: Label = "default"
    lora_path: Label | None = None


class Scoring:
    def __init__(self, intake: InputProcessor, call: ScoreCall) -> None:
        intake.require_generation()
        items: list[Any] = [call.items] if isinstance(call.items, str) else call.items
        query: Any = call.query or items[0][:0]
        if any(type(item) is not type(query) for item in items):
            raise RequestError("items", "the query and the items must be all texts, or all lists of token ids")
        if len(query) * len(items) > MAX_REPEATED:
            raise RequestError("items", f"the query's length times their number may be {MAX_REPEATED}; split the call")
        if query and isinstance(query, list):
            intake.prompts.check("query", query)
        prompts = [item + query if call.item_first else query + item for item in items]
        fields: dict[str, Any] = {"text" if isinstance(query, str) else "input_ids": prompts}
        fields["lora_path"] = call.lora_path
        labels: list[Any] = call.label_token_ids
        try:
            self.group = intake.order(
                GenerateInput(**fields, sampling_params=UNADJUSTED, return_logprob=True, token_ids_logprob=labels)
            )
        except RequestError as error:
            field = {"token_ids_logprob": "label_token_ids", "lora_path": "lora_path"}.get(error.field, "items")
            raise RequestError(field, error.problem) from None
        self._apply_softmax = call.apply_softmax

    def scores(self, updates: list[IndexedOutput]) -> list[list[float]]:
        """[item][label]"""
        rows = {index: output.logprobs[0].chosen for index, output in updates if output.logprobs}
        if len(rows) < len(updates):
            raise EngineError("the request was aborted", 503)
        logprobs = np.array([rows[index] for index in sorted(rows)])
        if self._apply_softmax:
            logprobs -= np.logaddexp.reduce(logprobs, axis=1, keepdims=True)
        scores: list[list[float]] = np.exp(logprobs).tolist()
        return scores
