"""An `Engine` in this process as a backend, with no HTTP between."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from copy import copy
from typing import Any, ClassVar

from radixlm.engine.api import Engine
from radixlm.lang.backend.generate_api import Body, GenerateBackend


class EngineBackend(GenerateBackend):
    _made: ClassVar[weakref.WeakKeyDictionary[Engine, EngineBackend]] = weakref.WeakKeyDictionary()

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        if (tokenizer := engine._frontend.tokenizer) is None:
            raise ValueError("programs are made of text, so the engine needs its tokenizer; drop skip_tokenizer_init")
        self._engine = engine
        self._codec = tokenizer
        self.chat_template = self._own_template()

    @classmethod
    def of(cls, engine: Engine) -> EngineBackend:
        """The backend is cached with a weak reference to its engine. States get copies, which keep the engine alive."""
        if (known := cls._made.get(engine)) is None:
            known = cls._made[engine] = cls(weakref.proxy(engine))
        backend = copy(known)
        backend._engine = engine
        return backend

    def request(self, body: Body) -> Any:
        return self._engine.generate(**body)

    def events(self, body: Body) -> Iterator[Body]:
        yield from self.request(body)

    def flush_cache(self) -> bool:
        return self._engine.flush_cache().success

    def get_server_info(self) -> dict[str, Any]:
        return self._engine.get_server_info()

    def _tokenizer_info(self) -> dict[str, Any]:
        return self._engine.get_tokenizer_info()

    def _encode(self, text: str) -> list[int]:
        return next(self._codec.encode([text], add_special_tokens=False))
