"""`radixlm check-env --kernels`: compares a device's tuned kernels with their specification in plain PyTorch."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from radixlm.config import ServerArgs
from radixlm.errors import one_line
from radixlm.hardware import choose_device
from radixlm.kernels import Kernels, choose_kernels
from radixlm.tools.kernel_cases import CASES, CaseInputs, CaseSizes, KernelCase

# By device. A GPU's tiles depend on the sizes, so it gets those of an 8B model.
SIZES = {
    "cuda": CaseSizes(4096, (1, 16, 64, 256, 1024), 32, 1408, 151_936),
    "cpu": CaseSizes(1024, (1, 5, 70), 8, 320, 32_000),
}
# Of a row's error, relative to its length. Rounding gives a few units in the dtype's last place; a fault, about 1.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 6e-3, torch.bfloat16: 4e-2}


class KernelVerdict(NamedTuple):
    name: str
    is_right: bool
    detail: str


def load_default_kernels() -> Kernels:
    """Those that `radixlm serve` would use for a bfloat16 checkpoint."""
    args = ServerArgs(model_path="none")
    device, dtype = choose_device(args), torch.float32
    if device.type == "cuda":
        dtype = torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return choose_kernels(device, dtype, args)


def check_kernels(kernels: Kernels, sizes: CaseSizes) -> Iterator[KernelVerdict]:
    def launch_all() -> None:
        for case in CASES.values():
            list(case.compute(CaseInputs(kernels, sizes)))

    with suppress(Exception):  # the case that fails to compile does so again below, and is named there
        kernels.prepare(launch_all)
    for name, case in CASES.items():
        try:
            error = measure_error(case, kernels, sizes)
        except Exception as failure:  # a compiler, a driver and a kernel each fail in their own ways
            yield KernelVerdict(name, False, one_line(failure))
        else:
            tolerance = max(TOLERANCES[kernels.dtype], case.min_tolerance)
            yield KernelVerdict(name, error <= tolerance, f"error {error:.1e} of {tolerance:.0e} allowed")


def measure_error(case: KernelCase, kernels: Kernels, sizes: CaseSizes) -> float:
    """The largest of any row, so that one wrong row cannot hide among many right ones."""
    both = (case.compute(CaseInputs(each, sizes)) for each in (kernels, Kernels(kernels.device, torch.float32)))
    return max(_compare(actual, expected) for actual, expected in zip(*both, strict=True))


def _compare(actual: Tensor, expected: Tensor) -> float:
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    errors = (actual.float() - expected).norm(dim=1) / expected.norm(dim=1)
    return float(errors.nan_to_num(nan=math.inf, posinf=math.inf).max())
