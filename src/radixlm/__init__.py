"""A fast serving engine for language models that speaks SGLang's API."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from radixlm.errors import EngineError, RequestError, StartupError
from radixlm.global_config import global_config
from radixlm.version import __version__

if TYPE_CHECKING:
    from radixlm.config import ServerArgs
    from radixlm.engine.api import Engine
    from radixlm.lang.api import (
        assistant,
        assistant_begin,
        assistant_end,
        flush_cache,
        function,
        gen,
        gen_int,
        gen_string,
        get_server_info,
        image,
        select,
        separate_reasoning,
        set_default_backend,
        system,
        system_begin,
        system_end,
        user,
        user_begin,
        user_end,
        video,
    )
    from radixlm.lang.backend.anthropic import Anthropic
    from radixlm.lang.backend.litellm import LiteLLM
    from radixlm.lang.backend.openai import OpenAI
    from radixlm.lang.backend.runtime import Runtime
    from radixlm.lang.backend.runtime_endpoint import RuntimeEndpoint
    from radixlm.lang.backend.vertexai import VertexAI
    from radixlm.lang.choices import (
        greedy_token_selection,
        token_length_normalized,
        unconditional_likelihood_normalized,
    )

__all__ = [
    "Anthropic", "Engine", "EngineError", "LiteLLM", "OpenAI", "RequestError", "Runtime", "RuntimeEndpoint",
    "ServerArgs", "StartupError", "VertexAI", "__version__", "assistant", "assistant_begin", "assistant_end",
    "flush_cache", "function", "gen", "gen_int", "gen_string", "get_server_info", "global_config",
    "greedy_token_selection", "image", "select", "separate_reasoning", "set_default_backend", "system", "system_begin",
    "system_end", "token_length_normalized", "unconditional_likelihood_normalized", "user", "user_begin", "user_end",
    "video",
]  # fmt: skip

# Where each public name is defined, if not in `lang.api`. Its module loads when the name is first used.
_HOMES = {
    "Anthropic": "lang.backend.anthropic",
    "Engine": "engine.api",
    "LiteLLM": "lang.backend.litellm",
    "OpenAI": "lang.backend.openai",
    "Runtime": "lang.backend.runtime",
    "RuntimeEndpoint": "lang.backend.runtime_endpoint",
    "ServerArgs": "config",
    "VertexAI": "lang.backend.vertexai",
    "greedy_token_selection": "lang.choices",
    "token_length_normalized": "lang.choices",
    "unconditional_likelihood_normalized": "lang.choices",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"radixlm.{_HOMES.get(name, 'lang.api')}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
