"""Device functions that several Triton kernels share, including programmatic dependent launch (PDL).

With OVERLAP, which is set on Hopper and later, a kernel starts while earlier ones still run, and prefetches its
weights. Before `wait_for_inputs` it must write nothing. It may read only what was complete before the step's embedding
kernel: weights, `Tables`, `Rows`, RoPE's angles and the work lists. At least one program of every kernel must wait.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


@triton.jit
def release_next(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_wait()


@triton.jit
def prefetch(pointers, wanted, num_bytes, OVERLAP: tl.constexpr):
    """Ask for `num_bytes`, a multiple of 16, at each pointer to be brought into the L2 cache."""
    if OVERLAP:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r",
            [pointers.to(tl.int64), tl.where(wanted, num_bytes, 0)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def finish_product(y, OVERLAP: tl.constexpr):
    """Force a wait for a loop's `tl.dot` whose first operand is in registers, with a dummy read of its result.

    On Hopper, Triton lets the wgmma run into the next iteration, and `ptxas` before 13.3 lets that iteration overwrite
    the operand (triton-lang/triton#9433). The result is then occasionally wrong.
    """
    if OVERLAP:
        y = tl.inline_asm_elementwise("", "=f,0", [y], tl.float32, False, 1)
    return y


@triton.jit
def is_last(counter, count):
    """Whether this is the last of `count` programs to arrive. The last one resets the counter for the next kernel.

    It may then read what the others stored, if it bypasses its L1 cache with `cache_modifier=".cg"`.
    """
    tl.debug_barrier()  # all threads have stored before one of them announces it
    last = tl.atomic_add(counter, 1, sem="acq_rel") == count - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def softplus(x):
    small = tl.exp(-tl.abs(x))  # 1 + small would round away the time steps of the heads that remember longest
    return tl.maximum(x, 0.0) + tl.where(small < 3e-3, small - 0.5 * small * small, tl.log(1 + small))


@triton.jit
def activate(x, KIND: tl.constexpr):
    if KIND == "silu":
        return x * tl.sigmoid(x)
    elif KIND == "relu2":
        return tl.maximum(x, 0.0) * x
    elif KIND == "gelu_tanh":
        return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        return 0.5 * x * (1 + tl.erf(0.7071067811865476 * x))


@triton.jit
def gated(a, b, GATE: tl.constexpr):
    return activate(a, GATE) * b
