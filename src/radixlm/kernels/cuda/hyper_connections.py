"""Hyper-connections in Triton. A program takes BLOCK columns of one row, in all of its residual streams."""

import triton
import triton.language as tl
from torch import Tensor

from radixlm.kernels.cuda.common import ceil_div, release_next, wait_for_inputs
from radixlm.kernels.cuda.tiling import choose_carveout
from radixlm.kernels.hyper_connections import HyperConnectionOps

BLOCK = 512


@triton.jit
def collapse_streams(
    x, gates, out, STREAMS: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):  # fmt: skip
    release_next(OVERLAP)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, y = column < HIDDEN, tl.zeros((BLOCK,), tl.float32)
    wait_for_inputs(OVERLAP)
    for stream in tl.static_range(STREAMS):
        at = (row * STREAMS + stream) * HIDDEN + column
        part = tl.load(x + at, inside, other=0.0).to(tl.float32)
        if gates is None:
            y += part / STREAMS
        else:
            y += part * tl.sigmoid(tl.load(gates + at, inside, other=0.0).to(tl.float32))
    tl.store(out + row * HIDDEN + column, y, inside)


@triton.jit
def inject_streams(
    x, y, gates, STREAMS: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):  # fmt: skip
    release_next(OVERLAP)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < HIDDEN
    wait_for_inputs(OVERLAP)
    added = tl.load(y + row * HIDDEN + column, inside, other=0.0).to(tl.float32)
    for stream in tl.static_range(STREAMS):
        share = 2 * tl.sigmoid(tl.load(gates + row * STREAMS + stream).to(tl.float32))
        target = x + (row * STREAMS + stream) * HIDDEN + column
        tl.store(target, tl.load(target, inside, other=0.0).to(tl.float32) + share * added, inside)


class CudaHyperConnectionOps(HyperConnectionOps):
    def collapse(self, x: Tensor, gates: Tensor | None, num_streams: int) -> Tensor:
        num_rows, hidden = x.shape[0], x.shape[1] // num_streams
        out = x.new_empty(num_rows, hidden)
        self.kernels.launch(
            collapse_streams, (num_rows, ceil_div(hidden, BLOCK)), x, gates, out,
            STREAMS=num_streams, HIDDEN=hidden, BLOCK=BLOCK, carveout=choose_carveout(num_rows),
        )  # fmt: skip
        return out

    def inject(self, x: Tensor, y: Tensor, gates: Tensor) -> None:
        num_rows, hidden = y.shape
        self.kernels.launch(
            inject_streams, (num_rows, ceil_div(hidden, BLOCK)), x, y, gates,
            STREAMS=gates.shape[1], HIDDEN=hidden, BLOCK=BLOCK, carveout=choose_carveout(num_rows),
        )  # fmt: skip
