"""The formats of packed matrices on a CPU, as a table. `packing` writes them and `jit/microkernel.py` reads them.

A matrix is [panel][block]. A panel has 32 outputs, and a block is a header and some groups of 32 inputs each. The
number of groups in a block is an argument of the kernels, so one compiled kernel serves every size of a checkpoint's
groups. A gated matrix has 16 outputs of each of its halves in a panel, so that the gate is applied as soon as the sums
are done.

    a block's header   [output] scales, then [output] int8 zeros or [output] minimums, if the format has them
    a group's header   [scale][output] scales, if the format has them. With two, each is for 16 inputs. Then
                       [output] minimums, if it has them
    floats and FP8     [input][output]
    8-bit integers     [pair of inputs][output][2] bytes
    4 to 6-bit codes   [word][output][2] 16-bit words, each with the bits of several pairs: see `BIT_FIELDS`

A core reads several streams of memory faster than it reads one. So 16-bit floats are split over four planes, each a
whole [panel][block]: plane p has the inputs p, p + 4, p + 8 and so on. The other formats have one plane.
"""

from typing import NamedTuple

from radixlm.kernels.cpu.arguments import BITS, GROUP, PANEL, Element
from radixlm.kernels.quantized import IQ4_VALUES

FLOAT_ELEMENTS = ("float32", "bfloat16", "float16")
FP4_LEVELS = (0, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 24, 0)  # twice each value, plus 12
INT4_OFFSET = 8  # added to a 4-bit weight, so that it is stored without a sign
# By the bits of a code: where each of some consecutive pairs is in the words that they share, as (word, first bit,
# number of bits) from the code's lowest bits up. Most codes are in one piece, which a shift and a mask extract.
BIT_FIELDS: dict[int, list[list[tuple[int, int, int]]]] = {
    4: [[(0, first, 4)] for first in (0, 4, 8, 12)],
    5: [*([(word, first, 5)] for word in range(5) for first in (0, 5, 11)), [(word, 10, 1) for word in range(5)]],
    6: [*([(word, at, 6)] for word in range(3) for at in (0, 10)), [(0, 6, 4), (2, 6, 2)], [(1, 6, 4), (2, 8, 2)]],
}


class PanelFormat(NamedTuple):
    """A weight is (its code's level - zero) * unit * its group's scale * its block's scale, less any minimum."""

    bits: int
    is_integer: bool = True  # whether its levels are multiplied as integers
    zero: int | None = 0  # None: it is in each block's header
    levels: tuple[int, ...] | None = None  # by code, if they are not the codes themselves
    unit: float = 1.0
    group_scale: Element | None = None
    num_scales: int = 1  # in a group
    block_scale: Element | None = None
    has_mins: bool = False  # of the same types as the scales

    @property
    def num_planes(self) -> int:
        return 4 if self.bits == 16 else 1

    @property
    def block_header_bytes(self) -> int:
        return (
            PANEL * ((1 + self.has_mins) * BITS[self.block_scale] // 8 + (self.zero is None)) if self.block_scale else 0
        )

    @property
    def group_header_bytes(self) -> int:
        return PANEL * (self.num_scales + self.has_mins) * BITS[self.group_scale] // 8 if self.group_scale else 0

    @property
    def group_bytes(self) -> int:
        """With its header, in each plane."""
        return self.group_header_bytes + PANEL * GROUP * self.bits // (8 * self.num_planes)

    @property
    def staged_words(self) -> int:
        """The 32-bit words of one group of one row of activations, staged for such weights."""
        return GROUP // 2 + 1 + self.num_scales if self.is_integer else GROUP


FP4 = PanelFormat(4, zero=12, levels=FP4_LEVELS, unit=0.5)
IQ4 = PanelFormat(4, zero=127, levels=tuple(value + 127 for value in IQ4_VALUES), block_scale="float16")
K_QUANT = PanelFormat(4, group_scale="byte", block_scale="float16", has_mins=True)
FORMATS: dict[Element, PanelFormat] = {
    **{element: PanelFormat(BITS[element], is_integer=False) for element in FLOAT_ELEMENTS},
    # What --quantization makes of floats.
    "int8": PanelFormat(8, group_scale="bfloat16"),
    "int4": PanelFormat(4, zero=INT4_OFFSET, group_scale="bfloat16"),
    # The rest hold what a quantized checkpoint does, with its scales in their own type.
    "fp4": FP4._replace(group_scale="e8m0"),
    "nvfp4": FP4._replace(group_scale="e4m3", num_scales=2, block_scale="float32"),
    "q5_0": PanelFormat(5, zero=16, block_scale="float16"),
    "q4_k": K_QUANT,
    "q5_k": K_QUANT._replace(bits=5),
    "q6_k": K_QUANT._replace(bits=6, zero=32, num_scales=2, has_mins=False),
    "iq4_nl": IQ4,
    "iq4_xs": IQ4._replace(group_scale="byte"),
    **{
        f"{name}_{scale}": form._replace(block_scale=scale)
        for scale in FLOAT_ELEMENTS
        for name, form in {
            "int8": PanelFormat(8),
            "int4": PanelFormat(4, zero=INT4_OFFSET),
            "affine8": PanelFormat(8, zero=None),
            "affine4": PanelFormat(4, zero=None),
            "fp8": PanelFormat(8, is_integer=False, unit=256.0),  # `widen_fp8` leaves a code 256 times too small
        }.items()
    },
}
