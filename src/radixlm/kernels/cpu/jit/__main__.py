"""The child process of `build.py`. It takes names like `MatmulArgs:int8` and prints object files in MessagePack."""

from __future__ import annotations

import os
import sys

import msgspec

from radixlm.kernels.cpu.arguments import KernelVariant


def main(names: list[str]) -> None:
    with open(os.dup(sys.stdout.fileno()), "wb") as out:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Numba's debugging switches make it print
        from radixlm.kernels.cpu.jit.compiler import KERNELS, compile_kernel

        tuples = {arguments.__name__: arguments for arguments in KERNELS}
        pairs = (name.split(":") for name in names)
        variants = [KernelVariant(tuples[kernel], stored) for kernel, stored in pairs]
        out.write(msgspec.msgpack.encode([compile_kernel(variant) for variant in variants]))


if __name__ == "__main__":
    main(sys.argv[1:])
