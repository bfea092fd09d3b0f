"""Finds each kernel's machine code: in this process, else on disk, else by compiling it.

The cache holds object files in the user's cache folder, keyed by a digest of this package's source, the processor and
the compiler's versions. Loading one needs LLVM's linker, but not Numba.
"""

import hashlib
import logging
import os
import tempfile
import threading
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm

from radixlm.hub import find_cache_folder
from radixlm.kernels.cpu.arguments import KernelVariant
from radixlm.kernels.cpu.build import build
from radixlm.kernels.cpu.cores import count_cores
from radixlm.kernels.cpu.target import TARGET

logger = logging.getLogger(__name__)
CHECKSUM_BYTES = hashlib.sha256().digest_size

_lock = threading.Lock()
_linked: dict[KernelVariant, tuple[int, Any]] = {}  # an address, and the library that keeps it valid


def find_kernel(variant: KernelVariant) -> int:
    """The address of a kernel's code."""
    if variant not in _linked:
        load_kernels([variant])
    return _linked[variant][0]


def load_kernels(variants: Iterable[KernelVariant]) -> None:
    """Load kernels for `find_kernel`, compiling the missing ones in parallel."""
    if not TARGET.runs_here:
        raise RuntimeError(f"this processor cannot run {TARGET.name} code")
    with _lock:
        for variant, code in fetch_objects([v for v in variants if v not in _linked]).items():
            _linked[variant] = _link(variant.symbol, code)


def fetch_objects(variants: Iterable[KernelVariant]) -> dict[KernelVariant, bytes]:
    paths = {variant: cache_folder() / f"{variant.symbol}.bin" for variant in variants}
    objects = {variant: code for variant, path in paths.items() if (code := _read(path))}
    if missing := [variant for variant in paths if variant not in objects]:
        _announce(cache_folder())
        for variant, code in build(missing, count_cores()).items():
            objects[variant] = code
            _write(paths[variant], code)
    return objects


def cache_folder() -> Path:
    return find_cache_folder() / "cpu" / f"{TARGET.name}-{_digest()}"


def _link(symbol: str, code: bytes) -> tuple[int, Any]:
    builder = llvm.JITLibraryBuilder().add_object_img(code)
    library = builder.add_current_process().export_symbol(symbol).link(_linker(), symbol)
    return library[symbol], library


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps an object's sections together. The older linker aborts the process if they land 2 GiB apart.
    return llvm.create_lljit_compiler(use_jit_link=True)


@cache
def _digest() -> str:
    digest = hashlib.sha256(repr((TARGET, version("numba"), version("llvmlite"))).encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _read(path: Path) -> bytes | None:
    """The code in a cache file, unless that is missing or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, code = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _write(path: Path, code: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)  # another process sees all of it or none
    except OSError as error:
        _warn_unwritable(path.parent, error.strerror)


@cache
def _announce(folder: Path) -> None:
    logger.info("Compiling the CPU kernels for %s into %s; later starts skip this", TARGET.name, folder)


@cache
def _warn_unwritable(folder: Path, cause: str) -> None:
    logger.warning(
        "Every start will compile the CPU kernels: %s is not writable (%s); set XDG_CACHE_HOME", folder, cause
    )
