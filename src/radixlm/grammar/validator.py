"""Validates grammars in a subprocess, which is killed if a grammar takes too much time or memory.

The protocol is one JSON line each way: the grammar's text in, and `[lark, messages]` out. `lark` is null for an invalid
grammar. The subprocess exits when its standard input closes.
"""

import json
import logging
import os
import re
import resource
import select
import signal
import subprocess
import sys
from contextlib import suppress

from llguidance import LLMatcher

from radixlm.grammar.gbnf import to_lark
from radixlm.grammar.vocabulary import LARK_PARTS

logger = logging.getLogger(__name__)

TIMEOUT = 10.0  # seconds
MAX_BYTES = 2 << 30  # of address space
STACK_BYTES = 1 << 20  # smaller than the stack of the threads that later compile the grammar


class GrammarError(Exception):
    """An invalid grammar. The message is one line, for the client."""


class GrammarValidator:
    """Not thread-safe. The subprocess starts on first use, and restarts after it was killed."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def check(self, text: str) -> str:
        """Returns the grammar as Lark, or raises `GrammarError`."""
        if self._child is None or self._child.poll() is not None:
            self.close()
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        stdin, stdout = self._child.stdin, self._child.stdout
        assert stdin and stdout
        stdin.write(json.dumps(text).encode() + b"\n")
        stdin.flush()
        waiter = select.poll()
        waiter.register(stdout, select.POLLIN)
        if not (answer := waiter.poll(1000 * TIMEOUT) and stdout.readline()):
            self.close()
            raise GrammarError(f"it is too complex to compile in {TIMEOUT:g} s and {MAX_BYTES >> 30} GiB; simplify it")
        lark, messages = json.loads(answer)
        if lark is None:
            raise GrammarError(messages[0])
        if messages:
            logger.warning("Not enforcing part of a request's schema: %r", messages[:5])
        return str(lark)

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            with suppress(OSError), child:
                child.kill()


def summarize(message: str) -> str:
    """llguidance's error message, without positions and quotes from the generated Lark, which the client never saw."""
    message = re.split(r"\n +\d+ \| |\n<", re.sub(r"^at \d+\(\d+\): ", "", message))[0]
    message = " ".join(message.split())[:400].partition(". Enable 'coerce_one_of'")[0]
    if re.search("Unimplemented keys|Unknown format|oneOf constraints|min/maxProperties", message):
        return f"{message}; remove that keyword, or start the server with --constrained-json-lenient"
    return message


def _validate(text: str) -> tuple[str | None, list[str]]:
    try:
        lark = to_lark(text)
        is_invalid, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark))
    except Exception as error:  # llguidance's GBNF parser raises plain Exception
        return None, [summarize(f"it cannot be read as GBNF: {error}")]
    if is_invalid:
        return None, [summarize(messages[0])]
    if re.search(r"[\[,]\s*temperature\s*=", LARK_PARTS.sub("", lark)):  # llguidance would leave it to the sampler
        return None, ["a rule's temperature= is not supported; remove it, and set the request's temperature"]
    return lark, [summarize(message) for message in messages if "no tokenizer" not in message]


if __name__ == "__main__":
    for limit, size in (
        (resource.RLIMIT_AS, MAX_BYTES),
        (resource.RLIMIT_STACK, STACK_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError, OSError):  # not every system has each
            resource.setrlimit(limit, (size, size))
    for line in sys.stdin.buffer:
        signal.alarm(2 * int(TIMEOUT))  # ends this process if the parent has died and cannot kill it
        print(json.dumps(_validate(json.loads(line))), flush=True)
        signal.alarm(0)
