"""Rank 0 of a group that is made as trainers make one for SGLang. It broadcasts a checkpoint's tensors twice."""

import contextlib
import sys
from datetime import timedelta

from safetensors.torch import load_file
from torch import distributed
from torch.distributed import distributed_c10d

port, descriptor, folder = sys.argv[1:]
timeout = timedelta(seconds=120)
store = distributed.TCPStore("127.0.0.1", int(port), 2, True, timeout, master_listen_fd=int(descriptor))
group, _ = distributed_c10d._new_process_group_helper(
    2, 0, [], distributed.Backend("gloo"), distributed.PrefixStore("g", store), group_name="g", timeout=timeout
)
distributed_c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
for _, tensor in sorted(load_file(f"{folder}/model.safetensors").items()) * 2:
    distributed.broadcast(tensor, 0, group)

for prefix in ("spare", "spare/", "cpu/"):  # and one more, as the manual makes it
    store = distributed.PrefixStore(prefix, store)
spare = distributed.ProcessGroupGloo(store, 0, 2)
with contextlib.suppress(RuntimeError):  # until the engine has left it
    spare.barrier().wait()
