"""Runs a generated program in a limited process. As a script, this file is that process.

The limits stop accidents: endless loops, runaway memory, stray writes, connections and child processes. A program
that sets out to escape them can, so they are no substitute for a container.
"""

import os
import resource
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import Any

MEMORY_BYTES = 2 << 30
WALL_FACTOR = 5  # the limit is on processor time, so that a busy machine does not change a score
REFUSED = (
    *("socket.", "subprocess.", "shutil.", "os.system", "os.exec", "os.fork", "os.posix_spawn", "os.spawn", "os.kill"),
    *("os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.truncate", "os.link", "os.symlink", "os.chmod", "os.chown"),
)


def run_program(source: str, seconds: int) -> str | None:
    """Why it failed, or None if it ran to its end."""
    proof = secrets.token_hex(16)  # an exit status of 0 could come from `exit()` before the tests
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [sys.executable, "-I", "-B", "-X", "utf8", __file__, str(seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env={"OMP_NUM_THREADS": "1"},
            start_new_session=True,
        ) as child,
    ):
        try:
            said, _ = child.communicate(f"{proof}\n{source}".encode(errors="replace"), WALL_FACTOR * seconds)
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            if child.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
    if said == proof.encode():
        return None
    return "timed out" if child.returncode == -signal.SIGXCPU else said.decode(errors="replace") or "ended early"


def _refuse(event: str, arguments: tuple[Any, ...]) -> None:
    if event.startswith(REFUSED) or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)):
        raise PermissionError(f"{event} is not allowed")


def _main(seconds: int) -> None:
    proof, _, source = sys.stdin.read().partition("\n")
    parent = os.dup(1)
    os.dup2(2, 1)
    limits = {resource.RLIMIT_AS: MEMORY_BYTES, resource.RLIMIT_FSIZE: 0, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with suppress(ValueError):  # it is lower already, or the system has no such limit
            resource.setrlimit(kind, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    sys.addaudithook(_refuse)
    try:
        exec(compile(source, "program", "exec"), {"__name__": "program"})
        verdict = proof
    except BaseException as error:
        verdict = f"{type(error).__name__}: {error}".removesuffix(": ")[:200]
    os.write(parent, verdict.encode(errors="replace"))
    os._exit(0)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
