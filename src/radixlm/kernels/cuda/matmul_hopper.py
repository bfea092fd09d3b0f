"""x @ weight.T on Hopper, in Gluon: in 8 or 16 bits, for a dense layer or for experts. `linear_hopper.py` launches it.

The kernel is persistent and warp-specialised. Two loaders fill a ring of stages in shared memory, and a stage has 128
bytes of each of a tile's inputs and weights. One or two consumers multiply 64 rows each. For block-FP8 a stage is one
group of inputs, and one consumer scales and adds its product (see `w8a8.py`) while the tensor cores work for the other.

A tile's weights are two halves: those of a gate, or else adjacent ones. A consumer keeps its sums in two or four parts
of at most 64 columns, so that a part has one weight scale for each group.

Each stage has two barriers: `ready` when it has been filled, and `free` when every consumer is done with it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from radixlm.kernels.cuda.attention_hopper import async_load
from radixlm.kernels.cuda.common import release_next, wait_for_inputs
from radixlm.kernels.cuda.matmul_hopper_epilogue import ROWS, add_splits, finish, scale_by_row
from radixlm.kernels.cuda.matmul_hopper_tiles import (
    count_items,
    find_expert_start,
    find_rows,
    index_scale,
    locate,
    row_layout,
    sum_layout,
)

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # renamed, like `async_load`


@gluon.jit
def _advance(stage, phase, STAGES: gl.constexpr):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _load_weights(ring, work, weight, scales, GATE: gl.constexpr):
    """One warp. For a dense layer it does not wait for the previous kernel, and so fills the ring early."""
    x_tiles, w_tiles, _, w_factors, ready, free = ring
    BLOCK_M: gl.constexpr = x_tiles.shape[1]
    HALF: gl.constexpr = w_tiles.shape[1] // 2
    num_steps, pairs = work[2], work[5]
    wait_for_inputs(pairs is not None)
    stage, phase, gap = 0, 1, HALF if GATE is None else weight.shape[0] // 2
    for item in range(gl.program_id(0), count_items(work, GATE, BLOCK_M, 2 * HALF), gl.num_programs(0)):
        first_row, top, first, end = locate(item, work, GATE, BLOCK_M, 2 * HALF)
        top += find_expert_start(work, first_row)
        if scales is not None:
            quarter = gl.arange(0, 4, gl.BlockedLayout([1], [32], [1], [0]))
            row = gl.minimum(top + quarter // 2 * gap + quarter % 2 * (HALF // 2), weight.shape[0] - 1)
            scales_at = scales + row * num_steps
        for step in range(first, end):
            full, column = ready.index(stage), step * w_tiles.shape[2]
            mbarrier.wait(free.index(stage), phase)
            if scales is not None:
                async_load(w_factors.index(stage), scales_at + step)
                async_copy.mbarrier_arrive(full, increment_count=False)
            mbarrier.expect(full, 2 * HALF * 128)
            tma_load(weight, [top, column], full, w_tiles.index(stage).slice(0, HALF))
            tma_load(weight, [top + gap, column], full, w_tiles.index(stage).slice(HALF, HALF))
            stage, phase = _advance(stage, phase, x_tiles.shape[0])


@gluon.jit
def _load_inputs(ring, work, x, x_scales, GATE: gl.constexpr, PAIRS_PER_ROW: gl.constexpr):
    """One warp, or two that gather an expert's rows."""
    x_tiles, w_tiles, x_factors, _, ready, free = ring
    BLOCK_M: gl.constexpr = x_tiles.shape[1]
    BLOCK_N: gl.constexpr = w_tiles.shape[1]
    BLOCK_K: gl.constexpr = w_tiles.shape[2]
    GATHER: gl.constexpr = row_layout(BLOCK_K, BLOCK_K // 8, 2)
    num_steps, pairs = work[2], work[5]
    FLAT: gl.constexpr = gl.BlockedLayout([1], [32], [1 if pairs is None else 2], [0])
    wait_for_inputs(True)
    stage, phase = 0, 1
    for item in range(gl.program_id(0), count_items(work, GATE, BLOCK_M, BLOCK_N), gl.num_programs(0)):
        first_row, _top, first, end = locate(item, work, GATE, BLOCK_M, BLOCK_N)
        if pairs is not None:
            rows = find_rows(work, first_row, BLOCK_M, gl.SliceLayout(1, GATHER))[:, None]
            sources = gl.where(rows >= 0, rows // PAIRS_PER_ROW, -1)
        if x_scales is not None:
            row = gl.maximum(find_rows(work, first_row, BLOCK_M, FLAT), 0) // PAIRS_PER_ROW
        for step in range(first, end):
            full = ready.index(stage)
            mbarrier.wait(free.index(stage), phase)
            if pairs is None:
                mbarrier.expect(full, BLOCK_M * 128)
                tma_load(x, [first_row, step * BLOCK_K], full, x_tiles.index(stage))
            else:  # the registers cannot keep a thread's 16 addresses from step to step
                x_at = x + (sources * num_steps + step).to(gl.int64) * BLOCK_K
                column = gl.arange(0, BLOCK_K, gl.SliceLayout(0, GATHER))[None, :]
                async_load(x_tiles.index(stage), x_at + column, sources >= 0)
            if x_scales is not None:
                async_load(x_factors.index(stage), x_scales + index_scale(work, row, step, num_steps))
            if x_scales is not None or pairs is not None:
                async_copy.mbarrier_arrive(full, increment_count=False)
            stage, phase = _advance(stage, phase, x_tiles.shape[0])


@gluon.constexpr_function
def _barrier_code(verb, consumer):
    return f"bar.{verb} {8 + consumer}, 256; mov.b32 $0, 0;"  # Triton numbers its own barriers from 0


@gluon.jit
def _take_turn(TURN: gl.constexpr):
    """Two consumers of block-FP8 start their products in turn. Otherwise they share the tensor cores, finish together,
    and leave them idle while both scale their results. TURN is the consumer, or None if it has no partner.
    """
    if TURN is not None:
        gl.inline_asm_elementwise(_barrier_code("sync", TURN), "=r", [], gl.int32, False, 1)


@gluon.jit
def _pass_turn(TURN: gl.constexpr):
    if TURN is not None:
        gl.inline_asm_elementwise(_barrier_code("arrive", 1 - TURN), "=r", [], gl.int32, False, 1)


@gluon.jit
def _halve(y):
    """The left and the right columns, which stay in their registers."""
    HALF: gl.constexpr = y.shape[1] // 2
    LAYOUT: gl.constexpr = sum_layout(HALF, 16)
    left, right = gl.split(gl.permute(gl.reshape(y, (ROWS, 2, HALF)), (0, 2, 1)))
    return gl.convert_layout(left, LAYOUT, assert_trivial=True), gl.convert_layout(right, LAYOUT, assert_trivial=True)


@gluon.jit
def _start_product(ring, stage, CONSUMER: gl.constexpr, FIRST: gl.constexpr, WIDTH: gl.constexpr):
    x, w = ring[0].index(stage).slice(CONSUMER * ROWS, ROWS), ring[1].index(stage).slice(FIRST, WIDTH)
    blank = gl.zeros((ROWS, WIDTH), gl.float32, sum_layout(WIDTH, 8))
    return warpgroup_mma(x, w.permute((1, 0)), blank, use_acc=False, is_async=True)


@gluon.jit
def _load_factors(ring, stage, CONSUMER: gl.constexpr, BY_ROW: gl.constexpr):
    """For each quarter of a stage's weights, its scale times each row's."""
    _, _, x_factors, w_factors, _, _ = ring
    of_rows = x_factors.index(stage).slice(CONSUMER * ROWS, ROWS).load(BY_ROW)
    even, odd = gl.split(gl.reshape(w_factors.index(stage).load(gl.BlockedLayout([4], [32], [4], [0])), (1, 2, 2)))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return [of_rows * gl.convert_layout(scale, BY_ROW) for scale in (first, second, third, fourth)]


@gluon.jit
def _fma(a, b, c):
    """Unlike `gl.fma`, LLVM does not move it past the next product, which needs the registers of `a`."""
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [a, b, c], gl.float32, False, 1)


@gluon.jit
def _add_scaled(left, right, product, of_left, of_right):
    new_left, new_right = _halve(product)
    return _fma(new_left, of_left[:, None], left), _fma(new_right, of_right[:, None], right)


@gluon.jit
def _multiply_wide_blocks(ring, stage, phase, num_steps, CONSUMER: gl.constexpr, TURN: gl.constexpr):
    """Block-FP8 with 256 weights in a tile. Beside their sums, the registers hold a product with half of them."""
    x_tiles, _, _, _, ready, free = ring
    PART: gl.constexpr = sum_layout(64, 16)
    a, b, c, d = (gl.zeros((ROWS, 64), gl.float32, PART),) * 4
    for _step in range(num_steps):
        mbarrier.wait(ready.index(stage), phase)
        _take_turn(TURN)
        product = _start_product(ring, stage, CONSUMER, 0, 128)
        _pass_turn(TURN)
        factors = _load_factors(ring, stage, CONSUMER, gl.SliceLayout(1, PART))
        a, b = _add_scaled(a, b, warpgroup_mma_wait(0, deps=(product,)), factors[0], factors[1])
        # This wait is already satisfied. Its branch stops the assembler from overlapping the products, which spills.
        mbarrier.wait(ready.index(stage), phase)
        _take_turn(TURN)
        product = _start_product(ring, stage, CONSUMER, 128, 128)
        _pass_turn(TURN)
        product = warpgroup_mma_wait(0, deps=(product,))
        mbarrier.arrive(free.index(stage))
        c, d = _add_scaled(c, d, product, factors[2], factors[3])
        stage, phase = _advance(stage, phase, x_tiles.shape[0])
    return (a, b, c, d), stage, phase


@gluon.jit
def _add_stages(ring, parts, stage, phase, CONSUMER: gl.constexpr, TURN: gl.constexpr, COUNT: gl.constexpr):
    """Start the products of COUNT stages, and add each while the next runs."""
    _, w_tiles, _, _, ready, free = ring
    stages, products = (), ()
    for _index in gl.static_range(COUNT):
        mbarrier.wait(ready.index(stage), phase)
        stages += (stage,)
        stage, phase = _advance(stage, phase, w_tiles.shape[0])
    _take_turn(TURN)
    for index in gl.static_range(COUNT):
        products += (_start_product(ring, stages[index], CONSUMER, 0, w_tiles.shape[1]),)
    _pass_turn(TURN)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, parts[0].type.layout)
    factors = [_load_factors(ring, each, CONSUMER, BY_ROW) for each in stages]
    for index in gl.static_range(COUNT):
        product = warpgroup_mma_wait(COUNT - 1 - index, deps=(products[index],))
        mbarrier.arrive(free.index(stages[index]))
        parts = _add_scaled(parts[0], parts[1], product, factors[index][0], factors[index][2])
    return parts, stage, phase


@gluon.jit
def _multiply_narrow_blocks(ring, stage, phase, num_steps, CONSUMER: gl.constexpr, TURN: gl.constexpr):
    """Block-FP8 with at most 128 weights in a tile. The registers then hold the products of two stages."""
    HALF: gl.constexpr = ring[1].shape[1] // 2
    parts = (gl.zeros((ROWS, HALF), gl.float32, sum_layout(HALF, 16)),) * 2
    for _pair in range(num_steps // 2):
        parts, stage, phase = _add_stages(ring, parts, stage, phase, CONSUMER, TURN, 2)
    if num_steps % 2:
        parts, stage, phase = _add_stages(ring, parts, stage, phase, CONSUMER, TURN, 1)
    return parts, stage, phase


@gluon.jit
def _multiply_unscaled(ring, stage, phase, num_steps, CONSUMER: gl.constexpr):
    """The tensor cores keep the sums, and one stage's product runs while the next is started."""
    x_tiles, w_tiles, _, _, ready, free = ring
    STAGES: gl.constexpr = w_tiles.shape[0]
    BLOCK_N: gl.constexpr = w_tiles.shape[1]
    WIDTH: gl.constexpr = min(BLOCK_N, 128) if x_tiles.dtype.is_int() else BLOCK_N  # Triton has no wider one for int8
    LAYOUT: gl.constexpr = sum_layout(WIDTH, x_tiles.dtype.primitive_bitwidth)
    sums = warpgroup_mma_init(gl.zeros((ROWS, BLOCK_N), gl.int32 if x_tiles.dtype.is_int() else gl.float32, LAYOUT))
    for step in range(num_steps):
        mbarrier.wait(ready.index(stage), phase)
        x = x_tiles.index(stage).slice(CONSUMER * ROWS, ROWS)
        sums = warpgroup_mma(x, w_tiles.index(stage).permute((1, 0)), sums, is_async=True)
        sums = warpgroup_mma_init(warpgroup_mma_wait(1, deps=(sums,)))
        mbarrier.arrive(free.index((stage + STAGES - 1) % STAGES), pred=step > 0)
        stage, phase = _advance(stage, phase, STAGES)
    parts = _halve(warpgroup_mma_wait(0, deps=(sums,)).to(gl.float32))
    mbarrier.arrive(free.index((stage + STAGES - 1) % STAGES))
    if BLOCK_N > 128:
        parts = _halve(parts[0]) + _halve(parts[1])
    return parts, stage, phase


@gluon.jit
def _skip(ring, stage, phase, num_steps, TURN: gl.constexpr):
    """A consumer that has no rows in a tile still frees its stages, and takes as many turns as its partner."""
    _, w_tiles, _, _, ready, free = ring
    for step in range(num_steps):
        mbarrier.wait(ready.index(stage), phase)
        mbarrier.arrive(free.index(stage))
        for _turn in range(2 if w_tiles.shape[1] > 128 else 1 - step % 2):
            _take_turn(TURN)
            _pass_turn(TURN)
        stage, phase = _advance(stage, phase, w_tiles.shape[0])
    return stage, phase


@gluon.jit
def _consume(
    ring, work, row_scales, splits, results, CONSUMER: gl.constexpr, HAS_BLOCKS: gl.constexpr,
    GATE: gl.constexpr, ACTIVATION: gl.constexpr, ADD: gl.constexpr, PAIRS_PER_ROW: gl.constexpr,
):  # fmt: skip
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    BLOCK_N: gl.constexpr = ring[1].shape[1]
    TURN: gl.constexpr = CONSUMER if HAS_BLOCKS and BLOCK_M > ROWS else None
    num_rows, _, _, num_whole, _, pairs, _, _ = work
    wait_for_inputs(True)
    if CONSUMER == 1:
        _pass_turn(TURN)
    stage, phase = 0, 0
    for item in range(gl.program_id(0), count_items(work, GATE, BLOCK_M, BLOCK_N), gl.num_programs(0)):
        first_row, first_output, first, end = locate(item, work, GATE, BLOCK_M, BLOCK_N)
        first_row += CONSUMER * ROWS
        has_rows = True
        if CONSUMER > 0:
            has_rows = first_row < num_rows if pairs is None else gl.load(pairs + first_row) >= 0
        if has_rows:
            if not HAS_BLOCKS:
                parts, stage, phase = _multiply_unscaled(ring, stage, phase, end - first, CONSUMER)
            elif BLOCK_N > 128:
                parts, stage, phase = _multiply_wide_blocks(ring, stage, phase, end - first, CONSUMER, TURN)
            else:
                parts, stage, phase = _multiply_narrow_blocks(ring, stage, phase, end - first, CONSUMER, TURN)
            finishes = True
            if pairs is None:  # noqa: SIM102 (only this condition is known when compiling)
                if item >= num_whole:
                    parts, finishes = add_splits(parts, work, splits, item, first_row, CONSUMER, BLOCK_M)
            if finishes:
                if row_scales[0] is not None:
                    parts = scale_by_row(parts, work, row_scales, first_row, first_output, GATE, PAIRS_PER_ROW)
                finish(parts, work, results, first_row, first_output, GATE, ACTIVATION, ADD)
        else:
            stage, phase = _skip(ring, stage, phase, end - first, TURN)
    if CONSUMER == 0:
        _take_turn(TURN)


@gluon.jit
def _allocate(weight, BLOCK_M: gl.constexpr, STAGES: gl.constexpr, ARRIVALS: gl.constexpr):
    BLOCK_K: gl.constexpr = weight.block_shape[1]
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    x_tiles = gl.allocate_shared_memory(weight.dtype, (STAGES, BLOCK_M, BLOCK_K), weight.layout)
    w_tiles = gl.allocate_shared_memory(weight.dtype, (STAGES, 2 * weight.block_shape[0], BLOCK_K), weight.layout)
    x_factors = gl.allocate_shared_memory(gl.float32, (STAGES, BLOCK_M), PLAIN)
    w_factors = gl.allocate_shared_memory(gl.float32, (STAGES, 4), PLAIN)
    ready = gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(ready.index(stage), count=ARRIVALS)
        mbarrier.init(free.index(stage), count=BLOCK_M // ROWS)
    return x_tiles, w_tiles, x_factors, w_factors, ready, free


@gluon.jit
def pipelined_matmul(
    x, weight, x_block_scales, block_scales, x_row_scales, row_scales, bias, out, out_scales,
    num_rows, num_outputs, num_steps, partials, counters, num_whole, num_splits, pairs, experts, expert_height,
    GATE: gl.constexpr, ACTIVATION: gl.constexpr, ADD: gl.constexpr, PAIRS_PER_ROW: gl.constexpr,
    BLOCK_M: gl.constexpr, STAGES: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """8-bit operands have scales by block or by row. `matmul_hopper_tiles.py` explains the arguments in `work`."""
    release_next(OVERLAP)
    BLOCKS: gl.constexpr = block_scales is not None
    GATHERS: gl.constexpr = pairs is not None
    # A loader arrives once for its TMA copies, and each of its threads once for its own copies.
    ring = _allocate(weight, BLOCK_M, STAGES, (33 if BLOCKS else 1) + (64 if GATHERS else 33 if BLOCKS else 1))
    work = (num_rows, num_outputs, num_steps, num_whole, num_splits, pairs, experts, expert_height)
    by_row, splits, results = (x_row_scales, row_scales, weight.shape[0]), (partials, counters), (bias, out, out_scales)
    # These are the workers' warps and registers. The first consumer gets the registers that they leave.
    if BLOCK_M == ROWS:
        gl.warp_specialize(
            [
                (_consume, (ring, work, by_row, splits, results, 0, BLOCKS, GATE, ACTIVATION, ADD, PAIRS_PER_ROW)),
                (_load_inputs, (ring, work, x, x_block_scales, GATE, PAIRS_PER_ROW)),
                (_load_weights, (ring, work, weight, block_scales, GATE)),
            ],
            [1, 1],
            [56, 56],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (ring, work, by_row, splits, results, 0, BLOCKS, GATE, ACTIVATION, ADD, PAIRS_PER_ROW)),
                (_consume, (ring, work, by_row, splits, results, 1, BLOCKS, GATE, ACTIVATION, ADD, PAIRS_PER_ROW)),
                (_load_inputs, (ring, work, x, x_block_scales, GATE, PAIRS_PER_ROW)),
                (_load_weights, (ring, work, weight, block_scales, GATE)),
            ],
            [4, 2, 1] if GATHERS else [4, 1, 1],
            [224, 56, 56] if GATHERS else [232, 32, 32],
        )
