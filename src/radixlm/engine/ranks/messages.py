"""What rank 0 tells the others, as MessagePack and safetensors."""

from __future__ import annotations

from array import array
from typing import Any

import numpy as np
import safetensors.torch
import torch
from msgspec import Struct, msgpack

from radixlm import admin_tasks
from radixlm.models.vision.tower import EncodedMedia
from radixlm.plan import Plan


class Step(Struct, tag=True, array_like=True):
    plan: Plan
    features: dict[bytes, bytes]  # by digest, as safetensors: of the admitted files that the ranks do not have yet
    forgotten: list[bytes]  # the digests of those that are no longer needed


class Sample(Struct, tag=True, array_like=True):
    masked: list[int] | None  # the slots of the masks, whose bits only rank 0 needs


class Prepare(Struct, tag=True, array_like=True):
    """Get ready for an errand. Each rank answers with its objection, and carries it out if there is none."""

    task: admin_tasks.LoadAdapter | admin_tasks.Update | admin_tasks.Release | admin_tasks.Reclaim
    names: list[str] | None  # of an update's tensors, if rank 0 sends them next


class Keep(Struct, tag=True, array_like=True):
    adapters: list[int]


Order = Step | Sample | Prepare | Keep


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
decode = msgpack.Decoder(Order, dec_hook=_decode).decode
