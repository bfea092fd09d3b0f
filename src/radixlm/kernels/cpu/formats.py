"""The formats of packed matrices on a CPU, as a table. `packing` writes them and `jit/microkernel.py` reads them.

A matrix is [panel][group]. A panel has 32 outputs, and a group has 32 inputs. A gated matrix has 16 outputs of each of
its halves in a panel, so that the gate is applied as soon as the sums are done. Consecutive groups form blocks, whose
headers follow all the groups as [panel][block]. The size of a block is an argument of the kernels, so one compiled
kernel serves every size of a checkpoint's groups.

    a block's header   [output] scales, then [output] int8 zeros or [output] minimums, if the format has them
    a group's header   [scale][output] scales, if the format has them. With two, each is for 16 inputs. Then
                       [output] minimums, if it has them
    floats and FP8     [input][output]
    8-bit integers     [pair of inputs][output][2] bytes
    4 to 6-bit codes   [word][output] 32-bit words, each with bits of several packs: see `BIT_FIELDS`

Integer weights multiply inputs that are rounded to 16 or 8 bits. A pack is the 2 or 4 consecutive inputs that fill a
32-bit word, and a word of codes has a lane of the same width for each of them.

A core reads four streams of memory about 1.5 times as fast as it reads one, so the groups are split over four planes.
Of 16-bit floats, plane p has the inputs p, p + 4, p + 8 and so on of every group. Of a quantized matrix it has the
whole groups with those numbers, counted through all the panels. Float32 has one plane.
"""

from typing import NamedTuple

from radixlm.kernels.cpu.arguments import BITS, GROUP, PANEL, Element
from radixlm.kernels.quantized import IQ4_VALUES

FLOAT_ELEMENTS = ("float32", "bfloat16", "float16")
FP4_LEVELS = (0, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 24, 0)  # twice each value, plus 12
INT4_OFFSET = 8  # added to a 4-bit weight, so that it is stored without a sign
# By the bits of an input and of a code: where each of some consecutive packs is in the lanes of the words that they
# share, as (word, first bit, number of bits) from the code's lowest bits up. Most codes are in one piece.
BIT_FIELDS: dict[tuple[int, int], list[list[tuple[int, int, int]]]] = {
    (16, 4): [[(0, first, 4)] for first in (0, 4, 8, 12)],
    (8, 4): [[(0, first, 4)] for first in (0, 4)],
    (8, 5): [
        *([(word, 0, 5)] for word in range(5)),
        *([(word, 5, 3), (word + 1, 5, 2)] for word in (0, 2)),
        [(4, 5, 3), (1, 7, 1), (3, 7, 1)],
    ],
    (8, 6): [*([(word, 0, 6)] for word in range(3)), [(word, 6, 2) for word in range(3)]],
}


class PanelFormat(NamedTuple):
    """A weight is (its code's level - zero) * unit * its group's scale * its block's scale, less any minimum."""

    bits: int
    input_bits: int = 16  # of the integers that inputs are rounded to; 32 if they stay floats
    zero: int | None = 0  # None: it is in each block's header
    levels: tuple[int, ...] | None = None  # by code, if they are not the codes themselves
    unit: float = 1.0
    group_scale: Element | None = None
    num_scales: int = 1  # in a group
    block_scale: Element | None = None
    has_mins: bool = False  # of the same types as the scales

    @property
    def is_integer(self) -> bool:
        return self.input_bits < 32

    @property
    def pack_inputs(self) -> int:
        return 32 // self.input_bits

    @property
    def turn_packs(self) -> int:
        """The packs in one turn of the innermost loop, which are those that share words."""
        return 2 if self.bits == 8 else len(BIT_FIELDS[self.input_bits, self.bits])

    @property
    def center(self) -> int | None:
        """What the integer sums subtract from each level. Q5_K has no zero, but its sums would not fit 16 bits."""
        return 16 if self.bits == 5 else self.zero

    @property
    def num_planes(self) -> int:
        return 1 if self.bits == 32 else 4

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
        """With its header."""
        return self.group_header_bytes + PANEL * GROUP * self.bits // 8

    @property
    def staged_words(self) -> int:
        """The 32-bit words of one group of one row of activations, staged for such weights."""
        extras = 1 + self.num_scales * (self.center != 0) + self.has_mins
        return GROUP // self.pack_inputs + self.is_integer * extras


FP4 = PanelFormat(4, zero=12, levels=FP4_LEVELS, unit=0.5)
IQ4 = PanelFormat(4, zero=127, levels=tuple(value + 127 for value in IQ4_VALUES), block_scale="float16")
K_QUANT = PanelFormat(4, 8, group_scale="byte", block_scale="float16", has_mins=True)
FORMATS: dict[Element, PanelFormat] = {
    **{element: PanelFormat(BITS[element], 32) for element in FLOAT_ELEMENTS},
    # What --quantization makes of floats.
    "int8": PanelFormat(8, group_scale="bfloat16"),
    "int4": PanelFormat(4, 8, zero=INT4_OFFSET, group_scale="bfloat16"),
    # The rest hold what a quantized checkpoint does, with its scales in their own type.
    "fp4": FP4._replace(group_scale="e8m0"),
    "nvfp4": FP4._replace(group_scale="e4m3", num_scales=2, block_scale="float32"),
    "q4_0": PanelFormat(4, 8, zero=INT4_OFFSET, block_scale="float16"),
    "q5_0": PanelFormat(5, 8, zero=16, block_scale="float16"),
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
            "fp8": PanelFormat(8, 32, unit=256.0),  # `widen_fp8` leaves a code 256 times too small
        }.items()
    },
}
