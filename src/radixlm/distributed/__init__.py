"""One model on several ranks, over torch.distributed.

`cutting` is a pass over a built model, which leaves a rank its `pieces` of the weights, and `joints` are where the
ranks' results meet. Every rank takes every step, and holds all of the residual stream. A `Group` carries the tensors
and rank 0's orders, and its `Pulse` ends it when a rank fails. With data-parallel attention, `teams` of ranks
divide the sequences.
"""

from radixlm.distributed.process_group import Group
from radixlm.distributed.sharding import Shard, Whole

__all__ = ["Group", "Shard", "Whole"]
