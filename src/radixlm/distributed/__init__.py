"""Tensor, expert and pipeline parallelism and data-parallel attention, over torch.distributed.

`ModelSharding` is a pass over a built model that leaves each rank its shard of the weights, and adds the collectives.
Every rank takes every step and holds all its rows of the residual stream. A `ProcessGroup` carries the tensors and rank
0's messages, and its `Heartbeat` ends it when a rank fails.
"""

from radixlm.distributed.process_group import ProcessGroup
from radixlm.distributed.sharding import ModelSharding

__all__ = ["ModelSharding", "ProcessGroup"]
