"""A fast serving engine for language models that speaks SGLang's API."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from radixlm.errors import EngineError, RequestError, StartupError
from radixlm.version import __version__

if TYPE_CHECKING:
    from radixlm.config import ServerArgs
    from radixlm.engine.api import Engine

__all__ = ["Engine", "EngineError", "RequestError", "ServerArgs", "StartupError", "__version__"]

_LAZY = {"Engine": "radixlm.engine.api", "ServerArgs": "radixlm.config"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
