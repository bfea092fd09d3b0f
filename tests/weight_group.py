"""The trainer's side of a weight update group, on a thread of the test."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
from torch import distributed

TIMEOUT = timedelta(seconds=60)


@contextmanager
def trainer_group(join, world_size, name="weight_update_group"):
    """`join` gets the fields of /init_weights_update_group. Yields a function that broadcasts during an update."""
    with ThreadPoolExecutor() as threads, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        fields = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": world_size}
        joining = threads.submit(join, **fields, group_name=name, backend="gloo")
        store = distributed.TCPStore("127.0.0.1", port, world_size, True, TIMEOUT, master_listen_fd=listener.detach())
        for prefix in name, f"{name}/", "cpu/":
            store = distributed.PrefixStore(prefix, store)
        group = distributed.ProcessGroupGloo(store, 0, world_size, TIMEOUT)
        joining.result()

        def send(update, tensors, **options):
            """`update` gets the fields of /update_weights_from_distributed."""
            values = list(tensors.values())
            dtypes, shapes = [str(t.dtype).removeprefix("torch.") for t in values], [list(t.shape) for t in values]
            options |= {"names": list(tensors), "dtypes": dtypes, "shapes": shapes, "group_name": name}
            reply = threads.submit(update, **options)
            for tensor in [flatten(tensors)["flattened_tensor"]] if options.get("load_format") else values:
                group.broadcast(tensor, 0).wait()
            return reply.result()

        yield send


def flatten(tensors):
    """As SGLang's `FlattenedTensorBucket` lays them out."""
    metadata, start = [], 0
    for name, tensor in tensors.items():
        place = {"start_idx": start, "end_idx": (start := start + tensor.nbytes)}
        metadata.append({"name": name, "shape": tensor.shape, "dtype": tensor.dtype, **place})
    octets = torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors.values()])
    return {"flattened_tensor": octets, "metadata": metadata}
