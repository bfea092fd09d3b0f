"""Prefill attention for Hopper, written in Gluon, Triton's lower-level language. It replaces `attention.extend`.

The kernel is persistent and warp-specialised, as in FlashAttention-3. One warp group copies pages into shared memory.
Two readers take 64 rows each, and compute one block's softmax while the tensor cores multiply the previous block's
weights by its values. Blocks of keys go from last to first, so the ones that need a causal mask come first.

Each buffer has two barriers: `ready` when it has been filled, and `free` when both readers are done with it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, warpgroup_mma, warpgroup_mma_wait

from radixlm.kernels.cuda.attention import LOG2_E, LOWEST
from radixlm.kernels.cuda.common import release_next, wait_for_inputs

ROWS = gl.constexpr(64)  # of one reader
BLOCK_N = gl.constexpr(128)
STAGES = gl.constexpr(2)

# Triton 3.8 renamed it, and 3.9 refuses the old name.
async_load = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)


@gluon.constexpr_function
def _product_layout(width):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, width, 16])


@gluon.constexpr_function
def _row_layout(dim):
    return gl.BlockedLayout([1, 8], [256 // dim, dim // 8], [4, 1], [1, 0])


@gluon.constexpr_function
def _run_layout(dim):
    """Of a block as [run, row of the run, dim]. A run's rows lie together in one page."""
    return gl.BlockedLayout([1, dim // 8, 8], [256 // dim, 1, dim // 8], [4, 1, 1], [2, 1, 0])


@gluon.jit
def _count_turns(num_items):
    """Items are sorted by cost and dealt back and forth across the blocks, which evens out their loads."""
    num_full = num_items // gl.num_programs(0)
    return num_full + (_item(num_full) < num_items).to(gl.int32)


@gluon.jit
def _item(turn):
    block, count = gl.program_id(0), gl.num_programs(0)
    return turn * count + block + turn % 2 * (count - 1 - 2 * block)


@gluon.jit
def _describe(tiles, positions, turn, num_items, KV_HEADS: gl.constexpr):
    """Load a work item, one iteration early to hide the latency. Past the last item it repeats that one."""
    item = gl.minimum(_item(turn), num_items - 1)
    tile = tiles + 3 * (item // KV_HEADS)
    first_row = gl.load(tile)
    return item % KV_HEADS, first_row, gl.load(tile + 1), gl.load(tile + 2), gl.load(positions + first_row)


@gluon.jit
def _find_end(start, length, first_pair, GROUP: gl.constexpr):
    return start + gl.minimum((first_pair + 2 * ROWS - 1) // GROUP + 1, length)


@gluon.jit
def _locate(table, first, end, KV_HEADS: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr):
    """Where in the pool each run of the block at `first` begins, in rows. A thread copies from one run only."""
    n = first + gl.arange(0, BLOCK_N * 8 // DIM, gl.SliceLayout(1, gl.SliceLayout(2, _run_layout(DIM)))) * (DIM // 8)
    n = n.to(gl.uint32)
    return gl.load(table + n // PAGE, n < end, other=0) * (KV_HEADS * PAGE) + n % PAGE


@gluon.jit
def _fill(buffers, ready, free, count, source, runs, num_rows):
    """Copy the `count`th block of keys or values. With `num_rows`, the rest of it is zero."""
    DIM: gl.constexpr = buffers.shape[2]
    RUNS: gl.constexpr = _run_layout(DIM)
    BLOCK: gl.constexpr = gl.BlockedLayout([DIM // 8, 8], [256 // DIM, DIM // 8], [4, 1], [1, 0])
    row = gl.arange(0, DIM // 8, gl.SliceLayout(0, gl.SliceLayout(2, RUNS)))[None, :, None]
    d = gl.arange(0, DIM, gl.SliceLayout(0, gl.SliceLayout(1, RUNS)))[None, :][:, None, :]
    at = gl.reshape(source + runs.to(gl.int64)[:, None][:, :, None] * DIM + (row * DIM + d), (BLOCK_N, DIM))
    at = gl.max_contiguous(gl.multiple_of(gl.convert_layout(at, BLOCK, assert_trivial=True), (16, 16)), (1, 8))
    inside = None if num_rows is None else gl.arange(0, BLOCK_N, gl.SliceLayout(1, BLOCK))[:, None] < num_rows
    stage = count % STAGES
    mbarrier.wait(free.index(stage), (count // STAGES + 1) % 2)
    async_load(buffers.index(stage), at, inside)
    async_copy.mbarrier_arrive(ready.index(stage), increment_count=False)


@gluon.jit
def _copy(
    memory, qkv, keys, values, pages, slots, positions, tiles, num_items, pages_stride,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr,
):  # fmt: skip
    """The copying warp group. It loads in the order of use: a block's keys, then the previous block's values."""
    q_buffers, q_ready, q_free, k_buffers, k_ready, k_free, v_buffers, v_ready, v_free = memory
    GROUP: gl.constexpr = HEADS // KV_HEADS
    LAYOUT: gl.constexpr = _row_layout(DIM)
    count, following = 0, _describe(tiles, positions, 0, num_items, KV_HEADS)
    for turn in range(_count_turns(num_items)):
        kv_head, first_row, length, first_pair, start = following
        following = _describe(tiles, positions, turn + 1, num_items, KV_HEADS)
        table = pages + gl.load(slots + first_row).to(gl.int64) * pages_stride
        head_keys, head_values = keys + kv_head * PAGE * DIM, values + kv_head * PAGE * DIM
        end = _find_end(start, length, first_pair, GROUP)
        last = (end - 1) // BLOCK_N * BLOCK_N
        runs = _locate(table, last, end, KV_HEADS, DIM, PAGE)
        next_runs = _locate(table, last - BLOCK_N, end, KV_HEADS, DIM, PAGE)
        _fill(k_buffers, k_ready, k_free, count, head_keys, runs, end - last)
        for reader in gl.static_range(2):
            pair = (first_pair + reader * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)))[:, None]
            head = (first_row + pair // GROUP) * (HEADS + 2 * KV_HEADS) + kv_head * GROUP + pair % GROUP
            source = qkv + head.to(gl.int64) * DIM + gl.arange(0, DIM, gl.SliceLayout(0, LAYOUT))[None, :]
            mbarrier.wait(q_free.index(reader), (turn + 1) % 2)
            async_load(q_buffers.index(reader), source, pair < length * GROUP)
            async_copy.mbarrier_arrive(q_ready.index(reader), increment_count=False)
        for first in range(last, -1, -BLOCK_N):
            later_runs = _locate(table, first - 2 * BLOCK_N, end, KV_HEADS, DIM, PAGE)
            if first > 0:
                _fill(k_buffers, k_ready, k_free, count + 1, head_keys, next_runs, None)
            if first == last:
                _fill(v_buffers, v_ready, v_free, count, head_values, runs, end - last)
            else:
                _fill(v_buffers, v_ready, v_free, count, head_values, runs, None)
            count, runs, next_runs = count + 1, next_runs, later_runs


@gluon.jit
def _take(buffers, ready, count):
    mbarrier.wait(ready.index(count % STAGES), count // STAGES % 2)
    return buffers.index(count % STAGES)


@gluon.jit
def _softmax(scores, best, total, visible, FACTOR: gl.constexpr):
    """With `visible`, each row sees only the block's keys up to that index."""
    if visible is not None:
        # This is n <= visible. Only bits 1 and 2 of n depend on the thread, so moving them to the right leaves a
        # constant on the left. Otherwise Triton 3.9 keeps each of a thread's 32 columns in a register, and spills.
        n = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        scores = gl.where((n & ~6) <= visible[:, None] - (n & 6), scores, float("-inf"))
    new_best = gl.maximum(best, gl.max(scores, 1) * FACTOR)
    weights = gl.exp2(scores * FACTOR - new_best[:, None])
    decay = gl.exp2(best - new_best)
    return weights, decay, new_best, total * decay + gl.sum(weights, 1)


@gluon.jit
def _pack(weights, dtype: gl.constexpr):
    """Pack two weights into each register. Otherwise the compiler splits and rejoins them in every iteration."""
    low, high = gl.split(gl.reshape(weights, (ROWS, BLOCK_N // 2, 2)))
    CODE: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(CODE, "=r,r,r", [low, high], gl.uint32, is_pure=True, pack=1)


@gluon.jit
def _as_operand(packed, acc, dtype: gl.constexpr):
    weights = gl.reshape(gl.join(packed.to(gl.uint16), (packed >> 16).to(gl.uint16)), (ROWS, BLOCK_N))
    layout: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    return gl.convert_layout(weights.to(dtype, bitcast=True), layout, assert_trivial=True)


@gluon.jit
def _scale(acc, factors):
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.jit
def _advance(memory, q, state, count, visible, FACTOR: gl.constexpr):
    """Score block `count`, and add the values of the block before it."""
    _, _, _, k_buffers, k_ready, k_free, v_buffers, v_ready, v_free = memory
    acc, weights, decay, best, total = state
    operand = _as_operand(weights, acc, q.dtype)
    acc = _scale(acc, decay)
    blank = gl.zeros((ROWS, BLOCK_N), gl.float32, _product_layout(BLOCK_N))
    scores = warpgroup_mma(q, _take(k_buffers, k_ready, count).permute((1, 0)), blank, use_acc=False, is_async=True)
    acc = warpgroup_mma(operand, _take(v_buffers, v_ready, count - 1), acc, is_async=True)
    scores = warpgroup_mma_wait(1, deps=(scores,))
    mbarrier.arrive(k_free.index(count % STAGES))
    weights, decay, best, total = _softmax(scores, best, total, visible, FACTOR)
    # This wait has already been satisfied. Its branch stops the assembler from moving the next one before the softmax.
    _take(v_buffers, v_ready, count - 1)
    acc, _ = warpgroup_mma_wait(0, deps=(acc, operand))
    mbarrier.arrive(v_free.index((count - 1) % STAGES))
    return acc, _pack(weights, q.dtype), decay, best, total


@gluon.jit
def _read(
    memory, positions, tiles, out, num_items, READER: gl.constexpr,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, SCALE: gl.constexpr,
):  # fmt: skip
    q_buffers, q_ready, q_free, k_buffers, k_ready, k_free, v_buffers, v_ready, v_free = memory
    GROUP: gl.constexpr = HEADS // KV_HEADS
    FACTOR: gl.constexpr = SCALE * LOG2_E
    SCORES: gl.constexpr = _product_layout(BLOCK_N)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    STORE: gl.constexpr = _row_layout(DIM)
    q, count, following = q_buffers.index(READER), 0, _describe(tiles, positions, 0, num_items, KV_HEADS)
    for turn in range(_count_turns(num_items)):
        kv_head, first_row, length, first_pair, start = following
        num_blocks = gl.cdiv(_find_end(start, length, first_pair, GROUP), BLOCK_N)
        first_pair += READER * ROWS
        position = start + (first_pair + gl.arange(0, ROWS, BY_ROW)) // GROUP
        num_open = gl.minimum((start + first_pair // GROUP + 1) // BLOCK_N, num_blocks - 1)

        mbarrier.wait(q_ready.index(READER), turn % 2)
        blank = gl.zeros((ROWS, BLOCK_N), gl.float32, SCORES)
        scores = warpgroup_mma(q, _take(k_buffers, k_ready, count).permute((1, 0)), blank, use_acc=False)
        mbarrier.arrive(k_free.index(count % STAGES))
        following = _describe(tiles, positions, turn + 1, num_items, KV_HEADS)
        best, total = gl.full((ROWS,), LOWEST, gl.float32, BY_ROW), gl.zeros((ROWS,), gl.float32, BY_ROW)
        weights, decay, best, total = _softmax(scores, best, total, position - (num_blocks - 1) * BLOCK_N, FACTOR)
        state = (gl.zeros((ROWS, DIM), gl.float32, _product_layout(DIM)), _pack(weights, q.dtype), decay, best, total)
        for done in range(1, num_blocks - num_open):
            visible = position - (num_blocks - 1 - done) * BLOCK_N
            state = _advance(memory, q, state, count + done, visible, FACTOR)
        for done in range(num_blocks - num_open, num_blocks):
            state = _advance(memory, q, state, count + done, None, FACTOR)
        count += num_blocks
        mbarrier.arrive(q_free.index(READER))
        acc, weights, decay, _best, total = state
        acc = warpgroup_mma(
            _as_operand(weights, acc, q.dtype), _take(v_buffers, v_ready, count - 1), _scale(acc, decay)
        )
        mbarrier.arrive(v_free.index((count - 1) % STAGES))

        acc = _scale(acc, 1 / total)
        pair = (first_pair + gl.arange(0, ROWS, gl.SliceLayout(1, STORE)))[:, None]
        head = (first_row + pair // GROUP) * HEADS + kv_head * GROUP + pair % GROUP
        target = out + head.to(gl.int64) * DIM + gl.arange(0, DIM, gl.SliceLayout(0, STORE))[None, :]
        gl.store(target, gl.convert_layout(acc.to(q.dtype), STORE), pair < length * GROUP)


@gluon.jit
def _allocate(dtype: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, DIM: gl.constexpr, READERS: gl.constexpr):
    layout: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
    ready = gl.allocate_shared_memory(gl.int64, (COUNT, 1), mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, (COUNT, 1), mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(ready.index(index), count=128)  # every copying thread
        mbarrier.init(free.index(index), count=READERS)
    return gl.allocate_shared_memory(dtype, (COUNT, HEIGHT, DIM), layout), ready, free


@gluon.jit
def pipelined_extend(
    qkv, keys, values, pages, slots, positions, tiles, out, num_items, pages_stride,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr, SCALE: gl.constexpr,
    OVERLAP: gl.constexpr,
):  # fmt: skip
    """DIM is 64 or 128, and 16 divides PAGE."""
    release_next(OVERLAP)
    dtype: gl.constexpr = qkv.dtype.element_ty
    q_buffers, q_ready, q_free = _allocate(dtype, 2, ROWS, DIM, 1)
    k_buffers, k_ready, k_free = _allocate(dtype, STAGES, BLOCK_N, DIM, 2)
    v_buffers, v_ready, v_free = _allocate(dtype, STAGES, BLOCK_N, DIM, 2)
    memory = (q_buffers, q_ready, q_free, k_buffers, k_ready, k_free, v_buffers, v_ready, v_free)
    wait_for_inputs(OVERLAP)
    gl.warp_specialize(
        [
            (_read, (memory, positions, tiles, out, num_items, 0, HEADS, KV_HEADS, DIM, SCALE)),
            (_read, (memory, positions, tiles, out, num_items, 1, HEADS, KV_HEADS, DIM, SCALE)),
            (_copy, (memory, qkv, keys, values, pages, slots, positions, tiles, num_items, pages_stride,
                     HEADS, KV_HEADS, DIM, PAGE)),
        ],
        [4, 4],
        [216, 72],
    )  # fmt: skip
