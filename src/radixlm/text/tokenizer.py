"""Loads a checkpoint's tokenizer. transformers assembles it; the `tokenizers` library then does the work."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.hub import fetch
from radixlm.text.chat import ChatTemplate
from radixlm.text.stream import Pieces
from radixlm.text.templates import read_template

FILES = (
    "config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
TEXTS_PER_CALL = 64  # encodings are far larger than their ids, so only this many exist at a time


class Tokenizer:
    """Safe to share between threads: nothing changes its settings after loading."""

    def __init__(self, args: ServerArgs) -> None:
        from transformers import AutoTokenizer

        template = read_template(args.chat_template) if args.chat_template else None
        name = args.tokenizer_path or args.model_path
        folder = fetch(name, (*FILES, "*.py") if args.trust_remote_code else FILES, args)
        advice = "name another with --tokenizer-path, or send token ids with --skip-tokenizer-init"
        try:
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=args.trust_remote_code)
            self.backend = loaded.backend_tokenizer
        except Exception as error:  # each file format fails in its own way
            cause = " ".join(str(error).split())[:300]
            raise StartupError(f"the tokenizer of {name!r} could not be loaded; {advice} ({cause})") from error
        if self.backend.get_vocab_size() <= len(self.backend.get_added_tokens_decoder()):
            # Given a config and no vocabulary, transformers makes up an empty tokenizer.
            raise StartupError(f"{name!r} has no tokenizer files; {advice}")
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos_token_id: int | None = loaded.eos_token_id
        self.info: dict[str, Any] = {
            **{name: getattr(loaded, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")},
            "chat_template": template.source if template else loaded.chat_template,
            "tokenizer_class": type(loaded).__name__,
            "vocab_size": self.backend.get_vocab_size(),
        }
        self.pieces = Pieces(self.backend, skip_special_tokens=False)
        added = self.backend.get_added_tokens_decoder().values()
        self.special_tokens: tuple[str, ...] = tuple(token.content for token in added if token.special)
        self.chat = ChatTemplate(loaded, template, args.tool_call_parser, args.reasoning_parser)

    def encode(self, texts: Sequence[str], *, add_special_tokens: bool = True) -> Iterator[list[int]]:
        """The ids of each text. Other threads run meanwhile."""
        for start in range(0, len(texts), TEXTS_PER_CALL):
            batch = texts[start : start + TEXTS_PER_CALL]
            for encoding in self.backend.encode_batch_fast(batch, add_special_tokens=add_special_tokens):
                yield encoding.ids

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        """A whole document's text. Other threads run meanwhile."""
        text: str = self.backend.decode_batch([list(token_ids)], skip_special_tokens)[0]
        return text
