"""Tries grammars in a process of their own, where one that takes too long or too much memory can be stopped.

The process answers each line, a grammar as a JSON string, with a line that holds its Lark, or null, and the complaints.
It lives as long as its input is open.
"""

from __future__ import annotations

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

logger = logging.getLogger(__name__)

TIMEOUT = 10.0  # seconds
MAX_BYTES = 2 << 30  # of address space
STACK_BYTES = 1 << 20  # less than any thread that compiles what has passed here


class GrammarError(Exception):
    """What is wrong with a grammar, in one line."""


class Checker:
    """For one thread at a time. The process starts on first use, and again after it had to be stopped."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def check(self, text: str) -> str:
        """The grammar as Lark."""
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
        questions, answers = self._child.stdin, self._child.stdout
        assert questions and answers
        questions.write(json.dumps(text).encode() + b"\n")
        questions.flush()
        waiter = select.poll()
        waiter.register(answers, select.POLLIN)
        if not (answer := waiter.poll(1000 * TIMEOUT) and answers.readline()):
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
    """llguidance's complaint, without the place in our Lark and the lines that it quotes from there."""
    message = re.split(r"\n +\d+ \| |\n<", re.sub(r"^at \d+\(\d+\): ", "", message))[0]
    message = " ".join(message.split())[:400].partition(". Enable 'coerce_one_of'")[0]
    if re.search("Unimplemented keys|Unknown format|oneOf constraints|min/maxProperties", message):
        return f"{message}; remove that keyword, or start the server with --constrained-json-lenient"
    return message


def _examine(text: str) -> tuple[str | None, list[str]]:
    try:
        lark = to_lark(text)
        is_wrong, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark))
    except Exception as error:  # the reader of GBNF raises the base class
        return None, [summarize(f"it cannot be read as GBNF: {error}")]
    if is_wrong:
        return None, [summarize(messages[0])]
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
        signal.alarm(2 * int(TIMEOUT))  # in case nobody is left to stop it
        print(json.dumps(_examine(json.loads(line))), flush=True)
        signal.alarm(0)
