"""On a decode server, spaces out the errors that a lost prefill server causes, so that the router blames the right one.

SGLang's router counts each failed request against both its servers, and shuts out one that has 10 failures in a row.
If the decode server has a success after every few failures, only the prefill server gets that far.
"""

import asyncio
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

PEER_FAILURES = 502, 504
MAX_IN_A_ROW = 4  # the router may record two such runs before the success between them
RETRY_SECONDS = 1.0  # in which the router's retries come back
POLL_SECONDS = 0.05


class FailurePacing:
    def __init__(self, app: ASGIApp, max_seconds: float) -> None:
        self._app, self._max_seconds = app, max_seconds
        self._num_in_a_row = 0
        self._num_open = 0  # requests that may yet succeed
        self._failed_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["method"] == "POST"
        self._num_open += is_open

        async def send_in_turn(message: Message) -> None:
            nonlocal is_open
            if is_open:
                is_open, self._num_open = False, self._num_open - 1
                if message["status"] in PEER_FAILURES:
                    await self._wait_for_turn()
                elif message["status"] < 400:
                    self._num_in_a_row = 0
            await send(message)

        try:
            await self._app(scope, receive, send_in_turn)
        finally:
            self._num_open -= is_open

    async def _wait_for_turn(self) -> None:
        """Until there is a success, or none is to be expected."""
        deadline = time.monotonic() + self._max_seconds
        while self._num_in_a_row >= MAX_IN_A_ROW and (now := time.monotonic()) < deadline:
            if not self._num_open and now > self._failed_at + RETRY_SECONDS:
                return
            await asyncio.sleep(POLL_SECONDS)
        self._num_in_a_row, self._failed_at = self._num_in_a_row + 1, time.monotonic()
