"""Mamba-2's convolution and scan. The matrices are stored as panels [state dim, LANES], each for LANES outputs.

Every token does the same arithmetic on the same float32 state, wherever chunks and snapshots cut the sequence.
"""

from __future__ import annotations

import math

from radixlm.kernels.cpu.arguments import LANES
from radixlm.kernels.cpu.jit.gated_delta import copy, recall
from radixlm.kernels.cpu.jit.language import Pointer, Vector, fill, fma, is_given, jit, load, sigmoid, splat, store
from radixlm.kernels.cpu.mamba import CausalConvArgs, SelectiveScanArgs


def causal_conv(a: CausalConvArgs, row: int, scratch: Pointer) -> None:
    """The task of a span's first row does all the work that touches states, so none is overwritten while it is read."""
    step, num_past = a.step, a.num_taps - 1
    span = step.spans + 4 * a.owners[row]
    if row > span[0]:
        if row >= span[0] + num_past:
            convolve_row(a, span, row)
        return
    for early in range(row, min(row + max(num_past, 1), step.stops[2 * span[3] - 2])):
        convolve_row(a, span, early)
    for stop in range(span[2], span[3]):
        end, end_of_state = step.stops[2 * stop], step.pool + (step.stops[2 * stop + 1] + 1) * step.state_floats
        for back in range(-num_past, 0):  # oldest first, since the target may be the source
            for channel in range(0, step.num_channels, LANES):
                target = end_of_state + (back * step.num_channels + channel)
                store(target, load_input(a, span, end + back, channel), step.num_channels - channel)


def selective_scan(a: SelectiveScanArgs, task: int, scratch: Pointer) -> None:
    """One panel of one span."""
    step, num_panels, size = a.step, a.num_heads * a.dim // LANES, a.state_dim * LANES
    span, column = step.spans + 4 * (task // num_panels), task % num_panels * LANES
    panels, source, live = step.pool + column * a.state_dim, span[1], step.stops[2 * span[3] - 1]
    panel = panels + live * step.state_floats
    if source < 0:
        fill(panel, 0, size)
    elif source != live:
        copy(panel, panels + source * step.state_floats, size)
    start = span[0]
    for stop in range(span[2], span[3]):
        end, target = step.stops[2 * stop], step.stops[2 * stop + 1]
        for row in range(start, end):
            scan_row(a, panel, row, column)
        if target != live:
            copy(panels + target * step.state_floats, panel, size)
        start = end


@jit
def convolve_row(a: CausalConvArgs, span: Pointer, row: int) -> None:
    step = a.step
    for channel in range(0, step.num_channels, LANES):
        count = step.num_channels - channel
        y = load(a.bias + channel, count) if is_given(a.bias) else splat(0)
        for tap in range(a.num_taps):
            given = load_input(a, span, row + tap - a.num_taps + 1, channel)
            y = fma(given, load(a.taps + (tap * step.num_channels + channel), count), y)
        gate = load(step.x + (row * step.width + step.num_channels + channel), count) if a.is_gated else sigmoid(y)
        store(step.out + (row * step.num_channels + channel), y * gate, count)


@jit
def load_input(a: CausalConvArgs, span: Pointer, row: int, channel: int) -> Vector:
    """The convolution's input at `row`, which is in the span's first state if it lies before the span."""
    step = a.step
    count = step.num_channels - channel
    if row >= span[0]:
        x = step.x + (row * step.width + channel)
        return load(x, count) * load(x + 2 * step.num_channels, count) if a.is_gated else load(x, count)
    if span[1] < 0:
        return splat(0)
    end_of_state = step.pool + (span[1] + 1) * step.state_floats
    return load(end_of_state + ((row - span[0]) * step.num_channels + channel), count)


@jit
def scan_row(a: SelectiveScanArgs, panel: Pointer, row: int, column: int) -> None:
    step, head, num_outputs = a.step, column // a.dim, a.num_heads * a.dim
    gates, convolved = step.x + (row * step.width + step.num_channels), a.convolved + row * step.num_channels
    b = convolved + (num_outputs + head // (a.num_heads // a.num_groups) * a.state_dim)
    dt = gates[num_outputs + head] + a.step_biases[head]
    softplus = max(dt, 0) + math.log1p(math.exp(-abs(dt)))
    value, decay = load(convolved + column, LANES), splat(math.exp(-math.exp(a.log_rates[head]) * softplus))
    change = value * softplus
    for d in range(a.state_dim):
        store(panel + d * LANES, fma(change, b[d], decay * load(panel + d * LANES, LANES)), LANES)
    y = fma(value, a.skips[head], recall(panel, b + a.num_groups * a.state_dim, a.state_dim))
    gate = load(gates + column, LANES)
    store(step.out + (row * num_outputs + column), y * gate * sigmoid(gate), LANES)
