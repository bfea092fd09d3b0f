"""Validates the `bootstrap_*` fields, which a router sets to pair a request on a prefill and a decode server."""

import ipaddress
from collections.abc import Collection
from typing import Any

from radixlm.config import ServerArgs
from radixlm.engine.frontend.inputs import CallOptions
from radixlm.engine.frontend.prompts import PromptBatch
from radixlm.engine.frontend.validation import per_prompt
from radixlm.errors import RequestError
from radixlm.types import Bootstrap

FIELDS = ("bootstrap_room", "bootstrap_host", "bootstrap_port")


def read_bootstraps(
    args: ServerArgs, call: CallOptions, batch: PromptBatch, num_samples: int
) -> list[Bootstrap | None]:
    """One for each prompt. A call without the fields is served by this server alone."""
    num_prompts = len(batch.values)
    given = next((name for name in FIELDS if getattr(call, name) is not None), None)
    if given is None:
        return [None] * num_prompts
    if args.disaggregation_mode == "null":
        raise RequestError(given, "this server was started without --disaggregation-mode")

    def each(name: str) -> list[Any]:
        value = getattr(call, name)
        is_per_sample = isinstance(value, list) and len(value) == num_prompts * num_samples  # as in a routed chat
        return value[::num_samples] if is_per_sample else per_prompt(name, value, num_prompts)

    rooms = each("bootstrap_room")
    if None in rooms:
        raise RequestError("bootstrap_room", "is needed with the other bootstrap fields")
    if not isinstance(call.bootstrap_room, list):
        rooms = [(room + index) % 2**64 for index, room in enumerate(rooms)]
    if not all(0 <= room < 2**64 for room in each("bootstrap_room")) or len(set(rooms)) < num_prompts:
        raise RequestError("bootstrap_room", "must be from 0 to 2^64 - 1, and differ from prompt to prompt")
    if args.disaggregation_mode == "prefill":
        return [Bootstrap(room) for room in rooms]
    ports = [port or args.disaggregation_bootstrap_port for port in each("bootstrap_port")]
    allowed = args.disaggregation_allowed_hosts or ()
    peers = zip(rooms, each("bootstrap_host"), ports, strict=True)
    return [Bootstrap(room, (check_peer(host, port, allowed), port)) for room, host, port in peers]


def check_peer(host: str | None, port: int, allowed: Collection[str]) -> str:
    """The name to connect to, if `host` is a loopback address or is listed. Nothing is looked up."""
    if host is None:
        raise RequestError("bootstrap_host", "is needed with bootstrap_room")
    name = host.lower().removeprefix("[").removesuffix("]")
    if name == "localhost":
        return "127.0.0.1"
    bracketed = f"[{name}]" if ":" in name else name
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        address = None
    if address and address.is_loopback and "%" not in name:
        return str(address)
    spellings = {name, bracketed, f"{bracketed}:{port}"} if address or ":" not in name else set()
    if spellings.isdisjoint(map(str.lower, allowed)):
        raise RequestError("bootstrap_host", "is neither a loopback address nor in --disaggregation-allowed-hosts")
    return name
