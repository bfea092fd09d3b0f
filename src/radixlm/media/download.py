"""Downloads a file that a client names by URL, without letting the client reach the server's own network (SSRF).

At every redirect, the host is resolved once, all its addresses are checked, and the connection goes to one of those. So
a DNS answer cannot change between the check and the connection.
"""

import http.client
import io
import ipaddress
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import cache
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from radixlm.cancellation import CancelScope
from radixlm.media import MediaError
from radixlm.version import __version__

PORTS = {"http": 80, "https": 443}
MAX_REDIRECTS = 5
CHUNK_BYTES = 1 << 20
REDIRECTS = (301, 302, 303, 307, 308)
HEADERS = {"User-Agent": f"radixlm/{__version__}", "Accept": "image/*, video/*, */*;q=0.1"}
NAT64 = ipaddress.ip_network("64:ff9b::/96")
UNICAST = ipaddress.ip_network("2000::/3")
# Some versions of Python call these global: Azure's host agent, and the IETF's protocol assignments.
NOT_PUBLIC = tuple(map(ipaddress.ip_network, ("168.63.129.16/32", "192.0.0.0/24")))


def is_public(text: str) -> bool:
    """Whether an IP address is on the public internet. An IPv6 address that embeds an IPv4 one is judged by that."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(int(address) & 0xFFFFFFFF) if address in NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(str(inner))
        return address in UNICAST and address.is_global and not address.teredo
    return address.is_global and not address.is_multicast and not any(address in block for block in NOT_PUBLIC)


class Downloader:
    """Downloads files, all within one deadline of `total_seconds`."""

    def __init__(
        self,
        trusts: Callable[[str, int], bool],
        stall_seconds: float,
        total_seconds: float,
        scope: CancelScope | None = None,
    ) -> None:
        """`trusts` says whether a host and port may be reached even if its addresses are private."""
        self._trusts = trusts
        self._scope = scope or CancelScope()
        self._stall_seconds = stall_seconds
        self._deadline = time.monotonic() + total_seconds

    def download(self, url: str, max_bytes: int, on_chunk: Callable[[int], None] = lambda _: None) -> bytes:
        """`on_chunk` is called with the size of each chunk that arrives, and may raise to stop the download."""
        try:
            for _ in range(MAX_REDIRECTS + 1):
                with self._get(urlsplit(url)) as response:
                    if response.status not in REDIRECTS:
                        return self._read(response, max_bytes, on_chunk)
                    url = urljoin(url, response.getheader("Location", ""))
        except MediaError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            if isinstance(error, TimeoutError) or time.monotonic() >= self._deadline:
                raise MediaError("the download took too long; send the file as a data: URI") from None
            # The error's text is left out, since it could repeat what the remote server sent.
            raise MediaError(f"the download failed ({type(error).__name__}); check the URL") from None
        raise MediaError(f"the URL redirects more than {MAX_REDIRECTS} times; give the final one")

    @contextmanager
    def _get(self, url: SplitResult) -> Iterator[http.client.HTTPResponse]:
        if url.scheme not in PORTS or not url.hostname or url.username is not None:
            raise MediaError("a URL must be http or https, with a host and no user name")
        host, port = url.hostname, url.port or PORTS[url.scheme]
        connection = http.client.HTTPConnection(host, port)
        connection.default_port = PORTS[url.scheme]
        connection.sock = self._connect(host, port)
        with closing(connection), self._enforce_deadline(connection.sock):
            if url.scheme == "https":
                connection.sock = _create_tls_context().wrap_socket(connection.sock, server_hostname=host)
            target = f"{url.path or '/'}?{url.query}" if url.query else url.path or "/"
            connection.request("GET", quote(target, safe="%/:=&?~+!$,;'@()*[]"), headers=HEADERS)
            with connection.getresponse() as response:
                yield response

    def _connect(self, host: str, port: int) -> socket.socket:
        addresses = _resolve(host, port).result(self._count_seconds_left())
        if not self._trusts(host, port) and not all(map(is_public, addresses)):
            raise MediaError(
                "the URL leads to an address that is not public; send the file as a data: URI, "
                "or start the server with --allowed-private-media-hosts"
            )
        for address in addresses[:-1]:
            with suppress(OSError):
                return self._open(address, port)
        return self._open(addresses[-1], port)

    def _open(self, address: str, port: int) -> socket.socket:
        return socket.create_connection((address, port), min(self._stall_seconds, self._count_seconds_left()))

    @contextmanager
    def _enforce_deadline(self, connection: socket.socket) -> Iterator[None]:
        """Shuts the socket down at the deadline or on cancellation. Its own timeout restarts with every byte."""

        def cut() -> None:
            with suppress(OSError):
                twin.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(self._count_seconds_left(), cut)
        timer.daemon = True
        with connection.dup() as twin:
            timer.start()
            self._scope.on_close(cut)
            try:
                yield
            finally:
                timer.cancel()

    def _read(self, response: http.client.HTTPResponse, max_bytes: int, on_chunk: Callable[[int], None]) -> bytes:
        self._count_seconds_left()
        if response.status != 200:
            raise MediaError(f"the URL answered with status {response.status}")
        file = io.BytesIO()
        while file.tell() + (response.length or 0) <= max_bytes and (chunk := response.read(CHUNK_BYTES)):
            on_chunk(file.write(chunk))
        if file.tell() + (response.length or 0) > max_bytes:
            raise MediaError(f"the file is larger than {max_bytes >> 20} MiB; send a smaller one")
        self._count_seconds_left()  # a socket that was shut down looks like the end of the file
        return file.getvalue()

    def _count_seconds_left(self) -> float:
        self._scope.check()
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return seconds


def _resolve(host: str, port: int) -> Future[list[str]]:
    """Resolves on a separate thread, since the system's resolver has no timeout."""
    addresses: Future[list[str]] = Future()

    def look_up() -> None:
        try:
            entries = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            addresses.set_result([str(entry[4][0]) for entry in entries])
        except (OSError, ValueError) as error:
            addresses.set_exception(error)

    threading.Thread(target=look_up, name="radixlm-resolver", daemon=True).start()
    return addresses


@cache
def _create_tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
