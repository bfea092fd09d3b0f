"""Preprocesses a picture or video for the caller, who needs its layout in tokens in order to build a prompt."""

from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from radixlm.cancellation import CancelScope
from radixlm.engine.core.encoder_cache import describe_failure
from radixlm.models.vision.tower import ProcessedMedia
from radixlm.types import Finish, MediaPreprocessed, PreprocessMedia
from radixlm.worker.media_encoder import MediaEncoder

ABORTED = Finish("abort", message="the request was aborted", status_code=503)


class MediaPreprocessor:
    def __init__(self, encoder: MediaEncoder, wake: Callable[[], None]) -> None:
        self._encoder, self._wake = encoder, wake
        self._answers: SimpleQueue[MediaPreprocessed] = SimpleQueue()
        self._running: dict[int, tuple[bytes, CancelScope]] = {}  # by ticket: the file's digest, and its scope

    def poll(self) -> list[MediaPreprocessed]:
        answers = [self._answers.get() for _ in range(self._answers.qsize())]
        for answer in answers:
            self._running.pop(answer.ticket, None)
        return answers

    def close(self) -> None:
        for _, scope in self._running.values():
            scope.close()

    def submit(self, command: PreprocessMedia) -> None:
        ticket, media = command.ticket, command.media
        if command.stop:
            for digest, running in self._running.values():
                if digest == media.digest:
                    running.close()
            self._answers.put(MediaPreprocessed(ticket, []))
            return

        def answer(future: Future[ProcessedMedia]) -> None:
            if future.cancelled():
                return
            if scope.is_closed:
                self._answers.put(MediaPreprocessed(ticket, [], ABORTED))
            elif error := future.exception():
                self._answers.put(MediaPreprocessed(ticket, [], describe_failure(error)))
            else:
                self._answers.put(MediaPreprocessed(ticket, future.result().pieces))
            self._wake()

        self._running[ticket] = media.digest, (scope := CancelScope())
        self._encoder.prepare(media, scope).add_done_callback(answer)
