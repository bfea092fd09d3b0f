"""Calls the CUDA driver, to load and launch compiled kernels and to share memory between processes.

Triton's own launcher builds a C extension for every kernel, so it needs a C compiler and Python's headers on the
serving machine. Calling the driver directly needs neither, and costs the host less for each launch.
"""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from functools import cache, lru_cache
from itertools import accumulate

MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
SHARED_MEMORY_CARVEOUT = 9  # CUfunction_attribute, in percent
PROGRAMMATIC_STREAM_SERIALIZATION = 6  # CUlaunchAttributeID
LAZY_PEER_ACCESS = 1  # CUipcMem_flags
LAUNCH_CONFIG = struct.Struct("7I4xQQI4x")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes, their count
LAUNCH_ATTRIBUTE = struct.Struct("I4xi60x")  # CUlaunchAttribute: id, value
NUM_HIDDEN_PARAMETERS = 4  # Triton appends pointers to scratch memory, which our kernels do not use
TENSOR_MAP_BYTES = 128  # CUtensorMap
BOX_BYTES = 128  # of each row of the box that a TMA copy moves, and of its swizzle


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        message = c_char_p()
        _driver().cuGetErrorString(status, byref(message))
        raise RuntimeError(f"CUDA error {status}: {(message.value or b'unknown').decode()}")


@lru_cache(maxsize=4096)
def encode_tensor_map(address: int, height: int, width: int, itemsize: int, box_height: int) -> bytes:
    """The TMA descriptor of a contiguous matrix of 8 or 16 bits. What a box has outside the matrix reads as zero."""
    room = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    start = -ctypes.addressof(room) % TENSOR_MAP_BYTES
    unsigned_type, no_interleave, swizzle_128, promote_256, fill_zeros = itemsize - 1, 0, 3, 3, 0
    status = _driver().cuTensorMapEncodeTiled(
        byref(room, start), unsigned_type, 2, c_void_p(address), (c_uint64 * 2)(width, height),
        (c_uint64 * 1)(width * itemsize), (c_uint32 * 2)(BOX_BYTES // itemsize, box_height), (c_uint32 * 2)(1, 1),
        no_interleave, swizzle_128, promote_256, fill_zeros,
    )  # fmt: skip
    _check(status)
    return room.raw[start : start + TENSOR_MAP_BYTES]


class CudaFunction:
    """One kernel in the calling thread's CUDA context. Launch it from one thread at a time."""

    def __init__(
        self, cubin: bytes, name: str, num_threads: int, shared_bytes: int, carveout: int, formats: Sequence[str]
    ) -> None:
        """`formats` has a `struct` format for each parameter, padded to a multiple of 8 bytes."""
        driver, module, self._handle = _driver(), c_void_p(), c_void_p()
        _check(driver.cuModuleLoadData(byref(module), cubin))
        _check(driver.cuModuleGetFunction(byref(self._handle), module, name.encode()))
        _check(driver.cuFuncSetAttribute(self._handle, MAX_DYNAMIC_SHARED_BYTES, c_int(shared_bytes)))
        _check(driver.cuFuncSetAttribute(self._handle, SHARED_MEMORY_CARVEOUT, c_int(carveout)))
        self._launch = driver.cuLaunchKernelEx
        self._block = (num_threads, 1, 1, shared_bytes)
        self._config = ctypes.create_string_buffer(LAUNCH_CONFIG.size)
        self._attribute = ctypes.create_string_buffer(LAUNCH_ATTRIBUTE.pack(PROGRAMMATIC_STREAM_SERIALIZATION, 1))

        *offsets, size = accumulate([*map(struct.calcsize, formats), *[8] * NUM_HIDDEN_PARAMETERS], initial=0)
        self._format = struct.Struct("".join(formats))
        self._values = (c_uint64 * (size // 8))()
        self._pointers = (c_void_p * len(offsets))(*(ctypes.addressof(self._values) + offset for offset in offsets))

    def launch(self, grid: tuple[int, int], stream: int, values: Sequence[float | bytes], overlap: bool) -> None:
        """With `overlap`, the kernel may start before the previous one in the stream has ended."""
        self._format.pack_into(self._values, 0, *values)
        attributes = ctypes.addressof(self._attribute)
        LAUNCH_CONFIG.pack_into(self._config, 0, *grid, 1, *self._block, stream, attributes, overlap)
        _check(self._launch(self._config, self._handle, self._pointers, None))


class IpcHandle(ctypes.Structure):
    _fields_ = [("octets", ctypes.c_ubyte * 64)]


def export_memory(address: int) -> tuple[bytes, int]:
    """The IPC handle of the allocation that holds `address`, and the address's offset in it."""
    (base, _), handle = _find_allocation(address), IpcHandle()
    _check(_driver().cuIpcGetMemHandle(byref(handle), c_void_p(base)))
    return bytes(handle), address - base


def open_memory(handle: bytes) -> tuple[int, int]:
    """Map another process's allocation. Returns its address and its size in bytes."""
    address = ctypes.c_uint64()
    _check(_driver().cuIpcOpenMemHandle_v2(byref(address), IpcHandle.from_buffer_copy(handle), LAZY_PEER_ACCESS))
    base, num_bytes = _find_allocation(address.value)
    return address.value, base + num_bytes - address.value


def close_memory(address: int) -> None:
    _check(_driver().cuIpcCloseMemHandle(c_void_p(address)))


def _find_allocation(address: int) -> tuple[int, int]:
    base, num_bytes = ctypes.c_uint64(), ctypes.c_size_t()
    _check(_driver().cuMemGetAddressRange_v2(byref(base), byref(num_bytes), c_void_p(address)))
    return base.value, num_bytes.value
