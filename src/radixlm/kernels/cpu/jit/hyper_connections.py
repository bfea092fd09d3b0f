"""Reads and writes a model's residual streams, a row at a time."""

from __future__ import annotations

from radixlm.kernels.cpu.arguments import LANES
from radixlm.kernels.cpu.hyper_connections import CollapseStreamsArgs, InjectStreamsArgs
from radixlm.kernels.cpu.jit.language import Pointer, fma, is_given, load, sigmoid, splat, store


def collapse_streams(a: CollapseStreamsArgs, row: int, scratch: Pointer) -> None:
    for i in range(0, a.hidden, LANES):
        y, count = splat(0), a.hidden - i
        for stream in range(a.num_streams):
            at = (row * a.num_streams + stream) * a.hidden + i
            share = sigmoid(load(a.gates + at, count)) if is_given(a.gates) else splat(1 / a.num_streams)
            y = fma(load(a.x + at, count), share, y)
        store(a.out + (row * a.hidden + i), y, count)


def inject_streams(a: InjectStreamsArgs, row: int, scratch: Pointer) -> None:
    y = a.y + row * a.hidden
    for stream in range(row * a.num_streams, (row + 1) * a.num_streams):
        x, share = a.x + stream * a.hidden, 2 * sigmoid(splat(a.gates[stream]))
        for i in range(0, a.hidden, LANES):
            count = a.hidden - i
            store(x + i, fma(load(y + i, count), share, load(x + i, count)), count)
