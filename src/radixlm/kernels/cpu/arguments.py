"""The interface between the host and the compiled kernels: sizes of packed data, and each kernel's arguments.

The kernel `foo_bar` takes the tuple `FooBarArgs`. The host fills a pointer field with a contiguous tensor, or None for
a null pointer. The kernel sees a `Pointer` to the element type that the field is annotated with.
"""

from typing import Annotated, Any, Literal, NamedTuple

LANES = 16  # floats in a vector
LINE = 64  # bytes in a cache line
PANEL = 32  # outputs of a matrix that are stored and computed together
GROUP = 32  # inputs that are staged together, and that share a scale when quantized
BLOCK = 64  # positions that attention takes at once, counted from position 0
TILES_PER_TASK = 6  # tiles of rows that are multiplied by a panel while it is in the cache
LAUNCH_WORDS = 32  # a launch in a graph: the kernel's address, its number of tasks, then its arguments

Element = Literal[
    "float32",
    "bfloat16",
    "float16",
    "int8",
    "int4",
    "affine8",
    "affine4",
    "fp8",
    "fp4",
    "e4m3",
    "e5m2",
    "int32",
    "int64",
]
BITS: dict[Element, int] = {
    "float32": 32,
    "bfloat16": 16,
    "float16": 16,
    "int8": 8,
    "int4": 4,
    "affine8": 8,  # these four hold what a quantized checkpoint does; see `packing`
    "affine4": 4,
    "fp8": 8,
    "fp4": 4,
    "e4m3": 8,  # these two are plain floats, for the cache
    "e5m2": 8,
    "int32": 32,
    "int64": 64,
}
QUANTIZED = ("int8", "int4", "affine8", "affine4", "fp4")  # multiplied as integers
AFFINE = ("affine8", "affine4")  # with zeros
SCALE_TYPES: dict[Element, Element] = {
    "int8": "bfloat16",
    "int4": "bfloat16",
    "affine8": "float32",
    "affine4": "float32",
    "fp8": "float32",
    "fp4": "bfloat16",
}
FP4_LEVELS = (0, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 24, 0)  # twice each value, plus FP4_OFFSET
FP4_OFFSET = 12
INT4_OFFSET = 8  # added to a 4-bit weight, so that it is stored without a sign
GATES = {None: 0, "silu": 1, "gelu_tanh": 2, "gelu": 3, "relu2": 4}

Floats = Annotated[Any, "float32"]
Ints = Annotated[Any, "int32"]
Words = Annotated[Any, "int64"]
Stored = Annotated[Any, "stored"]  # weights or cache: a kernel is compiled for each element that they come in


class KernelVariant(NamedTuple):
    """One compiled kernel: the one that takes `arguments`, for weights or a KV cache of type `stored`."""

    arguments: type
    stored: Element = "float32"

    @property
    def symbol(self) -> str:
        return f"radixlm_{self.arguments.__name__.lower()}_{self.stored}"


def count_group_bytes(element: Element) -> int:
    """The size of one group of one panel; see `packing`."""
    return PANEL * GROUP * BITS[element] // 8 + count_header_bytes(element)


def count_header_bytes(element: Element) -> int:
    """The scales and zeros before a group's weights."""
    return PANEL * (BITS[SCALE_TYPES[element]] // 8 + (element in AFFINE)) if element in SCALE_TYPES else 0


def count_planes(element: Element) -> int:
    """The number of separate memory streams that a matrix is split into; see `packing`."""
    return 4 if BITS[element] == 16 else 1


def count_staged_words(element: Element) -> int:
    """The 32-bit words of one group of one row of activations, staged for such weights; see `jit.tiles`."""
    return GROUP // 2 + 2 if element in QUANTIZED else GROUP


class LocateArgs(NamedTuple):
    token_ids: Ints
    positions: Ints
    horizons: Ints
    slots: Ints
    starts: Ints
    offsets: Ints
    tokens: Ints
    num_tokens: Ints
    num_prompt_tokens: Ints
    tokens_stride: int
    num_rows: int


class SelectArgs(NamedTuple):
    out: Floats
    x: Floats
    rows: Ints
    width: int


class ReorderArgs(NamedTuple):
    out: Floats  # [pair, width]
    x: Floats
    orders: Ints  # [expert, width]
    picks: Ints  # each pair's expert; null for the first
    pairs_per_row: int
    width: int


class RotationsArgs(NamedTuple):
    out: Floats
    positions: Ints
    horizons: Ints
    frequencies: Floats
    last_row: int
    half: int
    switch: int
    scale: float


class NormalizeArgs(NamedTuple):
    out: Floats
    x: Floats
    weight: Floats
    bias: Floats
    eps: float
    width: int  # of a group
    num_groups: int
    stride: int  # from row to row
    centers: int
    adds: int
    scale: Floats  # may be null


class MultiplyArgs(NamedTuple):
    x: Floats
    factors: Floats
    width: int
    stride: int  # of `factors`


class EmbedArgs(NamedTuple):
    out: Floats
    token_ids: Ints
    panels: Stored
    plane_bytes: int
    width: int
    scale: float
    adds: int


class StageArgs(NamedTuple):
    staged: Stored  # a pointer to words, which carries the element of the weights that they are for
    x: Floats
    norm: Floats
    eps: float
    width: int
    tile_rows: int


class MatmulArgs(NamedTuple):
    out: Floats
    staged: Floats
    panels: Stored
    plane_bytes: int
    bias: Floats
    num_rows: int
    tile_rows: int
    num_groups: int
    num_panels: int
    width: int  # of `out`
    gate: int
    cap: float
    adds: int
    activation: int = 0


class PagedKV(NamedTuple):
    """One layer's KV cache, and where each row belongs in it."""

    slots: Ints
    positions: Ints
    pool: Stored  # [kv head, place, key or value, dim]; a place is page * page_size + position in page
    pages: Ints
    pages_stride: int
    page_size: int
    num_places: int


class RotateArgs(NamedTuple):
    qkv: Floats
    rotations: Floats
    num_pairs: int  # of rotary dimensions
    interleaved: int
    clip: float
    query_norm: Floats
    query_eps: float
    key_norm: Floats
    key_eps: float
    cache: PagedKV
    num_query: int
    num_kv: int  # 0 if `qkv` holds only queries
    dim: int
    value_eps: float  # 0 for no norm
    gain: float  # this and the next two are the `Temperature`
    period: int
    offset: int


class AttendArgs(NamedTuple):
    out: Floats
    qkv: Floats
    tiles: Ints  # [tile, (first member, number of members, leading positions whose pages they share)]
    members: Ints  # rows
    num_tiles: int
    scale: float
    window: int
    is_chunked: int
    cap: float
    lookahead: Ints  # this and the next two may be null
    sinks: Floats
    slopes: Floats
    cache: PagedKV
    num_query: int
    num_kv: int
    dim: int
    row_heads: int  # in a row of `qkv`
    value_offset: int  # from a key to its value; 0 if the value is the start of the key
    value_dim: int


class SampleArgs(NamedTuple):
    chosen: Ints
    logits: Floats
    slots: Ints
    tokens: Ints
    num_tokens: Ints
    seeds: Ints
    sampling: Floats
    tokens_stride: int
    vocab_size: int


class WorkArgs(NamedTuple):
    """For the thread pool's loop, whose task number is the thread's index. Graphs never launch this kernel."""

    control: Words  # the words below, each on a cache line of its own
    num_threads: int


# GENERATION is odd while a graph runs, and INSIDE counts the worker threads that may be reading it.
GENERATION, INSIDE, GRAPH, NUM_LAUNCHES, COUNTERS, SCRATCH, SCRATCH_FLOATS = 0, 16, 32, 33, 34, 35, 36
CONTROL_WORDS = 48
