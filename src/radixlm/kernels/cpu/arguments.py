"""The interface between the host and the compiled kernels: sizes of packed data, and each kernel's arguments.

The kernel `foo_bar` takes the tuple `FooBarArgs`. The host fills a pointer field with a contiguous tensor, or None for
a null pointer. The kernel sees a `Pointer` to the element type that the field is annotated with.
"""

from typing import Annotated, Any, NamedTuple

LANES = 16  # floats in a vector
LINE = 64  # bytes in a cache line
PANEL = 32  # outputs of a matrix that are stored and computed together
GROUP = 32  # inputs that are staged together, and that share a scale when quantized
BLOCK = 64  # positions that attention takes at once, counted from position 0
SEGMENT = 4 * BLOCK  # positions whose attention is summed apart from the others', so that any thread can take them
TILES_PER_TASK = 6  # the most tiles of rows that are multiplied by a panel while it is in the cache
LAUNCH_WORDS = 40  # a launch in a graph: the kernel's address, its number of tasks, then its arguments

Element = str  # what a pointer points to: a key of `BITS`, or for a packed matrix one of `formats.FORMATS`
BITS: dict[Element, int] = {
    "float32": 32,
    "bfloat16": 16,
    "float16": 16,
    "e4m3": 8,
    "e5m2": 8,
    "e8m0": 8,  # a power of two, as its biased exponent
    "byte": 8,  # a signed integer
    "int32": 32,
    "int64": 64,
}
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


class Panels(NamedTuple):
    """A packed matrix; see `formats`."""

    start: Stored
    plane_bytes: int
    block_groups: int  # the groups in a block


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
    rows: Ints  # null for all, in order
    width: int
    stride: int  # of `out`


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
    panels: Panels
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
    panels: Panels
    bias: Floats
    num_rows: int
    tile_rows: int
    task_tiles: int  # the tiles in a task
    num_groups: int
    num_panels: int
    width: int  # of `out`
    stride: int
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
    key_scale: float  # this and the next are the `CacheScales`
    value_scale: float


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
    value_scale: float
    partials: Floats = None  # [kv head, tile, segment, softmax state], if each tile is one row that several tasks share
    num_segments: int = 0
    num_splits: int = 1  # the tasks for each tile and head; 0 for the launch that merges their partials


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
GENERATION, INSIDE, NUM_ENDED = 0, 16, 32  # the last counts the graph's launches that have ended
GRAPH, NUM_LAUNCHES, COUNTERS, SCRATCH, SCRATCH_FLOATS = range(48, 53)
CONTROL_WORDS = 64
COUNTER_GAP = 16  # words between two threads' counters of tasks, so that they share no cache line
