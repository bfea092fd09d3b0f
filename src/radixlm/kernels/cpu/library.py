"""Finds each kernel's machine code: in this process, else on the disk, else by compiling it.

The cache holds plain object files in the user's cache folder, under a digest of this package's source, the processor
and the compiler's versions. Loading one takes LLVM's linker, but not Numba.
"""

from __future__ import annotations

import hashlib
import logging
import os
import tempfile
import threading
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm

from radixlm.errors import StartupError
from radixlm.kernels.cpu.arguments import Element
from radixlm.kernels.cpu.target import TARGET

logger = logging.getLogger(__name__)
CHECKSUM_BYTES = hashlib.sha256().digest_size

_lock = threading.Lock()
_linked: dict[tuple[type, Element], tuple[int, Any]] = {}  # an address, and the library that keeps it valid


def find_kernel(arguments: type, stored: Element = "float32") -> int:
    """The address of the kernel that takes `arguments`, for weights or a cache of `stored` elements."""
    key = arguments, stored
    if key not in _linked:
        with _lock:
            if key not in _linked:
                _linked[key] = _link(*key)
    return _linked[key][0]


def fetch_object(arguments: type, stored: Element, symbol: str) -> bytes:
    path = cache_folder() / f"{symbol}.bin"
    if (code := _read(path)) is None:
        _announce(path.parent)
        try:
            from radixlm.kernels.cpu.jit.compiler import compile_kernel
        except (ImportError, OSError) as error:
            raise StartupError(f"Numba cannot be imported: {error}; reinstall it") from error
        code = compile_kernel(arguments, stored, symbol)
        _write(path, code)
    return code


def cache_folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "radixlm", "cpu", f"{TARGET.name}-{_digest()}")


def _link(arguments: type, stored: Element) -> tuple[int, Any]:
    if not TARGET.runs_here:
        raise RuntimeError(f"this processor cannot run {TARGET.name} code")
    symbol = f"radixlm_{arguments.__name__.lower()}_{stored}"
    builder = llvm.JITLibraryBuilder().add_object_img(fetch_object(arguments, stored, symbol))
    library = builder.add_current_process().export_symbol(symbol).link(_linker(), symbol)
    return library[symbol], library


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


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
