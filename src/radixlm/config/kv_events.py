"""`--kv-events-config`: where the prefix cache's events are published, with SGLang's field names."""

from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

from radixlm.errors import StartupError

Endpoint = Annotated[str, Meta(pattern=r"^(tcp://\S+:[1-9]\d{0,4}|ipc://.+)$")]
Count = Annotated[int, Meta(ge=0, le=10**9)]
DEFAULT_ENDPOINT = "tcp://127.0.0.1:5557"  # events hold prompts, so other machines get them only on request
WILDCARDS = ("*", "0.0.0.0", "[::]")


class KVEventsConfig(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    publisher: Literal["null", "zmq"] = "null"
    endpoint: Endpoint | None = None
    bind: bool | None = None  # or else connect. By default only a wildcard, a path or the default endpoint is bound
    replay_endpoint: Endpoint | None = None
    buffer_steps: Count = 10_000  # batches that are kept for replay
    hwm: Count = 100_000  # batches that a slow subscriber may fall behind before it loses some
    topic: str = ""
    first_rank: Count = 0  # the data-parallel rank of this engine's first cache
    max_queue_size: Count = 0  # has no effect, since batches go straight to ZeroMQ
    enable_kv_cache_events: bool = True  # vLLM's switch

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        """None if nothing is to be published."""
        try:
            config = msgspec.json.decode(text or "{}", type=cls)
        except msgspec.ValidationError as error:
            raise StartupError(f"--kv-events-config is not valid: {error}; see docs/kv-events.md") from None
        return config if config.publisher == "zmq" and config.enable_kv_cache_events else None

    @property
    def binds(self) -> bool:
        if self.bind is not None or self.endpoint is None:
            return self.bind is not False
        return self.endpoint.startswith("ipc:") or _split(self.endpoint)[0] in WILDCARDS

    def find_endpoints(self, rank: int) -> tuple[str, str | None]:
        """Where a data-parallel rank publishes, and where it replays."""
        replay = self.replay_endpoint
        return _shift(self.endpoint or DEFAULT_ENDPOINT, rank), replay and _shift(replay, rank)

    def describe(self, page_size: object, dp_size: int) -> dict[str, Any] | None:
        """`/server_info`'s `kv_events`, from which routers find the publishers."""
        endpoint, _ = self.find_endpoints(self.first_rank)
        if not endpoint.startswith("tcp:"):
            return None
        host, port = _split(endpoint)
        address = {"publisher": self.publisher, "endpoint_host": host, "endpoint_port_base": int(port)}
        return address | {"topic": self.topic, "block_size": page_size, "dp_size": dp_size}


def for_replica(text: str | None, rank: int) -> str | None:
    """The flag's value for one of the replicas."""
    config = KVEventsConfig.parse(text)
    if config is None:
        return None
    return msgspec.json.encode(msgspec.structs.replace(config, first_rank=config.first_rank + rank)).decode()


def _split(endpoint: str) -> tuple[str, str]:
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    return host, port


def _shift(endpoint: str, rank: int) -> str:
    if endpoint.startswith("ipc:"):
        return f"{endpoint}_dp{rank}" if rank else endpoint
    host, port = _split(endpoint)
    if int(port) + rank > 65535:
        raise StartupError(f"--kv-events-config needs the port {int(port) + rank}; choose a lower one")
    return f"tcp://{host}:{int(port) + rank}"
