"""Shortens start-up, most of which is Python importing PyTorch and transformers on one core."""

import ctypes
import gc
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from types import SimpleNamespace

from radixlm.config import ServerArgs
from radixlm.engine.transformers_index import import_transformers

MANY_OBJECTS = 100_000


@contextmanager
def importing() -> Iterator[None]:
    """Pause garbage collection while a large library is imported, or it would scan the new objects many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if gc.get_count()[0] > MANY_OBJECTS:
                gc.collect()  # once now, instead of once for each generation while serving
            gc.enable()


def import_config_validators() -> None:
    """Import the validators of transformers' configs without its activations. Not for a process that is the user's.

    They would bring in DTensor, SymPy and accelerate, which takes over a second, only to check an activation's name.
    The families check that themselves. transformers skips the check if the table is empty, as it is without PyTorch.
    """
    name = "transformers.activations"
    import_transformers()
    if name in sys.modules:
        return
    sys.modules[name] = SimpleNamespace(ACT2FN={})  # type: ignore[assignment]
    with suppress(ImportError):  # another release may lack the module, or need more than the table
        import_module("transformers.utils.type_validators")
    del sys.modules[name]


@contextmanager
def opening_gpu(args: ServerArgs) -> Iterator[None]:
    """Create the CUDA context on another thread while this block runs. PyTorch then reuses that context.

    PyTorch itself would create it only after the imports, and while holding the GIL. Failures are left for it to
    report.
    """
    kind, _, index = (args.device or "cuda").partition(":")
    index = index or str(args.base_gpu_id)
    if kind != "cuda" or not index.isdecimal():
        yield
        return
    os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")  # as PyTorch does before it starts the driver
    with ThreadPoolExecutor(1, "radixlm-driver") as thread:
        retained = thread.submit(_retain_context, int(index))
        try:
            yield
        finally:
            if retained.exception() is None and (release := retained.result()):
                release()


def _retain_context(index: int) -> Callable[[], int] | None:
    """Retain the GPU's primary context, and return the function that releases it. Raises if there is no driver."""
    driver, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), index)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    )
    return None if failed else partial(driver.cuDevicePrimaryCtxRelease_v2, device)
