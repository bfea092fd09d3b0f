"""W8A8, in which the inputs are quantized too, for the FP8 or int8 tensor cores. Dense layers and experts share it.

If the matrix has one scale for each row, so do the inputs, and both scales apply after the last product. For block-FP8
the inputs have a scale for each INPUT_GROUP columns. Each group's product then starts from zero, and is scaled and
added in float32. That also keeps long sums out of Hopper's FP8 accumulator, which has only 14 bits of precision.
"""

import triton
import triton.language as tl

from radixlm.kernels.cuda.common import release_next, wait_for_inputs
from radixlm.kernels.cuda.dequantize import FP8_MAX, to_fp8
from radixlm.kernels.quantized import BLOCK_COLUMNS

INPUT_GROUP = tl.constexpr(BLOCK_COLUMNS)


@triton.jit
def quantize_rows(
    x, gain, out, out_scales, eps, WIDTH: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, NATIVE: tl.constexpr,
    BLOCK: tl.constexpr, BY_GROUP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Quantize one row for a matrix of this KIND and GROUP, after an RMS norm if there is a `gain`.

    Without a norm, several programs may share a row's groups. The scales are [row, group], or BY_GROUP [group, row].
    """
    release_next(OVERLAP)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if GROUP < WIDTH:
        group = tl.program_id(1) * (BLOCK // INPUT_GROUP) + tl.arange(0, BLOCK // INPUT_GROUP)[:, None]
        column = group * INPUT_GROUP + tl.arange(0, INPUT_GROUP)[None, :]
    if gain is not None:
        g = tl.load(gain + column, column < WIDTH, other=0.0)
    wait_for_inputs(OVERLAP)
    y, factor = tl.load(x + row * WIDTH + column, column < WIDTH, other=0.0).to(tl.float32), 1.0
    if gain is not None:
        factor = tl.rsqrt(tl.sum(y * y) / WIDTH + eps)
        y *= g
    largest = tl.max(tl.abs(y), 1, keep_dims=True) if GROUP < WIDTH else tl.max(tl.abs(y))
    scale = tl.maximum(largest, 1e-20) / (FP8_MAX if KIND == "fp8" else 127.0)
    if KIND == "fp8":
        codes = to_fp8(y * (1 / scale), "e4m3", NATIVE)
    else:  # adding 1.5 * 2 ** 23 rounds to an integer, and leaves it in the lowest bits
        codes = (y * (1 / scale) + 12582912.0).to(tl.int32, bitcast=True).to(tl.uint8)
    tl.store(out + row * WIDTH + column, codes, column < WIDTH)
    if GROUP < WIDTH:
        at = group * tl.num_programs(0) + row if BY_GROUP else row * (WIDTH // INPUT_GROUP) + group
        tl.store(out_scales + at, scale * factor, group < WIDTH // INPUT_GROUP)
    else:
        tl.store(out_scales + row, scale * factor)


@triton.jit
def multiply_blocks(x_at, wanted, w_at, x_scales, scales, other_scales, is_other, num_groups):
    """The product of x [row, INPUT_GROUP] and w [INPUT_GROUP, output], and of the groups that follow them.

    `x_scales` points at each row's scales. The outputs lie in two blocks at most, whose scales are at `scales` and,
    where `is_other`, at `other_scales`. So a thread has only four factors, and a group costs one FMA for each sum.
    """
    tl.static_assert(w_at.shape[0] == INPUT_GROUP and w_at.shape[1] <= 128)
    y = tl.zeros((x_at.shape[0], w_at.shape[1]), tl.float32)
    of_rows, of_block, of_other = tl.load(x_scales), tl.load(scales), tl.load(other_scales)
    for group in range(num_groups):
        factors = tl.where(is_other[None, :], (of_rows * of_other)[:, None], (of_rows * of_block)[:, None])
        ahead = tl.minimum(group + 1, num_groups - 1)  # the compiler loads ahead only the operands of `tl.dot`
        of_rows, of_block, of_other = tl.load(x_scales + ahead), tl.load(scales + ahead), tl.load(other_scales + ahead)
        v = tl.load(x_at + group * INPUT_GROUP, wanted[:, None], other=0.0)
        y = tl.fma(tl.dot(v, tl.load(w_at + group * INPUT_GROUP)), factors, y)
    return y
