"""`Runtime`: a server in a child process, which lasts no longer than this one."""

import json
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, Self
from urllib.error import URLError

from radixlm.errors import StartupError
from radixlm.lang.backend.runtime_endpoint import RuntimeEndpoint, ServerError

POLL_SECONDS = 0.1
EXIT_SECONDS = 15


class Runtime:
    def __init__(self, log_level: str = "error", **options: Any) -> None:
        """Start a server on the first free port from `port`. `options` are its flags in snake_case."""
        from radixlm.config import resolve

        args, _ = resolve({"log_level": log_level, **options})
        args = self.server_args = replace(args, port=_free_port(args.host, args.port))
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(args.host, args.host)
        self.url = f"{'https' if args.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{args.port}"
        self.generate_url = f"{self.url}/generate"
        with tempfile.TemporaryFile("w+") as complaint:
            command = [sys.executable, "-m", "radixlm.lang.backend.runtime_process"]
            # In a session of its own, so that a Ctrl-C which this program survives does not stop it.
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=complaint, text=True, start_new_session=True
            )
            self.pid = process.pid
            try:
                print(json.dumps(asdict(args)), file=process.stdin, flush=True)  # a command line would show the keys
                while (endpoint := self._connect()) is None:
                    if process.poll() is not None:
                        complaint.seek(0)
                        raise StartupError(complaint.read().strip() or f"the server exited with {process.returncode}")
                    time.sleep(POLL_SECONDS)
            except BaseException:
                _stop(process)
                raise
        self.endpoint = endpoint
        self._stop = weakref.finalize(endpoint, _stop, process)  # states hold the endpoint; this also runs at exit

    def generate(
        self,
        prompt: str | list[str],
        sampling_params: Any = None,
        return_logprob: Any = False,
        logprob_start_len: Any = None,
        top_logprobs_num: Any = None,
        lora_path: Any = None,
    ) -> str:
        """The reply of `/generate`, as a string of JSON."""
        logprobs = {"logprob_start_len": logprob_start_len, "top_logprobs_num": top_logprobs_num}
        body = {"text": prompt, "sampling_params": sampling_params, "return_logprob": return_logprob, **logprobs}
        return json.dumps(self.endpoint.request(body | {"lora_path": lora_path}))

    def encode(self, prompt: Any) -> str:
        """The reply of `/encode`, as a string of JSON."""
        return json.dumps(self.endpoint.call("/encode", {"text": prompt}))

    async def async_generate(self, prompt: str, sampling_params: dict[str, Any] | None = None) -> AsyncIterator[str]:
        """The pieces of a prompt's continuation."""
        import asyncio

        deltas = self.endpoint.deltas({"text": prompt, "sampling_params": sampling_params})
        while delta := await asyncio.to_thread(next, deltas, None):
            if delta.texts[0]:
                yield delta.texts[0]

    add_request = async_generate

    async def get_server_info(self) -> dict[str, Any]:
        import asyncio

        return await asyncio.to_thread(self.endpoint.get_server_info)

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer for the model."""
        from radixlm.gguf_file import open_gguf
        from radixlm.hub import fetch
        from radixlm.text.gguf_tokenizer import load_gguf_tokenizer
        from radixlm.text.tokenizer import FILES, load_auto

        args = self.server_args
        if file := open_gguf(name := args.tokenizer_path or args.model_path, args):
            return load_gguf_tokenizer(file)
        return load_auto(fetch(name, FILES, args), trust_remote_code=args.trust_remote_code)

    def cache_prefix(self, prefix: str) -> None:
        self.endpoint.cache_prefix(prefix)

    def start_profile(self) -> None:
        self.endpoint.start_profile()

    def stop_profile(self) -> None:
        self.endpoint.stop_profile()

    def shutdown(self) -> None:
        """Stop the server. Calling it again does nothing."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _connect(self) -> RuntimeEndpoint | None:
        """None while the server is starting."""
        args = self.server_args
        try:
            return RuntimeEndpoint(self.url, args.admin_api_key or args.api_key, args.ssl_certfile)
        except ConnectionError as error:
            if isinstance(error.__context__, URLError) and isinstance(
                error.__context__.reason, ssl.SSLCertVerificationError
            ):
                raise
        except ServerError as error:
            if error.status_code != 503:
                raise
        return None


def _free_port(host: str, first: int) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in range(first, min(first + 10000, 65536)):
        with suppress(OSError), socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    raise StartupError(f"cannot listen on {host} at port {first} or above; choose another host or port")


def _stop(process: subprocess.Popen[str]) -> None:
    with suppress(OSError), process:  # closes its input
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(EXIT_SECONDS)
        process.kill()
