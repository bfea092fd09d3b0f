"""Estimates the memory that the weights will need, with the drafter, LoRA slots and offloading, and then loads them."""

import logging
import math
import time
from dataclasses import replace

import torch

from radixlm.checkpoint import Checkpoint
from radixlm.config import ServerArgs
from radixlm.distributed import ModelSharding
from radixlm.errors import MemoryShortage
from radixlm.hardware import GIB, choose_device, measure_memory, trim_heap
from radixlm.kernels import Kernels
from radixlm.layers.weights import Weighted, find_weighted
from radixlm.model_loader.fp8_cache import fit_fp8_cache
from radixlm.model_loader.loader import load_weights
from radixlm.model_loader.reload import WeightUpdater
from radixlm.model_runner.lora_slots import LoraSlots
from radixlm.models.transformers_backend import TransformersDecoder
from radixlm.speculative.speculation import Speculation
from radixlm.worker.model_spec import ModelSpec, build_model
from radixlm.worker.offload import WeightOffloader

logger = logging.getLogger(__name__)


def check_before_download(args: ServerArgs, checkpoint: Checkpoint, sharding: ModelSharding | None) -> None:
    """Refuse what the config alone rules out. Building the real model may already download the weights."""
    spec, device = build_model(replace(args, load_format="dummy"), checkpoint, sharding), choose_device(args)
    spec.model.rope.frequencies(spec.context_length, host := torch.device("cpu"))
    bits = checkpoint.scheme.bits if checkpoint.scheme else 4 if args.quantization or args.torchao_config else 16
    layers = [part for _, part in find_weighted(spec.model)]
    least = _count_weights(layers, device) * bits / 8
    _check_room(least - args.cpu_offload_gb * 10**9, measure_memory(device)[0], device)
    if on_host := sum(part.count_host_weights() for part in layers):
        _check_room(on_host * bits / 8, measure_memory(host)[0], host)


def _count_weights(layers: list[Weighted], device: torch.device) -> int:
    return sum(part.count_weights() + (device.type == "cpu") * part.count_host_weights() for part in layers)


def _check_room(num_bytes: float, free_bytes: int, device: torch.device) -> None:
    if num_bytes > free_bytes:
        raise MemoryShortage(
            f"the weights need {num_bytes / GIB:.1f} GiB and {device} has {free_bytes / GIB:.1f} GiB free; "
            f"free some, {'raise --cpu-offload-gb, ' * (device.type != 'cpu')}or use a smaller model",
            math.ceil(num_bytes - free_bytes),
        )


class WeightLoader:
    def __init__(
        self, args: ServerArgs, spec: ModelSpec, speculation: Speculation | None, kernels: Kernels, num_slots: int
    ) -> None:
        self._args, self._spec, self._speculation, self._kernels = args, spec, speculation, kernels
        model, self._whole = spec.model, spec.pooling or spec.model
        self.lora = LoraSlots(args, self._whole, spec.names, kernels, num_slots) if args.uses_adapters else None
        self.layers = [part for _, part in find_weighted([model, speculation and speculation.layers])]
        width = kernels.bytes_per_weight
        offloaded = args.cpu_offload_gb * 10**9
        self.offloader = WeightOffloader(model, offloaded, width, kernels.device) if offloaded else None
        # On the device. An estimate until they are loaded.
        self.num_bytes = math.ceil(_count_weights(self.layers, kernels.device) * width)
        self.num_bytes -= self.offloader.saved_bytes if self.offloader else 0

    def add_loaded(self, layers: object) -> None:
        self.layers += [part for _, part in find_weighted(layers)]

    def check_room(self, free_bytes: int) -> None:
        _check_room(self.num_bytes, free_bytes, self._kernels.device)

    def load(self, checkpoint: Checkpoint) -> WeightUpdater | None:
        """Returns the weights if they can be updated."""
        began, spec, kernels, offload = time.monotonic(), self._spec, self._kernels, self.offloader
        on_loaded, stored = offload.take if offload else None, checkpoint.config.dtype
        layers = load_weights(self._whole, spec.names, kernels, self._args, checkpoint.scheme, on_loaded, stored)
        if isinstance(spec.model, TransformersDecoder):
            fit_fp8_cache(spec.model, None, self._args)
        if self._speculation:
            self._speculation.load(kernels)
        self.num_bytes = sum(part.count_bytes() for part in self.layers)
        self.num_bytes += self.lora.count_bytes() if self.lora else 0
        if offload:
            offload.connect()
            self.num_bytes -= offload.saved_bytes
        trim_heap()
        seconds = time.monotonic() - began
        logger.info("Loaded %.2f GiB of weights onto %s in %.1f s", self.num_bytes / GIB, kernels.device, seconds)
        can_update = layers and not spec.pooling and not offload
        return WeightUpdater(spec.model, layers, spec.names, kernels, checkpoint.scheme) if can_update else None
