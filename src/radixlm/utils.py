"""The helpers that SGLang's example scripts import from `sglang.utils`, and one for trainers that send tensors."""

import base64
import shlex
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import psutil

__all__ = [
    "launch_server_cmd",
    "print_highlight",
    "serialize_tensors",
    "stream_and_merge",
    "terminate_process",
    "wait_for_server",
]

EXIT_SECONDS = 15


def launch_server_cmd(
    command: str, host: str = "127.0.0.1", port: int | None = None
) -> tuple[subprocess.Popen[bytes], int]:
    """Start a server's command line with `--port` added, on a port that is free at `host`."""
    with socket.create_server((host, port or 0)) as probe:
        chosen: int = probe.getsockname()[1]
    return subprocess.Popen([*shlex.split(command.replace("\\\n", " ")), "--port", str(chosen)]), chosen


def wait_for_server(base_url: str, timeout: float | None = None) -> None:
    """Until its model has loaded. Raises `TimeoutError` after `timeout` seconds."""
    began = time.monotonic()
    while timeout is None or time.monotonic() - began < timeout:
        with suppress(OSError), urllib.request.urlopen(f"{base_url.rstrip('/')}/health", timeout=timeout):
            return
        time.sleep(0.1)
    raise TimeoutError(f"the server at {base_url} was not ready after {timeout:g} s")


def terminate_process(process: subprocess.Popen[Any]) -> None:
    """End it and its children."""
    if process.poll() is None:
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(EXIT_SECONDS)
        process.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.wait()


def print_highlight(text: object) -> None:
    print(text)


def stream_and_merge(llm: Any, prompt: str, sampling_params: dict[str, Any]) -> str:
    """The whole text of one prompt that an `Engine` streams."""
    texts = [event["text"] for event in llm.generate(prompt, sampling_params, stream=True)]
    return "".join(texts if llm.server_args.incremental_streaming_output else texts[-1:])


def serialize_tensors(named_tensors: Iterable[tuple[str, Any]] | Mapping[str, Any], output_str: bool = False) -> Any:
    """A safetensors file for the routes that take tensors: as bytes, or with `output_str` in base64 for a JSON body.

    The tensors may be on any device, share memory, or need gradients.
    """
    from safetensors.torch import save

    content = save({name: t.detach().to("cpu", copy=True).contiguous() for name, t in dict(named_tensors).items()})
    return base64.b64encode(content).decode() if output_str else content
