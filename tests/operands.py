"""Runs an operation on tuned kernels and on the PyTorch reference, with the same operands."""

import torch

from radixlm.kernels import Kernels
from radixlm.kernels.operands import Norm, Rows


class Operands:
    """The same random tensors for every backend. One that can capture a graph also gets a row of padding."""

    def __init__(self, kernels, rounding):
        self.kernels, self.rounding, self.padding = kernels, rounding, int(kernels.can_capture)
        torch.manual_seed(0)

    def floats(self, *shape):
        return torch.randn(shape).to(self.rounding).to(self.kernels.device, self.kernels.dtype)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.kernels.device)

    def norm(self, *shape):
        return Norm(1 + 0.3 * self.floats(*shape).float(), 0.01)

    def rows(self, slots, positions):
        positions = self.ints([*positions, *[0] * self.padding])
        return Rows(self.ints([*slots, *[-1] * self.padding]), positions, positions, positions)


def compare(operation, kernels, tolerance):
    expected = operation(Operands(Kernels(torch.device("cpu"), torch.float32), kernels.dtype))
    for got, wanted in zip(operation(Operands(kernels, kernels.dtype)), expected, strict=True):
        torch.testing.assert_close(got.cpu().float(), wanted, atol=tolerance, rtol=tolerance)
