"""Runs the Triton kernels on the GPU if there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


@pytest.fixture(scope="session")
def make_triton():
    pytest.importorskip("triton")
    from radixlm.kernels.cuda import CudaKernels
    from radixlm.kernels.cuda.launcher import Aligned, Gpu, Launcher

    class Interpreter(Launcher):
        def __call__(self, kernel, grid, *args, overlap=True, carveout=100, **constants):
            assert all(arg.data_ptr() % 16 == 0 for arg in args if isinstance(arg, torch.Tensor))
            assert all(arg % 16 == 0 for arg in args if isinstance(arg, Aligned))
            kernel[grid](*(int(arg) if isinstance(arg, Aligned) else arg for arg in args), **constants, OVERLAP=False)

    def make(dtype, backend=CudaKernels):
        if HAS_GPU:
            return backend(torch.device("cuda", 0), dtype)
        if dtype == torch.bfloat16:
            pytest.skip("the interpreter's bfloat16 is wrong")
        cpu = torch.device("cpu")
        return backend(cpu, dtype, Interpreter(Gpu(90, 8, 227 << 10), cpu))

    return make
