"""Bounds what a connection may cost outside its requests' bodies.

uvicorn buffers headers of any length, and its keep-alive timer runs only from a response to the next byte.
"""

from __future__ import annotations

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 << 10


class BoundedProtocol(HttpToolsProtocol):
    """Closes a connection whose headers are too long, or that goes the keep-alive time with no request to answer."""

    _idle_timer: asyncio.TimerHandle | None = None
    _num_header_bytes = 0  # received since the last complete headers or piece of a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_idle_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_idle_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._num_header_bytes += len(data)
        super().data_received(data)
        if self._num_header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the request's URL and headers are over {MAX_HEADER_BYTES >> 10} KiB")

    def on_headers_complete(self) -> None:
        self._num_header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._num_header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._start_idle_timer()
        super().on_response_complete()

    def _start_idle_timer(self) -> None:
        self._stop_idle_timer()
        if not self.transport.is_closing():
            self._idle_timer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def _stop_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
