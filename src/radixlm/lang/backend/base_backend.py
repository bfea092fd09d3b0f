"""The interface of a backend. Many threads may call one backend at once."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from radixlm.lang.chat_template import ChatTemplate, get_chat_template
from radixlm.lang.choices import ChoicesDecision, ChoicesSamplingMethod
from radixlm.lang.ir import GenParams
from radixlm.lang.transcript import Transcript


class BackendReply(NamedTuple):
    texts: list[str]  # one for each sample
    meta_info: dict[str, Any]


class BaseBackend(ABC):
    chat_template: ChatTemplate = get_chat_template("default")
    is_chat_model = False  # it takes messages, and cannot continue a text
    has_cache = False

    @abstractmethod
    def generate(self, transcript: Transcript, sampling: GenParams) -> BackendReply: ...

    @abstractmethod
    def stream(self, transcript: Transcript, sampling: GenParams) -> Iterator[BackendReply]:
        """The new text of one sample, piece by piece."""

    def select(
        self, transcript: Transcript, choices: list[str], temperature: float, method: ChoicesSamplingMethod
    ) -> ChoicesDecision:
        raise NotImplementedError(f"this {type(self).__name__} model gives no logprobs to select with; use gen")

    def warm_up(self, transcript: Transcript) -> None:  # noqa: B027
        """Cache a state's text, before its forks or a batch's programs continue it."""

    def cache_prefix(self, prefix_str: str) -> None:  # noqa: B027
        """Cache a text that many prompts begin with."""

    def flush_cache(self) -> bool:
        return False

    def get_server_info(self) -> dict[str, Any] | None:
        return None

    def get_chat_template(self) -> ChatTemplate:
        return self.chat_template

    def shutdown(self) -> None:  # noqa: B027
        """Free what the backend holds."""
