"""`Engine.score` and `/v1/score`: the probability of each label as the token that follows the query and an item."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from radixlm.engine.frontend.engine_client import IndexedOutput
from radixlm.engine.frontend.input_processor import InputProcessor
from radixlm.engine.frontend.inputs import PromptOptions
from radixlm.engine.frontend.pooling import PoolingOptions
from radixlm.engine.frontend.prompts import PromptBatch
from radixlm.engine.frontend.sampling_params import SamplingParams
from radixlm.engine.frontend.validation import Label, renaming_errors
from radixlm.errors import EngineError, RequestError
from radixlm.types import LogprobQuery

MAX_REPEATED = 2**25  # characters or ids of the query, over all items
FIELD_NAMES = {"token_ids_logprob": "label_token_ids", "text": "items", "input_ids": "items"}


class ScoreInput(PoolingOptions):
    items: str | Annotated[list[str | list[int]], Meta(min_length=1)]
    label_token_ids: Annotated[list[int], Meta(min_length=1)]
    query: str | list[int] = ""
    apply_softmax: bool = False
    item_first: bool = False
    model: Label | None = None


class Scoring:
    def __init__(self, processor: InputProcessor, call: ScoreInput) -> None:
        processor.require_generation()
        items: list[Any] = [call.items] if isinstance(call.items, str) else call.items
        query: Any = call.query or items[0][:0]
        if any(type(item) is not type(query) for item in items):
            raise RequestError("items", "the query and the items must be all texts, or all lists of token ids")
        if len(query) * len(items) > MAX_REPEATED:
            raise RequestError("items", f"the query's length times their number may be {MAX_REPEATED}; split the call")
        if query and isinstance(query, list) and call.truncate_prompt_tokens is None:
            processor.prompts.check("query", query)
        prompts = [item + query if call.item_first else query + item for item in items]
        # No defaults are applied: scores are the model's own, whatever --preferred-sampling-params says.
        options = PromptOptions(SamplingParams(max_new_tokens=0), LogprobQuery(token_ids=tuple(call.label_token_ids)))
        with renaming_errors(FIELD_NAMES):
            self.group = processor.process(PromptBatch.detect(prompts), [options] * len(prompts), call)
        self._apply_softmax = call.apply_softmax

    def scores(self, outputs: list[IndexedOutput]) -> list[list[float]]:
        """[item][label]"""
        rows = {index: output.logprobs[0].chosen for index, output in outputs if output.logprobs}
        if len(rows) < len(outputs):
            raise EngineError("the request was aborted", 503)
        logprobs = np.array([rows[index] for index in sorted(rows)])
        if self._apply_softmax:
            logprobs -= np.logaddexp.reduce(logprobs, axis=1, keepdims=True)
        scores: list[list[float]] = np.exp(logprobs).tolist()
        return scores
