"""`attention.extend` for Hopper, in Gluon, Triton's lower-level language. Same arguments, same result.

A block stays on its multiprocessor and works through many tiles with three groups of four warps. One group copies
pages into shared memory. The other two take 64 rows each, and compute one block's softmax while the tensor cores
multiply the previous block's weights with its values. Blocks go last to first, so those that need a mask come first.

Each buffer has two barriers: `ready` when it has been filled, `free` when both readers are done with it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, warpgroup_mma, warpgroup_mma_wait

from radixlm.kernels.cuda.attention import LOG2_E, LOWEST
from radixlm.kernels.cuda.common import release_next, wait_for_inputs

ROWS = gl.constexpr(64)  # of one reader
STAGES = gl.constexpr(2)


@gluon.constexpr_function
def _product_layout(width):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, width, 16])


@gluon.constexpr_function
def _copy_layout(dim):
    return gl.BlockedLayout([1, 8], [256 // dim, dim // 8], [4, 1], [1, 0])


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
def _describe(tiles, positions, turn, KV_HEADS: gl.constexpr, GROUP: gl.constexpr):
    item = _item(turn)
    tile = tiles + 3 * (item // KV_HEADS)
    first_row, length, first_pair = gl.load(tile), gl.load(tile + 1), gl.load(tile + 2)
    start = gl.load(positions + first_row)
    end = start + gl.minimum((first_pair + 2 * ROWS - 1) // GROUP + 1, length)
    return item % KV_HEADS, first_row, length, first_pair, start, end


@gluon.jit
def _fill(buffers, ready, free, count, source, at, inside):
    """Copy the `count`th block of keys or values."""
    stage = count % STAGES
    mbarrier.wait(free.index(stage), (count // STAGES + 1) % 2)
    async_copy.async_copy_global_to_shared(buffers.index(stage), source + at, inside)
    async_copy.mbarrier_arrive(ready.index(stage), increment_count=False)


@gluon.jit
def _copy(
    memory, qkv, keys, values, pages, slots, positions, tiles, num_items, pages_stride,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr, BLOCK_N: gl.constexpr,
):  # fmt: skip
    q_buffers, q_ready, q_free, k_buffers, k_ready, k_free, v_buffers, v_ready, v_free = memory
    GROUP: gl.constexpr = HEADS // KV_HEADS
    LAYOUT: gl.constexpr = _copy_layout(DIM)
    d = gl.arange(0, DIM, gl.SliceLayout(0, LAYOUT))[None, :]
    within = gl.arange(0, BLOCK_N, gl.SliceLayout(1, LAYOUT))
    count = 0
    for turn in range(_count_turns(num_items)):
        kv_head, first_row, length, first_pair, _, end = _describe(tiles, positions, turn, KV_HEADS, GROUP)
        table = pages + gl.load(slots + first_row).to(gl.int64) * pages_stride
        num_blocks = gl.cdiv(end, BLOCK_N)
        for done in range(num_blocks):
            first = (num_blocks - 1 - done) * BLOCK_N
            inside = within < end - first
            page = gl.load(table + first // PAGE + within // PAGE, inside, other=0)
            at = (page.to(gl.int64) * (KV_HEADS * PAGE * DIM) + within % PAGE * DIM)[:, None] + d
            _fill(k_buffers, k_ready, k_free, count, keys + kv_head * PAGE * DIM, at, inside[:, None])
            if done == 0:  # after the first keys, whose buffer is free sooner
                for reader in gl.static_range(2):
                    pair = (first_pair + reader * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)))[:, None]
                    head = (first_row + pair // GROUP) * (HEADS + 2 * KV_HEADS) + kv_head * GROUP + pair % GROUP
                    mbarrier.wait(q_free.index(reader), (turn + 1) % 2)
                    source = qkv + head.to(gl.int64) * DIM + d
                    async_copy.async_copy_global_to_shared(q_buffers.index(reader), source, pair < length * GROUP)
                    async_copy.mbarrier_arrive(q_ready.index(reader), increment_count=False)
            _fill(v_buffers, v_ready, v_free, count, values + kv_head * PAGE * DIM, at, inside[:, None])
            count += 1


@gluon.jit
def _take(buffers, ready, count):
    mbarrier.wait(ready.index(count % STAGES), count // STAGES % 2)
    return buffers.index(count % STAGES)


@gluon.jit
def _softmax(scores, best, total, visible, FACTOR: gl.constexpr):
    """With `visible`, each row sees only the block's keys up to that index."""
    if visible is not None:
        n = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(n[None, :] <= visible[:, None], scores, float("-inf"))
    new_best = gl.maximum(best, gl.max(scores, 1) * FACTOR)
    weights = gl.exp2(scores * FACTOR - new_best[:, None])
    decay = gl.exp2(best - new_best)
    return weights, decay, new_best, total * decay + gl.sum(weights, 1)


@gluon.jit
def _as_operand(weights, acc, dtype: gl.constexpr):
    return gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, acc.type.layout, 2))


@gluon.jit
def _advance(memory, q, acc, weights, best, total, count, visible, FACTOR: gl.constexpr):
    """Score block `count`, and add the values of the block before it."""
    _, _, _, k_buffers, k_ready, k_free, v_buffers, v_ready, v_free = memory
    blank = gl.zeros(weights.shape, gl.float32, _product_layout(weights.shape[1]))
    scores = warpgroup_mma(q, _take(k_buffers, k_ready, count).permute((1, 0)), blank, use_acc=False, is_async=True)
    acc = warpgroup_mma(weights, _take(v_buffers, v_ready, count - 1), acc, is_async=True)
    scores = warpgroup_mma_wait(1, deps=(scores,))
    mbarrier.arrive(k_free.index(count % STAGES))
    new_weights, decay, best, total = _softmax(scores, best, total, visible, FACTOR)
    # This wait has already been satisfied. Its branch stops the assembler from moving the next one before the softmax.
    _take(v_buffers, v_ready, count - 1)
    acc, _ = warpgroup_mma_wait(0, deps=(acc, weights))
    mbarrier.arrive(v_free.index((count - 1) % STAGES))
    acc *= gl.convert_layout(decay, gl.SliceLayout(1, acc.type.layout))[:, None]
    return acc, _as_operand(new_weights, acc, q.dtype), best, total


@gluon.jit
def _read(
    memory, positions, tiles, out, num_items, READER: gl.constexpr,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, SCALE: gl.constexpr, BLOCK_N: gl.constexpr,
):  # fmt: skip
    q_buffers, q_ready, q_free, k_buffers, k_ready, k_free, v_buffers, v_ready, v_free = memory
    GROUP: gl.constexpr = HEADS // KV_HEADS
    FACTOR: gl.constexpr = SCALE * LOG2_E
    SCORES: gl.constexpr = _product_layout(BLOCK_N)
    RESULT: gl.constexpr = _product_layout(DIM)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    STORE: gl.constexpr = _copy_layout(DIM)
    q, count = q_buffers.index(READER), 0
    for turn in range(_count_turns(num_items)):
        kv_head, first_row, length, first_pair, start, end = _describe(tiles, positions, turn, KV_HEADS, GROUP)
        first_pair += READER * ROWS
        position = start + (first_pair + gl.arange(0, ROWS, BY_ROW)) // GROUP
        num_blocks = gl.cdiv(end, BLOCK_N)
        num_open = gl.minimum((start + first_pair // GROUP + 1) // BLOCK_N, num_blocks - 1)

        mbarrier.wait(q_ready.index(READER), turn % 2)
        blank = gl.zeros((ROWS, BLOCK_N), gl.float32, SCORES)
        scores = warpgroup_mma(q, _take(k_buffers, k_ready, count).permute((1, 0)), blank, use_acc=False)
        mbarrier.arrive(k_free.index(count % STAGES))
        best, total = gl.full((ROWS,), LOWEST, gl.float32, BY_ROW), gl.zeros((ROWS,), gl.float32, BY_ROW)
        weights, _, best, total = _softmax(scores, best, total, position - (num_blocks - 1) * BLOCK_N, FACTOR)
        acc = gl.zeros((ROWS, DIM), gl.float32, RESULT)
        weights = _as_operand(weights, acc, q.dtype)
        for done in range(1, num_blocks - num_open):
            visible = position - (num_blocks - 1 - done) * BLOCK_N
            acc, weights, best, total = _advance(memory, q, acc, weights, best, total, count + done, visible, FACTOR)
        for done in range(num_blocks - num_open, num_blocks):
            acc, weights, best, total = _advance(memory, q, acc, weights, best, total, count + done, None, FACTOR)
        count += num_blocks
        mbarrier.arrive(q_free.index(READER))
        acc = warpgroup_mma(weights, _take(v_buffers, v_ready, count - 1), acc)
        mbarrier.arrive(v_free.index((count - 1) % STAGES))

        acc *= gl.convert_layout(1 / total, gl.SliceLayout(1, RESULT))[:, None]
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
    BLOCK_N: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """DIM is 64 or 128, and PAGE divides BLOCK_N."""
    release_next(OVERLAP)
    dtype: gl.constexpr = qkv.dtype.element_ty
    q_buffers, q_ready, q_free = _allocate(dtype, 2, ROWS, DIM, 1)
    k_buffers, k_ready, k_free = _allocate(dtype, STAGES, BLOCK_N, DIM, 2)
    v_buffers, v_ready, v_free = _allocate(dtype, STAGES, BLOCK_N, DIM, 2)
    memory = (q_buffers, q_ready, q_free, k_buffers, k_ready, k_free, v_buffers, v_ready, v_free)
    wait_for_inputs(OVERLAP)
    gl.warp_specialize(
        [
            (_read, (memory, positions, tiles, out, num_items, 0, HEADS, KV_HEADS, DIM, SCALE, BLOCK_N)),
            (_read, (memory, positions, tiles, out, num_items, 1, HEADS, KV_HEADS, DIM, SCALE, BLOCK_N)),
            (_copy, (memory, qkv, keys, values, pages, slots, positions, tiles, num_items, pages_stride,
                     HEADS, KV_HEADS, DIM, PAGE, BLOCK_N)),
        ],
        [4, 4],
        [216, 72],
    )  # fmt: skip
