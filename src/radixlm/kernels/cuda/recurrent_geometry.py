"""The sizes that the kernels of Gated DeltaNet and Mamba-2 share, and the layout of a sequence's state on CUDA.

Both layers keep a [key dim, value dim] matrix for each head. At each token it decays and gains key x update, and a
query reads it. Mamba-2 calls the key B and the query C. Its update is dt * x; the delta rule's is beta times the
value's difference from what the key recalls.

A state is one record for each tile, which is some columns of the matrices of one key head. One program owns a record,
so it can update that in place. Decoding writes the matrix only once in PENDING + 1 steps, as ReplaySSM does. Until
then the true matrix is the stored one times its decay, plus key x update x decay for each pending token. A record is:

    count    of the pending tokens
    logs     [1 + PENDING, panel]: of the decay since the matrix was written: up to now, and up to each pending token
    history  [taps - 1, 2 * key dim + tile]: the convolution's last inputs for q, k and v, in the model's dtype
    matrix   [key dim, tile]
    pending  [PENDING, key dim + tile]: keys and updates
"""

import math
from dataclasses import dataclass

from radixlm.kernels.cuda.common import ceil_div, next_power_of_2

PENDING = 8
LINE = 32  # floats in a cache line


@dataclass(frozen=True)
class Geometry:
    """A constant of the kernels. Offsets are in floats within a record, and in elements within a row of inputs."""

    is_delta: bool
    num_keys: int
    num_heads: int
    key_dim: int
    value_dim: int
    tile: int
    num_taps: int
    itemsize: int  # of the inputs
    defers: bool  # whether tokens may be pending. Results then depend, by rounding, on when the matrix was written
    gate: str = "silu"
    has_own_scalars: bool = False  # whether the strengths and time steps are in a tensor of their own

    def __repr__(self) -> str:
        """With the properties: Triton keys its cache on disk by this text, and does not see their code."""
        return f"Geometry({', '.join(f'{name}={getattr(self, name)}' for name in dir(self) if name[0] != '_')})"

    @property
    def num_outputs(self) -> int:
        return self.num_heads * self.value_dim

    @property
    def num_tiles(self) -> int:
        return self.num_outputs // self.tile

    @property
    def num_channels(self) -> int:
        return 2 * self.num_keys * self.key_dim + self.num_outputs

    @property
    def width(self) -> int:
        """Of a row: the channels, the gates, the delta rule's strengths, and the time steps."""
        return self.num_channels + self.num_outputs + (0 if self.has_own_scalars else self.num_scalars)

    @property
    def num_scalars(self) -> int:
        return (1 + self.is_delta) * self.num_heads

    @property
    def scalars_width(self) -> int:
        """Of the rows that end with the scalars."""
        return self.num_scalars if self.has_own_scalars else self.width

    @property
    def normalizes(self) -> bool:
        """Whether a tile has all that the norm of its outputs needs."""
        return self.is_delta and self.tile == self.value_dim

    @property
    def queries_at(self) -> int:
        return 0 if self.is_delta else self.num_channels - self.num_keys * self.key_dim

    @property
    def keys_at(self) -> int:
        return self.num_keys * self.key_dim if self.is_delta else self.num_outputs

    @property
    def values_at(self) -> int:
        return self.num_channels - self.num_outputs if self.is_delta else 0

    @property
    def block_k(self) -> int:
        return next_power_of_2(self.key_dim)

    @property
    def block_v(self) -> int:
        return next_power_of_2(self.tile)

    @property
    def num_panels(self) -> int:
        """A tile is cut into this many equal panels, each within one head."""
        return self.tile // math.gcd(self.tile, self.value_dim)

    @property
    def history_at(self) -> int:
        return _whole_lines(1 + (1 + PENDING) * self.num_panels)

    @property
    def history_width(self) -> int:
        return 2 * self.key_dim + self.tile

    @property
    def matrix_at(self) -> int:
        return self.history_at + _whole_lines((self.num_taps - 1) * self.history_width * self.itemsize // 4)

    @property
    def pending_at(self) -> int:
        return self.matrix_at + self.key_dim * self.tile

    @property
    def num_record_floats(self) -> int:
        return self.pending_at + self.defers * PENDING * (self.key_dim + self.tile)

    @property
    def num_state_floats(self) -> int:
        return self.num_tiles * self.num_record_floats


def _whole_lines(num_floats: int) -> int:
    return ceil_div(num_floats, LINE) * LINE
