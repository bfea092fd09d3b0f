"""Runs the Triton kernels on the GPU if there is one, and otherwise in Triton's interpreter."""

import contextlib
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from radixlm.model_runner.model_runner import ModelRunner

HAS_GPU = torch.cuda.is_available()


def type_comparisons():
    """The interpreter gives a comparison its operands' type. Spread over a block, that is a mask which 3.9 refuses."""
    from triton.language import int1
    from triton.runtime.interpreter import InterpreterBuilder

    original = InterpreterBuilder.binary_op

    def binary_op(*args):
        result = original(*args)
        if result.data.dtype == bool:
            result.dtype = int1
        return result

    InterpreterBuilder.binary_op = binary_op


def skip_repeated_work():
    """The interpreter patches the language anew for each call within a kernel, and computes checks that it discards."""
    from triton import language
    from triton.runtime import interpreter

    builder, patch = interpreter.interpreter_builder, interpreter._patch_lang
    assert not builder.options.debug  # or the checks for overflow would count
    builder.options = replace(builder.options, sanitize_overflow=False)

    def patch_once(function):
        modules = (each for each in function.__globals__.values() if each is language or each is language.core)
        return patch(function) if any(language.core.is_builtin(each.load) for each in modules) else None

    interpreter._patch_lang = patch_once


@pytest.fixture(scope="session")
def make_triton():
    pytest.importorskip("triton")
    type_comparisons()
    skip_repeated_work()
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


@pytest.fixture
def triton(make_triton):
    """`make_triton` for FP8. The interpreter rounds to it wrongly, so it gets the conversions of older GPUs."""

    def make(*args):
        kernels = make_triton(*args)
        if not HAS_GPU:
            kernels.gpu = replace(kernels.gpu, capability=80)
            kernels.quantized.converts_fp8 = False
        return kernels

    return make


@pytest.fixture
def run_as_script(request):
    """Runs the test's own file in a process where Triton compiles kernels instead of interpreting them."""
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)  # for the tests' own helpers
    return lambda *words: subprocess.run([sys.executable, request.path, *map(str, words)], env=env, check=True)


@pytest.fixture
def graphs_anywhere(monkeypatch):
    """Without a GPU, a graph replays by running its kernels again, on the tensors that it was captured with."""
    if HAS_GPU:
        return
    compute, calls = ModelRunner.compute, []

    def record(*args):
        calls[:] = [args, compute(*args)]
        return calls[1]

    class Graph:
        def capture_begin(self, **options):
            pass

        def capture_end(self):
            self.args, self.hidden = calls

        def replay(self):
            self.hidden.copy_(compute(*self.args))

    monkeypatch.setattr(ModelRunner, "compute", record)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "Stream", contextlib.nullcontext)  # a class: later imports use it in annotations
    for name in ("graph_pool_handle", "synchronize", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: contextlib.nullcontext())
