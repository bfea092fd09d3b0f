"""How `matmul_hopper.py` divides a product into items, which its programs take in turn.

Every function takes `work`, which is:

    num_rows, num_outputs    the shape of the result
    num_steps                how many stages of 128 bytes a row of the operands has
    num_whole, num_splits    for a dense layer. The first `num_whole` tiles are an item each, and fill whole waves.
                             Each later tile is `num_splits` items, which divide its steps (split-K)
    pairs, experts           for experts, else None: see `linear_hopper.ExpertTiles`
    expert_height            how far apart the experts' weights are, in rows
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

BAND = gl.constexpr(16)  # tiles that run together cover this many tiles of rows, so that both operands stay in L2
EXPERT_ROWS = gl.constexpr(128)  # of an expert's tile


@gluon.constexpr_function
def sum_layout(width, bits):
    """Of a warp group's product of operands with that many bits. A thread holds the same sums for 8 as for 16."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, width, 256 // bits])


@gluon.constexpr_function
def row_layout(width, run, num_warps):
    return gl.BlockedLayout([1, run], [32 * run // width, width // run], [num_warps, 1], [1, 0])


@gluon.jit
def count_items(work, GATE: gl.constexpr, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr):
    num_rows, num_outputs, _, num_whole, num_splits, pairs, experts, _ = work
    num_blocks = gl.cdiv(num_outputs, BLOCK_N if GATE is None else BLOCK_N // 2)
    if pairs is not None:
        return gl.load(experts) * num_blocks
    else:
        return num_whole + (gl.cdiv(num_rows, BLOCK_M) * num_blocks - num_whole) * num_splits


@gluon.jit
def locate(item, work, GATE: gl.constexpr, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr):
    """An item's first row, its first output, and its range of steps."""
    num_rows, num_outputs, num_steps, num_whole, num_splits, pairs, _, _ = work
    WIDTH: gl.constexpr = BLOCK_N if GATE is None else BLOCK_N // 2
    num_blocks, tile, first, end = gl.cdiv(num_outputs, WIDTH), item, 0, num_steps
    if pairs is not None:
        return tile // num_blocks * BLOCK_M, tile % num_blocks * WIDTH, first, end
    else:
        if item >= num_whole:
            tile, split = num_whole + (item - num_whole) // num_splits, (item - num_whole) % num_splits
            first, end = split * num_steps // num_splits, (split + 1) * num_steps // num_splits
        band, within = tile // (BAND * num_blocks), tile % (BAND * num_blocks)
        height = gl.minimum(gl.cdiv(num_rows, BLOCK_M) - band * BAND, BAND)
        return (band * BAND + within % height) * BLOCK_M, within // height * WIDTH, first, end


@gluon.jit
def find_rows(work, first_row, COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    """Rows of the result, or -1 where a tile has none."""
    num_rows, _, _, _, _, pairs, _, _ = work
    row = first_row + gl.arange(0, COUNT, LAYOUT)
    if pairs is not None:
        return gl.load(pairs + row)
    else:
        return gl.where(row < num_rows, row, -1)


@gluon.jit
def find_expert_start(work, row):
    """The first row of the weights by which a tile's `row` is multiplied."""
    _, _, _, _, _, pairs, experts, expert_height = work
    return 0 if pairs is None else gl.load(experts + 1 + row // EXPERT_ROWS) * expert_height


@gluon.jit
def index_scale(work, row, group, num_groups):
    """Activations' block scales are [group, row], so that a stage's are adjacent. Those to gather are [row, group]."""
    num_rows, _, _, _, _, pairs, _, _ = work
    return group * num_rows + row if pairs is None else row * num_groups + group
