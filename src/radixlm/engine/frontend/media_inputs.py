"""Reads a call's pictures and videos, has the engine preprocess them, and expands their placeholders in its prompts.

Only a model's image processor knows how many tokens a file takes, and it needs PyTorch. So it runs in the scheduler's
process, and the layouts that it returns are cached here.
"""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec
from cachetools import LRUCache
from msgspec.structs import replace

from radixlm.cancellation import CancelScope
from radixlm.config import ServerArgs
from radixlm.engine.frontend.engine_client import EngineClient
from radixlm.errors import EngineError, RequestError, StartupError
from radixlm.media import MediaError
from radixlm.media.placeholders import ExpandedPrompt, MediaItem, MediaItems, PlaceholderExpander
from radixlm.media.sources import MediaAccess, MediaReader
from radixlm.types import Media, MediaKind, MediaPlaceholder, MediaPreprocessed, PreprocessMedia

if TYPE_CHECKING:
    from radixlm.text.tokenizer import Tokenizer

FIELDS: dict[MediaKind, str] = {"image": "image_data", "video": "video_data"}
TIMEOUT_VARIABLE = "REQUEST_TIMEOUT"
MAX_CACHED_LAYOUTS = 4096
NUM_THREADS = 4  # for one call's files
# Of one call over HTTP.
MAX_FILES = 1024
MAX_BYTES = 256 << 20


class MediaCounts(msgspec.Struct, forbid_unknown_fields=True):
    image: Annotated[int, msgspec.Meta(ge=0)] = 64
    video: Annotated[int, msgspec.Meta(ge=0)] = 8
    audio: Annotated[int, msgspec.Meta(ge=0)] = 0  # SGLang's users give it; no model here takes any


class MediaPolicy(NamedTuple):
    access: MediaAccess
    counts: MediaCounts  # the most files in a prompt

    @classmethod
    def of(cls, args: ServerArgs, *, is_local: bool) -> MediaPolicy:
        try:
            counts = msgspec.json.decode(args.limit_mm_data_per_request, type=MediaCounts)
        except msgspec.ValidationError as error:
            raise StartupError(f"--limit-mm-data-per-request takes counts for image and video ({error})") from None
        folder = args.allowed_local_media_path and os.path.expanduser(args.allowed_local_media_path)
        if folder and not os.path.isdir(folder):
            raise StartupError(f"--allowed-local-media-path {folder!r} is not a folder")
        return cls(MediaAccess(_find_timeout(args), args.allowed_private_media_hosts or (), folder, is_local), counts)


class MediaInputs:
    def __init__(
        self,
        policy: MediaPolicy,
        markers: dict[MediaKind, MediaPlaceholder],
        tokenizer: Tokenizer | None,
        client: EngineClient,
    ) -> None:
        self._policy, self._markers, self._tokenizer, self._client = policy, markers, tokenizer, client
        find_token = tokenizer.backend.token_to_id if tokenizer else None
        self._expander = PlaceholderExpander(markers, self._encode, find_token)
        self._lock = threading.Lock()
        self._layouts = LRUCache[bytes, Future[MediaPreprocessed]](MAX_CACHED_LAYOUTS)
        self._num_waiting = Counter[bytes]()  # by digest: the callers that wait for a file's layout

    def gather(
        self, sources: Mapping[MediaKind, Any], num_prompts: int, is_batch: bool, check_length: Callable[[int], None]
    ) -> list[MediaItems]:
        """Each prompt's files with their layouts. It blocks. `check_length` raises if files take too many tokens."""
        given = {kind: self._split_by_prompt(kind, sources[kind], num_prompts, is_batch) for kind in FIELDS}
        jobs: dict[Any, tuple[Any, MediaKind, bool]] = {}  # a file that several prompts share is read once

        def note(kind: MediaKind, values: list[Any]) -> list[Any]:
            keys = [(value if isinstance(value, str) else id(value), kind, len(values) == 1) for value in values]
            jobs.update((key, (value, kind, len(values) == 1)) for key, value in zip(keys, values, strict=True))
            return keys

        wanted = [{kind: note(kind, given[kind][index]) for kind in FIELDS} for index in range(num_prompts)]
        is_unlimited = self._policy.access.is_unlimited
        if len(jobs) > MAX_FILES and not is_unlimited:
            raise RequestError("image_data", f"a call may hold {MAX_FILES} different files; split it")
        reader = MediaReader(self._policy.access, 1 << 62 if is_unlimited else MAX_BYTES)
        with ThreadPoolExecutor(NUM_THREADS, "radixlm-files") as threads:
            # Read all first, so that a bad file costs no preprocessing, and preprocessing uses up no download time.
            files = dict(zip(jobs, threads.map(lambda job: self._read(reader, *job), jobs.values()), strict=True))
            for each in wanted:  # older clients send videos among the pictures
                kinds = [files[key].kind for keys in each.values() for key in keys]
                self._check_count("video", kinds.count("video"))
            scope = CancelScope.current()
            items = {key: threads.submit(self._preprocess, scope, media) for key, media in files.items()}
            try:
                for each in wanted:  # stop as soon as a prompt is too long: a small file can take seconds to decode
                    lengths = (sum(items[key].result().lengths) for keys in each.values() for key in keys)
                    for num_tokens in accumulate(lengths):
                        check_length(num_tokens)
            finally:
                threads.shutdown(cancel_futures=True)
        return [{kind: [items[key].result() for key in keys] for kind, keys in each.items() if keys} for each in wanted]

    def expand(self, prompt: str | list[int], items: MediaItems, add_special_tokens: bool) -> ExpandedPrompt:
        with _as_request_error(next(iter(items))):
            if isinstance(prompt, str):
                return self._expander.expand_text(prompt, items, add_special_tokens)
            return self._expander.expand_ids(prompt, items)

    def _split_by_prompt(self, kind: MediaKind, value: Any, num_prompts: int, is_batch: bool) -> list[list[Any]]:
        """A list of files for each prompt."""
        value = list(value) if isinstance(value, tuple) else value
        if not is_batch or not isinstance(value, list) or not value:
            value = [value] * num_prompts
        elif len(value) != num_prompts:
            raise RequestError(FIELDS[kind], f"expected one file, or a file or list for each of {num_prompts} prompts")
        lists = [[] if each is None else list(each) if isinstance(each, list | tuple) else [each] for each in value]
        self._check_count(kind, max(map(len, lists)))
        return lists

    def _check_count(self, kind: MediaKind, count: int) -> None:
        """`count` is the number of such files in one prompt."""
        if count and kind not in self._markers:
            raise refuse_kind(FIELDS[kind], kind)
        if count > (limit := getattr(self._policy.counts, kind)):
            problem = f"a prompt may have {limit} {kind}s, not {count} (--limit-mm-data-per-request)"
            raise RequestError(FIELDS[kind], problem)

    def _read(self, reader: MediaReader, value: Any, kind: MediaKind, is_alone: bool) -> Media:
        with _as_request_error(kind):
            return reader.read(value, kind, is_alone=is_alone and self._markers[kind].depends_on_image_count)

    def _preprocess(self, scope: CancelScope, media: Media) -> MediaItem:
        answer = self._find_layout(scope, media)
        if (failure := answer.failure) is None:
            return MediaItem(media, answer.pieces)
        with self._lock:  # a failure is not cached: it may have been a timeout on a busy machine
            self._layouts.pop(media.digest, None)
        raise RequestError(FIELDS[media.kind], failure.message) if failure.field else EngineError(failure.message)

    def _find_layout(self, scope: CancelScope, media: Media) -> MediaPreprocessed:
        """Callers with the same file share one preprocessing job, which is cancelled when the last of them leaves."""
        digest = media.digest
        scope.check()
        with self._lock:
            if (answer := self._layouts.get(digest)) is None:
                answer = self._layouts[digest] = self._client.ask(lambda ticket: PreprocessMedia(ticket, media))
            self._num_waiting[digest] += 1
        try:
            return scope.wait(answer)
        finally:
            with self._lock, suppress(EngineError):  # the engine has stopped
                self._num_waiting -= Counter([digest])
                if not (answer.done() or self._num_waiting[digest]):
                    self._layouts.pop(digest, None)
                    self._client.ask(lambda ticket: PreprocessMedia(ticket, replace(media, data=b""), stop=True))

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if self._tokenizer is None:
            raise MediaError("there is no tokenizer (--skip-tokenizer-init); send the ids that the processor gives")
        return next(self._tokenizer.encode([text], add_special_tokens=add_special_tokens))


def refuse_kind(field: str, kind: str) -> RequestError:
    return RequestError(field, f"this model takes no {kind}s; send text, or serve one that does (docs/media.md)")


@contextmanager
def _as_request_error(kind: MediaKind) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise RequestError(FIELDS[kind], str(error)) from None


def _find_timeout(args: ServerArgs) -> float:
    try:
        kind: Any = Annotated[float, msgspec.Meta(gt=0, le=86400)]
        return args.media_timeout or float(msgspec.convert(os.environ.get(TIMEOUT_VARIABLE, 3), kind, strict=False))
    except msgspec.ValidationError:
        return 3.0  # other programs use this name too, in other units
