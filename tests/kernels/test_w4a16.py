"""Hopper's kernels for 4-bit weights, against float32 arithmetic on the dequantized weights. Gluon needs the GPU."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from machine_code import compile_safely
from quantized_matrices import DEVICE, make_matrix

from radixlm.kernels import Kernels
from radixlm.kernels.moe import ClampedGate, ExpertWeights, MoeOps, RouterWeights, Routing
from radixlm.kernels.operands import Norm

REFERENCE = Kernels(DEVICE, torch.float32)
on_hopper = pytest.mark.skipif(
    DEVICE.type != "cuda" or torch.cuda.get_device_capability()[0] != 9, reason="needs a Hopper GPU"
)


def make_extreme(name, num_outputs, num_inputs):
    """With every scale that the format allows in NVFP4, and large and tiny ones in MXFP4."""
    matrix = make_matrix(name, num_outputs, num_inputs)
    octets = torch.randint(127, matrix.scales.shape, dtype=torch.uint8, device=DEVICE)
    if name == "fp4":
        return replace(matrix, scales=(octets.float() - 100).exp2().bfloat16())
    octets[:, ::3] |= 128
    return replace(matrix, scales=octets.view(torch.float8_e4m3fn)) if name == "nvfp4" else matrix


def assert_close(actual, expected):
    assert ((actual.float() - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1.5e-2


def run_all(kernels, calls):
    kernels.prepare(lambda: [call() for call in calls])  # compiles in parallel
    return [call() for call in calls]


@on_hopper
@pytest.mark.parametrize(
    ("name", "dtype"), [("fp4", torch.bfloat16), ("nvfp4", torch.bfloat16), ("int4", torch.float16)], ids=str
)
def test_every_kernel_reads_each_weight_exactly(make_triton, name, dtype):
    torch.manual_seed(0)
    kernels, weight = make_triton(dtype), make_extreme(name, 80, 384 if name == "int4" else 320)
    matrix, expected = kernels.pack([weight]), weight.dequantize().to(dtype).T
    assert type(matrix).__name__ == "StripMatrix"
    chosen = [torch.arange(count, device=DEVICE) * 7 % len(expected) for count in (1, 8, 190, 2100)]
    inputs = torch.eye(len(expected), dtype=dtype, device=DEVICE)
    results = run_all(kernels, [partial(kernels.linear, inputs[rows], matrix) for rows in chosen])
    for rows, found in zip(chosen, results, strict=True):
        torch.testing.assert_close(found, expected[rows], rtol=2**-7 if name == "nvfp4" else 0, atol=0)


@on_hopper
@pytest.mark.parametrize("variant", ["clamped", "held", "plain MLP"])
def test_experts(make_triton, variant):
    """gpt-oss's kind has biases, and a width that fills neither the last block of outputs nor that of inputs."""
    torch.manual_seed(0)
    kernels, width, held = make_triton(torch.bfloat16), 448, range(2, 6) if variant == "held" else None
    height, is_gated = len(held or range(8)) * width, variant != "plain MLP"
    parts = [make_matrix("fp4", height, width) for _ in range(3 if is_gated else 2)]
    biases = torch.randn(len(parts), height, device=DEVICE).bfloat16()
    routing = Routing(8, 3, True, scales_inputs=not is_gated)

    def bind(kernels):
        up = kernels.pack(parts[1:], biases[1:].flatten(), "silu" if is_gated else None)
        up, clamp = (up, ClampedGate(1.5, 1.702, 1.0)) if is_gated else (replace(up, activation="relu2"), None)
        bank = ExpertWeights(up, kernels.pack(parts[:1], biases[0]), width, width, clamp, held=held)
        scorer = RouterWeights(routing, kernels.pack([torch.eye(32, width)]), None, None)
        return partial(kernels.ops(MoeOps).apply, norm=None, router=scorer, experts=bank, slots=None, add_to=None)

    inputs = [torch.randn(count, width, device=DEVICE).bfloat16() for count in (1, 7, 700)]
    for x in inputs:  # distinct logits, which favour a held expert
        x[:, :8] = torch.rand(len(x), 8, device=DEVICE).argsort(dim=1) / 4
        x[:, 2] = 2
    for x, found in zip(inputs, run_all(kernels, [partial(bind(kernels), x) for x in inputs]), strict=True):
        assert_close(found, bind(REFERENCE)(x.float()))


@on_hopper
def test_split_inputs_add_the_bias_once(make_triton):
    torch.manual_seed(0)
    kernels, args = make_triton(torch.bfloat16), ([make_matrix("int4", 272, 4096)], torch.randn(272, device=DEVICE))
    matrix, norm = kernels.pack(*args), Norm(1 + torch.rand(4096, device=DEVICE), 1e-5)
    inputs = [torch.randn(count, 4096, device=DEVICE).bfloat16() for count in (1, 5, 150)]
    results = run_all(kernels, [partial(kernels.linear, x, matrix, norm) for x in inputs])
    for x, found in zip(inputs, results, strict=True):
        assert_close(found, REFERENCE.linear(x.float(), REFERENCE.pack(*args), norm))


def compile_all():
    """Each kind and kernel, with rows so short that the loop runs once. The tensors have no memory."""
    from radixlm.kernels.cuda import CudaKernels
    from radixlm.kernels.cuda.launcher import Gpu, Launcher

    device = torch.device("meta")
    launcher = Launcher(Gpu(90, 132, 227 << 10, True), device)
    kernels = CudaKernels(device, torch.bfloat16, launcher)

    def exercise():
        for name, shape, row_counts in ("int4", (28672, 4096), (1, 256)), ("nvfp4", (80, 320), (1, 8, 2100)):
            matrix = kernels.pack([make_matrix(name, *shape, device)], gate="silu")
            for num_rows in row_counts:
                kernels.linear(kernels.empty(num_rows, shape[1]), matrix, Norm(torch.empty(shape[1], device=device), 0))
        up, down = (
            kernels.pack([make_matrix("fp4", 8 * n, 448, device)], gate=g) for n, g in ((896, "silu"), (448, None))
        )
        scorer = RouterWeights(Routing(8, 2, True), kernels.pack([kernels.empty(32, 448)]), None, None)
        bank = ExpertWeights(up, down, 448, 448, ClampedGate(7.0))
        kernels.ops(MoeOps).apply(kernels.empty(32, 448), None, scorer, bank, None, None)

    wanted = {key: kernel for key, kernel in launcher.collect(exercise).items() if "strip" in key.name}
    assert {key.name for key in wanted} == {"strip_matvec", "strip_matmul", "expand_strips"}
    for key, kernel in wanted.items():
        compile_safely(launcher, key, kernel)


@pytest.mark.slow
def test_compiles(run_as_script):
    run_as_script()


if __name__ == "__main__":
    compile_all()
