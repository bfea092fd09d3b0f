"""Code that the backends for hosted APIs share: translating settings, and reading OpenAI-style replies."""

import json
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from importlib import import_module
from typing import Any

from radixlm.lang.backend.base_backend import BackendReply
from radixlm.lang.ir import GenParams

DEFAULTS = asdict(GenParams())
# Settings under their names in OpenAI's API.
OPENAI_NAMES = {
    "max_new_tokens": "max_tokens",
    **{name: name for name in ("n", "stop", "temperature", "top_p", "frequency_penalty", "presence_penalty")},
}


@dataclass
class TokenUsage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False, compare=False)

    def add(self, meta_info: Mapping[str, Any]) -> None:
        with self._lock:
            self.prompt_tokens += meta_info.get("prompt_tokens") or 0
            self.completion_tokens += meta_info.get("completion_tokens") or 0

    def reset(self) -> None:
        with self._lock:
            self.prompt_tokens = self.completion_tokens = 0


def load_sdk(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"this backend needs {module}: pip install 'radixlm[{extra}]' ({error})") from error


def translate(
    sampling: GenParams, names: Mapping[str, str], provider: str, always: Iterable[str] = ()
) -> dict[str, Any]:
    """The token limit and the non-default settings, under a provider's `names`. Warns of settings that it lacks."""
    if sampling.dtype is not None:
        raise ValueError(f"{provider} cannot generate a dtype; ask for the value in words, or give a json_schema")
    if sampling.n > 1 and "n" not in names:
        raise ValueError(f"{provider} gives one sample a call; fork the state instead of setting n")
    kept = {"max_new_tokens", *always}
    given = {name: value for name, value in asdict(sampling).items() if name in kept or value != DEFAULTS[name]}
    if ignored := sorted(name for name in given.keys() - names.keys() if given[name] is not False):
        warnings.warn(f"{provider} does not support {', '.join(ignored)}; the call goes ahead without", stacklevel=1)
    if "json_schema" in given:
        given["json_schema"] = json.loads(given["json_schema"])
    return {names[name]: list(v) if isinstance(v, tuple) else v for name, v in given.items() if name in names}


def meta_info(is_cut_off: bool, num_prompt_tokens: int | None, num_new_tokens: int | None) -> dict[str, Any]:
    """The part of `/generate`'s `meta_info` that every provider can give."""
    finish = {"type": "length" if is_cut_off else "stop"}
    return {"finish_reason": finish, "prompt_tokens": num_prompt_tokens, "completion_tokens": num_new_tokens}


def chat_settings(sampling: GenParams, provider: str, always: Iterable[str] = ()) -> dict[str, Any]:
    """`translate` for a chat completion."""
    settings = translate(sampling, OPENAI_NAMES | {"json_schema": "schema"}, provider, always)
    if "schema" in settings:
        schema = {"name": "reply", "schema": settings.pop("schema")}
        settings["response_format"] = {"type": "json_schema", "json_schema": schema}
    return settings


def read_completion(response: Any) -> BackendReply:
    """A completion or a chat completion."""
    choices = sorted(response.choices, key=lambda choice: choice.index)
    texts = [(each.message.content if hasattr(each, "message") else each.text) or "" for each in choices]
    return BackendReply(texts, _meta_of(choices[0].finish_reason, getattr(response, "usage", None)))


def read_chunks(chunks: Iterable[Any]) -> Iterator[BackendReply]:
    """Read a streamed completion or chat completion. A last, empty piece has the meta info."""
    reason = usage = None
    for chunk in chunks:
        usage = getattr(chunk, "usage", None) or usage
        for choice in chunk.choices:  # none in the chunk with the usage, and in Azure's first
            reason = choice.finish_reason or reason
            if text := getattr(choice.delta, "content", None) if hasattr(choice, "delta") else choice.text:
                yield BackendReply([text], {})
    if reason is None:
        raise ConnectionError("the provider closed the stream before its end")
    yield BackendReply([""], _meta_of(reason, usage))


def _meta_of(reason: str | None, usage: Any) -> dict[str, Any]:
    return meta_info(reason == "length", usage and usage.prompt_tokens, usage and usage.completion_tokens)
