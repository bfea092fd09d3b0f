"""Bounds what a connection may cost outside its requests' bodies.

uvicorn buffers headers of any length, its keep-alive timer runs only from a response to the next byte, and it holds a
response for as long as the client does not read it.
"""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 << 10
MAX_UNREAD_SECONDS = 300.0


class BoundedProtocol(HttpToolsProtocol):
    """Closes a connection that sends endless headers, sends no request for the keep-alive time, or stops reading."""

    _idle_timer: asyncio.TimerHandle | None = None
    _unread_timer: asyncio.TimerHandle | None = None
    _num_header_bytes = 0  # received since the last complete headers or piece of a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_idle_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._idle_timer)
        _cancel(self._unread_timer)
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._abort_if_unread(None)

    def resume_writing(self) -> None:
        _cancel(self._unread_timer)
        super().resume_writing()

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
        _cancel(self._idle_timer)
        if not self.transport.is_closing():
            self._idle_timer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()

    def _abort_if_unread(self, num_bytes_before: int | None) -> None:
        if (num_bytes := self.transport.get_write_buffer_size()) == num_bytes_before:
            self.transport.abort()
        else:
            self._unread_timer = self.loop.call_later(MAX_UNREAD_SECONDS, self._abort_if_unread, num_bytes)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
