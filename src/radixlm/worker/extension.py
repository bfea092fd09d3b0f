"""What start-up asks of a feature that runs beside the model, in the order in which it asks."""

from __future__ import annotations

from torch import Tensor

from radixlm.kernels import Kernels
from radixlm.model_runner.kv_pools import Group
from radixlm.model_runner.model_runner import Forward
from radixlm.model_runner.sizing import Sizes
from radixlm.model_runner.warmup import rehearse
from radixlm.worker.worker import Runner


class Extension:
    """This one adds nothing."""

    def __init__(self) -> None:
        self.groups: list[Group] = []  # at most one; it comes after the model's
        self.num_states = 0  # of the model's recurrent layers, after the snapshots

    def declare(self, model: object) -> object:
        """Check that it goes with the model. Returns its own layers, which are not loaded yet."""
        return None

    def resize(self, sizes: Sizes, kernels: Kernels) -> Sizes:
        return sizes

    def load(self, kernels: Kernels) -> None:
        pass

    def connect(self, forward: Forward, states: Tensor) -> None:
        """Get ready for a rehearsal, in pools of one page."""

    def rehearse(self, runner: Runner, sizes: Sizes, step_tokens: int) -> None:
        rehearse(runner, sizes.num_slots, step_tokens, sizes.context_length)

    def allocate(self, num_pages: int) -> int:
        """Its group's pool. Returns the bytes taken."""
        return 0

    def capture(self) -> None:
        """Make its graphs or recordings."""
