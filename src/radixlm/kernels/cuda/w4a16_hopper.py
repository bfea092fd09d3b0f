"""Products of 4-bit weights and 16-bit activations on Hopper, in Gluon. `w4a16_layout.py` gives the layout.

They compute weight @ x.T, because only the tensor cores' first operand can come from registers. A program dequantizes
one chunk while they multiply the chunk before it, and several programs on a multiprocessor fill each other's gaps.

A dense layer is one expert, whose pairs are the rows of x. An expert has HEIGHT outputs, of which OUTPUTS are stored.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma, warpgroup_mma_wait

from radixlm.kernels.cuda.attention_hopper import async_load
from radixlm.kernels.cuda.common import activate, gated, release_next, wait_for_inputs


@gluon.constexpr_function
def _write_dequantization(kind, dtype):
    """PTX from a word of codes ($4), its two rows' scales ($5) and their zero points ($6) to four pairs of weights."""
    pair = "bf16x2" if dtype == gl.bfloat16 else "f16x2"
    text = "{ .reg .b32 t, s0, s1, z0, z1; .reg .b16 a, b; "
    text += "mov.b32 {a, b}, $5; mov.b32 s0, {a, a}; mov.b32 s1, {b, b}; "
    text += "mov.b32 {a, b}, $6; mov.b32 z0, {a, a}; mov.b32 z1, {b, b}; "
    for i in range(4):
        if kind == "int4":
            magic = 0x43004300 if dtype == gl.bfloat16 else 0x64006400
            text += f"shr.b32 t, $4, {4 * i}; lop3.b32 t, t, 0x000F000F, {magic}, 0xEA; sub.rn.{pair} t, t, z{i % 2}; "
        elif i < 3:
            text += f"shf.r.wrap.b32 t, $4, $4, {3 * i}; and.b32 t, t, 0x81C081C0; "
        else:  # one multiplication shifts the remaining bits by 2, 7 and 12 places, without a carry
            text += "and.b32 t, $4, 0x001B001B; mul.lo.u32 t, t, 0x1084; and.b32 t, t, 0x81C081C0; "
        text += f"mul.rn.{pair} ${i}, t, s{i % 2}; "
    return text + "}"


@gluon.constexpr_function
def count_scale_words(kind, num_columns):
    """Of the whole records in so many columns of a strip."""
    return num_columns // 128 * 16 if kind == "int4" else num_columns // (4 if kind == "nvfp4" else 8)


@gluon.jit
def find_record(chunk, KIND: gl.constexpr):
    """Where a chunk's scales begin in its strip's, in words."""
    return chunk // 2 * 16 if KIND == "int4" else chunk * count_scale_words(KIND, 64)


@gluon.jit
def split_record(record):
    """The first and last words of `record`, which is [strip, thread or g, 1 or 2]."""
    if record.shape[2] == 1:
        first = gl.reshape(record, (record.shape[0], record.shape[1]))
        return first, first
    else:
        return gl.split(record)


@gluon.jit
def dequantize(words, first, last, step, KIND: gl.constexpr, DTYPE: gl.constexpr):
    """Four pairs of weights for each of `words`. `step` is a word's index in its chunk; the others are its record."""
    scales, zeros = first.to(gl.uint32), last.to(gl.uint32)
    if KIND == "fp4":
        scales = gl.where(step < 2, scales, scales >> 8 | scales << 24) & 0x7F807F80
    elif KIND == "nvfp4":
        scales = gl.where(step < 2, scales, zeros)
        scales = gl.where(step % 2 == 0, scales, scales >> 8 | scales << 24) & 0x0FF00FF0 | 0x70007000
    return gl.inline_asm_elementwise(
        _write_dequantization(KIND, DTYPE), "=r,=r,=r,=r,r,r,r", [words, scales, zeros],
        (gl.uint32, gl.uint32, gl.uint32, gl.uint32), True, 1,
    )  # fmt: skip


@gluon.jit
def find_rows(strips, n, HALF: gl.constexpr, GATE: gl.constexpr):
    """The index in `bias` and `factors` of row n of a strip."""
    return strips * 16 + n if GATE is None else strips * 8 + n % 8 + n // 8 * HALF


@gluon.jit
def apply_gate(a, b, GATE: gl.constexpr, CLAMP: gl.constexpr):
    """CLAMP is a `ClampedGate`, or None."""
    if CLAMP is None:
        return gated(a, b, GATE)
    else:
        a, b = gl.minimum(a, CLAMP[0]), gl.minimum(gl.maximum(b, -CLAMP[0]), CLAMP[0])
        return a * (b + CLAMP[2]) / (1 + gl.exp(-CLAMP[1] * a))


@gluon.constexpr_function
def _copy_layout(width, count, num_warps):
    """For copies of rows of `width`, `count` elements at a time."""
    across = min(width // count, 32)
    return gl.BlockedLayout([1, count], [32 // across, across], [num_warps, 1], [1, 0])


@gluon.constexpr_function
def _record_layout(num_strips, kind, num_warps):
    """Of [strip, g and word]. The four lanes of one g hold the same words."""
    num_words = 1 if kind == "fp4" else 2
    warps = [[1 << i, 0] for i in range(num_warps.bit_length() - 1)]
    registers = [[0, 1]] * (num_words - 1) + [[1 << i, 0] for i in range(len(warps), num_strips.bit_length() - 1)]
    lanes = [[0, 0], [0, 0]] + [[0, num_words << i] for i in range(3)]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [num_strips, 8 * num_words])


@gluon.jit
def _dequantize_chunk(words, record, KIND: gl.constexpr, DTYPE: gl.constexpr):
    """[row, 64] from codes as [strip, 128] and scales as [strip, word]. No value leaves its thread."""
    STRIPS: gl.constexpr = words.shape[0]
    LANES: gl.constexpr = gl.BlockedLayout([1, 1, 1, 4], [1, 8, 4, 1], [gl.num_warps(), 1, 1, 1], [3, 2, 1, 0])
    BY_G: gl.constexpr = gl.SliceLayout(2, gl.SliceLayout(3, LANES))
    step = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, LANES))))[None, None, None, :]
    words = gl.convert_layout(gl.reshape(words, (STRIPS, 8, 4, 4)), LANES, assert_trivial=True)
    first, last = split_record(gl.reshape(record, (STRIPS, 8, record.shape[1] // 8)))
    first = gl.convert_layout(first, BY_G, assert_trivial=True)[:, :, None, None]
    last = gl.convert_layout(last, BY_G, assert_trivial=True)[:, :, None, None]
    p0, p1, p2, p3 = dequantize(words, first, last, step, KIND, DTYPE)
    pairs = gl.join(gl.join(p0, p1), gl.join(p2, p3))
    w = gl.join(pairs.to(gl.uint16), (pairs >> 16).to(gl.uint16)).to(DTYPE, bitcast=True)
    return gl.reshape(gl.permute(w, (0, 4, 1, 3, 5, 2, 6)), (16 * STRIPS, 64))


@gluon.jit
def _multiply(buffers, stage, acc, NUM_CHUNKS: gl.constexpr, KIND: gl.constexpr):
    """Start the products of a stage's first chunks."""
    codes, scales, inputs = buffers[0].index(stage), buffers[1].index(stage), buffers[2].index(stage)
    RECORD: gl.constexpr = _record_layout(codes.shape[0], KIND, gl.num_warps())
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    for chunk in gl.static_range(NUM_CHUNKS):
        words = codes.slice(128 * chunk, 128, 1).load(_copy_layout(128, 4, gl.num_warps()))
        record = scales.slice(count_scale_words(KIND, 64 * chunk), RECORD.shape[1], 1).load(RECORD)
        w = gl.convert_layout(_dequantize_chunk(words, record, KIND, inputs.dtype), OPERAND, assert_trivial=True)
        acc = warpgroup_mma(w, inputs.slice(64 * chunk, 64, 1).permute((1, 0)), acc, is_async=True)
    return acc


@gluon.jit
def _point(
    table, first_strip, last_strip, STRIPS: gl.constexpr, STRIDE: gl.constexpr, WIDTH: gl.constexpr,
    GIVEN: gl.constexpr = None,
):  # fmt: skip
    """Pointers to the first WIDTH words of each strip, in the GIVEN layout. Those past the last strip repeat it."""
    LAYOUT: gl.constexpr = _copy_layout(WIDTH, 4, gl.num_warps()) if GIVEN is None else GIVEN
    strips = gl.minimum(first_strip + gl.arange(0, STRIPS, gl.SliceLayout(1, LAYOUT)), last_strip)
    return table + strips.to(gl.int64)[:, None] * STRIDE + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _copy_weights(buffers, sources, stage, chunk, KIND: gl.constexpr):
    """Start to copy a block from `chunk` on."""
    async_load(buffers[0].index(stage), sources[0] + 128 * chunk)
    async_load(buffers[1].index(stage), sources[1] + find_record(chunk, KIND))


@gluon.jit
def _copy_inputs(buffers, sources, stage, chunk):
    """Unused rows become zeros. To repeat the last row instead would take up to twice as long."""
    async_load(buffers[2].index(stage), sources[2] + 64 * chunk, sources[3])


@gluon.jit
def _sum_products(
    x, weight, scales, members, num_members, first_strip, last_strip, split, INPUTS: gl.constexpr, KIND: gl.constexpr,
    PAIRS_PER_ROW: gl.constexpr, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr,
    STAGES: gl.constexpr, SPLITS: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """float32 [BLOCK_N, BLOCK_M], over one of SPLITS shares of the inputs, which has BLOCK_K at least.

    If BLOCK_K does not divide the share, the second block overlaps the first, of which only the rest is multiplied.
    """
    STRIPS: gl.constexpr = BLOCK_N // 16
    SHARE: gl.constexpr = INPUTS // SPLITS
    NUM_BLOCKS: gl.constexpr = (SHARE + BLOCK_K - 1) // BLOCK_K
    CHUNKS: gl.constexpr = BLOCK_K // 64
    OVERLAPPED: gl.constexpr = NUM_BLOCKS * CHUNKS - SHARE // 64
    SCALE_WORDS: gl.constexpr = count_scale_words(KIND, max(BLOCK_K, 128) if KIND == "int4" else BLOCK_K)
    ROWS: gl.constexpr = _copy_layout(BLOCK_K, 8, gl.num_warps())
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    IS_DENSE: gl.constexpr = not members.dtype.is_ptr()
    m, k = gl.arange(0, BLOCK_M, gl.SliceLayout(1, ROWS)), gl.arange(0, BLOCK_K, gl.SliceLayout(0, ROWS))
    rows = _find_pairs(members, num_members, m) // PAIRS_PER_ROW
    scales += split * count_scale_words(KIND, SHARE)
    sources = (
        _point(weight + split * 2 * SHARE, first_strip, last_strip, STRIPS, 2 * INPUTS, 2 * BLOCK_K),
        _point(scales, first_strip, last_strip, STRIPS, count_scale_words(KIND, INPUTS), SCALE_WORDS),
        x + split * SHARE + rows.to(gl.int64)[:, None] * INPUTS + k[None, :],
        (m < num_members)[:, None],
    )
    buffers = (
        gl.allocate_shared_memory(gl.int32, (STAGES, STRIPS, 2 * BLOCK_K), PLAIN),
        gl.allocate_shared_memory(gl.int32, (STAGES, STRIPS, SCALE_WORDS), PLAIN),
        gl.allocate_shared_memory(x.dtype.element_ty, (STAGES, BLOCK_M, BLOCK_K), gl.NVMMASharedLayout(128, 16, 2)),
    )
    # The weights need neither the previous kernel's result nor the rows' numbers, so they go first.
    for block in gl.static_range(min(STAGES - 1, NUM_BLOCKS) if IS_DENSE else 1):
        _copy_weights(buffers, sources, block, max(block * CHUNKS - OVERLAPPED, 0), KIND)
    if IS_DENSE:
        wait_for_inputs(OVERLAP)
    for block in gl.static_range(STAGES - 1):
        if block < NUM_BLOCKS:
            if block > 0 and not IS_DENSE:
                _copy_weights(buffers, sources, block, block * CHUNKS - OVERLAPPED, KIND)
            _copy_inputs(buffers, sources, block, max(block * CHUNKS - OVERLAPPED, 0))
        async_copy.commit_group()

    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BLOCK_M, 16])
    state = (gl.zeros((BLOCK_N, BLOCK_M), gl.float32, SUMS), gl.to_tensor(0), gl.to_tensor(STAGES - 1))
    if OVERLAPPED:
        state = _advance(buffers, sources, state, (STAGES - 1) * CHUNKS - OVERLAPPED, SHARE, CHUNKS - OVERLAPPED, KIND)
    for block in range(STAGES - 1 + (OVERLAPPED > 0), STAGES - 1 + NUM_BLOCKS):
        state = _advance(buffers, sources, state, block * CHUNKS - OVERLAPPED, SHARE, CHUNKS, KIND)
    return state[0]


@gluon.jit
def _advance(buffers, sources, state, ahead, SHARE: gl.constexpr, NUM_CHUNKS: gl.constexpr, KIND: gl.constexpr):
    """Multiply a stage, and meanwhile refill the one before it from chunk `ahead` on."""
    STAGES: gl.constexpr = buffers[0].shape[0]
    acc, stage, previous = state
    async_copy.wait_group(STAGES - 2)
    started = _multiply(buffers, stage, acc, NUM_CHUNKS, KIND)
    # The first test is a constant. Without it a short loop leaves a copy that is never run, which crashes Triton 3.6.
    if (STAGES - 1) * buffers[2].shape[2] < SHARE and ahead < SHARE // 64:
        _copy_weights(buffers, sources, previous, ahead, KIND)
        _copy_inputs(buffers, sources, previous, ahead)
    async_copy.commit_group()
    acc = warpgroup_mma_wait(0, deps=(started,))  # none may run into the next iteration: see `finish_product`
    return acc, gl.where(stage == STAGES - 1, 0, stage + 1), stage


@gluon.jit
def _find_pairs(members, num_members, m):
    """`members` is a list of pairs, or the first of consecutive rows. Past its end they repeat the last one."""
    if members.dtype.is_ptr():
        return gl.load(members + gl.minimum(m, num_members - 1))
    else:
        return members + gl.minimum(m, num_members - 1)


@gluon.jit
def _compute_tile(
    operands, members, num_members, expert, block,
    EXPERTS: gl.constexpr, INPUTS: gl.constexpr, OUTPUTS: gl.constexpr, HEIGHT: gl.constexpr, KIND: gl.constexpr,
    PAIRS_PER_ROW: gl.constexpr, GATE: gl.constexpr, ACTIVATION: gl.constexpr, CLAMP: gl.constexpr, ADD: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, STAGES: gl.constexpr, SPLITS: gl.constexpr,
    OVERLAP: gl.constexpr, factors, bias, input_weights,
):  # fmt: skip
    x, weight, scales, out = operands
    STRIPS: gl.constexpr = HEIGHT // (16 if GATE is None else 8)
    first_strip, last_strip = expert * STRIPS + block * (BLOCK_N // 16), (expert + 1) * STRIPS - 1
    split = gl.program_id(0) % SPLITS
    y = _sum_products(
        x, weight, scales, members, num_members, first_strip, last_strip, split, INPUTS, KIND, PAIRS_PER_ROW,
        BLOCK_M, BLOCK_N, BLOCK_K, STAGES, SPLITS, OVERLAP,
    )  # fmt: skip
    SUMS: gl.constexpr = y.type.layout
    n = gl.arange(0, BLOCK_N, gl.SliceLayout(1, SUMS))
    rows = find_rows(gl.minimum(first_strip + n // 16, last_strip), n % 16, EXPERTS * HEIGHT, GATE)
    if factors is not None:
        y *= gl.load(factors + rows)[:, None]
    if input_weights is not None:
        ours = _find_pairs(members, num_members, gl.arange(0, BLOCK_M, gl.SliceLayout(0, SUMS)))
        y *= gl.load(input_weights + ours)[None, :]
    if bias is not None:
        y += gl.load(bias + rows, split == 0, 0.0).to(gl.float32)[:, None]
    if ACTIVATION is not None:
        y = activate(y, ACTIVATION)
    if GATE is None:
        z = gl.permute(y, (1, 0))
    else:
        a, b = gl.split(gl.permute(gl.reshape(y, (BLOCK_N // 16, 2, 8, BLOCK_M)), (3, 0, 2, 1)))
        z = gl.reshape(apply_gate(a, b, GATE, CLAMP), (BLOCK_M, BLOCK_N // 2))
    STORE: gl.constexpr = _copy_layout(z.shape[1], 8, gl.num_warps())
    m = gl.arange(0, BLOCK_M, gl.SliceLayout(1, STORE))
    column = block * z.shape[1] + gl.arange(0, z.shape[1], gl.SliceLayout(0, STORE))[None, :]
    pairs = _find_pairs(members, num_members, m).to(gl.int64)[:, None]
    target = out + (pairs * SPLITS + split) * OUTPUTS + column
    inside = (m < num_members)[:, None] & (column < OUTPUTS)
    if ADD:
        gl.store(target, gl.load(target, inside).to(gl.float32) + gl.convert_layout(z, STORE), inside)
    else:
        gl.store(target, gl.convert_layout(z.to(out.dtype.element_ty), STORE), inside)


@gluon.jit
def _add(a, b):
    return a + b


@gluon.jit
def strip_matmul(
    x, weight, scales, factors, bias, out, num_rows, members, counts, input_weights,
    EXPERTS: gl.constexpr, INPUTS: gl.constexpr, OUTPUTS: gl.constexpr, HEIGHT: gl.constexpr, KIND: gl.constexpr,
    PAIRS_PER_ROW: gl.constexpr, GATE: gl.constexpr, ACTIVATION: gl.constexpr, CLAMP: gl.constexpr, ADD: gl.constexpr,
    BLOCK_E: gl.constexpr, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, STAGES: gl.constexpr,
    SPLITS: gl.constexpr, HALVES: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """A dense layer as in `matmul.matmul`, or with `members` and `counts` experts as in `moe_matmul.grouped_matmul`.

    With SPLITS above 1, `out` has that many partial sums for each row. With HALVES, a tile that is at most half full
    is computed as one of half the rows.
    """
    release_next(OVERLAP)
    STRIPS: gl.constexpr = HEIGHT // (16 if GATE is None else 8)
    NUM_BLOCKS: gl.constexpr = (16 * STRIPS + BLOCK_N - 1) // BLOCK_N
    index = gl.program_id(0) // SPLITS
    if members is None:
        # Programs that run together cover a band of rows, so that both operands stay in the L2 cache. With few rows it
        # is better that the last tile's programs, which may be shorter, come last.
        band = gl.where(num_rows > 4 * BLOCK_M, 16, 1)
        lowest, within = index // (band * NUM_BLOCKS) * band, index % (band * NUM_BLOCKS)
        height = gl.minimum(gl.cdiv(num_rows, BLOCK_M) - lowest, band)
        expert, block, first = 0, within // height, (lowest + within % height) * BLOCK_M
        ours, num_members = first, num_rows - first
    else:
        tile, block = index // NUM_BLOCKS, index % NUM_BLOCKS
        wait_for_inputs(OVERLAP)
        experts = gl.arange(0, BLOCK_E, gl.BlockedLayout([BLOCK_E // 32], [32], [gl.num_warps()], [0]))
        sizes = gl.load(counts + experts, experts < EXPERTS, other=0)
        num_tiles = (sizes + BLOCK_M - 1) // BLOCK_M
        is_before = gl.associative_scan(num_tiles, 0, _add) <= tile
        expert, first = gl.sum(is_before.to(gl.int32)), (tile - gl.sum(gl.where(is_before, num_tiles, 0))) * BLOCK_M
        ours, num_members = members + expert * num_rows + first, gl.sum(gl.where(experts == expert, sizes, 0)) - first
    if num_members <= 0:
        return
    for half in gl.static_range(1 + HALVES):
        if not HALVES or (num_members <= BLOCK_M // 2) == half:
            _compute_tile(
                (x, weight, scales, out), ours, num_members, expert, block,
                EXPERTS, INPUTS, OUTPUTS, HEIGHT, KIND, PAIRS_PER_ROW, GATE, ACTIVATION, CLAMP, ADD,
                BLOCK_M >> half, BLOCK_N, BLOCK_K, STAGES, SPLITS, OVERLAP, factors, bias, input_weights,
            )  # fmt: skip


@gluon.jit
def expand_strips(
    weight, scales, factors, out, INPUTS: gl.constexpr, HEIGHT: gl.constexpr, KIND: gl.constexpr, GATE: gl.constexpr,
    STRIPS: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """As `quant_matmul.expand`. A program takes one chunk of STRIPS strips."""
    LAST: gl.constexpr = HEIGHT // (16 if GATE is None else 8) - 1
    RECORD: gl.constexpr = _record_layout(STRIPS, KIND, gl.num_warps())
    STORE: gl.constexpr = _copy_layout(64, 8, gl.num_warps())
    chunk, first = gl.program_id(0), gl.program_id(1) * STRIPS
    words = gl.load(_point(weight + 128 * chunk, first, LAST, STRIPS, 2 * INPUTS, 128))
    scales += find_record(chunk, KIND)
    record = gl.load(_point(scales, first, LAST, STRIPS, count_scale_words(KIND, INPUTS), RECORD.shape[1], RECORD))
    w = gl.convert_layout(_dequantize_chunk(words, record, KIND, out.dtype.element_ty), STORE)
    n = gl.arange(0, 16 * STRIPS, gl.SliceLayout(1, STORE))[:, None]
    rows = find_rows(gl.minimum(first + n // 16, LAST), n % 16, HEIGHT, GATE)
    if factors is not None:
        w *= gl.load(factors + rows)
    wait_for_inputs(OVERLAP)
    gl.store(out + rows.to(gl.int64) * INPUTS + 64 * chunk + gl.arange(0, 64, gl.SliceLayout(0, STORE))[None, :], w)
