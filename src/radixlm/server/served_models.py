"""The models of a server, and how a request finds and holds the one that it names.

`ServedModels` has one model, which answers to any name and stays loaded. `model_pool.py` extends it to several.
Everything here belongs to the event loop.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from starlette.requests import Request

from radixlm.cancellation import CancelScope
from radixlm.config import ServerArgs
from radixlm.config.adapters import parse_paths
from radixlm.engine.frontend import Frontend
from radixlm.engine.frontend.input_processor import CallLimits
from radixlm.engine.frontend.sessions import Sessions
from radixlm.errors import EngineError, RequestError
from radixlm.server.metrics import Metrics
from radixlm.text.infill import find_infill_format
from radixlm.types import EngineInfo

LIMITS = CallLimits(num_requests=8192, num_values=2**25)
SHUTTING_DOWN = "the server is shutting down"
DEFAULT_TAG = "latest"  # Ollama's clients add it to a name that has no tag


class ModelFacts(NamedTuple):
    """What a load has shown of a model."""

    ready: EngineInfo
    template: str = ""
    can_reason: bool = False
    can_infill: bool = False


@dataclass(eq=False)
class ServedModel:
    """A model, loaded or not. Its facts, sessions and metrics outlast its engine."""

    args: ServerArgs
    frontend: Frontend | None = None
    facts: ModelFacts | None = None
    metrics: Metrics | None = None
    sessions: Sessions = field(default_factory=Sessions)
    is_pinned: bool = False  # an admin route may have changed it, and unloading it would undo that
    keep_alive: float | None = None  # the latest request's idle timeout, in seconds, if it gave one
    expires_at: float = math.inf  # the Unix time at which it will be unloaded if nobody uses it
    used_at: float = 0.0

    def __post_init__(self) -> None:
        self.name = self.args.served_model_name or self.args.model_path
        if self.args.enable_metrics:
            self.metrics = Metrics(self.name, 0)

    @property
    def num_bytes(self) -> int:
        """The memory that it is sure to hold while loaded. On a CPU the KV cache takes memory only as it fills."""
        ready = self.require_frontend().ready
        return ready.memory_bytes["weight"] if ready.chosen["device"] == "cpu" else sum(ready.memory_bytes.values())

    def attach(self, frontend: Frontend) -> None:
        frontend.sessions, self.facts = self.sessions, ModelFacts(frontend.ready)
        if tokenizer := frontend.tokenizer:
            chat, infill = tokenizer.chat, find_infill_format(tokenizer.backend.token_to_id)
            self.facts = ModelFacts(frontend.ready, chat.source, chat.format.reasoning is not None, infill is not None)
        if self.metrics:
            self.metrics.restart(frontend.ready.num_pool_tokens)
            frontend.client.observe(self.metrics)
        self.frontend = frontend

    def require_frontend(self) -> Frontend:
        if self.frontend is None:
            raise EngineError("the model is still loading", 503)
        return self.frontend


class ServedModels:
    def __init__(self, *models: ServerArgs) -> None:
        self.all = list(map(ServedModel, models))
        # The model that gets every request, unless requests choose one by its name.
        self.only: ServedModel | None = self.all[0]
        self.is_draining = False

    def check_open(self) -> None:
        if self.is_draining:
            raise EngineError(SHUTTING_DOWN, 503)

    def find(self, name: str | None) -> ServedModel:
        return self.all[0]

    def is_serving(self, model: ServedModel) -> bool:
        """Whether it is loaded, and has not been chosen for unloading."""
        return model.frontend is not None

    def list_adapters(self, model: ServedModel) -> dict[str, str]:
        """The path of each of its LoRA adapters, by the name that a request gives for it."""
        configured = {path.lora_name: path.lora_path for path in parse_paths(model.args.lora_paths).values()}
        paths = model.frontend.admin.adapter_paths if model.frontend else configured
        return paths if self.only else {f"{model.name}:{name}": path for name, path in paths.items()}

    async def hold(self, model: ServedModel, scope: CancelScope) -> None:
        """Loads the model if that is done on demand, and keeps it loaded until the scope closes.

        If the model is finishing its requests in order to be unloaded, the caller waits for its next load.
        """

    async def unload(self, model: ServedModel) -> None:
        raise RequestError("model", "a server with one model keeps it loaded; list it under `models` in a config file")

    def stop(self, reason: str) -> None:
        """Fails the requests in flight."""
        for model in self.all:
            if model.frontend:
                model.frontend.client.stop(reason)


def models_of(request: Request) -> ServedModels:
    models: ServedModels = request.app.state.models
    return models
