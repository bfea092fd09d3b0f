"""Speech to text: turns a recording into a series of ordinary requests, one window of audio at a time.

It follows the method of Whisper's paper. A window ends wherever it ends, so the next begins at the last timestamp that
closed a segment. A window whose text repeats itself or is improbable is decoded again at a higher temperature.
"""

import hashlib
import math
import zlib
from array import array
from collections.abc import Generator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta, Struct, to_builtins

from radixlm.engine.frontend.input_processor import InputProcessor, RequestGroup
from radixlm.engine.frontend.inputs import CallOptions
from radixlm.engine.frontend.prompts import check_unicode
from radixlm.engine.frontend.sampling_params import ALIASES, GREEDY_BELOW, SEED_BITS, SamplingParams
from radixlm.engine.frontend.unsupported_fields import GENERATION, Refusals, unsupported
from radixlm.engine.frontend.validation import Label
from radixlm.errors import EngineError, RequestError
from radixlm.media import MediaError, audio
from radixlm.media.audio import SAMPLE_BYTES, SAMPLE_RATE
from radixlm.text.speech_tokens import SpeechTokens
from radixlm.text.tokenizer import Tokenizer
from radixlm.types import (
    EngineInfo,
    LogprobQuery,
    Media,
    Output,
    PlacedMedia,
    Request,
    Sampling,
    Stopping,
    TranscriptRules,
)

# The thresholds of Whisper's paper.
RISING_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
MAX_COMPRESSION_RATIO = 2.4
MIN_MEAN_LOGPROB = -1.0
MAX_NO_SPEECH_PROBABILITY = 0.6

SUPPRESSING_BIAS = -1e20
MIN_ADVANCE_SAMPLES = SAMPLE_RATE  # of one window, so that the work is bounded by the recording's length
MIN_WINDOW_SAMPLES = SAMPLE_RATE // 10  # a shorter remainder holds no word
SAMPLES_PER_FRAME = 160  # the unit of a segment's `seek`

Steps = Generator[RequestGroup, Output, None]  # it yields each request to run, and is sent its output


class TranscriptionOptions(CallOptions):
    UNSUPPORTED: ClassVar[Refusals] = {
        **GENERATION,
        **unsupported(
            "speech takes only temperature and seed", " ".join((*SamplingParams.__struct_fields__, *ALIASES))
        ),
        **unsupported("put the words into prompt", "hotwords initial_prompt"),
        **unsupported("use /v1/audio/translations, which gives English", "to_language translate"),
        **unsupported("only segments have timestamps", "word_timestamps"),
        **unsupported("speakers are not told apart", "known_speaker_names known_speaker_references diarize"),
        **unsupported("the whole recording is heard, a window at a time", "vad_filter", chunking_strategy="auto"),
    }

    language: Label | None = None
    prompt: Annotated[str, Meta(max_length=1 << 16)] = ""
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.0
    seed: int = 0
    task: Literal["transcribe", "translate"] = "transcribe"


class TranscriptSegment(Struct):
    """As in OpenAI's `verbose_json`. The last four fields describe the segment's whole window."""

    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class _Attempt(NamedTuple):
    tokens: list[int]
    temperature: float
    mean_logprob: float
    compression_ratio: float
    no_speech_probability: float

    @property
    def is_silence(self) -> bool:
        return self.no_speech_probability > MAX_NO_SPEECH_PROBABILITY and self.mean_logprob < MIN_MEAN_LOGPROB

    @property
    def is_good(self) -> bool:
        return self.compression_ratio <= MAX_COMPRESSION_RATIO and self.mean_logprob >= MIN_MEAN_LOGPROB


class Transcription:
    def __init__(
        self,
        ready: EngineInfo,
        tokenizer: Tokenizer,
        processor: InputProcessor,
        options: TranscriptionOptions,
        wants_timestamps: bool,
    ) -> None:
        """Checks the options. `steps` then does the work, and `segments` grows meanwhile."""
        if ready.speech is None:
            raise RequestError("model", "this model does not transcribe speech; serve one such as openai/whisper-base")
        self._speech, self._max_length = ready.speech, ready.max_length
        self._tokenizer, self._processor, self._options = tokenizer, processor, options
        self._ids = SpeechTokens(tokenizer.backend, ready.speech.is_multilingual)
        self._has_timestamps = wants_timestamps
        self._language = self._ids.find_language(options.language)  # None until it has been heard
        self._context = self._encode_prompt(options.prompt)
        self.segments: list[TranscriptSegment] = []
        self.duration = 0.0

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    def describe(self) -> dict[str, Any]:
        """OpenAI's `verbose_json`. The language is empty if none was given and nothing was heard."""
        return {
            "task": self._options.task,
            "language": self._ids.name_language(self._language) if self._language else "",
            "duration": self.duration,
            "text": self.text,
            "segments": to_builtins(self.segments),
        }

    def steps(self, samples: bytes) -> Steps:
        """`samples` are those of `decode_audio`."""
        size, position, num_samples = self._speech.window_samples, 0, len(samples) // SAMPLE_BYTES
        self.duration = num_samples / SAMPLE_RATE
        self._has_timestamps |= num_samples > size  # they say where the next window begins
        while num_samples - position >= MIN_WINDOW_SAMPLES:
            data = samples[position * SAMPLE_BYTES : (position + size) * SAMPLE_BYTES]
            # The model would invent words for a muted microphone.
            attempt = (yield from self._hear(data)) if data.strip(b"\0") else None
            length = len(data) // SAMPLE_BYTES
            position += self._add_segments(attempt, position, length) if attempt else length

    def _encode_prompt(self, prompt: str) -> list[int]:
        """The model takes it as what was said before, and has room for its end only."""
        if not (prompt := check_unicode("prompt", prompt).strip()):
            return []
        (tokens,) = self._tokenizer.encode([" " + prompt], add_special_tokens=False)
        if max(tokens) >= self._ids.eos:
            raise RequestError("prompt", "holds one of the model's special tokens; remove it")
        return [self._ids.previous, *tokens[-max(self._max_length // 2 - 1, 1) :]]

    def _hear(self, data: bytes) -> Generator[RequestGroup, Output, _Attempt | None]:
        """The best transcript of one window, or None if it holds no speech."""
        ids, language, no_speech = self._ids, self._language, None
        window = PlacedMedia(Media(hashlib.sha256(data).digest(), "audio", data), runs=((0, 0),), filler_id=0)
        if language is None or not self._speech.is_multilingual:  # then the prompt has no token whose logprobs tell
            query = LogprobQuery(token_ids=(ids.no_speech, *ids.languages.values()))
            output = yield from self._run(window, [ids.start], query)
            no_speech, *scores = (output.logprobs or [])[0].chosen
            language = language or max(zip(scores, ids.languages, strict=True))[1]
        prompt = self._context + ids.begin(language, self._options.task, self._has_timestamps)
        attempts: list[_Attempt] = []
        given = self._options.temperature
        for temperature in RISING_TEMPERATURES if given < GREEDY_BELOW else (given,):
            attempts.append(attempt := (yield from self._attempt(window, prompt, temperature, no_speech)))
            if attempt.is_silence:
                return None
            if attempt.is_good:
                break
        self._language = language
        return max(attempts, key=lambda each: (each.compression_ratio <= MAX_COMPRESSION_RATIO, each.mean_logprob))

    def _attempt(
        self, window: PlacedMedia, prompt: list[int], temperature: float, no_speech: float | None
    ) -> Generator[RequestGroup, Output, _Attempt]:
        ids, speech, room = self._ids, self._speech, self._max_length - len(prompt)
        if room < 1:
            raise RequestError("prompt", "leaves the model no room for a transcript; raise --context-length")
        first_timestamp = ids.first_timestamp if self._has_timestamps else None
        sampling = Sampling(
            temperature,
            seed=self._options.seed % 2**SEED_BITS,
            logit_bias=tuple((token, SUPPRESSING_BIAS) for token in dict.fromkeys(speech.suppressed)),
            transcript=TranscriptRules(speech.suppressed_first, ids.eos, first_timestamp, speech.max_first_timestamp),
        )
        query = LogprobQuery(len(self._context) if no_speech is None else None, token_ids=(ids.no_speech,))
        output = yield from self._run(window, prompt, query, sampling, Stopping(room, token_ids=frozenset([ids.eos])))
        if no_speech is None:
            (no_speech,) = (output.prompt_logprobs or [])[0].chosen
        logprobs = output.logprobs or []
        if temperature:  # those include the temperature, so the tokens are scored again as a prompt
            scored = (prompt + output.token_ids)[: self._max_length - 1]
            logprobs = (yield from self._run(window, scored, LogprobQuery(len(prompt) - 1))).prompt_logprobs or logprobs
        tokens = [token for token in output.token_ids if token != ids.eos]
        text, mean = self._decode(tokens).encode(), math.fsum(each.value for each in logprobs) / len(logprobs)
        return _Attempt(tokens, temperature, mean, len(text) / len(zlib.compress(text)), math.exp(no_speech))

    def _run(
        self,
        window: PlacedMedia,
        prompt: list[int],
        query: LogprobQuery,
        sampling: Sampling | None = None,
        stopping: Stopping | None = None,
    ) -> Generator[RequestGroup, Output, Output]:
        """By default it only scores."""
        request = Request(
            "", array("i", prompt), sampling or Sampling(0), stopping or Stopping(0), query, media=(window,)
        )
        output = yield self._processor.process_window(request, self._options)
        if output.finish and output.finish.reason == "abort":
            raise EngineError("the request was aborted", 503)
        return output

    def _add_segments(self, attempt: _Attempt, position: int, length: int) -> int:
        """Adds the segments of the window that has `length` samples from `position`. Returns how many they cover."""
        zero, tokens = self._ids.first_timestamp, attempt.tokens

        def time_of(token: int) -> int:
            return min((token - zero) * self._speech.samples_per_timestamp, length)

        # One segment's end is followed directly by the next one's start. The last piece may be unfinished.
        cuts = [at for at in range(1, len(tokens)) if tokens[at - 1] >= zero and tokens[at] >= zero]
        pieces = [tokens[first:end] for first, end in zip([0, *cuts], [*cuts, len(tokens)], strict=True)]
        is_finished = len(pieces[-1]) > 1 and pieces[-1][-1] >= zero
        covered = length
        if self._has_timestamps and cuts and not is_finished and time_of(pieces[-2][-1]) >= MIN_ADVANCE_SAMPLES:
            covered, pieces = time_of(pieces[-2][-1]), pieces[:-1]
        for piece in pieces:
            if (text := self._decode(piece)).strip():
                start = time_of(piece[0]) if piece[0] >= zero else 0
                end = time_of(piece[-1]) if piece[-1] >= zero else length
                began, ended = (round((position + each) / SAMPLE_RATE, 3) for each in (start, end))
                number, seek = len(self.segments), position // SAMPLES_PER_FRAME
                self.segments.append(TranscriptSegment(number, seek, began, ended, text, piece, *attempt[1:]))
        return covered

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self._ids.eos], skip_special_tokens=True)


def decode_audio(data: bytes) -> bytes:
    try:
        return audio.decode(data)
    except MediaError as error:
        raise RequestError("file", str(error)) from None


def advance(steps: Steps, output: Output | None) -> RequestGroup | None:
    """The next request, given the output of the last one, or None at the end."""
    try:
        return next(steps) if output is None else steps.send(output)
    except StopIteration:
        return None
