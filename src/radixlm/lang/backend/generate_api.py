"""Implements gen and select on top of `/generate`, for both a remote server and an `Engine` in this process."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from radixlm.global_config import global_config
from radixlm.lang.backend.base_backend import BackendReply, BaseBackend
from radixlm.lang.chat_template import ChatTemplate, get_chat_template
from radixlm.lang.choices import ChoicesDecision, ChoicesSamplingMethod, mean
from radixlm.lang.ir import GenParams
from radixlm.lang.transcript import Transcript

Body = dict[str, Any]

DTYPES = {  # a regex, and more stops
    "int": (r"[-+]?[0-9]+[ \n]*", (" ", "\n")),
    "float": (r"[-+]?[0-9]*\.?[0-9]+[ \n]*", (" ", "\n")),
    "str": (r"\"[\w\d\s]*\"", ()),
    "bool": (r"(True|False)", ()),
}
LOGPROB_FIELDS = ("return_logprob", "logprob_start_len", "top_logprobs_num", "return_text_in_logprobs")
MAX_GREEDY_TEMPERATURE = 1e-5


class GenerateBackend(BaseBackend):
    has_cache = True

    def __init__(self) -> None:
        self._stop_ids: dict[str, list[int]] = {}

    @abstractmethod
    def request(self, body: Body) -> Any:
        """The reply of `/generate`."""

    @abstractmethod
    def events(self, body: Body) -> Iterator[Body]:
        """The events of a streamed `/generate`."""

    @abstractmethod
    def get_server_info(self) -> dict[str, Any]: ...

    @abstractmethod
    def _tokenizer_info(self) -> dict[str, Any] | None:
        """None if the server shows no tokenizer."""

    @abstractmethod
    def _encode(self, text: str) -> list[int]:
        """Tokenise a text without a BOS token."""

    def generate(self, transcript: Transcript, sampling: GenParams) -> BackendReply:
        reply = self.request(self._body(transcript, sampling))
        results = [_checked(result) for result in (reply if isinstance(reply, list) else [reply])]
        return BackendReply([result["text"] for result in results], results[0]["meta_info"])

    def stream(self, transcript: Transcript, sampling: GenParams) -> Iterator[BackendReply]:
        return self.deltas(self._body(transcript, sampling))

    def deltas(self, body: Body) -> Iterator[BackendReply]:
        """Each event's new text with the meta info so far, whether the server streams deltas or whole texts."""
        is_incremental, num_sent = self._settings.get("incremental_streaming_output"), 0
        logprobs: dict[str, list[Any]] = {}
        for event in map(_checked, self.events(body | {"stream": True})):
            text, meta_info = event["text"][num_sent:], event["meta_info"]
            if is_incremental:
                new = {key: value for key, value in meta_info.items() if key.endswith("_logprobs")}
                logprobs |= {key: logprobs.get(key, []) + value for key, value in new.items()}
            else:
                num_sent += len(text)
            yield BackendReply([text], meta_info | logprobs)

    def select(
        self, transcript: Transcript, choices: list[str], temperature: float, method: ChoicesSamplingMethod
    ) -> ChoicesDecision:
        if temperature > MAX_GREEDY_TEMPERATURE:
            raise ValueError("select takes the best choice, so its temperature must be 0")
        context = _prompt(transcript)
        prompt, media = context["text"], {name: [urls] * len(choices) for name, urls in _media(transcript).items()}
        num_prompt_tokens = self._prefill(context)["meta_info"]["prompt_tokens"] if prompt else 0
        # The prompt's last token may merge with a choice, so it is scored too. The first token asked for never is.
        texts = [prompt + choice for choice in choices]
        results = self._score(context | media | {"text": texts}, start=max(num_prompt_tokens - 2, 0))
        rows = [result["input_token_logprobs"][1:] for result in results]
        if not all(rows):
            raise ValueError("select needs some text before it, to score its choices against")
        if num_prompt_tokens > 1:
            rows = _without_boundary(rows, prompt)
        alone = None
        if method.requires_unconditional_logprobs:
            scored = self._score({"input_ids": [[token for _, token, _ in row] for row in rows]}, start=0)
            alone = [result["input_token_logprobs"] for result in scored]
        return method(
            choices=choices,
            normalized_prompt_logprobs=[mean([logprob for logprob, _, _ in row]) for row in rows],
            input_token_logprobs=rows,
            output_token_logprobs=[result["output_token_logprobs"] for result in results],
            unconditional_token_logprobs=alone,
        )

    def warm_up(self, transcript: Transcript) -> None:
        if transcript.text and not self._settings.get("disable_radix_cache"):
            self._prefill(_prompt(transcript, is_free=True))

    def cache_prefix(self, prefix_str: str) -> None:
        if not self._settings.get("disable_radix_cache"):
            self._prefill({"text": prefix_str})

    def _own_template(self) -> ChatTemplate:
        """The template that the server's chat routes use; for a model that has none, the default one."""
        info = self._tokenizer or {}
        source = info.get("chat_template")
        if not (source := source.get("default") if isinstance(source, dict) else source):
            tokens = {f"{kind}_token": token for kind, token in (info.get("placeholders") or {}).items()}
            return replace(get_chat_template("default"), **tokens)
        from radixlm.lang.model_template import ModelTemplate  # Jinja is slow to import

        return ModelTemplate(source, info)

    @cached_property
    def _tokenizer(self) -> dict[str, Any] | None:
        return self._tokenizer_info()

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return self.get_server_info()

    def _body(self, transcript: Transcript, sampling: GenParams) -> Body:
        params, ends = asdict(sampling), transcript.template.stop_str
        regex, stops = DTYPES.get(params.pop("dtype"), (sampling.regex, ()))
        logprobs = {name: value for name in LOGPROB_FIELDS if (value := params.pop(name)) is not None}
        params |= {
            "regex": regex,
            "stop": list(dict.fromkeys((*sampling.stop, *stops, *ends))),
            "stop_token_ids": [*sampling.stop_token_ids, *(token for end in ends for token in self._as_token(end))],
            "skip_special_tokens": global_config.skip_special_tokens_in_output,
            "spaces_between_special_tokens": global_config.spaces_between_special_tokens_in_out,
        }
        return _prompt(transcript, is_free=not sampling.is_constrained) | {"sampling_params": params, **logprobs}

    def _as_token(self, stop: str) -> list[int]:
        """A stop's token id, if it is one token. A stop string would miss a special token, which is not in the text."""
        if stop not in self._stop_ids:
            token_ids = self._encode(stop) if self._tokenizer else []
            self._stop_ids[stop] = token_ids if len(token_ids) == 1 else []
        return self._stop_ids[stop]

    def _prefill(self, prompt: Body) -> Body:
        return _checked(self.request(prompt | {"sampling_params": {"max_new_tokens": 0}}))

    def _score(self, prompts: Body, *, start: int) -> list[Body]:
        asked = {"return_logprob": True, "return_text_in_logprobs": True, "logprob_start_len": start}
        results = self.request(prompts | asked | {"sampling_params": {"max_new_tokens": 0, "temperature": 0}})
        return [_checked(result)["meta_info"] for result in results]


def _prompt(transcript: Transcript, *, is_free: bool = False) -> Body:
    """The prompt's fields for `/generate`. A BOS is sent as text, since it may change how the next word is split."""
    text, opening = transcript.prompt(is_free=is_free), transcript.opening
    fields: Body = {"text": text} if opening is None else {"text": opening + text, "add_special_tokens": False}
    return fields | _media(transcript)


def _media(transcript: Transcript) -> Body:
    media = {"image_data": transcript.media("image"), "video_data": transcript.media("video")}
    return {field: urls for field, urls in media.items() if urls}


def _checked(result: Body) -> Body:
    finish = result["meta_info"].get("finish_reason") or {}
    if finish.get("type") == "abort":
        raise RuntimeError(f"the request was aborted: {finish.get('message')}")
    return result


def _without_boundary(rows: list[list[Any]], prompt: str) -> list[list[Any]]:
    """Each choice's logprobs begin at the prompt's last token. Drop that entry unless it merged with the choice."""
    is_shared = len({row[0][1] for row in rows}) == 1

    def is_unchanged(piece: str) -> bool:
        return prompt.endswith(piece) or (is_shared and "\ufffd" in piece)  # the last bytes of a character

    return [row[1:] if len(row) > 1 and is_unchanged(row[0][2]) else row for row in rows]
