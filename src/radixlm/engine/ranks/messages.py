"""The messages that rank 0 broadcasts to the other workers, as MessagePack and safetensors."""

from array import array
from typing import Any

import numpy as np
import safetensors.torch
import torch
from msgspec import Struct, msgpack

from radixlm import admin_tasks
from radixlm.models.vision.tower import EncodedMedia
from radixlm.plan import Plan


class ExecutePlan(Struct, tag=True, array_like=True):
    plan: Plan | None  # None only moves the steps in the pipeline on
    features: dict[bytes, bytes]  # by digest, as safetensors: of the admitted files that the ranks do not have yet
    forgotten: list[bytes]  # the digests of those that are no longer needed


class SampleTokens(Struct, tag=True, array_like=True):
    masked: list[int] | None  # the slots of the masks, whose bits only rank 0 needs


class BeginTask(Struct, tag=True, array_like=True):
    """Each rank starts to prepare this task on a thread, since a trainer's group needs all ranks at the same time."""

    task: admin_tasks.Task


class PrepareTask(Struct, tag=True, array_like=True):
    """Each rank prepares an admin task and answers with its error, if any. If no rank has one, all run the task."""

    task: admin_tasks.Task
    names: list[str] | None  # of an update's tensors, if rank 0 sends them next


class KeepAdapters(Struct, tag=True, array_like=True):
    adapters: list[int]


RankMessage = ExecutePlan | SampleTokens | BeginTask | PrepareTask | KeepAdapters


def _encode(value: Any) -> Any:
    if isinstance(value, range):
        return value.start, value.stop
    return value.item() if isinstance(value, np.generic) else value.tobytes()


def _decode(kind: Any, value: Any) -> Any:
    return range(*value) if kind is range else array("i", value)


def save_features(encoded: EncodedMedia) -> bytes:
    tensors = {"features": encoded.features.contiguous()}
    if encoded.coordinates is not None:
        tensors["coordinates"] = torch.tensor(encoded.coordinates).contiguous()
    return safetensors.torch.save(tensors)


def load_features(saved: bytes) -> EncodedMedia:
    tensors = safetensors.torch.load(saved)
    return EncodedMedia(tensors["features"], tensors["coordinates"].numpy() if "coordinates" in tensors else None)


encode = msgpack.Encoder(enc_hook=_encode).encode
decode = msgpack.Decoder(RankMessage, dec_hook=_decode).decode
