"""Lets a server read a trainer's tensors where they lie on a shared GPU, through CUDA IPC handles.

A handle names one allocation of the driver, in which PyTorch may have placed many tensors.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import msgspec
import torch
from torch import Tensor

from radixlm.admin_tasks import GpuTensors, SharedTensor
from radixlm.errors import StartupError

__all__ = ["share_tensors"]


def share_tensors(named_tensors: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]) -> dict[str, Any]:
    """An entry of `cuda_tensors` for /update_weights_from_tensor, from contiguous tensors on one GPU.

    It holds no values, so keep the tensors alive and unchanged until the server has answered.
    """
    tensors, shared = dict(named_tensors), []
    devices = {tensor.device for tensor in tensors.values()}
    if len(devices) != 1 or (device := devices.pop()).type != "cuda":
        raise ValueError("give tensors that are all on one GPU, or copy them with radixlm.utils.serialize_tensors")
    from radixlm.kernels.cuda import driver

    with torch.cuda.device(device):
        torch.cuda.synchronize()  # the server reads them on a stream of its own
        for name, tensor in tensors.items():
            if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_contiguous():
                raise ValueError(f"{name} is not a plain contiguous tensor; gather it, or call contiguous()")
            try:
                handle, offset = driver.export_memory(tensor.data_ptr())
            except RuntimeError as error:
                raise ValueError(
                    f"{name} cannot be shared ({error}); allocate it without expandable_segments"
                ) from None
            shared.append(SharedTensor(name, str(tensor.dtype), list(tensor.shape), handle.hex(), offset))
    entry: dict[str, Any] = msgspec.to_builtins(GpuTensors(name_gpu(device), shared))
    return entry


def name_gpu(device: torch.device) -> str:
    """Its UUID, which is the same in every process, whatever CUDA_VISIBLE_DEVICES says."""
    if device.type != "cuda":
        raise StartupError("cuda_tensors need a server on a GPU; send the values, with radixlm.utils.serialize_tensors")
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


@contextmanager
def map_allocation(handle: str, device: torch.device) -> Iterator[Tensor]:
    """All the bytes of another process's allocation, with the size that the driver reports. Do not use them later."""
    from radixlm.kernels.cuda import driver

    torch.cuda.current_stream(device).query()  # makes the context current on this thread
    try:
        address, num_bytes = driver.open_memory(bytes.fromhex(handle))
    except RuntimeError as error:
        advice = "the sender must run on this machine, and keep its tensors until the update has ended"
        raise StartupError(f"a CUDA IPC handle cannot be opened ({error}); {advice}") from None
    try:
        array = {"data": (address, False), "shape": (num_bytes,), "typestr": "|u1", "version": 2}
        yield torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array))
    finally:
        torch.cuda.synchronize(device)
        driver.close_memory(address)
