"""The Ray actor that starts a replica's processes on its node, and relays their bytes without decoding them."""

import os
import socket
import time
from contextlib import suppress

import ray
from msgspec import msgpack

from radixlm.config import ServerArgs
from radixlm.engine.replicas.local_launcher import describe_share
from radixlm.engine.supervisor import Child, host_ranks, spawn
from radixlm.errors import EngineError
from radixlm.version import __version__

CHUNK_BYTES = 1 << 20


class ReplicaActor:
    """Ray ends the actor when the server has gone. Its child processes then exit, because their sockets close."""

    _connection: socket.socket
    _child: Child

    def __init__(self, num_cpus: int) -> None:
        node = ray.get_runtime_context().get_node_id()
        (total,) = (each["Resources"]["CPU"] for each in ray.nodes() if each["NodeID"] == node)
        os.environ.update(describe_share(num_cpus, num_cpus / total))

    def get_version(self) -> str:
        return __version__

    def read_clock(self) -> float:
        return time.monotonic()

    def find_address(self) -> str:
        """A free port of this node, where the ranks can meet."""
        host = ray.util.get_node_ip_address()
        with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return f"{host}:{probe.getsockname()[1]}"

    def host_ranks(self, args: bytes) -> None:
        """Run this node's ranks. It is called on every node of a replica except the first."""
        with suppress(EngineError):  # rank 0 reports it
            host_ranks(msgpack.decode(args, type=ServerArgs))

    def start_loop(self) -> None:
        """Start the engine core, on a replica's first node. The methods below talk to that process."""
        self._connection, theirs = socket.socketpair()
        self._child = spawn(theirs)

    def write(self, data: bytes) -> None:
        with suppress(OSError):  # `read` reports it
            self._connection.sendall(data)

    def read(self) -> bytes:
        """Returns no bytes once the process has exited."""
        try:
            return self._connection.recv(CHUNK_BYTES)
        except OSError:
            return b""

    def wait(self) -> int:
        return self._child.wait()

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()
