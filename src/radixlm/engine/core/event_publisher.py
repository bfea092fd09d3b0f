"""Publishes one data-parallel rank's KV events over ZeroMQ, and replays recent ones to a subscriber that missed them.

    PUB      topic, sequence number, batch
    ROUTER   is asked for the first sequence number. It answers with each number and batch from there on, and then -1

Sequence numbers are 8 bytes, big-endian. Sending never blocks: a subscriber that falls too far behind loses batches.
"""

import logging
import threading
from collections import deque
from typing import Any

from radixlm.config.kv_events import KVEventsConfig
from radixlm.errors import StartupError

logger = logging.getLogger(__name__)

LINGER_MS = 200  # for the last batches, at shutdown
MAX_INCOMING_BYTES = 4096  # a subscription or a request for replay
END = (-1).to_bytes(8, signed=True)


class EventPublisher:
    def __init__(self, config: KVEventsConfig, rank: int) -> None:
        try:
            import zmq
        except ImportError:
            raise StartupError("--kv-events-config needs ZeroMQ; pip install 'radixlm[zmq]'") from None
        self.rank, self._topic, self._num_sent = rank, config.topic.encode(), 0
        self._zmq, self._context = zmq, zmq.Context()
        endpoint, replay_endpoint = config.find_endpoints(rank)
        self._recent: deque[tuple[bytes, bytes]] = deque(maxlen=config.buffer_steps if replay_endpoint else 0)
        self._socket = self._open(zmq.PUB, endpoint, config.hwm, binds=config.binds)
        if replay_endpoint:
            router = self._open(zmq.ROUTER, replay_endpoint, config.buffer_steps + 1, binds=True)
            threading.Thread(target=self._replay, args=(router,), name="radixlm-replay", daemon=True).start()
        logger.info("Publishing KV events, which hold the prompts' tokens, on %s", endpoint)

    def send(self, batch: bytes) -> None:
        number = self._num_sent.to_bytes(8)
        self._num_sent += 1
        self._recent.append((number, batch))
        self._socket.send_multipart((self._topic, number, batch))

    def close(self) -> None:
        self._socket.close()
        self._context.term()  # which interrupts the replay thread, and waits for it to close its socket

    def _open(self, kind: int, endpoint: str, max_unsent: int, *, binds: bool) -> Any:
        socket = self._context.socket(kind)
        socket.sndhwm, socket.linger, socket.maxmsgsize = max_unsent, LINGER_MS, MAX_INCOMING_BYTES
        socket.ipv6 = "[" in endpoint
        try:
            socket.bind(endpoint) if binds else socket.connect(endpoint)
        except self._zmq.ZMQError as error:
            self._context.destroy(linger=0)
            cause = self._zmq.strerror(error.errno or 0)
            raise StartupError(f"cannot use {endpoint} ({cause}); choose another in --kv-events-config") from None
        return socket

    def _replay(self, router: Any) -> None:
        try:
            while True:
                client, *request = router.recv_multipart()
                if list(map(len, request)) == [0, 8]:
                    missed = (entry for entry in self._recent.copy() if entry[0] >= request[1])
                    for number, batch in *missed, (END, b""):
                        router.send_multipart((client, b"", number, batch), copy=False)
        except self._zmq.ContextTerminated:
            router.close()
