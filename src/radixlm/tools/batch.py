"""`radixlm batch`: OpenAI's batch files, answered in this process by the code of the server's routes.

Each result is appended as it comes, so a run that is stopped loses only the lines in flight. A result's id is a digest
of the request and the model's fingerprint, so a later run knows what is done. At the end the file is put in order.
"""

from __future__ import annotations

import asyncio
import fcntl
import hashlib
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import msgspec

from radixlm.config import ServerArgs
from radixlm.errors import EngineError, RequestError, StartupError
from radixlm.hub import pin_revisions
from radixlm.tools import flags, reports
from radixlm.tools.fingerprint import fingerprint

if TYPE_CHECKING:
    from radixlm.engine.frontend import Frontend
    from radixlm.server.batches.lines import BatchLine

ID_PREFIX = "batch_req_"
LINE_START = b'{"id":"%b' % ID_PREFIX.encode()
ENDPOINT_FIELDS = {"messages": "/v1/chat/completions", "prompt": "/v1/completions", "input": "/v1/embeddings"}


class _Saved(msgspec.Struct):
    id: str
    error: dict[str, Any] | None = None


def add_flags(parser: ArgumentParser) -> None:
    flags.add_launch_flags(parser)
    parser.usage = f"{parser.prog} MODEL -i FILE -o FILE [flags]"
    parser.add_argument("-i", "--input", required=True, metavar="FILE", help="{custom_id, body} on each line.")
    results = "The results. Requests that it already answers are skipped."
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help=results)


def run(options: Namespace) -> None:
    args = flags.resolve_args(options, log_level="warning")
    endpoint, requests = read_requests(Path(options.input).expanduser())
    args = pin_revisions(args)
    model = fingerprint(args, ignored=(options.input, options.output))
    lines = {_digest(model, endpoint, line): line for line in requests}
    with reports.writing(options.output) as path, path.open("a+b") as output:
        if not path.is_file():
            raise StartupError(f"{path} is not a plain file, so a run could not be resumed from it; choose another")
        try:
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another run is writing {path}; wait for it, or choose another --output") from None
        results = _resume(output, path, lines)
        if pending := {name: line for name, line in lines.items() if name not in results}:
            with closing(_start(args)) as frontend:
                asyncio.run(_answer_all(frontend, endpoint, pending, results, output))
        _replace(path.resolve(), b"".join(results[name] for name in lines))

    failures = [saved.error for name in pending if (saved := msgspec.json.decode(results[name], type=_Saved)).error]
    num_answered, num_resumed = len(pending) - len(failures), len(lines) - len(pending)
    print(f"{path}: {num_answered} answered, {num_resumed} done before, {len(failures)} failed")
    if failures:
        raise EngineError(f"{options.input}, line {failures[0]['line']}: {failures[0]['message']}")


def read_requests(path: Path) -> tuple[str, list[BatchLine]]:
    """The endpoint, which the first line decides, and all lines. An unreadable line stops the run before it starts."""
    from radixlm.server.batches.lines import read_lines, split_lines

    try:
        endpoint = _find_endpoint(next(split_lines(path), (0, b""))[1])
        found = list(read_lines(path, endpoint, max_lines=sys.maxsize))
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror})") from None
    except RequestError as error:
        raise StartupError(f"{path}: {error.problem}") from None
    if faults := [msgspec.json.decode(result.text)["error"] for _, result in found if result]:
        more = f" (and {len(faults) - 1} more lines)" if len(faults) > 1 else ""
        raise StartupError(f"{path}, line {faults[0]['line']}: {faults[0]['message'].removeprefix('line: ')}{more}")
    return endpoint, [line for line, _ in found]


def _find_endpoint(first_line: bytes) -> str:
    try:
        body = msgspec.json.decode(first_line)["body"]
        return next(endpoint for field, endpoint in ENDPOINT_FIELDS.items() if field in body)
    except (ValueError, LookupError, TypeError, StopIteration, RecursionError):
        return ENDPOINT_FIELDS["messages"]  # reading the line will say what is wrong


def _digest(model: str, endpoint: str, line: BatchLine) -> str:
    request = [model, endpoint, line.custom_id, msgspec.json.decode(line.body)]
    return ID_PREFIX + hashlib.sha256(msgspec.json.encode(request, order="sorted")).hexdigest()[:32]


def _resume(output: BinaryIO, path: Path, lines: dict[str, BatchLine]) -> dict[str, bytes]:
    """The successes in the file, by id. Failures are run again, and a last line that was cut short is dropped."""
    output.seek(0)
    *whole, rest = output.read().split(b"\n")
    is_torn = rest.startswith(LINE_START) or LINE_START.startswith(rest)
    results = {}
    for number, text in enumerate(whole if is_torn else [*whole, rest], 1):
        try:
            saved = msgspec.json.decode(text, type=_Saved) if text.strip() else None
        except ValueError:
            saved = _Saved("")
        if saved is None or (saved.error and text.startswith(LINE_START)):
            continue
        if saved.id not in lines:
            raise StartupError(
                f"{path}, line {number}, is not a result of this input with these weights, chat template and flags; "
                "restore them, with --revision if a hub branch has moved, or choose another --output"
            )
        results[saved.id] = text.strip() + b"\n"
    if is_torn:
        output.truncate(output.tell() - len(rest))
    return results


def _start(args: ServerArgs) -> Frontend:
    from radixlm.engine.api import LIMITS
    from radixlm.engine.core_thread import CoreThread
    from radixlm.engine.frontend import Frontend
    from radixlm.engine.replicas import open_transport

    return Frontend(args, open_transport(args, CoreThread), LIMITS)


async def _answer_all(
    frontend: Frontend, endpoint: str, pending: dict[str, BatchLine], results: dict[str, bytes], output: BinaryIO
) -> None:
    from radixlm.server.batches.runner import answer_line

    queue = iter(pending.items())

    async def work() -> None:
        for name, line in queue:
            if (result := await answer_line(frontend, endpoint, line)) is None:
                raise EngineError(f"{frontend.client.stop_reason}; run the command again to go on")
            results[name] = msgspec.json.encode(msgspec.json.decode(result.text) | {"id": name}) + b"\n"
            output.write(results[name])
            output.flush()
            bar.update()

    num_workers = 2 * int(frontend.ready.chosen["max_running_requests"])  # so that one is ready when a slot frees
    with reports.progress(len(results) + len(pending), "Lines", initial=len(results)) as bar:
        await asyncio.gather(*(work() for _ in range(min(num_workers, len(pending)))))


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with draft.open("wb") as file:
        draft.chmod(path.stat().st_mode)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
