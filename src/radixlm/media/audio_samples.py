"""Decodes and resamples a recording with PyAV. It runs only in a decoder process."""

from collections.abc import Iterator
from itertools import chain, groupby

import av

from radixlm.media import MediaError
from radixlm.media.audio import MAX_HOURS, SAMPLE_BYTES, SAMPLE_RATE
from radixlm.media.containers import open_container

FORMATS = "mov,matroska,ogg,mp3,aac,wav,w64,flac,amr,caf,aiff,asf,avi,mpeg,mpegts,flv"
# Players skip a packet that does not decode, such as a tag between joined files or the last of a cut-off one.
MAX_BAD_PACKETS = 8


def read_samples(data: bytes) -> bytearray:
    samples = bytearray()
    # The rate or the channels may change within a file, and a resampler takes only one kind.
    for _, frames in groupby(_decode(data), lambda frame: (frame.format.name, frame.layout.name, frame.rate)):
        resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
        for frame in chain.from_iterable(map(resampler.resample, chain(frames, [None]))):
            samples += memoryview(frame.planes[0])[: frame.samples * SAMPLE_BYTES]
            if len(samples) > MAX_HOURS * 3600 * SAMPLE_RATE * SAMPLE_BYTES:
                raise MediaError(f"the recording lasts over {MAX_HOURS} hours; split it")
    if not samples:
        raise MediaError("the recording is empty, or none of it can be decoded")
    return samples


def _decode(data: bytes) -> Iterator[av.AudioFrame]:
    with open_container(data, FORMATS) as container:
        if not container.streams.audio:
            raise MediaError("the file has no audio track")
        num_bad = 0
        for packet in container.demux(container.streams.audio[0]):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                if (num_bad := num_bad + 1) > MAX_BAD_PACKETS:
                    raise
