"""Where the CPU kernels' code comes from: the cache, the compiler, other instruction sets, or nowhere."""

import logging
import os
import subprocess
import sys

import pytest
import torch

from radixlm import StartupError
from radixlm.config import ServerArgs
from radixlm.kernels import choose_kernels
from radixlm.kernels.cpu import CpuKernels, arguments, kernel_cache
from radixlm.kernels.cpu.arguments import KernelVariant
from radixlm.kernels.cpu.target import OVERRIDE, TARGET
from radixlm.kernels.operands import Heads, KVView, Layout, Norm, Rows

SELECT = KernelVariant(arguments.SelectArgs)
ELF_MACHINES = {"avx512": 62, "avx2": 62, "neon": 183}


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache, and a list of what is compiled, by a compiler that only pretends."""
    compiled = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(kernel_cache, "build", lambda variants, _: compiled.extend(variants) or {SELECT: b"code"})
    return compiled


def test_a_kernel_is_compiled_again_only_if_its_file_is_damaged(builds):
    assert kernel_cache.fetch_objects([SELECT]) == kernel_cache.fetch_objects([SELECT]) == {SELECT: b"code"}
    assert builds == [SELECT]
    (path,) = kernel_cache.cache_folder().iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert kernel_cache.fetch_objects([SELECT]) == {SELECT: b"code"}
    assert builds == [SELECT, SELECT]


def test_an_unwritable_cache_costs_only_a_warning(builds, tmp_path, caplog):
    (tmp_path / "radixlm").write_text("a file in the folder's place")
    with caplog.at_level(logging.WARNING, "radixlm"):
        assert kernel_cache.fetch_objects([SELECT]) == {SELECT: b"code"}
    assert "set XDG_CACHE_HOME" in caplog.text


def test_a_broken_numba_stops_the_start_with_the_cause(tmp_path, monkeypatch):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs an older NumPy')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(kernel_cache, "_linked", {})
    with pytest.raises(StartupError, match=r"Numba needs an older NumPy.*--attention-backend torch_native"):
        choose_kernels(torch.device("cpu"), torch.float32, ServerArgs(model_path="m"))


def run_child(*words, **variables):
    subprocess.run([sys.executable, __file__, *map(str, words)], env=os.environ | variables, check=True)


def cross_compile():
    """Every kernel, and every element in one of them."""
    from radixlm.kernels.cpu.jit.compiler import KERNELS

    variants = [KernelVariant(kernel) for kernel in KERNELS if kernel is not arguments.MatmulArgs]
    variants += [KernelVariant(arguments.MatmulArgs, element) for element in ("bfloat16", "float16", "int8", "int4")]
    for code in kernel_cache.fetch_objects([*variants, KernelVariant(arguments.StageArgs, "int4")]).values():
        assert (code[:4], code[18]) == (b"\x7fELF", ELF_MACHINES[TARGET.name])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or TARGET.name == "neon", reason="needs Linux on x86-64")
@pytest.mark.parametrize("name", ["avx2" if TARGET.name == "avx512" else "avx512", "neon"])
def test_kernels_compile_for_other_instruction_sets(name, tmp_path):
    run_child("cross", **{OVERRIDE: name, "XDG_CACHE_HOME": str(tmp_path)})


def compile_int4():
    (code,) = kernel_cache.fetch_objects([KernelVariant(arguments.MatmulArgs, "int4")]).values()
    assert TARGET.has_vnni and code[:4] == b"\x7fELF"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or TARGET.name == "neon", reason="needs Linux on x86-64")
def test_products_of_bytes_compile_for_vnni(tmp_path):
    run_child("int4", **{OVERRIDE: "vnni", "XDG_CACHE_HOME": str(tmp_path)})


def compute():
    """The bytes of some matrix products at every height of tile, and of some attention."""
    torch.manual_seed(0)
    weight, x, norm = torch.randn(70, 75).bfloat16(), torch.randn(80, 75), Norm(torch.randn(75), 1e-5)
    results = []
    for quantization in (None, "int4"):
        kernels = CpuKernels(torch.float32, quantization)
        matrix = kernels.pack([weight], gate="silu")
        results += [kernels.linear(x[:count], matrix, norm) for count in (*range(1, 14), 80)]

    heads, positions = Heads(5, 1, 40, 0.2), torch.arange(100, dtype=torch.int32)
    zero, length = (torch.tensor([n], dtype=torch.int32).numpy() for n in (0, 100))
    work = kernels.schedule(Layout(zero, zero, length, zero, [], None), heads)
    pool = kernels.allocate_pool(1, 100, 1, heads)[0].normal_()
    view = KVView(pool, positions[None], {name: torch.from_numpy(array) for name, array in work.items()})
    results.append(kernels.attend(torch.randn(100, 7 * 40), heads, Rows(positions * 0, *[positions] * 3), view))
    return b"".join(result.numpy().tobytes() for result in results)


def imitate(name, num_accumulators, out):
    """`compute`, with another target's tiles compiled for this processor."""
    tiled = [
        *(KernelVariant(arguments.MatmulArgs, element) for element in ("bfloat16", "int4")),
        KernelVariant(arguments.AttendArgs),
    ]
    folder = kernel_cache.cache_folder()  # the other kernels have no tiles, and come from there
    vars(TARGET).update(name=name, num_accumulators=int(num_accumulators))
    from radixlm.kernels.cpu.jit.compiler import compile_kernel

    kernel_cache.cache_folder = lambda: folder
    kernel_cache._linked.update(
        {variant: kernel_cache._link(variant.symbol, compile_kernel(variant)) for variant in tiled}
    )
    with open(out, "wb") as file:
        file.write(compute())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "num_accumulators"), [(TARGET.name, 24), ("neon", 5)])
def test_other_targets_tiles_give_the_same_bits(name, num_accumulators, tmp_path):
    expected = compute()
    run_child("imitate", name, num_accumulators, tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == expected


if __name__ == "__main__":
    {"cross": cross_compile, "int4": compile_int4, "imitate": imitate}[sys.argv[1]](*sys.argv[2:])
