"""The cases of `radixlm check-env --kernels` launch every GPU kernel, and those compile for cards that we never ran on.

The slow test has time for a sample. For every kernel at every size, which takes minutes for each card:

    PYTHONPATH=tests python tests/kernels/test_compile_cases.py all 80 86 89 100 120
"""

import ast
import sys
from pathlib import Path

import pytest
import torch
from machine_code import compile_safely

from radixlm.tools.kernel_cases import CASES, CaseInputs
from radixlm.tools.kernel_check import SIZES

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512  # of sm_100
# The tiles of these fill the shared memory, and each generation of tensor cores gets other code for them.
SAMPLE = {"attention.extend", "attention.decode", "moe_matmul.grouped_matmul", "quant_matmul.quant_matmul"}
NOT_COVERED = {"common", "dequantize", "attention_batch_invariant"}  # helpers, and deterministic mode's kernels


class MetaInputs(CaseInputs):
    def draw(self, *shape):
        return torch.empty(shape, device="meta")


def collect(capability):
    """A launcher, and (name, specialisation, kernel) for all that the cases launch. The tensors have no memory."""
    from radixlm.kernels.cuda import CudaKernels
    from radixlm.kernels.cuda.launcher import Gpu, Launcher

    device = torch.device("meta")
    launcher = Launcher(Gpu(capability, 132, SHARED_KIB[capability] << 10, capability == 90), device)
    given = MetaInputs(CudaKernels(device, torch.bfloat16, launcher), SIZES["cuda"])
    wanted = launcher.collect(lambda: [list(case.compute(given)) for case in CASES.values()])
    return launcher, [(f"{k.fn.__module__.rpartition('.')[2]}.{key.name}", key, k) for key, k in wanted.items()]


def check_every_kernel_is_launched():
    """A kernel is a public function with the constant OVERLAP. A new one needs a case in `tools/kernel_cases.py`."""
    from radixlm.kernels import cuda

    paths = (path for path in Path(cuda.__file__).parent.glob("*.py") if path.stem not in NOT_COVERED)
    defined = {
        f"{path.stem}.{node.name}"
        for path in paths
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and node.name[0] != "_" and "OVERLAP" in (a.arg for a in node.args.args)
    }
    launched = {name for name, *_ in collect(90)[1]}
    assert launched == defined, launched ^ defined


def compile_for(capability, names=None):
    """Every specialisation, or else the last one of each kernel in `names`."""
    launcher, wanted = collect(capability)
    latest = {entry[0]: entry for entry in wanted}
    for _, key, kernel in [latest[name] for name in names] if names else wanted:
        compiled = compile_safely(launcher, key, kernel)
        assert (getattr(compiled.metadata, "tmem_size", None) or 0) <= TENSOR_MEMORY_COLUMNS, key


@pytest.mark.slow
def test_every_kernel_is_launched_and_a_sample_compiles(run_as_script):
    run_as_script("sample", 86, 100, 120)


if __name__ == "__main__":
    check_every_kernel_is_launched()
    for number in sys.argv[2:]:
        compile_for(int(number), None if sys.argv[1] == "all" else SAMPLE)
