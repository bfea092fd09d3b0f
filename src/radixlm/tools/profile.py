"""`radixlm profile`, and the profiles that the benchmarks ask of a server."""

import json
import os
import tempfile
import time
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from radixlm.errors import EngineError
from radixlm.tools import flags, reports
from radixlm.tools.client import Client

POLL_SECONDS = 0.2


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--output-dir", metavar="DIR", help="Default: $SGLANG_TORCH_PROFILER_DIR, or a temporary one.")
    parser.add_argument("--profile-name", metavar="NAME", help="A subfolder of --output-dir, for related profiles.")
    flags.add_number(parser, "--num-steps", 5, "Steps in each trace.")
    for name, default, meaning in (
        ("--profile-by-stage", False, "Make one trace of prompts and one of decoding."),
        ("--cpu", True, "Record the host; on by default."),
        ("--gpu", True, "Record the GPU, if there is one; on by default."),
        ("--mem", False, "Record allocations."),
        ("--with-stack", False, "Record Python's calls."),
    ):
        parser.add_argument(name, action=BooleanOptionalAction, default=default, help=meaning)
    flags.add_address_flags(parser)


def run(options: Namespace) -> None:
    folder = new_folder(options.output_dir, options.profile_name)
    fields = {name: getattr(options, name) for name in ("num_steps", "profile_by_stage", "with_stack")}
    activities = [name.upper() for name in ("cpu", "gpu", "mem") if getattr(options, name)]
    with Client.of(options) as client:
        settings = client.get("/get_server_info")
        reports.write_text(folder / "server_args.json", json.dumps(settings, indent=1) + "\n")
        with profiled(client, output_dir=str(folder), activities=activities, **fields):
            _wait(client, options.num_steps * (1 + options.profile_by_stage), folder)


def new_folder(root: str | None = None, name: str | None = None) -> Path:
    root = root or os.environ.get("SGLANG_TORCH_PROFILER_DIR") or tempfile.gettempdir()
    return Path(root, name or "", time.strftime("%Y%m%d-%H%M%S")).expanduser().absolute()


@contextmanager
def profiled(client: Client, **fields: Any) -> Iterator[list[str]]:
    """Profile the server within the block. The list that it gives is filled with the traces' paths afterwards."""
    traces: list[str] = []
    client.post("/start_profile", fields)
    try:
        yield traces
    finally:
        # SGLang has no status to ask for, and stops by itself if it was given a number of steps.
        if client.describe("/profile_status").get("active", "num_steps" not in fields):
            try:
                client.post("/stop_profile")
            except EngineError as error:
                if error.status_code != 400:  # it has just ended
                    raise
        status = client.describe("/profile_status")
        traces += status.get("traces", [])
        announce(traces, status.get("error"))


def announce(traces: list[str], failure: str | None = None) -> None:
    for path in traces:
        print(f"Trace: {reports.printable(path)} (Perfetto opens it)")
    if failure:
        raise EngineError(failure)


def _wait(client: Client, num_steps: int, folder: Path) -> None:
    if not (status := client.describe("/profile_status")):
        print(f"The server will write its traces to {folder}")
        return
    print("Recording the server's next steps. Send it requests, or press Ctrl-C to keep what there is.", flush=True)
    with reports.progress(num_steps, "Steps") as bar:
        while status["active"]:
            time.sleep(POLL_SECONDS)
            status = client.get("/profile_status")
            bar.update(status["num_steps"] - bar.n)
