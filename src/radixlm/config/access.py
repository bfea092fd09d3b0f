"""The settings that say who may call the server: its keys, and the allowed origins and hosts."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from radixlm.errors import StartupError

if TYPE_CHECKING:
    from radixlm.config.args import ServerArgs

ANY = "*"
DEFAULT_PORTS = {"http": 80, "https": 443}
# What a shell, Compose, Kubernetes or Windows leaves behind when it does not substitute a variable.
UNEXPANDED = re.compile(r"\$\{.*\}|\$\(.*\)|\$[A-Z_]+|%[A-Z_]+%")
HOST_NAME = re.compile(r"[a-z0-9_.:-]+")


def check_access(args: ServerArgs) -> None:
    for name, key in ("--api-key", args.api_key), ("--admin-api-key", args.admin_api_key):
        if key and (key != key.strip() or not key.isprintable()):
            raise StartupError(f"{name} has a line break, or a space at one end, which no client can send; remove it")
        if key and UNEXPANDED.fullmatch(key):
            raise StartupError(f"{name} is the name of a variable that was not substituted; give the key itself")
    for origin in args.allowed_origins or ():
        if origin != ANY and parse_origin(origin) is None:
            raise StartupError(f"--allowed-origins takes origins such as http://localhost:3000, or *; not {origin!r}")
    for host in args.allowed_hosts or ():
        if host != ANY and parse_host(host) is None:
            raise StartupError(f"--allowed-hosts takes names such as llm.example.com, or *; not {host!r}")


def parse_host(text: str) -> str | None:
    """The lower-case name or address in `host[:port]`. None if the text is anything else."""
    try:
        parts = urlsplit(f"//{text}")
        name, _ = parts.hostname or "", parts.port  # reading the port checks it
    except ValueError:
        return None
    return name.removesuffix(".") if parts.netloc == text and "@" not in text and HOST_NAME.fullmatch(name) else None


def parse_origin(text: str) -> str | None:
    """`scheme://host[:port]` as a browser spells it in `Origin`. None if the text is anything else, such as `null`."""
    scheme, _, host = text.lower().partition("://")
    host = host.removesuffix("/").removesuffix(f":{DEFAULT_PORTS.get(scheme)}")
    return f"{scheme}://{host}" if re.fullmatch(r"[a-z][a-z0-9+.-]*", scheme) and parse_host(host) is not None else None
