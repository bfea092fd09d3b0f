"""Compiles Triton kernels ahead of time, in parallel, and launches them.

A kernel is specialised by its constants and its arguments' types, never by their values. So the warm-up at start-up
compiles every specialisation that requests can need. Triton caches the results on disk.
"""

import logging
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import triton
from packaging.version import Version
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from radixlm.errors import StartupError
from radixlm.kernels.cuda.driver import BOX_BYTES, NUM_HIDDEN_PARAMETERS, CudaFunction, encode_tensor_map

logger = logging.getLogger(__name__)

# Gluon's interface changes between releases, and a mistake in it hangs the GPU. docs/install.md says how to add one.
TRITON_RELEASES = ((3, 6), (3, 7), (3, 8), (3, 9))


class Aligned(int):
    """An integer argument that the compiler may take to be a multiple of 16, as it does every tensor's address."""


class Box(NamedTuple):
    """The type of a `TensorMap`: what one copy moves, which is `height` rows of BOX_BYTES."""

    dtype: torch.dtype
    height: int

    def describe(self) -> str:
        element, size = PARAMETER_TYPES[self.dtype][0][1:], self.dtype.itemsize
        layout = f"NVMMASharedLayout(swizzle_byte_width={BOX_BYTES}, element_bitwidth={8 * size}, rank=2)"
        return f"tensordesc<{element}[{self.height}, {BOX_BYTES // size}],{layout}>"


class TensorMap:
    """An argument that a Gluon kernel gets as a tensor descriptor, for Hopper's TMA. The matrix is contiguous."""

    def __init__(self, matrix: Tensor, box_height: int) -> None:
        self.matrix, self.dtype = matrix, Box(matrix.dtype, box_height)

    def encode(self) -> tuple[bytes, int, int, int, int]:
        """Triton passes the shape and the strides after the descriptor."""
        (height, width), box = self.matrix.shape, self.dtype
        encoded = encode_tensor_map(self.matrix.data_ptr(), height, width, box.dtype.itemsize, box.height)
        return encoded, height, width, width, 1


TENSOR_MAP_FORMATS = ("128s", "i4x", "i4x", "Q", "Q")
# By a tensor's dtype or a scalar's type: Triton's name for it, and how the driver gets it.
PARAMETER_TYPES: dict[object, tuple[str, str]] = {
    torch.float32: ("*fp32", "Q"),
    torch.float16: ("*fp16", "Q"),
    torch.bfloat16: ("*bf16", "Q"),
    torch.int32: ("*i32", "Q"),
    torch.int64: ("*i64", "Q"),
    torch.int8: ("*i8", "Q"),
    torch.uint8: ("*u8", "Q"),
    torch.float8_e4m3fn: ("*fp8e4nv", "Q"),
    torch.float8_e5m2: ("*fp8e5", "Q"),
    int: ("i32", "i4x"),
    Aligned: ("i32", "i4x"),
    float: ("fp32", "f4x"),
    type(None): ("constexpr", ""),
}


@dataclass(frozen=True)
class Gpu:
    capability: int  # 90 for sm_90
    num_multiprocessors: int
    shared_bytes: int  # the most that one block may use
    has_hopper_attention: bool = False  # whether to use the Gluon kernels, which cannot be interpreted

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if Version(triton.__version__).release[:2] not in TRITON_RELEASES:
            oldest, *_, newest = (f"{major}.{minor}" for major, minor in TRITON_RELEASES)
            raise StartupError(
                f"the GPU kernels need Triton {oldest} to {newest}, and this is {triton.__version__}; "
                f"pip install 'triton=={newest}.*', or use --attention-backend torch_native, which is much slower"
            )
        p: Any = torch.cuda.get_device_properties(device)
        return cls(10 * p.major + p.minor, p.multi_processor_count, p.shared_memory_per_block_optin, p.major == 9)


class Specialization(NamedTuple):
    name: str
    types: tuple[object, ...]
    constants: tuple[tuple[str, Any], ...]  # with the compiler's options, and the driver's `carveout`


class Launcher:
    """Launches kernels that take their arguments first, then their constants, including OVERLAP (see `common.py`)."""

    enable_fp_fusion = True  # whether the compiler may fuse a product with a sum

    def __init__(self, gpu: Gpu, device: torch.device) -> None:
        self.gpu = gpu
        self._device = device
        self._can_overlap = gpu.capability >= 90
        self._functions: dict[Specialization, CudaFunction] = {}
        self._wanted: dict[Specialization, Any] | None = None
        self._is_prepared = False
        if device.type == "cuda" and (find_key := getattr(triton.runtime.cache, "triton_key", None)):
            # Triton hashes its own 400 MB before it first looks into its cache. Let it do so while the weights load.
            threading.Thread(target=find_key, name="radixlm-triton", daemon=True).start()

    def __call__(self, kernel: Any, grid: tuple[int, int], *args: Any, overlap: bool = True, **constants: Any) -> None:
        types = tuple([arg.dtype if isinstance(arg, (Tensor, TensorMap)) else type(arg) for arg in args])
        key = Specialization(kernel.__name__, types, tuple(constants.items()))
        if self._wanted is not None:
            self._wanted[key] = kernel
            return
        if 0 in grid:  # no rows: the driver would refuse it
            return
        function = self._functions.get(key)
        if function is None:
            if self._is_prepared:
                logger.warning("Compiling %s, which start-up should have done", key)
            function = self._load(key, self.compile(key, kernel))
        values: list[float | bytes] = []
        for arg in args:
            if isinstance(arg, Tensor):
                values.append(arg.data_ptr())
            elif isinstance(arg, TensorMap):
                values += arg.encode()
            elif arg is not None:
                values.append(arg)
        stream = torch._C._cuda_getCurrentRawStream(self._device.index)
        function.launch(grid, stream, values, overlap and self._can_overlap)

    def prepare(self, warm_up: Callable[[], None]) -> None:
        wanted = {key: kernel for key, kernel in self.collect(warm_up).items() if key not in self._functions}
        with ThreadPoolExecutor(os.cpu_count()) as threads:  # the compiler works without the GIL
            for key, compiled in zip(wanted, threads.map(self.compile, wanted, wanted.values()), strict=True):
                self._load(key, compiled)
        self._is_prepared = True

    def collect(self, warm_up: Callable[[], None]) -> dict[Specialization, Any]:
        """Call `warm_up` with launches turned off, and return the kernels that it asked for."""
        wanted: dict[Specialization, Any] = {}
        self._wanted = wanted
        try:
            warm_up()
        finally:
            self._wanted = None
        return wanted

    def compile(self, key: Specialization, kernel: Any) -> Any:
        """Compile one specialisation. This needs no GPU."""
        constants: dict[str, Any] = dict(key.constants, OVERLAP=self._can_overlap)
        constants.pop("carveout", None)
        options = {name: constants.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in constants}
        signature = dict.fromkeys(kernel.arg_names, "constexpr")
        hints = {}
        for index, (name, kind) in enumerate(zip(kernel.arg_names, key.types, strict=False)):
            signature[name] = kind.describe() if isinstance(kind, Box) else PARAMETER_TYPES[kind][0]
            if kind is type(None):
                constants[name] = None
            elif kind is Aligned or isinstance(kind, torch.dtype):
                hints[(index,)] = [["tt.divisibility", 16]]
        target = GPUTarget("cuda", self.gpu.capability, 32)
        source = _choose_source(kernel)(kernel, signature, constants, hints)
        compiled = triton.compile(source, target, options | {"enable_fp_fusion": self.enable_fp_fusion})
        check_launchable(key, compiled)
        return compiled

    def _load(self, key: Specialization, compiled: Any, carveout: int | None = None) -> CudaFunction:
        formats = _list_formats(key)
        facts, carveout = compiled.metadata, carveout or dict(key.constants).get("carveout", 100)
        function = CudaFunction(compiled.kernel, facts.name, 32 * facts.num_warps, facts.shared, carveout, formats)
        self._functions[key] = function
        return function


def _list_formats(key: Specialization) -> list[str]:
    formats = (TENSOR_MAP_FORMATS if isinstance(kind, Box) else PARAMETER_TYPES[kind][1:] for kind in key.types)
    return [each for group in formats for each in group if each]


def check_launchable(key: Specialization, compiled: Any) -> None:
    """Check that a kernel takes what `driver.py` passes: our arguments, then null pointers."""
    header = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
    found = [int(bits) for bits in re.findall(r"\.param\s+(?:\.align \d+ )?\.[a-z]+(\d+)", header)]
    given = [{"Q": 64, "128s": 8}.get(each, 32) for each in _list_formats(key)]  # a descriptor is an array of bytes
    fits = found[: len(given)] == given and len(found) <= len(given) + NUM_HIDDEN_PARAMETERS
    needs = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid")
    if not fits or any(getattr(compiled.metadata, name, None) for name in needs):
        raise StartupError(
            f"Triton {triton.__version__} compiled {key.name} to need parameters or scratch memory that radixlm does "
            "not pass; install a release that docs/install.md lists, or use --attention-backend torch_native"
        )


def _choose_source(kernel: Any) -> Any:
    if not kernel.is_gluon():
        return ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource  # private, and the same in TRITON_RELEASES

    return GluonASTSource
