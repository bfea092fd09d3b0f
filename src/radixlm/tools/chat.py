"""`radixlm chat`: a conversation in the terminal, with a running server or with a model that it starts."""

import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from radixlm.errors import EngineError, StartupError
from radixlm.tools import flags
from radixlm.tools.bench.backends import Chat, raise_if
from radixlm.tools.client import DEFAULT_PORT, Client, user_message
from radixlm.tools.local_server import connect
from radixlm.tools.mmmu import image_uri
from radixlm.tools.reports import printable

HELP = """/image FILE  show a picture with the next message
/clear       begin a new conversation
/exit        leave, as Ctrl-D does
End a line with \\ to go on in the next. Ctrl-C stops a reply."""


def add_flags(parser: ArgumentParser) -> None:
    target = f"A checkpoint folder, a Hugging Face id or a server's URL. Default: http://127.0.0.1:{DEFAULT_PORT}."
    flags.add_launch_flags(parser, model_help=target)
    parser.add_argument("--system", metavar="TEXT", help="The system message.")
    flags.add_number(parser, "--temperature", None, "Default: the server's.", low=0.0)
    flags.add_number(parser, "--max-tokens", None, "The most tokens in a reply.")
    flags.add_extra_body(parser)


def run(options: Namespace) -> None:
    target = flags.read_launch_options(options).get("model_path", f"http://127.0.0.1:{DEFAULT_PORT}")
    url = target if "://" in target else None
    if url is None:
        print(f"Loading {target}", file=sys.stderr)
    with connect(options, url, used=("model_path", "served_model_name")) as client:
        fields = {"model": getattr(options, "served_model_name", None) or client.find_model()}
        fields |= {
            name: value for name in ("temperature", "max_tokens") if (value := getattr(options, name)) is not None
        }
        conversation = ChatSession(client, fields | options.extra_request_body, options.system)
        if conversation.is_interactive:
            with suppress(ImportError):
                import readline  # noqa: F401  # gives `input` its editing keys
            print(f"{printable(fields['model'])} at {client.url}. /help lists the commands.")
        conversation.hold()


class ChatSession:
    def __init__(self, client: Client, fields: dict[str, Any], system: str | None) -> None:
        self.is_interactive = sys.stdin.isatty()
        self._client = client
        self._fields = fields | {"stream": True, "stream_options": {"include_usage": True}}
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages: list[dict[str, Any]] = []
        self._images: list[str] = []

    def hold(self) -> None:
        """Chat until the input ends. At a terminal an error only skips the turn; in a pipe it ends the command."""
        while (line := self._read()) not in (None, "/exit"):
            try:
                self._obey(line or "")
            except (EngineError, StartupError) as error:
                if not self.is_interactive:
                    raise
                print(f"error: {error}", file=sys.stderr)

    def _read(self) -> str | None:
        try:
            text = input("\n> " if self.is_interactive else "")
            while text.endswith("\\"):
                text = text[:-1] + "\n" + input("  " if self.is_interactive else "")
        except EOFError:
            return None
        return text.strip().encode(errors="replace").decode()

    def _obey(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if command == "/help":
            print(HELP)
        elif command == "/clear":
            self._messages, self._images = [], []
        elif command == "/image":
            try:
                self._images.append(image_uri(Path(argument.strip("'\" ")).expanduser().read_bytes()))
            except OSError as error:
                raise StartupError(
                    f"{argument!r} cannot be shown ({error.strerror or 'it is not a picture'})"
                ) from None
        elif line:
            asked, self._images = user_message(line, self._images), []
            self._messages += [asked, {"role": "assistant", "content": self._answer(asked)}]

    def _answer(self, asked: dict[str, Any]) -> str:
        pieces: list[str] = []
        num_tokens, ending, began = None, None, time.perf_counter()

        def take(data: bytes) -> None:
            nonlocal num_tokens, ending
            chunk = Chat.decode(data)
            raise_if(chunk.error)
            num_tokens = chunk.usage.completion_tokens if chunk.usage else num_tokens
            for choice in chunk.choices:
                ending = choice.finish_reason or ending
                if delta := choice.delta:
                    _aside(delta.reasoning_content or delta.reasoning or "")
                    print(printable(delta.content or ""), end="", flush=True)
                    pieces.append(delta.content or "")

        body = self._fields | {"messages": [*self._opening, *self._messages, asked]}
        try:
            self._client.run(self._client.stream(Chat.path, body, take))
        except KeyboardInterrupt:
            if not self.is_interactive:
                raise
        finally:
            print()
        if self.is_interactive and num_tokens:
            cut = ", cut at the limit" if ending == "length" else ""
            _aside(f"{num_tokens} tokens, {num_tokens / (time.perf_counter() - began):.1f} a second{cut}\n")
        return "".join(pieces)


def _aside(text: str) -> None:
    """Print dimmed text to standard error, so that a pipe gets only the replies."""
    if text:
        shown = f"\x1b[2m{printable(text)}\x1b[0m" if sys.stderr.isatty() else printable(text)
        print(shown, end="", file=sys.stderr, flush=True)
