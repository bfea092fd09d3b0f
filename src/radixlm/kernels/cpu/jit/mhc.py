"""Reads and writes the residual streams of manifold-constrained hyper-connections."""

from __future__ import annotations

import math

from radixlm.kernels.cpu.arguments import LANES
from radixlm.kernels.cpu.jit.language import Pointer, fma, inverse_rms, jit, load, splat, store, total
from radixlm.kernels.cpu.mhc import ProjectStreamsArgs, ReadStreamsArgs, WriteStreamsArgs


def project_streams(a: ProjectStreamsArgs, task: int, scratch: Pointer) -> None:
    """One output of one row."""
    x, weights, sums = a.x + task // a.num_outputs * a.width, a.matrix + task % a.num_outputs * a.width, splat(0)
    for i in range(0, a.width, LANES):
        sums = fma(load(x + i, a.width - i), load(weights + i, a.width - i), sums)
    a.products[task] = total(sums)


def read_streams(a: ReadStreamsArgs, row: int, logits: Pointer) -> None:
    count, x = a.num_streams, a.x + row * a.num_streams * a.hidden
    factor = inverse_rms(x, count * a.hidden, a.norm_eps)
    for i in range(a.num_outputs):
        logits[i] = a.products[row * a.num_outputs + i] * factor * a.scales[i] + a.biases[i]
    for stream in range(count):
        logits[stream] = 1 / (1 + math.exp(-logits[stream])) + a.eps
    for i in range(0, a.hidden, LANES):
        y = splat(0)
        for stream in range(count):
            y = fma(load(x + (stream * a.hidden + i), a.hidden - i), logits[stream], y)
        store(a.out + (row * a.hidden + i), y, a.hidden - i)
    if a.num_outputs > count:
        mixes = a.mixes + row * (a.num_outputs - count)
        for stream in range(count):
            mixes[stream] = 2 / (1 + math.exp(-logits[count + stream]))
        _sinkhorn(a, mixes + count, logits + 2 * count)


def write_streams(a: WriteStreamsArgs, row: int, old: Pointer) -> None:
    count = a.num_streams
    x, mixes = a.x + row * count * a.hidden, a.mixes + row * count * (count + 1)
    for i in range(0, a.hidden, LANES):
        for stream in range(count):
            store(old + stream * LANES, load(x + (stream * a.hidden + i), a.hidden - i), LANES)
        for target in range(count):
            y = load(a.y + (row * a.hidden + i), a.hidden - i) * mixes[target]
            for stream in range(count):
                y = fma(load(old + stream * LANES, LANES), mixes[(stream + 1) * count + target], y)
            store(x + (target * a.hidden + i), y, a.hidden - i)


@jit
def _sinkhorn(a: ReadStreamsArgs, mixing: Pointer, logits: Pointer) -> None:
    count = a.num_streams
    for line in range(count):
        highest = logits[line * count]
        for i in range(line * count, (line + 1) * count):
            highest = max(highest, logits[i])
        for i in range(line * count, (line + 1) * count):
            mixing[i] = math.exp(logits[i] - highest)
    _divide_by_sums(mixing, count, count, 1, 0.0)
    for i in range(count * count):
        mixing[i] = mixing[i] + a.eps
    _divide_by_sums(mixing, count, 1, count, a.eps)
    for _ in range(a.num_iterations - 1):
        _divide_by_sums(mixing, count, count, 1, a.eps)
        _divide_by_sums(mixing, count, 1, count, a.eps)


@jit
def _divide_by_sums(matrix: Pointer, count: int, line_step: int, step: int, eps: float) -> None:
    """Of its rows or of its columns, as the steps say."""
    for line in range(count):
        x, mass = matrix + line * line_step, eps
        for i in range(count):
            mass += x[i * step]
        for i in range(count):
            x[i * step] = x[i * step] / mass
