"""The gated delta rule. A head's matrix is stored as [panel, key dim, LANES], so a panel stays in the first cache.

Every token does the same arithmetic on the same float32 state, wherever chunks and snapshots cut the sequence.
"""

from __future__ import annotations

import math

from numba import float32

from radixlm.kernels.cpu.arguments import LANES
from radixlm.kernels.cpu.gated_delta import ConvolveArgs, DeltaLayer, GateOutputsArgs, RecurArgs
from radixlm.kernels.cpu.jit.language import Pointer, Vector, fill, fma, inverse_rms, jit, load, sigmoid, splat, store
from radixlm.kernels.gated_delta import L2_EPS


def convolve(a: ConvolveArgs, row: int, scratch: Pointer) -> None:
    """It also normalises queries and keys."""
    layer = a.layer
    span, out = layer.spans + 4 * a.owners[row], layer.mixed + row * layer.num_channels
    for channel in range(0, layer.num_channels, LANES):
        y = splat(0)
        for tap in range(layer.num_taps):
            given = load_input(layer, span, row + tap - layer.num_taps + 1, channel)
            y = fma(given, load(a.taps + (tap * layer.num_channels + channel), LANES), y)
        store(out + channel, y * sigmoid(y), LANES)
    for head in range(2 * layer.num_keys):
        x = out + head * layer.key_dim
        factor = inverse_rms(x, layer.key_dim, L2_EPS / layer.key_dim) / math.sqrt(layer.key_dim)
        for i in range(0, layer.key_dim, LANES):
            store(x + i, load(x + i, LANES) * factor, LANES)


def recur(a: RecurArgs, task: int, scratch: Pointer) -> None:
    """One value head of one span, and a share of the convolution's last inputs."""
    layer = a.layer
    span, head = layer.spans + 4 * (task // layer.num_values), task % layer.num_values
    size, source = layer.key_dim * layer.value_dim, span[1]
    live = a.stops[2 * span[3] - 1]
    matrix = layer.pool + (live * layer.state_floats + head * size)
    if source < 0:
        fill(matrix, 0, size)
    elif source != live:
        copy(matrix, layer.pool + (source * layer.state_floats + head * size), size)

    share = -(-layer.num_channels // (layer.num_values * LANES)) * LANES
    start, first_channel, end_channel = span[0], head * share, min((head + 1) * share, layer.num_channels)
    for stop in range(span[2], span[3]):
        end, target = a.stops[2 * stop], a.stops[2 * stop + 1]
        for row in range(start, end):
            advance(a, matrix, row, head)
        start, state = end, layer.pool + target * layer.state_floats
        if target != live:
            copy(state + head * size, matrix, size)
        for tap in range(layer.num_taps - 1):  # oldest first, since the target may be the source
            past = state + (layer.num_values * size + tap * layer.num_channels)
            for channel in range(first_channel, end_channel, LANES):
                store(past + channel, load_input(layer, span, end + tap - layer.num_taps + 1, channel), LANES)


def gate_outputs(a: GateOutputsArgs, row: int, scratch: Pointer) -> None:
    x, gates = a.x + row * a.width, a.gates + row * a.width
    for i in range(0, a.width, LANES):
        count = a.width - i
        store(x + i, load(x + i, count) * sigmoid(load(gates + i, count)), count)


@jit
def advance(a: RecurArgs, matrix: Pointer, row: int, head: int) -> None:
    """One token of one head, to its normalised and gated output."""
    layer = a.layer
    dim, num_outputs = layer.key_dim, layer.num_values * layer.value_dim
    gates, mixed = layer.x + (row * layer.width + layer.num_channels), layer.mixed + row * layer.num_channels
    step = gates[num_outputs + layer.num_values + head] + a.step_biases[head]
    decay = splat(math.exp(-a.rates[head] * (max(step, 0) + math.log1p(math.exp(-abs(step))))))
    strength = sigmoid(splat(gates[num_outputs + head]))
    query = mixed + head // (layer.num_values // layer.num_keys) * dim
    key, column = query + layer.num_keys * dim, head * layer.value_dim
    value, out = mixed + (2 * layer.num_keys * dim + column), a.out + (row * num_outputs + column)

    for i in range(0, layer.value_dim, LANES):
        panel = matrix + i * dim
        change = strength * (load(value + i, LANES) - decay * recall(panel, key, dim))
        for d in range(dim):
            store(panel + d * LANES, fma(change, key[d], decay * load(panel + d * LANES, LANES)), LANES)
        store(out + i, recall(panel, query, dim) * float32(1 / math.sqrt(dim)), LANES)
    factor = inverse_rms(out, layer.value_dim, a.eps)
    for i in range(0, layer.value_dim, LANES):
        gate, y = load(gates + (column + i), LANES), load(out + i, LANES) * factor * load(a.norm + i, LANES)
        store(out + i, (y * gate if a.is_silu else y) * sigmoid(gate), LANES)


@jit
def recall(panel: Pointer, key: Pointer, dim: int) -> Vector:
    """The key times the panel, in four sums so that none waits for another."""
    a, b, c, d = splat(0), splat(0), splat(0), splat(0)
    for i in range(0, dim, 4):
        at = panel + i * LANES
        a, b = fma(load(at, LANES), key[i], a), fma(load(at + LANES, LANES), key[i + 1], b)
        c, d = fma(load(at + 2 * LANES, LANES), key[i + 2], c), fma(load(at + 3 * LANES, LANES), key[i + 3], d)
    return (a + b) + (c + d)


@jit
def load_input(layer: DeltaLayer, span: Pointer, row: int, channel: int) -> Vector:
    """The convolution's input at `row`, which is in the span's first state if it lies before the span."""
    if row >= span[0]:
        return load(layer.x + (row * layer.width + channel), LANES)
    if span[1] < 0:
        return splat(0)
    end_of_state = layer.pool + (span[1] + 1) * layer.state_floats
    return load(end_of_state + ((row - span[0]) * layer.num_channels + channel), LANES)


@jit
def copy(out: Pointer, x: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store(out + i, load(x + i, LANES), LANES)
