"""Prefill attention for Hopper, written in Gluon, Triton's lower-level language. It replaces `attention.extend`.

The kernel is persistent and warp-specialised, as in FlashAttention-3. One warp group copies pages into shared memory.
Two readers take 64 rows each, and compute one block's softmax while the tensor cores multiply the previous block's
weights by its values. Blocks of keys go from last to first, so the ones that need a causal mask come first.

A reader's registers hold sums of at most 256 dimensions. For heads of 512 both readers therefore take the same 64 rows:
each computes all of their scores, and half of the output's dimensions.

Each buffer has two barriers: `ready` when it has been filled, and `free` when both readers are done with it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, warpgroup_mma, warpgroup_mma_wait

from radixlm.kernels.cuda.attention import LOG2_E, LOWEST, _find_first
from radixlm.kernels.cuda.common import release_next, wait_for_inputs

ROWS = gl.constexpr(64)  # of one reader
# Eight threads move 128 bytes of a row, and then its next 128. So a thread needs few addresses for a head of any size.
BY_LINE = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
NUM_RUNS = gl.constexpr(16)  # a block of keys is this many runs of rows, each in one page and copied by eight threads
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))

# Triton 3.8 renamed it, and 3.9 refuses the old name.
async_load = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)


@gluon.constexpr_function
def _product_layout(width):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, width, 16])


@gluon.constexpr_function
def _run_layout(block_n):
    """Of a block as [run, row of the run, dim]."""
    return gl.BlockedLayout([1, block_n // NUM_RUNS.value, 8], [4, 1, 8], [4, 1, 1], [2, 1, 0])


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
def _find_tile(tiles, turn, num_items, KV_HEADS: gl.constexpr):
    """Past the last item it repeats that one."""
    item = gl.minimum(_item(turn), num_items - 1)
    return tiles + 7 * (item // KV_HEADS), item % KV_HEADS


@gluon.jit
def _describe(tiles, positions, turn, num_items, KV_HEADS: gl.constexpr):
    """Load a work item, one iteration early to hide the latency."""
    tile, kv_head = _find_tile(tiles, turn, num_items, KV_HEADS)
    first_row = gl.load(tile)
    span = gl.load(positions + first_row), gl.load(tile + 1), gl.load(tile + 2), gl.load(tile + 3), gl.load(tile + 4)
    return kv_head, first_row, span


@gluon.jit
def _find_keys(span, GROUP: gl.constexpr, BLOCK_M: gl.constexpr, WINDOW: gl.constexpr, CHUNKED: gl.constexpr):
    """The range of keys that some row of a tile sees."""
    start, length, first_pair, begin, limit = span
    if WINDOW is not None:
        begin = _find_first(start + first_pair // GROUP, WINDOW, CHUNKED)
    return begin, gl.minimum(start + gl.minimum((first_pair + BLOCK_M - 1) // GROUP + 1, length), limit)


@gluon.jit
def _locate(table, first, begin, end, KV_HEADS: gl.constexpr, PAGE: gl.constexpr, BLOCK_N: gl.constexpr):
    """Where in the pool each run of the block at `first` begins, in rows."""
    RUN: gl.constexpr = BLOCK_N // NUM_RUNS
    n = first + gl.arange(0, NUM_RUNS, gl.SliceLayout(1, gl.SliceLayout(2, _run_layout(BLOCK_N)))) * RUN
    page = gl.load(table + n.to(gl.uint32) // PAGE, (n + RUN > begin) & (n < end), other=0)
    return page * (KV_HEADS * PAGE) + n.to(gl.uint32) % PAGE


@gluon.jit
def _address(source, runs, BLOCK_N: gl.constexpr, DIM: gl.constexpr, STRIDE: gl.constexpr):
    """The pointers to a block whose runs have been located, and its row numbers in the same layout."""
    RUNS: gl.constexpr = _run_layout(BLOCK_N)
    BLOCK: gl.constexpr = gl.BlockedLayout([BLOCK_N // NUM_RUNS, 8], [4, 8], [4, 1], [1, 0])
    row = gl.arange(0, BLOCK_N // NUM_RUNS, gl.SliceLayout(0, gl.SliceLayout(2, RUNS)))[None, :, None]
    d = gl.arange(0, DIM, gl.SliceLayout(0, gl.SliceLayout(1, RUNS)))[None, :][:, None, :]
    at = gl.reshape(source + runs.to(gl.int64)[:, None][:, :, None] * STRIDE + (row * STRIDE + d), (BLOCK_N, DIM))
    at = gl.max_contiguous(gl.multiple_of(gl.convert_layout(at, BLOCK, assert_trivial=True), (16, 16)), (1, 8))
    return at, gl.arange(0, BLOCK_N, gl.SliceLayout(1, BLOCK))[:, None]


@gluon.jit
def _fill(buffers, ready, free, count, source, runs, begin, end):
    """Copy the `count`th block of keys or values. Rows before `begin` and from `end` on, if given, are zero."""
    STAGES: gl.constexpr = buffers.shape[0]
    at, n = _address(source, runs, buffers.shape[1], buffers.shape[2], buffers.shape[2])
    inside = None if end is None else n < end
    if begin is not None:
        inside &= n >= begin
    stage = count % STAGES
    mbarrier.wait(free.index(stage), (count // STAGES + 1) % 2)
    async_load(buffers.index(stage), at, inside)
    async_copy.mbarrier_arrive(ready.index(stage), increment_count=False)


@gluon.jit
def _copy(
    memory, qkv, keys, values, pages, slots, positions, tiles, num_items, pages_stride,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, ROW_HEADS: gl.constexpr, PAGE: gl.constexpr,
    WINDOW: gl.constexpr, CHUNKED: gl.constexpr,
):  # fmt: skip
    """The copying warp group. It loads in the order of use: a block's keys, then the previous block's values."""
    q_buffers, q_ready, q_free, k_buffers, k_ready, k_free, v_buffers, v_ready, v_free = memory
    GROUP: gl.constexpr = HEADS // KV_HEADS
    BLOCK_M: gl.constexpr = ROWS * q_buffers.shape[0]
    BLOCK_N: gl.constexpr = k_buffers.shape[1]
    DIM: gl.constexpr = k_buffers.shape[2]
    count, following = 0, _describe(tiles, positions, 0, num_items, KV_HEADS)
    for turn in range(_count_turns(num_items)):
        kv_head, first_row, span = following
        length, first_pair = span[1], span[2]
        following = _describe(tiles, positions, turn + 1, num_items, KV_HEADS)
        table = pages + gl.load(slots + first_row).to(gl.int64) * pages_stride
        head_keys, head_values = keys + kv_head * PAGE * DIM, values + kv_head * PAGE * DIM
        begin, end = _find_keys(span, GROUP, BLOCK_M, WINDOW, CHUNKED)
        last = (end - 1) // BLOCK_N * BLOCK_N
        runs = _locate(table, last, begin, end, KV_HEADS, PAGE, BLOCK_N)
        next_runs = _locate(table, last - BLOCK_N, begin, end, KV_HEADS, PAGE, BLOCK_N)
        _fill(k_buffers, k_ready, k_free, count, head_keys, runs, None, end - last)
        for index in gl.static_range(BLOCK_M // ROWS):
            pair = (first_pair + index * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, BY_LINE)))[:, None]
            head = (first_row + pair // GROUP) * ROW_HEADS + kv_head * GROUP + pair % GROUP
            source = qkv + head.to(gl.int64) * DIM + gl.arange(0, DIM, gl.SliceLayout(0, BY_LINE))[None, :]
            mbarrier.wait(q_free.index(index), (turn + 1) % 2)
            async_load(q_buffers.index(index), source, pair < length * GROUP)
            async_copy.mbarrier_arrive(q_ready.index(index), increment_count=False)
        for first in range(last, begin - BLOCK_N, -BLOCK_N):
            later_runs = _locate(table, first - 2 * BLOCK_N, begin, end, KV_HEADS, PAGE, BLOCK_N)
            if first > begin:
                _fill(k_buffers, k_ready, k_free, count + 1, head_keys, next_runs, None, None)
            if first == last or first < begin:  # what lies outside may be NaN, which a weight of zero would keep
                _fill(v_buffers, v_ready, v_free, count, head_values, runs, begin - first, end - first)
            else:
                _fill(v_buffers, v_ready, v_free, count, head_values, runs, None, None)
            count, runs, next_runs = count + 1, next_runs, later_runs


@gluon.jit
def _take(buffers, ready, count):
    STAGES: gl.constexpr = buffers.shape[0]
    mbarrier.wait(ready.index(count % STAGES), count // STAGES % 2)
    return buffers.index(count % STAGES)


@gluon.jit
def _take_values(buffers, ready, count, acc, READER: gl.constexpr):
    block = _take(buffers, ready, count)
    if acc.shape[1] == buffers.shape[2]:
        return block
    else:
        return block.slice(READER * acc.shape[1], acc.shape[1], 1)


@gluon.jit
def _release(free, count):
    mbarrier.arrive(free.index(count % free.shape[0]))


@gluon.jit
def _softmax(scores, best, total, first, seen, FACTOR: gl.constexpr):
    """For the block of keys at `first`. `seen` has each row's last key, and with a window its first key too."""
    if seen is not None:
        # This is first + n <= last. Only bits 1 and 2 of n depend on the thread, so moving them to the right leaves a
        # constant on the left. Otherwise Triton 3.9 keeps each of a thread's 32 columns in a register, and spills.
        n = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        visible = (n & ~6) <= (seen[0] - first)[:, None] - (n & 6)
        if len(seen) > 1:
            visible &= (n & ~6) >= (seen[1] - first)[:, None] - (n & 6)
        scores = gl.where(visible, scores, float("-inf"))
    new_best = gl.maximum(best, gl.max(scores, 1) * FACTOR)
    weights = gl.exp2(scores * FACTOR - new_best[:, None])
    decay = gl.exp2(best - new_best)
    return weights, decay, new_best, total * decay + gl.sum(weights, 1)


@gluon.jit
def _pack(weights, dtype: gl.constexpr):
    """Pack two weights into each register. Otherwise the compiler splits and rejoins them in every iteration."""
    low, high = gl.split(gl.reshape(weights, (ROWS, weights.shape[1] // 2, 2)))
    CODE: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(CODE, "=r,r,r", [low, high], gl.uint32, is_pure=True, pack=1)


@gluon.jit
def _as_operand(packed, acc, dtype: gl.constexpr):
    weights = gl.reshape(gl.join(packed.to(gl.uint16), (packed >> 16).to(gl.uint16)), (ROWS, 2 * packed.shape[1]))
    layout: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    return gl.convert_layout(weights.to(dtype, bitcast=True), layout, assert_trivial=True)


@gluon.jit
def _scale(acc, factors):
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.jit
def _advance(memory, q, state, count, first, seen, READER: gl.constexpr, FACTOR: gl.constexpr):
    """Score block `count`, and add the values of the block before it."""
    _, _, _, k_buffers, k_ready, k_free, v_buffers, v_ready, v_free = memory
    acc, weights, decay, best, total = state
    operand = _as_operand(weights, acc, q.dtype)
    acc = _scale(acc, decay)
    blank = gl.zeros(operand.shape, gl.float32, _product_layout(operand.shape[1]))
    scores = warpgroup_mma(q, _take(k_buffers, k_ready, count).permute((1, 0)), blank, use_acc=False, is_async=True)
    acc = warpgroup_mma(operand, _take_values(v_buffers, v_ready, count - 1, acc, READER), acc, is_async=True)
    scores = warpgroup_mma_wait(1, deps=(scores,))
    _release(k_free, count)
    weights, decay, best, total = _softmax(scores, best, total, first, seen, FACTOR)
    # This wait has already been satisfied. Its branch stops the assembler from moving the next one before the softmax.
    _take(v_buffers, v_ready, count - 1)
    acc, _ = warpgroup_mma_wait(0, deps=(acc, operand))
    _release(v_free, count - 1)
    return acc, _pack(weights, q.dtype), decay, best, total


@gluon.jit
def _read(
    memory, positions, tiles, parts, lse, sinks, out, num_items, READER: gl.constexpr,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, SCALE: gl.constexpr, WINDOW: gl.constexpr, CHUNKED: gl.constexpr,
):  # fmt: skip
    q_buffers, q_ready, q_free, k_buffers, k_ready, k_free, v_buffers, v_ready, v_free = memory
    GROUP: gl.constexpr = HEADS // KV_HEADS
    FACTOR: gl.constexpr = SCALE * LOG2_E
    BLOCK_M: gl.constexpr = ROWS * q_buffers.shape[0]
    BLOCK_N: gl.constexpr = k_buffers.shape[1]
    DIM: gl.constexpr = k_buffers.shape[2]
    OWN: gl.constexpr = READER % q_buffers.shape[0]  # its buffer of queries
    WIDTH: gl.constexpr = DIM * q_buffers.shape[0] // 2  # of its part of the output
    SCORES: gl.constexpr = _product_layout(BLOCK_N)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    q, count, following = q_buffers.index(OWN), 0, _describe(tiles, positions, 0, num_items, KV_HEADS)
    for turn in range(_count_turns(num_items)):
        kv_head, first_row, span = following
        start, length, first_pair = span[0], span[1], span[2] + OWN * ROWS
        begin, end = _find_keys(span, GROUP, BLOCK_M, WINDOW, CHUNKED)
        last = (end - 1) // BLOCK_N
        num_blocks = last + 1 - begin // BLOCK_N
        pair = first_pair + gl.arange(0, ROWS, BY_ROW)
        position = start + pair // GROUP
        # Counting from the last block, those in [open_begin, open_end) need no mask.
        open_begin, open_end = gl.maximum(last + 1 - (start + first_pair // GROUP + 1) // BLOCK_N, 1), num_blocks
        if WINDOW is None:
            seen = (position,)
        else:
            seen = (position, _find_first(position, WINDOW, CHUNKED))
            open_begin = gl.minimum(open_begin, num_blocks)
            open_end = gl.maximum(last + 1 - gl.cdiv(_find_first(end - 1, WINDOW, CHUNKED), BLOCK_N), open_begin)
        best, total = gl.full((ROWS,), LOWEST, gl.float32, BY_ROW), gl.zeros((ROWS,), gl.float32, BY_ROW)
        if sinks is not None and span[3] == 0:  # they belong to the first part
            best, total = gl.load(sinks + kv_head * GROUP + pair % GROUP) * LOG2_E, total + 1

        mbarrier.wait(q_ready.index(OWN), turn % 2)
        blank = gl.zeros((ROWS, BLOCK_N), gl.float32, SCORES)
        scores = warpgroup_mma(q, _take(k_buffers, k_ready, count).permute((1, 0)), blank, use_acc=False)
        _release(k_free, count)
        following = _describe(tiles, positions, turn + 1, num_items, KV_HEADS)
        weights, decay, best, total = _softmax(scores, best, total, last * BLOCK_N, seen, FACTOR)
        acc = gl.zeros((ROWS, WIDTH), gl.float32, _product_layout(WIDTH))
        state = (acc, _pack(weights, q.dtype), decay, best, total)
        for done in range(1, open_begin):
            state = _advance(memory, q, state, count + done, (last - done) * BLOCK_N, seen, READER, FACTOR)
        for done in range(open_begin, open_end):
            state = _advance(memory, q, state, count + done, None, None, READER, FACTOR)
        if WINDOW is not None:
            for done in range(open_end, num_blocks):
                state = _advance(memory, q, state, count + done, (last - done) * BLOCK_N, seen, READER, FACTOR)
        count += num_blocks
        mbarrier.arrive(q_free.index(OWN))
        tile, _ = _find_tile(tiles, turn, num_items, KV_HEADS)
        first_part, num_parts = gl.load(tile + 5), gl.load(tile + 6)
        acc, weights, decay, best, total = state
        v = _take_values(v_buffers, v_ready, count - 1, acc, READER)
        acc = warpgroup_mma(_as_operand(weights, acc, q.dtype), v, _scale(acc, decay))
        _release(v_free, count - 1)

        target = out + (first_row * HEADS + kv_head * GROUP).to(gl.int64) * DIM
        if num_parts > 1:
            index = first_part * HEADS + kv_head * GROUP
            target = parts + index.to(gl.int64) * DIM
            at = lse + index + pair // GROUP * num_parts * HEADS + pair % GROUP
            gl.store(at, best + gl.log2(total), pair < length * GROUP)
        acc = gl.convert_layout(_scale(acc, 1 / total).to(q.dtype), BY_LINE)
        stored = (first_pair + gl.arange(0, ROWS, gl.SliceLayout(1, BY_LINE)))[:, None]
        head = stored // GROUP * num_parts * HEADS + stored % GROUP
        d = (READER - OWN) * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, BY_LINE))[None, :]
        gl.store(target + head.to(gl.int64) * DIM + d, acc, stored < length * GROUP)


@gluon.jit
def _allocate(dtype: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, DIM: gl.constexpr, READERS: gl.constexpr):
    ready = gl.allocate_shared_memory(gl.int64, (COUNT, 1), mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, (COUNT, 1), mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(ready.index(index), count=128)  # every copying thread
        mbarrier.init(free.index(index), count=READERS)
    return gl.allocate_shared_memory(dtype, (COUNT, HEIGHT, DIM), SWIZZLED), ready, free


@gluon.jit
def pipelined_extend(
    qkv, keys, values, pages, pages_stride, slots, positions, tiles, parts, lse, sinks, out, num_items,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr, SCALE: gl.constexpr,
    WINDOW: gl.constexpr, CHUNKED: gl.constexpr, ROW_HEADS: gl.constexpr, BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr, STAGES: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """DIM is 64, 128, 256 or 512, and 16 divides PAGE. BLOCK_M is 128, or 64 if the readers share their rows."""
    release_next(OVERLAP)
    dtype: gl.constexpr = qkv.dtype.element_ty
    q_buffers, q_ready, q_free = _allocate(dtype, BLOCK_M // ROWS, ROWS, DIM, 2 * ROWS // BLOCK_M)
    k_buffers, k_ready, k_free = _allocate(dtype, STAGES, BLOCK_N, DIM, 2)
    v_buffers, v_ready, v_free = _allocate(dtype, STAGES, BLOCK_N, DIM, 2)
    memory = (q_buffers, q_ready, q_free, k_buffers, k_ready, k_free, v_buffers, v_ready, v_free)
    wait_for_inputs(OVERLAP)
    gl.warp_specialize(
        [
            (_read, (memory, positions, tiles, parts, lse, sinks, out, num_items, 0,
                     HEADS, KV_HEADS, SCALE, WINDOW, CHUNKED)),
            (_read, (memory, positions, tiles, parts, lse, sinks, out, num_items, 1,
                     HEADS, KV_HEADS, SCALE, WINDOW, CHUNKED)),
            (_copy, (memory, qkv, keys, values, pages, slots, positions, tiles, num_items, pages_stride,
                     HEADS, KV_HEADS, ROW_HEADS, PAGE, WINDOW, CHUNKED)),
        ],
        [4, 4],
        [224, 56] if DIM > 128 else [216, 72],
    )  # fmt: skip
