"""Reranking with a model that generates, such as Qwen3-Reranker.

Its chat template asks whether a document answers a query. The score is the probability of "yes" against "no" as the
next token.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radixlm.engine.frontend.engine_client import IndexedOutput
from radixlm.engine.frontend.input_processor import InputProcessor
from radixlm.engine.frontend.inputs import CallOptions, PromptOptions
from radixlm.engine.frontend.pooling import MAX_PAIR_CHARS, Pair, PoolingCall, sigmoid
from radixlm.engine.frontend.prompts import PromptBatch, PromptProcessor
from radixlm.engine.frontend.sampling_params import SamplingParams
from radixlm.engine.frontend.validation import renaming_errors
from radixlm.errors import EngineError, RequestError
from radixlm.text.tokenizer import Tokenizer
from radixlm.types import LogprobQuery, Pooling

QUESTION = '"yes" or "no"'  # a chat template with these words is a reranker's
DOCUMENT_MARK = "\U0010fffd"  # a private-use character, to find where the template puts the document
SCORE = Pooling(size=1, labels=("yes",), squashes_scores=True)


class YesNoCall(PoolingCall):
    def __init__(
        self,
        processor: InputProcessor,
        tokenizer: Tokenizer | None,
        pairs: Sequence[Pair],
        call: CallOptions,
        instruction: str | None,
    ) -> None:
        answers: list[Any] = [tokenizer.backend.token_to_id(word) for word in ("yes", "no")] if tokenizer else [None]
        if tokenizer is None or QUESTION not in tokenizer.chat.source or None in answers:
            raise RequestError(
                "model",
                f"this model generates text, and its chat template does not ask for {QUESTION}; serve a cross-encoder, "
                "or Qwen3-Reranker with its template (--chat-template)",
            )
        processor.check_count("text", len(pairs))
        if sum(len(query) + len(document) + len(instruction or "") for query, document in pairs) > MAX_PAIR_CHARS:
            raise RequestError("text", f"the pairs of a call may have {MAX_PAIR_CHARS} characters; split it")
        if call.truncation_side == "left":
            raise RequestError("truncation_side", "this model's documents are cut at their end; leave it out")

        reader = processor.prompts.truncating(call.truncate_prompt_tokens, keeps_end=False)
        prompts: list[Any] = [tokenizer.chat.render_pair(*pair, instruction) for pair in pairs]
        if reader.truncates:
            frames = {query: tokenizer.chat.render_pair(query, DOCUMENT_MARK, instruction) for query in dict(pairs)}
            encoded = zip(pairs, reader.encode(prompts, add_special_tokens=False), strict=True)
            prompts = [_cut_document(reader, ids, frames[query]) for (query, _), ids in encoded]
        options = PromptOptions(SamplingParams(max_new_tokens=0), LogprobQuery(token_ids=tuple(answers)))
        with renaming_errors({"input_ids": "text"}):
            group = processor.process(PromptBatch.detect(prompts, False), [options] * len(prompts), call)
        super().__init__(group, SCORE)

    def vectors(self, outputs: list[IndexedOutput]) -> NDArray[np.float32]:
        rows = {index: output.logprobs[0].chosen for index, output in outputs if output.logprobs}
        if len(rows) < len(self.group.requests):
            raise EngineError("the request was aborted", 503)
        logprobs = np.array([rows[index] for index in sorted(rows)], np.float32)
        return sigmoid(logprobs[:, :1] - logprobs[:, 1:])


def _cut_document(reader: PromptProcessor, ids: list[int], frame: str) -> list[int]:
    """Shorten a prompt by the end of its document. `frame` is the same prompt with a mark for the document."""
    if len(ids) <= reader.max_tokens:
        return ids
    before, after = reader.encode(list(frame.rpartition(DOCUMENT_MARK)[::2]), add_special_tokens=False)
    if len(before) + len(after) >= reader.max_tokens:
        raise RequestError("text", f"the template and the query fill all {reader.max_tokens} tokens; shorten the query")
    return ids[: reader.max_tokens - len(after)] + after
