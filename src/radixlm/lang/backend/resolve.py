"""Finds the `BaseBackend` for the `backend=` argument, which may be an `Engine`, a `Runtime` or None."""

import sys
from typing import Any

from radixlm.global_config import global_config
from radixlm.lang.backend.base_backend import BaseBackend


def find_backend(given: Any) -> BaseBackend:
    """The backend for what a user named, or else for the default."""
    given = global_config.default_backend if given is None else given
    if given is None:
        raise ValueError("there is no backend: pass backend=, or call set_default_backend() first")
    if isinstance(backend := getattr(given, "endpoint", given), BaseBackend):
        return backend
    engines = sys.modules.get("radixlm.engine.api")  # it is loaded if this is an engine
    if engines and isinstance(given, engines.Engine):
        from radixlm.lang.backend.engine import EngineBackend

        return EngineBackend.of(given)
    raise TypeError(f"a backend is an Engine, a RuntimeEndpoint, a Runtime or a provider's, not {given!r:.80}")
