"""Keeps web pages from calling the server through a visitor's browser, unless the operator lists them.

CORS alone would not do that: a browser sends a form's POST or an image's GET without asking first, and only hides the
reply. And a page that points its own domain at this server's address (DNS rebinding) has the same origin as the server,
so only `Host` gives it away.
"""

import ipaddress
import socket

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from radixlm.config import ServerArgs
from radixlm.config.access import ANY, parse_host, parse_origin
from radixlm.server.auth.peers import is_loopback, is_own_name

OWN_SITE = ("same-origin", "none")  # in Sec-Fetch-Site; "none" is the address bar


class OriginPolicy:
    def __init__(self, args: ServerArgs) -> None:
        self.origins = [parse_origin(origin) or ANY for origin in args.allowed_origins or ()]
        self._hosts = {args.host.lower(), *(parse_host(host) or ANY for host in args.allowed_hosts or ())}
        self._is_on_loopback = is_loopback(args.host) or is_loopback(_look_up(args.host))
        self._checks_hosts = self._is_on_loopback or bool(args.allowed_hosts)

    def check(self, headers: Headers, *, has_key: bool, is_public: bool, acts_without_key: bool) -> None:
        """Raises a 403.

        Other sites may link to a route that `is_public`. A route that `acts_without_key` changes the server's state
        and asks for no key, so a browser must show that the request comes from a page that is allowed.
        """
        origin, site, host = headers.get("origin"), headers.get("sec-fetch-site"), headers.get("host", "localhost")
        # Every browser's User-Agent has "Gecko" in it, and a page cannot change that header without a preflight.
        is_browser = origin is not None or site is not None or "Gecko" in headers.get("user-agent", "")
        needs_proof = acts_without_key and is_browser
        checks_host = needs_proof or (self._checks_hosts and (is_browser or not has_key))
        if checks_host and not self._knows(parse_host(host)):
            raise HTTPException(403, f"this server is not known as {host[:100]!r}; add that name to --allowed-hosts")
        if site in OWN_SITE:  # which also holds behind a proxy that rewrites `Host`
            return
        if origin is not None:
            is_own = site is None and origin.lower().partition("://")[2] == host.lower()
            if not (is_own or origin in self.origins or ANY in self.origins):
                raise HTTPException(
                    403, f"pages from {origin[:100]!r} may not call this server; add their origin to --allowed-origins"
                )
        elif needs_proof or (site is not None and not is_public):
            raise HTTPException(
                403, "the browser did not name the calling page; use fetch() from a page that is in --allowed-origins"
            )

    def _knows(self, host: str | None) -> bool:
        if host in self._hosts or ANY in self._hosts or is_own_name(host):
            return True
        try:
            ipaddress.ip_address(host or "")
        except ValueError:
            return False
        return not self._is_on_loopback  # an address cannot be rebound, and probes and routers use it


def _look_up(name: str) -> str:
    """The address that the server listens on, if `--host` is a name."""
    try:
        return name if ":" in name else socket.gethostbyname(name)
    except (OSError, UnicodeError):
        return name
