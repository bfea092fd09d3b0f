"""OpenAI, Azure OpenAI, and any server that speaks their API."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from radixlm.lang.backend import provider
from radixlm.lang.backend.base_backend import BackendReply, BaseBackend
from radixlm.lang.chat_template import ChatTemplate
from radixlm.lang.choices import ChoicesDecision, ChoicesSamplingMethod
from radixlm.lang.ir import GenParams
from radixlm.lang.transcript import Transcript

COMPLETION_MODELS = ("gpt-3.5-turbo-instruct", "davinci-002", "babbage-002")
ALWAYS_SENT = ("temperature", "top_p")  # other servers have other defaults
NUM_TRIES = 3
RETRY_SECONDS = 5
FORCE = 100  # a logit bias that rules out every token without it
MAX_BIASES = 300


class OpenAI(BaseBackend):
    def __init__(
        self,
        model_name: str,
        is_chat_model: bool | None = None,
        chat_template: ChatTemplate | None = None,
        is_azure: bool = False,
        **options: Any,
    ) -> None:
        """`options` are the client's, such as `api_key`, `base_url` or `azure_endpoint`."""
        self._sdk = provider.load_sdk("openai", "openai")
        self.client = (self._sdk.AzureOpenAI if is_azure else self._sdk.OpenAI)(**options)
        self.model_name = model_name
        self.is_chat_model = model_name not in COMPLETION_MODELS if is_chat_model is None else is_chat_model
        self.chat_template = chat_template or self.chat_template
        self.token_usage = provider.TokenUsage()
        self._limit_name = "max_tokens"

    @cached_property
    def tokenizer(self) -> Any:
        """A completion model's tiktoken encoding, for `select` and whole numbers. It may be assigned."""
        tiktoken = provider.load_sdk("tiktoken", "openai")
        with suppress(KeyError):
            return tiktoken.encoding_for_model(self.model_name)
        return tiktoken.get_encoding("cl100k_base")

    def generate(self, transcript: Transcript, sampling: GenParams) -> BackendReply:
        reply = self._complete(self._request(transcript, sampling))
        return reply._replace(texts=[f'"{text}"' for text in reply.texts]) if sampling.dtype == "str" else reply

    def stream(self, transcript: Transcript, sampling: GenParams) -> Iterator[BackendReply]:
        if sampling.dtype is not None:
            yield self.generate(transcript, sampling)
            return
        request = self._request(transcript, sampling) | {"stream": True, "stream_options": {"include_usage": True}}
        with self._send(request) as chunks:
            for delta in provider.read_chunks(chunks):
                self.token_usage.add(delta.meta_info)
                yield delta

    def select(
        self, transcript: Transcript, choices: list[str], temperature: float, method: ChoicesSamplingMethod
    ) -> ChoicesDecision:
        """Token by token, the model must take the next token of a choice that has matched so far."""
        if self.is_chat_model:
            return super().select(transcript, choices, temperature, method)
        encode, decode = self.tokenizer.encode_ordinary, self.tokenizer.decode
        prompt, rows = encode(transcript.text), [encode(choice) for choice in choices]
        scores, alive = [0] * len(choices), list(range(len(choices)))
        position = 0
        while len(alive) > 1 and (offered := {i: rows[i][position] for i in alive if position < len(rows[i])}):
            tokens = list(dict.fromkeys(offered.values()))
            if len(tokens) > 1:
                request = {"prompt": prompt, "max_tokens": 1, "temperature": temperature}
                (text,) = self._complete(request | {"logit_bias": {str(token): FORCE for token in tokens}}).texts
                if not (tokens := [token for token in tokens if decode([token]) == text]):
                    raise RuntimeError(f"the model wrote {text!r}, which is in no choice; is `tokenizer` the model's?")
            alive = [i for i, token in offered.items() if token == tokens[0]]
            for i in alive:
                scores[i] += 1
            prompt, position = [*prompt, tokens[0]], position + 1
        return ChoicesDecision(choices[scores.index(max(scores))], {"scores": scores})

    def shutdown(self) -> None:
        self.client.close()

    def _request(self, transcript: Transcript, sampling: GenParams) -> dict[str, Any]:
        sampling = replace(sampling, stop=(*sampling.stop, *transcript.template.stop_str))
        if self.is_chat_model:
            if transcript.role != "assistant" or transcript.begun:
                problem = "with a chat model, a gen must open the assistant's role, as in assistant(gen(...))"
                raise ValueError(f"{problem}; or set num_api_spec_tokens")
            settings = provider.chat_settings(sampling, "an OpenAI chat model", ALWAYS_SENT)
            return {"messages": transcript.conversation(), **settings}
        if transcript.media("image") or transcript.media("video"):
            raise ValueError("a completion model takes no images or videos; use a chat model")
        request: dict[str, Any] = {"prompt": transcript.text}
        if sampling.dtype == "str":
            request, sampling = {"prompt": transcript.text + '"'}, replace(sampling, dtype=None, stop=('"',))
        elif sampling.dtype == "int":
            request["logit_bias"], sampling = self._digit_bias, replace(sampling, dtype=None, stop=(" ",))
        return request | provider.translate(sampling, provider.OPENAI_NAMES, "an OpenAI completion model", ALWAYS_SENT)

    @cached_property
    def _digit_bias(self) -> dict[str, int]:
        """Allows the first tokens made of digits, and a space or the end of the text to stop them."""
        tokenizer = self.tokenizer
        tokens = sorted(tokenizer.encode_single_token(each) for each in tokenizer.token_byte_values() if each.isdigit())
        allowed = [tokenizer.eot_token, tokenizer.encode_single_token(" "), *tokens]
        return {str(token): FORCE for token in islice(allowed, MAX_BIASES)}

    def _complete(self, request: dict[str, Any]) -> BackendReply:
        reply = provider.read_completion(self._send(request))
        self.token_usage.add(reply.meta_info)
        return reply

    def _send(self, request: dict[str, Any]) -> Any:
        sdk = self._sdk
        for _ in range(NUM_TRIES - 1):
            with suppress(sdk.RateLimitError, sdk.APIConnectionError, sdk.InternalServerError):
                return self._create(**request)
            time.sleep(RETRY_SECONDS)
        return self._create(**request)

    def _create(self, max_tokens: int, **request: Any) -> Any:
        """Older servers know only `max_tokens`, and reasoning models take only `max_completion_tokens`."""
        route = self.client.chat.completions if self.is_chat_model else self.client.completions
        name = self._limit_name
        try:
            return route.create(model=self.model_name, **{name: max_tokens}, **request)
        except self._sdk.BadRequestError as error:
            if (name, error.param, error.code) != ("max_tokens", "max_tokens", "unsupported_parameter"):
                raise
        self._limit_name = "max_completion_tokens"
        return self._create(max_tokens, **request)
