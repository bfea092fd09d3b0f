"""Decides whether a request comes from the server's own machine, and refuses fields that other machines may not use."""

import ipaddress
import socket
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Scope

from radixlm.config.access import parse_host
from radixlm.types import Request

IS_TRUSTED = "radixlm.is_trusted"  # in the scope: the client sent a key, is on this machine, or is on a trusted network
# A request with one of these came through a proxy, so its socket's address is not the client's. Their values are never
# believed, and their presence also covers the case in which uvicorn has replaced the scope's client with one of them.
FORWARDING_HEADERS = frozenset(("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip"))
# Clients commonly copy the unspecified addresses from `--host` into their URL.
OWN_NAMES = frozenset(("localhost", "0.0.0.0", "::", socket.gethostname().lower()))


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def is_own_name(host: str | None) -> bool:
    """Whether this name from a `Host` header means this machine, whatever the owner of any domain does."""
    return host is not None and (host in OWN_NAMES or host.endswith(".localhost") or is_loopback(host))


def is_local(scope: Scope, headers: Headers) -> bool:
    """Whether the client is on this machine. A proxy on this machine is recognized by its headers, or by its `Host`."""
    address, _ = scope.get("client") or ("", 0)
    is_direct = FORWARDING_HEADERS.isdisjoint(headers) and is_own_name(parse_host(headers.get("host", "localhost")))
    return is_direct and is_loopback(address)


def refuse_remote(subject: str) -> HTTPException:
    return HTTPException(
        403,
        f"{subject} is only for clients that connect to the server's loopback address without a proxy; "
        "start the server with --admin-api-key and send that key, or with --network-is-trusted",
    )


def require_trust(scope: Scope, subject: str) -> None:
    if not scope.get(IS_TRUSTED):
        raise refuse_remote(subject)


def check_bootstrap_peers(scope: Scope, requests: Iterable[Request]) -> None:
    """A loopback `bootstrap_host` lets a request choose any port on this machine, so it needs a trusted client."""
    for request in requests:
        if request.bootstrap and request.bootstrap.peer and is_loopback(request.bootstrap.peer[0]):
            require_trust(scope, "a loopback address in bootstrap_host")
