"""Whisper's special tokens, with which a prompt says the language, the task and whether it wants timestamps."""

from typing import Any

from radixlm.errors import RequestError

OTHER_CODES = {"iw": "he", "jv": "jw", "nb": "no", "fil": "tl"}  # that phones and browsers use


class SpeechTokens:
    def __init__(self, tokenizer: Any, is_multilingual: bool) -> None:
        """`tokenizer` is that of the `tokenizers` library."""
        from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

        self._tokenizer, self._is_multilingual = tokenizer, is_multilingual
        self._names: dict[str, str] = LANGUAGES
        self._codes: dict[str, str] = TO_LANGUAGE_CODE | OTHER_CODES
        self.eos, self.start, self.previous = map(self._find, ("endoftext", "startoftranscript", "startofprev"))
        self.no_speech = self._find("notimestamps") - 1  # it has had two names
        self.first_timestamp = self._find("notimestamps") + 1
        known = ((code, tokenizer.token_to_id(f"<|{code}|>")) for code in (LANGUAGES if is_multilingual else ()))
        self.languages: dict[str, int] = {code: token for code, token in known if token is not None}

    def find_language(self, given: str | None) -> str | None:
        """The code for "de", "de-CH" or "German". None leaves it to be detected."""
        name = (given or "").strip().lower()
        code = name.replace("_", "-").partition("-")[0]
        code = self._codes.get(name) or self._codes.get(code, code)
        if not self._is_multilingual:
            if code not in ("", "auto", "en"):
                raise RequestError("language", "this model knows only English; serve a multilingual one")
            return "en"
        if code not in ("", "auto", *self.languages):
            raise RequestError("language", f"the model does not know {name!r}; give an ISO 639-1 code such as en")
        return code if code in self.languages else None

    def name_language(self, code: str) -> str:
        return self._names[code]

    def begin(self, language: str, task: str, has_timestamps: bool) -> list[int]:
        """The tokens that come directly before a transcript."""
        choices = [self.languages[language], self._find(task)] if self._is_multilingual else []
        return [self.start, *choices] + [self.first_timestamp - 1] * (not has_timestamps)

    def _find(self, name: str) -> int:
        if (token := self._tokenizer.token_to_id(f"<|{name}|>")) is None:
            raise RequestError("model", f"its tokenizer lacks <|{name}|>; give Whisper's with --tokenizer-path")
        return int(token)
