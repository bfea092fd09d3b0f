"""Every kernel compiles for every supported GPU and fits its shared memory. No GPU is needed."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from machine_code import compile_safely, find_races

from radixlm.errors import StartupError

SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227}


def exercise(kernels):
    """Ask for each kernel at a large model's sizes. The tensors have no memory."""
    from radixlm.kernels.operands import Frequencies, Heads, KVView, Layout, Norm, Temperature
    from radixlm.model_runner.slot_tables import create_tables
    from radixlm.plan import SharedPrefix

    def empty(*shape, dtype=kernels.dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    tables = create_tables(4, 8192, 1, 16, kernels.device)
    lengths = np.array([1, 1, 200], np.int32)
    slots = np.arange(3, dtype=np.int32)
    layout = Layout(slots, slots + 8000, lengths, slots, [SharedPrefix(7936, [0, 1])], None)
    rows = kernels.locate(tables, *[empty(202, dtype=torch.int32)] * 3)
    rotations = kernels.rotations(rows, Frequencies(empty(1, 64, dtype=torch.float32)))
    unusual = Heads(8, 1, 64, 0.1, window=128, interleaved=True, clip=8.0, alibi=True, two_way=True)
    usual = [Heads(14, 2, 64, 0.1), Heads(32, 8, 128, 0.1), Heads(16, 8, 256, 0.1, logit_cap=50.0)]
    usual += [Heads(40, 8, 128, 0.1, 8192, chunked=True, temperature=Temperature(0.1, 8192, 1))]
    usual += [Heads(16, 2, 512, 1.0, value_eps=1e-6)] * (kernels.dtype.itemsize == 2)
    for heads in (*usual, unusual):
        work = {name: empty(*a.shape, dtype=torch.int32) for name, a in kernels.schedule(layout, heads).items()}
        view = KVView(kernels.allocate_pool(1, 4, 16, heads)[0], tables.pages[0], work)
        qkv, norm = (
            empty(202, (heads.num_query + 2 * heads.num_kv) * heads.dim),
            Norm(empty(1, dtype=torch.float32), 0.1),
        )
        for width in (0, 32, heads.dim) if heads.dim == 64 else [heads.dim]:
            kernels.rotate_and_store(qkv, heads, (norm, norm), rotations.new_empty(202, width), rows, view)
        kernels.attend(qkv, heads, rows, view, norm.weight if heads is unusual else None)
    kernels.rotate_and_store(qkv, heads, (Norm(norm.weight.expand(8, 64), 0.1),) * 2, None, rows, view)
    kernels.rotate_and_store(empty(202, 8 * 64), heads, (norm, norm), rotations, rows, view)  # only queries
    kernels.multiply(kernels.normalize(qkv, norm, qkv, norm.weight), qkv, 0)
    plain = replace(kernels.pack([empty(3072, 768)], empty(3072)), activation="gelu")
    layer_norm = Norm(empty(768, dtype=torch.float32), 0.1, empty(768, dtype=torch.float32), centered=True)
    for num_rows in (1, 16):
        x = kernels.embed(empty(num_rows, dtype=torch.int32), plain, 1.0, add_to=empty(num_rows, 768))
        kernels.linear(x, plain, layer_norm)
    for width in (1024, 4096):
        up, down = kernels.pack([empty(3 * width, width)] * 2, gate="silu"), kernels.pack([empty(width, 3 * width)])
        for num_rows in (1, 16, 32, 64, 128, 256, 512, 8192):
            x = kernels.embed(empty(num_rows, dtype=torch.int32), up, 1.0)
            kernels.linear(kernels.linear(x, up, Norm(empty(width, dtype=torch.float32), 0.1)), down, add_to=x)
    kernels.mask(empty(3, 151_936, dtype=torch.float32), empty(3, dtype=torch.int32), empty(3, 1, dtype=torch.int32))
    kernels.sample(empty(3, 151_936, dtype=torch.float32), empty(3, dtype=torch.int32), tables)


def compile_all(capability, dtype):
    from radixlm.kernels.cuda import CudaKernels
    from radixlm.kernels.cuda.launcher import Gpu, Launcher, check_launchable

    device = torch.device("meta")
    launcher = Launcher(
        Gpu(capability, 100, SHARED_KIB[capability] << 10, has_hopper_attention=capability == 90), device
    )
    wanted = launcher.collect(lambda: exercise(CudaKernels(device, dtype, launcher)))
    names = {key.name for key in wanted}
    assert {"extend", "shared", "decode", "choose"} <= names
    assert ({"pipelined_extend", "pipelined_decode"} <= names) == (capability == 90)
    for key, kernel in wanted.items():
        compiled = compile_safely(launcher, key, kernel)
    for types in ((int, *key.types), (*key.types, int), ()):  # parameters other than the kernel's
        with pytest.raises(StartupError, match="parameters or scratch memory"):
            check_launchable(key._replace(types=types), compiled)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype"), [(75, "float16"), (80, "bfloat16"), (89, "float16"), (89, "float32"), (90, "bfloat16")]
)
def test_compiles(capability, dtype, run_as_script):
    run_as_script(capability, dtype)


def test_each_triton_release_gets_the_hopper_kernel_or_stops_the_start(monkeypatch):
    triton = pytest.importorskip("triton")
    from radixlm.kernels.cuda.launcher import Gpu

    card = SimpleNamespace(major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=227 << 10)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    for release in (triton.__version__, "3.6.0", "3.7.1", "3.8.0+git1a2b3c", "3.9.0"):
        monkeypatch.setattr(triton, "__version__", release)
        assert Gpu.of(torch.device("cuda", 0)).has_hopper_attention
    for release in ("3.5.1", "3.10.0"):
        monkeypatch.setattr(triton, "__version__", release)
        with pytest.raises(StartupError, match=f"this is {release}; pip install"):
            Gpu.of(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("pending", "written", "is_race"), [(1, "R41", True), (0, "R41", False), (1, "R44", False), (1, "R39", False)]
)
def test_an_operand_overwritten_in_a_loops_next_turn_is_found(pending, written, is_race):
    listing = f""".L_x_0:
        /*0000*/      HADD2.BF16_V2 {written}, R19, -R16 ;
        /*0010*/      HGMMA.64x32x16.F32.BF16 R24, R40, gdesc[UR8], R24, gsb0 ;
        /*0020*/      WARPGROUP.DEPBAR.LE gsb0, 0x{pending} ;
        /*0030*/ @!P0 BRA `(.L_x_0) ;
        /*0040*/      EXIT ;"""
    assert find_races(listing) == [f"HADD2.BF16_V2 {written}, R19, -R16"] * is_race


if __name__ == "__main__":
    compile_all(int(sys.argv[1]), getattr(torch, sys.argv[2]))
