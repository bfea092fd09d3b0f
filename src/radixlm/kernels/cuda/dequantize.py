"""The layout of quantized matrices on a GPU, and the device functions that dequantize them in registers.

    8-bit codes   int32 [output, word], in the order of the columns. The KIND "sint8" is int8 with each code's top bit
                  flipped, which is how the int8 tensor cores read it.
    4-bit codes   int32 [output, run of 32 columns, 4]: nibble p + 4 h of word w is the run's column 8 p + 2 w + h
    scales        [output, group]: float32 for FP8, and the exponent's byte for FP4. For integers, a float32 whose
                  lowest byte is the zero point. Small groups that need no zero point keep 16-bit scales as they are.
                  A row of NVFP4 has its E4M3 bytes, padded to whole words, and then the row's own scale as a float32.
                  A row of Q4_K or Q5_K has its blocks' float16 scales, their minimums, and then 2 bytes a group.

With this 4-bit order, one mask extracts two adjacent columns, and a word holds exactly one thread's share of a tensor
core operand. NATIVE means that the GPU has FP8 conversions, as from sm_89. Inline PTX is used only with OVERLAP (Hopper
and later).
"""

import triton
import triton.language as tl

FP8_MAX = tl.constexpr(448.0)
BOOST = tl.constexpr(2.0**100)  # of the inputs that meet `as_tiny_floats`
_SCALE_PAIR = (  # (($2 & mask | powers) - $3) * $4
    "{{ .reg .b32 t; lop3.b32 t, $2, 0x000F000F, {0}, 0xEA; sub.rn.{1} t, t, $3; mul.rn.{1} t, t, $4; "
    "mov.b32 {{$0, $1}}, t; }}"
)
SCALE_BFLOAT16 = tl.constexpr(_SCALE_PAIR.format("0x43004300", "bf16x2"))
SCALE_FLOAT16 = tl.constexpr(_SCALE_PAIR.format("0x64006400", "f16x2"))


@triton.constexpr_function
def count_scale_words(num_inputs):
    """The 32-bit words of a row of NVFP4's scales."""
    return (num_inputs + 63) // 64 + 1


@triton.jit
def load_words(weight, rows, first, WIDTH: tl.constexpr, COUNT: tl.constexpr, STREAMS: tl.constexpr):
    """[row, run, 4]: COUNT words from `first` on, of rows that have WIDTH. With STREAMS, it may pass their end."""
    words = (first + tl.arange(0, COUNT))[None, :]
    at = weight + rows[:, None] * WIDTH + words
    if STREAMS:
        loaded = tl.load(at, (words < WIDTH) | (WIDTH % COUNT == 0), other=0, eviction_policy="evict_first")
    else:
        loaded = tl.load(at)
    return tl.reshape(loaded, (rows.shape[0], COUNT // 4, 4))


@triton.jit
def split_scales(stored, KIND: tl.constexpr):
    """Decode stored scales into float32 scales and int32 zero points."""
    if KIND == "fp8":
        return stored.to(tl.float32), 0
    elif stored.dtype.primitive_bitwidth == 16:
        return stored.to(tl.float32), tl.full(stored.shape, 8 if KIND == "int4" else 128, tl.int32)
    elif KIND == "fp4":
        return (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True), 0
    else:
        return (stored & -256).to(tl.float32, bitcast=True), stored & 255


@triton.jit
def _in_order(p0, p1, p2, p3):
    """Four of [row, ..., w, h] as [row, run, column]. No value leaves its thread."""
    NUM_RUNS: tl.constexpr = p0.shape[1] * p0.shape[2] // 4
    joined = tl.reshape(tl.join(tl.join(p0, p2), tl.join(p1, p3)), (p0.shape[0], NUM_RUNS, 8, 4))
    return tl.reshape(tl.permute(joined, (0, 1, 3, 2)), (p0.shape[0], NUM_RUNS, 32))


@triton.jit
def _join_bytes(b0, b1, b2, b3):
    """Four of [row, run, word] as [row, run, column]."""
    return tl.reshape(tl.join(tl.join(b0, b2), tl.join(b1, b3)), (b0.shape[0], b0.shape[1], 16))


@triton.jit
def as_tiny_floats(words, KIND: tl.constexpr, OVERLAP: tl.constexpr):
    """Reinterpret codes as float32 [row, run, column]. Also returns the factor that, times BOOST, gives their values.

    A code's bits, read as a float, are a subnormal number, which the GPU multiplies at full speed. So converting an
    integer costs one mask. A 4-bit code is not shifted within its half of the word, so it is 16 ** p times too large.
    """
    if KIND == "int4":
        upper = words.to(tl.uint32) >> 16
        if OVERLAP:  # the same; left to itself, the compiler shifts each nibble on its own
            upper = tl.inline_asm_elementwise("shr.u32 $0, $1, 16;", "=r,r", [words], tl.uint32, True, 1)
        both = tl.join(words.to(tl.uint32), upper)
        return _in_order(both & 0xF, both & 0xF0, both & 0xF00, both & 0xF000).to(tl.float32, bitcast=True), 2.0**49
    elif KIND == "int8" or KIND == "sint8":
        if KIND == "sint8":
            words ^= ~0x7F7F7F7F
        bits = _join_bytes(words & 255, words >> 8 & 255, words >> 16 & 255, words >> 24 & 255)
        return bits.to(tl.float32, bitcast=True), 2.0**49
    elif OVERLAP:
        b0, b1, b2, b3 = tl.inline_asm_elementwise(
            """{ .reg .b16 a, b, c, d; .reg .b32 p, q; mov.b32 {a, b}, $4;
            cvt.rn.f16x2.e4m3x2 p, a; cvt.rn.f16x2.e4m3x2 q, b; mov.b32 {a, b}, p; mov.b32 {c, d}, q;
            cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d; }""",
            "=f,=f,=f,=f,r", [words], (tl.float32, tl.float32, tl.float32, tl.float32), True, 1,
        )  # fmt: skip
        return _join_bytes(b0, b1, b2, b3), 1.0
    else:
        bits = _join_bytes(words << 24, words << 16, words << 8, words) >> 4 & ~0x780FFFFF
        return bits.to(tl.float32, bitcast=True), 2.0**20


@triton.jit
def _dequantize_pair(words, zero, scale, KIND: tl.constexpr, DTYPE: tl.constexpr, OVERLAP: tl.constexpr):
    """The weights of the lowest nibble in each half of a word: [row, ..., w, h].

    An integer is added to a 16-bit power of two by setting its lowest bits. An FP4 code's bits are a 16-bit float's.
    """
    IS_BF16: tl.constexpr = DTYPE.is_bf16()
    HALF: tl.constexpr = tl.bfloat16 if IS_BF16 else tl.float16
    POWERS: tl.constexpr = 0x43004300 if IS_BF16 else 0x64006400
    if KIND == "int4" and OVERLAP and not DTYPE.is_fp32():  # the same as below, in half the instructions
        scales = scale.to(HALF).to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001
        low, high = tl.inline_asm_elementwise(
            SCALE_BFLOAT16 if IS_BF16 else SCALE_FLOAT16, "=h,=h,r,r,r", [words, zero * 0x10001 | POWERS, scales],
            (HALF.value, HALF.value), True, 1,
        )  # fmt: skip
        return tl.join(low, high)
    else:
        if KIND == "int4":
            bits = words & 0x000F000F | POWERS
        else:
            bits = (words & 0x00070007) << (6 if IS_BF16 else 9) | (words & 0x00080008) << 12
        values = tl.join(bits.to(tl.int16), (bits >> 16).to(tl.int16)).to(HALF, bitcast=True)
        if KIND == "int4":
            values -= (zero | POWERS).to(tl.int16).to(HALF, bitcast=True)[:, :, :, None]
        else:
            values *= tl.full((1, 1, 1, 1), 2.0**126 if IS_BF16 else 2.0**14, HALF)
        return values.to(DTYPE) * scale.to(DTYPE)[:, :, :, None]


@triton.jit
def load_weights(
    weight, scales, rows, first, INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, NATIVE: tl.constexpr,
    BLOCK_K: tl.constexpr, DTYPE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """[row, BLOCK_K] of DTYPE, still without `scale_rows`. BLOCK_K divides INPUTS and `first`.

    NVFP4 has a GROUP of 32 here, and the two scales of each are loaded together. A K-quant's GROUP is its block.
    """
    N: tl.constexpr = rows.shape[0]
    HAS_MINS: tl.constexpr = KIND == "q4_k" or KIND == "q5_k"
    SPAN: tl.constexpr = 32 if HAS_MINS else min(GROUP & -GROUP, BLOCK_K)  # columns that surely share a scale
    groups = (first + tl.arange(0, BLOCK_K // SPAN) * SPAN) // GROUP
    if KIND == "nvfp4":
        pairs = scales.to(tl.pointer_type(tl.uint16)) + rows[:, None, None] * (2 * count_scale_words(INPUTS))
        pair, zero = tl.load(pairs + groups[None, :, None]), 0
        scale = from_fp8(pair.to(tl.uint8), "e4m3", tl.float32, False)
        later = from_fp8((pair >> 8).to(tl.uint8), "e4m3", tl.float32, False)
    elif HAS_MINS:  # the codes are first read as they are
        scale, zero = tl.full((N, BLOCK_K // SPAN, 1), 1.0, tl.float32), tl.zeros((N, BLOCK_K // SPAN, 1), tl.int32)
        later = scale
    else:
        stored = tl.load(scales + rows[:, None, None] * (INPUTS // GROUP) + groups[None, :, None])
        scale, zero = split_scales(stored, KIND)
        later = scale  # of the second half of a run
    if KIND == "fp8" or KIND == "int8" or KIND == "sint8" or KIND == "q5_k":
        at = weight.to(tl.pointer_type(tl.uint8)) + rows[:, None] * INPUTS + first + tl.arange(0, BLOCK_K)[None, :]
        codes = tl.reshape(tl.load(at), (N, BLOCK_K // SPAN, SPAN))
        if KIND == "sint8":
            codes ^= 128
        if KIND == "fp8":
            values = from_fp8(codes, "e4m3", tl.float32, NATIVE) * scale
        else:
            values = (_above(codes.to(tl.int32)) - _above(zero)) * scale
    else:
        CODES: tl.constexpr = "int4" if HAS_MINS else KIND
        w = load_words(weight, rows, first // 8, INPUTS // 8, BLOCK_K // 8, False)
        w = tl.reshape(w, (N, BLOCK_K // SPAN, SPAN // 8))
        values = _in_order(
            _dequantize_pair(w, zero, scale, CODES, DTYPE, OVERLAP),
            _dequantize_pair(w >> 4, zero, scale, CODES, DTYPE, OVERLAP),
            _dequantize_pair(w >> 8, zero, later, CODES, DTYPE, OVERLAP),
            _dequantize_pair(w >> 12, zero, later, CODES, DTYPE, OVERLAP),
        )
    if HAS_MINS:
        NUM_BLOCKS: tl.constexpr = INPUTS // GROUP
        row = scales + rows[:, None, None] * (2 * NUM_BLOCKS + INPUTS // 32)
        by_group = tl.load(row + 2 * NUM_BLOCKS + first // 32 + tl.arange(0, BLOCK_K // 32)[None, :, None])
        both = by_group.to(tl.int16, bitcast=True)
        step = tl.load(row + groups[None, :, None]).to(tl.float32) * (both & 255).to(tl.float32)
        least = tl.load(row + NUM_BLOCKS + groups[None, :, None]).to(tl.float32) * (both >> 8).to(tl.float32)
        values = values.to(tl.float32) * step - least
    return tl.reshape(values.to(DTYPE), (N, BLOCK_K))


@triton.jit
def scale_rows(y, scales, rows, INPUTS: tl.constexpr, KIND: tl.constexpr):
    """Apply NVFP4's second scale to y, [row, ...]. Without it the weights are exact in 16 bits, so it comes last."""
    if KIND == "nvfp4":
        at = scales.to(tl.pointer_type(tl.float32)) + (rows + 1) * count_scale_words(INPUTS) - 1
        return y.to(tl.float32) * tl.load(at)[:, None]
    else:
        return y


@triton.jit
def _above(integers):
    """2 ** 23 + each, as float32. It is cheaper than a conversion."""
    return (integers | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def from_fp8(codes, FORMAT: tl.constexpr, DTYPE: tl.constexpr, NATIVE: tl.constexpr):
    """Convert FP8 codes, given as uint8, to DTYPE."""
    if FORMAT == "e5m2":
        return (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(DTYPE)
    elif NATIVE:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(DTYPE)
    else:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        return (bits.to(tl.float16, bitcast=True) * 256).to(DTYPE)


@triton.jit
def from_cache(x, DTYPE: tl.constexpr):
    """Convert loaded keys or values to DTYPE if they are FP8. Without NATIVE, an E4M3 cache is typed as uint8."""
    if x.dtype.primitive_bitwidth > 8:
        return x
    else:
        FORMAT: tl.constexpr = "e5m2" if x.dtype == tl.float8e5 else "e4m3"
        return from_fp8(x.to(tl.uint8, bitcast=True), FORMAT, DTYPE, x.dtype != tl.uint8)


@triton.jit
def to_cache(x, cache):
    DTYPE: tl.constexpr = cache.dtype.element_ty
    if DTYPE.primitive_bitwidth > 8:
        return x
    else:
        FORMAT: tl.constexpr = "e5m2" if DTYPE.is_fp8e5() else "e4m3"
        return to_fp8(x.to(tl.float32), FORMAT, DTYPE.is_fp8()).to(DTYPE, bitcast=True)


@triton.jit
def to_fp8(x, FORMAT: tl.constexpr, NATIVE: tl.constexpr):
    """Float32 to uint8: the nearest finite value."""
    if NATIVE and FORMAT == "e4m3":
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        LOST: tl.constexpr = 20 if FORMAT == "e4m3" else 21  # bits of the fraction
        size = tl.minimum(tl.abs(x), FP8_MAX if FORMAT == "e4m3" else 57344.0)
        bits = (size * (2.0**-120 if FORMAT == "e4m3" else 2.0**-112)).to(tl.int32, bitcast=True)
        rounded = (bits + ((1 << LOST - 1) - 1) + (bits >> LOST & 1)) >> LOST
        return (rounded | x.to(tl.int32, bitcast=True) >> 24 & 128).to(tl.uint8)
