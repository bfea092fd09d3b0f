"""Runs the vision tower in the background: preprocessing on a few threads, encoding on one with its own CUDA stream.

Every job runs in a `CancelScope`. Closing that drops a job that waits, kills its video decoder, and stops the tower
before its next layer.
"""

import math
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import torch
from cachetools import LRUCache

from radixlm.cancellation import CancelScope
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.hardware import GIB, measure_host_memory, measure_memory
from radixlm.media import images
from radixlm.models.vision.processor_config import explain
from radixlm.models.vision.tower import EncodedMedia, ProcessedMedia, VisionTower
from radixlm.pools import PoolsBySize
from radixlm.types import Media

MAX_PREPARED_BYTES = 512 << 20  # of pixels that wait for their request
MAX_THREADS = 4
# The pictures that may be decoded at once, by their pixels: 112 * 2^20 pixels in all. A picture keeps its thread until
# the processor has reduced it, and takes about 14 bytes a pixel until then.
PICTURE_THREADS: dict[float, int] = {1 << 22: MAX_THREADS, 1 << 24: 2, images.MAX_PIXELS: 1}


class MediaEncoder:
    def __init__(self, tower: VisionTower, args: ServerArgs) -> None:
        """Tries the tower out. On a GPU, that measures its scratch memory."""
        self.tower = tower
        self._lock = threading.Lock()
        self._prepared = LRUCache[bytes, ProcessedMedia](MAX_PREPARED_BYTES, lambda prepared: prepared.pixels.nbytes)
        num_threads = min(max(torch.get_num_threads(), 2), MAX_THREADS)
        # A video may take a minute to decode, and no picture should wait for that.
        self._preparing = {
            "image": PoolsBySize("image", {size: min(count, num_threads) for size, count in PICTURE_THREADS.items()}),
            "video": PoolsBySize("video", {math.inf: num_threads}),
            "audio": PoolsBySize("spectrogram", {math.inf: 1}),
        }
        self._encoding = ThreadPoolExecutor(1, "radixlm-encode")
        self._stream = torch.cuda.Stream(tower.device) if tower.device.type == "cuda" else None
        for layers in tower.module.modules():
            for layer in layers if isinstance(layers, torch.nn.ModuleList) else ():
                layer.register_forward_pre_hook(lambda *_: CancelScope.current().check())

        keeps_on_gpu = tower.keeps_on_device and self._stream is not None
        default = measure_memory(tower.device)[1] // 16 if keeps_on_gpu else min(measure_host_memory()[1] // 8, 4 * GIB)
        self.cache_bytes = args.media_cache_mb << 20 if args.media_cache_mb else default
        self.reserved_bytes = self._warm_up() + keeps_on_gpu * self.cache_bytes  # of a GPU's memory

    def prepare(self, media: Media, scope: CancelScope) -> Future[ProcessedMedia]:
        def work() -> ProcessedMedia:
            prepared = scope.run(self.tower.prepare, media)
            with self._lock, suppress(ValueError):  # larger than the whole cache
                self._prepared[media.digest] = prepared
            return prepared

        return self._preparing[media.kind].submit(media.num_pixels, work)

    def encode(self, media: Media, scope: CancelScope) -> Future[EncodedMedia]:
        def work() -> EncodedMedia:
            with self._lock:
                prepared = self._prepared.pop(media.digest, None)
            if prepared is None:
                pools = self._preparing[media.kind]
                prepared = scope.wait(pools.submit(media.num_pixels, scope.run, self.tower.prepare, media))
            return self._encode(prepared)

        return self._encoding.submit(scope.run, work)

    def close(self) -> None:
        for pools in self._preparing.values():
            pools.close()
        self._encoding.shutdown(wait=False, cancel_futures=True)

    @torch.inference_mode()
    def _encode(self, prepared: ProcessedMedia) -> EncodedMedia:
        if self._stream is None:
            encoded = self.tower.encode(prepared)
        else:
            with torch.cuda.device(self.tower.device), torch.cuda.stream(self._stream):
                encoded = self.tower.encode(prepared)
            self._stream.synchronize()
        if len(encoded.features) != (count := sum(piece for piece in prepared.pieces if isinstance(piece, int))):
            raise ValueError(f"the tower gave {len(encoded.features)} features, and the processor implies {count}")
        return encoded

    def _warm_up(self) -> int:
        device = self.tower.device
        try:
            prepared = self.tower.prepare(self.tower.make_sample(self._stream is not None))
            if self._stream is None:
                return 0
            torch.cuda.synchronize(device)  # the weights came on another stream
            torch.cuda.reset_peak_memory_stats(device)
            self._encoding.submit(self._encode, prepared).result()
        except (StartupError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # settings that do not suit the tower fail anywhere
            raise explain(error) from error
        scratch = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        return int(1.5 * scratch * self.tower.scale_scratch(prepared))  # with room for fragmentation
