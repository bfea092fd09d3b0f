"""The weights' part in start-up: how much room they will need, with adapters and offloading, and then loading them."""

from __future__ import annotations

import logging
import math
import time
from functools import partial

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.hardware import GIB
from radixlm.kernels import Kernels
from radixlm.layers.weights import find_weighted
from radixlm.model_loader.loader import load_weights
from radixlm.model_loader.reload import WeightUpdater
from radixlm.model_runner.lora_slots import Seats
from radixlm.model_runner.model_runner import Forward
from radixlm.models.transformers_backend import TransformersDecoder
from radixlm.worker.extension import Extension
from radixlm.worker.model_spec import Purpose
from radixlm.worker.offload import Offload

logger = logging.getLogger(__name__)


class Loading:
    def __init__(
        self, args: ServerArgs, purpose: Purpose, extension: Extension, kernels: Kernels, num_slots: int
    ) -> None:
        self._args, self._purpose, self._extension, self._kernels = args, purpose, extension, kernels
        model, self._whole = purpose.model, purpose.pooling or purpose.model
        self.seats = Seats(args, self._whole, purpose.names, kernels, num_slots) if args.uses_adapters else None
        self._weighted = [part for _, part in find_weighted([model, extension.declare(self._whole)])]
        width = (
            kernels.dtype.itemsize if isinstance(model, TransformersDecoder) else kernels.bytes_per_weight
        )  # not packed
        offloaded = args.cpu_offload_gb * 10**9
        self._offload = Offload(model, offloaded, width, kernels.device) if offloaded else None
        # On the device. An estimate until they are loaded.
        self.num_bytes = math.ceil(sum(part.count_weights() for part in self._weighted) * width)
        self.num_bytes -= self._offload.saved_bytes if self._offload else 0

    def check_room(self, free_bytes: int) -> None:
        if self.num_bytes > free_bytes:
            device = self._kernels.device
            raise StartupError(
                f"the weights need {self.num_bytes / GIB:.1f} GiB and {device} has {free_bytes / GIB:.1f} GiB free; "
                f"free some, {'raise --cpu-offload-gb, ' * (device.type != 'cpu')}or use a smaller model"
            )

    def load(self, checkpoint: Checkpoint) -> WeightUpdater | None:
        """Returns the weights if they can be updated."""
        began, purpose, kernels, offload = time.monotonic(), self._purpose, self._kernels, self._offload
        on_loaded, stored = offload.take if offload else None, checkpoint.config.dtype
        layers = load_weights(self._whole, purpose.names, kernels, self._args, checkpoint.scheme, on_loaded, stored)
        self._extension.load(kernels)
        self.num_bytes = sum(part.count_bytes() for part in self._weighted)
        self.num_bytes += self.seats.count_bytes() if self.seats else 0
        if offload:
            offload.connect()
            self.num_bytes -= offload.saved_bytes
        seconds = time.monotonic() - began
        logger.info("Loaded %.2f GiB of weights onto %s in %.1f s", self.num_bytes / GIB, kernels.device, seconds)
        can_update = layers and not purpose.pooling and not offload
        return WeightUpdater(purpose.model, layers, purpose.names, kernels) if can_update else None

    def connect(self, forward: Forward) -> None:
        forward.seats = self.seats
        if self._offload:
            forward.run = partial(self._purpose.model, tap=self._offload)
