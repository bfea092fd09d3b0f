"""Hyper-connections in plain PyTorch: a model has several residual streams, side by side as [row, stream * hidden]."""

from torch import Tensor

from radixlm.kernels.reference import Ops


class HyperConnectionOps(Ops):
    def collapse(self, x: Tensor, gates: Tensor | None, num_streams: int) -> Tensor:
        """The sum of x * sigmoid(gates) over the streams, or without gates their mean: [row, hidden]."""
        gated: Tensor = x.float() * (1 / num_streams if gates is None else gates.float().sigmoid())
        return gated.view(len(x), num_streams, x.shape[1] // num_streams).sum(dim=1).to(x.dtype)

    def inject(self, x: Tensor, y: Tensor, gates: Tensor) -> None:
        """Add y * 2 * sigmoid(gate) to each stream of `x`. `gates` is [row, stream]."""
        x.copy_(x + (2 * gates.float().sigmoid()[:, :, None] * y[:, None]).flatten(1))
